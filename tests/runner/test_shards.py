"""Shards cover a plan once, agree on it, and merge in any order. Runs keep to time limits and take turns."""

import dataclasses
import itertools
import json
import random
import shutil
import subprocess
import time

import pytest
from conftest import PYTHON_UNDER_TEST, WORKLOADS, Cli
from history_files import Tool, add_run
from hypothesis import given, settings
from hypothesis import strategies as st
from slurm_cluster import wait_until

from speedtrap import Cell, Entry, Status, Store
from speedtrap.core.cell import Outcome
from speedtrap.core.config import BUILT_IN_CONFIGS
from speedtrap.core.environment import Environment, Machine
from speedtrap.core.errors import UserError
from speedtrap.core.run import Plan, Run
from speedtrap.plan.durations import recent_durations
from speedtrap.plan.shards import balance, divide
from speedtrap.runner.resources import JOB_STARTED, seconds_left

CELLS = st.builds(
    Cell,
    st.sampled_from(["one", "other"]),
    st.sampled_from("abcdefghijkl"),
    st.sampled_from(["default", "cudagraphs", "freezing"]),
    st.sampled_from(["training", "inference"]),
    st.just("amp"),
    st.just("cpu"),
)
TIMM = ("run", "timm_models", "--config", "default", "--config", "dynamic", "--device", "cpu")


def plan_of(cells):
    entries = {suite: {name: Entry(name, "") for name in "abcdefghijkl"} for suite in ("one", "other")}
    return Plan(list(cells), configs=BUILT_IN_CONFIGS, entries=entries)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.dictionaries(CELLS, st.none() | st.floats(0, 1e6), min_size=1, max_size=40), st.integers(1, 30))
def test_shards_cover_a_plan_exactly_once_and_keep_a_workload_together(seconds, count):
    past = {cell: each for cell, each in seconds.items() if each is not None}
    plan = divide(plan_of(seconds), count, past)
    shards = [plan.cells_of(number + 1) for number in range(count)]
    assert sorted(itertools.chain(*shards)) == sorted(seconds)
    workloads = [{(cell.suite, cell.workload) for cell in shard} for shard in shards]
    assert sum(map(len, workloads)) == len(set().union(*workloads))
    assert divide(plan_of(reversed(seconds)), count, past).shards == plan.shards[::-1]


def test_the_longest_shard_is_near_the_best_that_trying_everything_finds():
    def longest(seconds, shards):
        return max(sum(each for each, shard in zip(seconds, shards, strict=True) if shard == n) for n in (1, 2, 3))

    draw = random.Random(1)
    # Longest-first alone gives 11 for the first of these, and the best is 9.
    for seconds in [[5, 5, 4, 4, 3, 3, 3], *([draw.lognormvariate(0, 0.5) for _ in range(7)] for _ in range(15))]:
        best = min(longest(seconds, (1, *rest)) for rest in itertools.product((1, 2, 3), repeat=6))
        assert longest(seconds, balance(seconds, 3)) <= 1.05 * best


def listed(tool, *arguments):
    return [cell["workload"] for cell in json.loads(tool(*TIMM, "--dry-run", "--format", "json", *arguments).stdout)]


def test_history_balances_shards_and_a_durations_file_carries_it_to_another_store(tmp_path):
    tool, other = Tool(tmp_path / "one"), Tool(tmp_path / "other")
    slow, *rest = names = list(dict.fromkeys(listed(tool)))
    cells = {name: Cell("timm_models", name, "default", "inference", "float32", "cpu") for name in names}
    seconds = {slow: 1000.0} | dict.fromkeys(rest, 1.0)
    add_run(
        tool.store, "before", [Outcome(cells[name], Status.PASS, seconds={"total": seconds[name]}) for name in names]
    )
    assert listed(tool, "--shard", "1/2") == [slow, slow] != listed(other, "--shard", "1/2")
    assert list(dict.fromkeys(listed(tool, "--shard", "2/2"))) == rest
    (file := tmp_path / "durations").write_text(tool("store", "durations").stdout)
    assert listed(other, "--shard", "1/2", "--durations", file) == [slow, slow]
    file.write_text("resnet50,12")
    assert "store durations" in other(*TIMM, "--dry-run", "--shard", "1/2", "--durations", file, code=2).stderr


@pytest.mark.parametrize(
    ("shard", "message"),
    [("0/2", "count from 1"), ("3/2", "no shard 3/2"), ("1/0", "1 to 256"), ("1/257", "1 to 256"), ("2", "I/N")],
)
def test_a_shard_out_of_range_is_refused(tmp_path, shard, message):
    assert message in Tool(tmp_path)(*TIMM, "--shard", shard, code=2).stderr


def shard_store(path, number, torch="2.9", past=None):
    """One of three shards, measured on a machine of its own."""
    plan = divide(plan_of(Cell("one", name, "default", "inference", "amp", "cpu") for name in "abcdef"), 3, past or {})
    environment = Environment(Machine(host=f"host{number}"), packages={"torch": torch})
    (tool := Tool(path)).store.create(Run("night", f"2026-03-02T07:0{number}:00+00:00", plan, environment))
    with tool.store.journal("night", number) as journal:
        journal.append(*(Outcome(cell, Status.PASS) for cell in plan.cells_of(number)))
    return tool


