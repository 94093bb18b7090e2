"""A clock that stands still while the runner keeps this process suspended, which it notes in a file."""

from __future__ import annotations

import bisect
import time
from io import FileIO

_file: FileIO | None = None
_ends, _totals = [0.0], [0.0]


def follow(path: str) -> None:
    global _file
    _file = FileIO(path)


def paused_seconds() -> float:
    for line in _file.readall().splitlines() if _file else ():
        start, end = map(float, line.split())
        _ends.append(end)
        _totals.append(_totals[-1] + end - start)
    return _totals[-1]


def without_pauses(moment: float) -> float:
    """For a reading of `time.perf_counter`, which is the same clock in every process."""
    paused_seconds()
    return moment - _totals[bisect.bisect(_ends, moment) - 1]


def clock() -> float:
    return without_pauses(time.perf_counter())
