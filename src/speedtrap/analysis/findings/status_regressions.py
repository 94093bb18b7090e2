"""Regressions of status: cells that worked, and then failed, went missing or lost their accuracy check.

Each is confirmed and resolved by the runs up to that night alone, so later runs never take a verdict back.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from speedtrap.analysis import absences
from speedtrap.analysis.detect import noise_model
from speedtrap.analysis.regressions import Regression, together
from speedtrap.core.cell import STATUSES, Status
from speedtrap.store.history import Floats, History, Ints, Mask

WORKS_AGAIN = "it works again"
_FLAKE_RUNS = 2
_SUSPECT_RUNS = 5
# A failure is intermittent from its third spell, and over after this many runs without it.
_SPELLS, _CALM_RUNS = 3, 5
_KNOWN_FLAKY_CHANCE = 0.2
_RAREST_FLAKE = 1e-7


@dataclass(frozen=True)
class _Points:
    """Each cell's outcomes in order, over all versions of its workload."""

    tracks: Ints
    runs: Ints
    codes: Ints

    def __getitem__(self, chosen: Mask | Ints) -> _Points:
        return _Points(self.tracks[chosen], self.runs[chosen], self.codes[chosen])

    def are(self, *statuses: Status) -> Mask:
        return np.array([status in statuses for status in STATUSES])[self.codes]

    def follow(self, marked: Mask, among: Mask) -> Mask:
        """Whether the last of its cell's points `among` these, up to each one, is marked."""
        last = np.maximum.accumulate(np.where(among, np.arange(len(among)), -1))
        return (last >= 0) & marked[last] & (self.tracks[last] == self.tracks)


class _Streaks:
    """The stretches in which a cell is down, after it was up. `at` is each one's first point."""

    def __init__(self, history: History, points: _Points, down: Mask) -> None:
        self._history, self._points, count = history, points, len(history.runs)
        self._is_first = np.diff(points.tracks, prepend=-1) > 0
        begins = np.flatnonzero(self._is_first | np.diff(down, prepend=False))
        breaks = down[begins] & ~self._is_first[begins]
        self.at, self._lengths = begins[breaks], np.diff(begins, append=len(down))[breaks]
        self._healed = ~np.append(self._is_first, True)[self.at + self._lengths]
        self._ends = np.where(self._healed, np.append(points.runs, count)[self.at + self._lengths], count)

    def _chances(self, is_flake: Mask, points_by_run: Ints) -> Floats:
        """Streak × length: that it is only a flake, going by the cell's own earlier flakes and by all cells'."""
        healed_flakes = np.bincount(self._ends[is_flake], minlength=len(points_by_run)).cumsum()
        pooled = np.maximum(healed_flakes / np.maximum(points_by_run.cumsum(), 1), _RAREST_FLAKE)
        flaked = np.zeros(len(self._is_first) + 1, np.intp)
        flaked[self.at[is_flake] + 1] = self._lengths[is_flake]
        flaked, first = flaked.cumsum(), np.flatnonzero(self._is_first)[self._is_first.cumsum()[self.at] - 1]
        past = flaked[self.at] - flaked[first], self.at - first, pooled[self._points.runs[self.at]]
        chances = np.column_stack([noise_model.chances_of_streaks(_SUSPECT_RUNS - 1, *past), np.zeros(len(self.at))])
        # Only a cell that has flaked before is given longer than a flake lasts.
        chances[past[0] == 0, _FLAKE_RUNS:] = 0
        return chances

    def _episodes(self, streaks: Ints, confirmed: Mask, apart: Mask) -> list[list[int]]:
        """A cell's streaks that are one failure coming and going. Those `apart` have a cause beyond the cell."""
        episodes: list[list[int]] = []
        latest: dict[tuple[int, bool], list[int]] = {}
        tracks, is_wrong = self._points.tracks[self.at], self._points[self.at].are(Status.WRONG)
        for streak in streaks.tolist():
            if apart[streak]:
                episodes.append([streak])
                continue
            so_far = latest.get(key := (tracks[streak], is_wrong[streak]), [])
            calm = self.at[streak] - self.at[so_far[-1]] - self._lengths[so_far[-1]] if so_far else _CALM_RUNS
            if so_far and confirmed[so_far[0]]:
                goes_on = calm < _CALM_RUNS if len(so_far) > 1 else calm <= _FLAKE_RUNS
            else:
                # A lasting failure does not begin at a flake that came before it.
                goes_on = calm < _CALM_RUNS and (len(so_far) + 1 >= _SPELLS or not confirmed[streak])
            if goes_on:
                so_far.append(streak)
            else:
                latest[key] = [streak]
                episodes.append(latest[key])
        # Two flakes are still only flakes.
        return [one if confirmed[one[0]] or len(one) >= _SPELLS else one[-1:] for one in episodes]

    def _come_and_go(self, change: Regression, episode: list[int], names: list[str]) -> None:
        """Carries its first streak's regression on through the others."""
        points, last = self._points, episode[-1]
        change.relapsed_run = names[points.runs[self.at[episode[1]]]]
        change.is_intermittent = bool(self._lengths[last] < _CALM_RUNS)
        if not change.confirmed:
            change.confirmed, change.confirmed_run = True, names[points.runs[self.at[episode[_SPELLS - 1]]]]
        calm = self.at[last] + self._lengths[last] + _CALM_RUNS - 1
        if calm < len(points.runs) and points.tracks[calm] == points.tracks[self.at[last]]:
            change.resolved_run, change.closed_run = names[self._ends[last]], names[points.runs[calm]]
        else:
            change.resolved_run = change.resolution = ""

    def regressions(self, resolution: str, chosen: Mask | bool = True, are_sure: bool = False) -> Iterator[Regression]:
        if not len(self.at):
            return
        history, points, starts = self._history, self._points, self._points[self.at]
        at_once = together(history, starts.tracks, starts.runs, np.zeros_like(self.at)) | are_sure
        points_by_run = history.planned.sum(axis=0)
        chances = self._chances(self._healed & (self._lengths <= _FLAKE_RUNS) & ~at_once, points_by_run)
        is_enough = chances * points_by_run[starts.runs, None] <= noise_model.CONFIRMING_ODDS
        waits = np.where(at_once, 0, is_enough.argmax(axis=1))
        confirmed = waits < self._lengths
        is_odd = chances[np.arange(len(waits)), np.minimum(self._lengths, _SUSPECT_RUNS) - 1] <= _KNOWN_FLAKY_CHANCE
        names = [*(run.name for run in history.runs), ""]
        is_told = confirmed | (~self._healed & is_odd)
        for episode in self._episodes(np.flatnonzero(np.broadcast_to(chosen, waits.shape)), confirmed, at_once):
            if not is_told[streak := episode[0]] and len(episode) == 1:
                continue
            at = self.at[streak]
            before, after = (STATUSES[code] for code in points.codes[at - 1 : at + 1])
            track, (base, run) = (
                history.tracks[points.tracks[at]],
                (names[index] for index in points.runs[[at - 1, at]]),
            )
            change = Regression(
                *(track.cell, track.machine, "status", before, after, base, run, bool(confirmed[streak])),
                resolved_run=names[self._ends[streak]],
                reason=history.reasons.get((int(points.tracks[at]), run), ""),
                confirmed_run=names[points.runs[at + waits[streak]]] if confirmed[streak] else "",
                resolution=resolution if self._healed[streak] else "",
            )
            if len(episode) > 1:
                self._come_and_go(change, episode, names)
            yield change


