"""Each suite and config's summaries as lines."""

from __future__ import annotations

import numpy as np

from speedtrap.analysis.absences import standing_runs
from speedtrap.analysis.chart_marks import Marks
from speedtrap.analysis.detect.change_points import detect
from speedtrap.analysis.findings.review import Review
from speedtrap.analysis.summary import SUMMARISED, SummaryScope, summarise
from speedtrap.core.cell import STATUSES, Status
from speedtrap.dashboard.lines import Json
from speedtrap.store.history import History, Ints, Mask

_HEADLINE = ("pass_rate", "speedup", "compile_s", "compression_ratio")
_NOTES = {"pass_rate": "of the cells planned", "speedup": "geometric mean over eager"}


def _place(scope: SummaryScope, configs: list[str]) -> tuple[str | int, ...]:
    return scope.suite, scope.mode, scope.dtype, scope.device, configs.index(scope.config)


def _failing(history: History) -> Mask:
    """Track × run: whether it stood failed after that run."""
    found = np.zeros_like(history.failed)
    for index, runs in enumerate(standing_runs(history)):
        for run in runs:
            found[:, index] = np.where(history.planned[:, run], history.failed[:, run], found[:, index])
    return found


def summaries(review: Review, main_line: Ints, configs: list[str]) -> Json:
    history = review.everything
    groups = sorted(summarise(history), key=lambda group: _place(group.scope, configs))
    values = np.array([[group.figures[metric.name] for metric in SUMMARISED] for group in groups])
    values = values.reshape(len(groups), len(SUMMARISED), len(history.runs))
    if review.history is not history:
        # As the report has them: a figure held over for a failed workload must not come from a branch.
        places = {group.scope: index for index, group in enumerate(groups)}
        for group in summarise(review.history):
            values[places[group.scope]][:, main_line] = [group.figures[metric.name] for metric in SUMMARISED]
    analysed = values[:, :, main_line].reshape(len(groups) * len(SUMMARISED), len(main_line))
    kinds, thresholds = np.arange(len(SUMMARISED)), np.array([metric.aspect.threshold for metric in SUMMARISED])
    marks = Marks(analysed, detect(analysed, np.tile(kinds, len(groups)), thresholds), main_line)
    failing, is_missing = _failing(history), history.statuses == STATUSES.index(Status.MISSING)

    def line(index: int) -> Json:
        """`failing` has a count for every run, and the others one for each of its own."""
        group = groups[index]
        cells, missing = (mask[group.tracks].sum(axis=0) for mask in (history.planned, is_missing))
        runs = np.flatnonzero(cells)
        # What was not run has not failed, and has no pass rate.
        own = np.where(missing[runs] == cells[runs], np.nan, values[index][:, runs])
        series = [
            {"values": own[place], **marks.of(index * len(SUMMARISED) + place, metric)}
            for place, metric in enumerate(SUMMARISED)
        ]
        # A count has no noise to speak of.
        series[0]["bands"] = []
        counts = {"planned": group.cells[runs], "passed": group.passed[runs], "unchecked": group.unchecked[runs]}
        counts |= {"cells": cells[runs], "missing": missing[runs], "failing": failing[group.tracks].sum(axis=0)}
        return {**vars(group.scope), "runs": runs, **counts, "series": series}

    return {
        "metrics": [metric.name for metric in SUMMARISED],
        "headline": _HEADLINE,
        "notes": {metric.name: _NOTES.get(metric.name, "mean") for metric in SUMMARISED},
        "groups": list(map(line, range(len(groups)))),
    }
