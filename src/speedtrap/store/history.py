"""Many runs as NumPy grids, for analyses that look at every series."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from speedtrap.core.cell import STATUSES, Cell
from speedtrap.core.groups import grouped
from speedtrap.core.metrics import COMPILE, describe
from speedtrap.store.chunks import Chunk, Key, unpack_keys
from speedtrap.store.results import Result, RunInfo, Series

Floats = NDArray[np.float64]
Ints = NDArray[np.signedinteger[Any]]
Mask = NDArray[np.bool_]
_T = TypeVar("_T")
NOT_PLANNED = -1
_FAILED = np.array([*(status.failed for status in STATUSES), False])
_WORKED = np.array([*(status.worked for status in STATUSES), False])


@dataclass(frozen=True, order=True)
class Track:
    """A cell on one kind of machine, by one method. It has a row of values per metric."""

    cell: Cell
    machine: str
    method: str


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
    versions: Ints | None = None
    """Track × run: a number for the version of the workload. None if no run tells.

    The values of different versions share a row, but are never compared: each version is a series of its own.
    """
    workload_hashes: Sequence[str] = ("",)
    """By version."""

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
        rows = self._rows_by_track.get(Track(result.cell, result.machine, result.method), ())
        return {metric: row for metric, row in zip(self.metrics, rows, strict=False) if row >= 0}

    def row(self, track: int, metric: str) -> int:
        return int(self.rows[self.metrics.index(metric), track]) if metric in self.metrics else -1

    def grid(self, metric: str, tracks: Ints | slice = slice(None)) -> Floats:
        """Track × run, for one metric."""
        return self.by_track(metric, self.values, tracks)

    def by_track(self, metric: str, by_series: Floats, tracks: Ints | slice = slice(None)) -> Floats:
        """Takes one metric's entries from an array that has one for each series. NaN for a track without it."""
        found = np.full((len(self.statuses[tracks]), *by_series.shape[1:]), np.nan)
        if metric in self.metrics:
            rows = self.rows[self.metrics.index(metric), tracks]
            found[rows >= 0] = by_series[rows[rows >= 0]]
        return found

    def series(self, track: int, metric: str | None) -> Iterator[Series]:
        """Of every metric that the track has, or only one; oldest version first."""
        key, of_track = self.tracks[track], dict(zip(self.metrics, self.rows[:, track].tolist(), strict=True))
        for version, places in self.runs_by_version(track).items():
            runs = [self.runs[place] for place in places.tolist()]
            statuses = [STATUSES[status] for status in self.statuses[track, places].tolist()]
            figures = {name: self.values[row, places] for name, row in of_track.items() if row >= 0}
            figures = {name: values for name, values in figures.items() if not np.isnan(values).all()}
            series = functools.partial(Series, key.cell, key.machine, key.method, self.workload_hashes[version])
            if not figures:
                # A cell that never worked still has a history, and it must not drop out of sight.
                yield series(metric or "speedup", runs, statuses, [None] * len(runs))
            for name in figures if metric is None else figures.keys() & {metric}:
                values = [None if math.isnan(value) else value for value in figures[name].tolist()]
                keys = self.series_version(name, track, places).tolist()
                for points in grouped(range(len(keys)), keys.__getitem__).values():
                    if any(values[at] is not None for at in points):
                        yield series(name, _at(runs, points), _at(statuses, points), _at(values, points))

    def version(self, tracks: Ints | int, runs: Ints | int) -> Ints:
        versions = np.broadcast_to(0, self.statuses.shape) if self.versions is None else self.versions
        return np.asarray(versions[tracks, runs])

    @functools.cached_property
    def _compile_cores(self) -> Ints:
        """By run: a number for how many cores its compiles had."""
        return np.unique([run.compile_cores for run in self.runs], return_inverse=True)[1].astype(np.int32)

    @property
    def has_versions(self) -> bool:
        return self.versions is not None or bool(self._compile_cores.any())

    def _with_cores(self, versions: Ints, runs: Ints | int | slice, is_of_compiling: Mask | bool) -> Ints:
        if not self._compile_cores.any():
            return versions
        return np.asarray(versions + len(self.workload_hashes) * self._compile_cores[runs] * is_of_compiling)

    def series_version(self, metric: str, tracks: Ints | int, runs: Ints | int) -> Ints:
        """Values are compared only where it is equal: the workload is the same, and so are a compile's cores."""
        return self._with_cores(self.version(tracks, runs), runs, describe(metric).aspect is COMPILE)

    def series_versions(self, rows: slice = slice(None)) -> Ints:
        """The same, as series × run."""
        versions = np.broadcast_to(0, self.statuses.shape) if self.versions is None else self.versions
        is_of_compiling = np.array([describe(name).aspect is COMPILE for name in self.metrics])
        return self._with_cores(versions[self.track_of[rows]], slice(None), is_of_compiling[self.metric_of[rows], None])

    def runs_by_version(self, track: int, metric: str = "") -> dict[int, Ints]:
        """Those that planned it, oldest version first."""
        runs = np.flatnonzero(self.planned[track])
        versions = self.series_version(metric, track, runs)
        return {version: runs[versions == version] for version in dict.fromkeys(versions.tolist())}

    def only(self, runs: Sequence[int]) -> History:
        """With these runs alone. Tracks and series keep their numbers."""
        if list(runs) == list(range(len(self.runs))):
            return self
        chosen = [self.runs[index] for index in runs]
        versions = None if self.versions is None else self.versions[:, runs]
        return replace(
            self, runs=chosen, statuses=self.statuses[:, runs], values=self.values[:, runs], versions=versions
        )


