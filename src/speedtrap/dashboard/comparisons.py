"""The files behind comparing two runs, and two configs."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from speedtrap.analysis.config_tradeoffs import ConfigPairs, Tradeoff, totals
from speedtrap.analysis.detect import noise_bands
from speedtrap.analysis.findings.review import Review
from speedtrap.analysis.two_runs import limits
from speedtrap.core.run import Run
from speedtrap.dashboard.encoding import letters
from speedtrap.dashboard.lines import Json, Lines, track_fields
from speedtrap.store.history import STATUSES, Floats, History


def _by_track(history: History, metric: str, by_series: Floats) -> Floats:
    rows = history.rows[history.metrics.index(metric)]
    return np.where(rows >= 0, by_series[rows], np.nan)


def _column(words: list[str]) -> Json:
    """Each word once, and a number for each place: a third of the size."""
    numbers = {word: number for number, word in enumerate(dict.fromkeys(words))}
    return {"words": list(numbers), "numbers": np.array([numbers[word] for word in words])}


def tracks(review: Review, lines: Lines) -> Json:
    """What every pair of runs shares: the tracks, and each series' margin and least change, as logarithms."""
    history, least = review.everything, np.log1p(limits(review))
    fields = list(map(track_fields, history.tracks))
    return {
        "cells": _column([repr(track.cell) for track in history.tracks])["numbers"],
        "columns": {name: _column([each[name] for each in fields]) for name in (fields[0] if fields else ())},
        "noise": [
            {
                "metric": metric,
                "margins": _by_track(history, metric, lines.marks.margins.round(4)),
                "least": _by_track(history, metric, least.round(4)),
            }
            for metric in lines.metrics
        ],
    }


def run_figures(review: Review, lines: Lines, index: int, read: Callable[[], Run] | None) -> Json:
    """A series too short to show its noise takes its margin from the run's own samples, if `read` can get them."""
    history = review.everything
    name, planned = history.runs[index].name, np.flatnonzero(history.planned[:, index])
    column = history.values[:, index]
    is_short = np.isnan(lines.marks.margins) & np.isfinite(column)
    intervals = {each.cell: each.intervals for each in read().outcomes} if read and is_short.any() else {}

    def series(metric: str) -> Json:
        found = {"metric": metric, "values": _by_track(history, metric, column)[planned]}
        if intervals:
            own = [noise_bands.own_margin(intervals.get(history.tracks[each].cell, {}).get(metric)) for each in planned]
            found["margins"] = np.where(np.isnan(_by_track(history, metric, lines.marks.margins)[planned]), own, np.nan)
        return found

    down = np.flatnonzero(~history.worked[planned, index]).tolist()
    return {
        "tracks": planned,
        "statuses": letters(history.statuses[planned, index]),
        "reasons": {place: history.reasons.get((int(planned[place]), name), "") for place in down},
        "series": list(map(series, lines.metrics)),
    }


def _payoff(tradeoff: Tradeoff) -> str:
    """Empty if a number of calls says it."""
    if not tradeoff.has_compile_times:
        return "compile not timed"
    if not tradeoff.is_clear:
        return "no clear gain"
    return "never" if tradeoff.calls is None else "" if tradeoff.calls else "at once"


def configs(pairs: ConfigPairs, main_line: list[int], base: str, new: str) -> Json:
    """`pairs` counts runs along `main_line`."""
    found = pairs.between(base, new)
    timed = sorted((each for each in found if each.is_timed), key=lambda each: each.ratio)
    return {
        "totals": [vars(each) | {"run": main_line[each.run]} for each in totals(found)],
        "tradeoffs": [
            {
                "cell": vars(each.cell),
                "run": main_line[each.new.run],
                "base": each.base.figures,
                "new": each.new.figures,
                "ratio": each.ratio,
                "interval": each.interval,
                "clear": each.is_clear,
                "payoff": _payoff(each),
                "calls": None if _payoff(each) else each.calls,
            }
            for each in timed
        ],
        "one_sided": [
            {"cell": vars(each.cell), "base": STATUSES.index(each.base.status), "new": STATUSES.index(each.new.status)}
            for each in found
            if each.base.status.failed != each.new.status.failed
        ],
    }