def test_separate_stores_merge_to_the_same_run_in_every_order(tmp_path):
    shards, runs = [shard_store(tmp_path / f"shard{number}", number) for number in (1, 2, 3)], []
    for at, order in enumerate(itertools.permutations(shards)):
        merged = Tool(tmp_path / f"merged{at}")
        order[0]("store", "push", merged.path)
        merged("store", "pull", order[1].path)
        assert [each.reason for each in merged.store.read().outcomes if each.failed] == [
            f"planned, but never reported by shard {shards.index(order[2]) + 1}/3"
        ] * 2
        order[2]("store", "push", merged.path)
        runs.append(merged.store.read())
    assert not runs[0].failed
    assert runs == [runs[0]] * 6


def test_a_shard_of_another_environment_is_not_merged(tmp_path):
    one, other = shard_store(tmp_path / "one", 1), shard_store(tmp_path / "other", 2, torch="2.10")
    assert "torch changed from 2.9 to 2.10" in one("store", "pull", other.path, code=2).stderr
    assert len(one.store.read().missing) == 4


def test_shards_that_were_divided_differently_merge_with_a_warning(tmp_path, caplog):
    one = shard_store(tmp_path / "one", 1)
    past = {cell: 100 if cell.workload == "f" else 1 for cell in one.store.read().plan.cells}
    one("store", "pull", shard_store(tmp_path / "other", 2, past=past).path)
    assert "--durations" in caplog.text
    assert [cell.workload for cell in one.store.read().missing] == ["b", "f"]


def test_a_run_that_awaits_a_shard_does_not_yet_count_as_history(tmp_path):
    store = shard_store(tmp_path, 1).store
    plan = store.read().plan
    for number in (2, 3):
        assert recent_durations(store) == {}
        with store.journal("night", number) as journal:
            journal.append(Outcome(plan.cells_of(number)[0], Status.PASS, seconds={"total": number}))
    assert sorted(recent_durations(store).values()) == [2, 3]


def test_a_whole_run_and_its_shards_are_never_measured_at_once(tmp_path):
    store = shard_store(tmp_path, 1).store
    for held, wanted in ((0, 2), (2, 0), (2, 2)):
        with store.journal("night", held), pytest.raises(UserError, match="another"), store.journal("night", wanted):
            pass


GATED = ("run", "gated.py", "--config", "eager", "--device", "cpu", "--threads", 1, "--python", PYTHON_UNDER_TEST)


def machine(folder):
    folder.mkdir()
    shutil.copy(WORKLOADS / "gated.py", folder)
    return Cli(folder)


@pytest.mark.compiles
def test_shards_at_once_take_turns_and_a_lost_one_is_run_on_another_machine(tmp_path):
    here, there = machine(tmp_path / "here"), machine(tmp_path / "there")
    (here.folder / "hold-a").touch()
    (here.folder / "hold-b").touch()

    def start(shard):
        with (tmp_path / f"log{shard}").open("w") as log:
            command = here.command(*GATED, "--shard", f"{shard}/3")
            return subprocess.Popen(command, cwd=here.folder, env=here.variables(), stdout=log, stderr=log)

    with start(1) as first, start(2) as second:
        try:
            wait_until(lambda: any("Waiting for cpu" in log.read_text() for log in tmp_path.glob("log*")))
        finally:
            for hold in here.folder.glob("hold-*"):
                hold.unlink()
    assert (first.returncode, second.returncode) == (0, 0)
    processes = [line.split()[1] for line in (here.folder / "built").read_text().splitlines()]
    assert len(list(itertools.groupby(processes))) == 2
    (name,) = Store(here.store).names()
    assert [each["status"] for each in here.outcomes().values()] == ["pass", "pass", "missing", "pass"]

    there("store", "pull", here.store)
    late = (*GATED, "--shard", "3/3", "--name", name)
    assert "has 3 shards, not 4" in there("run", "--shard", "3/4", "--name", name, code=2).stderr
    assert "cannot join" in there(*late, code=2, env={"TORCHINDUCTOR_FREEZING": "1"}).stderr
    assert [cell["workload"] for cell in json.loads(there(*late, "--format", "json").stdout)] == ["c"]
    there("store", "push", here.store)
    assert not Store(here.store).read(name).failed


@pytest.mark.compiles
def test_a_run_stops_before_its_time_limit_and_keeps_what_it_has(tmp_path, monkeypatch):
    cli = machine(tmp_path / "here")
    (cli.folder / "hold-b").touch()
    monkeypatch.chdir(cli.folder)
    # Counted from the first cell, so that a slow start of torch cannot decide the test.
    monkeypatch.setattr("speedtrap.runner.resources.seconds_left", lambda minutes, spent_s: minutes * 60)
    result = Tool(cli.store)(*GATED, "-k", "^[abc]$", "--time-limit", 0.1, "--compile-cores", 999, code=1)
    first, *rest = Store(cli.store).read().outcomes
    assert first.status is Status.PASS
    assert {(each.status, each.reason) for each in rest} == {("missing", "the time limit of 0.1 minutes came first")}
    assert "--resume" in result.stderr
    with Store(cli.store).journal(Store(cli.store).resolve("latest")) as journal:
        journal.append(dataclasses.replace(first, cell=rest[0].cell))
    assert Store(cli.store).read().missing == [rest[1].cell]


def test_a_time_limit_leaves_a_margin_and_counts_from_the_start_of_the_job(monkeypatch):
    assert (seconds_left(720, 60), seconds_left(1, 7), seconds_left(1, 100)) == (720 * 60 - 660, 50, 0)
    monkeypatch.setenv(JOB_STARTED, str(int(time.time()) - 3600))
    assert seconds_left(720, 60) == pytest.approx(660 * 60 - 600, abs=30)
