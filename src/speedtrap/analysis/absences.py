"""Whether a cell that a run lacks is missing, or was not planned. Every view takes the answer from here."""

from __future__ import annotations

import difflib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass, replace
from datetime import timedelta

import numpy as np

from speedtrap.analysis import timeline
from speedtrap.analysis.regressions import numbers_of, scope_numbers
from speedtrap.analysis.summary import HELD_RUNS
from speedtrap.core.cell import STATUSES, Status
from speedtrap.core.groups import grouped
from speedtrap.store.history import History, Ints, Mask, last_true
from speedtrap.store.results import Result

_MISSING = STATUSES.index(Status.MISSING)
_RUNS_SEARCHED = 14
# Longer than the gap between two weekly runs, with one of them lost.
_LAPSE = timedelta(days=15)
_ALIKE_NAMES, _ALIKE_FIGURES = 0.75, 0.1
NO_ROW = "it has no row, though earlier runs have one"


@dataclass(frozen=True)
class _Import:
    index: int
    has: Mask
    """By track."""
    absences: Ints
    """By track: for how many runs it has been missing."""


class _Imports:
    """Imported files hold no plan, so what a run should have had follows from the imports before it."""

    def __init__(self, history: History) -> None:
        self._history, self._tracks = history, history.tracks
        self._workloads = numbers_of(track.cell.workload for track in history.tracks)
        self._scopes = scope_numbers(history)[1]
        self._machines = numbers_of((track.machine, track.method) for track in history.tracks)
        self._line = set(timeline.main_line(history.runs))
        # A branch may have a new name before the main line does.
        in_line = history.planned & np.isin(np.arange(len(history.runs)), list(self._line))
        self._first_run = np.where(in_line.any(axis=1), in_line.argmax(axis=1), len(history.runs))
        self._of_day = grouped(range(len(history.runs)), lambda index: self._day(index) or index)

    def _day(self, index: int) -> str:
        return self._history.runs[index].started[:10]

    def _is_renamed(self, old: int, last: int, new: int, index: int) -> bool:
        history, names = self._history, (self._tracks[track].cell.workload for track in (old, new))
        if self._workloads[old] != self._workloads[new]:
            shorter, longer = sorted((name.lower() for name in names), key=len)
            if shorter in longer or difflib.SequenceMatcher(None, shorter, longer).ratio() >= _ALIKE_NAMES:
                return True
        rows = history.rows[:, [old, new]]
        rows = rows[(rows >= 0).all(axis=1)]
        before, after = history.values[rows[:, 0], last], history.values[rows[:, 1], index]
        known = np.isfinite(before + after)
        return bool(known.any() and 2 * np.isclose(before, after, _ALIKE_FIGURES, 0).sum() > known.sum())

    def _renamed(self, lost: Mask, last: int, index: int) -> Iterator[int]:
        """Those in whose stead a cell is new that differs in one word, and has a like name or like figures."""

        def but_for_one_word(track: int) -> list[tuple[object, ...]]:
            words = astuple(self._tracks[track].cell)
            return [(at, *words[:at], *words[at + 1 :]) for at in range(len(words))]

        is_new = self._history.planned[:, index] & (self._first_run >= index)
        new = np.flatnonzero(is_new).tolist() if lost.any() else []
        heirs = grouped(((key, track) for track in new for key in but_for_one_word(track)), lambda pair: pair[0])
        taken = set()
        for old in np.flatnonzero(lost).tolist() if new else ():
            free = (track for key in but_for_one_word(old) for _, track in heirs.get(key, ()) if track not in taken)
            if (heir := next((track for track in free if self._is_renamed(old, last, track, index)), None)) is not None:
                taken.add(heir)
                yield old

    def _parts_of_night(self, index: int, expected: Mask) -> list[int]:
        """For an import with half of the cells or fewer, it and the others of its day that have any. Else none."""
        planned = self._history.planned
        if 2 * (planned[:, index] & expected).sum() > expected.sum():
            return []
        # What a branch measured that day does not make up for what the main line lost.
        runs = [run for run in self._of_day[self._day(index) or index] if run in self._line or index not in self._line]
        return [run for run in runs if run == index or (planned[:, run] & expected).any()]

    def absent(self) -> Iterator[tuple[Ints, int]]:
        """The tracks that are missing in each run."""
        runs, line = self._history.runs, self._line
        earlier: dict[str, list[_Import]] = {}
        rerun_days: dict[int, str] = {}
        answered: set[int] = set()
        for index in (index for index, run in enumerate(runs) if run.imported and index not in answered):
            has, of_plan = self._history.planned[:, index], earlier.setdefault(runs[index].plan, [])
            related = [one for one in of_plan[-_RUNS_SEARCHED:] if (one.has & has).any()][-2:]
            absences = np.zeros(len(has), np.int8)
            if related:
                last = related[-1]
                expected = last.has & (related[0].has | (related[0].absences > 0))
                if len(related) < 2 or index not in line:
                    # One night does not make a config part of the plan, and a branch may measure what it likes.
                    expected &= np.isin(self._scopes, self._scopes[has])
                if parts := self._parts_of_night(index, expected):
                    of_parts = self._history.planned[:, parts] & expected[:, None]
                    has = has | of_parts.any(axis=1)
                    is_lone = len(set(self._workloads[has])) == 1 and len(set(self._workloads[expected])) > 3
                    follows_rerun = rerun_days.get(last.index, self._day(index)) != self._day(index)
                    if 2 * of_parts.sum(axis=0).max() > expected.sum() or (is_lone and not follows_rerun):
                        # A few cells measured again: on a day that has the whole, or one workload of several, once.
                        rerun_days[last.index] = self._day(index)
                        continue
                    # Shards and reruns make up one night, and the first of them answers for what they all lack.
                    answered.update(run for run in parts if runs[run].plan == runs[index].plan and index in line)
                expected[list(self._renamed(expected & ~has, last.index, index))] = False
                expected |= (last.absences > 0) & (last.absences < HELD_RUNS) & (index in line)
                absences = (last.absences + 1) * (expected & ~has & np.isin(self._machines, self._machines[has]))
                yield np.flatnonzero(absences), index
            if index in line:
                of_plan.append(_Import(index, has, absences))


