"""How likely noise alone is to hold a series off its level, given how often it has strayed before.

Benchmark noise has far heavier tails than a bell curve: in PyTorch's nightly series one point in twelve lies over five
times the noise from its level. So no shape is assumed. A series' own past is a Pólya urn, which gives the chance of
each next stray; a few draws from a heavy tail stand in for strays that it has not shown yet.
"""

from __future__ import annotations

import functools
import math
from math import lgamma
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from speedtrap.store.history import Floats, Ints, Mask

_BORROWED_DRAWS = 3.0
TAIL = 1.5
"""The power of their size by which strays get rarer in those draws."""
_MOST_ARE_STRAYS = 0.7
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


def chance_of_strays(strays: int, points: int, past_strays: int, past_points: int, noises: float) -> float:
    """Of so many among so many points, each lying this many times the noise to one side of the level."""
    off = past_strays + _BORROWED_DRAWS * 0.5 / (1 + noises**TAIL)
    on = past_points + _BORROWED_DRAWS - off
    if strays * on <= (points - strays) * off:
        return 1.0
    in_one_order = lgamma(off + strays) - lgamma(off) + lgamma(on + points - strays) - lgamma(on)
    return math.comb(points, strays) * math.exp(in_one_order + lgamma(off + on) - lgamma(off + on + points))
