"""Measures cells outside any run: for comparing, confirming and bisecting. Nothing is stored."""

from __future__ import annotations

import contextlib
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
from speedtrap.runner.execute import preparation
from speedtrap.runner.resources import Share, usable_memory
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

    def __enter__(self) -> Rerunner:
        return self

    def __exit__(self, *_: object) -> None:
        self.workers.close()

    def check_device(self) -> Environment:
        """Before the first cell, unless the workers came started."""
        index = self.workers.share.device_index
        description = self.workers.describe(self.plan.cells[0].device, index)
        if description.device_count <= index:
            python, device = self.workers.python.path, self.plan.device_text
            raise UserError(f"torch in {python} finds no {device} here. Use a machine that has one.")
        return description.environment

    def start_parents(self) -> None:
        """Ahead of the first cell, which otherwise starts its own."""
        for config in self.plan.configs.values():
            with contextlib.suppress(UserError):  # Its cells will meet the same error, and report it.
                self.workers.prepare(self.preparation, config.environment)

    def restart(self) -> None:
        """Children of one parent share its address layout and hash seed, so a new sample needs a new parent."""
        (old := self.workers).close()
        self.workers = WorkerPool(old.python, old.share, threading.Event(), old.fork_safe)

    def measure(self, cell: Cell, pairing: Pairing | None = None, sharing_memory: int = 1) -> Measured:
        """`sharing_memory` is how many processes must fit in the machine at once."""
        if reason := self.plan.skip_reason(cell):
            return Measured(Outcome(cell, Status.SKIPPED, reason), "")
        cap = self.plan.options.memory_cap_bytes or usable_memory() // sharing_memory
        plan = replace(self.plan, options=replace(self.plan.options, memory_cap_bytes=cap))
        return self.workers.measure(plan, cell, self.preparation, pairing=pairing)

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
