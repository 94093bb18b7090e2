"""The worker processes of one share of the machine. Several threads may each measure a cell in them."""

from __future__ import annotations

import contextlib
import dataclasses
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from speedtrap.core import jobs
from speedtrap.core.cell import Cell, Outcome, Status
from speedtrap.core.errors import UserError
from speedtrap.core.jobs import Phase, Progress
from speedtrap.core.run import Plan
from speedtrap.core.secrets import scrubbed_outcome, without_secrets
from speedtrap.envs.interpreter import Interpreter
from speedtrap.runner import logs, resources
from speedtrap.runner.job_watch import Host, JobLimits
from speedtrap.runner.process import JobEnding, WorkerProcess
from speedtrap.runner.resources import Share, usable_memory

# Starting torch and probing the toolchain is not a cell's work, so a cell's deadline does not apply to it.
_SET_UP_TIMEOUT_S = 1800
# More than the compiler bisector's five backends, ten subsystems and one binary search.
_MOST_TRIALS = 40
_GENERATED_CODE = {".py", ".cpp", ".cu"}


@dataclasses.dataclass
class Measured:
    outcome: Outcome
    log: str
    before_compiling: bool = False
    """It ended before its config made any difference."""


@dataclasses.dataclass(frozen=True)
class Pairing:
    """How a cell is measured again: with a cache that is kept, and in turns with one on another pool."""

    pipes: Path | None = None
    cache: Path | None = None
    waited_s: Callable[[], float] | None = None
    host: Host | None = None


