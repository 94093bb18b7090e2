"""Measures a cell in two live processes that take short turns, so that the machine's drift touches both alike."""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
import os
import random
import select
import shutil
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil

from speedtrap.compare.results import CellPairs, Sample
from speedtrap.compare.sequential import FEWEST_PAIRS
from speedtrap.compare.sides import scratch_folder
from speedtrap.core import jobs
from speedtrap.core.intervals import FEWEST_SAMPLES, median_interval
from speedtrap.runner.rerun import Rerunner
from speedtrap.runner.worker_pool import Measured, Pairing

_POLL_S = 0.05
_SHORTEST_S = 0.6
# Processes differ by more than this, so beyond it only another pair helps.
_PRECISION = 0.005
# A noisy timing may take this share of what its processes cost to start, within the bounds.
_SHARE_OF_START, _LONGEST_S = 0.3, (2.0, 10.0)


class _Process:
    """Suspended whenever it is not its turn: idle OpenMP threads spin, and would slow the other side."""

    def __init__(
        self,
        measure: Callable[[Pairing], Measured],
        cache: Path,
        pool: ThreadPoolExecutor,
        cleanup: contextlib.ExitStack,
    ) -> None:
        folder = scratch_folder(cleanup)
        # Open at both ends, so that opening never waits for a worker that may have died.
        self._orders, self._replies = (_open_pipe(folder / name, cleanup) for name in (jobs.ORDERS, jobs.REPLIES))
        self._tree: list[psutil.Process] = []
        """With a script's ranks and loaders, if it is one."""
        self._waits: tuple[float, float | None] = (0.0, None)
        self.turns: dict[str, list[jobs.Turn]] = {}
        self._measured = pool.submit(measure, Pairing(folder, cache, self._waited_s))

    @property
    def live(self) -> bool:
        return not self._measured.done()

    def _waited_s(self) -> float:
        earlier, since = self._waits
        return earlier + (time.monotonic() - since if since else 0)

    def _suspend(self) -> None:
        self._waits = self._waited_s(), time.monotonic()
        self._signal(psutil.Process.suspend)

    def _signal(self, send: Callable[[psutil.Process], None]) -> None:
        for process in self._tree:
            with contextlib.suppress(psutil.Error):
                send(process)

    def _send(self, order: jobs.Order) -> None:
        self._waits = self._waited_s(), None
        os.write(self._orders, f"{order.value}\n".encode())
        self._signal(psutil.Process.resume)

    def _reply(self) -> Any:
        """None if the job has ended."""
        line = b""
        while not line.endswith(b"\n"):
            if select.select([self._replies], [], [], _POLL_S)[0]:
                line += os.read(self._replies, 1 << 16)
            elif not self.live:
                return None
        return json.loads(line)

    def wait_until_ready(self) -> None:
        with contextlib.suppress(psutil.Error):
            # A Python inside a container reports a number that is some other process's out here.
            if (pid := self._reply()) and psutil.Process() in (process := psutil.Process(pid)).parents():
                self._tree = [*process.children(recursive=True), process]
        self._suspend()

    def _ask(self, order: jobs.Order) -> Any:
        self._send(order)
        reply = self._reply()
        self._suspend()
        return reply

    def take_turn(self) -> None:
        for metric, turn in (self._ask(jobs.Order.TIME) or {}).items():
            self.turns.setdefault(metric, []).append(jobs.Turn(*turn))

    def finish(self, profile: bool) -> Sample:
        shares = self._ask(jobs.Order.PROFILE) if profile and self.live else None
        self._send(jobs.Order.FINISH)
        measured = self._measured.result()
        log = measured.log if measured.outcome.status.failed else ""
        return Sample(measured.outcome, log, shares or {}, self.turns)


def _open_pipe(path: Path, cleanup: contextlib.ExitStack) -> int:
    os.mkfifo(path)
    descriptor = os.open(path, os.O_RDWR)
    cleanup.callback(os.close, descriptor)
    return descriptor


@contextlib.contextmanager
def threads_for(rerunners: Mapping[str, Rerunner]) -> Iterator[ThreadPoolExecutor]:
    """On an error or Ctrl-C the workers' jobs are given up, where a plain pool would wait for them."""
    with ThreadPoolExecutor(len(rerunners)) as pool:
        try:
            yield pool
        except BaseException:
            for rerunner in rerunners.values():
                rerunner.workers.stop.set()
            raise


def _side_by_side(base: Sequence[jobs.Turn], new: Sequence[jobs.Turn]) -> list[float]:
    """A wait for a core adds about the same to a short step on either side, which would shrink their ratio."""
    turns = list(zip(base, new, strict=True))
    undisturbed = [after / before for (_, before), (_, after) in turns if before and after]
    return undisturbed if len(undisturbed) >= FEWEST_SAMPLES else [after / before for (before, _), (after, _) in turns]


def _is_precise(processes: Sequence[_Process]) -> bool:
    first, *other = (process.turns["latency_ms"] for process in processes)
    values = _side_by_side(first, other[0]) if other else [turn.seconds for turn in first]
    low, high = median_interval(values)
    return (high - low) / 2 <= _PRECISION * statistics.median(values)


def _time_in_turns(processes: Sequence[_Process], longest_s: float) -> None:
    start = time.monotonic()
    for rounds in itertools.count(1):
        for process in random.sample(processes, len(processes)):
            process.take_turn()
        if not all(process.live for process in processes):
            return
        elapsed = time.monotonic() - start
        enough = rounds >= FEWEST_SAMPLES and elapsed >= _SHORTEST_S
        if enough and (elapsed >= longest_s or _is_precise(processes)):
            return


def measure_together(
    rerunners: Mapping[str, Rerunner], match: CellPairs, caches: Path, cold: bool
) -> dict[str, Sample]:
    """A cold compile is timed, so then the sides get ready one after the other, in the order given."""
    start, processes = time.monotonic(), {}
    with contextlib.ExitStack() as cleanup, threads_for(rerunners) as pool:
        for side, rerunner in rerunners.items():
            if cold:
                shutil.rmtree(caches / side, ignore_errors=True)
            measure = functools.partial(rerunner.measure, match.cells[side], sharing_memory=len(rerunners))
            processes[side] = _Process(measure, caches / side, pool, cleanup)
            if cold:
                processes[side].wait_until_ready()
        for process in () if cold else processes.values():
            process.wait_until_ready()
        longest_s = sorted([*_LONGEST_S, _SHARE_OF_START * (time.monotonic() - start)])[1]
        _time_in_turns(list(processes.values()), longest_s)
        return {side: process.finish(profile=len(match.pairs) < FEWEST_PAIRS) for side, process in processes.items()}


def ratios(samples: Mapping[str, Sample], cold: bool) -> dict[str, float]:
    """New over base, by metric."""
    if len(samples) < 2:
        return {}
    base, new = samples["base"], samples["new"]
    before, after = base.outcome.metrics, new.outcome.metrics
    metrics = ("latency_ms", *new.turns, *(["compile_s"] if cold else []), "peak_memory_bytes")
    found = {metric: after[metric] / before[metric] for metric in metrics if before.get(metric) and after.get(metric)}
    for metric in found.keys() & new.turns.keys() & base.turns.keys():
        # Sides that were timed apart have turns that do not match.
        if len(base.turns[metric]) == len(new.turns[metric]):
            found[metric] = statistics.median(_side_by_side(base.turns[metric], new.turns[metric]))
    return found
