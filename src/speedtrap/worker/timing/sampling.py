"""Times several things in turn until their medians are known well enough."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

from speedtrap.core.intervals import FEWEST_SAMPLES, median_interval

Timer = Callable[[], float]
Gather = Callable[[Any], tuple[int, list[Any]]]

# A sample is the median of the steps that fit in this time. The first step after the other side's turn finds the
# caches cold, as no step of a real loop does, and a median sets it aside.
BLOCK_S = 0.02
# Shorter than this, one hiccup of the machine could cover every sample.
SHORTEST_S = 0.5
# After so many seconds, the half-width of the 95% interval that is good enough, as a share of the median. Two
# processes differ by a few percent whatever we do, so more precision than the last is not worth seconds.
PRECISION_AFTER_S = {SHORTEST_S: 0.01, 1.0: 0.025}
# A timing that is still not tight ends at upstream's fixed count of rounds, or when the budget is spent.
MOST_NOISY_ROUNDS = 30
BUDGET_S = 10.0


def sample(timer: Timer, clock: Timer = time.perf_counter) -> float:
    end = clock() + BLOCK_S
    times = [timer()]
    while clock() < end:
        times.append(timer())
    return statistics.median(times)


def _half_width(samples: Sequence[float]) -> float:
    low, high = median_interval(samples)
    return (high - low) / 2 / (statistics.median(samples) or 1)


def is_enough(samples: Sequence[Sequence[float]], elapsed: float, least_rounds: int) -> bool:
    if (rounds := len(samples[0])) < max(FEWEST_SAMPLES, least_rounds) or elapsed < SHORTEST_S:
        return False
    wanted = max(precision for after, precision in PRECISION_AFTER_S.items() if elapsed >= after)
    return max(map(_half_width, samples)) <= wanted or rounds >= MOST_NOISY_ROUNDS or elapsed >= BUDGET_S


def alone(value: object) -> tuple[int, list[Any]]:
    """The `Gather` of a process that takes turns with no other."""
    return 0, [value]


def _round(timers: Sequence[Timer], clock: Timer) -> tuple[list[float], float]:
    start = clock()
    return [sample(timer, clock) for timer in timers], clock() - start


def interleave(
    timers: Sequence[Timer],
    least_rounds: int = 0,
    clock: Timer = time.perf_counter,
    common: Sequence[Timer] = (),
    gather: Gather = alone,
) -> list[list[float]]:
    """The same number of samples from each timer, the common ones first, taken in turn so that drift touches all alike.

    Processes that `gather` take turns too, and only the first times the common ones. Each stops as it would alone.
    """
    samples: list[list[float]] = [[] for _ in (*common, *timers)]
    elapsed, is_done = 0.0, False
    while True:
        place, are_done = gather(is_done)
        if all(are_done):
            return samples
        # None if the first has died, and the next then takes its place.
        _, (shared, *_) = gather(None if place else _round(common, clock))
        if shared and not is_done:
            own, seconds = _round(timers, clock)
            for taken, value in zip(samples, (*shared[0], *own), strict=True):
                taken.append(value)
            elapsed += shared[1] + seconds
            is_done = is_enough(samples, elapsed, least_rounds)
