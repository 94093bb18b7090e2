"""The night's steps, and what is left when one of them fails. Two whole weeks are in benchmarks/two_weeks.py."""

import os
import shutil
import signal
import subprocess
import sys
from datetime import datetime, timezone
from types import SimpleNamespace

import pytest
from conftest import PYTHON_UNDER_TEST, WORKLOADS
from history_files import Tool, outcome, plan_run
from nights import Nights
from projects import speedtrap_at
from slurm_cluster import wait_until

from speedtrap import Cell, Store
from speedtrap.automation.due import due_slots
from speedtrap.plan.settings import load_settings
from speedtrap.store.decision import BISECTED

SETTINGS = f"""
[plans.nightly]
suites = ["gated.py"]
select = ["^[ab]$"]
configs = ["eager"]
device = "cpu"
threads = 1
compile_cores = 999 # One cell at a time, so that it is known which one a kill interrupts.
python = "{PYTHON_UNDER_TEST}"
schedule = "0 7 * * *"
owners = ["ada"]

[cycle]
history = "shared"
issue = 1
dashboard = "site"
"""


@pytest.fixture
def tool(tmp_path, monkeypatch, github):
    monkeypatch.chdir(tmp_path)
    for name, value in github.env.items():
        monkeypatch.setenv(name, value)
    (tmp_path / "speedtrap.toml").write_text(SETTINGS)
    return Tool(tmp_path / ".speedtrap")


@pytest.fixture
def merge(tmp_path):
    """The arguments that conclude a night on which every cudagraphs cell became twice as slow."""
    (nights := Nights(tmp_path / "shards/shard-1")).add(10)
    return "cycle", "--merge", "shards", "--name", nights.add(changes={"cudagraphs": 2})


@pytest.mark.slow
def test_a_regression_is_saved_reported_published_and_told_once(tool, merge, github, tmp_path):
    for _ in range(2):
        assert "cudagraphs" in tool(*merge, code=1).stdout
    assert len(github.comments[1]) == 1
    assert [each.kind for each in Store(tmp_path / "shared").decisions()] == ["notified"]
    assert len(Store(tmp_path / "shared").names()) == 11
    assert (tmp_path / "site/index.html").exists()
    assert "cudagraphs" in (tool.path / "reports/night011.md").read_text()


@pytest.mark.slow
def test_failed_steps_cost_no_other_and_are_made_up_for(tool, merge, github, tmp_path):
    github.faults.append(("POST", 422, {}, False))
    (tmp_path / "site").write_text("in the way")
    error = tool(*merge, code=2).stderr.partition("Error: ")[2]
    assert "Posting failed" in error
    assert "Publishing the dashboard failed" in error
    assert len(Store(tmp_path / "shared").names()) == 11
    assert (tool.path / "reports/night011.md").exists()
    assert not tool.store.decisions()

    (tmp_path / "site").unlink()
    assert "Saving the history failed" in tool(*merge, "--history", "speedtrap.toml/x", code=2).stderr
    assert "@ada" in github.comments[1][0]["body"]
    # Without the history, a job's page would show one night alone.
    assert not (tmp_path / "site").exists()
    assert (tool.path / "dashboard/index.html").exists()


def test_testing_sends_nothing(tool, merge, github, tmp_path, monkeypatch):
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path / "summary"))
    assert "cudagraphs" in tool(*merge, "--testing", code=1).stdout
    assert github.requests == []
    assert {path.name for path in tmp_path.iterdir()} == {".speedtrap", "shards", "speedtrap.toml"}
    assert (tool.path / "dashboard/index.html").exists()
    assert not tool.store.decisions()


@pytest.mark.slow
def test_a_finding_that_cannot_be_bisected_says_why_and_is_not_tried_again(tool, merge, tmp_path):
    (tmp_path / "speedtrap.toml").write_text(SETTINGS + "bisect_minutes = 1")
    nights = Nights(tmp_path / "shards/shard-1")
    for plan in (tmp_path / "shards").rglob("plan.json"):
        entries = {"zoo": {cell.workload: {"name": cell.workload, "builder": "zoo:build"} for cell in nights.cells}}
        plan.write_text(plan.read_text().replace('"entries":{}', f'"entries":{entries}'.replace("'", '"')))
    assert "could not be bisected" in tool(*merge, code=1).stderr
    assert "Bisecting" not in tool(*merge, code=1).stderr


@pytest.fixture
def suspect(tmp_path, monkeypatch):
    """The arguments that conclude a night with a suspect, although another plan's run has started since."""
    (nights := Nights(tmp_path / "shards", configs=["default"])).add(12)
    name = nights.add(changes={"bert": 1.16})
    nights.add(plan="micro", cells=[Cell("micro", "gemv", "default", "inference", "amp", "cuda")])
    assert [each.state for each in nights.open()] == ["suspected"]

    def measure(*_):
        assert "GITHUB_TOKEN" not in os.environ
        return [True]

    # These nights are made up, on a GPU that is not here.
    monkeypatch.setattr("speedtrap.compare.confirm._measure", measure)
    return "cycle", "--merge", "shards", "--name", name