class WorkerPool:
    def __init__(self, python: Interpreter, share: Share, stop: threading.Event, fork_safe: bool = True) -> None:
        self.python, self.share, self.stop, self.fork_safe = python, share, stop, fork_safe
        self._scratch = Path(tempfile.mkdtemp(prefix="speedtrap-"))
        # One for each distinct environment, since torch reads many variables only when it is imported.
        self._workers: dict[tuple[tuple[str, str], ...], WorkerProcess] = {}
        self._prepared: dict[WorkerProcess, tuple[jobs.Prepare, jobs.Prepared]] = {}
        self._starting = threading.RLock()

    def close(self) -> None:
        while self._workers:
            self._workers.popitem()[1].close()
        shutil.rmtree(self._scratch, ignore_errors=True)

    def _worker(self, variables: Mapping[str, str]) -> WorkerProcess:
        key = tuple(sorted(variables.items()))
        with self._starting:
            if key in self._workers and not self._workers[key].alive:
                self._workers.pop(key).close()
            if key not in self._workers:
                self._workers[key] = WorkerProcess(self.python, variables, self.share.cores, self._scratch, self.stop)
            return self._workers[key]

    def _run(
        self, worker: WorkerProcess, job: jobs.Job, log: Path, limits: JobLimits, host: Host | None = None
    ) -> JobEnding:
        """In a child of the worker, or, where forking is unsafe, in the worker itself, which is then spent."""
        ending = worker.ask(job, log, limits, self.fork_safe, host)
        if not self.fork_safe:
            worker.retire()
        return ending

    def _attempt(
        self, job: jobs.Job, timeout_s: float = _SET_UP_TIMEOUT_S, memory_bytes: int | None = None
    ) -> JobEnding:
        limits = JobLimits(timeout_s, memory_bytes or usable_memory())
        return self._run(self._worker({}), job, self._scratch / "set-up.log", limits)

    def attempt(self, job: jobs.Job, timeout_s: float = _SET_UP_TIMEOUT_S, memory_bytes: int | None = None) -> Any:
        """The answer to a job that runs users' code, or None if that failed."""
        return self._attempt(job, timeout_s, memory_bytes).answer

    def ask(self, job: jobs.Job) -> Any:
        if (answer := self.attempt(job)) is None:
            raise self._failed_to_start()
        return answer

    def describe(self, device: str | None, index: int = 0) -> jobs.Description:
        ending = self._attempt(jobs.Describe(device, index))
        if ending.answer is None:
            raise self._failed_to_start()
        description: jobs.Description = ending.answer
        self.fork_safe = description.fork_safe
        return dataclasses.replace(description, is_shareable=description.is_shareable and ending.had_keeper)

    def _failed_to_start(self) -> UserError:
        output = [
            logs.read(path) for path in (*sorted(self._scratch.glob("worker-*.log")), self._scratch / "set-up.log")
        ]
        return self.python.does_not_start("".join(output))

    def prepare(self, job: jobs.Prepare, variables: Mapping[str, str]) -> jobs.Prepared:
        with self._starting:
            worker = self._worker(variables)
            if worker not in self._prepared or self._prepared[worker][0] != job:
                limits = JobLimits(_SET_UP_TIMEOUT_S, usable_memory())
                prepared = worker.ask(job, self._scratch / "set-up.log", limits, fork=False).answer
                if prepared is None:
                    raise self._failed_to_start()
                self._prepared[worker] = job, prepared
                self.fork_safe &= prepared.fork_safe
            return self._prepared[worker][1]

    def can_overlap(self, job: jobs.Prepare, environments: Iterable[Mapping[str, str]]) -> bool:
        """Whether cells can run at once. Every worker starts now, while the device is free for its probes."""
        answers = []
        for variables in environments:
            with contextlib.suppress(UserError):  # Its cells will meet the same error, and report it.
                answers.append(self.prepare(job, variables).is_shareable)
        return self.fork_safe and all(answers)

    @contextlib.contextmanager
    def folder(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(dir=self._scratch, ignore_cleanup_errors=True) as path:
            yield Path(path)

    def _job(
        self, plan: Plan, cell: Cell, folder: Path, references: Path | None = None, explain_dir: Path | None = None
    ) -> jobs.Measure:
        return jobs.Measure(
            cell,
            plan.entry(cell),
            plan.configs[cell.config],
            plan.options,
            cache_dir=str(folder / "cache"),
            temporary_dir=str(folder),
            references_dir=str(references) if references else None,
            worker_dir=str(self._scratch),
            explain_dir=str(explain_dir or folder / "explain"),
            device_index=self.share.device_index,
        )

    def bisect_compiler(self, plan: Plan, cell: Cell, preparation: jobs.Prepare) -> tuple[jobs.CompilerFault, str]:
        """The answer, and the search's log."""
        variables = plan.configs[cell.config].environment
        self.prepare(preparation, variables)
        if not self.fork_safe:
            return jobs.CompilerFault(
                reason="the search forks for each trial, which is not safe on this device or system"
            ), ""
        limits = JobLimits(_MOST_TRIALS * plan.options.timeout_s, plan.options.memory_cap_bytes or usable_memory())
        with self.folder() as folder:
            job = jobs.BisectCompiler(self._job(plan, cell, folder))
            ending = self._run(self._worker(variables), job, folder / "log", limits)
            return ending.answer or jobs.CompilerFault(reason=f"the search {ending.reason}"), logs.read(folder / "log")

    def check(
        self, plan: Plan, cell: Cell, preparation: jobs.Prepare, cache: Path, graphs: Path | None = None
    ) -> Outcome:
        """Compile and check, and time nothing. The cache need not be empty."""
        with self.folder() as folder:
            changes: dict[str, Any] = {"timed": False, "cache_dir": str(cache), "graphs_dir": graphs and str(graphs)}
            job = dataclasses.replace(self._job(plan, cell, folder), **changes)
            return scrubbed_outcome(self._outcome_of(job, preparation, folder / "log")[0])

    def measure(
        self,
        plan: Plan,
        cell: Cell,
        preparation: jobs.Prepare,
        references: Path | None = None,
        explain_dir: Path | None = None,
        pairing: Pairing | None = None,
        host: Host | None = None,
    ) -> Measured:
        """`host` says which cores it has, and when."""
        if not (host := host or (pairing.host if pairing else None)):
            host = Host()
            size = plan.options.compile_cores
            slots = resources.compile_slots(self.share, size) if size else []
            host.first_cores = resources.idlest(slots) if slots else ()
        with self.folder() as folder:
            log, job = folder / "log", self._job(plan, cell, folder, references, explain_dir)
            job = dataclasses.replace(job, compile_cores=host.first_cores)
            if pairing:
                turns_dir = str(pairing.pipes) if pairing.pipes else None
                job = dataclasses.replace(job, turns_dir=turns_dir, cache_dir=str(pairing.cache or job.cache_dir))
            outcome, phase = self._outcome_of(job, preparation, log, pairing, host)
            if plan.options.warm_compile and not outcome.status.failed and "compile_s" in outcome.metrics:
                warm, _ = self._outcome_of(dataclasses.replace(job, warm_after=outcome), preparation, log, None, host)
                if warm.status.failed:
                    # Code that works when compiled and fails when loaded from the cache is broken for its users.
                    warm.reason = f"from the warm cache: {warm.reason}"
                outcome = warm
            if plan.options.explain:
                _copy_generated_code(Path(job.cache_dir), Path(job.explain_dir, "code"))
                _copy_trace(Path(job.temporary_dir, jobs.TRACE), Path(job.explain_dir, jobs.TRACE))
            if not outcome.ran:
                # The speed of a wrong answer is not a result.
                outcome.samples, outcome.intervals = {}, {}
                outcome.metrics = {name: value for name, value in outcome.metrics.items() if name == "graph_breaks"}
            before_compiling = outcome.status.failed and phase in (Phase.LOAD, Phase.EAGER)
            return Measured(scrubbed_outcome(outcome), logs.read(log), before_compiling)

    def _outcome_of(
        self,
        job: jobs.Measure,
        preparation: jobs.Prepare,
        log: Path,
        pairing: Pairing | None = None,
        host: Host | None = None,
    ) -> tuple[Outcome, Phase]:
        """The outcome, and the phase in which it was settled."""
        assert job.options.memory_cap_bytes
        variables = job.config.environment
        try:
            self.prepare(preparation, variables)
        except UserError as error:
            return Outcome(job.cell, Status.CRASH, str(error)), Phase.TOOLCHAIN
        limits = JobLimits(job.options.timeout_s, job.options.memory_cap_bytes, pairing.waited_s if pairing else None)
        ending = self._run(self._worker(variables), job, log, limits, host)
        progress: Progress = ending.answer or Progress(Phase.TOOLCHAIN, Outcome(job.cell, Status.MISSING))
        if progress.phase is Phase.DONE:
            return progress.outcome, progress.last_phase or Phase.DONE
        progress.outcome.status = ending.status
        if ending.was_killed and host:
            host.crowded_out()
        progress.outcome.reason = f"{ending.reason}, in the {progress.phase.value} phase"
        return progress.outcome, progress.phase


def _copy_generated_code(cache: Path, folder: Path) -> None:
    """The private cache holds this cell's code and nothing else."""
    for source in cache.rglob("*"):
        if source.suffix in _GENERATED_CODE:
            folder.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, folder / source.name)


def _copy_trace(written: Path, folder: Path) -> None:
    """It quotes variables of the environment, and values of the workload's."""
    for trace in written.glob("*.log"):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / trace.name).write_text(without_secrets(trace.read_text("utf-8", "replace")), "utf-8")
