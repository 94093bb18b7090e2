"""From what was asked to a stored run: a new one, one shard of one, or the rest of one."""

from __future__ import annotations

import dataclasses
import hashlib
import itertools
from dataclasses import dataclass
from pathlib import Path

from speedtrap.core.cell import Status
from speedtrap.core.errors import UserError
from speedtrap.core.run import METHOD, Plan, Run
from speedtrap.envs.interpreter import Interpreter
from speedtrap.plan.cells import without
from speedtrap.plan.durations import read_durations, recent_durations
from speedtrap.plan.named import NamedPlan
from speedtrap.plan.selection import Selection
from speedtrap.plan.settings import Settings
from speedtrap.plan.shards import Shard, divide
from speedtrap.runner import provenance
from speedtrap.runner.execute import RunObserver
from speedtrap.runner.session import Session
from speedtrap.store import Store
from speedtrap.store.files import LATEST, as_name, check_name


@dataclass(frozen=True)
class RunRequest:
    settings: Settings
    plan_name: str = ""
    overrides: Selection = dataclasses.field(default_factory=Selection)
    python: str | None = None
    name: str | None = None
    trigger: str | None = None
    explain: bool = False
    switched_off: frozenset[str] = frozenset()
    """Modes and configs."""
    shard: Shard | None = None
    durations: Path | None = None
    """What shards are balanced by, in place of the store's history."""

    @property
    def named_plan(self) -> NamedPlan:
        return self.settings.plan(self.plan_name) if self.plan_name else NamedPlan()

    @property
    def selection(self) -> NamedPlan:
        return self.named_plan.overridden_by(self.overrides)

    @property
    def shard_number(self) -> int:
        return self.shard.number if self.shard else 0

    @property
    def says_what(self) -> bool:
        return bool(self.plan_name or self.overrides.suites or self.overrides.command or self.overrides.dashboard_tag)

    def session(self) -> Session:
        python = self.python or self.named_plan.python or Interpreter.of_command(self.overrides.command)
        return Session(self.selection, self.settings, python)


def _whole_plan(session: Session, request: RunRequest) -> Plan:
    plan, named = without(session.plan(request.plan_name, request.explain), request.switched_off), request.named_plan
    return dataclasses.replace(plan, schedule=named.schedule, owners=named.owners)


def _shared_name(store: Store, plan: Plan, shard: Shard) -> str:
    """One that today's other shards arrive at by themselves: the first that this shard has yet to finish."""
    cells = "\n".join(sorted(map(str, plan.cells)))
    digest = hashlib.sha256(f"{shard.count}\n{cells}".encode()).hexdigest()[:6]
    first = f"{provenance.now():%Y-%m-%d}_{as_name(plan.name or 'shards')}-{digest}"

    def is_open(name: str) -> bool:
        if not store.has(name):
            return True
        run = store.read(name)
        own = run.plan.cells_of(shard.number)
        return bool(set(own).intersection(run.missing) if own else run.missing)

    return next(filter(is_open, itertools.chain([first], (f"{first}-{number}" for number in itertools.count(2)))))


def _check_shards(run: Run, shard: Shard) -> None:
    if not run.plan.shard_count:
        raise UserError(f"run {run.name!r} exists, and has no shards. Choose another --name, or leave out --shard.")
    if run.plan.shard_count != shard.count:
        raise UserError(f"run {run.name!r} has {run.plan.shard_count} shards, not {shard.count}. Check --shard.")


def _plan_and_name(store: Store, session: Session, request: RunRequest) -> tuple[Plan, str | None]:
    """Once a run is stored, its shards are as they were frozen, whatever the history says by now."""
    plan = _whole_plan(session, request)
    if not (shard := request.shard):
        return plan, request.name
    check_name(name := request.name or _shared_name(store, plan, shard))
    if not store.has(name):
        past = read_durations(request.durations) if request.durations else recent_durations(store)
        return divide(plan, shard.count, past), name
    _check_shards(frozen := store.heading(name), shard)
    if odd := set(frozen.plan.cells) ^ set(plan.cells):
        raise UserError(
            f"{name} planned other cells than these arguments give, such as {min(odd)}. "
            "Give every shard the same ones, or choose another --name."
        )
    return dataclasses.replace(plan, cells=frozen.plan.cells, shards=frozen.plan.shards, shard_count=shard.count), name


def _continues_by_name(store: Store, request: RunRequest) -> bool:
    return bool(request.shard and request.name and not request.says_what and store.has(request.name))


def planned(store: Store, request: RunRequest) -> Plan:
    if request.shard and request.name and _continues_by_name(store, request):
        _check_shards(run := store.heading(request.name), request.shard)
        return run.plan
    with request.session() as session:
        return _plan_and_name(store, session, request)[0]


def launch(store: Store, request: RunRequest, observer: RunObserver) -> Run:
    """A shard can be launched again and again: it measures what it still lacks."""
    if _continues_by_name(store, request):
        return resume(store, request, observer)
    with request.session() as session:
        plan, name = _plan_and_name(store, session, request)
        return session.start(store, plan, name, request.trigger, observer, request.shard_number)


def _latest_unfinished(store: Store, plan_name: str) -> str:
    for run in reversed(store.runs()):
        if not run.imported and run.method == METHOD and Status.MISSING in run.statuses and plan_name in ("", run.plan):
            return run.name
    which = f"run of {plan_name}" if plan_name else "run"
    raise UserError(f"no {which} in {store.path} is unfinished. Start a new one without --resume.")


def unfinished(store: Store, request: RunRequest) -> RunRequest:
    """With the name of the run that --resume means, and with its plan if that belongs on a cluster."""
    name = store.resolve(request.name or _latest_unfinished(store, request.plan_name))
    on_slurm = {key for key, plan in request.settings.plans.items() if plan.slurm}
    if on_slurm and not request.says_what and (plan_name := store.heading(name).plan.name) in on_slurm:
        return dataclasses.replace(request, name=name, plan_name=plan_name)
    return dataclasses.replace(request, name=name)


def resume(store: Store, request: RunRequest, observer: RunObserver) -> Run:
    """Of the run named. The command that started it may be given again, or left out."""
    run, selection = store.read(request.name or LATEST), request.selection
    if request.shard:
        _check_shards(run, request.shard)
    if run.imported or run.method != METHOD or not run.missing:
        return run
    device = run.plan.cells[0].device
    if selection.device_name not in ("", device):
        raise UserError(f"{run.name} runs on {device}. Leave --device out to resume it.")
    selection = dataclasses.replace(
        selection, device=selection.device if selection.device_indices else run.plan.device_text
    )
    with Session(selection, request.settings, request.python or selection.python or run.environment.python) as session:
        plan = _whole_plan(session, request) if request.says_what else None
        if plan and set(plan.cells) != set(store.heading(run.name).plan.cells):
            raise UserError(
                f"{run.name} planned other cells than these arguments give. Pass --resume alone to finish it, "
                "or --name for another run."
            )
        return session.resume(store, run, observer, request.shard_number, plan)
