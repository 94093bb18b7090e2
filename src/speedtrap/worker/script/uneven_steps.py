"""One figure for steps that are not all alike: whose shapes change, or of which every so many is slow."""

from __future__ import annotations

import bisect
import collections
import dataclasses
import statistics
from collections.abc import Collection, Sequence

from speedtrap.core.groups import grouped
from speedtrap.core.intervals import FEWEST_SAMPLES
from speedtrap.worker.script.messages import StepReport

_MOST_SIZE_GROUPS = 8
_LONGEST_PERIOD = 50
# How much slower than the fastest of its period a step must be each time, and how much that must add to the mean.
_SLOW, _ADDS = 1.5, 1.05

Steps = Sequence[StepReport]


def period_of(steps: Steps) -> int:
    """After how many steps a slow one comes again, without fail; a busy machine is never so regular. Else 1."""
    times = [step.seconds for step in steps]
    for period in range(2, min(len(times) // FEWEST_SAMPLES, _LONGEST_PERIOD) + 1):
        phases = [times[start::period] for start in range(period)]
        medians = list(map(statistics.median, phases))
        is_regular = max(map(min, phases)) > _SLOW * statistics.median_low(medians)
        if is_regular and statistics.fmean(medians) > _ADDS * statistics.median_low(medians):
            return period
    return 1


def averaged(steps: Steps, period: int) -> list[StepReport]:
    """One step for each whole period, with its mean time."""
    periods = zip(*[iter(steps)] * period, strict=False)
    return [dataclasses.replace(one[0], seconds=statistics.fmean(step.seconds for step in one)) for one in periods]


class SizeGroups:
    """Steps of other shapes take other times, and no two rounds hold the same. So each is set against its like."""

    def __init__(self, steps: Steps) -> None:
        sizes = sorted(step.size for step in steps)
        self._starts = sorted(set(sizes))
        if len(self._starts) > _MOST_SIZE_GROUPS:
            count = max(min(_MOST_SIZE_GROUPS, len(sizes) // FEWEST_SAMPLES), 1)
            self._starts = sorted({sizes[len(sizes) * index // count] for index in range(count)})
        self.counts = collections.Counter(map(self.of, steps))

    def of(self, step: StepReport) -> int:
        return max(bisect.bisect_right(self._starts, step.size) - 1, 0)

    def medians(self, steps: Steps) -> dict[int, float]:
        return {group: statistics.median(s.seconds for s in alike) for group, alike in grouped(steps, self.of).items()}

    def mean(self, medians: dict[int, float], among: Collection[int]) -> float:
        """A step's seconds, over the script's own mix of these groups."""
        return sum(self.counts[group] * medians[group] for group in among) / sum(self.counts[group] for group in among)

    def sample(self, block: Steps, medians: dict[int, float], mean: float) -> float:
        """What the mean would be, if all steps ran as these did."""
        return mean * statistics.median(step.seconds / medians.get(self.of(step), step.seconds) for step in block)
