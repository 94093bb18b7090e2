"""From arguments, settings and dashboard tags to cells. None of this needs torch."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from speedtrap.core.errors import UserError
from speedtrap.plan.selection import Source
from speedtrap.plan.settings import load_settings
from speedtrap.plan.tags import expand_tag
from speedtrap.plan.workload_file import WorkloadFile
from speedtrap.runner import resources

NIGHTLY = (
    "training-true-inference-true-default-true-dynamic-true-cudagraphs-true-aotinductor-true-freezing_cudagraphs-true"
)
NIGHTLY_COLUMNS = {
    *(("training", "amp", config) for config in ("default", "dynamic", "cudagraphs")),
    *(
        ("inference", "bfloat16", config)
        for config in ("default", "dynamic", "cudagraphs", "aot_inductor", "export", "freezing_cudagraphs")
    ),
}


def columns(cells):
    return {(cell["mode"], cell["dtype"], cell["config"]) for cell in cells}


def test_the_weekly_tag_is_the_nightly_one_plus_max_autotune(cli):
    nightly = cli.planned("--dashboard-tag", NIGHTLY, "--device", "cuda")
    weekly = cli.planned("--dashboard-tag", NIGHTLY + "-maxautotune-true", "--device", "cuda")
    assert columns(nightly) == NIGHTLY_COLUMNS
    assert columns(weekly) - NIGHTLY_COLUMNS == {
        ("training", "amp", "max_autotune"),
        ("inference", "bfloat16", "max_autotune"),
    }
    assert [cell for cell in weekly if cell["config"] != "max_autotune"] == nightly
    assert {cell["suite"] for cell in nightly} == {"torchbench", "huggingface", "timm_models"}
    assert columns(cell for cell in nightly if cell["workload"] == "BertForMaskedLM") == NIGHTLY_COLUMNS
    assert len({json.dumps(cell) for cell in weekly}) == len(weekly)
    assert not cli.store.exists()


def test_one_key_does_not_turn_on_another_that_it_ends_with():
    assert expand_tag("inference-true-freezing_cudagraphs-true", "cuda") == [
        ("inference", "bfloat16", "freezing_cudagraphs")
    ]


def test_the_freezing_modifier_gives_configs_of_their_own(cli):
    tag = "inference-true-training-true-default-true-dynamic-true-freezing-true"
    planned = cli.planned("smoke:gpt", "--dashboard-tag", tag, "--device", "cuda")
    assert [cell["config"] for cell in planned] == ["freezing", "dynamic_freezing", "default", "dynamic"]


@settings(derandomize=True, max_examples=50)
@given(st.permutations([*NIGHTLY.replace("-true", "-true ").replace(" -", " ").split(), "cppwrapper-false"]))
def test_the_order_of_a_tags_pairs_does_not_matter(pairs):
    assert set(expand_tag("-".join(pairs), "cuda")) == NIGHTLY_COLUMNS


@settings(derandomize=True, max_examples=200)
@given(st.lists(st.sampled_from(["inference", "default", "freezing", "true", "false", "", "x"])).map("-".join))
def test_any_tag_gives_columns_or_a_message(tag):
    try:
        found = expand_tag(tag, "cuda")
    except UserError:
        return
    assert found
    assert "inference-true" in tag
    assert "default-true" in tag


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--dashboard-tag", "inference-true-max_autotune-true"], "Did you mean 'maxautotune'?"),
        (["--dashboard-tag", "inference-true-default"], "followed by -true or -false"),
        (["--dashboard-tag", "default-true"], "no mode"),
        (["--dashboard-tag", "inference-true-default-true", "--config", "eager"], "either the tag or"),
        (["smok"], "Did you mean 'smoke'?"),
        (["smoke:gtp"], "Did you mean 'gpt'?"),
        (["absent.py"], "no file absent.py"),
        (["--mode", "train"], "Did you mean 'training'?"),
        (["--dtype", "fp16"], "float16"),
        (["-k", "*net"], "not a regular expression"),
        (["-k", "gpt", "-k", "resnte8"], "Did you mean 'resnet8'?"),
        (["-x", "."], "nothing to measure"),
        (["smoke", "micro:gemv", "--mode", "training"], "micro:gemv has none of these modes"),
        (["--timeout", "0"], "above 0"),
        (["--plan", "nightly"], "unknown plan"),
    ],
)
def test_mistakes_are_refused_with_advice(cli, arguments, message):
    assert message in cli("run", *arguments, "--device", "cpu", "--dry-run", code=2).stderr


def test_selecting_by_name_pattern_and_exclusion(cli):
    def names(*arguments):
        return [cell["workload"] for cell in cli.planned(*arguments, "--device", "cpu")]

    assert names("smoke:gpt", "smoke") == ["gpt", "mlp_mixer", "resnet8"]
    assert names("-k", "NET|mix", "-x", "^mlp") == ["resnet8"]


def test_a_config_that_cannot_apply_is_planned_and_shown_as_skipped(cli):
    shown = cli("run", "smoke:gpt", "--config=freezing", "--mode=training", "--device=cpu", "--dry-run").stdout
    assert "skipped: freezing applies to inference only" in shown


SETTINGS = """
[configs.tuned]
mode = "max-autotune"
options = { triton.cudagraphs = false, "cpp.simdlen" = 256 }
environment = { OMP_PROC_BIND = "true" }

