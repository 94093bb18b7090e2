"""A quick look at many series at once, to spare the tracker the nights on which nothing happened.

A point's cue depends on no later point.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from speedtrap.analysis.detect.series_batches import Batch
from speedtrap.analysis.detect.tracker import PERSISTS, SETTLES, Cue

_Array = NDArray[Any]
WINDOW = 16
_LEAST_GAP = 0.0005
# For a bell curve, the standard deviation over the geometric mean of the differences between neighbours.
_GAPS_TO_NOISE = 1.33
# By how many of the last points are summed: the score that about one point in a thousand reaches by chance.
BOUNDS = {3: 2.55, 6: 3.8, 12: 4.8}
BLOCKS_BACK = (2, 4, 8)
_DRIFT_NOISES = 2
_JUMP_NOISES = 5


@dataclass(frozen=True)
class Jumps:
    """Points that lie far from the one before. The arrays run in step."""

    at: tuple[_Array, _Array]
    """Their rows and places in the batch."""
    row: _Array
    run: _Array
    size: _Array
    ends_a_spike: _Array


@dataclass(frozen=True)
class Screened:
    cues: _Array
    """Row × point."""
    jumps: Jumps
    has_just_moved: _Array
    """By row: its last few points may hold a suspect."""


def _sums(rows: _Array, width: int) -> _Array:
    """Of two windows of this width, side by side. The rows get shorter by it."""
    return rows[:, width:] + rows[:, :-width]


def _padded(rows: _Array, width: int, filler: float) -> _Array:
    padded = np.empty((len(rows), width + rows.shape[1]), np.float32)
    padded[:, :width], padded[:, width:] = filler, rows
    return padded


def _noise(gaps: _Array) -> _Array:
    """Before each point, from the geometric mean of the last 32 gaps, which a spike or a step hardly moves."""
    sums = _padded(np.log(np.fmax(gaps[:, 1:-1] / np.float32(_LEAST_GAP), 1)), 2 * WINDOW + 1, 0)
    for width in (1, 2, 4, 8, 16):
        sums = _sums(sums, width)
    counts = np.arange(-1, gaps.shape[1] - 1, dtype=np.float32).clip(1, 2 * WINDOW)
    return np.exp(sums / counts) * np.float32(_LEAST_GAP * _GAPS_TO_NOISE)


def _is_off(padded: _Array, margin: _Array) -> _Array:
    """A point scores the share of the last 16 that are clearly below it, less the share clearly above."""
    count, width = margin.shape
    rows, step = padded[:, -width:], padded.itemsize
    earlier = np.ndarray((WINDOW, count, width), np.float32, padded, step, (step, padded.strides[0], step))
    below, above = (earlier < rows - margin).view(np.int8), (earlier > rows + margin).view(np.int8)
    scores = _padded((below - above).sum(axis=0, dtype=np.int8), 11, 0)
    scores[:, 12 : 11 + WINDOW] *= WINDOW / np.arange(1, min(width, WINDOW), dtype=np.float32)
    three = _sums(scores, 1)[:, 1:] + scores[:, :-2]
    six = _sums(three, 3)
    is_off = np.abs(_sums(six, 6)) > BOUNDS[12] * WINDOW
    is_off |= np.abs(six[:, 6:]) > BOUNDS[6] * WINDOW
    is_off |= np.abs(three[:, 9:]) > BOUNDS[3] * WINDOW
    return is_off


def _mark_drift(cues: _Array, rows: _Array, noise: _Array, least: _Array) -> None:
    """A slope too gentle to show within a window shows between the medians of windows that lie far apart."""
    if (blocks := rows.shape[1] // WINDOW) <= BLOCKS_BACK[0]:
        return
    medians = np.sort(rows[:, : blocks * WINDOW].reshape(len(rows), blocks, WINDOW))[..., WINDOW // 2]
    ends = np.s_[:, WINDOW - 1 :: WINDOW]
    halves = np.maximum(_DRIFT_NOISES * noise[ends], least) / 2
    for back in BLOCKS_BACK:
        cues[ends][:, back:][np.abs(medians[:, back:] - medians[:, :-back]) > _sums(halves, back)] = Cue.DRIFTED


def _jumps(batch: Batch, gaps: _Array, least: _Array) -> Jumps:
    index, place = np.divmod(np.flatnonzero(gaps > least), gaps.shape[1])
    logs = batch.logs[index, place]
    size = logs - batch.logs[index, place - 1]
    earlier = place - np.arange(2, PERSISTS + 1)[:, None]
    ends_a_spike = ((earlier >= 0) & (np.abs(logs - batch.logs[index, earlier]) < np.abs(size) / 2)).any(axis=0)
    return Jumps((index, place), batch.rows[index], batch.runs[index, place], size, ends_a_spike)


def screen(batch: Batch, least: _Array, thresholds: _Array) -> Screened:
    """`least` is the smallest change that matters in each row."""
    padded, least = _padded(batch.logs, WINDOW + 1, np.nan), least[:, None].astype(np.float32)
    gaps = np.abs(padded[:, WINDOW + 1 :] - padded[:, WINDOW:-1])
    noise = _noise(gaps)
    cues = _is_off(padded, np.maximum(noise, least * np.float32(0.7))).view(np.int8)
    _mark_drift(cues, padded[:, WINDOW + 1 :], noise, least)
    jumps = _jumps(batch, gaps, np.maximum(_JUMP_NOISES * noise, thresholds[:, None].astype(np.float32) / 2))
    index, place = jumps.at
    # Within the first window the new points soon outnumber the old, and no score gets high.
    is_early = ~jumps.ends_a_spike & (place < min(WINDOW, cues.shape[1] + 1 - PERSISTS))
    cues[index[is_early], place[is_early] + PERSISTS - 1] = Cue.OFF
    has_just_moved = cues[np.arange(len(cues)), batch.counts - 1] > 0
    has_just_moved[index[place > batch.counts[index] - SETTLES]] = True
    return Screened(cues, jumps, has_just_moved)
