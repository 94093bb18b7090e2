"""Each suite and config's summaries as lines, with the same detector run over them as over any series."""

from __future__ import annotations

import numpy as np

from speedtrap.analysis.review import Review
from speedtrap.analysis.shifts import detect
from speedtrap.analysis.summary import SUMMARY_METRICS, Scope, Summary, summarise
from speedtrap.core.metrics import OTHER, Metric, describe
from speedtrap.dashboard.lines import Json, Marks
from speedtrap.store.history import Floats, Ints

PASS_RATE = Metric("pass_rate", "pass rate", True, "{:.0%}".format, OTHER)
_METRICS = (PASS_RATE, *map(describe, SUMMARY_METRICS))
_HEADLINE = ("pass_rate", "speedup", "compile_s", "compression_ratio")
_NOTES = {"pass_rate": "of the cells planned", "speedup": "geometric mean over eager"}


def _figures(summary: Summary) -> Floats:
    return np.array([summary.pass_rate, *(summary.figures[name] for name in SUMMARY_METRICS)])


def _place(scope: Scope, configs: list[str]) -> tuple[str | int, ...]:
    return scope.suite, scope.mode, scope.dtype, scope.device, configs.index(scope.config)


def summaries(review: Review, main_line: Ints, configs: list[str]) -> Json:
    history = review.everything
    groups = sorted(summarise(history), key=lambda each: _place(each.scope, configs))
    values = np.array(list(map(_figures, groups))).reshape(len(groups), len(_METRICS), len(history.runs))
    if review.history is not history:
        # As the report has them: a figure held over for a failed workload must not come from a branch.
        place = {group.scope: index for index, group in enumerate(groups)}
        for group in summarise(review.history):
            values[place[group.scope]][:, main_line] = _figures(group)
    analysed = values[:, :, main_line].reshape(len(groups) * len(_METRICS), len(main_line))
    kinds = np.tile(np.arange(len(_METRICS)), len(groups))
    marks = Marks(analysed, detect(analysed, kinds, np.array([each.aspect.threshold for each in _METRICS])), main_line)

    def line(index: int, group: Summary) -> Json:
        runs = np.flatnonzero(history.planned[group.tracks].any(axis=0))
        series = [
            {"metric": metric.name, "values": values[index, place, runs]}
            | marks.of(index * len(_METRICS) + place, metric.higher_is_better)
            for place, metric in enumerate(_METRICS)
        ]
        # A count has no noise to speak of.
        series[0]["bands"] = []
        counts = {"planned": group.cells[runs], "passed": group.passed[runs], "unchecked": group.unchecked[runs]}
        return {**vars(group.scope), "runs": runs, **counts, "series": series}

    return {
        "metrics": [metric.name for metric in _METRICS],
        "headline": _HEADLINE,
        "notes": {metric.name: _NOTES.get(metric.name, "mean") for metric in _METRICS},
        "groups": [line(index, group) for index, group in enumerate(groups)],
    }
