"""Measuring on CUDA. `pytest -m gpu` runs these and the suites' GPU tests."""

import json
import subprocess

import pytest
from conftest import PYTHON_UNDER_TEST, WORKLOADS

pytestmark = pytest.mark.gpu

WITH_GRAPHS = ("cudagraphs", "dynamic", "freezing_cudagraphs", "max_autotune", "freeze_autotune_cudagraphs")
WITHOUT_GRAPHS = ("default", "cpp_wrapper", "freezing", "aot_inductor", "eager", "aot_eager")


def assert_all_pass(outcomes):
    assert {key: outcome["reason"] for key, outcome in outcomes.items() if outcome["status"] != "pass"} == {}


@pytest.mark.parametrize("model", ["Convolutional", "Transformer"])
@pytest.mark.parametrize("configs", [WITH_GRAPHS, (*WITHOUT_GRAPHS, "export")], ids=["graphs", "no-graphs"])
def test_every_config_runs_and_graphs_replay_where_they_should(cli, model, configs):
    source = f"{WORKLOADS / 'two_kinds.py'}:{model}"
    outcomes = cli.measure(source, "--dtype=bfloat16", *(f"--config={name}" for name in configs), device="cuda")
    assert_all_pass(outcomes)
    for (_, config), outcome in outcomes.items():
        assert (outcome["evidence"].get("cuda_graph_replays", 0) > 0) == (config in WITH_GRAPHS), config
        if config != "export":
            assert outcome["evidence"]["recompiles_while_timing"] == 0
            assert outcome["metrics"]["peak_memory_bytes"] > 0


@pytest.mark.parametrize("model", ["resnet8", "gpt"])
def test_training_with_a_compiled_optimizer(cli, model):
    arguments = (f"smoke:{model}", "--mode=training", "--dtype=amp", "--config=default", "--config=cudagraphs")
    outcomes = cli.measure(*arguments, device="cuda")
    assert_all_pass(outcomes)
    # Forward, backward and the optimizer.
    assert outcomes[model, "cudagraphs"]["evidence"]["cuda_graph_replays"] >= 3
    assert outcomes[model, "cudagraphs"]["evidence"]["references"] == "shared"


def test_the_smoke_suite_and_a_warm_compile(cli):
    outcomes = cli.measure("--warm-compile", device="cuda")
    assert_all_pass(outcomes)
    assert all(outcome["evidence"]["warm_cache_hits"] for outcome in outcomes.values())
    assert json.loads(cli("show", "latest", "--format=json").stdout)["environment"]["machine"]["accelerator"]


def test_peak_memory_counts_a_graphs_pool(cli):
    (cli.folder / "pool.py").write_text(
        "import speedtrap, torch\n"
        "@speedtrap.workload\n"
        "def product():\n"
        "    operands = torch.randn(40000, 64), torch.randn(64, 25000)\n"
        "    return speedtrap.Workload(lambda a, b: (a @ b).amax(1), operands)\n"
    )
    outcomes = cli.measure("pool.py", "--config=default", "--config=cudagraphs", device="cuda")
    for outcome in outcomes.values():
        assert outcome["metrics"]["peak_memory_bytes"] == pytest.approx(4e9, rel=0.05)
        assert outcome["metrics"]["eager_peak_memory_bytes"] == pytest.approx(4e9, rel=0.05)


def test_faults_get_their_status_and_the_next_cell_runs(cli):
    names = {
        "AsksForTooMuch": "oom",
        "WrongWhenCompiled": "wrong",
        "NanWhenCompiled": "wrong",
        "ChangesItsInput": "pass",
        "KeepsStateInPlace": "pass",
        "Healthy": "pass",
    }
    sources = [f"{WORKLOADS / 'faults.py'}:{name}" for name in names]
    outcomes = cli.measure(*sources, "--config=cudagraphs", code=1, device="cuda")
    assert {name: outcome["status"] for (name, _), outcome in outcomes.items()} == names


def test_dropout_and_a_wrong_gradient(cli):
    arguments = (f"{WORKLOADS / 'miscompiled.py'}:dropout", "--mode=training", "--dtype=amp")
    outcomes = cli.measure(*arguments, "--config=cudagraphs", "--config=bad_backward", code=1, device="cuda")
    assert [outcome["status"] for outcome in outcomes.values()] == ["pass", "wrong"]


def test_another_process_on_the_gpu_marks_the_timing(cli):
    hog = "import torch; x = torch.randn(4096, 4096).cuda(); print(flush=True)\nwhile True: (x @ x).sum().item()"
    with subprocess.Popen([PYTHON_UNDER_TEST, "-c", hog], stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            [outcome] = cli.measure("smoke:gpt", "--config=eager", device="cuda").values()
        finally:
            process.kill()
    assert outcome["evidence"]["quiet_while_timing"] is False
