"""Real compiles, through the command line."""

import json
import subprocess
from pathlib import Path

import pytest
from conftest import PYTHON_UNDER_TEST, WORKLOADS

pytestmark = pytest.mark.compiles

MISCOMPILED = WORKLOADS / "miscompiled.py"
METRICS = {
    "speedup",
    "latency_ms",
    "eager_latency_ms",
    "compile_s",
    "compile_cpu_s",
    "peak_memory_bytes",
    "eager_peak_memory_bytes",
    "graph_breaks",
    "recompiles",
}


def statuses(outcomes):
    return {key: outcome["status"] for key, outcome in outcomes.items()}


def test_a_bare_run_measures_the_smoke_suite_and_records_its_origin(cli):
    git = ["git", "-C", cli.folder, "-c", "user.name=t", "-c", "user.email=t@example.com"]
    subprocess.run([*git, "init", "-qb", "topic"], check=True)
    subprocess.run([*git, "commit", "-qm", "start", "--allow-empty"], check=True)
    outcomes = cli.measure(env={"GITHUB_EVENT_NAME": "schedule", "OMP_NUM_THREADS": "1", "UNRELATED": "private"})

    assert statuses(outcomes) == {(name, "default"): "pass" for name in ("mlp_mixer", "resnet8", "gpt")}
    for outcome in outcomes.values():
        assert set(outcome["metrics"]) == METRICS
        for name in ("speedup", "latency_ms", "eager_latency_ms"):
            assert outcome["intervals"][name][0] <= outcome["metrics"][name] <= outcome["intervals"][name][1]
        assert len(outcome["samples"]["latency_ms"]) >= 6
        assert 0 < outcome["accuracy"]["margin"] < 1
        assert outcome["evidence"]["cache_was_cold"]
        assert outcome["evidence"]["inputs_checked"] == 2
        assert outcome["evidence"]["recompiles_while_timing"] == 0
    assert len({outcome["workload_hash"] for outcome in outcomes.values()}) == 3

    stored = cli("show", "latest", "--format", "json").stdout
    run = json.loads(stored)
    assert run["trigger"] == "schedule"
    assert run["project"]["branch"] == "topic"
    assert run["project"]["commit"] == subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    environment = run["environment"]
    assert len(environment["torch_commit"]) == 40
    assert environment["torch_version"].startswith(environment["packages"]["torch"].partition("+")[0])
    assert environment["threads"]["intra_op"] == 1
    assert environment["variables"]["OMP_NUM_THREADS"] == "1"
    assert "private" not in stored


def test_warm_compile_and_explain(cli):
    [outcome] = cli.measure("smoke:gpt", "--warm-compile", "--explain", "--name", "one").values()
    assert outcome["metrics"]["warm_compile_s"] > 0
    assert outcome["evidence"]["warm_cache_hits"] > 0
    [folder] = (cli.store / "runs/one/explain").iterdir()
    assert json.loads((folder / "compiled.trace.json").read_text())["traceEvents"]
    assert any("cpp_fused" in path.read_text() for path in (folder / "code").glob("*.py"))

    assert outcome["diagnostics"]["cache_misses"] == {}
    assert any(name.startswith("cpp_fused") for name in json.loads((folder / "kernels.json").read_text()))
    [trace] = folder.glob("tlparse/*.log")
    assert '{"dynamo_start": ' in trace.read_text()
    assert f"tlparse {trace}" in cli("explain", "one", "gpt").stdout

    shown = cli("show", "one", "gpt").stdout
    command = next(line for line in shown.splitlines() if line.startswith("reproduce:"))
    [again] = cli.planned(*command.partition("speedtrap run")[2].split())
    assert again == {"run": None, **outcome["cell"]}


def test_the_workload_api(cli):
    outcomes = cli.measure(WORKLOADS / "api.py", "--config", "eager", "--config", "aot_eager", code=1)
    for config in ("eager", "aot_eager"):
        assert {name: status for (name, its), status in statuses(outcomes).items() if its == config} == {
            "keywords": "pass",
            "wrong_on_third_set": "wrong",
            "strict": "wrong",
            "tolerant": "pass",
            "own_check_passes": "pass",
            "own_check_fails": "wrong",
            "unavailable": "skipped",
            "unseeded_weights": "pass",
            "lazy": "pass",
        }
    assert "input set 3" in outcomes["wrong_on_third_set", "eager"]["reason"]
    assert outcomes["strict", "eager"]["accuracy"]["rule"] == "float64"
    assert outcomes["unavailable", "eager"]["reason"] == "needs more than a cpu"
    assert outcomes["keywords", "aot_eager"]["evidence"]["references"] == "shared"
    assert "references" not in outcomes["unseeded_weights", "aot_eager"]["evidence"]


