"""The whole of `speedtrap run`: plan in the environment under test, check the set-up, measure, store."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Iterator, Sequence
from datetime import datetime, timezone
from pathlib import Path

from speedtrap.core import jobs
from speedtrap.core.cell import Cell, Status
from speedtrap.core.errors import UserError
from speedtrap.core.run import Environment, Options, Plan, Project, Run
from speedtrap.core.suite import Entry
from speedtrap.plan.catalog import Catalog
from speedtrap.plan.cells import chosen_entries, make_plan, options_for, workload_files
from speedtrap.plan.selection import BUILT_IN_DEVICES, Selection, Source
from speedtrap.plan.settings import Settings
from speedtrap.plan.workload_file import WorkloadFile
from speedtrap.runner import provenance, resources
from speedtrap.runner.bench import Bench
from speedtrap.runner.execute import Execution, Observer, preparation
from speedtrap.runner.interpreter import Interpreter
from speedtrap.store import Store

COMPILER_ADVICE = "Install one (`apt install g++`, with the Python headers), or name yours in the variable CXX."
# Importing a file may be slow, and a short deadline meant for its cells should not hide their names.
_LEAST_IMPORT_TIMEOUT_S = 10


class Session:
    """Workers start when first needed, so planning built-in suites for a named device starts none."""

    def __init__(self, selection: Selection, settings: Settings, python: str | Interpreter | None = None) -> None:
        self._selection, self._python = selection, Interpreter.find(python)
        self._stop = threading.Event()
        self._benches = contextlib.ExitStack()
        self._files = workload_files(selection)
        self.catalog = Catalog(settings, self._python.plugins, self._backends)

    def __enter__(self) -> Session:
        return self

    def __exit__(self, *_: object) -> None:
        self._benches.close()

    def _new_bench(self, share: resources.Share) -> Bench:
        return self._benches.enter_context(contextlib.closing(Bench(self._python, share, self._stop)))

    @functools.cached_property
    def _bench(self) -> Bench:
        return self._new_bench(resources.Share())

    @functools.cached_property
    def description(self) -> jobs.Description:
        description: jobs.Description = self._bench.ask(
            jobs.Describe(self._selection.device_name or None, *self._selection.device_indices[:1])
        )
        self._bench.fork_safe = description.fork_safe
        return description

    @functools.cached_property
    def device(self) -> str:
        """Any other than ours is looked up in the environment under test, which refuses an unknown one."""
        named = self._selection.device_name
        return named if named in BUILT_IN_DEVICES else self.description.device

    def toolchain_error(self) -> str:
        """Why Inductor cannot compile for the CPU, if it cannot."""
        return self._bench.prepare(jobs.Prepare("cpu", (), warm_toolchain=True), {}).toolchain_error

    def _backends(self) -> list[str]:
        names: list[str] | None = self._bench.attempt(
            jobs.ListBackends(tuple(str(file.path) for file in self._files.values())), self._import_timeout_s
        )
        return names or self._bench.ask(jobs.ListBackends(()))

    @property
    def _import_timeout_s(self) -> float:
        return max(self._selection.timeout or Options().timeout_s, _LEAST_IMPORT_TIMEOUT_S)

    def _discover(self, file: WorkloadFile) -> list[str] | None:
        self._bench.prepare(jobs.Prepare(self.description.device, file.slow_imports or (), warm_toolchain=False), {})
        cap = options_for(self._selection, Options()).memory_cap_bytes
        discovery: jobs.Discovery | None = self._bench.attempt(
            jobs.Discover(str(file.path)), self._import_timeout_s, cap
        )
        return discovery.names if discovery else None

    def entries(self) -> dict[str, dict[str, Entry]]:
        return chosen_entries(self._selection, None, self.catalog, self._files, self._discover)

    def plan(self, name: str = "", explain: bool = False) -> Plan:
        plan = make_plan(self._selection, self.device, self.catalog, self._files, functools.cache(self._discover))
        return dataclasses.replace(plan, name=name, options=dataclasses.replace(plan.options, explain=explain))

    def start(self, store: Store, plan: Plan, name: str | None, trigger: str | None, observer: Observer) -> Run:
        started = datetime.now(timezone.utc)
        if name:
            store.check_new_name(name)
        benches = self.set_up(plan, plan.cells, self._selection.workers)
        plan.options = dataclasses.replace(plan.options, threads=plan.options.threads or benches[0].share.threads)
        run = Run(
            name or store.free_name(started.strftime("%Y-%m-%d_%H%M%S")),
            started.isoformat(timespec="microseconds"),
            plan,
            self._environment(plan, len(benches)),
            _project(plan),
            trigger or provenance.find_trigger(),
        )
        store.create(run)
        return self._measure(store, run, plan, benches, observer)

    def resume(self, store: Store, run: Run, observer: Observer) -> Run:
        plan, workers = run.plan, run.environment.threads.get("workers", 1)
        _refuse_changes(run, self._environment(plan, workers))
        limits = Selection(timeout=self._selection.timeout, memory_cap_gb=self._selection.memory_cap_gb)
        plan = dataclasses.replace(plan, options=options_for(limits, plan.options))
        waiting = [outcome.cell for outcome in run.outcomes if outcome.status is Status.MISSING]
        return self._measure(store, run, plan, self.set_up(plan, waiting, workers), observer)

    def _environment(self, plan: Plan, workers: int) -> Environment:
        environment = self.description.environment
        chosen = {"intra_op": plan.options.threads} if plan.options.threads else {}
        return dataclasses.replace(environment, threads=environment.threads | chosen | {"workers": workers})

    def set_up(self, plan: Plan, waiting: Sequence[Cell], workers: int | None) -> list[Bench]:
        """Refuse now what would fail every cell, and before anything is stored."""
        description, device = self.description, self.device
        if not description.device_count:
            raise UserError(
                f"torch {description.environment.torch_version} finds no {device} device here. "
                "Run `speedtrap doctor`, or pass --device cpu."
            )
        shares = resources.divide(device, description.device_count, self._selection.device_indices, workers)
        if cells := [cell for cell in waiting if not plan.skip_reason(cell)]:
            error = self._bench.prepare(preparation(plan, cells), {}).toolchain_error
            configs = [plan.configs[name] for name in {cell.config for cell in cells}]
            needs_compiler = any(config.uses_inductor and "CXX" not in config.environment for config in configs)
            if error and needs_compiler and not description.environment.toolchain.get("c++"):
                raise UserError(f"Inductor needs a C++ compiler for the CPU, and there is none. {COMPILER_ADVICE}")
            if checks := {plan.entry(cell).setup_check for cell in cells} - {""}:
                self._bench.ask(jobs.CheckSetup(tuple(sorted(checks))))
        if len(shares) == 1:
            self._bench.share = shares[0]
            return [self._bench]
        self._bench.close()
        benches = [self._new_bench(share) for share in shares]
        for bench in benches:
            bench.fork_safe = self._bench.fork_safe
        return benches

    def _measure(self, store: Store, run: Run, plan: Plan, benches: list[Bench], observer: Observer) -> Run:
        cap = plan.options.memory_cap_bytes or resources.usable_memory() // len(benches)
        plan = dataclasses.replace(plan, options=dataclasses.replace(plan.options, memory_cap_bytes=cap))
        with store.journal(run.name) as journal:
            # Read under the journal's lock, so that two resumes cannot both take a cell.
            waiting = [outcome.cell for outcome in store.read(run.name).outcomes if outcome.status is Status.MISSING]
            observer.run_started(run, waiting, len(benches))
            Execution(store, journal, run, plan, observer).measure(waiting, benches, self._stop)
        return store.read(run.name)


def _file_entries(plan: Plan) -> Iterator[tuple[Path, str, str]]:
    """The path, name and version of each workload that comes from a user's file."""
    for entries in plan.entries.values():
        for entry in entries.values():
            if (source := Source.parse(entry.builder)).is_file:
                yield Path(source.place), entry.name, entry.version


def _project(plan: Plan) -> Project:
    return provenance.find_project(list(dict.fromkeys(path for path, _, _ in _file_entries(plan))))


def _refuse_changes(run: Run, now: Environment) -> None:
    """A run is one plan in one environment; cells measured in another would be blamed on the wrong thing."""
    then, read = run.environment, functools.cache(WorkloadFile)
    facts = {
        "the torch commit": (then.torch_commit, now.torch_commit),
        "the processor": (then.machine.cpu, now.machine.cpu),
        "the accelerator": (then.machine.accelerator, now.machine.accelerator),
        "the thread settings": (then.threads, now.threads),
        "the variables": (then.variables, now.variables),
        "the project's commit": (run.project.commit, _project(run.plan).commit),
        **{f"the package {name}": (version, now.packages.get(name)) for name, version in then.packages.items()},
        **{
            f"the code of {name}": (version, read(path).entry(name).version)
            for path, name, version in _file_entries(run.plan)
        },
    }
    for what, (before, after) in facts.items():
        if before != after:
            raise UserError(
                f"cannot resume {run.name}: {what} changed from {before or 'none'} to {after or 'none'}. "
                "Change it back, or start a new run without --resume."
            )
