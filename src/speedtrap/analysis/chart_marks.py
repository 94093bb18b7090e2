"""What a chart marks on a series, or on a suite's summary: its noise bands and its detected changes."""

from __future__ import annotations

from typing import Any

import numpy as np

from speedtrap.analysis.detect import noise_bands
from speedtrap.analysis.detect.change_points import Detection, detect
from speedtrap.analysis.detect.segments import SHORTEST_STRETCH
from speedtrap.analysis.detect.single_series import Change
from speedtrap.analysis.findings.review import Review
from speedtrap.analysis.summary import SUMMARY_METRICS, Summary, summarise
from speedtrap.core.metrics import OTHER, Metric, describe
from speedtrap.store.history import Floats, Ints

PASS_RATE = Metric("pass_rate", "pass rate", True, "{:.0%}".format, OTHER)
CHARTED = (PASS_RATE, *map(describe, SUMMARY_METRICS))
_LEAST_NET = 0.02


def _moved(change: Change, higher_is_better: bool) -> dict[str, Any]:
    worse = (change.after < change.before) == higher_is_better
    return {"before": change.before, "after": change.after, "ratio": change.ratio, "worse": worse}


class Marks:
    """The bands and changes of series that were analysed together, over the runs of the main line."""

    def __init__(self, values: Floats, detection: Detection, main_line: Ints) -> None:
        self._values, self._main_line = values, main_line.tolist()
        self._shifts = detection.shifts[detection.shifts.is_step | detection.shifts.suspected]
        self._first_shift = np.searchsorted(self._shifts.row, np.arange(len(values) + 1)).tolist()
        self.margins = noise_bands.margins(values, detection.noise)

    def _change(self, at: int, previous: int | None, margin: float, higher_is_better: bool) -> dict[str, Any]:
        """`until` is the run at which a spike ended. `net` is what is left once a step has taken back the last one."""
        shifts, runs = self._shifts, self._main_line
        start, before, after = runs[shifts.start[at]], shifts.before[at], shifts.after[at]
        net: dict[str, Any] | None = _moved(Change(start, before, after), higher_is_better)
        is_gain = (after > before) == higher_is_better
        # A gain that lasted does not excuse a later loss.
        if (
            previous is not None
            and shifts.size[previous] * shifts.size[at] < 0
            and (is_gain or shifts.points[previous] <= SHORTEST_STRETCH)
        ):
            is_undone = abs(shifts.size[previous] + shifts.size[at]) <= max(margin, _LEAST_NET)
            net = None if is_undone else _moved(Change(start, shifts.before[previous], after), higher_is_better)
        until = None if shifts.is_step[at] or shifts.end[at] == len(runs) else runs[shifts.end[at]]
        return {"run": start, **_moved(Change(start, before, after), higher_is_better), "until": until, "net": net}

    def of(self, row: int, higher_is_better: bool) -> dict[str, Any]:
        shifts, runs, margin = self._shifts, self._main_line, self.margins[row]
        steps: list[int] = []
        changes: dict[int, dict[str, Any]] = {}
        for at in range(self._first_shift[row], self._first_shift[row + 1]):
            # A step whose first night overshoots is one change.
            if shifts.suspected[at] and (shifts.is_step[at] or shifts.start[at] not in changes):
                changes[shifts.start[at]] = self._change(at, steps[-1] if steps else None, margin, higher_is_better)
            if shifts.is_step[at]:
                steps.append(at)
        bands = noise_bands.bands(self._values[row], shifts.start[steps].tolist(), margin)
        return {
            "bands": [
                (runs[first], runs[last], *(float(f"{edge:.5g}") for edge in edges)) for first, last, *edges in bands
            ],
            "changes": list(changes.values()),
        }


def _figures(summary: Summary) -> Floats:
    return np.array([summary.pass_rate, *(summary.figures[name] for name in SUMMARY_METRICS)])


def marked_summaries(review: Review, main_line: Ints) -> tuple[list[Summary], Floats, Marks]:
    """With their values by summary, metric of `CHARTED` and run, and the marks that the usual detector gives those."""
    history = review.everything
    groups = list(summarise(history))
    values = np.array(list(map(_figures, groups))).reshape(len(groups), len(CHARTED), len(history.runs))
    if review.history is not history:
        # As the report has them: a figure held over for a failed workload must not come from a branch.
        place = {group.scope: index for index, group in enumerate(groups)}
        for group in summarise(review.history):
            values[place[group.scope]][:, main_line] = _figures(group)
    analysed = values[:, :, main_line].reshape(len(groups) * len(CHARTED), len(main_line))
    kinds = np.tile(np.arange(len(CHARTED)), len(groups))
    marks = Marks(analysed, detect(analysed, kinds, np.array([each.aspect.threshold for each in CHARTED])), main_line)
    return groups, values, marks
