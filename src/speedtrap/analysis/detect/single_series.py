"""The detector, for one series of anybody's."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from speedtrap.analysis.detect.change_points import LEAST_SIZE, steps_of
from speedtrap.analysis.detect.series_batches import value_of
from speedtrap.analysis.detect.tracker import PERSISTS, REVIEW, DetectedStep
from speedtrap.core.errors import UserError
from speedtrap.core.metrics import SPEED, ratio_of

if TYPE_CHECKING:
    from speedtrap.store.history import Floats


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


def _in_hindsight(steps: list[DetectedStep], threshold: float) -> list[tuple[int, float, float]]:
    """Findings keep what they once confirmed. Here a spike, or a modest rise that did not hold, is left out."""
    kept: list[tuple[int, float, float]] = []
    for step in steps:
        lasted = step.start - (kept[-1][0] if kept else 0)
        if step.confirmed is None:
            # The first few points can confirm nothing, so there the threshold alone decides.
            kept += [(step.start, step.before, step.after)] if step.start < PERSISTS else []
        elif lasted >= PERSISTS and not (step.is_return and lasted < REVIEW and abs(step.size) < threshold):
            kept.append((step.start, step.before, step.after))
        elif kept:
            start, before, _ = kept.pop()
            kept += [] if step.is_return else [(start, before, step.after)]
    return kept


def find_changes(values: Iterable[float | None], least_size: float = LEAST_SIZE) -> list[Change]:
    """Where the series moved to a new level, in order. Spikes are passed over, and so are gaps: None and NaN.

    A step of 2% is told once it is well beyond the noise; a smaller one, down to `least_size`, if it is plain.
    """
    if not least_size >= 0:
        raise UserError(f"least_size is a share of the level, such as 0.01 for 1%, and cannot be {least_size}.")
    if not (course := steps_of(_as_array(values), SPEED.threshold, least_size)):
        return []
    found = _in_hindsight(course.steps, math.log1p(SPEED.threshold))
    return [Change(course.runs[start], value_of(before), value_of(after)) for start, before, after in found]
