"""The detector, for one series of anybody's."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from speedtrap.analysis.detect.change_points import LARGE, Scale, detect
from speedtrap.analysis.detect.segments import SHORTEST_STRETCH, find_levels
from speedtrap.core.errors import UserError
from speedtrap.core.metrics import SPEED, ratio_of

if TYPE_CHECKING:
    from speedtrap.store.history import Floats

_RIPPLE_POINTS = 7


@dataclass(frozen=True)
class Change:
    index: int
    """The first point at the new level."""
    before: float
    after: float

    @property
    def ratio(self) -> float | None:
        """New over old; None unless the old level is above zero."""
        return ratio_of(self.before, self.after)


def _as_array(values: Iterable[float | None]) -> Floats:
    try:
        array = np.asarray(values if isinstance(values, np.ndarray | list | tuple) else list(values), dtype=float)
    except (TypeError, ValueError, OverflowError) as error:
        raise UserError(f"find_changes takes numbers, with None or NaN for a gap ({error}).") from None
    if array.ndim != 1:
        raise UserError(f"find_changes takes one series, and got an array of shape {array.shape}.")
    return array


def _latest_change(array: Floats, least_size: float) -> list[Change]:
    """One that is too new to be a level, but so large and unheard of that it need not wait."""
    shifts = detect(array[None], np.zeros(1, np.intp), np.array([SPEED.threshold]), least_size).shifts
    sure = shifts.confirmed | (shifts.suspected & (shifts.start < SHORTEST_STRETCH))
    found = shifts[sure & ~shifts.is_step & (shifts.end == len(array))]
    return list(map(Change, found.start.tolist(), found.before.tolist(), found.after.tolist()))[-1:]


def _without_ripples(changes: list[Change]) -> list[Change]:
    """In hindsight, a modest rise or dip that was over within a week was noise of the machine."""
    kept: list[Change] = []
    for change in changes:
        if kept and change.index - kept[-1].index <= _RIPPLE_POINTS:
            first, height = kept[-1], abs(change.after - change.before)
            if abs(change.after - first.before) < height / 2 and height < SPEED.threshold * abs(first.before):
                kept.pop()
                continue
        kept.append(change)
    return kept


def find_changes(values: Iterable[float | None], least_size: float = 0.01) -> list[Change]:
    """Where the series moved to a new level, in order. Spikes are passed over, and so are gaps: None and NaN.

    A step of 2% is told once it is well beyond the noise; a smaller one, down to `least_size`, if it is plain.
    """
    array = _as_array(values)
    if len(places := np.flatnonzero(np.isfinite(array))) < 2:
        return []
    scale = Scale(array[None, places])
    levels = find_levels(scale.rows, least_size)
    level = scale.value(levels.row, levels.level).tolist()
    changes = _without_ripples(list(map(Change, places[levels.start[1:]].tolist(), level, level[1:])))
    if abs(levels.residuals[0, -1]) >= LARGE * np.log1p(SPEED.threshold):
        changes += _latest_change(array, least_size)
    return changes
