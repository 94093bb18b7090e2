"""Takes a run's waiting cells through the pools, and stores each outcome as it comes."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import re
import threading
import time
from collections.abc import Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from pathlib import Path

from speedtrap.core import jobs
from speedtrap.core.cell import OF_MACHINE, UNKNOWN, Cell, Outcome, Status
from speedtrap.core.groups import distinct, grouped
from speedtrap.core.run import Plan, Run
from speedtrap.runner import resources
from speedtrap.runner.scheduler import Scheduler, Task, Ticket
from speedtrap.runner.worker_pool import Measured, WorkerPool
from speedtrap.store import Journal, Store

# A scheduler ends a job by signalling all its processes, and a worker may die just before we do. That is no crash.
_CRASH_DOUBT_S = 0.5
_RECENT_RUNS = 30
_FOR_LACK_OF_MEMORY = (Status.OOM, Status.COMPILE_ERROR, Status.UNCHECKED)
_TIMED_OUT = re.compile(r"time[d ]*out", re.IGNORECASE)


class RunObserver:
    """Told of a run's progress, from one thread at a time. This one ignores it."""

    def run_started(self, run: Run, waiting: Sequence[Cell], workers: int) -> None: ...

    def note(self, text: str) -> None: ...

    def cell_started(self, cell: Cell) -> None: ...

    def cell_expects(self, cell: Cell, seconds: float) -> None:
        """It has seen its own steps, and will take at least so much of the run's time in all."""

    def cell_finished(self, outcome: Outcome) -> None: ...


def preparation(plan: Plan, cells: Sequence[Cell]) -> jobs.Prepare:
    imports = dict.fromkeys(name for cell in cells for name in plan.entry(cell).imports)
    # A script compiles in a process of its own.
    in_worker = [cell for cell in cells if not plan.entry(cell).command]
    # Another's backend may well call Inductor.
    backends = {plan.configs[cell.config].backend for cell in in_worker} - {"eager", "aot_eager"}
    needs_inductor = any(not backend.startswith("speedtrap.suites.planted.") for backend in backends)
    return jobs.Prepare(plan.cells[0].device, tuple(imports), bool(in_worker), needs_inductor)


@dataclasses.dataclass
class _Configs:
    """What the cells of one workload share."""

    left: set[Cell]
    """Those that have not had their first try."""
    references: Path | None
    cleanup: contextlib.ExitStack
    failure_of_eager: Measured | None = None
    """Eager would only hang or fail again."""
    eager_needs_machine: bool = False
    """It failed beside others."""


def _may_be_the_others_doing(measured: Measured, ticket: Ticket) -> bool:
    """Workloads may want one file or port, eager has fewer cores beside others, and suspension uses up a timeout."""
    outcome = measured.outcome
    if not ticket.had_company or not (outcome.status.failed or outcome.status is Status.UNCHECKED):
        return False
    if ticket.was_crowded_out or (outcome.status is Status.COMPILE_ERROR and _TIMED_OUT.search(outcome.reason)):
        return True
    if outcome.cell.device == "cpu":
        return measured.before_compiling and outcome.status not in (Status.OOM, Status.CRASH)
    # An accelerator's libraries report a lack of memory in many ways.
    lacked_float64 = outcome.status is Status.WRONG and "no_float64" in outcome.evidence
    return measured.before_compiling or lacked_float64 or outcome.status in _FOR_LACK_OF_MEMORY


