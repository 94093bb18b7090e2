"""The files that list cells: the status grid, and the micro-benchmarks."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterator, Mapping

import numpy as np

from speedtrap.analysis.absences import reason_of
from speedtrap.core.cell import Cell, Outcome
from speedtrap.core.metrics import describe
from speedtrap.dashboard.encoding import letters
from speedtrap.dashboard.lines import Json, Lines, track_fields
from speedtrap.formats.upstream.rows import targets_of
from speedtrap.store.history import History, Ints

# Each rate, with the metric that gives it as a share of the device's peak.
_RATES = {"bandwidth_gb_s": "peak_bandwidth_share", "flop_s": "peak_flop_share", "tokens_s": ""}


def _failures(history: History, since: Ints, track: int) -> Iterator[tuple[int, int, str]]:
    """Each run in which it fails otherwise than at its last failure, with since when it does, and why."""
    last = None
    for run in np.flatnonzero(history.failed[track]).tolist():
        now = since.item(track, run), reason_of(history, track, run)
        if now != last:
            yield run, *now
        last = now


def grid(history: History, since: Ints, suite: str) -> list[Json]:
    """A row for each cell on each machine, so that a pass on one does not hide a failure on another."""
    return [
        {
            **track_fields(track),
            "statuses": letters(history.statuses[number]),
            "failures": list(_failures(history, since, number)),
        }
        for number, track in enumerate(history.tracks)
        if track.cell.suite == suite
    ]


def micro(
    history: History, lines: Lines, read: Callable[[int, Collection[Cell]], Mapping[Cell, Outcome]]
) -> list[Json]:
    """A line for each rate of each cell that has one, with the target that each run held it to."""
    rated = {metric: np.flatnonzero(np.isfinite(history.grid(metric)).any(axis=1)).tolist() for metric in _RATES}
    cells = {history.tracks[number].cell for numbers in rated.values() for number in numbers}

    @functools.cache
    def targets(run: int) -> dict[Cell, dict[str, float]]:
        return {cell: targets_of(outcome) for cell, outcome in read(run, cells).items()}

    def line(number: int, metric: str, track: Json) -> Json:
        [series], runs, cell = track.pop("series"), track["runs"], history.tracks[number].cell
        values, shares = series["values"], history.grid(_RATES[metric], np.array([number]))[0, runs]
        goals = np.array([targets(run).get(cell, {}).get(metric, np.nan) for run in runs.tolist()], float)
        with np.errstate(all="ignore"):
            peaks = np.where(values * shares > 0, values / shares, np.nan)
        misses = describe(metric).is_worse(values, goals)
        return {**track, **series, "shares": shares, "peaks": peaks, "targets": goals, "misses": misses}

    return [
        line(number, metric, track)
        for metric, numbers in rated.items()
        for number in numbers
        for track in lines.of_tracks([number], metric)
        if track["series"]
    ]
