"""Which scheduled plans a plain machine has yet to run: each one's latest slot, once."""

from __future__ import annotations

import contextlib
import fcntl
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import msgspec

from speedtrap.core.errors import UserError
from speedtrap.plan.schedule import latest_slot
from speedtrap.plan.settings import Settings
from speedtrap.store import Store
from speedtrap.store.files import as_name
from speedtrap.system.disk import locked, publish

# A cell that takes the machine down would otherwise do so for ever.
_MOST_ATTEMPTS = 3


@dataclass
class Slot:
    """One firing of a plan's schedule, and how far this machine has got with it."""

    plan: str
    time: datetime
    attempts: int = 0
    measured: bool = False
    done: bool = False

    @property
    def is_given_up(self) -> bool:
        """Then it is measured no further, and what it has is saved and reported."""
        return self.attempts > _MOST_ATTEMPTS

    @property
    def run_name(self) -> str:
        return f"{as_name(self.plan)}-{self.time:%Y-%m-%d_%H%M}"

    def save(self, store: Store) -> None:
        publish(_record(store, self.plan), msgspec.json.encode(self))


def _record(store: Store, plan: str) -> Path:
    return store.path / ".cycle" / f"{as_name(plan)}.json"


def _recorded(store: Store, plan: str) -> Slot | None:
    with contextlib.suppress(FileNotFoundError, msgspec.DecodeError):
        return msgspec.json.decode(_record(store, plan).read_bytes(), type=Slot)
    return None


def _is_served(store: Store, settings: Settings, slot: Slot) -> bool:
    """By any machine, and also by a plan that has all its cells: a late weekly run stands for that day's nightly."""
    own = settings.plans[slot.plan]
    serving = {name for name, plan in settings.plans.items() if plan.covers(own) and plan.slurm == own.slurm}
    since = slot.time.isoformat(timespec="microseconds")
    return store.has(slot.run_name) or any(
        run.trigger == "schedule" and run.plan in serving and run.started >= since for run in store.runs()
    )


def due_slots(store: Store, settings: Settings, now: datetime) -> list[Slot]:
    """A plan that covers another comes before it."""
    if not (scheduled := {name: plan for name, plan in settings.plans.items() if plan.schedule}):
        raise UserError(
            f"no plan in {settings.path} has a schedule. Give one a `schedule`, or name it with --plan."
            if settings.text
            else f"there are no plans, since there is no {settings.path} here. `speedtrap init` writes one."
        )
    due = []
    for name, plan in scheduled.items():
        slot, begun = Slot(name, latest_slot(plan.schedule, now)), _recorded(store, name)
        # A later slot on record means that the clock or the schedule was set back.
        if begun and slot.time <= begun.time <= now:
            if not begun.done and not begun.is_given_up:
                due.append(begun)
        elif not _is_served(store, settings, slot):
            due.append(slot)
    return sorted(due, key=lambda slot: sum(plan.covers(scheduled[slot.plan]) for plan in scheduled.values()))


@contextlib.contextmanager
def only_cycle(store: Store, wait: bool) -> Iterator[bool]:
    """Whether no other cycle is at work on this store. Another's update or build would spoil this one's run."""
    store.prepare()
    publish(store.path / ".cycle" / ".gitignore", b"*\n")
    with contextlib.ExitStack() as lock:
        alone = True
        try:
            lock.enter_context(locked(store.path / ".cycle" / "lock", fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB)))
        except BlockingIOError:
            alone = False
        yield alone
