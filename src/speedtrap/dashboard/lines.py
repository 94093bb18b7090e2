"""Series as the page draws them: values, noise bands and detected changes. A run is its place among all runs."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

import numpy as np

from speedtrap.analysis import timeline
from speedtrap.analysis.chart_marks import Marks
from speedtrap.analysis.findings.review import Review
from speedtrap.core.cell import Cell
from speedtrap.core.metrics import describe, in_usual_order
from speedtrap.dashboard.encoding import letters
from speedtrap.store.history import Ints, Track

Json = dict[str, Any]


def track_fields(track: Track) -> Json:
    return {**vars(track.cell), "machine": track.machine, "method": track.method}


class Lines:
    def __init__(self, review: Review) -> None:
        self._review, self._history = review, review.everything
        self.main_line = np.array(timeline.main_line(self._history.runs), np.intp)
        self.marks = Marks(review.history.values, review.detection, self.main_line)
        self.metrics = in_usual_order(self._history.metrics)

    @functools.cached_property
    def _findings_of(self) -> dict[Cell, dict[tuple[str, str], str]]:
        """Their ids, by cell, then by metric and first run."""
        found: dict[Cell, dict[tuple[str, str], str]] = {}
        for finding in self._review.findings:
            for change in finding.regressions:
                found.setdefault(change.cell, {})[change.metric, change.first_run] = finding.id
        return found

    def _series(self, number: int, metric: str, runs: Ints) -> Json:
        history, track = self._history, self._history.tracks[number]
        row = history.row(number, metric)
        marks = self.marks.of(row, describe(metric), np.isin(self.main_line, runs, kind="table"))
        for change in marks["changes"]:
            change["finding"] = self._findings_of.get(track.cell, {}).get((metric, history.runs[change["run"]].name))
        return {"values": history.values[row, runs], **marks}

    def of_tracks(self, numbers: Iterable[int], only: str | None = None) -> list[Json]:
        """A line for each version of each, with every metric that it has, or only one."""
        # Another number of cores for compiles ends a line too.
        by_version = functools.partial(self._history.runs_by_version, metric=only or "compile_s")
        return [self._line(number, runs, only) for number in numbers for runs in by_version(number).values()]

    def _line(self, number: int, runs: Ints, only: str | None) -> Json:
        history = self._history
        rows = {name: history.row(number, name) for name in self.metrics if only in (None, name)}
        metrics = [name for name, row in rows.items() if row >= 0 and np.isfinite(history.values[row, runs]).any()]
        return {
            **track_fields(history.tracks[number]),
            "runs": runs,
            "statuses": letters(history.statuses[number, runs]),
            "series": [self._series(number, metric, runs) for metric in metrics],
        }