@pytest.mark.slow
def test_a_suspect_is_confirmed_and_bisected_without_the_token_and_the_report_knows(
    tool, suspect, github, tmp_path, monkeypatch
):
    (tmp_path / "speedtrap.toml").write_text(SETTINGS + 'build = "touch built"\nbisect_minutes = 1')
    (summary := tmp_path / "summary").write_text("Written before.\n")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(summary))

    def bisect_finding(store, finding, *_, **__):
        assert "GITHUB_TOKEN" not in os.environ
        store.decide(finding.decision(BISECTED, "It was commit abc123", store.names()[-1]))
        return SimpleNamespace(message="Found")

    monkeypatch.setattr("speedtrap.automation.cycle.bisect_finding", bisect_finding)
    assert "confirmed" in tool(*suspect, code=1).stdout
    assert (tmp_path / "built").exists()
    assert "abc123" in github.comments[1][-1]["body"]
    before, first_line, rest = summary.read_text().split("\n", 2)
    assert (before, "abc123" in rest, first_line in rest) == ("Written before.", True, False)


@pytest.mark.slow
def test_the_report_does_not_wait_for_a_device_that_another_run_keeps(tool, suspect, github, tmp_path):
    (tmp_path / "speedtrap.toml").write_text(SETTINGS + "confirm_minutes = 0.005")
    hold = "from speedtrap.runner.device_lock import turn\nwith turn('cuda', [], print): input('held\\n')"
    with subprocess.Popen([sys.executable, "-c", hold], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        assert "kept the device" in tool(*suspect).stderr
        other.communicate(b"\n")
    assert "suspected" in github.comments[1][0]["body"]


def test_a_night_that_keeps_killing_its_machine_is_saved_and_reported(tool, github, tmp_path):
    (slot,) = due_slots(tool.store, load_settings(), datetime.now(timezone.utc))
    plan_run(tool.store, slot.run_name, [outcome("a").cell])
    slot.attempts = 3
    slot.save(tool.store)
    assert "killed 3 times" in tool("cycle", code=2).stderr
    assert Store(tmp_path / "shared").names() == [slot.run_name]
    assert "missing" in github.comments[1][0]["body"]
    assert "Nothing is due" in tool("cycle").stdout


def test_a_failed_build_measures_nothing_is_told_and_is_not_repeated(tool, github, tmp_path):
    (tmp_path / "speedtrap.toml").write_text(SETTINGS + 'update = "env > updated"\nbuild = "exit 3"')
    assert "Due: nightly" in tool("cycle", "--dry-run").stdout
    assert not tool.path.exists()
    assert "the build command of [cycle] exited with code 3" in tool("cycle", code=2).stderr
    assert "exited with code 3" in github.comments[1][0]["body"]
    assert "GITHUB_TOKEN" not in (tmp_path / "updated").read_text()
    assert "Nothing is due. Next is nightly" in tool("cycle").stdout
    assert tool.store.names() == []


@pytest.mark.compiles
def test_cron_starts_a_night_once_and_finishes_it_after_a_power_cut(tool, github, tmp_path):
    def cron(time):
        return subprocess.run(speedtrap_at(time, "cycle"), capture_output=True, text=True, check=True).stdout

    shutil.copy(WORKLOADS / "gated.py", tmp_path)
    (tmp_path / "hold-b").touch()
    with subprocess.Popen(speedtrap_at("2026-03-02T07:00", "cycle")) as first:
        try:
            wait_until(lambda: (tmp_path / "built").exists() and "\nb " in (tmp_path / "built").read_text())
            assert "Another cycle is at work" in cron("2026-03-02T07:10")
        finally:
            first.send_signal(signal.SIGKILL)
    (tmp_path / "hold-b").unlink()
    cron("2026-03-02T09:00")
    assert "Nothing is due" in cron("2026-03-03T06:59")
    (name,) = Store(tmp_path / "shared").names()
    run = Store(tmp_path / "shared").read(name)
    assert (name, run.trigger, run.plan.owners, run.failed) == ("nightly-2026-03-02_0700", "schedule", ("ada",), False)
    assert [line[0] for line in (tmp_path / "built").read_text().splitlines()] == ["a", "b", "b"]
    assert len(github.comments[1]) == 1


@pytest.mark.parametrize(("history", "is_given"), [("s3://team/nightly", False), ("shared", True)])
def test_a_build_gets_a_buckets_keys_only_if_the_history_is_not_there(tool, tmp_path, monkeypatch, history, is_given):
    keys = {"AWS_ACCESS_KEY_ID": "some-key-id", "AWS_SECRET_ACCESS_KEY": "some-secret", "AWS_SESSION_TOKEN": "a-token"}
    for name, value in keys.items():
        monkeypatch.setenv(name, value)
    pulled_with = []
    monkeypatch.setattr("speedtrap.automation.cycle.Cycle._pull", lambda _: pulled_with.extend(os.environ))
    (tmp_path / "speedtrap.toml").write_text(SETTINGS + 'build = "env | cut -d= -f1 > seen; exit 1"')
    tool("cycle", "--plan", "nightly", "--history", history, "--testing", code=2)
    seen = set((tmp_path / "seen").read_text().split())
    assert (keys.keys() & seen, "GITHUB_TOKEN" in seen) == (keys.keys() if is_given else set(), False)
    assert keys.keys() <= {*pulled_with} & os.environ.keys()
