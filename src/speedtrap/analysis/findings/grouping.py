"""Sorts regressions into groups that are likely to share a cause, night by night.

A regression is placed on the night that confirms it, by what was known then, and stays. So later runs can add to a
group, but never split, merge or dissolve one. Suspects are placed last, and change nothing for the others.
"""

from __future__ import annotations

import bisect
import functools
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

import numpy as np

from speedtrap.analysis.findings.same_code import ReadOutcomes, shares_a_change
from speedtrap.analysis.regressions import LEAST_TOLD, Regression, in_thresholds, is_widespread, scope_numbers
from speedtrap.core.cell import WALL_CLOCK, Cell, Status
from speedtrap.core.groups import grouped
from speedtrap.core.metrics import ASPECTS, COMPILE, GRAPHS, SPEED, STATUS
from speedtrap.store.history import History

Trait = Literal["widespread", "error", "config", "family", "drift", "rest"]
# Changes that differ by more than this factor are taken to have different causes.
_UNLIKE = 4
_LEAST_SIDE_SIZE = math.log1p(0.05)
# A change that took some runs to confirm may have begun as many runs off, up to these.
_VAGUE_IN_SUITE, _VAGUE_IN_WORKLOAD = 2, 10


@functools.cache
def family(workload: str) -> str:
    """`resnet` for resnet50 and timm_resnet18; `bert` for BertForMaskedLM and hf_Bert_large."""
    name = re.sub(r"^(hf|timm|tf|pytorch|torchvision)_", "", workload.rpartition("/")[2])
    return (name[:2] + re.split(r"For[A-Z]|[\d_-]", name[2:])[0]).lower()


def kind_of(metric: str, after: float | str) -> str:
    """Of a status regression: `missing`, `unchecked`, or `status` for any failure. Else the metric."""
    return str(after) if after in (Status.MISSING, Status.UNCHECKED) else metric


def subject_of(change: Regression) -> str:
    """What got worse: an aspect, or a kind of status. A finding is about one."""
    return kind_of(change.metric, change.after) if change.aspect is STATUS else change.aspect.name


def _error(change: Regression) -> str:
    """Without what differs between models that fail alike."""
    reason = "" if change.after in (Status.MISSING, Status.WRONG, Status.NONDETERMINISTIC) else change.reason
    common = re.sub(r"0x\w+|\d+|'[^']*'|/\S+", "", reason.replace(change.cell.workload, ""))
    return f"{change.after} {common[:80]}"


def _is_of_compiled_speed(change: Regression) -> bool:
    return change.aspect is SPEED and not change.metric.startswith("eager_")


def stands_alone(change: Regression, size: float) -> bool:
    """Whether it is worth a finding without others like it. The rest stay on the charts."""
    if change.aspect in (STATUS, GRAPHS):
        return True
    # Eager is not the compiler's doing, and a compile's wall time is the machine's as much.
    is_aside = change.metric.startswith("eager_") or (change.aspect is COMPILE and change.metric in WALL_CLOCK)
    if not change.confirmed:
        return size >= math.log1p(change.aspect.threshold / 2)
    return size >= (_LEAST_SIDE_SIZE if is_aside else LEAST_TOLD)


class Calendar:
    """The place of each run in the history, and of what happened to a regression."""

    def __init__(self, history: History) -> None:
        self.order = {run.name: index for index, run in enumerate(history.runs)}
        self._history = history
        self._scopes, self._scope_of = scope_numbers(history)
        self._tracks = grouped(range(len(history.tracks)), lambda track: history.tracks[track].cell.workload)
        self._planned: dict[str, dict[tuple[str, ...], int]] = {}

    def track(self, cell: Cell, machine: str, run: str) -> int | None:
        """The one that this run has of the cell."""
        tracks, planned = self._history.tracks, self._history.planned[:, self.order[run]]
        own = (at for at in self._tracks.get(cell.workload, ()) if planned[at] and tracks[at].machine == machine)
        return next((at for at in own if tracks[at].cell == cell), None)

    def last_point(self, change: Regression) -> tuple[int, int]:
        """Its track, and the last run that planned that."""
        # A gate counts a cell as lost that its run did not plan.
        tracks = (self.track(change.cell, change.machine, run) for run in (change.first_run, change.base_run))
        track = next(track for track in tracks if track is not None)
        return track, int(np.flatnonzero(self._history.planned[track])[-1])

    def confirmed(self, change: Regression) -> int:
        """Past the last run for a suspect."""
        return self.order[change.confirmed_run or change.first_run] if change.confirmed else len(self.order)

    def closed(self, change: Regression) -> float:
        return self.order.get(change.closed_run or change.resolved_run, math.inf)

    def widespread(self, changes: Sequence[Regression]) -> list[Regression]:
        """Of changes that began in one run, those in the scopes where many cells show one."""
        if len(changes) < 2:
            return []
        if (run := changes[0].first_run) not in self._planned:
            counts = np.bincount(self._scope_of[self._history.planned[:, self.order[run]]], minlength=len(self._scopes))
            self._planned[run] = dict(zip(self._scopes, counts.tolist(), strict=True))
        return [
            change
            for scope, members in grouped(changes, lambda change: change.cell.scope).items()
            if is_widespread(len({member.cell for member in members}), self._planned[run][scope])
            for change in members
        ]


