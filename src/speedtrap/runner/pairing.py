"""Measures a cell in two live processes that take short turns, so that the machine's drift touches both alike."""

from __future__ import annotations

import contextlib
import json
import os
import random
import select
import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from speedtrap.analysis.matches import Reading
from speedtrap.core import jobs
from speedtrap.core.cell import Cell
from speedtrap.core.intervals import FEWEST_SAMPLES, median_interval
from speedtrap.core.run import Plan
from speedtrap.runner.bench import Bench, Pairing

_POLL_S = 0.05
_SHORTEST_S = 0.6
# Processes differ by more than this, so beyond it only another pair helps.
_PRECISION = 0.005
# A noisy timing may take this share of what its processes cost to start, within the bounds.
_SHARE_OF_START, _LONGEST_S = 0.3, (2.0, 10.0)


@dataclass(frozen=True)
class Entrant:
    """One side's half of a pair."""

    bench: Bench
    plan: Plan
    cell: Cell
    preparation: jobs.Prepare
    cache: Path


class _Process:
    """Suspended whenever it is not its turn: idle OpenMP threads spin, and would slow the other side."""

    def __init__(self, entrant: Entrant, folder: Path, pool: ThreadPoolExecutor, cleanup: contextlib.ExitStack) -> None:
        # Open at both ends, so that opening never waits for a worker that may have died.
        self._orders, self._replies = (_open_pipe(folder / name, cleanup) for name in (jobs.ORDERS, jobs.REPLIES))
        self._process: psutil.Process | None = None
        self._waits: tuple[float, float | None] = (0.0, None)
        self.turns: list[dict[str, float]] = []
        pairing = Pairing(folder, entrant.cache, self._waited_s)
        self._measured = pool.submit(
            entrant.bench.measure, entrant.plan, entrant.cell, entrant.preparation, pairing=pairing
        )

    @property
    def live(self) -> bool:
        return not self._measured.done()

    def _waited_s(self) -> float:
        earlier, since = self._waits
        return earlier + (time.monotonic() - since if since else 0)

    def _suspend(self) -> None:
        self._waits = self._waited_s(), time.monotonic()
        with contextlib.suppress(psutil.Error):
            if self._process:
                self._process.suspend()

    def _send(self, order: jobs.Order) -> None:
        self._waits = self._waited_s(), None
        os.write(self._orders, f"{order.value}\n".encode())
        with contextlib.suppress(psutil.Error):
            if self._process:
                self._process.resume()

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
                self._process = process
        self._suspend()

    def _ask(self, order: jobs.Order) -> Any:
        self._send(order)
        reply = self._reply()
        self._suspend()
        return reply

    def take_turn(self) -> None:
        if seconds := self._ask(jobs.Order.TIME):
            self.turns.append(seconds)

    def finish(self, profile: bool) -> Reading:
        shares = self._ask(jobs.Order.PROFILE) if profile and self.live else None
        self._send(jobs.Order.FINISH)
        measured = self._measured.result()
        return Reading(measured.outcome, measured.log if measured.outcome.status.failed else "", shares or {})


def _open_pipe(path: Path, cleanup: contextlib.ExitStack) -> int:
    os.mkfifo(path)
    descriptor = os.open(path, os.O_RDWR)
    cleanup.callback(os.close, descriptor)
    return descriptor


@contextlib.contextmanager
def threads_for(benches: Sequence[Bench]) -> Iterator[ThreadPoolExecutor]:
    """On an error or Ctrl-C the benches' jobs are given up, where a plain pool would wait for them."""
    with ThreadPoolExecutor(len(benches)) as pool:
        try:
            yield pool
        except BaseException:
            for bench in benches:
                bench.stop.set()
            raise


def _is_precise(processes: Sequence[_Process]) -> bool:
    turns = zip(*(process.turns for process in processes), strict=True)
    values = [first["latency_ms"] / (other[0]["latency_ms"] if other else 1) for first, *other in turns]
    low, high = median_interval(values)
    return (high - low) / 2 <= _PRECISION * statistics.median(values)


def _time_in_turns(processes: Sequence[_Process], longest_s: float) -> None:
    start = time.monotonic()
    while True:
        for process in random.sample(processes, len(processes)):
            process.take_turn()
        if not all(process.live for process in processes):
            return
        elapsed = time.monotonic() - start
        enough = len(processes[0].turns) >= FEWEST_SAMPLES and elapsed >= _SHORTEST_S
        if enough and (elapsed >= longest_s or _is_precise(processes)):
            return


def measure_together(entrants: Mapping[str, Entrant], cold: bool, profile: bool) -> dict[str, Reading]:
    """A cold compile is timed, so then the entrants get ready one after the other, in the order given."""
    start, processes = time.monotonic(), {}
    with contextlib.ExitStack() as cleanup, threads_for([each.bench for each in entrants.values()]) as pool:
        for side, entrant in entrants.items():
            processes[side] = _Process(entrant, cleanup.enter_context(entrant.bench.folder()), pool, cleanup)
            if cold:
                processes[side].wait_until_ready()
        for process in () if cold else processes.values():
            process.wait_until_ready()
        longest_s = sorted([*_LONGEST_S, _SHARE_OF_START * (time.monotonic() - start)])[1]
        _time_in_turns(list(processes.values()), longest_s)
        return {side: process.finish(profile) for side, process in processes.items()}


def ratios(readings: Mapping[str, Reading], cold: bool) -> dict[str, float]:
    """New over base. A timing's is the median over turns that lay side by side, where they did."""
    if len(readings) < 2:
        return {}
    base, new = readings["base"].outcome, readings["new"].outcome
    found = {
        metric: new.metrics[metric] / base.metrics[metric]
        for metric in (*new.samples, *["compile_s"] * cold, "peak_memory_bytes")
        if base.metrics.get(metric) and new.metrics.get(metric)
    }
    for metric in found.keys() & new.samples.keys():
        if len(base.samples[metric]) == len(new.samples[metric]):
            turns = zip(base.samples[metric], new.samples[metric], strict=True)
            found[metric] = statistics.median(after / before for before, after in turns)
    return found
