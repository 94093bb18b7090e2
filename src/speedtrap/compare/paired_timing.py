"""Measures cells in pairs of live processes that take short turns, so that the machine's drift touches both alike."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import random
import select
import signal
import statistics
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil

from speedtrap.compare.compile_watch import CompileWatch
from speedtrap.compare.results import COMPILE_TIMES, CellPairs, ProcessPair, Sample
from speedtrap.compare.sides import scratch_folder
from speedtrap.core import jobs
from speedtrap.core.intervals import FEWEST_SAMPLES, median_interval
from speedtrap.runner import resources, watchdog
from speedtrap.runner.code_cache import CodeCache, autotunes, may_be_crowded
from speedtrap.runner.job_watch import Host, Pause
from speedtrap.runner.rerun import Rerunner
from speedtrap.runner.worker_pool import Pairing

# A compile is looked at each time that it has grown by this share, within the bounds.
_SHARE_BETWEEN_LOOKS, _LOOK_S = 0.01, (0.002, 0.02)
_POLL_S = 0.05
_SHORTEST_S = 0.6
# Processes differ by more than this, so beyond it only another pair helps.
_PRECISION = 0.005
# A noisy timing may take this share of what its processes cost to start, within the bounds.
_SHARE_OF_START, _LONGEST_S = 0.3, (2.0, 10.0)


@dataclass(frozen=True)
class PairRequest:
    """One more pair of processes for a cell."""

    match: CellPairs
    rerunners: Mapping[str, Rerunner]
    """By side, in the order in which they get ready, if they cannot at once."""
    caches: Mapping[str, CodeCache]
    cold: bool
    """Whether compile times are wanted. If not, a side compiles only if its code is not known."""
    timed: bool = True
    """Whether a step's time is wanted."""
    profiled: bool = False

    @property
    def compiles_in_turn(self) -> bool:
        """Autotuning needs the machine to itself, and a script does not wait to be told when to compile."""
        sides = [(rerunner, self.match.cells[side]) for side, rerunner in self.rerunners.items()]
        return self.match.compiles_in_turn or any(
            not own.compile_slots() or own.plan.entry(cell).command or autotunes(own.plan.configs[cell.config])
            for own, cell in sides
        )

    @property
    def must_get_ready_in_turn(self) -> bool:
        may_compile = self.cold or not all(cache.is_reusable for cache in self.caches.values())
        return len(self.rerunners) < 2 or (self.compiles_in_turn and (may_compile or self.match.cell.device != "cpu"))

    @property
    def needs_the_machine(self) -> bool:
        match = self.match
        is_alone = match.alone or match.apart or match.has_unconfirmed_failure
        return is_alone or self.compiles_in_turn or match.cell.device != "cpu"


class _Seat(Host):
    """A process's cores, and its turns on an accelerator while the other side is getting ready too."""

    def __init__(self, cores: tuple[int, ...], device: threading.Lock) -> None:
        self.first_cores, self._device = cores, device
        self._holds_device = False

    def serve(self, ask: jobs.Ask | Pause) -> object:
        self.let_go()
        if isinstance(ask, jobs.WantDevice) and ask.holds:
            self._holds_device = self._device.acquire()
        return super().serve(ask)

    def let_go(self) -> None:
        if self._holds_device:
            self._holds_device = False
            self._device.release()


