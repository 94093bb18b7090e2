"""Times several things in turn until their medians are known well enough."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence

from speedtrap.core.intervals import FEWEST_SAMPLES, median_interval

Timer = Callable[[], float]

# A sample is the median of the steps that fit in this time. The first step after the other side's turn finds the
# caches cold, as no step of a real loop does, and a median sets it aside.
BLOCK_S = 0.03
# Half the width of the 95% interval, as a share of the median.
PRECISION = 0.015
# Shorter than this, one hiccup of the machine could cover every sample.
SHORTEST_S = 0.5
# Noisy timings stop at upstream's fixed count once the first budget is spent, and at any count after the second.
ENOUGH_ROUNDS = 30
BUDGET_S = 2.0
SLOW_BUDGET_S = 10.0


def _block(timer: Timer, clock: Timer) -> float:
    end = clock() + BLOCK_S
    times = [timer()]
    while clock() < end:
        times.append(timer())
    return statistics.median(times)


def _is_tight(samples: Sequence[float]) -> bool:
    low, high = median_interval(samples)
    return high - low <= 2 * PRECISION * statistics.median(samples)


def interleave(timers: Sequence[Timer], clock: Timer = time.perf_counter) -> list[list[float]]:
    """The same number of samples from each timer, taken in turn so that drift touches all alike."""
    samples: list[list[float]] = [[] for _ in timers]
    start = clock()
    while True:
        for timer, taken in zip(timers, samples, strict=True):
            taken.append(_block(timer, clock))
        rounds, elapsed = len(samples[0]), clock() - start
        if rounds >= FEWEST_SAMPLES and elapsed >= SHORTEST_S:
            spent = elapsed >= (BUDGET_S if rounds >= ENOUGH_ROUNDS else SLOW_BUDGET_S)
            if spent or all(map(_is_tight, samples)):
                return samples
