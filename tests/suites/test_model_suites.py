"""The suites timm_models, huggingface and torchbench. Tests that need a real checkout read TORCHBENCH_DIR."""

import json
import os
import pkgutil
import subprocess
import sys
import textwrap
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from speedtrap.core.cell import Cell
from speedtrap.core.config import BUILT_IN_CONFIGS
from speedtrap.core.errors import UserError
from speedtrap.core.workload import Context, Unavailable
from speedtrap.plan.tags import with_freezing
from speedtrap.suites import BUILT_IN_SUITES
from speedtrap.suites.common.allowances import tolerance_for
from speedtrap.suites.torchbench import checkout

SUITES = ("timm_models", "huggingface", "torchbench")
CHECKOUT = Path(os.environ.get("TORCHBENCH_DIR", "/nonexistent"))
HARNESS = CHECKOUT / "userbenchmark/dynamo/dynamobench"
needs_checkout = pytest.mark.skipif(not HARNESS.is_dir(), reason="TORCHBENCH_DIR names no checkout of TorchBench")

TINY_TEXT = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
TINY_IMAGE = TINY_TEXT | {"image_size": 32}
TINY_BERT = {"model_type": "bert", "architectures": ["BertForMaskedLM"], "vocab_size": 99, **TINY_TEXT}

# Stands in for TorchBench with the same interface, and the same habits.
FAKE_MODELS = {
    "base": """
        import pathlib, torch

        class Base:
            def __init__(self, test, device, batch_size=None, extra_args=[]):
                self.batch_size = batch_size or {"eval": 3, "train": 5}[test]
                self.width = int(pathlib.Path("width.txt").read_text())
                torch.manual_seed = lambda seed: None

            def get_module(self):
                model = torch.nn.Sequential(torch.nn.Linear(self.width, 4), torch.nn.Dropout(0.5), torch.nn.Tanh())
                return model, (torch.randn(self.batch_size, self.width),)
    """,
    "plain": "from ..base import Base as Model",
    "dlrm": "from ..base import Base as Model",
    "fixed": "from ..base import Base\nclass Model(Base): ALLOW_CUSTOMIZE_BSIZE = False",
    "uninstalled": "import a_package_that_install_py_would_bring",
    "refuses": "class Model:\n def __init__(self, **_): raise NotImplementedError('CUDA only')",
    "squeezenet1_1": """
        import torch, torchvision
        from ..base import Base

        class Model(Base):
            def get_module(self):
                return torchvision.models.squeezenet1_1(weights="DEFAULT"), (torch.randn(self.batch_size, 3, 32, 32),)
    """,
}


def listed(suite):
    return {entry.name: entry for entry in BUILT_IN_SUITES[suite].entries}


def allowances(suite):
    return pkgutil.resolve_name(f"speedtrap.suites.{suite}.catalog:ALLOWANCES")


def is_skipped(suite, name, device="cuda"):
    cell = Cell(suite, name, "default", "inference", "float32", device)
    return any(skip.matches(cell) for skip in listed(suite)[name].skips)


def build(suite, name, mode="inference", batch_size=2, dtype="float32", **changes):
    entry = listed(suite).get(name) or BUILT_IN_SUITES[suite].other(name)
    return pkgutil.resolve_name(entry.builder)(Context("cpu", dtype, mode, batch_size), **entry.arguments | changes)


def upstream_list(file):
    rows = (line.replace(",", " ").split() for line in (HARNESS / file).read_text().splitlines())
    return {name: int(size) for name, size in rows}


def hub_folder(tmp_path, configuration):
    """transformers reads a folder as it reads a repository on the Hub."""
    (tmp_path / "config.json").write_text(json.dumps(configuration))
    return str(tmp_path)


@pytest.fixture
def torch():
    for library in ("timm", "transformers"):
        pytest.importorskip(library)
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    # These models are small, and threads that wait for each other on a busy machine cost far more than they save.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield torch
    torch.set_num_threads(threads)


@pytest.fixture
def fake_checkout(tmp_path, monkeypatch):
    root = tmp_path / "benchmark"
    for name, source in FAKE_MODELS.items():
        (root / "torchbenchmark/models" / name).mkdir(parents=True)
        (root / "torchbenchmark/models" / name / "__init__.py").write_text(textwrap.dedent(source))
    (root / "width.txt").write_text("6")
    monkeypatch.setenv("TORCHBENCH_DIR", str(root))
    monkeypatch.setattr(sys, "path", sys.path[:])
    yield root
    for name in [name for name in sys.modules if name.startswith("torchbenchmark")]:
        del sys.modules[name]


