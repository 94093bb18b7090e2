"""Watches a compile that shares its cores, to tell how long it would have taken with cores to itself. Linux only.

CPU time says nothing of a compile that sleeps, or that no longer runs its compilers side by side. Both show in how many
of its threads are ready to run at each moment, and that does not depend on who else wants the core.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from speedtrap.core.cell import Outcome
from speedtrap.core.jobs import Stretch

_PROC = Path("/proc")


def _stat(folder: Path) -> list[bytes]:
    """The fields from the state on. None of them if it has ended."""
    with contextlib.suppress(OSError):
        return (folder / "stat").read_bytes().rpartition(b")")[2].split()
    return []


class CompileWatch:
    def __init__(self, pid: int, cores: int) -> None:
        """`cores` is how many the compile is taken to have."""
        self._pid, self._cores = str(pid), cores
        self._is_ours: dict[str, bool] = {"0": False, self._pid: True}
        (self._ready, self._ticks), self._looked = self._state(), time.perf_counter()
        self._waits: list[tuple[float, float]] = []
        self._work = self._work_in_parallel = 0.0

    def _belongs(self, pid: str) -> bool:
        if pid not in self._is_ours:
            fields = _stat(_PROC / pid)
            self._is_ours[pid] = bool(fields) and self._belongs(fields[1].decode())
        return self._is_ours[pid]

    def _state(self) -> tuple[set[str], int]:
        """Which threads of the process and its descendants are ready to run, and their clock ticks so far."""
        ready, ticks = set(), 0
        for pid in filter(self._belongs, filter(str.isdecimal, os.listdir(_PROC))):  # noqa: PTH208 (twice as fast)
            ticks += sum(map(int, _stat(_PROC / pid)[11:15]))
            with contextlib.suppress(OSError):
                ready |= {thread.name for thread in (_PROC / pid / "task").iterdir() if _stat(thread)[:1] == [b"R"]}
        return ready, ticks

    def look(self, has_ended: Callable[[], bool]) -> None:
        """What it sees stands for the time since the last look."""
        ready, ticks = self._state()
        # One process may have handed over to another between their readings.
        ready = ready or self._state()[0]
        if has_ended():
            return
        now, work = time.perf_counter(), max(ticks - self._ticks, 0)
        # While it is suspended, as when the other side has the device, the wait is of our making.
        if not ready and _stat(_PROC / self._pid)[:1] != [b"T"]:
            self._waits.append((self._looked, now))
        self._work += work
        # On a busy core, a thread with next to nothing to do is ready for a while too.
        self._work_in_parallel += work / min(max(len(ready & self._ready), 1), self._cores)
        self._ready, self._ticks, self._looked = ready, self._ticks + work, now

    def correct(self, outcome: Outcome, stretches: Sequence[Stretch]) -> None:
        """Replaces its wall times, which hold the other side's turns."""
        if not {"compile_s", "compile_cpu_s"} <= outcome.metrics.keys():
            return
        share = self._work_in_parallel / self._work if self._work else 1
        # Beyond what the workload itself waits in each step.
        waited_s = sum(
            weight * max(min(end, until) - max(start, since), 0)
            for start, end, weight in stretches
            for since, until in self._waits
        )
        alone_s = outcome.metrics["compile_cpu_s"] * share + max(waited_s, 0)
        factor, outcome.metrics["compile_s"] = alone_s / outcome.metrics["compile_s"], alone_s
        if found := outcome.diagnostics:
            found.phases_s, found.passes_s = (
                {name: seconds * factor for name, seconds in parts.items()}
                for parts in (found.phases_s, found.passes_s)
            )
