"""Real scripts, measured as they are."""

import os
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from conftest import PYTHON_UNDER_TEST, SHARED, WORKLOADS

from speedtrap.core.environment import visible_devices
from speedtrap.core.run import Options

pytestmark = pytest.mark.compiles

LOOPS = WORKLOADS / "scripts/loops.py"
FAULTY_LINE = next(number for number, line in enumerate(LOOPS.read_text().splitlines(), 1) if "faulty line" in line)
EXPECTED = {
    "endless": ("pass", "training", ""),
    "wrong_gradient": ("wrong", "training", f"loops.py:{FAULTY_LINE}): gradient of"),
    "wrong_under_checkpointing": ("wrong", "training", "gradient of"),
    "backward_draws_again": ("wrong", "training", "does not fit the compiled forward pass"),
    "slow_now_and_then": ("pass", "inference", ""),
    "whole_step": ("pass", "training", ""),
    "rounds": ("pass", "inference", ""),
    "marked": ("pass", "inference", ""),
    "changing_shapes": ("pass", "inference", ""),
    "wrong_on_a_later_shape": ("wrong", "training", "of 1x8"),
    "waits_for_its_loader": ("pass", "inference", ""),
    "short": ("pass", "training", ""),
    "too_short": ("unchecked", "training", "too soon to be timed"),
    "raises": ("eager_error", "training", "KeyError: 'no such batch'"),
    "does_not_compile": ("compile_error", "unknown", "ZeroDivisionError"),
    "has_nothing_to_compile": ("not_compiled", "inference", "no graph"),
    "forgets_the_compiled_model": ("not_compiled", "unknown", "never called what torch.compile returned"),
    "ranks": ("pass", "training", ""),
}
COMMANDS = {name: f"python loops.py {name}" for name in EXPECTED} | {
    "endless": "sh wrapper.sh",
    "ranks": "python -m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2 loops.py ranks",
}


@pytest.fixture(scope="module")
def scripts(module_cli):
    shutil.copy(LOOPS, module_cli.folder)
    (module_cli.folder / "wrapper.sh").write_text("python loops.py endless\ntouch saved-by-the-shell\n")
    tables = (f'[scripts.{name}]\ncommand = "{command}"\n' for name, command in COMMANDS.items())
    (module_cli.folder / "speedtrap.toml").write_text("".join(tables))
    outcomes = module_cli.measure("scripts", "--threads", 1, "--timeout", 300, code=1, env={"GLOO_SOCKET_IFNAME": "lo"})
    return {name: outcome for (name, _), outcome in outcomes.items()}


@pytest.mark.parametrize("name", EXPECTED)
def test_status_mode_and_reason(scripts, name):
    status, mode, reason = EXPECTED[name]
    assert (scripts[name]["status"], scripts[name]["cell"]["mode"]) == (status, mode), scripts[name].get("reason")
    assert reason in scripts[name].get("reason", "")


def test_a_script_has_every_metric(scripts):
    assert set(scripts["endless"]["metrics"]) == {
        *("speedup", "latency_ms", "eager_latency_ms", "compile_s", "compile_cpu_s", "graph_breaks", "recompiles"),
        *("peak_memory_bytes", "eager_peak_memory_bytes"),
    }
    evidence = scripts["endless"]["evidence"]
    assert evidence["compiled_graphs_in_eager"] == 0
    assert evidence["outside_compiled"] > 0.5
    found = scripts["endless"]["diagnostics"]
    assert ("Dynamo" in found["phases_s"], found["not_measured"]) == (True, {})
    assert found["kernels_ms"] and found["eager_kernels_ms"]
    assert scripts["rounds"]["cell"]["dtype"] == "amp"


@pytest.mark.parametrize(
    ("name", "step", "slept_ms"),
    [
        ("endless", "step of AdamW", 30),
        ("whole_step", "step of Adam", 0),
        ("rounds", "call of Sequential", 20),
        ("marked", "speedtrap.step()", 20),
        ("slow_now_and_then", "call of", 25),
        ("ranks", "step of AdamW", 20),
        ("waits_for_its_loader", "call of", 30),
    ],
)
def test_a_step_is_what_its_author_would_call_one(scripts, name, step, slept_ms):
    assert step in scripts[name]["evidence"]["step"]
    assert scripts[name]["metrics"]["latency_ms"] > slept_ms


