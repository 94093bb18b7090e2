"""What a chart marks on a series: a band of noise around each level, and the detected changes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from speedtrap.analysis.detect.change_points import Course, Detection
from speedtrap.analysis.detect.series_batches import value_of
from speedtrap.analysis.detect.tracker import PERSISTS, SETTLES
from speedtrap.analysis.two_runs import has_moved
from speedtrap.core.groups import grouped
from speedtrap.core.metrics import Metric, ratio_of
from speedtrap.store.history import Floats, Ints, Mask

_NOISES_IN_95_PERCENT = 1.96


def margins(values: Floats, noise: Floats) -> Floats:
    """By series: half the width of one figure's 95% interval, as a logarithm. NaN if it is too short to show one."""
    return np.where(np.isfinite(values).sum(axis=1) >= SETTLES, _NOISES_IN_95_PERCENT * noise, np.nan)


def bands(values: Floats, steps: Sequence[int], margin: float) -> Iterator[tuple[int, int, float, float]]:
    """For each stretch between a series' steps: its first and last run, and the low and high edge of its noise."""
    for start, end in itertools.pairwise([0, *steps, len(values)]) if margin > 0 else ():
        runs = start + np.flatnonzero(np.isfinite(values[start:end]))
        if len(runs) > 1:
            level = float(np.sort(values[runs])[len(runs) // 2])
            low, high = (float(f"{level * math.exp(side * margin):.5g}") for side in (-1, 1))
            yield int(runs[0]), int(runs[-1]), low, high


def _ends(metric: Metric, before: float, after: float) -> dict[str, Any]:
    return {"before": before, "after": after, "ratio": ratio_of(before, after), "worse": metric.is_worse(after, before)}


class Marks:
    """The bands and changes of series that were analysed together, over the runs of the main line."""

    def __init__(self, values: Floats, detection: Detection, main_line: Ints) -> None:
        self._values, self._main_line, self._limits = values, main_line.tolist(), detection.level_limit
        self._courses = grouped(detection.courses, lambda course: course.row)
        self.margins = margins(values, detection.noise)

    def _changes(self, course: Course, metric: Metric) -> Iterator[dict[str, Any]]:
        """`until` is the run at which a spike ended. `net` is what is left once a step has taken back the last one.

        `through` is the last run that its new level rests on.
        """
        previous, is_spike = None, False
        for step, following in itertools.zip_longest(course.steps, course.steps[1:]):
            if is_spike:
                is_spike = False
                continue
            own = _ends(metric, value_of(step.before), after := value_of(step.after))
            net: dict[str, Any] | None = own
            # A gain that lasted does not excuse a later loss.
            if (
                previous
                and previous.size * step.size < 0
                and (not own["worse"] or step.start - previous.start <= SETTLES)
            ):
                origin = value_of(previous.before)
                net = _ends(metric, origin, after) if has_moved(origin, after, self._limits[course.row]) else None
            is_spike = bool(following and following.is_return and following.start - step.start < PERSISTS)
            until = self._main_line[course.runs[following.start]] if is_spike else None
            last = (following.start if following else len(course.runs)) - 1
            first, through = (self._main_line[course.runs[place]] for place in (step.start, last))
            yield {"run": first, **own, "through": through, "until": until, "net": net}
            previous = previous if is_spike else step

    def of(self, row: int, metric: Metric, is_shown: Mask | None = None) -> dict[str, Any]:
        """`is_shown` picks the runs of one version of the workload, along the main line."""
        runs, values = self._main_line, self._values[row]
        values = values if is_shown is None else np.where(is_shown, values, np.nan)
        courses = [course for course in self._courses.get(row, []) if np.isfinite(values[course.runs[0]])]
        steps = [course.runs[step.start] for course in courses for step in course.steps if step.confirmed is not None]
        stretches = bands(values, steps, self.margins[row])
        return {
            "metric": metric.name,
            "bands": [(runs[first], runs[last], *edges) for first, last, *edges in stretches],
            "changes": [change for course in courses for change in self._changes(course, metric)],
        }
