"""Watches a compile that shares its cores, to tell how long it would have taken with cores to itself. Linux only.

CPU time says nothing of a compile that sleeps, or that no longer runs its compilers side by side. Both show in how many
of its threads are ready to run at each moment, and that does not depend on who else wants the core.
"""

from __future__ import annotations

import contextlib
import math
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from speedtrap.core.cell import Outcome
from speedtrap.core.jobs import Stretch

_PROC = Path("/proc")
# Ready to run; suspended by us, as while the other side has the device; or held up by a disk, which others load too.
_NOT_WAITING = {b"R", b"T", b"D"}
# If we were kept from looking for longer, a wait that we then see has probably just begun.
_LONGEST_UNSEEN_S = 0.04


def _stat(folder: Path) -> list[bytes]:
    """The fields from the state on. None of them if it has ended."""
    with contextlib.suppress(OSError):
        return (folder / "stat").read_bytes().rpartition(b")")[2].split()
    return []


class _Look(NamedTuple):
    since: float
    until: float
    ticks: int
    threads: int
    waited_s: float

    def counted_part(self, stretches: Sequence[Stretch]) -> float:
        seconds = sum(
            weight * max(min(end, self.until) - max(start, self.since), 0) for start, end, weight in stretches
        )
        return seconds / (self.until - self.since)


class CompileWatch:
    def __init__(self, pid: int, cores: int) -> None:
        """`cores` is how many the compile is taken to have."""
        self._pid, self._cores = str(pid), cores
        self._is_ours: dict[str, bool] = {"0": False, self._pid: True}
        self._ready, self._ticks, self._looked = set[str](), self._state()[1], time.perf_counter()
        self._looks: list[_Look] = []

    def _belongs(self, pid: str) -> bool:
        if pid not in self._is_ours:
            fields = _stat(_PROC / pid)
            self._is_ours[pid] = bool(fields) and self._belongs(fields[1].decode())
        return self._is_ours[pid]

    def _state(self) -> tuple[dict[str, bytes], int]:
        """The state of each thread of the process and its descendants, and their clock ticks so far."""
        states, ticks = dict[str, bytes](), 0
        for pid in filter(self._belongs, filter(str.isdecimal, os.listdir(_PROC))):  # noqa: PTH208 (twice as fast)
            ticks += sum(map(int, _stat(_PROC / pid)[11:15]))
            with contextlib.suppress(OSError):
                states |= {thread.name: b"".join(_stat(thread)[:1]) for thread in (_PROC / pid / "task").iterdir()}
        return states, ticks

    def look(self, has_ended: Callable[[], bool]) -> None:
        """What it sees stands for the time since the last look."""
        states, ticks = self._state()
        # One process may have handed over to another between their readings, so a wait is looked at twice.
        is_waiting = _NOT_WAITING.isdisjoint(states.values()) and _NOT_WAITING.isdisjoint(self._state()[0].values())
        if has_ended():
            return
        now, work = time.perf_counter(), max(ticks - self._ticks, 0)
        goes_on = bool(self._looks and self._looks[-1].waited_s)
        waited_s = min(now - self._looked, math.inf if goes_on else _LONGEST_UNSEEN_S) if is_waiting else 0
        ready = {thread for thread, state in states.items() if state == b"R"}
        # On a busy core, a thread with next to nothing to do is ready for a while too.
        threads = min(max(len(ready & self._ready), 1), self._cores)
        self._looks.append(_Look(self._looked, now, work, threads, waited_s))
        self._ready, self._ticks, self._looked = ready, self._ticks + work, now

    def correct(self, outcome: Outcome, stretches: Sequence[Stretch]) -> None:
        """Replaces its wall times, which hold the other side's turns."""
        if not {"compile_s", "compile_cpu_s"} <= outcome.metrics.keys():
            return
        # Beyond what the workload itself does in each step, and without the checks between them.
        counted = [(look, look.counted_part(stretches)) for look in self._looks]
        work = sum(part * look.ticks for look, part in counted)
        in_parallel = sum(part * look.ticks / look.threads for look, part in counted)
        share = sorted([1 / self._cores, 1, in_parallel / work])[1] if work > 0 else 1
        waited_s = sum(part * look.waited_s for look, part in counted)
        alone_s = outcome.metrics["compile_cpu_s"] * share + max(waited_s, 0)
        factor, outcome.metrics["compile_s"] = alone_s / outcome.metrics["compile_s"], alone_s
        if found := outcome.diagnostics:
            found.phases_s, found.passes_s = (
                {name: seconds * factor for name, seconds in parts.items()}
                for parts in (found.phases_s, found.passes_s)
            )