class _Process:
    """Suspended whenever it is not its turn: idle OpenMP threads spin, and would slow the other side."""

    def __init__(
        self,
        request: PairRequest,
        side: str,
        seat: _Seat,
        sharing_memory: int,
        pool: ThreadPoolExecutor,
        cleanup: contextlib.ExitStack,
    ) -> None:
        """If its seat has cores, it waits to be told to compile on them."""
        folder, self.cores = scratch_folder(cleanup), seat.first_cores
        self._stretches = folder / jobs.STRETCHES
        # Open at both ends, so that opening never waits for a worker that may have died.
        self._orders, self.replies = (_open_pipe(folder / name, cleanup) for name in (jobs.ORDERS, jobs.REPLIES))
        self._tree: list[psutil.Process] = []
        """With a script's ranks and loaders, if it is one."""
        self._waits = (0.0, time.monotonic(), 0.0)
        self.turns: dict[str, list[jobs.Turn]] = {}
        self.watch: CompileWatch | None = None
        rerunner, cell = request.rerunners[side], request.match.cells[side]
        pairing = Pairing(folder, waited_s=self._waited_s, host=seat)
        self._measured = pool.submit(
            rerunner.measure, cell, request.caches[side], request.cold, pairing, sharing_memory
        )
        self._measured.add_done_callback(lambda _: seat.let_go())
        self.excuse(0.5 if self.cores else 0)

    @property
    def live(self) -> bool:
        return not self._measured.done()

    def _waited_s(self) -> float:
        earlier, since, share = self._waits
        return earlier + share * (time.monotonic() - since)

    def excuse(self, share: float) -> None:
        """From now on, this share of the time goes to other processes, and does not count against its deadline."""
        self._waits = self._waited_s(), time.monotonic(), share

    def _suspend(self) -> None:
        self.excuse(1)
        watchdog.signal_each(self._tree, signal.SIGSTOP)

    def send(self, order: jobs.Order) -> None:
        self.excuse(0)
        os.write(self._orders, f"{order.value}\n".encode())
        watchdog.signal_each(self._tree, signal.SIGCONT)

    def _reply(self) -> Any:
        """None if the job has ended."""
        line = b""
        while not line.endswith(b"\n"):
            if select.select([self.replies], [], [], _POLL_S)[0]:
                line += os.read(self.replies, 1 << 16)
            elif not self.live:
                return None
        return json.loads(line)

    def has_replied(self) -> bool:
        """Or never will."""
        return bool(select.select([self.replies], [], [], 0)[0]) or not self.live

    def wait_until_ready(self) -> None:
        with contextlib.suppress(psutil.Error):
            # A Python inside a container reports a number that is some other process's out here.
            if (pid := self._reply()) and psutil.Process() in (process := psutil.Process(pid)).parents():
                self._tree = [*process.children(recursive=True), process]
        self._suspend()

    def start_compile(self) -> None:
        if self._tree:
            self.watch = CompileWatch(self._tree[-1].pid, jobs.COMPILE_THREADS_IN_PAIR)
        self.send(jobs.Order.GO_ON)
        self.excuse(0.5)

    def _ask(self, order: jobs.Order) -> Any:
        self.send(order)
        reply = self._reply()
        self._suspend()
        return reply

    def take_turn(self) -> None:
        for metric, turn in (self._ask(jobs.Order.TIME) or {}).items():
            self.turns.setdefault(metric, []).append(jobs.Turn(*turn))

    def finish(self, profile: bool) -> Sample:
        shares = self._ask(jobs.Order.PROFILE) if profile and self.live else None
        self.send(jobs.Order.FINISH)
        measured = self._measured.result()
        if self.watch:
            self.watch.correct(measured.outcome, json.loads(self._stretches.read_text() or "[]"))
        return Sample(measured.outcome, measured.log, shares or {}, self.turns)


def _open_pipe(path: Path, cleanup: contextlib.ExitStack) -> int:
    os.mkfifo(path)
    descriptor = os.open(path, os.O_RDWR)
    cleanup.callback(os.close, descriptor)
    return descriptor


@contextlib.contextmanager
def _threads_for(requests: Sequence[PairRequest]) -> Iterator[ThreadPoolExecutor]:
    """On an error or Ctrl-C the workers' jobs are given up, where a plain pool would wait for them."""
    with ThreadPoolExecutor(3 * len(requests)) as pool:
        try:
            yield pool
        except BaseException:
            for request in requests:
                for rerunner in request.rerunners.values():
                    rerunner.workers.stop.set()
            raise


def _compile_together(processes: Sequence[_Process]) -> None:
    """On the same cores the two take turns of milliseconds, so whatever slows the one's CPU time slows the other's."""
    for process in processes:
        process.wait_until_ready()
    for process in processes:
        process.start_compile()
    compiling, start = list(processes), time.monotonic()
    while compiling:
        pause_s = sorted([*_LOOK_S, _SHARE_BETWEEN_LOOKS * (time.monotonic() - start)])[1]
        # At irregular times, or it could keep step with a compile that polls.
        select.select([process.replies for process in compiling], [], [], random.uniform(0, 2 * pause_s))
        for process in list(compiling):
            if process.watch:
                process.watch.look(process.has_replied)
            if process.has_replied():
                process.wait_until_ready()
                compiling.remove(process)
    for process in processes:
        process.send(jobs.Order.GO_ON)


def _get_ready(processes: Sequence[_Process]) -> None:
    if processes[0].cores:
        _compile_together(processes)
    for process in processes:
        process.wait_until_ready()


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
    """With no time, they take the one turn from which a compile's own steps are told."""
    start = time.monotonic()
    for rounds in itertools.count(1):
        for process in random.sample(processes, len(processes)):
            process.take_turn()
        if not longest_s or not all(process.live for process in processes):
            return
        elapsed = time.monotonic() - start
        enough = rounds >= FEWEST_SAMPLES and elapsed >= _SHORTEST_S
        if enough and (elapsed >= longest_s or _is_precise(processes)):
            return


def _start_parents(requests: Sequence[PairRequest]) -> None:
    rerunners = [rerunner for request in requests for rerunner in request.rerunners.values()]
    with _threads_for(requests) as pool:
        # Each parent tries the device, which may admit one process at a time.
        apply = pool.map if rerunners[0].preparation.device == "cpu" else map
        list(apply(Rerunner.start_parents, rerunners))