def _at(items: list[_T], places: list[int]) -> list[_T]:
    return items if len(places) == len(items) else [items[place] for place in places]


def last_true(mask: Mask) -> Ints:
    """For each place in each row, the latest column up to it that is true; -1 if there is none."""
    return np.maximum.accumulate(np.where(mask, np.arange(mask.shape[1]), -1), axis=1)


def _looked_up(numbers: Mapping[str, int], texts: list[str], indices: bytes) -> Ints:
    """A chunk numbers its own texts. This gives the numbers that they have in the whole history."""
    return np.array([numbers[text] for text in texts], np.int32).take(np.frombuffer(indices, np.int32))


def _versions(
    chunks: Sequence[Chunk], hashes: list[str], track_of: Ints, run_of: Ints, shape: tuple[int, int]
) -> Ints | None:
    """A cell that failed before it was built has no hash, and stays with the workload as it last was."""
    if len(hashes) == 1:
        return None
    number = {text: index for index, text in enumerate(hashes)}
    grid = np.zeros(shape, np.int32)
    grid[track_of, run_of] = np.concatenate(
        [_looked_up(number, chunk.workload_hashes, chunk.versions) for chunk in chunks]
    )
    return np.take_along_axis(grid, np.maximum(last_true(grid > 0), (grid > 0).argmax(axis=1)[:, None]), 1)


def _tracks(chunks: Sequence[Chunk]) -> tuple[list[Track], Ints]:
    """Sorted, and the number of each result's."""
    unpacked = {packed: unpack_keys(packed) for packed in {chunk.keys for chunk in chunks}}
    keys: list[Key] = sorted(set().union(*unpacked.values()), key=lambda key: (*vars(key[0]).values(), *key[1:]))
    number = {key: index for index, key in enumerate(keys)}
    numbers = {packed: np.array([number[key] for key in unpacked[packed]], np.intp) for packed in unpacked}
    return list(itertools.starmap(Track, keys)), np.concatenate([numbers[chunk.keys] for chunk in chunks])


_Placed = list[tuple[int, Chunk, Ints]]
"""Each chunk with its run, and its results' tracks."""


def _series(placed: _Placed, track_count: int, run_count: int) -> tuple[list[str], Ints, Floats]:
    """The figures of a cell that failed are left out."""
    names = sorted({name for _, chunk, _ in placed for name in chunk.metric_names})
    starts = {name: index * track_count for index, name in enumerate(names)}
    measured, figures = np.zeros((len(names), track_count), bool), []
    for run, chunk, tracks in placed:
        counts, values = np.frombuffer(chunk.counts, np.int32), np.frombuffer(chunk.values)
        # Each figure's place in the flattened grid of metric × track.
        places = _looked_up(starts, chunk.metric_names, chunk.metrics) + tracks.astype(np.int32).repeat(counts)
        if (failed := _FAILED.take(np.frombuffer(chunk.statuses, np.int8)).repeat(counts)).any():
            places, values = places[~failed], values[~failed]
        measured.reshape(-1)[places] = True
        figures.append((run, places, values))
    rows = np.where(measured, measured.cumsum().reshape(measured.shape) - 1, -1)
    by_run = np.full((run_count, measured.sum()), np.nan)
    for run, places, values in figures:
        by_run[run][rows.take(places)] = values
    used = np.flatnonzero(measured.any(axis=1))
    return [names[index] for index in used], rows[used], by_run.T


def assemble(runs: list[RunInfo], chunks_by_run: Sequence[Sequence[Chunk]]) -> History:
    chunks = [chunk for of_run in chunks_by_run for chunk in of_run]
    sizes = [len(chunk.statuses) for chunk in chunks]
    if not any(sizes):
        nothing = np.zeros((0, len(runs)))
        return History(runs, [], nothing.astype(np.int8), [], np.zeros((0, 0), np.intp), nothing, {})
    run_of_chunk = [run for run, of_run in enumerate(chunks_by_run) for _ in of_run]
    run_of = np.repeat(run_of_chunk, sizes)
    tracks, track_of = _tracks(chunks)
    statuses = np.full((len(tracks), len(runs)), NOT_PLANNED, np.int8)
    statuses[track_of, run_of] = np.frombuffer(b"".join(chunk.statuses for chunk in chunks), np.int8)

    placed = list(zip(run_of_chunk, chunks, np.split(track_of, np.cumsum(sizes)[:-1]), strict=True))
    reasons, disturbed = {}, {}
    for run, chunk, track_of_row in placed:
        for row, reason in chunk.reasons.items():
            if _FAILED[chunk.statuses[row]]:
                reasons[int(track_of_row[row]), runs[run].name] = reason
        for row, metrics in chunk.disturbed.items():
            disturbed[int(track_of_row[row]), runs[run].name] = metrics
    hashes = ["", *sorted({text for chunk in chunks for text in chunk.workload_hashes} - {""})]
    versions = _versions(chunks, hashes, track_of, run_of, (len(tracks), len(runs)))
    return History(runs, tracks, statuses, *_series(placed, *statuses.shape), reasons, disturbed, versions, hashes)
