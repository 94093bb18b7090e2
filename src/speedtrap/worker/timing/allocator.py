"""Keeps the C library's allocator from making a step's time depend on the process's past."""

from __future__ import annotations

import contextlib
import ctypes
import os
import platform
import resource
import statistics
from collections.abc import Callable, Iterator

from speedtrap.worker import host

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_KEEPING = {_M_TRIM_THRESHOLD: -1, _M_MMAP_MAX: 0}
# Once set, the thresholds never adapt again, so afterwards they get the values that they would have grown to.
_AFTERWARDS = {_M_TRIM_THRESHOLD: 64 << 20, _M_MMAP_THRESHOLD: 32 << 20, _M_MMAP_MAX: 65536}
CURE = "MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=1099511627776"
"""The variables that make any process keep freed memory as we do."""
_FEWEST_UNTUNED_STEPS, _MOST_UNTUNED_STEPS, _UNTUNED_BUDGET_S = 4, 12, 0.15
_SLOW_STEP_S = 0.1
# Generous: a fault takes 0.2 to 2 µs, with the clearing of its page.
_PAGE_FAULT_S = 2e-6
_FAULTS_OF_THE_INTERPRETER = 32
_most_resident_bytes: int | None = None


def _tuned_by_user() -> bool:
    named = any(name.startswith(("MALLOC_TRIM_", "MALLOC_MMAP_", "MALLOC_TOP_PAD_")) for name in os.environ)
    return named or "glibc.malloc." in os.environ.get("GLIBC_TUNABLES", "")


def is_untuned_glibc() -> bool:
    return platform.libc_ver()[0] == "glibc" and not _tuned_by_user()


def release_freed_memory() -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def make_room() -> None:
    """Before a step. An aligned block does not fit the hole that its like has left, so a kept heap grows manyfold."""
    if _most_resident_bytes is not None and host.resident_memory() > _most_resident_bytes:
        release_freed_memory()


def seconds_with_page_faults(timer: Callable[[], float]) -> float | None:
    """The median of a few steps with the allocator as it comes. None once two in a row take no page faults.

    Slow steps allocate much, and so show in one what short ones may take several for.
    """
    times, calm_steps = list[float](), 0
    while len(times) < _MOST_UNTUNED_STEPS and (len(times) < _FEWEST_UNTUNED_STEPS or sum(times) < _UNTUNED_BUDGET_S):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        times.append(timer())
        faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before
        is_calm = faults < _FAULTS_OF_THE_INTERPRETER or faults * _PAGE_FAULT_S < times[-1] / 20
        calm_steps = calm_steps + 1 if is_calm else 0
        is_slow = times[-1] > _SLOW_STEP_S
        if calm_steps == (1 if is_slow else 2):
            return None
        if is_slow and len(times) == 2:
            break
    # The first step pays for memory that every process must fetch once.
    return statistics.median(times[1:])


@contextlib.contextmanager
def keeping_freed_memory(most_resident_bytes: int | None = None) -> Iterator[None]:
    """glibc hands freed memory back to the kernel by thresholds that move with whatever was freed before.

    The same step then takes no page faults in one process and thousands in the next, and four times as long.
    `most_resident_bytes` is for `make_room`.
    """
    global _most_resident_bytes
    if not is_untuned_glibc():
        yield
        return
    libc = ctypes.CDLL(None)
    for setting in _KEEPING.items():
        libc.mallopt(*setting)
    _most_resident_bytes = most_resident_bytes
    try:
        yield
    finally:
        _most_resident_bytes = None
        for setting in _AFTERWARDS.items():
            libc.mallopt(*setting)
        release_freed_memory()
