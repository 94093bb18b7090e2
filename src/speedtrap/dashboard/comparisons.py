"""The files behind comparing two runs, and two configs."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from speedtrap.analysis.config_tradeoffs import ConfigPairs, totals
from speedtrap.analysis.findings.review import Review
from speedtrap.core.groups import numbered
from speedtrap.core.run import Run
from speedtrap.dashboard.encoding import letters
from speedtrap.dashboard.lines import Json, Lines, track_fields


def _column(words: list[str]) -> Json:
    """Each word once, and a number for each place: a third of the size."""
    distinct, numbers = numbered(words)
    return {"words": distinct, "numbers": np.array(numbers)}


def tracks(review: Review, lines: Lines) -> Json:
    """What every pair of runs shares: the tracks, and each series' margin, as a logarithm, and its limit."""
    history = review.everything
    fields = list(map(track_fields, history.tracks))
    return {
        "cells": np.array(numbered(track.cell for track in history.tracks)[1]),
        "columns": {name: _column([track[name] for track in fields]) for name in (fields[0] if fields else ())},
        "noise": [
            {
                "metric": metric,
                "margins": history.by_track(metric, lines.marks.margins.round(4)),
                "limits": history.by_track(metric, review.limits.round(4)),
            }
            for metric in lines.metrics
        ],
    }


def _own_margin(interval: tuple[float, float] | None) -> float:
    return math.log(interval[1] / interval[0]) / 2 if interval and min(interval) > 0 else math.nan


def run_figures(review: Review, lines: Lines, index: int, read: Callable[[], Run] | None) -> Json:
    """A series too short to show its noise takes its margin from the run's own samples, if `read` can get them."""
    history = review.everything
    name, planned = history.runs[index].name, np.flatnonzero(history.planned[:, index])
    column = history.values[:, index]
    is_short = np.isnan(lines.marks.margins) & np.isfinite(column)
    intervals = {outcome.cell: outcome.intervals for outcome in read().outcomes} if read and is_short.any() else {}

    def series(metric: str) -> Json:
        found = {"metric": metric, "values": history.by_track(metric, column)[planned]}
        if intervals:
            own = [_own_margin(intervals.get(history.tracks[track].cell, {}).get(metric)) for track in planned]
            found["margins"] = np.where(np.isnan(history.by_track(metric, lines.marks.margins)[planned]), own, np.nan)
        return found

    down = np.flatnonzero(~history.worked[planned, index]).tolist()
    return {
        "tracks": planned,
        "statuses": letters(history.statuses[planned, index]),
        "versions": [] if history.versions is None else history.versions[planned, index],
        "reasons": {place: history.reasons.get((int(planned[place]), name), "") for place in down},
        "series": list(map(series, lines.metrics)),
    }


def configs(pairs: ConfigPairs, main_line: list[int], base: str, new: str) -> Json:
    """`pairs` counts runs along `main_line`."""
    found = [replace(row, run=main_line[row.run]) for row in pairs.between(base, new)]
    timed = sorted((row for row in found if row.ratio), key=lambda row: row.ratio or 0)
    one_sided = [row for row in found if row.statuses[0].failed != row.statuses[1].failed]
    return {"totals": list(totals(timed)), "tradeoffs": timed, "one_sided": one_sided}