def test_catalogs_import_no_model_library():
    code = "import sys, speedtrap.suites; print({'torch', 'timm', 'transformers'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.parametrize("suite", SUITES)
def test_exceptions_give_reasons_and_name_what_exists(suite):
    entries, configs = BUILT_IN_SUITES[suite].entries, {*BUILT_IN_CONFIGS, *map(with_freezing, BUILT_IN_CONFIGS)}
    assert len(listed(suite)) == len(entries)
    for entry in entries:
        assert entry.batch_size_reason and entry.setup_check
        assert json.loads(json.dumps(entry.arguments)) == entry.arguments
        assert all(skip.reason and set(skip.configs) <= configs for skip in entry.skips)
    assert {name for each in allowances(suite) for name in each.models} <= set(listed(suite))


def test_a_tolerance_for_mixed_training_leaves_other_cells_strict():
    def tolerance(dtype, mode, name="beit_base_patch16_224"):
        return tolerance_for(allowances("timm_models"), name, Context("cuda", dtype, mode))

    assert tolerance("amp", "training").value == 0.16
    assert tolerance("amp", "inference") is tolerance("float32", "training") is None
    assert tolerance("amp", "training", "repvgg_a2") is None


@pytest.mark.parametrize(
    ("name", "class_name", "length"),
    [
        ("DistillGPT2", "GPT2LMHeadModel", 512),
        ("CamemBert", "CamembertForMaskedLM", 512),
        ("BartForConditionalGeneration", "BartForConditionalGeneration", 1024),
        ("MobileBertForQuestionAnswering", "MobileBertForQuestionAnswering", 128),
        ("gpt2", "", 512),
        ("someone/BertForMaskedLM", "", 512),
    ],
)
def test_a_name_is_a_class_or_else_on_the_hub(name, class_name, length):
    arguments = BUILT_IN_SUITES["huggingface"].other(name).arguments
    assert (arguments["class_name"], arguments["length"]) == (class_name, length)


def test_models_of_the_cpu_lists_are_planned_only_there(cli):
    def planned(device):
        return {cell["workload"] for cell in cli.planned("timm_models", "huggingface", "--device", device)}

    assert planned("cpu") - planned("cuda") == {"BigBird", "ViT-B-16-SigLIP-i18n-256"}


