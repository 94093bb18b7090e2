"""What the operating system says of the processor, the memory, and who else is using them."""

from __future__ import annotations

import contextlib
import ctypes
import os
import platform
import re
import resource
import subprocess
import sys
import time
from collections.abc import Collection
from pathlib import Path

from speedtrap.worker import pauses

# Other work below this many cores is the system's normal murmur.
_MURMUR_CORES = 0.2
_PR_SET_CHILD_SUBREAPER = 36
_keeper = 0
# By maker and part. A name added here starts new series for those who had the numbers.
_ARM_CORES = {
    ("0x41", "0xd0c"): "Neoverse-N1",
    ("0x41", "0xd40"): "Neoverse-V1",
    ("0x41", "0xd49"): "Neoverse-N2",
    ("0x41", "0xd4f"): "Neoverse-V2",
    ("0x41", "0xd84"): "Neoverse-V3",
    ("0x41", "0xd8e"): "Neoverse-N3",
}


def _read(path: str | Path) -> str:
    with contextlib.suppress(OSError):
        return Path(path).read_text(errors="replace")
    return ""


def _arm_cores(cpuinfo: str) -> list[str]:
    """Linux gives Arm cores numbers and no name. Some chips mix two kinds."""
    fields = r"CPU implementer\s*: (\w+)\n.*\nCPU variant\s*: (\w+)\nCPU part\s*: (\w+)\nCPU revision\s*: (\d+)"
    return [
        f"{_ARM_CORES.get((maker, part), f'Arm core {part} by {maker}')} r{int(variant, 16)}p{revision}"
        for maker, variant, part, revision in sorted(set(re.findall(fields, cpuinfo)))
    ]


def cpu_model() -> str:
    """Part of a series' identity, so it must tell kinds of processor apart, and never change for one."""
    if sys.platform == "darwin":
        return subprocess.check_output(["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"], text=True).strip()
    cpuinfo = _read("/proc/cpuinfo")
    # POWER calls it `cpu`, and RISC-V `uarch`.
    named = re.search(r"^(?:model name|cpu|uarch)\s*: (.+)$", cpuinfo, re.MULTILINE)
    return " + ".join(_arm_cores(cpuinfo)) or (named[1] if named else platform.machine())


def total_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def resident_memory() -> int:
    pages = _read("/proc/self/statm").split()
    return int(pages[1]) * os.sysconf("SC_PAGE_SIZE") if pages else 0


def resident_bytes(address: int, size: int) -> int:
    """How much of this range has pages behind it. All of it, where the system does not say."""
    page = os.sysconf("SC_PAGE_SIZE")
    start = address // page * page
    length = address + size - start
    pages = ctypes.create_string_buffer(-(-length // page))
    if ctypes.CDLL(None).mincore(ctypes.c_void_p(start), ctypes.c_size_t(length), pages):
        return size
    return min(page * sum(flags & 1 for flags in pages.raw), size)


def _status(pid: int) -> list[str]:
    """The fields of its `stat`, from its state on."""
    return _read(f"/proc/{pid}/stat").rpartition(")")[2].split()


def _status_of_processes() -> dict[int, list[str]]:
    found = {int(path.name): _status(int(path.name)) for path in Path("/proc").glob("[0-9]*")}
    return {pid: fields for pid, fields in found.items() if fields}


def descendants(root: int) -> list[int]:
    """Parents first. Empty where the system does not say."""
    parents, found = {pid: int(fields[1]) for pid, fields in _status_of_processes().items()}, [root]
    for parent in found:
        found += [pid for pid in parents if parents[pid] == parent]
    return found[1:]


def adopt_orphans() -> None:
    """They then come to this process and not to init, so that even a daemon stays below it."""
    global _keeper
    _keeper = os.getpid()
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def own_cpu_seconds() -> float:
    """Of this process, and of those that it has run to their end, such as a C++ compiler."""
    ended = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + ended.ru_utime + ended.ru_stime


def cpu_seconds_below(command_part: str = "") -> float:
    """Of the processes that this one has started and not waited for, orphans too, that have this in their command."""
    others = set(descendants(_keeper or os.getpid())) - {os.getpid()}
    chosen = (pid for pid in others if command_part in _read(f"/proc/{pid}/cmdline"))
    return sum(_ticks_used(_status(pid)) for pid in chosen) / os.sysconf("SC_CLK_TCK")


def cpu_seconds() -> float:
    return own_cpu_seconds() + cpu_seconds_below()


def _ticks_used(status: list[str]) -> int:
    return sum(map(int, status[11:15]))


def move_to(cores: Collection[int]) -> None:
    """Each thread of this process and of those below it."""
    for pid in (os.getpid(), *descendants(os.getpid())):
        for thread in Path(f"/proc/{pid}/task").glob("*"):
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread.name), cores)


class Neighbours:
    """Measures, from its creation, how much of our cores other work and the hypervisor took. Linux only."""

    def __init__(self, sessions: Collection[int] = ()) -> None:
        """The work of these sessions is ours too."""
        self._sessions = {os.getsid(0), *sessions}
        self._start = self._ticks()
        self._started, self._paused_s = time.perf_counter(), pauses.paused_seconds()

    def _ticks(self) -> tuple[int, int] | None:
        """Clock ticks that our cores spent on others, and idle."""
        rows = [line.split() for line in _read("/proc/stat").splitlines()]
        if not rows:
            return None
        our_cores = {f"cpu{core}" for core in os.sched_getaffinity(0)}
        counts = [[int(count) for count in row[1:9]] for row in rows if row[0] in our_cores]
        idle = sum(row[3] + row[4] for row in counts)
        ours = sum(
            _ticks_used(fields) for fields in _status_of_processes().values() if int(fields[3]) in self._sessions
        )
        return sum(map(sum, counts)) - idle - ours, idle

    def were_quiet(self) -> bool | None:
        """None where it cannot be known. Other work disturbs us once it outweighs the cores left idle."""
        end = self._ticks()
        if self._start is None or end is None:
            return None
        # What our cores did while we were suspended is no matter, unless that was for the other sessions' turns.
        away_s = pauses.paused_seconds() - self._paused_s if len(self._sessions) == 1 else 0
        away = away_s * os.sysconf("SC_CLK_TCK") * len(os.sched_getaffinity(0))
        others, idle = end[0] - self._start[0] - away, end[1] - self._start[1] - away
        elapsed = (time.perf_counter() - self._started - away_s) * os.sysconf("SC_CLK_TCK")
        # Each counter is rounded to a tick, which matters in a short stretch.
        return others <= max(_MURMUR_CORES * elapsed, idle, 5)
