"""How likely noise alone is to hold a series off its level, given how often it has strayed before.

Benchmark noise has far heavier tails than a bell curve: in PyTorch's nightly series one point in twelve lies over five
times the noise from its level. So no shape is assumed. A series' own past is a Pólya urn, which gives the chance of
each next stray; a few draws from a heavy tail stand in for strays that it has not shown yet.
"""

from __future__ import annotations

from math import comb, exp, lgamma
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from speedtrap.store.history import Floats, Ints

_BORROWED_DRAWS = 3.0
TAIL = 1.5
"""The power of their size by which strays get rarer in those draws."""
CONFIRMING_ODDS = 0.0003
"""For failures: the false alarms to expect in a run, over all its cells."""


def chances_of_streaks(longest: int, past_strays: Ints, past_points: Ints, pooled_rate: Floats) -> Floats:
    """Series × length: of nothing but strays, where the borrowed draws have a rate that is known."""
    drawn = np.arange(longest)
    off = (past_strays + _BORROWED_DRAWS * pooled_rate)[:, None] + drawn
    return np.cumprod(off / ((past_points + _BORROWED_DRAWS)[:, None] + drawn), axis=1, dtype=np.float64)


def chance_of_strays(strays: int, points: int, past_strays: int, past_points: int, noises: float) -> float:
    """Of so many among so many points, each lying this many times the noise to one side of the level."""
    off = past_strays + _BORROWED_DRAWS * 0.5 / (1 + noises**TAIL)
    on = past_points + _BORROWED_DRAWS - off
    if strays * on <= (points - strays) * off:
        return 1.0
    in_one_order = lgamma(off + strays) - lgamma(off) + lgamma(on + points - strays) - lgamma(on)
    return comb(points, strays) * exp(in_one_order + lgamma(off + on) - lgamma(off + on + points))
