"""Each planned cell ends with one outcome, whatever its workload does."""

import json
import signal
import subprocess
import time

import psutil
import pytest
from conftest import PYTHON_UNDER_TEST, WORKLOADS

pytestmark = pytest.mark.compiles

TOKEN = "hf_a1b2c3d4e5f6g7h8"
EXPECTED = {
    "Unreachable": ("eager_error", "a_package_that_is_not_there"),
    "Segfaults": ("crash", "Segmentation fault"),
    "Hangs": ("timeout", "in the eager phase"),
    "ExitsEarly": ("crash", "exited with code 0"),
    "ExitsHard": ("crash", "exited with code 0"),
    "KillsItsParent": ("crash", "SIGKILL"),
    "FillsMemory": ("oom", "memory cap of 2.00 GB"),
    "AsksForTooMuch": ("oom", "allocate"),
    "RaisesInEager": ("eager_error", "ValueError: no good"),
    "RaisesWhenCompiled": ("compile_error", "Error"),
    "WrongWhenCompiled": ("wrong", "output['parts'][1]"),
    "NanWhenCompiled": ("wrong", "NaN"),
    "Nondeterministic": ("nondeterministic", "two eager runs differ"),
    "NeverCompiled": ("not_compiled", "no graph"),
    "AlwaysRecompiles": ("not_compiled", "falls back to eager"),
    "OnlyNan": ("unchecked", "no finite number"),
    "PrintsJunk": ("pass", ""),
    "ChangesItsInput": ("pass", ""),
    "KeepsState": ("pass", ""),
    "KeepsStateInPlace": ("pass", ""),
    "BreaksTheGraph": ("pass", ""),
    "Healthy": ("pass", ""),
}


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.fixture(scope="module")
def faults(module_cli):
    files = (WORKLOADS / "fails_on_import.py", WORKLOADS / "faults.py")
    outcomes = module_cli.measure(*files, "--timeout", 20, "--memory-cap", 2, code=1, env={"SOME_TOKEN": TOKEN})
    return {workload: outcome for (workload, _), outcome in outcomes.items()}


def test_every_cell_has_an_outcome_in_order(faults):
    assert list(faults) == list(EXPECTED)


@pytest.mark.parametrize("name", EXPECTED)
def test_status_and_reason(faults, name):
    status, reason = EXPECTED[name]
    assert faults[name]["status"] == status, faults[name]["reason"]
    assert reason in faults[name]["reason"]
    assert ("speedup" in faults[name]["metrics"]) == (status in ("pass", "unchecked") or name == "AlwaysRecompiles")


def test_a_deadline_ends_daemons_too_and_the_log_says_where_it_hung(faults, module_cli):
    assert is_gone(int((module_cli.folder / "daemon.pid").read_text()))
    assert "faults.py" in module_cli("show", "latest", "Hangs", "--log").stdout
    assert "It hung at faults.py:34 in forward (" in module_cli("explain", "latest", "Hangs").stdout


def test_junk_cannot_command_the_terminal(faults, module_cli):
    log = module_cli("show", "latest", "PrintsJunk", "--log").stdout
    assert '{"status": "wrong"}' in log
    assert "\x1b" not in log
    assert len(log) < 1_100_000


def test_no_token_is_stored(faults, module_cli):
    assert "[SOME_TOKEN]" in faults["RaisesInEager"]["reason"]
    assert not [path for path in module_cli.store.rglob("*") if path.is_file() and TOKEN.encode() in path.read_bytes()]


def test_graph_breaks_have_reasons(faults):
    outcome = faults["BreaksTheGraph"]
    assert outcome["metrics"]["graph_breaks"] == sum(outcome["graph_break_reasons"].values()) > 0
    assert faults["Healthy"]["metrics"]["graph_breaks"] == 0


def test_export_has_no_zero_for_a_failure(faults, module_cli):
    records = [json.loads(line) for line in module_cli("export", "--format", "jsonl").stdout.splitlines()]
    assert [record["workload"] for record in records] == list(EXPECTED)
    assert next(record for record in records if record["workload"] == "Segfaults")["metrics"] == {}


WAITS = """
import pathlib, time, torch, speedtrap

@speedtrap.workload
def first():
    return speedtrap.Workload(lambda x: x + 1, torch.ones(3))

@speedtrap.workload
def second():
    pathlib.Path("waiting").touch()
    while not pathlib.Path("go").exists():
        time.sleep(0.1)
    return speedtrap.Workload(lambda x: x + 2, torch.ones(3))
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "kill-9"])
def test_an_interrupted_run_keeps_its_cells_leaves_nothing_and_resumes(cli, number):
    (cli.folder / "waits.py").write_text(WAITS)
    (scratch := cli.folder / "tmp").mkdir()
    arguments = ("run", "waits.py", "--config", "eager", "--device", "cpu", "--python", PYTHON_UNDER_TEST)
    with subprocess.Popen(cli.command(*arguments), cwd=cli.folder, env=cli.variables({"TMPDIR": str(scratch)})) as run:
        # The first is measured although the second, beside it, never ends.
        wait_until(lambda: (cli.folder / "waiting").exists() and list(cli.store.glob("runs/*/logs/*first*")))
        wait_until(lambda: cli.outcomes()["first", "eager"]["status"] == "pass")
        family = [process.pid for process in psutil.Process(run.pid).children(recursive=True)]
        if number == signal.SIGINT:
            assert "another process" in cli("run", "--resume", code=2).stderr
        run.send_signal(number)
    assert run.returncode == (130 if number == signal.SIGINT else -9)
    assert len(family) >= 3
    wait_until(lambda: all(map(is_gone, family)) and not list(scratch.glob("speedtrap-*")), seconds=10)
    before = cli.outcomes()
    assert [outcome["status"] for outcome in before.values()] == ["pass", "missing"]

    (cli.folder / "go").touch()
    if number == signal.SIGKILL:
        (cli.folder / "waits.py").write_text(WAITS.replace("x + 2", "x + 3"))
        assert "the code of second changed" in cli("run", "--resume", code=2).stderr
        (cli.folder / "waits.py").write_text(WAITS)
    cli(*(arguments if number == signal.SIGINT else ["run"]), "--resume")
    after = cli.outcomes()
    assert after["first", "eager"] == before["first", "eager"]
    assert after["second", "eager"]["status"] == "pass"