def with_absences(history: History) -> History:
    """With `missing` for the cells that an imported run should have had."""
    if sum(run.imported for run in history.runs) < 2 or not history.tracks:
        return history
    statuses = history.statuses.copy()
    for tracks, index in _Imports(history).absent():
        statuses[tracks, index] = _MISSING
    return replace(history, statuses=statuses)


def with_absent_results(results: Sequence[Result], history: History, index: int) -> list[Result]:
    """A run's results, and one for each cell that is missing without a row of its own."""
    own = {result.cell for result in results}
    missing = (history.tracks[track] for track in np.flatnonzero(history.statuses[:, index] == _MISSING))
    absent = (track for track in missing if track.cell not in own)
    return [*results, *(Result(t.cell, t.machine, t.method, Status.MISSING, NO_ROW, "", None, {}) for t in absent)]


def reason_of(history: History, track: int, index: int) -> str:
    """Why it failed, if that is known."""
    is_missing = history.statuses[track, index] == _MISSING
    return history.reasons.get((track, history.runs[index].name), NO_ROW if is_missing else "")


def incomplete(history: History) -> Mask:
    """By run. Upstream's files have rows that are absent every night, so of an import only a loss counts."""
    missing = history.statuses == _MISSING
    found, imported = missing.any(axis=0), np.array([run.imported for run in history.runs], bool)
    if (found & imported).any():
        is_lost, works = np.zeros(len(found), bool), np.zeros(len(missing), bool)
        for index in range(len(found)):
            is_lost[index] = (missing[:, index] & works).any()
            works = np.where(history.planned[:, index] & ~missing[:, index], history.worked[:, index], works)
        found &= is_lost | ~imported
    return found


def dropped_at(history: History, track: int, start: int, end: int) -> int | None:
    """The first of these runs which shows that a cell is no longer planned: its plan ran on without it, or lapsed."""
    runs, planned = history.runs, history.planned
    own = (start + np.flatnonzero(planned[track, start:end])).tolist()
    for count, (last, following) in enumerate(itertools.pairwise([*own, end]), 1):
        plan = planned[:, last]
        if runs[last].imported and count >= HELD_RUNS:
            # What an import has lacked for so long is no part of its plan, however much of it that was.
            plan = plan & (history.statuses[:, last] != _MISSING)
        for index in range(last + 1, following):
            if _is_replaced(history, last, plan, index):
                return index
    return None


def _is_replaced(history: History, last: int, plan: Mask, index: int) -> bool:
    """Whether a run shows that an earlier one's plan, of these tracks, has been run again or has lapsed."""
    is_whole = 2 * (history.planned[:, index] & plan).sum() > plan.sum()
    return bool(is_whole and history.runs[index].plan == history.runs[last].plan) or has_lapsed(history, last, index)


def standing_runs(history: History) -> Iterator[list[int]]:
    """For each run, those that say how things stood after it: the last of each plan and machine, oldest first.

    A cell stands as in the newest of them that has it, and is not planned if none has. A branch's run stands alone.
    """
    line, planned = set(timeline.main_line(history.runs)), history.planned
    standing: list[int] = []
    for index, kind in enumerate(timeline.kinds(history.runs)):
        if index in line:
            earlier, standing, covered = standing, [index], planned[:, index].copy()
            for last in reversed(earlier):
                if (planned[:, last] & ~covered).any() and not _is_replaced(history, last, planned[:, last], index):
                    standing.insert(0, last)
                    covered |= planned[:, last]
        yield standing if standing and kind != "branch" else [index]


def failing_since(history: History) -> Ints:
    """Track × run, for each failure: the first of the main line's failures in a row that lead to it, or itself."""
    runs = np.arange(len(history.runs))
    in_line = np.isin(runs, timeline.main_line(history.runs))
    failed = history.failed & in_line
    last_well = last_true(history.planned & ~history.failed & in_line)
    is_down = last_true(failed) > last_well
    return np.where(is_down, last_true(np.diff(is_down, prepend=False)), runs)


def has_lapsed(history: History, last: int, index: int) -> bool:
    """Whether so much time lies between two runs that what the earlier one planned would have been due again."""
    old, new = history.runs[last], history.runs[index]
    if old.started and new.started:
        return timeline.start_of(new) - timeline.start_of(old) >= _LAPSE
    return index - last >= _LAPSE.days
