"""The worker's half of a paired timing: it is timed in short turns, when the runner says so."""

from __future__ import annotations

import json
import os
import statistics
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from speedtrap.core import jobs
from speedtrap.worker.timing import Timer, sample


def take_turns(
    folder: Path, timers: Mapping[str, Sequence[Timer]], profile: Callable[[], dict[str, float]]
) -> dict[str, list[float]]:
    """Each metric's seconds in every turn: the mean over its timers."""
    taken: dict[str, list[float]] = {metric: [] for metric in timers}
    with (folder / jobs.ORDERS).open() as orders, (folder / jobs.REPLIES).open("w") as replies:
        print(os.getpid(), file=replies, flush=True)
        while (order := jobs.Order(orders.readline().strip())) is not jobs.Order.FINISH:
            if order is jobs.Order.PROFILE:
                reply = profile()
            else:
                reply = {metric: statistics.fmean(map(sample, each)) for metric, each in timers.items()}
                for metric, seconds in reply.items():
                    taken[metric].append(seconds)
            print(json.dumps(reply), file=replies, flush=True)
    return taken
