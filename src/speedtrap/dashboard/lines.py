"""Series as the page draws them: values, noise bands and detected changes. A run is its place among all runs."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from speedtrap.analysis import noise, timeline
from speedtrap.analysis.changes import Change
from speedtrap.analysis.levels import SHORTEST_STRETCH
from speedtrap.analysis.review import Review
from speedtrap.analysis.shifts import Detection
from speedtrap.core.cell import Cell
from speedtrap.core.metrics import METRICS, describe
from speedtrap.dashboard.encoding import letters
from speedtrap.store.history import Floats, Ints, Track

Json = dict[str, Any]
_LEAST_NET = 0.02


def track_fields(track: Track) -> Json:
    return {**vars(track.cell), "machine": track.machine, "method": track.method}


def in_usual_order(names: Collection[str], usual: Iterable[str]) -> list[str]:
    """Built-in metrics or configs in their tables' order, then the others."""
    return [name for name in dict.fromkeys([*usual, *sorted(names)]) if name in names]


def _moved(change: Change, higher_is_better: bool) -> Json:
    worse = (change.after < change.before) == higher_is_better
    return {"before": change.before, "after": change.after, "ratio": change.ratio, "worse": worse}


class Marks:
    """The bands and changes of series that were analysed together, over the runs of the main line."""

    def __init__(self, values: Floats, detection: Detection, main_line: Ints) -> None:
        self._values, self._main_line = values, main_line.tolist()
        self._shifts = detection.shifts[detection.shifts.is_step | detection.shifts.suspected]
        self._first_shift = np.searchsorted(self._shifts.row, np.arange(len(values) + 1)).tolist()
        self.margins = noise.margins(values, detection.noise)

    def _change(self, at: int, previous: int | None, margin: float, higher_is_better: bool) -> Json:
        """`until` is the run at which a spike ended. `net` is what is left once a step has taken back the last one."""
        shifts, runs = self._shifts, self._main_line
        start, before, after = runs[shifts.start[at]], shifts.before[at], shifts.after[at]
        net: Json | None = _moved(Change(start, before, after), higher_is_better)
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

    def of(self, row: int, higher_is_better: bool) -> Json:
        shifts, runs, margin = self._shifts, self._main_line, self.margins[row]
        steps: list[int] = []
        changes: dict[int, Json] = {}
        for at in range(self._first_shift[row], self._first_shift[row + 1]):
            # A step whose first night overshoots is one change.
            if shifts.suspected[at] and (shifts.is_step[at] or shifts.start[at] not in changes):
                changes[shifts.start[at]] = self._change(at, steps[-1] if steps else None, margin, higher_is_better)
            if shifts.is_step[at]:
                steps.append(at)
        bands = noise.bands(self._values[row], shifts.start[steps].tolist(), margin)
        return {
            "bands": [
                (runs[first], runs[last], *(float(f"{edge:.5g}") for edge in edges)) for first, last, *edges in bands
            ],
            "changes": list(changes.values()),
        }


class Lines:
    def __init__(self, review: Review) -> None:
        self._review, self._history = review, review.everything
        self.main_line = np.array(timeline.main_line(self._history.runs), np.intp)
        self.marks = Marks(review.history.values, review.detection, self.main_line)
        self.metrics = in_usual_order(self._history.metrics, METRICS)

    @functools.cached_property
    def _findings_of(self) -> dict[Cell, dict[tuple[str, str], str]]:
        """Their ids, by cell, then by metric and first run."""
        found: dict[Cell, dict[tuple[str, str], str]] = {}
        for finding in self._review.findings:
            for each in finding.regressions:
                found.setdefault(each.cell, {})[each.metric, each.first_run] = finding.id
        return found

    def _series(self, number: int, metric: str, runs: Ints) -> Json:
        history, track = self._history, self._history.tracks[number]
        row = history.row(number, metric)
        marks = self.marks.of(row, describe(metric).higher_is_better)
        for change in marks["changes"]:
            change["finding"] = self._findings_of.get(track.cell, {}).get((metric, history.runs[change["run"]].name))
        return {"metric": metric, "values": history.values[row, runs], **marks}

    def track(self, number: int, only: str | None = None) -> Json:
        """With every metric that it has, or only one."""
        history = self._history
        runs = np.flatnonzero(history.planned[number])
        metrics = [name for name in self.metrics if only in (None, name) and history.row(number, name) >= 0]
        return {
            **track_fields(history.tracks[number]),
            "findings": sorted({*self._findings_of.get(history.tracks[number].cell, {}).values()}),
            "runs": runs,
            "statuses": letters(history.statuses[number, runs]),
            "series": [self._series(number, metric, runs) for metric in metrics],
        }
