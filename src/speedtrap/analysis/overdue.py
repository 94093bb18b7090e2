"""When each schedule's next run is due, and from when its absence means that the schedule has gone silent."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone

from cronsim import CronSim, CronSimError

from speedtrap.analysis.timeline import kinds
from speedtrap.core.history import RunInfo

# A run is dated when it starts and arrives when it ends, and GitHub starts schedules late.
_GRACE = timedelta(days=1)
_GAPS_REMEMBERED, _FEWEST_GAPS = 10, 4
_LONGEST_HABIT = timedelta(days=8)
# A plan that stopped while others ran on for this long was retired on purpose.
_RETIRED = timedelta(days=90)


@dataclass(frozen=True)
class Expectation:
    plan: str
    last_run: int
    due: datetime
    silent_after: datetime


def start_of(run: RunInfo) -> datetime:
    """For a run with a date."""
    time = datetime.fromisoformat(run.started.replace("Z", "+00:00"))
    return time if time.tzinfo else time.replace(tzinfo=timezone.utc)


def _by_schedule(cron: str, last_start: datetime) -> tuple[datetime, datetime] | None:
    try:
        due = next(CronSim(cron, last_start))
    except (CronSimError, StopIteration):
        return None
    return due, due + _GRACE


def _by_habit(starts: Sequence[datetime]) -> tuple[datetime, datetime] | None:
    """Imported runs have no cron line, but several at a steady pace show a schedule all the same."""
    gaps = [later - earlier for earlier, later in itertools.pairwise(sorted(set(starts)))][-_GAPS_REMEMBERED:]
    if len(gaps) < _FEWEST_GAPS:
        return None
    usual = timedelta(seconds=statistics.median(gap.total_seconds() for gap in gaps))
    if usual > _LONGEST_HABIT:
        return None
    return starts[-1] + usual, starts[-1] + min(max(gaps), 3 * usual) + 2 * _GRACE


def expectations(runs: Sequence[RunInfo]) -> list[Expectation]:
    """For runs oldest first."""
    by_plan: dict[str, list[int]] = {}
    for index, (run, kind) in enumerate(zip(runs, kinds(runs), strict=True)):
        if run.started and kind in ("nightly", "weekly") and (run.trigger == "schedule" or run.imported):
            by_plan.setdefault(run.plan or kind, []).append(index)
    newest = max((indices[-1] for indices in by_plan.values()), default=0)
    found = []
    for plan, indices in by_plan.items():
        starts = [start_of(runs[index]) for index in indices]
        times = _by_schedule(runs[indices[-1]].schedule, starts[-1]) or _by_habit(starts)
        if times and start_of(runs[newest]) - times[0] < _RETIRED:
            found.append(Expectation(plan, indices[-1], *times))
    return found
