"""Regressions of status: cells that worked, and then failed, were skipped or went missing."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from speedtrap.analysis.detect import noise_model
from speedtrap.analysis.regressions import Regression, cell_keys, together
from speedtrap.core.cell import Status
from speedtrap.store.history import STATUSES, Floats, History, Ints, Mask

_FLAKE_RUNS = 2
_RUNS_JUDGED = 10
_KNOWN_FLAKY_CHANCE = 0.2
_RAREST_FLAKE = 1e-7


@dataclass(frozen=True)
class _Points:
    """Each cell's outcomes in order, over all versions of its workload."""

    cells: Ints
    tracks: Ints
    runs: Ints

    def __getitem__(self, chosen: Mask | Ints) -> _Points:
        return _Points(self.cells[chosen], self.tracks[chosen], self.runs[chosen])


class _Streaks:
    """The stretches in which a cell is down, after it was up. `at` is each one's first point."""

    def __init__(self, history: History, points: _Points, down: Mask) -> None:
        self._history, self._points, count = history, points, len(history.runs)
        self._is_first = np.diff(points.cells, prepend=-1) > 0
        begins = np.flatnonzero(self._is_first | np.diff(down, prepend=False))
        breaks = down[begins] & ~self._is_first[begins]
        self.at, self._lengths = begins[breaks], np.diff(begins, append=len(down))[breaks]
        self._healed = ~np.append(self._is_first, True)[self.at + self._lengths]
        self._ends = np.where(self._healed, np.append(points.runs, count)[self.at + self._lengths], count)

    def _chances(self, is_flake: Mask, points_by_run: Ints) -> Floats:
        """That each is only a flake, going by the cell's own earlier flakes and by those of all cells."""
        healed_flakes = np.bincount(self._ends[is_flake], minlength=len(points_by_run)).cumsum()
        pooled = np.maximum(healed_flakes / np.maximum(points_by_run.cumsum(), 1), _RAREST_FLAKE)
        flaked = np.zeros(len(self._is_first) + 1, np.intp)
        flaked[self.at[is_flake] + 1] = self._lengths[is_flake]
        flaked, first = flaked.cumsum(), np.flatnonzero(self._is_first)[self._is_first.cumsum()[self.at] - 1]
        past = flaked[self.at] - flaked[first], self.at - first, pooled[self._points.runs[self.at]]
        chances = np.ones(len(self.at))
        for length in range(1, min(self._lengths.max(initial=0), _RUNS_JUDGED) + 1):
            of_length = noise_model.chance(np.ones((len(self.at), length), bool), *past)
            chances = np.where(self._lengths >= length, of_length, chances)
        return chances

    def regressions(self, chosen: Mask | bool = True, are_sure: bool = False) -> Iterator[Regression]:
        history, points, starts = self._history, self._points, self._points[self.at]
        confirmed = together(history, starts.tracks, starts.runs, np.zeros_like(self.at)) | are_sure
        points_by_run = np.bincount(points.runs, minlength=len(history.runs))
        chances = self._chances(self._healed & (self._lengths <= _FLAKE_RUNS) & ~confirmed, points_by_run)
        confirmed |= chances * points_by_run[starts.runs] <= noise_model.CONFIRMING_ODDS
        names = [*(run.name for run in history.runs), ""]
        for streak in np.flatnonzero(chosen & (confirmed | (~self._healed & (chances <= _KNOWN_FLAKY_CHANCE)))):
            ends = points[self.at[streak] + np.array([-1, 0])]
            before, after = (STATUSES[code] for code in history.statuses[ends.tracks, ends.runs])
            track, (base, run) = history.tracks[ends.tracks[1]], (names[index] for index in ends.runs)
            reason, resolved = history.reasons.get((int(ends.tracks[1]), run), ""), names[self._ends[streak]]
            yield Regression(
                track.cell, track.machine, "status", before, after, base, run, bool(confirmed[streak]), resolved, reason
            )


def status_regressions(history: History) -> Iterator[Regression]:
    cell_of = np.cumsum([0, *(one != other for one, other in itertools.pairwise(cell_keys(history)))])
    tracks, runs = np.nonzero(history.planned)
    points = _Points(cell_of[tracks], tracks, runs)
    points = points[np.argsort(points.cells * len(history.runs) + runs, kind="stable")]
    codes, worked = history.statuses[points.tracks, points.runs], history.worked[points.tracks, points.runs]
    is_missing, is_wrong = (codes == STATUSES.index(status) for status in (Status.MISSING, Status.WRONG))
    lost = _Streaks(history, points, is_missing)
    yield from lost.regressions(worked[lost.at - 1], are_sure=True)
    # A lost result says nothing of the cell, so it neither starts nor ends a failure.
    reported, worked = points[~is_missing], worked[~is_missing]
    yield from _Streaks(history, reported, ~worked).regressions()
    # A wrong answer is graver than the error that came before it, which may have been accepted.
    wrong = _Streaks(history, reported, is_wrong[~is_missing])
    yield from wrong.regressions(~worked[wrong.at - 1])
