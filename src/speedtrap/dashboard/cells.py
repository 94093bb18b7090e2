"""The files that list cells: the status grid, and the micro-benchmarks."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable

import numpy as np

from speedtrap.core.cell import Cell
from speedtrap.core.metrics import describe
from speedtrap.core.run import Run
from speedtrap.dashboard.encoding import letters
from speedtrap.dashboard.lines import Json, Lines
from speedtrap.formats.upstream.rows import targets_of
from speedtrap.store.history import History

# Each rate, with the metric that gives it as a share of the device's peak.
_RATES = {"bandwidth_gb_s": "peak_bandwidth_share", "flop_s": "peak_flop_share", "tokens_s": ""}


def grid(history: History, suite: str) -> list[Json]:
    """A row for each cell, whatever machine it ran on: a run has it at most once."""
    numbers = [number for number, track in enumerate(history.tracks) if track.cell.suite == suite]
    return [
        {**vars(cell), "statuses": letters(history.statuses[list(alike)].max(axis=0))}
        for cell, alike in itertools.groupby(numbers, lambda number: history.tracks[number].cell)
    ]


def micro(history: History, lines: Lines, read: Callable[[str], Run]) -> list[Json]:
    """A line for each rate of each cell that has one. The target is that of the last run to measure it."""

    @functools.cache
    def targets(run: str) -> dict[Cell, dict[str, float]]:
        return {outcome.cell: targets_of(outcome) for outcome in read(run).outcomes}

    def line(number: int, metric: str, track: Json) -> Json:
        [series], runs = track.pop("series"), track["runs"]
        values, shares = series["values"], history.grid(_RATES[metric], np.array([number]))[0, runs]
        last = history.runs[runs[np.isfinite(values)][-1]].name
        target = targets(last).get(history.tracks[number].cell, {}).get(metric)
        with np.errstate(all="ignore"):
            peaks = np.where(values * shares > 0, values / shares, np.nan)
        misses = describe(metric).is_worse(values, target or 0)
        return {**track, **series, "shares": shares, "peaks": peaks, "target": target, "misses": misses}

    return [
        line(number, metric, track)
        for metric in _RATES
        for number in np.flatnonzero(np.isfinite(history.grid(metric)).any(axis=1)).tolist()
        for track in lines.of_tracks([number], metric)
        if track["series"]
    ]
