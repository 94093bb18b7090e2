"""Cells compile side by side, and whatever is timed has the machine to itself."""

import itertools
import json
import os
import random
import threading
import time
from typing import NamedTuple

import pytest
from conftest import WORKLOADS

from speedtrap.core import jobs
from speedtrap.core.groups import grouped
from speedtrap.runner import resources
from speedtrap.runner.job_watch import Pause
from speedtrap.runner.scheduler import Scheduler, Task

GIB = 1 << 30


class Machine:
    """Cells of plain threads that ask as a worker does, and say what they hold."""

    def __init__(self, seed, memory_bytes=GIB // 10):
        self.seed, self.memory_bytes = seed, memory_bytes
        self.holds, self.faults, self.timed_with, self.most_live = {}, [], {}, 0

    def use(self, ticket, name, what):
        self.holds[name] = what
        for other, held in list(self.holds.items()):
            if other != name and ("all" in what | held or what & held):
                self.faults.append((name, what, other, held))
        self.most_live = max(self.most_live, len(ticket.scheduler.tickets))
        ticket.room_for(self.memory_bytes)
        time.sleep(0.0005)
        del self.holds[name]

    def cell(self, name, ticket):
        chance = random.Random(f"{self.seed} {name}")
        if ticket.task.needs_machine:
            return self.use(ticket, name, {"all"})
        for to_compile in (False, True):
            cores = set(ticket.serve(jobs.WantCores(to_compile))) or {"all"}
            assert not (to_compile and "all" in cores)
            for _ in range(chance.randrange(1, 6)):
                ticket.serve(jobs.WantDevice(holds := chance.random() < 0.5, GIB))
                self.use(ticket, name, cores | ({"device"} if holds else set()))
                if ticket.must_pause():
                    ticket.serve(Pause())
        if chance.random() < 0.1:
            return None
        ticket.serve(jobs.WantMachine(shares_eager=True))
        for _ in range(chance.randrange(1, 4)):
            self.use(ticket, name, {"all"})
            place, names = ticket.serve(jobs.Gather(name))
            assert names[place] == name
            self.timed_with.setdefault(name, names)
        return None

    def run(self, workloads, configs, slots, memory_bytes=100 * GIB):
        ended = []

        def task(name, first):
            return Task(lambda ticket: ended.append(self.cell(name, ticket) or name), name[0] == 5, first)

        firsts = [task((workload, 0), None) for workload in range(workloads)]
        tasks = [[first, *(task((n, config), first) for config in range(1, configs))] for n, first in enumerate(firsts)]
        Scheduler([(core,) for core in range(slots)], memory_bytes, threading.Event()).run(iter(tasks))
        assert sorted(ended) == list(itertools.product(range(workloads), range(configs)))
        assert self.faults == []


@pytest.mark.parametrize("seed", range(12))
def test_every_cell_ends_and_none_shares_what_it_holds(seed):
    (machine := Machine(seed)).run(workloads=7, configs=1 + seed % 3, slots=[2, 3, 4, 8][seed % 4])
    for name, together in machine.timed_with.items():
        assert sorted(together) == sorted(other for other in machine.timed_with if other[0] == name[0])


def test_memory_limits_how_many_live_at_once():
    (roomy := Machine(0)).run(workloads=4, configs=3, slots=4)
    (tight := Machine(0)).run(workloads=4, configs=3, slots=4, memory_bytes=GIB)
    assert tight.most_live == 1
    assert roomy.most_live >= 4


def test_an_error_in_one_cell_releases_those_that_wait():
    def fails(_):
        raise OSError("no space left")

    first = Task(lambda ticket: ticket.serve(jobs.WantMachine(shares_eager=True)))
    with pytest.raises(OSError, match="no space left"):
        Scheduler([(0,), (1,)], 100 * GIB, threading.Event()).run(iter([[first, Task(fails, after=first)]]))


@pytest.mark.parametrize(("cores", "each"), [(1, 1), (2, 1), (3, 1), (6, 2), (16, 2), (64, 4)])
def test_compiles_get_whole_cores_of_their_own(monkeypatch, cores, each):
    monkeypatch.setattr(resources, "physical_cores", lambda: [[core, core + cores] for core in range(cores)])
    slots = resources.compile_slots()
    assert [len(slot) for slot in slots] == [2 * each] * (cores // each)
    assert len(set(itertools.chain(*slots))) == 2 * each * len(slots)


class Note(NamedTuple):
    what: str
    pid: int
    start: float
    end: float
    cores: list[int]


SETTINGS = """
[configs.slows_eager]
backend = "side_by_side:slows_eager"
[configs.one]
backend = "side_by_side:backend"
[configs.two]
backend = "side_by_side:backend"
"""


@pytest.fixture
def measure(cli):
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("needs two cores")
    (info := cli.folder / "site/shared-1.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: shared\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[speedtrap.devices]\nshared = side_by_side:Shared\n")
    (cli.folder / "site/side_by_side.py").write_text((WORKLOADS / "side_by_side.py").read_text())
    (cli.folder / "cells.py").write_text(
        "import side_by_side, speedtrap\n"
        + "".join(
            f"@speedtrap.workload\ndef {name}():\n    return side_by_side.{name}()\n"
            for name in ("wants_a_port", "first", "second")
        )
    )
    (cli.folder / "speedtrap.toml").write_text(SETTINGS)
    options, variables = ("--compile-cores", 1, "--timeout", 100), {"PYTHONPATH": str(cli.folder / "site")}
    return lambda *arguments: cli.measure(*arguments, *options, device="shared", env=variables)


@pytest.mark.compiles
def test_a_config_that_slows_its_eager_side_lends_it_to_no_other(measure):
    outcomes = measure("cells.py:first", "--config", "slows_eager", "--config", "eager")
    assert outcomes["first", "slows_eager"]["metrics"]["eager_latency_ms"] > 50
    assert outcomes["first", "eager"]["metrics"]["eager_latency_ms"] < 25


@pytest.mark.compiles
def test_real_cells_on_a_plug_in_device(cli, measure):
    outcomes = measure("cells.py", "--config", "one", "--config", "two")
    assert [outcome["status"] for outcome in outcomes.values()] == ["pass"] * 6
    # On a busy machine, one may have found the other's eager side unlike its own.
    paired = [name for name in ("first", "second") if outcomes[name, "two"]["evidence"].get("configs_timed_together")]
    one, two = outcomes[paired[0], "one"], outcomes[paired[0], "two"]
    assert one["evidence"]["configs_timed_together"] == 2
    rounds = min(len(outcome["samples"]["eager_latency_ms"]) for outcome in (one, two))
    assert one["samples"]["eager_latency_ms"][:rounds] == two["samples"]["eager_latency_ms"][:rounds]
    assert all(0 < outcome["metrics"]["compile_cpu_s"] < outcome["seconds"]["total"] for outcome in (one, two))

    lines = (cli.folder / "notes").read_text().splitlines()
    notes = sorted((Note(*json.loads(line)) for line in lines), key=lambda note: note.start)
    of = grouped(notes, lambda note: note.what)
    assert all(len(note.cores) == 1 for note in of["compile"])
    assert of["compile"][0].pid != of["compile"][1].pid
    assert of["compile"][0].cores != of["compile"][1].cores
    assert all(set(note.cores) == os.sched_getaffinity(0) for note in of["timing"])
    kernels = [note for note in notes if note.what in ("step", "autotuning")]
    assert of["autotuning"]
    assert all(earlier.end <= later.start for earlier, later in itertools.pairwise(kernels))
    for timed in of["timing"]:
        assert {note.pid for note in of["alive"] if timed.start < note.start < timed.end} <= {timed.pid}
    assert of["tried again"]
    assert "a first try, beside other cells, ended as eager_error" in str(outcomes["wants_a_port", "one"]["notes"])
    assert outcomes["second", "one"]["evidence"]["threads"] == len(os.sched_getaffinity(0))
