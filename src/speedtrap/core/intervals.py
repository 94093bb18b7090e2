"""Confidence intervals that assume nothing of the noise's shape."""

from __future__ import annotations

import functools
from collections.abc import Sequence

# With fewer, even the smallest and the largest sample do not hold the median with 95% confidence.
FEWEST_SAMPLES = 6


@functools.cache
def _samples_to_trim(count: int) -> int:
    """The most to drop from each end so that the rest still holds the median: the sign test, inverted."""
    trim, ways, tail = 0, count, 1 + count
    while 40 * tail <= 2**count:
        trim += 1
        ways = ways * (count - trim) // (trim + 1)
        tail += ways
    return trim


def median_interval(samples: Sequence[float]) -> tuple[float, float]:
    """A 95% interval for the median of at least `FEWEST_SAMPLES` samples."""
    ordered = sorted(samples)
    trim = _samples_to_trim(len(ordered))
    return ordered[trim], ordered[-1 - trim]
