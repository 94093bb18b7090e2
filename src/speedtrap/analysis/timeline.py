"""Which runs make up the history, which earlier run another is compared with, and when the next is due."""

from __future__ import annotations

import collections
import contextlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import date, datetime, timedelta, timezone
from typing import Literal

import numpy as np
from cronsim import CronSim, CronSimError

from speedtrap.analysis.regressions import numbers_of
from speedtrap.core.groups import grouped
from speedtrap.core.run import USUAL_DEFAULT_BRANCHES
from speedtrap.store.history import History, Ints, Mask
from speedtrap.store.results import RunInfo

RunKind = Literal["nightly", "weekly", "manual", "branch"]
_SCHEDULE_LAPSES = timedelta(days=14)
# A run is dated when it starts and arrives when it ends, and GitHub starts schedules late.
_GRACE = timedelta(days=1)
# A plan that stopped while others ran on for this long was retired on purpose.
_RETIRED = timedelta(days=90)
# A branch that was measured on this many days may hold the history, and the recent days decide between several.
_LASTING_DAYS, _RECENT_DAYS = 4, 30
# One that none of so many latest days measured holds it no longer, however many old runs it has. Over a week.
_LIVE_DAYS = 8


def start_of(run: RunInfo) -> datetime:
    """For a run with a date."""
    time = datetime.fromisoformat(run.started.replace("Z", "+00:00"))
    return time if time.tzinfo else time.replace(tzinfo=timezone.utc)


def _branch(run: RunInfo) -> str:
    return run.branch.removeprefix("refs/heads/")


def _main_branch(runs: Sequence[RunInfo]) -> str:
    """For runs that do not say which is their repository's. A usual name gives way to where the history clearly is."""
    own = [run for run in runs if run.branch and not run.merge_base and run.trigger != "pull_request"]
    days = {name: {run.started[:10] or run.name for run in of} for name, of in grouped(own, _branch).items()}
    if lasting := [name for name in days if len(days[name]) >= _LASTING_DAYS]:
        recent = sorted(set().union(*(days[name] for name in lasting)))[-_RECENT_DAYS:]
        live = [name for name in lasting if not days[name].isdisjoint(recent[-_LIVE_DAYS:])]
        return max(live, key=lambda name: len(days[name].intersection(recent)) * (1 + (name in USUAL_DEFAULT_BRANCHES)))
    counts = collections.Counter(filter(None, map(_branch, runs)))
    return next(
        (name for name in USUAL_DEFAULT_BRANCHES if name in counts), max(counts, key=counts.__getitem__, default="")
    )


def kinds(runs: Sequence[RunInfo]) -> list[RunKind]:
    """`nightly` stands for any run of the main branch that no person started."""
    main = _main_branch(runs)

    def kind(run: RunInfo) -> RunKind:
        if run.trigger != "schedule" and (run.merge_base or _branch(run) not in ("", run.default_branch or main)):
            return "branch"
        if run.trigger in ("manual", "testing"):
            return "manual"
        return "weekly" if run.plan == "weekly" or re.fullmatch(r"\d+ \d+ \* \* \w+", run.schedule) else "nightly"

    return [kind(run) for run in runs]


def main_line(runs: Sequence[RunInfo]) -> list[int]:
    """Branch runs stay out. So do manual ones while a schedule measures alike, since they are often experiments."""
    chosen = []
    scheduled_until: dict[str, str] = collections.defaultdict(str)
    for index, (run, kind) in enumerate(zip(runs, kinds(runs), strict=True)):
        if run.trigger == "schedule" and run.started:
            scheduled_until[run.method] = (date.fromisoformat(run.started[:10]) + _SCHEDULE_LAPSES).isoformat()
        is_experiment = run.trigger == "testing" or (kind == "manual" and run.started < scheduled_until[run.method])
        if kind != "branch" and not is_experiment:
            chosen.append(index)
    return chosen


@dataclass(frozen=True)
class NextRun:
    plan: str
    last_run: int
    due: datetime
    silent_after: datetime


def next_runs(runs: Sequence[RunInfo]) -> Iterator[NextRun]:
    """Of each plan that has a cron line. For runs oldest first."""
    last_of = {
        run.plan or kind: index
        for index, (run, kind) in enumerate(zip(runs, kinds(runs), strict=True))
        if run.started and run.trigger == "schedule"
    }
    for plan, index in last_of.items():
        with contextlib.suppress(CronSimError, StopIteration):
            due = next(CronSim(runs[index].schedule, start_of(runs[index])))
            if start_of(runs[max(last_of.values())]) - due < _RETIRED:
                yield NextRun(plan, index, due, due + _GRACE)


class Bases:
    def __init__(self, history: History) -> None:
        self._history, self._line = history, main_line(history.runs)
        self._cells = numbers_of(track.cell for track in history.tracks)
        self._counts: dict[bytes, tuple[Ints, Ints]] = {}

    def _shared(self, own: Mask) -> tuple[Ints, Ints]:
        """By run: how many of these tracks it has, and of their cells. Most runs plan what an earlier one did."""
        if (key := own.tobytes()) not in self._counts:
            planned, cells = self._history.planned, self._cells
            self._counts[key] = planned[own].sum(axis=0), planned[np.isin(cells, cells[own])].sum(axis=0)
        return self._counts[key]

    def of(self, index: int) -> int | None:
        """A branch's merge base; else the last earlier run of these cells, on this machine and main line if one is."""
        runs, line, own = self._history.runs, self._line, self._history.planned[:, index]
        run, (alike, same_cells) = runs[index], self._shared(own)
        at_merge_base = [other for other in line if run.merge_base and runs[other].commit == run.merge_base]
        earlier = [other for other in line if other < index]
        others = [other for other in range(index) if runs[other].branch == run.branch]
        most = own.sum() / 2
        choices = [
            (at_merge_base, same_cells > 0),
            (earlier, alike > most),
            (earlier, same_cells > most),
            (earlier, same_cells > 0),
            (others, same_cells > 0),
            # An imported run of a branch may be dated before the first of main.
            (line if index not in line else [], same_cells > 0),
        ]
        return next((other for among, fits in choices for other in reversed(among) if fits[other]), None)


def base_of(history: History, index: int) -> int | None:
    return Bases(history).of(index)