def _measure_at_once(requests: Sequence[PairRequest]) -> list[ProcessPair]:
    """The pairs get ready side by side, each on cores of its own, and are then timed one by one."""
    _start_parents(requests)
    start, count = time.monotonic(), sum(len(request.rerunners) for request in requests)
    slots, device = next(iter(requests[0].rerunners.values())).compile_slots(), threading.Lock()
    with contextlib.ExitStack() as cleanup, _threads_for(requests) as pool:
        pairs: list[dict[str, _Process]] = []
        getting_ready = []
        for request in requests:
            in_turn, cores = request.must_get_ready_in_turn, tuple[int, ...]()
            # Only processes with cores of their own take turns on an accelerator.
            if not in_turn and (request.cold or request.match.cell.device != "cpu"):
                slots.remove(cores := resources.idlest(slots))
                # Given two processors, each side would settle on one, and meet another speed there.
                cores = cores[:1] if request.cold else cores
            pairs.append(pair := {})
            for side in request.rerunners:
                pair[side] = _Process(request, side, _Seat(cores, device), count, pool, cleanup)
                if in_turn:
                    pair[side].wait_until_ready()
            if not in_turn:
                getting_ready.append(pool.submit(_get_ready, list(pair.values())))
        for ready in getting_ready:
            ready.result()
        longest_s = sorted([*_LONGEST_S, _SHARE_OF_START * (time.monotonic() - start) / len(requests)])[1]
        for request, pair in zip(requests, pairs, strict=True):
            _time_in_turns(list(pair.values()), longest_s if request.timed else 0)
        return [_finish(request, pair) for request, pair in zip(requests, pairs, strict=True)]


def _finish(request: PairRequest, pair: Mapping[str, _Process]) -> ProcessPair:
    match = request.match
    samples = {side: process.finish(request.profiled) for side, process in pair.items()}
    same_cores = all(process.cores for process in pair.values())
    for side, sample in samples.items():
        # Only now is it known what the workload itself asks of the compiler, and whether we can see its process.
        config = request.rerunners[side].plan.configs[match.cells[side].config]
        is_unwatched = same_cores and sample.outcome.ran and not pair[side].watch
        match.compiles_in_turn |= is_unwatched or autotunes(config, sample.outcome)
    return ProcessPair(samples, ratios(samples, request.cold, request.timed), 0, request.cold, same_cores)


def _measure_apart(request: PairRequest) -> ProcessPair:
    samples: dict[str, Sample] = {}
    for side, rerunner in request.rerunners.items():
        samples |= _measure_at_once([replace(request, rerunners={side: rerunner})])[0].samples
    return ProcessPair(samples, ratios(samples, request.cold, request.timed), 0, request.cold)


def _crowded(pair: ProcessPair) -> set[str]:
    return {side for side, sample in pair.samples.items() if may_be_crowded(sample.outcome)}


def _without_interference(request: PairRequest, pair: ProcessPair, was_in_turn: bool, had_company: bool) -> ProcessPair:
    """The pair, or another with more room if the processes may have got in each other's way."""
    match = request.match
    if (had_company and _crowded(pair)) or (match.compiles_in_turn and not was_in_turn):
        match.alone = True
        [pair] = _measure_at_once([request])
    if len(pair.samples) > 1 and (crowded := _crowded(pair)):
        pair = _measure_apart(request)
        match.apart = not crowded <= _crowded(pair)
    return pair


def add_pairs(requests: Sequence[PairRequest]) -> None:
    """Adds a pair to each request's cell. One that `needs_the_machine` must be the only one."""
    start, first = time.monotonic(), requests[0]
    # A failure is confirmed without the other process there, which may have caused it.
    if first.match.apart or first.match.has_unconfirmed_failure:
        pairs = [_measure_apart(first)]
    else:
        in_turn = [request.compiles_in_turn for request in requests]
        pairs = [
            _without_interference(*each, had_company=len(requests) > 1)
            for each in zip(requests, _measure_at_once(requests), in_turn, strict=True)
        ]
    for request, pair in zip(requests, pairs, strict=True):
        request.match.pairs.append(replace(pair, seconds=time.monotonic() - start, started=start))


def ratios(samples: Mapping[str, Sample], cold: bool, timed: bool = True) -> dict[str, float]:
    """New over base, by metric."""
    if len(samples) < 2:
        return {}
    base, new = samples["base"], samples["new"]
    before, after = base.outcome.metrics, new.outcome.metrics
    steps = ("latency_ms", *new.turns) if timed else ()
    metrics = (*steps, *(COMPILE_TIMES if cold else ()), "peak_memory_bytes")
    found = {metric: after[metric] / before[metric] for metric in metrics if before.get(metric) and after.get(metric)}
    for metric in found.keys() & new.turns.keys() & base.turns.keys():
        # Sides that were timed apart have turns that do not match.
        if len(base.turns[metric]) == len(new.turns[metric]):
            found[metric] = statistics.median(_side_by_side(base.turns[metric], new.turns[metric]))
    return found
