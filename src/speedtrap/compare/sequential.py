"""A t-test that may be looked at after every pair of processes, with early stopping counted in its error rate."""

from __future__ import annotations

import functools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum

FEWEST_PAIRS = 3
FALSE_ALARM_RATE = 0.01
_INTERVAL_MISSES = 0.05
# Processes can fall into two speeds, and then a few pairs agree far more closely than a bell curve allows. So they are
# taken to differ by at least this much: a change of 10% then needs six pairs, however well they agree.
_LEAST_SPREAD, _LEAST_SPREAD_FOR_ALARM = 0.007, 0.02


class CompareVerdict(str, Enum):
    """Most serious first."""

    WRONG = "wrong"
    BROKEN = "broken"
    WORSE = "worse"
    INCONCLUSIVE = "inconclusive"
    BETTER = "better"
    SAME = "same"

    def __str__(self) -> str:
        return self.value

    @property
    def rank(self) -> int:
        return list(CompareVerdict).index(self)


@dataclass(frozen=True)
class Estimate:
    verdict: CompareVerdict
    ratio: float
    """New over base."""
    interval: tuple[float, float] | None
    """Holds the true ratio 95% of the time, whenever the comparison stops. None from too few pairs."""


def _beyond(angle: float, freedom: int) -> float:
    """The chance that |t| exceeds √freedom · tan(angle), by the finite series for whole degrees of freedom."""
    odd = freedom % 2
    term, total = math.cos(angle) if odd else 1.0, 0.0
    for power in range(odd, freedom - 1, 2):
        total += term
        term *= math.cos(angle) ** 2 * (power + 1) / (power + 2)
    return 1 - (2 / math.pi * (angle + math.sin(angle) * total) if odd else math.sin(angle) * total)


@functools.cache
def critical_t(chance: float, freedom: int) -> float:
    """The value that |t| exceeds with this chance."""
    low, high = 0.0, math.pi / 2
    for _ in range(50):
        middle = (low + high) / 2
        low, high = (middle, high) if _beyond(middle, freedom) > chance else (low, middle)
    return math.sqrt(freedom) * math.tan(high)


def _margin(spread: float, pairs: int, chance: float) -> float:
    # The shares of all looks, however many there will be, add up to 1.
    share = FEWEST_PAIRS / (pairs * (pairs + 1))
    return critical_t(chance * share, pairs - 1) * spread / math.sqrt(pairs)


@dataclass(frozen=True)
class SequentialTest:
    """For costs, where less is better. Each sample is the ratio of new to base in one pair of processes."""

    tolerance: float
    questions: int
    """How many figures the whole comparison judges. They share its false-alarm rate."""

    def judge(self, ratios: Sequence[float], pairs: int = 0, one_speed: bool = False) -> Estimate:
        """With `pairs`, what so many would give if they went on like these.

        `one_speed` is for compiles on one core. Their work is spread over so much code and memory that no luck of a
        process's layout moves it as it can a kernel.
        """
        logs = list(map(math.log, ratios))
        mean, pairs, limit = statistics.fmean(logs), pairs or len(logs), math.log1p(self.tolerance)
        if len(logs) < FEWEST_PAIRS:
            return Estimate(CompareVerdict.INCONCLUSIVE, math.exp(mean), None)
        spread = math.dist(logs, [mean] * len(logs)) / math.sqrt(len(logs) - 1)
        margin = _margin(max(spread, _LEAST_SPREAD), pairs, _INTERVAL_MISSES)
        least = _LEAST_SPREAD if one_speed else _LEAST_SPREAD_FOR_ALARM
        noise = _margin(max(spread, least), pairs, FALSE_ALARM_RATE / self.questions)
        if abs(mean) > max(limit, noise):
            verdict = CompareVerdict.WORSE if mean > 0 else CompareVerdict.BETTER
        else:
            verdict = CompareVerdict.SAME if abs(mean) + margin <= limit else CompareVerdict.INCONCLUSIVE
        return Estimate(verdict, math.exp(mean), (math.exp(mean - margin), math.exp(mean + margin)))
