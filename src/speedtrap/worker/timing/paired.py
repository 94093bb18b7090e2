"""The worker's half of a pair: it compiles, and is timed in short turns, when the runner says so."""

from __future__ import annotations

import json
import os
import resource
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from speedtrap.core import jobs
from speedtrap.worker.timing.sampling import Timer, sample


def wait_for_order(folder: Path, stretches: Sequence[jobs.Stretch]) -> None:
    (folder / jobs.STRETCHES).write_text(json.dumps(stretches))
    with (folder / jobs.ORDERS).open() as orders, (folder / jobs.REPLIES).open("w") as replies:
        print(os.getpid(), file=replies, flush=True)
        orders.readline()


def _turn_of(timer: Timer, on_one_core: bool) -> jobs.Turn:
    undisturbed = []

    def watched() -> float:
        before = resource.getrusage(resource.RUSAGE_SELF)
        core_start, start = time.thread_time(), time.perf_counter()
        seconds = timer()
        wall_s, core_s = time.perf_counter() - start, time.thread_time() - core_start
        after = resource.getrusage(resource.RUSAGE_SELF)
        if after.ru_nivcsw == before.ru_nivcsw:
            undisturbed.append(seconds)
        elif on_one_core and after.ru_nvcsw == before.ru_nvcsw:
            # It never slept, so whenever it was not on its core it was being kept from it.
            undisturbed.append(seconds * min(core_s / wall_s, 1))
        return seconds

    return jobs.Turn(sample(watched), statistics.median(undisturbed) if undisturbed else None)


def _mean_turn(timers: Sequence[Timer], on_one_core: bool) -> jobs.Turn:
    seconds, undisturbed = zip(*(_turn_of(timer, on_one_core) for timer in timers), strict=True)
    return jobs.Turn(statistics.fmean(seconds), None if None in undisturbed else statistics.fmean(undisturbed))


def take_turns(
    folder: Path, timers: Mapping[str, Sequence[Timer]], on_one_core: bool, profile: Callable[[], dict[str, float]]
) -> dict[str, list[float]]:
    """Each metric's seconds in every turn: the mean over its timers."""
    taken: dict[str, list[float]] = {metric: [] for metric in timers}
    with (folder / jobs.ORDERS).open() as orders, (folder / jobs.REPLIES).open("w") as replies:
        print(os.getpid(), file=replies, flush=True)
        while (order := jobs.Order(orders.readline().strip())) is not jobs.Order.FINISH:
            if order is jobs.Order.PROFILE:
                print(json.dumps(profile()), file=replies, flush=True)
                continue
            turns = {metric: _mean_turn(each, on_one_core) for metric, each in timers.items()}
            for metric, turn in turns.items():
                taken[metric].append(turn.undisturbed_seconds or turn.seconds)
            print(json.dumps(turns), file=replies, flush=True)
    return taken
