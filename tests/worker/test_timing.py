"""The interval and the stopping rule, on a clock that only the fake steps move."""

import math
import os
import random
import statistics
import subprocess
import sys
from types import SimpleNamespace

import pytest

from speedtrap.core.intervals import median_interval
from speedtrap.worker.timing import sampling


@pytest.mark.parametrize("count", [6, 7, 9, 12, 30, 101, 1000])
def test_the_interval_is_the_narrowest_with_95_percent(count):
    low, high = median_interval(range(count))

    def coverage(trim):
        return 1 - 2 * sum(math.comb(count, below) for below in range(trim + 1)) / 2**count

    assert low + high == count - 1
    assert coverage(low) >= 0.95 > coverage(low + 1)


class Machine:
    def __init__(self, drift_per_second=0.0):
        self.now, self.random, self.drift = 0.0, random.Random(7), drift_per_second

    def step(self, seconds, noise=0.0):
        def take():
            taken = seconds * self.random.lognormvariate(0, noise) * (1 + self.drift * self.now)
            self.now += taken
            return taken

        return take

    def interleave(self, *timers, least_rounds=0):
        return sampling.interleave(timers, least_rounds, lambda: self.now)


def test_a_quiet_slow_step_takes_the_fewest_rounds_or_as_many_as_asked():
    machine = Machine()
    assert machine.interleave(machine.step(1.0), machine.step(0.5)) == [[1.0] * 6, [0.5] * 6]
    assert len(machine.interleave(machine.step(1.0), least_rounds=50)[0]) == 50


def test_noise_buys_more_rounds_up_to_a_count_or_a_budget():
    machine = Machine()
    assert len(machine.interleave(machine.step(0.05, noise=0.3))[0]) == sampling.MOST_NOISY_ROUNDS
    machine = Machine()
    machine.interleave(machine.step(0.5, noise=0.3))
    assert sampling.BUDGET_S <= machine.now < sampling.BUDGET_S + 2


def test_drift_touches_both_sides_alike():
    machine = Machine(drift_per_second=0.5)
    eager, compiled = machine.interleave(machine.step(0.002), machine.step(0.001))
    assert statistics.median(eager) / statistics.median(compiled) == pytest.approx(2, rel=0.02)


def test_stopping_early_keeps_the_intervals_promise():
    machine, held = Machine(), 0
    for _ in range(400):
        low, high = median_interval(machine.interleave(machine.step(0.1, noise=0.03))[0])
        held += low <= 0.1 <= high
    assert held >= 0.92 * 400


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.slow
def test_a_kept_heap_is_emptied_before_it_outgrows_its_room():
    program = """
import torch
from speedtrap.worker import host
from speedtrap.worker.timing import allocator
def most(room):
    sizes, small = [], []
    with allocator.keeping_freed_memory(room):
        for _ in range(12):
            allocator.make_room()
            sizes.append(host.resident_memory())
            small.append(torch.ones(1 << 24)[:2000].clone())
    return max(sizes)
start = host.resident_memory()
print(most(start + (32 << 20)) - start >> 20, most(None) - start >> 20)
"""
    limited, kept = map(int, subprocess.check_output([sys.executable, "-c", program]).split())
    assert limited <= 32 < 60 < kept


def test_other_work_on_our_core_is_noticed():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    hog = subprocess.Popen([sys.executable, "-c", "while True: pass"], start_new_session=True)
    try:
        # In a session of its own, as a cell is. Other tests that run meanwhile would count as its own work.
        watch = "import time; from speedtrap.worker import host; n = host.Neighbours(); time.sleep(0.4); "
        said = subprocess.check_output([sys.executable, "-c", watch + "print(n.were_quiet())"], start_new_session=True)
        assert said.strip() == b"False"
    finally:
        hog.kill()
        hog.wait()
        os.sched_setaffinity(0, allowed)


@pytest.mark.parametrize(("torch_type", "starts"), [("cpu", 4), ("cuda", 1)])
def test_recording_starts_an_accelerators_profiler_once(monkeypatch, torch_type, starts):
    from speedtrap.worker.timing import profiles

    taken = []
    monkeypatch.setattr(profiles, "_PROFILE_S", math.inf)
    monkeypatch.setattr(profiles, "profile_step", lambda *_: taken.append(1) or profiles.StepProfile({}, 1, 0))
    profiles.fastest_profile(lambda: None, SimpleNamespace(torch_type=torch_type))
    assert len(taken) == starts
