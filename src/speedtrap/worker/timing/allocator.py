"""Keeps the C library's allocator from making a step's time depend on the process's past."""

from __future__ import annotations

import contextlib
import ctypes
import os
import platform
from collections.abc import Iterator

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_KEEPING = {_M_TRIM_THRESHOLD: -1, _M_MMAP_MAX: 0}
# Once set, the thresholds never adapt again, so afterwards they get the values that they would have grown to.
_AFTERWARDS = {_M_TRIM_THRESHOLD: 64 << 20, _M_MMAP_THRESHOLD: 32 << 20, _M_MMAP_MAX: 65536}


def _tuned_by_user() -> bool:
    named = any(name.startswith(("MALLOC_TRIM_", "MALLOC_MMAP_", "MALLOC_TOP_PAD_")) for name in os.environ)
    return named or "glibc.malloc." in os.environ.get("GLIBC_TUNABLES", "")


@contextlib.contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """glibc hands freed memory back to the kernel by thresholds that move with whatever was freed before.

    The same step then takes no page faults in one process and thousands in the next, and four times as long.
    """
    if platform.libc_ver()[0] != "glibc" or _tuned_by_user():
        yield
        return
    libc = ctypes.CDLL(None)
    for setting in _KEEPING.items():
        libc.mallopt(*setting)
    try:
        yield
    finally:
        for setting in _AFTERWARDS.items():
            libc.mallopt(*setting)
        libc.malloc_trim(0)
