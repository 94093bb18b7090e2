"""A regression is one series or cell getting worse."""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

import numpy as np

from speedtrap.analysis.detect.change_points import LARGE
from speedtrap.core.cell import Cell
from speedtrap.core.groups import distinct, numbered
from speedtrap.core.metrics import STATUS, Aspect, describe
from speedtrap.store.history import Floats, History, Ints, Mask

LEAST_TOLD = math.log1p(0.015)
"""The size from which a regression may be a finding by itself."""


@dataclass
class Regression:
    cell: Cell
    machine: str
    metric: str
    """Or `status`."""
    before: float | str
    after: float | str
    base_run: str
    first_run: str
    confirmed: bool
    resolved_run: str = ""
    reason: str = ""
    smallest_change: float | None = None
    """The least that this series could have shown, as a share of its level."""
    is_drift: bool = False
    """It came gradually."""
    confirmed_run: str = ""
    """The run that confirmed it."""
    confirmed_after: float | None = None
    """`after`, as it was known then. Later runs may change `after`, but never this."""
    closed_run: str = ""
    """The run that showed it to be over, if `resolved_run` alone did not."""
    resolution: str = ""
    """Why it is over, as a clause."""
    relapsed_run: str = ""
    """The run in which a failure first came back."""
    is_intermittent: bool = False
    """It came back, and has not stayed."""

    @functools.cached_property
    def aspect(self) -> Aspect:
        return STATUS if self.metric == "status" else describe(self.metric).aspect

    @functools.cached_property
    def size(self) -> float:
        return size_between(self.before, self.after)

    @functools.cached_property
    def first_size(self) -> float:
        """Its size when it was confirmed."""
        return self.size if self.confirmed_after is None else size_between(self.before, self.confirmed_after)

    @functools.cached_property
    def thresholds(self) -> float:
        return in_thresholds(self.size, self.aspect)


def size_between(before: float | str, after: float | str) -> float:
    """The logarithm of their ratio. A failure, or a count that leaves zero, is taken as a doubling."""
    if isinstance(before, str) or isinstance(after, str) or min(before, after) <= 0:
        return math.log(2)
    return abs(math.log(after / before))


def in_thresholds(size: float, aspect: Aspect) -> float:
    """In multiples of its aspect's threshold, and so comparable between aspects."""
    return LARGE if aspect is STATUS else size / math.log1p(max(aspect.threshold, 0.1))


def is_widespread(affected: Ints | int, out_of: Ints | int) -> Mask:
    return np.asarray(((affected >= 3) & (4 * affected >= out_of)) | ((affected >= 2) & (affected >= out_of)))


def numbers_of(keys: Iterable[Hashable]) -> Ints:
    """Equal keys get one number, in the order in which they come."""
    return np.array(numbered(keys)[1], np.intp)


def scope_numbers(history: History) -> tuple[list[tuple[str, ...]], Ints]:
    """The scopes, and each track's place among them."""
    scopes: list[tuple[str, ...]] = [track.cell.scope for track in history.tracks]
    return distinct(scopes), numbers_of(scopes)


def together(history: History, tracks: Ints, runs: Ints, kinds: Ints) -> Mask:
    """Whether each change comes with many of its kind, in its run and scope. That needs no waiting."""
    numbers, scopes = scope_numbers(history)
    planned = np.zeros((len(numbers), len(history.runs)), np.intp)
    for scope in np.unique(scopes[tracks]):
        planned[scope] = history.planned[scopes == scope].sum(axis=0)
    keys = (kinds * len(numbers) + scopes[tracks]) * len(history.runs) + runs
    _, group, counts = np.unique(keys, return_inverse=True, return_counts=True)
    return is_widespread(counts[group], planned[scopes[tracks], runs])


def worse_sides(history: History) -> Floats:
    """By series: 1 if a rise is for the worse, else -1."""
    return np.array([-1.0 if describe(name).higher_is_better else 1.0 for name in history.metrics])[history.metric_of]