def test_stopping_saves_nothing_and_leaves_nothing_running(scripts, module_cli):
    assert [path.name for path in module_cli.folder.glob("saved-*")] == ["saved-by-short"]
    assert not psutil.pid_exists(int((module_cli.folder / "loader.pid").read_text()))


def test_changing_shapes(scripts, module_cli):
    metrics, evidence = scripts["changing_shapes"]["metrics"], scripts["changing_shapes"]["evidence"]
    assert metrics["recompiles"] == 1
    assert 0 < evidence["recompile_s"] < metrics["compile_s"]
    assert evidence["latency_ms at 2x8"] < metrics["latency_ms"] < evidence["p95_latency_ms"]
    assert "1 recompile stalled it" in module_cli("show", "latest", "changing_shapes").stdout
    [recompile] = scripts["changing_shapes"]["diagnostics"]["recompiles"]
    assert "size mismatch" in recompile["guard"]


def test_ranks_are_one_cell_without_the_wrappers_graph_breaks(scripts):
    assert (scripts["ranks"]["evidence"]["ranks"], scripts["ranks"]["metrics"]["graph_breaks"]) == (2, 0)


def test_a_config_replaces_its_arguments_and_a_failed_run_keeps_its_cell(cli):
    shutil.copy(LOOPS, cli.folder)

    def run(code):
        options = ("--device", "cpu", "--python", PYTHON_UNDER_TEST, "--config", "eager")
        cli("run", *options, "--", "python", "loops.py", "wrong_gradient", code=code)
        return cli.outcomes()["loops", "eager"]

    sound = run(code=0)
    (cli.folder / "loops.py").write_text("import no_such_module")
    broken = run(code=1)
    assert (sound["status"], broken["status"]) == ("pass", "eager_error")
    assert "No module named 'no_such_module'" in broken["reason"]
    assert broken["cell"] == sound["cell"]


def test_a_command_that_reaches_another_torch_is_not_measured(cli):
    where = subprocess.check_output([PYTHON_UNDER_TEST, "-c", "import torch; print(torch.__path__[0])"], text=True)
    other = cli.folder / "other/torch"
    other.mkdir(parents=True)
    for path in Path(where.strip()).iterdir():
        (shutil.copy if path.name == "__init__.py" else os.symlink)(path, other / path.name)
    (cli.folder / "run.sh").write_text(f'PYTHONPATH="$PYTHONPATH:other" python {LOOPS} marked')
    cli("run", "--device", "cpu", "--python", PYTHON_UNDER_TEST, "--", "sh", "run.sh")
    [outcome] = cli.outcomes().values()
    assert (outcome["status"], "not the one under test" in outcome["reason"]) == ("skipped", True)


@pytest.mark.skipif(not (SHARED / "cases").is_dir(), reason="needs the shared cases")
def test_an_ordinary_training_script_with_dropout(cli):
    command = ("python", SHARED / "cases/train.py", "--checkpoint", "weights.pt")
    cli("run", "--device", "cpu", "--python", PYTHON_UNDER_TEST, "--", *command)
    [outcome] = cli.outcomes().values()
    assert (outcome["status"], outcome["cell"]["mode"]) == ("pass", "training")
    assert not (cli.folder / "weights.pt").exists()


@pytest.mark.parametrize(
    "given",
    [{}, {"CUDA": "3,2"}, {"HIP": "5,4", "CUDA": "0"}, {"ROCR": "6,7"}, {"ROCR": "4,5,1", "HIP": "0,2"}],
    ids=str,
)
def test_a_script_sees_only_the_gpu_that_was_locked_for_it(monkeypatch, tmp_path, given):
    from speedtrap.worker.script.processes import _variables

    others = {name: value for name, value in os.environ.items() if not name.endswith("_VISIBLE_DEVICES")}
    monkeypatch.setattr(os, "environ", others | {f"{name}_VISIBLE_DEVICES": value for name, value in given.items()})
    locked = (visible_devices("cuda") or ["0", "1"])[1]
    job = SimpleNamespace(cell=SimpleNamespace(device="cuda"), device_index=1, options=Options())
    monkeypatch.setattr(os, "environ", _variables(job, tmp_path))
    assert visible_devices("cuda") == [locked]