def _lost(history: History, points: _Points) -> Iterator[Regression]:
    order = {run.name: index for index, run in enumerate(history.runs)}
    streaks = _Streaks(history, points, points.are(Status.MISSING))
    had_worked = points[streaks.at - 1].are(Status.PASS, Status.UNCHECKED)
    lost = streaks.regressions("it reports again", had_worked, are_sure=True)
    for regression, track in zip(lost, points.tracks[streaks.at[had_worked]].tolist(), strict=True):
        end = order.get(regression.resolved_run, len(order))
        if (dropped := absences.dropped_at(history, track, order[regression.first_run], end)) is not None:
            regression.resolved_run, regression.resolution = history.runs[dropped].name, "it is no longer planned"
        yield regression


def _failures(history: History, points: _Points) -> Iterator[Regression]:
    """Only a pass ends a wrong answer. In an import it may also be the accuracy test alone that crashed."""
    passes, unchecked, wrong = map(points.are, (Status.PASS, Status.UNCHECKED, Status.WRONG))
    is_wrong = points.follow(wrong, passes | wrong)
    is_import = np.array([run.imported for run in history.runs], bool)[points.runs]
    awaits_pass = is_import & points.follow(passes, passes) & points.follow(~passes, ~unchecked)
    telling = ~(unchecked & (is_wrong | awaits_pass))
    points, worked, is_wrong = points[telling], (passes | unchecked)[telling], is_wrong[telling]
    yield from _Streaks(history, points, ~worked).regressions(WORKS_AGAIN)
    # A wrong answer is graver than the error that came before it, which may have been accepted.
    streaks = _Streaks(history, points, is_wrong)
    yield from streaks.regressions("it passes again", ~worked[streaks.at - 1])


def status_regressions(history: History) -> Iterator[Regression]:
    # Most cells have always had one status.
    varies = (history.planned & (history.statuses != history.statuses.max(axis=1)[:, None])).any(axis=1)
    tracks, runs = np.nonzero(history.planned & varies[:, None])
    points = _Points(tracks, runs, history.statuses[tracks, runs])
    yield from _lost(history, points)
    # A lost result says nothing of the cell, so it neither starts nor ends a failure.
    points = points[~points.are(Status.MISSING)]
    yield from _failures(history, points)
    points = points[points.are(Status.PASS, Status.WRONG, Status.UNCHECKED)]
    yield from _Streaks(history, points, points.are(Status.UNCHECKED)).regressions("its accuracy is checked again")
