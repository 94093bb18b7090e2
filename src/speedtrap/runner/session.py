"""The whole of `speedtrap run`: plan in the environment under test, check the set-up, measure, store."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import threading
import time
from collections.abc import Iterator, Sequence

from speedtrap.core import jobs
from speedtrap.core.cell import Cell, Outcome, Status
from speedtrap.core.environment import Environment, Project
from speedtrap.core.errors import UserError
from speedtrap.core.groups import distinct
from speedtrap.core.run import Options, Plan, Run, first_mismatch, part_of
from speedtrap.core.suite import Entry
from speedtrap.envs.interpreter import Interpreter
from speedtrap.plan.catalog import Catalog
from speedtrap.plan.cells import chosen_entries, make_plan, options_for, workload_files
from speedtrap.plan.selection import BUILT_IN_DEVICES, Selection
from speedtrap.plan.settings import Settings
from speedtrap.plan.workload_file import WorkloadFile
from speedtrap.runner import provenance, resources
from speedtrap.runner.device_lock import turn
from speedtrap.runner.execute import Execution, RunObserver, preparation
from speedtrap.runner.worker_pool import WorkerPool
from speedtrap.store import Journal, Store

COMPILER_ADVICE = "Install one (`apt install g++`, with the Python headers), or name yours in the variable CXX."
# Importing a file may be slow, and a short deadline meant for its cells should not hide their names.
_LEAST_IMPORT_TIMEOUT_S = 10


class Session:
    """Workers start when first needed, so planning built-in suites for a named device starts none."""

    def __init__(self, selection: Selection, settings: Settings, python: str | Interpreter | None = None) -> None:
        self._selection, self._python = selection, Interpreter.find(python)
        self._stop = threading.Event()
        self._opened, self._waited_s = time.monotonic(), 0.0
        self._pools = contextlib.ExitStack()
        self._files = workload_files(selection)
        self.catalog = Catalog(settings, self._python.plugins, self._backends)

    def __enter__(self) -> Session:
        return self

    def __exit__(self, *_: object) -> None:
        self._pools.close()

    def _new_pool(self, share: resources.Share, fork_safe: bool = True) -> WorkerPool:
        return self._pools.enter_context(contextlib.closing(WorkerPool(self._python, share, self._stop, fork_safe)))

    @functools.cached_property
    def _pool(self) -> WorkerPool:
        return self._new_pool(resources.Share())

    @functools.cached_property
    def description(self) -> jobs.Description:
        return self._pool.describe(self._selection.device_name or None, *self._selection.device_indices[:1])

    @functools.cached_property
    def device(self) -> str:
        """Any other than ours is looked up in the environment under test, which refuses an unknown one."""
        named = self._selection.device_name
        return named if named in BUILT_IN_DEVICES else self.description.device

    def toolchain_error(self) -> str:
        """Why Inductor cannot compile for the CPU, if it cannot."""
        return self._pool.prepare(jobs.Prepare("cpu", (), warm_toolchain=True), {}).toolchain_error

    def _backends(self) -> list[str]:
        names: list[str] | None = self._pool.attempt(
            jobs.ListBackends(tuple(str(file.path) for file in self._files.values())), self._import_timeout_s
        )
        return names or self._pool.ask(jobs.ListBackends(()))

    @property
    def _import_timeout_s(self) -> float:
        return max(self._selection.timeout or Options().timeout_s, _LEAST_IMPORT_TIMEOUT_S)

    def _discover(self, file: WorkloadFile) -> list[str] | None:
        self._pool.prepare(jobs.Prepare(self.description.device, file.slow_imports or (), warm_toolchain=False), {})
        cap = options_for(self._selection, Options()).memory_cap_bytes
        names: list[str] | None = self._pool.attempt(jobs.Discover(str(file.path)), self._import_timeout_s, cap)
        return names

    def entries(self) -> dict[str, dict[str, Entry]]:
        return chosen_entries(self._selection, None, self.catalog, self._files, self._discover)

    def plan(self, name: str = "", explain: bool = False) -> Plan:
        plan = make_plan(self._selection, self.device, self.catalog, self._files, functools.cache(self._discover))
        return dataclasses.replace(plan, name=name, options=dataclasses.replace(plan.options, explain=explain))

    def start(
        self, store: Store, plan: Plan, name: str | None, trigger: str | None, observer: RunObserver, shard: int = 0
    ) -> Run:
        """A shard joins the run of this name, if another has started it."""
        if name and not shard:
            store.check_new_name(name)
        with self._turn(self._selection.workers, observer):
            started = provenance.now()
            pools = self.set_up(plan, plan.cells_of(shard), self._selection.workers)
            threads, compile_cores = plan.options.threads or pools[0].share.threads, self.compile_cores(plan, pools[0])
            plan.options = dataclasses.replace(plan.options, threads=threads, compile_cores=compile_cores)
            run = Run(
                name or store.free_name(started.strftime("%Y-%m-%d_%H%M%S")),
                started.isoformat(timespec="microseconds"),
                plan,
                self._environment(plan, len(pools)),
                _project(plan),
                trigger or provenance.find_trigger(),
            )
            if shard:
                run = _join(store, run)
            else:
                store.create(run)
            with store.journal(run.name, shard) as journal:
                return self._measure(store, journal, run, shard, pools, observer)

    def resume(self, store: Store, run: Run, observer: RunObserver, shard: int = 0, here: Plan | None = None) -> Run:
        """`here`: the same cells, planned afresh, with the paths that their files have on this machine."""
        workers = run.environment.threads.get("workers", 1)
        limits = Selection(timeout=self._selection.timeout, memory_cap_gb=self._selection.memory_cap_gb)
        plan = dataclasses.replace(
            run.plan,
            entries=here.entries if here else _entries_now(provenance.plan_here(run)),
            options=options_for(limits, run.plan.options),
        )
        now = dataclasses.replace(run, plan=plan, environment=self._environment(plan, workers), project=_project(plan))
        if change := first_mismatch(run, now):
            raise UserError(f"cannot resume {run.name}: {change}. Change it back, or start a new run without --resume.")
        with store.journal(run.name, shard) as journal, self._turn(workers, observer):
            return self._measure(store, journal, now, shard, self.set_up(plan, run.missing, workers), observer)

    @contextlib.contextmanager
    def _turn(self, workers: int | None, observer: RunObserver) -> Iterator[None]:
        device, asked = self.device, time.monotonic()
        indices = self._selection.device_indices or range(workers or 1)
        with turn(device, indices, observer.note):
            self._waited_s += time.monotonic() - asked
            yield

    def compile_cores(self, plan: Plan, pool: WorkerPool) -> int | None:
        """None where cells cannot run side by side, so that each has all cores."""
        size = plan.options.compile_cores or resources.usual_compile_cores(pool.share)
        if size >= resources.core_count(pool.share):
            return None
        if why := resources.why_compiles_need_all_cores(self.description):
            if plan.options.compile_cores:
                raise UserError(f"each compile has all cores, since {why}. Leave out --compile-cores.")
            return None
        return size

    def _environment(self, plan: Plan, workers: int) -> Environment:
        environment = self.description.environment
        given = {"intra_op": plan.options.threads, "compile": plan.options.compile_cores}
        chosen = {name: count for name, count in given.items() if count}
        return dataclasses.replace(environment, threads=environment.threads | chosen | {"workers": workers})

    def set_up(self, plan: Plan, waiting: Sequence[Cell], workers: int | None) -> list[WorkerPool]:
        """Refuse now what would fail every cell, and before anything is stored."""
        description, device = self.description, self.device
        if not description.device_count:
            raise UserError(
                f"torch {description.environment.torch_version} finds no {device} device here. "
                "Run `speedtrap doctor`, or pass --device cpu."
            )
        shares = resources.divide(device, description.device_count, self._selection.device_indices, workers)
        if cells := [cell for cell in waiting if not plan.skip_reason(cell)]:
            error = self._pool.prepare(preparation(plan, cells), {}).toolchain_error
            configs = [plan.configs[name] for name in {cell.config for cell in cells}]
            needs_compiler = any(config.uses_inductor and "CXX" not in config.environment for config in configs)
            if error and needs_compiler and not description.environment.toolchain.get("c++"):
                raise UserError(f"Inductor needs a C++ compiler for the CPU, and there is none. {COMPILER_ADVICE}")
            if checks := {plan.entry(cell).setup_check for cell in cells} - {""}:
                self._pool.ask(jobs.CheckSetup(tuple(sorted(checks))))
        if len(shares) == 1:
            self._pool.share = shares[0]
            return [self._pool]
        self._pool.close()
        return [self._new_pool(share, self._pool.fork_safe) for share in shares]

    def _measure(
        self, store: Store, journal: Journal, run: Run, shard: int, pools: list[WorkerPool], observer: RunObserver
    ) -> Run:
        """`run` has this machine's environment and paths."""
        cap = run.plan.options.memory_cap_bytes or resources.usable_memory() // len(pools)
        plan = dataclasses.replace(run.plan, options=dataclasses.replace(run.plan.options, memory_cap_bytes=cap))
        # Read under the journal's lock, so that two resumes cannot both take a cell.
        missing = set(store.read(run.name).missing)
        waiting = [cell for cell in plan.cells_of(shard) if cell in missing]
        observer.run_started(part_of(run, shard), waiting, len(pools))
        minutes = self._selection.time_limit_minutes
        left_s = resources.seconds_left(minutes, time.monotonic() - self._opened - self._waited_s) if minutes else None
        execution = Execution(store, journal, run, plan, observer)
        if unreached := execution.measure(waiting, pools, self._stop, left_s):
            reason = f"the time limit of {minutes:g} minutes came first"
            journal.append(*(Outcome(cell, Status.MISSING, reason) for cell in unreached))
            observer.note(f"Stopped, since {reason}. For the rest: speedtrap run --resume --name {run.name}")
        return store.read(run.name)


def _project(plan: Plan) -> Project:
    folders = (entry.folder for entries in plan.entries.values() for entry in entries.values())
    return provenance.find_project(distinct(filter(None, folders)))


def _entries_now(plan: Plan) -> dict[str, dict[str, Entry]]:
    """With the versions that users' files have by now."""
    read = functools.cache(WorkloadFile)

    def now(entry: Entry) -> Entry:
        path = None if entry.command else entry.path
        return dataclasses.replace(entry, version=read(path).entry(entry.name).version) if path else entry

    return plan.with_entries(now).entries


def _join(store: Store, own: Run) -> Run:
    """The first shard to get here freezes the plan. Cells of another environment would be blamed on the wrong thing."""
    try:
        store.create(own)
    except UserError:
        if not store.has(own.name):
            raise
    frozen = store.heading(own.name)
    if change := first_mismatch(frozen, own):
        raise UserError(
            f"this shard cannot join {own.name}: {change}. Run it where the others ran, or choose another --name."
        )
    plan = dataclasses.replace(own.plan, cells=frozen.plan.cells, shards=frozen.plan.shards)
    return dataclasses.replace(own, plan=plan)
