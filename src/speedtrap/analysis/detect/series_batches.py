"""Series in the form that the detector works on: as logarithms, with their gaps closed, a few at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from speedtrap.store.history import Floats, Ints, Mask

# Few enough to stay in the processor's cache.
_POINTS_AT_ONCE = 50_000
# Noise and changes are relative, so leaving zero is a huge change. Negative figures lie beyond it, mirrored.
_LOG_OF_ZERO = -70.0
_TINY = math.exp(_LOG_OF_ZERO)


@dataclass(frozen=True)
class Batch:
    """Each row is one version of a series, with at least two points."""

    rows: Ints
    """Their series."""
    counts: Ints
    is_latest: Mask
    """It has the last point of its series."""
    logs: Floats
    """NaN after each row's last point."""
    runs: Ints
    """Of each point."""


def _logs(values: Floats) -> Floats:
    if values.min() > _TINY:
        return np.log(values)
    logs = np.log(np.maximum(np.abs(values), _TINY))
    return np.where(values > 0, logs, 2 * _LOG_OF_ZERO - logs)


def value_of(log: float) -> float:
    """To seven digits, which hides what the logarithm rounded."""
    size = math.exp(_LOG_OF_ZERO + abs(log - _LOG_OF_ZERO))
    return 0.0 if size < 2 * _TINY else float(f"{math.copysign(size, log - _LOG_OF_ZERO):.7g}")


def _batch(rows: Ints, counts: Ints, is_latest: Mask, logs: Floats, runs: Ints) -> Batch:
    """From the rows' points, end to end."""
    shape = len(rows), counts.max()
    if len(logs) == math.prod(shape):
        return Batch(rows, counts, is_latest, logs.reshape(shape), runs.reshape(shape))
    batch = Batch(rows, counts, is_latest, np.full(shape, np.nan), np.zeros(shape, runs.dtype))
    is_point = np.arange(shape[1]) < counts[:, None]
    batch.logs[is_point], batch.runs[is_point] = logs, runs
    return batch


def batches(values: Floats, versions_of: Callable[[slice], Ints] | None) -> Iterator[Batch]:
    """For a grid of series × run, with NaN for gaps."""
    at_once, all_runs = 1 + _POINTS_AT_ONCE // max(values.shape[1], 1), np.arange(values.shape[1], dtype=np.int32)
    for first in range(0, len(values), at_once):
        part = slice(first, first + at_once)
        grid = np.ascontiguousarray(values[part])
        known = np.isfinite(grid)
        if not len(runs := (known * all_runs)[known]):
            continue
        logs, counts, rows = _logs(grid[known]), known.sum(axis=1), np.arange(first, first + len(grid))
        is_latest = counts > 0
        if versions_of and ((versions := versions_of(part)) != versions[:, :1]).any():
            versions = versions[known]
            keys = rows.repeat(counts) * (int(versions.max()) + 1) + versions
            order, latest = keys.argsort(kind="stable"), keys[counts.cumsum()[is_latest] - 1]
            logs, runs, keys = logs[order], runs[order], keys[order]
            starts = np.flatnonzero(np.diff(keys, prepend=-1))
            rows, counts = rows.repeat(counts)[starts], np.diff(starts, append=len(keys))
            is_latest = np.isin(keys[starts], latest)
        if (longest := counts.max()) < 2 * counts.min() and longest > 1:
            yield _batch(rows, counts, is_latest, logs, runs)
            continue
        # Rows of like length go together, or the short ones would be mostly padding.
        lengths = np.frexp(counts)[1]
        for length in np.unique(lengths[counts > 1]):
            alike = lengths == length
            points = alike.repeat(counts)
            yield _batch(rows[alike], counts[alike], is_latest[alike], logs[points], runs[points])
