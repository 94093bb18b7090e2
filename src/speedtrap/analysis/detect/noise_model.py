"""How likely noise alone is to hold a series off its level, given how often it has strayed before.

Benchmark noise has far heavier tails than a bell curve: in PyTorch's nightly series one point in twelve lies over five
times the noise from its level. So no shape is assumed. A series' own past is a Pólya urn, which gives the chance of
each next stray; a few draws from the past of the whole store stand in for strays that it has not shown yet.
"""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from speedtrap.store.history import Floats, Ints, Mask

_BORROWED_DRAWS = 3.0
_MOST_ARE_STRAYS = 0.7
_WILD_NOISES = 8
# Expected per run, over all its series. Noise has several ways to pass, so false alarms are a few times as frequent.
CONFIRMING_ODDS = 0.0003


@functools.cache
def _orders(count: int) -> Floats:
    return np.array([float(math.comb(count, strays)) for strays in range(count + 1)])


def chance(strays: Mask, past_strays: Ints, past_points: Ints, pooled_rate: Floats) -> Floats:
    """Of so many strays among the points in each row. 1 unless most of them are."""
    count = strays.shape[1]
    seen = (past_strays + _BORROWED_DRAWS * pooled_rate)[:, None] + strays.cumsum(axis=1) - strays
    rate = seen / ((past_points + _BORROWED_DRAWS)[:, None] + np.arange(count))
    total = strays.sum(axis=1)
    of_any_order = np.where(strays, rate, 1 - rate).prod(axis=1) * _orders(count)[total]
    return np.where((total >= _MOST_ARE_STRAYS * count) & (total > rate[:, 0] * count), of_any_order, 1.0)


class Pool:
    """The strays of all series: by kind of series, by run, and by size in multiples of their noise."""

    _BINS_PER_DOUBLING, _BINS = 2, 40

    def __init__(self, points: Ints) -> None:
        """`points` counts them by kind and run."""
        self._points_before = points.cumsum(axis=1) - points
        self._strays = np.zeros((*points.shape, self._BINS))

    def _bin(self, noises: Floats) -> Ints:
        return np.minimum(np.log2(np.maximum(noises, 1)) * self._BINS_PER_DOUBLING, self._BINS - 1).astype(np.intp)

    def add(self, kinds: Ints, runs: Ints, noises: Floats) -> None:
        np.add.at(self._strays, (kinds, runs, self._bin(noises)), 1)

    @functools.cached_property
    def _rates(self) -> Floats:
        """Where there are wild strays there will be wilder ones, so the tail falls no faster than 1 / size."""
        as_large = self._strays[..., ::-1].cumsum(axis=2)[..., ::-1]
        rates = (as_large.cumsum(axis=1) - as_large) / np.maximum(self._points_before, 1)[..., None] / 2
        sizes = 2 ** (np.arange(self._BINS) / self._BINS_PER_DOUBLING)
        return np.maximum(rates, np.maximum.accumulate(rates * sizes * (sizes >= _WILD_NOISES), axis=2) / sizes)

    def rate(self, kinds: Ints, runs: Ints, noises: Floats) -> Floats:
        """Of strays this large on one side, before these runs. Even a store that has shown none has a heavy tail."""
        unseen = np.minimum(8 / np.maximum(noises, 1) ** 4, 0.5)
        return np.maximum(self._rates[kinds, runs, self._bin(noises)], unseen)
