"""Cuts series into level stretches, many at a time: the rows of one array, all of one length."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from speedtrap.store.history import Floats, Ints, Mask

# All sizes are of logarithms, so 0.02 is 2%. "Noise" is a standard deviation, estimated from a median.
LEAST_NOISE = 0.0004
"""Figures that repeat exactly still need a scale, and a change in the fourth digit is no news."""
_MEDIAN_TO_NOISE = 1 / 0.6745
# A point counts as at most this many times the noise from its neighbours, so that a spike cannot pull a mean.
_PULL = 1.5
_WINDOWS = (3, 6, 16)
_CANDIDATE_SCORE = 2.8
_STEP_SCORE = 5.0
_REACH = np.arange(-6, 7)
# A step is worth telling from this size on, or from the caller's least size if it is plain against the noise.
_SIZE, _NOISES, PLAIN_NOISES = 0.018, 1.5, 3.5
SHORTEST_STRETCH = 5
# A shorter stretch, down to three points, must stand out by this much.
_BRIEF_SIZE, _BRIEF_NOISES = 0.25, 10.0


@dataclass(frozen=True)
class Levels:
    """The first three run in step, a stretch each, in order. Every row begins with one."""

    row: Ints
    start: Ints
    level: Floats
    residuals: Floats
    """Each point less its stretch's level."""
    noise: Floats
    """By row, within its stretches."""
    jitter: Floats
    """The same, from the differences between neighbours."""


