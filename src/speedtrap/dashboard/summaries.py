"""Each suite and config's summaries as lines."""

from __future__ import annotations

import numpy as np

from speedtrap.analysis.chart_marks import Marks
from speedtrap.analysis.detect.change_points import detect
from speedtrap.analysis.findings.review import Review
from speedtrap.analysis.summary import SUMMARISED, SummaryScope, summarise
from speedtrap.dashboard.lines import Json
from speedtrap.store.history import Ints

_HEADLINE = ("pass_rate", "speedup", "compile_s", "compression_ratio")
_NOTES = {"pass_rate": "of the cells planned", "speedup": "geometric mean over eager"}


def _place(scope: SummaryScope, configs: list[str]) -> tuple[str | int, ...]:
    return scope.suite, scope.mode, scope.dtype, scope.device, configs.index(scope.config)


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

    def line(index: int) -> Json:
        group = groups[index]
        runs = np.flatnonzero(history.planned[group.tracks].any(axis=0))
        series = [
            {"values": values[index, place, runs], **marks.of(index * len(SUMMARISED) + place, metric)}
            for place, metric in enumerate(SUMMARISED)
        ]
        # A count has no noise to speak of.
        series[0]["bands"] = []
        counts = {"planned": group.cells[runs], "passed": group.passed[runs], "unchecked": group.unchecked[runs]}
        return {**vars(group.scope), "runs": runs, **counts, "series": series}

    return {
        "metrics": [metric.name for metric in SUMMARISED],
        "headline": _HEADLINE,
        "notes": {metric.name: _NOTES.get(metric.name, "mean") for metric in SUMMARISED},
        "groups": list(map(line, range(len(groups)))),
    }
