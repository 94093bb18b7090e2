"""Each config takes effect, as the generated code or the trace shows."""

import json
import os
import re

import pytest
from conftest import WORKLOADS

from speedtrap.core.diagnostics import Diagnostics

pytestmark = pytest.mark.compiles

MODELS = ("Convolutional", "Transformer")
ON_CPU = (
    "default",
    "dynamic",
    "cpp_wrapper",
    "freezing",
    "max_autotune",
    "tuned_and_frozen",
    "aot_inductor",
    "export",
    "eager",
    "aot_eager",
    "scalar",
)
CUDA_ONLY = ("cudagraphs", "freezing_cudagraphs", "freeze_autotune_cudagraphs")
SETTINGS = """
[configs.tuned_and_frozen]
mode = "max-autotune-no-cudagraphs"
options = { freezing = true, max_autotune_gemm_backends = "CPP" }

[configs.scalar]
environment = { ATEN_CPU_CAPABILITY = "default" }
"""


@pytest.fixture(scope="module")
def outcomes(module_cli):
    (module_cli.folder / "speedtrap.toml").write_text(SETTINGS)
    configs = [f"--config={name}" for name in (*ON_CPU, *CUDA_ONLY)]
    return module_cli.measure(WORKLOADS / "two_kinds.py", *configs, "--explain", "--name", "all")


@pytest.fixture
def explained(outcomes, module_cli):
    def read(model, config, pattern="code/*"):
        paths = (module_cli.store / "runs/all/explain").glob(f"*-{model}-{config}/{pattern}")
        return "\n".join(path.read_text() for path in paths)

    return read


@pytest.fixture
def torch_version(outcomes, module_cli):
    version = json.loads(module_cli("show", "all", "--format", "json").stdout)["environment"]["torch_version"]
    return tuple(map(int, version.split(".")[:2]))


@pytest.mark.parametrize("model", MODELS)
class TestTookEffect:
    def test_what_can_run_passes_and_the_rest_says_why(self, outcomes, model, torch_version):
        for config in ON_CPU:
            expected = "skipped" if config == "aot_inductor" and torch_version < (2, 6) else "pass"
            assert outcomes[model, config]["status"] == expected, (config, outcomes[model, config]["reason"])
        for config in CUDA_ONLY:
            outcome = outcomes[model, config]
            assert (outcome["status"], outcome["metrics"]) == ("skipped", {})
            assert "cuda only" in outcome["reason"]

    @pytest.mark.parametrize(
        ("config", "sign"),
        [
            ("dynamic", r"\bs\d+ = arg"),
            ("cpp_wrapper", "inductor_entry_impl"),
            ("freezing", "_frozen_param"),
            ("tuned_and_frozen", "micro_gemm"),
        ],
    )
    def test_in_the_generated_code(self, explained, model, config, sign):
        assert re.search(sign, explained(model, config))
        assert not re.search(sign, explained(model, "default"))

    def test_dynamic_ran_a_second_batch_size(self, outcomes, model):
        assert outcomes[model, "dynamic"]["evidence"]["second_batch_size_reused_graphs"]

    def test_max_autotune_reached_inductor(self, outcomes, model):
        assert "max_autotune=True" in outcomes[model, "max_autotune"]["evidence"]["inductor_options"]
        assert "inductor_options" not in outcomes[model, "default"]["evidence"]

    def test_aot_inductor_runs_a_package_and_not_dynamo(self, explained, model, torch_version):
        if torch_version < (2, 6):
            pytest.skip("packages came with torch 2.6")
        assert "AOTInductorModel" in explained(model, "aot_inductor")
        assert "Torch-Compiled Region" not in explained(model, "aot_inductor", "compiled.txt")

    def test_a_wrapper_in_cpp_has_its_code_recorded(self, outcomes, model, torch_version):
        for config in ("cpp_wrapper", "aot_inductor")[: 1 + (torch_version >= (2, 6))]:
            code = Diagnostics(packed_code=outcomes[model, config]["diagnostics"]["packed_code"]).code
            assert outcomes[model, config]["code_hash"] and any(name.startswith("cpp_fused") for name in code)

    def test_export_is_checked_and_not_timed(self, outcomes, explained, model):
        assert outcomes[model, "export"]["accuracy"]
        assert "speedup" not in outcomes[model, "export"]["metrics"]
        assert not explained(model, "export")

    def test_the_eager_backends_capture_and_generate_nothing(self, explained, model):
        for config in ("eager", "aot_eager"):
            assert "Torch-Compiled Region" in explained(model, config, "compiled.trace.json")
            assert "cpp_fused" not in explained(model, config)
        # AOTAutograd works below the composite operations that Dynamo alone leaves in place.
        assert "aten::linear" in explained(model, "eager", "compiled.trace.json")
        assert "aten::linear" not in explained(model, "aot_eager", "compiled.trace.json")

    def test_a_configs_variables_are_set_before_torch_is_imported(self, explained, model):
        assert "at::vec::Vectorized" in explained(model, "default", "code/*.py")
        assert "at::vec::Vectorized" not in explained(model, "scalar", "code/*.py")


def test_dynamic_notices_a_model_that_specialises(cli):
    (cli.folder / "fixed.py").write_text(
        "import speedtrap, torch\n"
        "@speedtrap.workload\n"
        "def unrolled(): return speedtrap.Workload(lambda x: sum(x[i] for i in range(len(x))), torch.randn(3, 5))\n"
        "@speedtrap.workload\n"
        "def single(): return speedtrap.Workload(lambda x: x + 1, torch.randn(1, 5))\n"
        "@speedtrap.workload\n"
        "def wrong_too():\n"
        "    return speedtrap.Workload(lambda x: x.view(15) + torch.compiler.is_compiling(), torch.randn(3, 5))\n"
    )
    unrolled, single, wrong_too = cli.measure("fixed.py", "--config", "dynamic", code=1).values()
    assert (unrolled["status"], single["status"], wrong_too["status"]) == ("not_compiled", "skipped", "wrong")
    assert "batch of 3 only" in unrolled["reason"]


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_workers_have_cores_of_their_own(cli):
    (cli.folder / "cores.py").write_text(
        "import os, pathlib, time, speedtrap, torch\n"
        "def build(name):\n"
        "    pathlib.Path(name + '.cores').write_text(' '.join(map(str, os.sched_getaffinity(0))))\n"
        "    while len(list(pathlib.Path().glob('*.cores'))) < 2: time.sleep(0.05)\n"
        "    return speedtrap.Workload(lambda x: x + 1, torch.ones(3))\n"
        "@speedtrap.workload\n"
        "def first(): return build('first')\n"
        "@speedtrap.workload\n"
        "def second(): return build('second')\n"
    )
    outcomes = cli.measure("cores.py", "--config", "eager", "--workers", 2, "--timeout", 120)
    first, second = (set(path.read_text().split()) for path in cli.folder.glob("*.cores"))
    assert not first & second
    assert all(outcome["evidence"]["threads"] <= len(first) for outcome in outcomes.values())
