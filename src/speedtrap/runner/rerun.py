"""Measures cells outside any run: for comparing, confirming and bisecting. Nothing is stored."""

from __future__ import annotations

import contextlib
import copy
import threading
from dataclasses import replace
from pathlib import Path

from speedtrap.core import jobs
from speedtrap.core.cell import Cell, Outcome, Status
from speedtrap.core.environment import Environment
from speedtrap.core.errors import UserError
from speedtrap.core.run import Plan
from speedtrap.core.suite import Entry
from speedtrap.envs import script_checkouts
from speedtrap.envs.checkouts import Repository
from speedtrap.envs.interpreter import Interpreter
from speedtrap.runner.code_cache import CodeCache
from speedtrap.runner.execute import preparation
from speedtrap.runner.resources import Share, compile_slots, usable_memory, why_compiles_need_all_cores
from speedtrap.runner.worker_pool import Measured, Pairing, WorkerPool


class Rerunner:
    """Measures a plan's cells in one Python. Cells are independent samples only if it is restarted between them."""

    def __init__(self, plan: Plan, python: Interpreter, started: WorkerPool | None = None) -> None:
        """`started` has been set up for this plan, which saves starting torch once more."""
        entries: dict[str, dict[str, Entry]] = {}
        for cell in plan.cells:
            entries.setdefault(cell.suite, {})[cell.workload] = _located(plan.entry(cell), python)
        configs = {cell.config: plan.configs[cell.config] for cell in plan.cells}
        self.plan = replace(plan, entries=entries, configs=configs, options=replace(plan.options, explain=False))
        self.preparation = preparation(plan, plan.cells)
        share = Share(next(iter(plan.options.device_indices), 0))
        self.workers = started or WorkerPool(python, share, threading.Event())
        self.description: jobs.Description | None = None

    def __enter__(self) -> Rerunner:
        return self

    def __exit__(self, *_: object) -> None:
        self.workers.close()

    def check_device(self) -> Environment:
        """Before the first cell, unless it is taken as checked."""
        index = self.workers.share.device_index
        description = self.workers.describe(self.plan.cells[0].device, index)
        if description.device_count <= index:
            python, device = self.workers.python.path, self.plan.device_text
            raise UserError(f"torch in {python} finds no {device} here. Use a machine that has one.")
        self.take_as_checked(description)
        return description.environment

    def take_as_checked(self, description: jobs.Description) -> None:
        self.description = description
        self.workers.fork_safe &= description.fork_safe

    def compile_slots(self) -> list[tuple[int, ...]]:
        """Empty if its compiles cannot be kept to some cores."""
        if not self.description or why_compiles_need_all_cores(self.description, self.plan.configs.values()):
            return []
        return compile_slots(size=self.plan.options.compile_cores)

    def start_parents(self) -> None:
        """Ahead of the first cell, which otherwise starts its own."""
        for config in self.plan.configs.values():
            with contextlib.suppress(UserError):  # Its cells will meet the same error, and report it.
                self.workers.prepare(self.preparation, config.environment)

    def _new_workers(self) -> WorkerPool:
        return WorkerPool(self.workers.python, self.workers.share, threading.Event(), self.workers.fork_safe)

    def restart(self) -> None:
        """Children of one parent share its address layout and hash seed, so a new sample needs a new parent."""
        self.workers.close()
        self.workers = self._new_workers()

    def another(self) -> Rerunner:
        """For the same cells, with parents of its own, so that it can measure at the same time."""
        other = copy.copy(self)
        other.workers = self._new_workers()
        return other

    def _capped(self, sharing_memory: int) -> Plan:
        cap = self.plan.options.memory_cap_bytes or usable_memory() // sharing_memory
        return replace(self.plan, options=replace(self.plan.options, memory_cap_bytes=cap))

    def measure(
        self,
        cell: Cell,
        cache: CodeCache | None = None,
        cold: bool = False,
        pairing: Pairing | None = None,
        sharing_memory: int = 1,
    ) -> Measured:
        """Unless it is `cold`, it loads the code that the cache knows. `sharing_memory` processes must fit at once."""
        if reason := self.plan.skip_reason(cell):
            return Measured(Outcome(cell, Status.SKIPPED, reason), "")
        if cache:
            pairing = replace(pairing or Pairing(), cache=(taken := cache.take(cold)))
        measured = self.workers.measure(self._capped(sharing_memory), cell, self.preparation, pairing=pairing)
        if cache:
            cache.give_back(taken, self.plan.configs[cell.config], measured.outcome)
        return measured

    def check(self, cell: Cell, cache: Path) -> Outcome:
        """Compiles and checks it, and times nothing."""
        return self.workers.check(self._capped(1), cell, self.preparation, cache)

    def bisect_compiler(self, cell: Cell) -> tuple[jobs.CompilerFault, str]:
        """Which backend, subsystem and pass make the cell wrong or fail, by torch's compiler bisector; and its log."""
        if self.plan.entry(cell).command:
            return jobs.CompilerFault(reason="torch's compiler bisector cannot be run inside a script"), ""
        if (method := self.plan.configs[cell.config].method) != "compile":
            return jobs.CompilerFault(
                reason=f"torch's compiler bisector works on torch.compile, and not on {method}"
            ), ""
        return self.workers.bisect_compiler(self.plan, cell, self.preparation)


def project_folder(plan: Plan, cell: Cell) -> Path:
    """The checkout that holds the cell's workload, else the folder that we are in."""
    if folder := plan.entry(cell).folder:
        with contextlib.suppress(UserError):
            return Repository.find(folder).root
    return Path.cwd()


def _located(entry: Entry, python: Interpreter) -> Entry:
    if not entry.path:
        return entry
    if entry.command and python.overlay:
        command = script_checkouts.command_in(python.overlay, entry.command, entry.path)
        script_checkouts.link_data(python.overlay)
        return replace(entry.moved_to(python.locate(entry.path)), arguments=entry.arguments | {"command": command})
    python.take_along(entry.path)
    if not (path := python.locate(entry.path)).exists():
        raise UserError(f"{entry.name} comes from {path}, which is not there. Run this where the project is.")
    return entry.moved_to(path)
