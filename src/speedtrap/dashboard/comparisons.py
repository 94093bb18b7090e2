"""The files behind comparing two runs, and two configs.

An export cannot hold a file for each pair of runs. So the page joins two runs' files, and looks up what that means in
tables made here by the rules of `analysis/two_runs.py`.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from speedtrap.analysis import two_runs
from speedtrap.analysis.absences import reason_of
from speedtrap.analysis.config_tradeoffs import ConfigPairs, totals
from speedtrap.analysis.regressions import in_thresholds, size_between
from speedtrap.core.cell import STATUSES, Status
from speedtrap.core.groups import numbered
from speedtrap.core.metrics import COMPILE, describe
from speedtrap.core.run import Run
from speedtrap.dashboard.encoding import letters
from speedtrap.dashboard.lines import Json, Lines, track_fields
from speedtrap.store import Store
from speedtrap.store.history import Floats, History

# A status, and whether it came with figures.
_STATES = list(itertools.product(STATUSES, (False, True)))
_PARTLY_COMPILED = STATUSES.index(Status.NOT_COMPILED)


def _column(words: list[str]) -> Json:
    """Each word once, and a number for each place: a third of the size."""
    distinct, numbers = numbered(words)
    return {"words": distinct, "numbers": np.array(numbers)}


def tracks(history: History, lines: Lines) -> Json:
    """What every pair of runs shares: the tracks, the rules, and each series' margin, as a logarithm."""
    fields = list(map(track_fields, history.tracks))
    origins, origin_of = numbered((track.machine, track.method) for track in history.tracks)
    return {
        "cells": np.array(numbered(track.cell for track in history.tracks)[1]),
        "columns": {name: _column([track[name] for track in fields]) for name in (fields[0] if fields else ())},
        "origins": np.array(origin_of),
        "unlike": [[two_runs.why_unlike(base, new) for new in origins] for base in origins],
        "edited": two_runs.EDITED,
        "changes": [[two_runs.status_change(*base, *new) for new in _STATES] for base in _STATES],
        "size_from_zero": size_between(0, 1),
        "noise": [
            {
                "metric": metric,
                "weight": in_thresholds(1, describe(metric).aspect),
                "margins": history.by_track(metric, lines.marks.margins.round(4)),
            }
            for metric in lines.metrics
        ],
    }


def limits(history: History, by_series: Floats) -> list[Json]:
    """By metric and track: how far two runs may differ, or nothing if they may differ by any amount."""

    def of(metric: str) -> Floats:
        known = history.by_track(metric, by_series).tolist()
        pairs = zip(history.tracks, (None if math.isnan(limit) else limit for limit in known), strict=True)
        return np.array([two_runs.limit_for(track.cell.suite, metric, limit) for track, limit in pairs])

    return [{"metric": metric, "limits": of(metric)} for metric in history.metrics]


def _own_margin(interval: tuple[float, float] | None) -> float:
    return math.log(interval[1] / interval[0]) / 2 if interval and min(interval) > 0 else math.nan


def run_figures(store: Store, history: History, lines: Lines, index: int, read: Callable[[], Run] | None) -> Json:
    """A series too short to show its noise takes its margin from the run's own samples, if `read` can get them."""
    planned, column = np.flatnonzero(history.planned[:, index]), history.values[:, index]
    statuses, ran = history.statuses[planned, index], history.worked[planned, index]
    is_short = np.isnan(lines.marks.margins) & np.isfinite(column)
    intervals = {outcome.cell: outcome.intervals for outcome in read().outcomes} if read and is_short.any() else {}
    values = {metric: history.by_track(metric, column)[planned] for metric in lines.metrics}
    down = np.flatnonzero(~ran).tolist()
    # A history has no figures of a cell that failed, but two runs are compared by those of a partly compiled one.
    if partly := np.flatnonzero(statuses == _PARTLY_COMPILED).tolist():
        results = {result.cell: result for result in store.results(history.runs[index].name)}
        for place in partly:
            ran[place] = (result := results[history.tracks[planned[place]].cell]).ran
            for metric in values.keys() & result.metrics if result.ran else ():
                values[metric][place] = result.metrics[metric]

    def series(metric: str) -> Json:
        found: Json = {"metric": metric, "values": values[metric]}
        if describe(metric).aspect is COMPILE:
            found["compile_cores"] = history.runs[index].compile_cores
        if intervals:
            own = [_own_margin(intervals.get(history.tracks[track].cell, {}).get(metric)) for track in planned]
            found["margins"] = np.where(np.isnan(history.by_track(metric, lines.marks.margins)[planned]), own, np.nan)
        return found

    return {
        "tracks": planned,
        "statuses": letters(statuses),
        "states": 2 * statuses + ran,
        "versions": [] if history.versions is None else history.versions[planned, index],
        "reasons": {place: reason_of(history, planned.item(place), index) for place in down},
        "series": list(map(series, lines.metrics)),
    }


def configs(pairs: ConfigPairs, main_line: list[int], base: str, new: str) -> Json:
    """`pairs` counts runs along `main_line`."""
    found = [replace(row, run=main_line[row.run]) for row in pairs.between(base, new)]
    timed = sorted((row for row in found if row.ratio), key=lambda row: row.ratio or 0)
    one_sided = [row for row in found if row.statuses[0].failed != row.statuses[1].failed]
    return {"totals": list(totals(timed)), "tradeoffs": timed, "one_sided": one_sided}
