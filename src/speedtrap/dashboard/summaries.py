"""Each suite and config's summaries as lines."""

from __future__ import annotations

import numpy as np

from speedtrap.analysis.chart_marks import CHARTED, marked_summaries
from speedtrap.analysis.findings.review import Review
from speedtrap.analysis.summary import Scope, Summary
from speedtrap.dashboard.lines import Json
from speedtrap.store.history import Ints

_HEADLINE = ("pass_rate", "speedup", "compile_s", "compression_ratio")
_NOTES = {"pass_rate": "of the cells planned", "speedup": "geometric mean over eager"}


def _place(scope: Scope, configs: list[str]) -> tuple[str | int, ...]:
    return scope.suite, scope.mode, scope.dtype, scope.device, configs.index(scope.config)


def summaries(review: Review, main_line: Ints, configs: list[str]) -> Json:
    history = review.everything
    groups, values, marks = marked_summaries(review, main_line)
    in_order = sorted(enumerate(groups), key=lambda each: _place(each[1].scope, configs))

    def line(index: int, group: Summary) -> Json:
        runs = np.flatnonzero(history.planned[group.tracks].any(axis=0))
        series = [
            {"metric": metric.name, "values": values[index, place, runs]}
            | marks.of(index * len(CHARTED) + place, metric.higher_is_better)
            for place, metric in enumerate(CHARTED)
        ]
        # A count has no noise to speak of.
        series[0]["bands"] = []
        counts = {"planned": group.cells[runs], "passed": group.passed[runs], "unchecked": group.unchecked[runs]}
        return {**vars(group.scope), "runs": runs, **counts, "series": series}

    return {
        "metrics": [metric.name for metric in CHARTED],
        "headline": _HEADLINE,
        "notes": {metric.name: _NOTES.get(metric.name, "mean") for metric in CHARTED},
        "groups": [line(index, group) for index, group in in_order],
    }