def test_awkward_but_healthy_models_pass(cli):
    outcomes = cli.measure(WORKLOADS / "awkward.py", "--config", "aot_eager")
    names = ("fills_an_empty_cache", "GrowsATable", "CarriesState", "sparse_input", "from_a_partial")
    assert statuses(outcomes) == {(name, "aot_eager"): "pass" for name in names}


def test_gradients_are_checked_behind_a_method_a_closure_and_a_mask(cli):
    sources = (f"{MISCOMPILED}:method", f"{MISCOMPILED}:masked_closure")
    outcomes = cli.measure(*sources, "--mode=training", "--config=aot_eager", "--config=bad_backward", code=1)
    assert list(statuses(outcomes).values()) == ["pass", "wrong"] * 2


def test_peak_memory_is_the_true_peak_of_each_side(cli):
    outcomes = cli.measure(WORKLOADS / "memory.py")
    for (name, _), outcome in outcomes.items():
        assert outcome["metrics"]["eager_peak_memory_bytes"] == pytest.approx(200e6, rel=0.05), name
        if name == "fused_away":
            assert outcome["metrics"]["peak_memory_bytes"] < 1e6
        else:
            assert outcome["metrics"]["peak_memory_bytes"] == pytest.approx(200e6, rel=0.05), name


def test_faults_that_one_input_and_one_call_would_miss(cli):
    backends = ("remembers_its_first_answer", "goes_wrong_later")
    outcomes = cli.measure(f"{MISCOMPILED}:network", *(f"--config={name}" for name in backends), code=1)
    assert statuses(outcomes) == {("network", name): "wrong" for name in backends}


def test_training_checks_gradients_and_updates(cli):
    backends = ("aot_eager", "bad_backward", "skips_the_optimizer")
    arguments = (f"{MISCOMPILED}:network", "--mode", "training", *(f"--config={name}" for name in backends))
    good, backward, optimizer = cli.measure(*arguments, code=1).values()
    assert (good["status"], good["metrics"]["graph_breaks"]) == ("pass", 0)
    assert backward["status"] == optimizer["status"] == "wrong"
    assert backward["accuracy"]["tensor"] == "gradient of 0.weight"
    assert optimizer["accuracy"]["tensor"].startswith("updated ")


def test_random_operations_get_a_separate_accuracy_pass(cli):
    outcomes = cli.measure(
        f"{MISCOMPILED}:dropout", "--mode=training", "--config=default", "--config=bad_backward", code=1
    )
    assert statuses(outcomes) == {("dropout", "default"): "pass", ("dropout", "bad_backward"): "wrong"}
    assert "separate" in outcomes["dropout", "default"]["evidence"]["accuracy_pass"]


@pytest.mark.parametrize(("mode", "dtypes"), [("inference", ["bfloat16", "float16"]), ("training", ["amp"])])
def test_low_precision_passes(cli, mode, dtypes):
    arguments = ("smoke:gpt", "--mode", mode, *(f"--dtype={dtype}" for dtype in dtypes))
    cli("run", *arguments, "--device", "cpu", "--python", PYTHON_UNDER_TEST)
    outcomes = json.loads(cli("show", "latest", "--format", "json").stdout)["outcomes"]
    assert [(each["cell"]["dtype"], each["status"]) for each in outcomes] == [(dtype, "pass") for dtype in dtypes]
    assert all(each["accuracy"]["margin"] > 0 for each in outcomes)


def test_another_environment_is_measured_as_it_is_and_left_unchanged(cli):
    """An environment that sees torch's folder, but no speedtrap and none of its installed hooks."""
    where = "import torch, pathlib; print(pathlib.Path(torch.__file__).parents[1])"
    packages = Path(subprocess.check_output([PYTHON_UNDER_TEST, "-c", where], text=True).strip())
    subprocess.run([PYTHON_UNDER_TEST, "-m", "venv", "--without-pip", cli.folder / "other"], check=True)
    [own] = cli.folder.glob("other/lib/*/site-packages")
    for package in packages.iterdir():
        if not any(word in package.name for word in ("speedtrap", "msgspec", ".pth", "__pycache__")):
            (own / package.name).symlink_to(package)
    (own / "only_there.py").write_text("SIZE = 3")
    (cli.folder / "model.py").write_text(
        "import importlib.util, only_there, speedtrap, torch\n"
        "assert importlib.util.find_spec('msgspec') is None\n"
        "@speedtrap.workload\n"
        "def add(): return speedtrap.Workload(lambda x: x + 1, torch.ones(only_there.SIZE))\n"
    )
    before = set(own.iterdir())
    cli("run", "model.py", "--python", "other", "--device", "cpu", "--config", "eager")
    assert statuses(cli.outcomes()) == {("add", "eager"): "pass"}
    assert set(own.iterdir()) == before
    assert not (cli.folder / "__pycache__").exists()
