"""A series' noise in the forms that a reader sees: a band around each level, and a margin on each figure."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np

from speedtrap.analysis.detect.segments import SHORTEST_STRETCH
from speedtrap.store.history import Floats

_NOISES_IN_95_PERCENT = 1.96
Band = tuple[int, int, float, float]
"""The first and last run of a level stretch, and the low and high edge of its noise."""


def margins(values: Floats, noise: Floats) -> Floats:
    """By series: half the width of one figure's 95% interval, as a logarithm. NaN if it is too short to show one."""
    return np.where(np.isfinite(values).sum(axis=1) >= SHORTEST_STRETCH, _NOISES_IN_95_PERCENT * noise, np.nan)


def own_margin(interval: tuple[float, float] | None) -> float:
    """The same, from the interval of one run's samples."""
    return math.log(interval[1] / interval[0]) / 2 if interval and min(interval) > 0 else math.nan


def bands(values: Floats, steps: Sequence[int], margin: float) -> list[Band]:
    """For one series, cut at the runs where it stepped."""
    found = []
    for start, end in itertools.pairwise([0, *steps, len(values)]) if margin > 0 else ():
        runs = start + np.flatnonzero(np.isfinite(values[start:end]))
        if len(runs) > 1:
            level = float(np.sort(values[runs])[len(runs) // 2])
            found.append((int(runs[0]), int(runs[-1]), level * math.exp(-margin), level * math.exp(margin)))
    return found