@needs_checkout
def test_names_batch_sizes_and_skips_are_upstreams():
    yaml = pytest.importorskip("yaml")
    for suite, stem in (("timm_models", "timm_models_list"), ("huggingface", "huggingface_models_list")):
        assert set(listed(suite)) == {*upstream_list(f"{stem}.txt"), *upstream_list(f"{stem}_cpu.txt")}
    settings = yaml.safe_load((HARNESS / "huggingface.yaml").read_text())
    for name, size in upstream_list("huggingface_models_list.txt").items():
        assert listed("huggingface")[name].batch_size == max(size // settings["batch_size"]["divisors"].get(name, 1), 1)
        assert is_skipped("huggingface", name) == (name in settings["skip"]["all"])

    settings = yaml.safe_load((HARNESS / "torchbench.yaml").read_text())
    models = {path.parent.name for path in (CHECKOUT / "torchbenchmark/models").glob("*/__init__.py")}
    assert set(listed("torchbench")) == models | set(settings["canary_models"])
    everywhere = settings["skip"]["all"] + settings["skip"]["multiprocess"]
    for name in listed("torchbench"):
        assert is_skipped("torchbench", name) == (name in everywhere)
        assert is_skipped("torchbench", name, "cpu") == (name in everywhere + settings["skip"]["device"]["cpu"])


def test_the_checkout_is_found_by_variable_or_nearby(fake_checkout, tmp_path, monkeypatch):
    assert checkout.find() == fake_checkout
    monkeypatch.setenv("TORCHBENCH_DIR", str(tmp_path))
    with pytest.raises(Unavailable, match="not a checkout"):
        checkout.find()
    monkeypatch.delenv("TORCHBENCH_DIR")
    (deep := tmp_path / "a/b/c/d").mkdir(parents=True)
    for folder in (fake_checkout, tmp_path, deep.parent):
        monkeypatch.chdir(folder)
        assert checkout.find() == fake_checkout
    monkeypatch.chdir(deep)
    with pytest.raises(Unavailable, match="git clone"):
        checkout.find()


@pytest.mark.models
def test_a_missing_library_says_how_to_get_it(torch, monkeypatch):
    for suite, library in (("timm_models", "timm"), ("huggingface", "transformers")):
        monkeypatch.setitem(sys.modules, library, None)
        with pytest.raises(Unavailable, match=f"pip install {library}"):
            pkgutil.resolve_name(BUILT_IN_SUITES[suite].entries[0].setup_check)()


@pytest.mark.models
@pytest.mark.parametrize("name", ["inception_v3", "tf_efficientnet_b0", "repvgg_a2"])
def test_image_models_give_ordinary_outputs_that_depend_on_the_input(torch, name):
    """As timm builds them, the first gives about 1e12 and the second 1e-6."""
    workload = build("timm_models", name)
    with torch.no_grad():
        first, second = workload.model.eval()(workload.inputs())
    assert 0.01 < first.std() < 100
    assert (first - second).std() > 0.003 * first.std()


@pytest.mark.models
@pytest.mark.parametrize("name", ["resnet10t", "test_nfnet", "test_convnext"])
def test_no_branch_is_multiplied_by_zero(torch, name):
    workload = build("timm_models", name, "training")
    workload.model(workload.inputs()).square().mean().backward()
    # Attention over channels has small gradients by nature.
    kernels = [weight for name, weight in workload.model.named_parameters() if weight.dim() == 4 and "attn" not in name]
    gradients = [kernel.grad.abs().max() for kernel in kernels]
    assert min(gradients) > 1e-4 * max(gradients)


@pytest.mark.models
@pytest.mark.parametrize(
    "configuration",
    [
        TINY_BERT,
        TINY_BERT | {"architectures": ["BertForQuestionAnswering"]},
        TINY_BERT | {"architectures": ["BertForMultipleChoice"]},
        TINY_BERT | {"architectures": ["BertForTokenClassification"]},
        {"model_type": "gpt2", "architectures": ["GPT2ForSequenceClassification"], "n_layer": 1, "n_embd": 24},
        {"model_type": "mt5", "architectures": ["MT5ForConditionalGeneration"], "num_layers": 1, "vocab_size": 99},
        {"model_type": "vit", "architectures": ["ViTForImageClassification"], **TINY_IMAGE},
    ],
    ids=lambda configuration: configuration["architectures"][0],
)
def test_hub_models_train_on_their_own_loss_without_dropout(torch, tmp_path, configuration):
    workload = build("huggingface", hub_folder(tmp_path, configuration), "training", length=16)
    inputs = workload.inputs()
    first, second = (workload.model(**inputs).loss for _ in range(2))
    assert workload.model.training
    assert first == second
    assert 0 < first < 10


@pytest.mark.models
@pytest.mark.parametrize(
    ("configuration", "takes"),
    [
        (TINY_BERT | {"architectures": None, "max_position_embeddings": 8}, {"input_ids"}),
        ({"model_type": "clip", "text_config": TINY_TEXT, "vision_config": TINY_IMAGE}, {"input_ids", "pixel_values"}),
        ({"model_type": "whisper", "encoder_layers": 1, "decoder_layers": 1}, {"input_features", "decoder_input_ids"}),
        ({"model_type": "wav2vec2", **TINY_TEXT}, {"input_values"}),
    ],
)
def test_hub_models_get_the_inputs_that_they_take(torch, tmp_path, configuration, takes):
    workload = build("huggingface", hub_folder(tmp_path, configuration), batch_size=1)
    assert set(workload.inputs()) == takes
    with torch.no_grad():
        assert workload.model(**workload.inputs())[0].isfinite().all()


@pytest.mark.models
def test_a_model_is_built_in_its_dtype(torch, tmp_path):
    assert build("huggingface", hub_folder(tmp_path, TINY_BERT), dtype="bfloat16").model.dtype == torch.bfloat16
    assert torch.get_default_dtype() == torch.float32


@pytest.mark.models
def test_remote_code_is_never_run(torch, tmp_path):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(Unavailable, match="never runs"):
        build("huggingface", hub_folder(tmp_path, {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}))
    assert not (tmp_path / "ran").exists()


@pytest.mark.models
@pytest.mark.parametrize(
    ("suite", "misspelt", "meant"),
    [("timm_models", "resnet50x", "resnet50"), ("huggingface", "BertForMaskdLM", "BertForMaskedLM")],
)
def test_a_misspelt_model_gets_a_suggestion(torch, suite, misspelt, meant):
    with pytest.raises(UserError, match=f"Did you mean '{meant}'"):
        build(suite, misspelt)


@pytest.mark.models
def test_torchbench_batch_sizes(torch, fake_checkout):
    def size(name, mode, asked=None):
        return len(build("torchbench", name, mode, asked).inputs.args[0])

    assert (size("plain", "inference"), size("plain", "training"), size("plain", "training", 7)) == (3, 5, 7)
    assert (size("dlrm", "inference"), size("dlrm", "training"), size("dlrm", "training", 7)) == (3, 1024, 7)
    assert size("fixed", "inference") == 3
    with pytest.raises(Unavailable, match="fixed at 3"):
        size("fixed", "inference", 7)


@pytest.mark.models
def test_torchbench_downloads_no_classifier_and_leaves_the_process_as_it_was(torch, fake_checkout, monkeypatch):
    monkeypatch.setattr("torchvision.models.WeightsEnum.get_state_dict", lambda *_, **__: pytest.fail("a download"))
    before = Path.cwd(), torch.manual_seed, pkgutil.resolve_name("torchvision.models:squeezenet1_1")
    build("torchbench", "squeezenet1_1")
    assert (Path.cwd(), torch.manual_seed, pkgutil.resolve_name("torchvision.models:squeezenet1_1")) == before


@pytest.mark.models
@pytest.mark.parametrize(
    ("name", "says"), [("uninstalled", "install.py uninstalled"), ("refuses", "CUDA only"), ("vgg16", "has no vgg16")]
)
def test_torchbench_says_why_a_model_cannot_run(torch, fake_checkout, name, says):
    with pytest.raises(Unavailable, match=says):
        build("torchbench", name)


@pytest.mark.models
def test_no_checkout_stops_the_run_at_its_start(cli):
    result = cli("run", "torchbench", "--device", "cpu", code=2, env={"TORCHBENCH_DIR": str(cli.folder)})
    assert "git clone https://github.com/pytorch/benchmark" in result.stderr
    assert "cells to measure" not in result.stderr


class Hub(BaseHTTPRequestHandler):
    """Has one open repository, and a gate on every one of meta-llama's."""

    def do_GET(self):
        self.server.paths.append(self.path)
        found, gated = self.path == "/open/bert/resolve/main/config.json", self.path.startswith("/meta-llama/")
        body = json.dumps(TINY_BERT).encode() if found else b""
        self.send_response(200 if found else 403 if gated else 404)
        headers = {"ETag": '"1"', "X-Repo-Commit": "0" * 40, "Content-Length": len(body)}
        for key, value in (headers | ({"X-Error-Code": "GatedRepo"} if gated else {})).items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET


@pytest.fixture
def hub():
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        server.paths = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.models
def test_each_suite_trains_with_one_compile_and_only_a_configuration_is_downloaded(cli, fake_checkout, hub):
    variables = {
        "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
        "HF_HOME": str(cli.folder / "hub"),
        "HF_HUB_OFFLINE": "0",
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }
    names = ("timm_models:test_vit", "huggingface:open/bert", "torchbench:plain", "huggingface:meta-llama/Llama-2-7b")
    outcomes = cli.measure(*names, "--mode", "training", "--config", "aot_eager", "--threads", 1, env=variables)
    for name, batch_size in (("test_vit", 4), ("open/bert", 2), ("plain", 5)):
        outcome = outcomes[name, "aot_eager"]
        assert (outcome["status"], outcome["batch_size"]) == ("pass", batch_size)
        assert outcome["evidence"]["inputs_checked"] == 2
    gated = outcomes["meta-llama/Llama-2-7b", "aot_eager"]
    assert gated["status"] == "skipped" and "is gated: accept its terms" in gated["reason"]
    assert {path.rpartition("/")[2] for path in hub.paths if "/resolve/" in path} == {"config.json"}


@needs_checkout
@pytest.mark.models
def test_a_real_torchbench_model_compiles(cli):
    assert cli.measure("torchbench:lennard_jones")["lennard_jones", "default"]["status"] == "pass"
