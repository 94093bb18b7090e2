"""The runs in brief: their kind, place in time, coverage and base, and what changed around them."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import timedelta

import numpy as np

from speedtrap.analysis import absences, timeline
from speedtrap.core.cell import STATUSES, Status
from speedtrap.core.environment import Environment, EnvironmentChange, Machine, diff
from speedtrap.dashboard.encoding import file_id
from speedtrap.dashboard.lines import Json
from speedtrap.store import Store
from speedtrap.store.history import History
from speedtrap.store.results import RunInfo

_MS = timedelta(milliseconds=1)
_DAY_MS, _TIE_MS = timedelta(days=1) // _MS, timedelta(minutes=20) // _MS
_DEVELOPMENT = re.compile(r"dev|git")
_MOST_EVENTS = 6


def _times(runs: Sequence[RunInfo]) -> list[int]:
    """Milliseconds, for the time axis. Undated runs lead, a day apart, and runs of one date stand side by side."""
    dated = [round(1000 * timeline.start_of(run).timestamp()) for run in runs if run.started]
    undated = len(runs) - len(dated)
    times = [(dated[0] if dated else undated * _DAY_MS) - (undated - index) * _DAY_MS for index in range(undated)]
    for run, time in zip(runs[undated:], dated, strict=True):
        gap = _TIE_MS if "T" not in run.started else 1
        times.append(max(time, times[-1] + gap) if times else time)
    return times


def _environment_changes(store: Store, history: History) -> Iterator[list[EnvironmentChange]]:
    """Against the plan's last run on the same machines, so that two machines which take turns are no news."""
    names, machine_of = np.unique([track.machine for track in history.tracks], return_inverse=True)
    environments: dict[str, Environment] = {}
    last: dict[object, Environment] = {}
    for index, (run, kind) in enumerate(zip(history.runs, timeline.kinds(history.runs), strict=True)):
        machines = ", ".join(filter(None, names[np.unique(machine_of[history.planned[:, index]])]))
        # An imported run records no more than its machine, and is slow to read.
        if not run.imported and run.environment_hash not in environments:
            environments[run.environment_hash] = store.heading(run.name).environment
        known = Environment(Machine(accelerator=machines)) if run.imported else environments[run.environment_hash]
        now = replace(known, torch_version=run.torch_version, torch_commit="")
        keys = [(kind, run.plan, machines), (kind, run.plan)]
        before = next((last[key] for key in keys if key in last), now)
        last |= dict.fromkeys(keys, now)
        yield [change for change in diff(before, now) if not _is_routine(change)]


def _is_routine(change: EnvironmentChange) -> bool:
    """Hosts and development builds of torch differ most nights, so a mark for them would say nothing."""
    return change.kind == "host" or (change.kind == "torch" and bool(_DEVELOPMENT.search(change.before + change.after)))


def _event(change: EnvironmentChange) -> str:
    if change.is_private:
        return f"{change.label} changed"
    return f"{change.label}: {change.before or 'none'} → {change.after or 'none'}"


def _events(store: Store, history: History) -> Iterator[list[str]]:
    """The weekly run meets an upgrade days after the nightly one, and one mark is enough."""
    told: dict[str, str] = {}
    for kind, changes in zip(timeline.kinds(history.runs), _environment_changes(store, history), strict=True):
        found = [_event(change) for change in changes if told.get(change.label) != change.after]
        if kind == "nightly":
            told |= {change.label: change.after for change in changes}
        yield found if len(found) <= _MOST_EVENTS else [*found[:_MOST_EVENTS], f"and {len(found) - _MOST_EVENTS} more"]


def briefs(store: Store, history: History) -> list[Json]:
    planned = history.planned.sum(axis=0)
    missing = (history.statuses == STATUSES.index(Status.MISSING)).sum(axis=0)
    kinds, times, events = timeline.kinds(history.runs), _times(history.runs), list(_events(store, history))
    bases, standing = timeline.Bases(history), list(absences.standing_runs(history))
    return [
        {
            "name": run.name,
            "id": file_id(run.name),
            "started": run.started,
            "time": times[index],
            "kind": kinds[index],
            "plan": run.plan,
            "imported": run.imported,
            "branch": run.branch,
            "commit": run.commit,
            "torch": run.torch_version,
            "torch_commit": run.torch_commit,
            "planned": planned[index],
            "reported": planned[index] - missing[index],
            "events": events[index],
            "base": bases.of(index),
            "standing": standing[index],
        }
        for index, run in enumerate(history.runs)
    ]


def schedules(history: History) -> list[Json]:
    incomplete = absences.incomplete(history).tolist()
    return [
        {
            "plan": expected.plan,
            "last": expected.last_run,
            "incomplete": incomplete[expected.last_run],
            "due": 1000 * expected.due.timestamp(),
            "silent_after": 1000 * expected.silent_after.timestamp(),
        }
        for expected in timeline.next_runs(history.runs)
    ]