def _noise(deviations: Floats) -> Floats:
    """From the lower median, by a sort, which is several times quicker than `np.median` at any size."""
    return np.maximum(np.sort(np.abs(deviations))[:, (deviations.shape[1] - 1) // 2] * _MEDIAN_TO_NOISE, LEAST_NOISE)


def _running_median(rows: Floats) -> Floats:
    """Of five; the first and last two points take their nearest neighbour's."""
    a, b, c, d = rows[:, :-4], rows[:, 1:-3], rows[:, 3:-1], rows[:, 4:]
    low, high = np.maximum(np.minimum(a, b), np.minimum(c, d)), np.minimum(np.maximum(a, b), np.maximum(c, d))
    middle = np.empty_like(rows)
    middle[:, 2:-2] = np.maximum(np.minimum(low, high), np.minimum(np.maximum(low, high), rows[:, 2:-2]))
    middle[:, :2], middle[:, -2:] = middle[:, 2:3], middle[:, -3:-2]
    return middle


def _candidates(sums: Floats) -> Mask:
    """Where the means of the windows on either side differ most. Each row's first point is marked too."""
    width = sums.shape[1] - 1
    at = np.arange(1, width)
    scores, cuts = np.zeros((len(sums), width + 1)), np.zeros((len(sums), width), bool)
    inner, cuts[:, 0] = scores[:, 1:-1], True
    # Each window has its own peaks, because a wide one sees two steps in a row as one.
    for window in _WINDOWS:
        first, last = np.maximum(at - window, 0), np.minimum(at + window, width)
        left, right, middle = at - first, last - at, sums[:, 1:-1]
        gap = (sums.take(last, axis=1) - middle) / right - (middle - sums.take(first, axis=1)) / left
        np.multiply(gap * gap, left * right / (left + right), out=inner)
        cuts[:, 1:] |= (inner > _CANDIDATE_SCORE**2) & (inner >= scores[:, :-2]) & (inner > scores[:, 2:])
    return cuts


def _split_scores(sums: Floats, first: Ints, at: Ints, last: Ints) -> Floats:
    """The squared t statistic between two stretches."""
    left, right, middle = at - first, last - at, sums[at]
    gap = (sums[last] - middle) / right - (middle - sums[first]) / left
    return gap * gap * (left * right / (left + right))


def _without_weakest(cuts: Ints, strength: Floats, width: int) -> Ints:
    """Drops cuts of a strength under 1, but no two neighbours at once: one may be strong without the other."""
    padded = np.full(len(cuts) + 2, np.inf)
    padded[2:-2] = strength
    padded[1:-1][cuts % width == 0] = np.inf
    own = padded[1:-1]
    return cuts[(own >= 1) | (own > padded[:-2]) | (own >= padded[2:])]


def _significant(cuts: Ints, sums: Floats, width: int) -> Ints:
    while True:
        strength = _split_scores(sums, cuts[:-2], cuts[1:-1], cuts[2:]) / _STEP_SCORE**2
        if len(kept := _without_weakest(cuts, strength, width)) == len(cuts):
            return cuts
        cuts = kept


def _placed(cuts: Ints, sums: Floats, width: int) -> Ints:
    """Each cut at the best place nearby, now that its neighbours are known."""
    movable = np.flatnonzero(cuts % width)
    first, at, last = cuts[movable - 1, None], cuts[movable, None], cuts[movable + 1, None]
    places = np.minimum(np.maximum(at + _REACH, (first + at) // 2 + 1), (at + last) // 2)
    moved = cuts.copy()
    moved[movable] = places[np.arange(len(places)), _split_scores(sums, first, places, last).argmax(axis=1)]
    return moved


def stretch_medians(points: Floats, cuts: Ints) -> Floats:
    """Of every stretch, in one sort: each is lifted clear of the one before."""
    lengths = cuts[1:] - cuts[:-1]
    lifts = np.arange(len(lengths)) * (points.max() - points.min() + 1)
    ordered = np.sort(points + lifts.repeat(lengths))
    return (ordered[cuts[:-1] + (lengths - 1) // 2] + ordered[cuts[:-1] + lengths // 2]) / 2 - lifts


def _strength(cuts: Ints, level: Floats, noise: Floats, least_size: float) -> Floats:
    """Each step's size, as a multiple of the smallest that is worth telling."""
    lengths = cuts[1:] - cuts[:-1]
    lasting = np.minimum(np.maximum(_SIZE, _NOISES * noise), np.maximum(least_size, PLAIN_NOISES * noise))
    brief = np.maximum(_BRIEF_SIZE, _BRIEF_NOISES * noise)
    is_brief = np.minimum(lengths[:-1], lengths[1:]) < SHORTEST_STRETCH
    return np.abs(level[1:] - level[:-1]) / np.where(is_brief, brief, lasting)


def _cuts(rows: Floats, noise: Floats) -> Ints:
    """Places in the flattened rows: each stretch's start, and the end of the last."""
    count, width = rows.shape
    scaled = (rows - rows[:, :1]) / noise[:, None]
    middle = _running_median(scaled)
    sums = np.zeros(rows.size + 1)
    np.minimum(np.maximum(scaled, middle - _PULL), middle + _PULL).cumsum(out=sums[1:])
    by_row = np.ndarray((count, width + 1), buffer=sums, strides=(width * sums.itemsize, sums.itemsize))
    cuts = np.append(np.flatnonzero(_candidates(by_row)), rows.size)
    return _placed(_significant(cuts, sums, width), sums, width)


def _one_level(rows: Floats) -> Levels:
    """For rows too short to cut. Of two middle points, the level is the one nearer to where the row began."""
    ordered, width = np.sort(rows), rows.shape[1]
    level = np.clip(rows[:, 0], ordered[:, (width - 1) // 2], ordered[:, width // 2])
    residuals, each = rows - level[:, None], np.arange(len(rows))
    return Levels(each, np.zeros_like(each), level, residuals, *[_noise(residuals)] * 2)


def find_levels(rows: Floats, least_size: float) -> Levels:
    """For logarithms without gaps."""
    width, points = rows.shape[1], rows.ravel()
    if width <= SHORTEST_STRETCH:
        return _one_level(rows)
    # Differences between neighbours are blind to steps, so they give the noise before the steps are known.
    jitter = _noise((rows[:, 1:] - rows[:, :-1]) / np.sqrt(2))
    cuts = _cuts(rows, jitter)
    while True:
        level = stretch_medians(points, cuts)
        strength = _strength(cuts, level, jitter[cuts[1:-1] // width], least_size)
        if len(kept := _without_weakest(cuts, strength, width)) == len(cuts):
            break
        cuts = kept
    residuals = rows - level.repeat(cuts[1:] - cuts[:-1]).reshape(rows.shape)
    return Levels(*np.divmod(cuts[:-1], width), level, residuals, _noise(residuals), jitter)