class Execution:
    def __init__(self, store: Store, journal: Journal, run: Run, plan: Plan, observer: RunObserver) -> None:
        """`plan` is the run's own, with the limits of this attempt."""
        self._folder, self._journal, self._plan, self._observer = store.folder(run.name), journal, plan, observer
        self._numbers = {cell: number for number, cell in enumerate(plan.cells, 1)}
        self._store = store
        self._lock = threading.Lock()
        self._finished: set[Cell] = set()
        self._first_tries: dict[Cell, Measured] = {}
        # A run records one machine, and its shards may each have their own.
        self._evidence = {"host": run.environment.machine.host} if plan.shard_count else {}

    def measure(
        self, waiting: Sequence[Cell], pools: Sequence[WorkerPool], stop: threading.Event, seconds: float | None = None
    ) -> list[Cell]:
        """Returns the cells that were not finished within `seconds`."""
        runnable = []
        for cell in waiting:
            if reason := self._plan.skip_reason(cell):
                self._finish(cell, Measured(Outcome(cell, Status.SKIPPED, reason), ""))
            else:
                runnable.append(cell)
        self._preparation = preparation(self._plan, runnable)
        siblings = itertools.groupby(runnable, key=lambda cell: dataclasses.replace(cell, config=""))
        workloads = [
            alike
            for _, cells in siblings
            # A config's variables could change eager itself.
            for alike in grouped(cells, lambda cell: repr(self._plan.configs[cell.config].environment)).values()
        ]
        # A list's iterator hands each item to one thread.
        shared = iter(workloads)

        def work(pool: WorkerPool) -> None:
            size, memory = self._plan.options.compile_cores, resources.usable_memory() // len(pools)
            slots = resources.compile_slots(pool.share, size) if size else []
            environments = [self._plan.configs[name].environment for name in distinct(cell.config for cell in runnable)]
            overlaps = len(slots) > 1 and pool.can_overlap(self._preparation, environments)
            Scheduler(slots, memory, stop, overlaps).run(self._tasks(pool, cells) for cells in shared)

        with ThreadPoolExecutor(len(pools)) as threads:
            try:
                done, _ = wait([threads.submit(work, pool) for pool in pools], seconds, FIRST_EXCEPTION)
                for future in done:
                    future.result()
            finally:
                stop.set()
        for cell, first in self._first_tries.items():
            if first.outcome.status is not Status.OOM:
                first.outcome.notes.append("it ran beside other cells, and there was no time left to try it alone")
                self._finish(cell, first)
        return [cell for cell in waiting if cell not in self._finished]

    def _tasks(self, pool: WorkerPool, cells: list[Cell]) -> list[Task]:
        """Of the cells of one workload that differ only in config."""
        cleanup = contextlib.ExitStack()
        configs = _Configs(set(cells), cleanup.enter_context(pool.folder()) if len(cells) > 1 else None, cleanup)
        tasks: list[Task] = []
        for cell in cells:
            # A script is measured as it runs for its user, on all cores.
            needs_machine = bool(self._plan.entry(cell).command) or self._binds_threads(cell)
            tasks.append(
                Task(functools.partial(self._measure, pool, configs, cell), needs_machine, next(iter(tasks), None))
            )
        return tasks

    def _binds_threads(self, cell: Cell) -> bool:
        return resources.binds_threads(self._plan.configs[cell.config].environment)

    def _measure(self, pool: WorkerPool, configs: _Configs, cell: Cell, ticket: Ticket) -> None:
        if failure := configs.failure_of_eager:
            repeat = dataclasses.replace(failure.outcome, cell=cell, seconds={})
            self._finish(cell, dataclasses.replace(failure, outcome=repeat))
        elif configs.eager_needs_machine and not ticket.task.needs_machine:
            ticket.scheduler.run_again_alone(ticket)
        else:
            self._try(pool, configs, cell, ticket)
        configs.left.discard(cell)
        if not configs.left:
            configs.cleanup.close()

    def _try(self, pool: WorkerPool, configs: _Configs, cell: Cell, ticket: Ticket) -> None:
        with self._lock:
            self._observer.cell_started(cell)
        ticket.first_cores = () if self._binds_threads(cell) else ticket.first_cores
        ticket.on_expect = functools.partial(self._expect, cell)
        # What was computed beside others may have been short of memory too.
        references = configs.references if cell in configs.left else None
        start, explain_dir = time.perf_counter(), self._folder / "explain" / self._file_name(cell)
        measured = pool.measure(self._plan, cell, self._preparation, references, explain_dir, host=ticket)
        ticket.scheduler.count_time()
        spent = {"total": time.perf_counter() - start - ticket.waited_s, OF_MACHINE: ticket.machine_s}
        measured.outcome.seconds |= {name: round(seconds, 3) for name, seconds in spent.items()}
        if measured.outcome.status is Status.CRASH and pool.stop.wait(_CRASH_DOUBT_S):
            return
        if _may_be_the_others_doing(measured, ticket):
            configs.eager_needs_machine |= measured.before_compiling
            was_short_of_memory = ticket.was_crowded_out or measured.outcome.status is Status.OOM
            self._first_tries[cell] = measured
            with self._lock:
                self._observer.note(f"{cell} ended as {measured.outcome.status} beside others, and will run alone.")
            ticket.scheduler.run_again_alone(ticket, was_short_of_memory)
            return
        if (first := self._first_tries.pop(cell, None)) and first.outcome.status is not measured.outcome.status:
            told = f"a first try, beside other cells, ended as {first.outcome.status}: {first.outcome.reason}"
            measured.outcome.notes.append(told)
            measured.log = f"{first.log.rstrip()}\nspeedtrap: {told}\n{measured.log}"
        if measured.before_compiling:
            configs.failure_of_eager = measured
        self._finish(cell, measured)

    def _expect(self, cell: Cell, seconds: float) -> None:
        with self._lock:
            self._observer.cell_expects(cell, seconds)

    def _file_name(self, cell: Cell) -> str:
        return f"{self._numbers[cell]}-" + re.sub(r"[^A-Za-z0-9_.-]+", "-", f"{cell.workload}-{cell.config}")[:100]

    def _labelled(self, cell: Cell) -> Cell:
        """A script that failed before it showed its mode or dtype has those of its last run, and so its series."""
        if UNKNOWN not in (cell.mode, cell.dtype):
            return cell
        with self._lock:
            for run in reversed(self._store.runs()[-_RECENT_RUNS:]):
                for known in (result.cell for result in self._store.results(run.name)):
                    is_same = (known.suite, known.workload, known.device) == (cell.suite, cell.workload, cell.device)
                    if is_same and known.dtype != UNKNOWN:
                        return dataclasses.replace(
                            cell, mode=known.mode if cell.mode == UNKNOWN else cell.mode, dtype=known.dtype
                        )
        return cell

    def _finish(self, planned: Cell, measured: Measured) -> None:
        outcome = measured.outcome
        outcome.cell = self._labelled(outcome.cell)
        outcome.evidence |= self._evidence
        outcome.log = f"logs/{self._file_name(planned)}.log"
        path = self._folder / outcome.log
        path.parent.mkdir(exist_ok=True)
        verdict = f"speedtrap: {outcome.cell}: {outcome.status} {outcome.reason}".strip()
        path.write_text(f"{measured.log.rstrip()}\n{verdict}\n".lstrip("\n"), "utf-8")
        with self._lock:
            self._journal.append(outcome)
            self._finished.add(planned)
            self._observer.cell_finished(outcome)
