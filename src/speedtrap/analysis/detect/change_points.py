"""Finds where series left their level: steps that lasted, and excursions that are too short to be a level yet."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from speedtrap.analysis.detect import noise_model
from speedtrap.analysis.detect.segments import PLAIN_NOISES, SHORTEST_STRETCH, Levels, find_levels, stretch_medians

if TYPE_CHECKING:
    from speedtrap.store.history import Floats, Ints, Mask

LEAST_SIZE = 0.003
LARGE = 2.5
"""A change of this many thresholds can be confirmed on its first night."""
PERSISTS = 3
"""Any other needs this many."""
_STRAY_NOISES = 2.0
_JUMP = 4
_PLAIN_JITTERS, _FEW_POINTS = 2.2, 24
_POINTS_JUDGED = (1, 2, 3, 4, 5, 6, 8, 12, 16, 24, 48)
_POINTS_REMEMBERED = 200
# An earlier stray counts as a precedent if it came this near.
_NEAR = 0.8
_SUSPECT_CHANCE, _PERSISTENT_SUSPECT_CHANCE = 0.01, 0.03
_SUSPECT_ODDS = 0.1
_POINTS_AT_ONCE = 100_000
_THREADS = 4
_Candidates = tuple[NDArray[Any], ...]
"""Their rows, starts and ends, and the levels before and after."""


@dataclass
class Shifts:
    """Arrays in step. `start` is the first run at the new level, and `end` the first after it, or the run count."""

    row: Ints
    base: Ints
    """The last run at the old level."""
    start: Ints
    end: Ints
    points: Ints
    before: Floats
    after: Floats
    size: Floats
    """The logarithm of their ratio."""
    is_step: Mask
    is_sudden: Mask
    """Most of it came between the points on either side of its start."""
    is_plain: Mask
    """It stands out from the noise, and from enough earlier points to be sure of the old level."""
    suspected: Mask
    confirmed: Mask

    def __getitem__(self, chosen: Mask | Ints) -> Shifts:
        return Shifts(**{name: values[chosen] for name, values in vars(self).items()})

    @classmethod
    def joined(cls, parts: Sequence[Shifts]) -> Shifts:
        """In order of row, then start."""
        if not parts:
            return cls(*[np.zeros(0, kind) for kind in [np.intp] * 5 + [float] * 3 + [bool] * 5])
        whole = cls(*(np.concatenate([vars(part)[field.name] for part in parts]) for field in dataclasses.fields(cls)))
        return whole[np.lexsort((whole.start, whole.row))]


@dataclass(frozen=True)
class Detection:
    shifts: Shifts
    noise: Floats
    """By series, as a share of its level; NaN if it has no point."""
    smallest_change: Floats
    """By series: the relative change that would be reported within three runs."""
    threshold: Floats
    """By series."""

    @property
    def level_limit(self) -> Floats:
        """By series: how far apart two of its levels must be to differ. Single runs need more."""
        return np.maximum(self.smallest_change, self.threshold / 2)


class Scale:
    """Logarithms, since noise and changes are relative. A row that touches zero gets a scale that is linear there."""

    def __init__(self, rows: Floats) -> None:
        self._unit = np.zeros(len(rows))
        if not (linear := rows.min(axis=1) <= 0).any():
            self.rows = np.log(rows)
            return
        self._unit[linear] = np.maximum(np.abs(rows[linear]).mean(axis=1), np.finfo(float).tiny) / 4
        self.rows = np.empty_like(rows)
        self.rows[~linear] = np.log(rows[~linear])
        self.rows[linear] = np.arcsinh(rows[linear] / self._unit[linear, None])

    def value(self, row: Ints, scaled: Floats) -> Floats:
        return np.where(self._unit[row] > 0, (np.sinh(scaled).round(9) * self._unit[row]), np.exp(scaled))


def _is_way_back(row: Ints, before: Floats, after: Floats, is_step: Mask, confirmed: Mask) -> Mask:
    """A step back from levels that noise explains is no news, however long it lasts. Steps come first, in order."""
    is_first = np.diff(row, prepend=-1) != 0
    is_trusted = is_first | np.append(False, confirmed)[:-1]
    earlier_levels = (
        before[np.flatnonzero(is_trusted)[is_trusted.cumsum() - 1]],
        np.where(is_trusted, before, np.roll(before, 1)),
    )
    return is_step & ((after - earlier_levels) / (after - before) < _NEAR).any(axis=0)


def _jumps(sizes: Floats, begins: Mask) -> Mask:
    """Within runs of strays, sized in thresholds: where one leaps and stays up, or falls back from a large change."""
    lifts = begins.cumsum() * (sizes.max(initial=0) + 1)
    least_ahead, previous = np.minimum.accumulate((sizes + lifts)[::-1])[::-1] - lifts, np.roll(sizes, 1)
    return (least_ahead > np.maximum(_JUMP * previous, 0.5)) | (previous > np.maximum(_JUMP * sizes, LARGE))


class _Batch:
    """Series with equally many points, their gaps closed. Places here count points, not runs."""

    def __init__(self, values: Floats, rows: Ints, kinds: Ints, thresholds: Floats, least_size: float) -> None:
        chosen = values[rows]
        known = np.isfinite(chosen)
        self.rows, self._kinds, self._run_count = rows, kinds[rows], values.shape[1]
        self.thresholds = np.log1p(thresholds)[self._kinds]
        self._runs = np.broadcast_to(np.arange(self._run_count, dtype=np.int32), known.shape)[known]
        self._runs = self._runs.reshape(len(rows), -1)
        self._scale, self._width = Scale(chosen[known].reshape(self._runs.shape)), self._runs.shape[1]
        self._levels: Levels = find_levels(self._scale.rows, least_size)
        # With two points the threshold alone decides. Each further one says more of the series' own noise.
        self.noise = np.maximum(self._levels.noise, self.thresholds / PLAIN_NOISES * min(2 / self._width, 1) ** 1.5)
        self._least_size = least_size
        self._strays = np.flatnonzero(np.abs(self._levels.residuals) > _STRAY_NOISES * self.noise[:, None])

    def add_to(self, pool: noise_model.Pool) -> None:
        row, place = np.divmod(self._strays, self._width)
        pool.add(self._kinds[row], self._runs[row, place], np.abs(self._levels.residuals[row, place]) / self.noise[row])

    def _plain_size(self) -> Floats:
        """With few points either estimate of the noise may be far too low, but seldom both."""
        by_noise = np.maximum(
            PLAIN_NOISES * self.noise, (_PLAIN_JITTERS + _FEW_POINTS / self._width) * self._levels.jitter
        )
        return np.maximum(by_noise, self._least_size)

    def smallest_change(self) -> Floats:
        if self._width <= PERSISTS:
            return np.expm1(self.thresholds)
        usual = np.sort(np.abs(self._levels.residuals))[:, (self._width - 1) * 3 // 4] / _NEAR
        return np.expm1(np.maximum(self._plain_size(), usual))

    def _steps(self) -> _Candidates:
        levels = self._levels
        at = np.flatnonzero(levels.start)
        ends = np.append(levels.start[1:], 0)[at]
        return levels.row[at], levels.start[at], np.where(ends, ends, self._width), *levels.level[[at - 1, at]]

    def _excursions(self) -> _Candidates:
        """Runs of strays on one side. One at the very start is the old level, and the rest of its stretch the new."""
        levels, strays, width = self._levels, self._strays, self._width
        residuals, cuts = levels.residuals.ravel()[strays], levels.row * width + levels.start
        stretch = np.searchsorted(cuts, strays, "right") - 1
        begins = np.ones(len(strays), bool)
        begins[1:] = (np.diff(strays) > 1) | (np.diff(stretch) > 0) | (residuals[:-1] * residuals[1:] < 0)
        first = np.flatnonzero(begins | _jumps(np.abs(residuals) / self.thresholds[strays // width], begins))
        points = np.diff(first, append=len(strays))
        row, start = np.divmod(strays[first], width)
        level, end = levels.level[stretch[first]], start + points
        off = level + stretch_medians(residuals, np.append(first, len(strays))) if len(first) else level
        size, is_head = np.abs(off - level) / self.thresholds[row], start == 0
        stretch_end = np.append(cuts[1:], levels.residuals.size)[stretch[first]] - row * width
        keep = np.where(
            is_head,
            (size >= np.where(points < PERSISTS, 1, 0.3)) & (end < stretch_end),
            (end == width) | (size >= LARGE),
        )
        found = np.where(is_head, [end, stretch_end], [start, end]), np.where(is_head, [off, level], [level, off])
        return row[keep], *found[0][:, keep], *found[1][:, keep]

    def _chances(
        self, row: Ints, start: Ints, end: Ints, before: Floats, size: Floats, pool: noise_model.Pool
    ) -> Floats:
        """Shift × count judged: the chance that noise alone gives its first points."""
        side, noise = np.sign(size)[:, None], self.noise[row]
        ahead = np.minimum(start[:, None] + np.arange(_POINTS_JUDGED[-1]), self._width - 1)
        off = (self._scale.rows[row[:, None], ahead] - before[:, None]) * side
        behind = start[:, None] - np.arange(1, min(_POINTS_REMEMBERED, self._width) + 1)
        past = np.where(behind >= 0, self._levels.residuals[row[:, None], behind] * side, -np.inf)
        chances = np.ones((len(row), len(_POINTS_JUDGED)))
        for column, count in enumerate(_POINTS_JUDGED):
            # A few points at the start may be the strays themselves, however many follow them.
            if not len(at := np.flatnonzero((end - start >= count) & (start >= count))):
                break
            line = np.maximum(_NEAR * off[at, :count].min(axis=1), np.abs(size[at]) / 2)
            chances[at, column] = noise_model.chance(
                off[at, :count] >= line[:, None],
                (past[at] >= line[:, None]).sum(axis=1),
                np.minimum(start[at], _POINTS_REMEMBERED),
                pool.rate(self._kinds[row[at]], self._runs[row[at], start[at]], line / noise[at]),
            )
        return chances

    def _is_sudden(self, row: Ints, start: Ints, size: Floats) -> Mask:
        near = self._scale.rows[row[:, None], np.clip(start[:, None] + np.arange(-3, 3), 0, self._width - 1)]
        return (np.sort(near[:, 3:])[:, 1] - np.sort(near[:, :3])[:, 1]) / size > _NEAR * _NEAR

    def shifts(self, pool: noise_model.Pool, series_by_run: Ints) -> Shifts:
        steps = self._steps()
        row, start, end, before, after = map(np.concatenate, zip(steps, self._excursions(), strict=True))
        size, runs, points = after - before, self._runs[row, start], end - start
        is_step, thresholds = np.arange(len(row)) < len(steps[0]), np.abs(size) / self.thresholds[row]
        chances = self._chances(row, start, end, before, size, pool)
        at_best, once_persisted = chances.min(axis=1), chances[:, PERSISTS - 1 :].min(axis=1)
        confirmed = (
            np.where(thresholds >= LARGE, at_best, once_persisted) * series_by_run[runs] <= noise_model.CONFIRMING_ODDS
        )
        is_plain = np.abs(size) >= self._plain_size()[row]
        suspected = (
            (is_step & (at_best <= _SUSPECT_CHANCE))
            | (is_plain & (once_persisted <= _PERSISTENT_SUSPECT_CHANCE))
            | (is_plain & (chances[:, 1] <= _SUSPECT_CHANCE) & (start >= _FEW_POINTS))
            | (is_plain & (at_best * series_by_run[runs] <= _SUSPECT_ODDS))
            | ((thresholds >= 1) & ((start < SHORTEST_STRETCH) | (is_plain & (at_best <= _SUSPECT_CHANCE))))
        )
        confirmed &= suspected & (start >= PERSISTS)
        # The way back may take several steps, and each one that is doubted casts doubt on the next.
        while (going_back := _is_way_back(row, before, after, is_step, confirmed) & suspected).any():
            suspected &= ~going_back
            confirmed &= suspected
        is_plain &= start >= PERSISTS
        ends = np.where(end < self._width, self._runs[row, np.minimum(end, self._width - 1)], self._run_count)
        values = self._scale.value(row, before), self._scale.value(row, after)
        base = self._runs[row, start - 1]
        flags = is_step, self._is_sudden(row, start, size), is_plain, suspected, confirmed
        return Shifts(self.rows[row], base, runs, ends, points, *values, size, *flags)


def _alike_rows(counts: Ints) -> Iterator[Ints]:
    """Few enough at a time to stay in the processor's cache."""
    for count in np.flatnonzero(np.bincount(counts)[1:]) + 1:
        rows = np.flatnonzero(counts == count)
        yield from np.array_split(rows, min(len(rows), 1 + len(rows) * int(count) // _POINTS_AT_ONCE))


def detect(values: Floats, kinds: Ints, thresholds: Floats, least_size: float = LEAST_SIZE) -> Detection:
    """For a grid of series × run, with NaN for gaps. Each series is of a kind, such as its metric, with a threshold."""
    known = np.isfinite(values)
    points = np.array([known[kinds == kind].sum(axis=0) for kind in range(len(thresholds))], np.intp)
    points = points.reshape(len(thresholds), values.shape[1])
    pool, series_by_run, (noise, smallest) = (
        noise_model.Pool(points),
        points.sum(axis=0),
        np.full((2, len(values)), np.nan),
    )
    # NumPy lets go of the interpreter's lock, which pays once the arrays are large.
    with ThreadPoolExecutor(_THREADS) as threads:
        each_of: Callable[..., Iterable[Any]] = threads.map if values.size > 10 * _POINTS_AT_ONCE else map
        alike = _alike_rows(known.sum(axis=1))
        batches: list[_Batch] = list(each_of(lambda rows: _Batch(values, rows, kinds, thresholds, least_size), alike))
        for batch in batches:
            batch.add_to(pool)
        noises = each_of(_Batch.smallest_change, batches)
        for batch, sizes in zip(batches, noises, strict=True):
            noise[batch.rows], smallest[batch.rows] = batch.noise, sizes
        parts = list(each_of(lambda batch: batch.shifts(pool, series_by_run), batches))
    return Detection(Shifts.joined(parts), noise, smallest, thresholds[kinds])
