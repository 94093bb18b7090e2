"""What a chart marks on a series: a band of noise around each level, and the detected changes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from speedtrap.analysis.detect.change_points import Detection
from speedtrap.analysis.detect.segments import SHORTEST_STRETCH
from speedtrap.analysis.two_runs import has_moved
from speedtrap.core.metrics import Metric, ratio_of
from speedtrap.store.history import Floats, Ints

_NOISES_IN_95_PERCENT = 1.96


def margins(values: Floats, noise: Floats) -> Floats:
    """By series: half the width of one figure's 95% interval, as a logarithm. NaN if it is too short to show one."""
    return np.where(np.isfinite(values).sum(axis=1) >= SHORTEST_STRETCH, _NOISES_IN_95_PERCENT * noise, np.nan)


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
        self._shifts = detection.shifts[detection.shifts.is_step | detection.shifts.suspected]
        self._first_shift = np.searchsorted(self._shifts.row, np.arange(len(values) + 1)).tolist()
        self.margins = margins(values, detection.noise)

    def _change(self, at: int, previous: int | None, metric: Metric) -> dict[str, Any]:
        """`until` is the run at which a spike ended. `net` is what is left once a step has taken back the last one."""
        shifts, runs, after = self._shifts, self._main_line, self._shifts.after[at]
        own = _ends(metric, shifts.before[at], after)
        net: dict[str, Any] | None = own
        # A gain that lasted does not excuse a later loss.
        if (
            previous is not None
            and shifts.size[previous] * shifts.size[at] < 0
            and (not own["worse"] or shifts.points[previous] <= SHORTEST_STRETCH)
        ):
            origin = shifts.before[previous]
            net = _ends(metric, origin, after) if has_moved(origin, after, self._limits[shifts.row[at]]) else None
        until = None if shifts.is_step[at] or shifts.end[at] == len(runs) else runs[shifts.end[at]]
        return {"run": runs[shifts.start[at]], **own, "until": until, "net": net}

    def of(self, row: int, metric: Metric) -> dict[str, Any]:
        shifts, runs = self._shifts, self._main_line
        steps: list[int] = []
        changes: dict[int, dict[str, Any]] = {}
        for at in range(self._first_shift[row], self._first_shift[row + 1]):
            # A step whose first night overshoots is one change.
            if shifts.suspected[at] and (shifts.is_step[at] or shifts.start[at] not in changes):
                changes[shifts.start[at]] = self._change(at, steps[-1] if steps else None, metric)
            if shifts.is_step[at]:
                steps.append(at)
        stretches = bands(self._values[row], shifts.start[steps].tolist(), self.margins[row])
        return {
            "metric": metric.name,
            "bands": [(runs[first], runs[last], *edges) for first, last, *edges in stretches],
            "changes": list(changes.values()),
        }