[plans.nightly]
suites = ["smoke:gpt", "models/mine.py:Net"]
configs = ["default", "tuned"]
modes = ["inference", "training"]
device = "cpu"
timeout = 60
"""


def test_settings_as_windows_saves_them(tmp_path):
    path = tmp_path / "speedtrap.toml"
    path.write_bytes(SETTINGS.replace("\n", "\r\n").encode("utf-8-sig"))
    loaded = load_settings(path)
    assert loaded.configs["tuned"].options == {"triton.cudagraphs": False, "cpp.simdlen": 256}
    assert loaded.plans["nightly"].sources[1] == Source(str(tmp_path / "models/mine.py"), "Net")


def test_a_named_plan_and_options_that_override_it(cli):
    (cli.folder / "speedtrap.toml").write_text(SETTINGS.replace(', "models/mine.py:Net"', ""))
    assert len(cli.planned("--plan", "nightly")) == 4
    assert columns(cli.planned("--plan", "nightly", "--mode", "Training", "--dtype", "AMP", "--device", "CPU")) == {
        ("training", "amp", "default"),
        ("training", "amp", "tuned"),
    }
    assert "nightly" in cli("list").stdout


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[plan.x]", "Did you mean 'plans'?"),
        ("[plans.x]\nconfig = []", r"in \[plans.x\]: unknown key 'config'. Did you mean 'configs'?"),
        ("[plans.x]\nmodes = 'training'", "Expected `array`, got `str` - at `modes`"),
        ("[plans.x]\nmodes = ['trianing']", r"\[plans.x\].*Did you mean 'training'?"),
        ("[plans.x]\nthreads = 1\nshards = 0\nmodes = 3", "line 4.*Expected `array`"),
        ("[configs.x]\nmethod = 'export'\nfullgraph = 'yes'\nmodes = ['inference']", "line 3.*Expected `bool`"),
        ("[configs.default]", "built-in"),
        ("[configs]\nbackend = 'x'", r"\[configs.NAME\]"),
        ("[configs.x]\nenvironment = { A = 1 }", "Expected `str`"),
        ("[configs.x]\nenvironment = { HF_TOKEN = 'hf_0123456789' }", "may not hold HF_TOKEN"),
        ("[plans.x]\nsuites = [", "speedtrap.toml"),
        ("a = " + "[" * 5000, "speedtrap.toml"),
    ],
    ids=lambda text: text[:30],
)
def test_bad_settings_name_their_place(tmp_path, text, message):
    (path := tmp_path / "speedtrap.toml").write_text(text)
    with pytest.raises(UserError, match=message):
        load_settings(path)


MODELS = '''
import torch
WIDTH = 8
def helper(x):
    """Says what it does."""
    return x * WIDTH  # A comment.
class First(torch.nn.Module):
    def forward(self, x): return helper(x)
    def get_example_inputs(self): return (torch.ones(2),)
class Second(First):
    depth = 1
'''


@pytest.mark.parametrize(
    ("old", "new", "changes"),
    [
        ("A comment", "Another", False),
        ("Says what", "Tells what", False),
        ("depth = 1", "depth = 2", False),
        ("WIDTH = 8", "WIDTH = 9", True),
        ("x * WIDTH", "x + WIDTH", True),
        ("import torch\n", "import torch\ntorch.set_float32_matmul_precision('high')\n", True),
    ],
)
def test_a_workloads_hash_follows_the_code_that_it_reaches(tmp_path, old, new, changes):
    def version(text):
        (tmp_path / "models.py").write_text(text)
        return WorkloadFile(tmp_path / "models.py").entry("First").version

    assert (version(MODELS) != version(MODELS.replace(old, new))) == changes


def test_nothing_is_imported_ahead_of_a_file_that_prepares_its_imports(tmp_path):
    (path := tmp_path / "models.py").write_text("import timm")
    assert WorkloadFile(path).slow_imports == ("timm",)
    path.write_text("import sys; sys.path.insert(0, 'my_timm')\nimport timm")
    assert WorkloadFile(path).slow_imports is None


def test_workers_get_equal_whole_cores_and_a_device_each(monkeypatch):
    monkeypatch.setattr(resources, "physical_cores", lambda: [[core, core + 7] for core in range(7)])
    shares = resources.divide("cuda", 4, [3, 1], None)
    assert [(share.device_index, sorted(share.cores), share.threads) for share in shares] == [
        (3, [0, 1, 2, 7, 8, 9], 3),
        (1, [3, 4, 5, 10, 11, 12], 3),
    ]
    with pytest.raises(UserError, match="device of its own"):
        resources.divide("cuda", 1, [], 2)
    with pytest.raises(UserError, match="a core each"):
        resources.divide("cpu", 1, [], 8)


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ('# shards = 0\n[plans.x]\nselect = [\n  "shards = 0",\n]\n\n# A note.\nshards = 0\nthreads = 1', 8),
        ('[cycle]\r\nbuild = """\r\n[plans.x]\r\nshards = 0\r\n"""\r\n[plans]\r\nx.shards = 0\r\n', 7),
        ('[plans.x]\nmodes = [\n  "trianing",\n]', 2),
        ("\n[plans.y]\n[configs.default]", 3),
    ],
)
def test_a_mistake_is_placed_on_the_line_where_its_key_starts(tmp_path, text, line):
    (path := tmp_path / "speedtrap.toml").write_bytes(text.encode())
    with pytest.raises(UserError, match=f", line {line}, "):
        load_settings(path)