class Group:
    def __init__(self, seed: Regression, calendar: Calendar) -> None:
        self.members: list[Regression] = []
        self.is_wide = False
        self.seed, self._calendar = seed, calendar
        self._sizes: list[float] = []
        self._subject, self._span = subject_of(seed), self._span_of(seed)
        self._series: set[tuple[Cell, str, str]] = set()
        self._cells: set[Cell] = set()
        self._workloads: set[str] = set()
        self._families: set[str] = set()
        self._configs: set[str] = set()

    @property
    def trait(self) -> Trait:
        if self.is_wide:
            return "widespread"
        return "error" if self.seed.aspect is STATUS else "family" if len(self._families) == 1 else "config"

    @property
    def _size(self) -> float:
        return self._sizes[(len(self._sizes) - 1) // 2]

    def _span_of(self, change: Regression) -> tuple[int, int, int]:
        """Its base run, its first, and how many more it took to confirm."""
        first = self._calendar.order[change.first_run]
        return self._calendar.order[change.base_run], first, self._calendar.confirmed(change) - first

    def _began_with(self, change: Regression, vagueness: int) -> bool:
        """A weekly config, or a cell that was failing, shows a change only when it is next measured."""
        (base, first, wait), (own_base, own_first, own_wait) = self._span_of(change), self._span
        return (base < own_first and own_base < first) or abs(first - own_first) <= min(max(wait, own_wait), vagueness)

    def _is_side_effect(self, change: Regression) -> bool:
        """Of a less grave aspect, and not so large that the title would hide the worse news."""
        own = in_thresholds(self._size, self.seed.aspect)
        return (
            ASPECTS.index(change.aspect) > ASPECTS.index(self.seed.aspect)
            and (change.cell in self._cells or (self.is_wide and own >= 1 and change.cell.config in self._configs))
            and in_thresholds(change.first_size, change.aspect) <= _UNLIKE * own
            and self._began_with(change, _VAGUE_IN_SUITE)
        )

    def fits(self, change: Regression, is_of_many: bool = False) -> bool:
        cell = change.cell
        if subject_of(change) != self._subject:
            return self.seed.aspect is not STATUS and self._is_side_effect(change)
        is_known, is_at_once = cell.workload in self._workloads, change.first_run == self.seed.first_run
        if change.aspect is STATUS:
            is_alike = _error(change) == _error(self.seed)
            if is_at_once:
                return is_alike or is_known or self.is_wide
            return is_alike and (is_known or self.is_wide) and self._began_with(change, 0)
        if (cell, change.machine, change.metric) in self._series or change.first_size > _UNLIKE * self._size:
            return False
        is_alike = _UNLIKE * change.first_size >= self._size
        if self.is_wide:
            is_linked = cell.config in self._configs or (is_alike and (is_known or is_of_many))
            return is_linked and self._began_with(change, _VAGUE_IN_SUITE)
        if is_known:
            return self._began_with(change, _VAGUE_IN_WORKLOAD)
        is_near = len(self._workloads) > 3 and self._began_with(change, _VAGUE_IN_SUITE)
        return is_alike and (is_at_once or is_near) and (is_of_many or stands_alone(change, change.first_size))

    def has_code_of(self, change: Regression, read: ReadOutcomes) -> bool:
        """Whether the same change of generated code slowed both, by however unlike amounts."""
        if self.seed.aspect is not SPEED or not self._began_with(change, 0):
            return False
        is_known = (change.cell, change.machine, change.metric) in self._series
        return not is_known and shares_a_change(read, change, list(filter(_is_of_compiled_speed, self.members)))

    def add(self, change: Regression) -> None:
        self.members.append(change)
        if change.confirmed or not self.seed.confirmed:
            self._series.add((change.cell, change.machine, change.metric))
            if subject_of(change) == self._subject:
                bisect.insort(self._sizes, change.first_size)
                self._cells.add(change.cell)
                self._workloads.add(change.cell.workload)
                self._families.add(family(change.cell.workload))
                self._configs.add(change.cell.config)

    def settle(self) -> None:
        """After a night. A change may turn out to be widespread only as its cells are confirmed."""
        lead = [change for change in self.members if subject_of(change) == self._subject]
        self.is_wide = self.is_wide or (len(self._workloads) > 3 and bool(self._calendar.widespread(lead)))


def _crowds(changes: Sequence[Regression], calendar: Calendar) -> Iterator[list[Regression]]:
    """The widespread changes among those of one subject, smallest first. What is far larger has a cause of its own."""
    for left in grouped(changes, lambda change: (change.first_run, change.cell.config)).values():
        while wide := sorted(calendar.widespread(left), key=lambda change: change.first_size):
            most = _UNLIKE * wide[len(wide) // 2].first_size
            yield [change for change in wide if change.first_size <= most]
            left = [change for change in left if change.first_size > most]


class _Sorting:
    def __init__(self, calendar: Calendar, read: ReadOutcomes | None) -> None:
        self.groups: list[Group] = []
        self._calendar, self._read = calendar, read
        self._by_start: dict[int, list[Group]] = {}

    def _home(self, change: Regression, is_of_many: bool = False) -> Group | None:
        """The group that began nearest to it, and of those the oldest."""
        base, first = (self._calendar.order[run] for run in (change.base_run, change.first_run))
        starts = range(min(base, first - _VAGUE_IN_WORKLOAD), first + _VAGUE_IN_WORKLOAD + 1)
        near = sorted(self._by_start.keys() & starts, key=lambda start: (abs(start - first), start))
        groups = [found for start in near for found in self._by_start[start]]
        home = next((found for found in groups if found.fits(change, is_of_many)), None)
        if home or not (self._read and _is_of_compiled_speed(change) and stands_alone(change, change.first_size)):
            return home
        return next((found for found in groups if found.has_code_of(change, self._read)), None)

    def _found(self, seed: Regression) -> Group:
        self.groups.append(found := Group(seed, self._calendar))
        self._by_start.setdefault(self._calendar.order[seed.first_run], []).append(found)
        return found

    def place(self, changes: Iterable[Regression], by_todays_size: bool = False) -> list[Regression]:
        """One night's. Returns those that are too small to open a finding, and belong to none."""
        changes = sorted(changes, key=lambda one: (ASPECTS.index(one.aspect), -one.first_size, one.cell, one.metric))
        left, grown = [], set()
        for alike in grouped(changes, subject_of).values():
            placed: set[int] = set()
            for crowd in _crowds(alike, self._calendar):
                seed = crowd[len(crowd) // 2]
                if not (found := self._home(seed, is_of_many=True)):
                    found = self._found(seed)
                    found.is_wide = True
                for change in crowd:
                    found.add(change)
                placed.update(map(id, crowd))
                grown.add(found)
            for change in (change for change in alike if id(change) not in placed):
                size = change.size if by_todays_size else change.first_size
                if found := self._home(change) or (self._found(change) if stands_alone(change, size) else None):
                    found.add(change)
                    grown.add(found)
                else:
                    left.append(change)
        for found in grown if changes and changes[0].confirmed else ():
            found.settle()
        return left


def group(regressions: Iterable[Regression], calendar: Calendar, read: ReadOutcomes | None = None) -> list[Group]:
    """Oldest first."""
    sorting, by_night = _Sorting(calendar, read), grouped(regressions, calendar.confirmed)
    suspects = by_night.pop(len(calendar.order), [])
    small = [change for night in sorted(by_night) for change in sorting.place(by_night[night])]
    sorting.place((change for change in small if stands_alone(change, change.size)), by_todays_size=True)
    sorting.place(suspects)
    return sorting.groups
