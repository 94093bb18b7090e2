"""Many runs as NumPy grids, for analyses that look at every series."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from speedtrap.core.cell import Cell, Status
from speedtrap.core.history import Result, RunInfo
from speedtrap.store.index import Columns

Floats = NDArray[np.float64]
Ints = NDArray[np.signedinteger[Any]]
Mask = NDArray[np.bool_]
STATUSES = tuple(Status)
NOT_PLANNED = -1
_FAILED = np.array([*(status.failed for status in STATUSES), False])
_WORKED = np.array([*(status.worked for status in STATUSES), False])


@dataclass(frozen=True, order=True)
class Track:
    """A cell on one kind of machine, by one method, for one version of the workload. It has a series per metric."""

    cell: Cell
    machine: str
    method: str
    workload_hash: str


@dataclass
class History:
    runs: list[RunInfo]
    tracks: list[Track]
    """Sorted."""
    statuses: NDArray[np.int8]
    """Track × run: an index into `STATUSES`, or `NOT_PLANNED`."""
    metrics: list[str]
    rows: Ints
    """Metric × track: the series' row in `values`, or -1 if it was never measured."""
    values: Floats
    """Series × run. NaN where it was not measured, or the cell failed."""
    reasons: Mapping[tuple[int, str], str]
    """Of failures, by track and run's name."""
    disturbed: Mapping[tuple[int, str], Sequence[str]] = field(default_factory=dict)
    """Likewise, the metrics that were taken while the machine was busy."""

    @functools.cached_property
    def planned(self) -> Mask:
        return np.not_equal(self.statuses, NOT_PLANNED)

    @functools.cached_property
    def failed(self) -> Mask:
        return _FAILED[self.statuses]

    @functools.cached_property
    def worked(self) -> Mask:
        return _WORKED[self.statuses]

    @functools.cached_property
    def metric_of(self) -> Ints:
        """By series."""
        return np.nonzero(self.rows >= 0)[0]

    @functools.cached_property
    def track_of(self) -> Ints:
        """By series."""
        return np.nonzero(self.rows >= 0)[1]

    @functools.cached_property
    def _rows_by_track(self) -> dict[Track, list[int]]:
        return dict(zip(self.tracks, self.rows.T.tolist(), strict=True))

    def rows_of(self, result: Result) -> dict[str, int]:
        """By metric, the series that it belongs to."""
        rows = self._rows_by_track.get(Track(result.cell, result.machine, result.method, result.workload_hash), ())
        return {metric: row for metric, row in zip(self.metrics, rows, strict=False) if row >= 0}

    def row(self, track: int, metric: str) -> int:
        return int(self.rows[self.metrics.index(metric), track]) if metric in self.metrics else -1

    def grid(self, metric: str, tracks: Ints | slice = slice(None)) -> Floats:
        """Track × run, for one metric."""
        grid = np.full(self.statuses[tracks].shape, np.nan)
        if metric in self.metrics:
            rows = self.rows[self.metrics.index(metric), tracks]
            grid[rows >= 0] = self.values[rows[rows >= 0]]
        return grid

    def only(self, runs: Sequence[int]) -> History:
        """With these runs alone. Tracks and series keep their numbers."""
        if list(runs) == list(range(len(self.runs))):
            return self
        chosen = [self.runs[index] for index in runs]
        return replace(self, runs=chosen, statuses=self.statuses[:, runs], values=self.values[:, runs])


def last_true(mask: Mask) -> Ints:
    """For each place in each row, the latest column up to it that is true; -1 if there is none."""
    return np.maximum.accumulate(np.where(mask, np.arange(mask.shape[1]), -1), axis=1)


def _joined(columns: Sequence[Columns], name: str, kind: type[np.generic]) -> NDArray[Any]:
    return np.frombuffer(b"".join(getattr(each, name) for each in columns), kind)


def _versions(columns: Sequence[Columns], cell_of: Ints, run_of: Ints) -> tuple[list[str], Ints]:
    """A cell that failed before it was built has no hash, and stays with the workload as it last was."""
    hashes = ["", *sorted({text for each in columns for text in each.workload_hashes} - {""})]
    number = {text: index for index, text in enumerate(hashes)}
    grid = np.zeros((cell_of.max() + 1, len(columns)), np.intp)
    grid[cell_of, run_of] = [number[text] for each in columns for text in each.workload_hashes]
    source = np.maximum(last_true(grid > 0), (grid > 0).argmax(axis=1)[:, None])
    return hashes, grid[cell_of, source[cell_of, run_of]]


def _series(columns: Sequence[Columns], tracks_by_run: Sequence[Ints], count: int) -> tuple[list[str], Ints, Floats]:
    metrics = sorted({name for each in columns for name in each.metrics})
    number = {name: index for index, name in enumerate(metrics)}
    figures = [
        (run, number[name], tracks_by_run[run], np.frombuffer(places, np.int32), np.frombuffer(values))
        for run, each in enumerate(columns)
        for name, (places, values) in each.metrics.items()
    ]
    measured = np.zeros((len(metrics), count), bool)
    for _, metric, tracks, places, _ in figures:
        measured[metric, tracks[places]] = True
    rows = np.where(measured, measured.cumsum().reshape(measured.shape) - 1, -1)
    by_run = np.full((len(columns), measured.sum()), np.nan)
    for run, metric, tracks, places, values in figures:
        by_run[run, rows[metric, tracks[places]]] = values
    return metrics, rows, by_run.T


def assemble(runs: list[RunInfo], columns: Sequence[Columns], words_of: Mapping[int, Sequence[str]]) -> History:
    """From each run's columns, and the words of each of the index's tracks."""
    sizes = [len(each.statuses) for each in columns]
    if not any(sizes):
        nothing = np.zeros((0, len(runs)))
        return History(runs, [], nothing.astype(np.int8), [], np.zeros((0, 0), np.intp), nothing, {})
    run_of = np.repeat(np.arange(len(runs)), sizes)
    ids, cell_of = np.unique(_joined(columns, "tracks", np.int64), return_inverse=True)
    hashes, version_of = _versions(columns, cell_of, run_of)
    keys, track_of = np.unique(cell_of * len(hashes) + version_of, return_inverse=True)
    words = [(*words_of[int(ids[key // len(hashes)])], hashes[key % len(hashes)]) for key in keys.tolist()]
    order = sorted(range(len(words)), key=words.__getitem__)
    track_of = np.argsort(order)[track_of]
    statuses = np.full((len(words), len(runs)), NOT_PLANNED, np.int8)
    statuses[track_of, run_of] = _joined(columns, "statuses", np.int8)

    tracks_by_run = np.split(track_of, np.cumsum(sizes)[:-1])
    in_step = list(zip(runs, columns, tracks_by_run, strict=True))
    reasons = {(int(at[place]), run.name): why for run, each, at in in_step for place, why in each.reasons.items()}
    busy = {(int(at[place]), run.name): names for run, each, at in in_step for place, names in each.disturbed.items()}
    sorted_tracks = [Track(Cell(*words[index][:6]), *words[index][6:]) for index in order]
    return History(runs, sorted_tracks, statuses, *_series(columns, tracks_by_run, len(words)), reasons, busy)
