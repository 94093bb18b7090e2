"""Measures cells outside any run: for comparing, confirming and bisecting. Nothing is stored."""

from __future__ import annotations

import contextlib
import dataclasses
import re
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

from speedtrap.core import jobs
from speedtrap.core.cell import Cell, Outcome, Status
from speedtrap.core.errors import UserError
from speedtrap.core.run import Plan
from speedtrap.core.suite import Entry
from speedtrap.envs.interpreter import Interpreter
from speedtrap.plan.selection import Source
from speedtrap.runner.execute import preparation
from speedtrap.runner.resources import Share, usable_memory
from speedtrap.runner.worker_pool import WorkerPool


def sample(plan: Plan, cells: Sequence[Cell], python: Interpreter, logs: Path | None = None) -> list[Outcome]:
    """One outcome for each cell, from a new parent process, so that two calls are independent samples."""
    plan, outcomes = _for_this_machine(plan, cells, python), []
    with _checked_bench(plan, python) as bench:
        for cell in cells:
            if reason := plan.skip_reason(cell):
                outcomes.append(Outcome(cell, Status.SKIPPED, reason))
                continue
            measured = bench.measure(plan, cell, preparation(plan, cells))
            if logs:
                measured.outcome.log = keep_log(logs, cell, measured.log)
            outcomes.append(measured.outcome)
    return outcomes


def find_guilty_pass(plan: Plan, cell: Cell, python: Interpreter, logs: Path | None = None) -> jobs.Guilt:
    """Which backend, subsystem and pass make the cell wrong or fail, by torch's compiler bisector."""
    if (method := plan.configs[cell.config].method) != "compile":
        return jobs.Guilt(reason=f"torch's compiler bisector works on torch.compile, and not on {method}")
    plan = _for_this_machine(plan, [cell], python)
    with _checked_bench(plan, python) as bench:
        guilt, log = bench.find_guilt(plan, cell, preparation(plan, [cell]))
    if logs:
        keep_log(logs, cell, log)
    return guilt


def keep_log(folder: Path, cell: Cell, log: str) -> str:
    """The path of a new file, numbered so that a later sample leaves this one alone."""
    folder.mkdir(parents=True, exist_ok=True)
    name = re.sub(r"[^A-Za-z0-9_.-]+", "-", f"{cell.workload}-{cell.config}")[:100]
    path = folder / f"{len(list(folder.iterdir())) + 1}-{name}.log"
    path.write_text(log, "utf-8")
    return str(path)


@contextlib.contextmanager
def _checked_bench(plan: Plan, python: Interpreter) -> Iterator[WorkerPool]:
    share = Share(next(iter(plan.options.device_indices), 0))
    with contextlib.closing(WorkerPool(python, share, threading.Event())) as bench:
        device = plan.cells[0].device
        description: jobs.Description = bench.ask(jobs.Describe(device, bench.share.device_index))
        if description.device_count <= bench.share.device_index:
            raise UserError(f"torch in {python.path} finds no {plan.device_text} here. Use a machine that has one.")
        bench.fork_safe = description.fork_safe
        yield bench


def _for_this_machine(plan: Plan, cells: Sequence[Cell], python: Interpreter) -> Plan:
    entries: dict[str, dict[str, Entry]] = {}
    for cell in cells:
        entries.setdefault(cell.suite, {})[cell.workload] = _located(plan.entry(cell), python)
    options = dataclasses.replace(plan.options, memory_cap_bytes=plan.options.memory_cap_bytes or usable_memory())
    return dataclasses.replace(plan, entries=entries, options=dataclasses.replace(options, explain=False))


def _located(entry: Entry, python: Interpreter) -> Entry:
    if not (source := Source.parse(entry.builder)).is_file:
        return entry
    path = python.locate(Path(source.place))
    if not path.is_file():
        raise UserError(f"{entry.name} comes from {path}, which is not there. Run this where the project is.")
    return dataclasses.replace(entry, builder=f"{path}:{source.workload}")
