"""Pass rate and mean figures for each suite and config, in every run."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from speedtrap.core.cell import STATUSES, Status
from speedtrap.core.groups import grouped
from speedtrap.core.metrics import Metric, compression, describe
from speedtrap.store.history import NOT_PLANNED, Floats, History, Ints, Track, last_true

SUMMARY_METRICS = ("speedup", "compile_s", "compression_ratio", "latency_ms")
PASS_RATE = Metric("pass_rate", "pass rate", True, "percent")
SUMMARISED = (PASS_RATE, *map(describe, SUMMARY_METRICS))
# For so many runs, a workload that stopped working cannot make a summary look better by its absence.
HELD_RUNS = 7


@dataclass(frozen=True, order=True)
class SummaryScope:
    suite: str
    config: str
    mode: str
    dtype: str
    device: str
    machine: str
    method: str

    @classmethod
    def of(cls, track: Track) -> SummaryScope:
        return cls(*track.cell.scope, track.machine, track.method)


@dataclass(frozen=True)
class Summary:
    """Each array has a figure for each run; NaN where there is none."""

    scope: SummaryScope
    tracks: Ints
    cells: Ints
    """Those planned, less those that are skipped and have not worked lately."""
    passed: Ints
    unchecked: Ints
    figures: dict[str, Floats]
    """By metric: the geometric mean for speedup, never clipped; the mean for the others.

    In `pass_rate`, a cell whose accuracy was not checked is no pass. If half or more were not, there is no rate.
    """
    held: dict[str, Ints]
    """By metric: how many workloads that stopped working the figure counts at their last value."""


def _grid(history: History, metric: str, tracks: Ints) -> Floats:
    grid = history.grid(metric, tracks)
    if metric == "compression_ratio" and np.isnan(grid).all():
        with np.errstate(all="ignore"):
            grid = compression(lambda name: history.grid(name, tracks))
    return grid


def mean(grid: Floats, metric: str) -> Floats:
    """Over workloads, for each run."""
    geometric = metric == "speedup"
    with np.errstate(all="ignore"):
        points = np.log(grid) if geometric else grid
        known = np.isfinite(points)
        means = np.where(known, points, 0).sum(axis=0) / known.sum(axis=0)
    return np.exp(means) if geometric else np.asarray(means)


def _summary(history: History, scope: SummaryScope, tracks: Ints) -> Summary:
    statuses, planned, worked = history.statuses[tracks], history.planned[tracks], history.worked[tracks]
    last_worked, turns = last_true(worked), planned.cumsum(axis=1)
    source = np.maximum(last_worked, 0)
    is_lost = planned & ~worked & (last_worked >= 0) & (turns - np.take_along_axis(turns, source, 1) <= HELD_RUNS)
    cells = (worked | history.failed[tracks] | is_lost).sum(axis=0)
    passed, unchecked = ((statuses == STATUSES.index(kind)).sum(axis=0) for kind in (Status.PASS, Status.UNCHECKED))
    figures = {"pass_rate": np.where(cells > 2 * unchecked, passed / np.maximum(cells, 1), np.nan)}
    held = {"pass_rate": np.zeros_like(cells)}
    for metric in SUMMARY_METRICS:
        grid = _grid(history, metric, tracks)
        plain = mean(grid, metric)
        with_lost = mean(np.where(is_lost, np.take_along_axis(grid, source, 1), grid), metric)
        flatters = plain > with_lost if describe(metric).higher_is_better else plain < with_lost
        figures[metric], held[metric] = np.where(flatters, with_lost, plain), flatters * is_lost.sum(axis=0)
    return Summary(scope, tracks, cells, passed, unchecked, figures, held)


def summarise(history: History) -> Iterator[Summary]:
    """In order of scope."""
    planned = np.flatnonzero(history.planned.any(axis=1)).tolist()
    by_scope = grouped(planned, lambda track: SummaryScope.of(history.tracks[track]))
    for scope in sorted(by_scope):
        yield _summary(history, scope, np.array(by_scope[scope]))


def on_common_workloads(
    history: History, summary: Summary, metric: str, base: int, new: int
) -> tuple[float, float, int] | None:
    """Both runs' figures over the workloads that both measured, and their count. For `pass_rate`, that both planned."""
    if metric == "pass_rate":
        statuses = history.statuses[summary.tracks][:, [base, new]]
        grid = np.where(statuses == NOT_PLANNED, np.nan, statuses == STATUSES.index(Status.PASS))
        grid[(statuses == STATUSES.index(Status.SKIPPED)).all(axis=1) | np.isnan(summary.figures[metric][new])] = np.nan
    else:
        grid = _grid(history, metric, summary.tracks)[:, [base, new]]
        then, now = (history.series_version(metric, summary.tracks, run) for run in (base, new))
        grid[then != now] = np.nan
    common = grid[np.isfinite(grid).all(axis=1)]
    before, after = mean(common, metric).tolist()
    return (before, after, len(common)) if len(common) else None
