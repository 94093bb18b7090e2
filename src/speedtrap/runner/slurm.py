"""Measures a plan's shards as a Slurm job array, on a store that the nodes share with us."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import math
import os
import re
import shutil
import signal
import subprocess
import time
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING

from speedtrap.core.cell import Cell, Status
from speedtrap.core.errors import UserError
from speedtrap.core.run import Run
from speedtrap.core.text import plural
from speedtrap.plan.named import Slurm
from speedtrap.plan.shards import Shard
from speedtrap.runner import provenance
from speedtrap.runner.execute import RunObserver
from speedtrap.runner.launch import RunRequest, launch
from speedtrap.runner.resources import JOB_STARTED
from speedtrap.store import Store
from speedtrap.store.files import as_name, check_name

if TYPE_CHECKING:
    from submitit import Job, SlurmExecutor

_DEFAULT_MINUTES = 720
_MOST_ATTEMPTS = 3
# The controller serves the whole cluster, so it is asked less often the longer the run takes.
_LEAST_POLL_S, _MOST_POLL_S = 0.5, 30
_MOST_SILENCE_S = 1800
_DEFAULTS_OF_COMMANDS = ("SQUEUE_", "SCANCEL_", "SINFO_")


def _slurm(*command: str) -> str:
    # A user's defaults, such as SQUEUE_PARTITION, would hide our jobs, and we would take them for killed.
    variables = {name: value for name, value in os.environ.items() if not name.startswith(_DEFAULTS_OF_COMMANDS)}
    result = subprocess.run(
        command, env=variables, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
    )
    if result.returncode:
        raise UserError(f"{command[0]} failed: {result.stderr.strip() or result.stdout.strip()}")
    return result.stdout


def _pause(start: float) -> None:
    time.sleep(min(_LEAST_POLL_S + (time.monotonic() - start) / 50, _MOST_POLL_S))


def _measure_shard(store_path: Path, request: RunRequest) -> str:
    """Runs on a node, as often as Slurm starts it. Returns why it was refused, if it was."""
    # submitit would ignore the first and requeue on the second. We keep to the time limit ourselves, and a
    # pre-empted shard should end at once: its finished cells are on disk.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    os.environ[JOB_STARTED] = str(int(time.time()))
    try:
        launch(Store(store_path, may_be_absent=True), request, RunObserver())
    except UserError as error:
        return str(error)
    return ""


def _check_partition(request: RunRequest, slurm: Slurm, minutes: int) -> None:
    """Many clusters accept a job that asks for too long, and leave it pending for ever."""
    listed = _slurm("sinfo", "--all", "--noheader", "--format=%P %l").splitlines()
    limits = dict(line.split()[:2] for line in listed)
    wanted = slurm.partition.split(",") if slurm.partition else [name for name in limits if name.endswith("*")]
    limits = {name.rstrip("*"): limit for name, limit in limits.items()}
    for name in (partition.rstrip("*") for partition in wanted):
        if name not in limits:
            problem = f"this cluster has no partition {name!r}. Choose from: {', '.join(limits)}."
            raise request.settings.mistake(problem, "plans", request.plan_name, "slurm", key="partition")
        if most := re.fullmatch(r"(?:(?:(\d+)-)?(\d+):)?(\d+):\d+", limits[name]):
            days, hours, rest = (int(part or 0) for part in most.groups())
            if minutes > (allowed := (days * 24 + hours) * 60 + rest):
                problem = (
                    f"the time limit of {minutes} minutes is more than the partition {name} gives: {allowed}. "
                    "Lower time_limit_minutes or --time-limit, and add shards."
                )
                raise request.settings.mistake(problem, "plans", request.plan_name, key="time_limit_minutes")


def _job_name(store: Store, run: str) -> str:
    """Jobs are awaited and cancelled by name, and two projects on one schedule give their runs the same name."""
    return f"speedtrap-{run}-{hashlib.sha256(os.fsencode(store.path.resolve())).hexdigest()[:6]}"


def _executor(store: Store, name: str, slurm: Slurm, minutes: int) -> SlurmExecutor:
    import submitit

    executor = submitit.SlurmExecutor(store.path / "slurm" / as_name(name))
    options = {"requeue": True} | slurm.options
    wanted = {
        "partition": slurm.partition,
        "gres": slurm.gpus and f"gpu:{slurm.gpus}",
        "cpus_per_task": slurm.cpus,
        "mem": slurm.memory_gb and f"{round(slurm.memory_gb * 1024)}M",
        # Since Slurm 22.05, srun does not always take this from the job.
        "srun_args": slurm.cpus and [f"--cpus-per-task={slurm.cpus}"],
    }
    executor.update_parameters(
        job_name=_job_name(store, name),
        time=minutes,
        wckey=None,
        stderr_to_stdout=True,
        additional_parameters={name: value for name, value in options.items() if value is not False},
        **{key: value for key, value in wanted.items() if value},
    )
    return executor


class _Array:
    """The shards that are in Slurm's hands."""

    def __init__(self, store: Store, request: RunRequest, executor: SlurmExecutor, observer: RunObserver) -> None:
        self._store, self._request, self._executor, self._observer = store, request, executor, observer
        self._name = str(request.name)
        self._ours = (f"--user={os.getuid()}", f"--name={_job_name(store, self._name)}")
        self._jobs: dict[Shard, Job[str]] = {}
        self._attempts: Counter[Shard] = Counter()
        self._states: dict[Shard, str] = {}
        self._reported: set[Cell] | None = None
        self.problems: list[str] = []

    def submit(self, shards: Collection[Shard]) -> None:
        from submitit.core.utils import FailedJobError, FailedSubmissionError

        requests = [dataclasses.replace(self._request, shard=shard) for shard in shards]
        try:
            jobs = self._executor.map_array(_measure_shard, [self._store.path] * len(requests), requests)
        except (FailedJobError, FailedSubmissionError) as error:
            raise UserError(f"Slurm refused the job: {str(error).strip()}") from None
        self._jobs.update(zip(shards, jobs, strict=True))
        self._attempts.update(shards)
        self._observer.note(f"Submitted {plural(len(jobs), 'shard')} as Slurm job {jobs[0].job_id.partition('_')[0]}")

    def cancel(self) -> None:
        """By name, so that a job is found even if the interrupt came before sbatch had answered."""
        with contextlib.suppress(UserError):
            _slurm("scancel", *self._ours)
            self._observer.note("Cancelled the Slurm jobs")

    def _queue(self) -> dict[str, str]:
        """From squeue, since submitit's own look-up needs the accounting that some clusters lack."""
        arguments = ("--noheader", "--array", "--all", *self._ours)
        lines = (line.partition(" ") for line in _slurm("squeue", *arguments, "--format=%i %T %R").splitlines())
        return {job: state.replace(" (None)", "").replace("RUNNING", "running on").lower() for job, _, state in lines}

    def wait_for_earlier_jobs(self) -> None:
        """They go on when whoever submitted them is killed."""
        if self._queue():
            self._observer.note(f"Waiting for the jobs of {self._name} that are already in the queue")
            start = time.monotonic()
            while self._queue():
                _pause(start)

    def follow(self) -> None:
        start = heard = time.monotonic()
        while self._jobs:
            _pause(start)
            try:
                queue = self._queue()
            except UserError:
                # The jobs go on while a controller restarts.
                if time.monotonic() - heard > _MOST_SILENCE_S:
                    raise
                continue
            heard = time.monotonic()
            self._show_progress()
            for shard, job in list(self._jobs.items()):
                if (state := queue.get(job.job_id)) is None:
                    self._ended(shard)
                elif self._states.get(shard) != state:
                    self._states[shard] = state
                    self._observer.note(f"Shard {shard} (job {job.job_id}): {state}")

    def _ended(self, shard: Shard) -> None:
        job = self._jobs.pop(shard)
        if job.paths.result_pickle.exists():
            from submitit.core.utils import pickle_load

            ending, problem = pickle_load(job.paths.result_pickle)
            problem = problem if ending == "success" else f"it failed. Its log is {job.paths.stdout}"
        elif "JobState=CANCELLED" in _record_of(job):
            problem = "its job was cancelled."
        elif self._attempts[shard] < _MOST_ATTEMPTS:
            self._observer.note(f"Shard {shard} was killed, and is queued again")
            self.submit([shard])
            return
        else:
            problem = f"it died {_MOST_ATTEMPTS} times. Check that the nodes see the store, and {job.paths.stdout}"
        if problem:
            self.problems.append(f"shard {shard}: {problem}")
            self._observer.note(f"Shard {shard} is lost: {problem}")

    def _show_progress(self) -> None:
        if not self._store.has(self._name):
            return
        run = self._store.read(self._name)
        if self._reported is None:
            self._reported = set()
            self._observer.run_started(run, run.plan.cells, run.plan.shard_count)
        for outcome in run.outcomes:
            if outcome.status is not Status.MISSING and outcome.cell not in self._reported:
                self._reported.add(outcome.cell)
                self._observer.cell_finished(outcome)


def _record_of(job: Job[str]) -> str:
    with contextlib.suppress(UserError):
        return _slurm("scontrol", "show", "job", job.job_id)
    return ""


def _shards_to_run(store: Store, request: RunRequest) -> list[Shard]:
    if request.shard:
        return [request.shard]
    if not request.name or not store.has(request.name):
        return [Shard(number + 1, request.named_plan.shards) for number in range(request.named_plan.shards)]
    run = store.read(request.name)
    if not run.plan.shard_count:
        raise UserError(f"run {run.name!r} exists, and has no shards. Choose another --name, or pass --no-slurm.")
    missing = set(run.missing)
    numbers = {number for cell, number in zip(run.plan.cells, run.plan.shards, strict=True) if cell in missing}
    return [Shard(number, run.plan.shard_count) for number in sorted(numbers)]


def launch_on_slurm(store: Store, request: RunRequest, observer: RunObserver) -> Run:
    """The first shard to start freezes the plan, since this machine may have no device. A stored run is finished."""
    try:
        import submitit  # noqa: F401
    except ImportError:
        raise UserError("Slurm needs submitit. Run `pip install submitit`, or pass --no-slurm.") from None
    if not shutil.which("sbatch"):
        raise UserError("there is no sbatch here. Run this on a login node of the cluster, or pass --no-slurm.")
    slurm, limit = request.named_plan.slurm or Slurm(), request.selection.time_limit_minutes or _DEFAULT_MINUTES
    _check_partition(request, slurm, minutes := math.ceil(limit))
    check_name(name := request.name or store.free_name(f"{provenance.now():%Y-%m-%d_%H%M%S}"))
    store.prepare()
    request = dataclasses.replace(
        request,
        name=name,
        trigger=request.trigger or provenance.find_trigger(),
        overrides=dataclasses.replace(request.overrides, time_limit_minutes=limit),
    )
    array = _Array(store, request, _executor(store, name, slurm, minutes), observer)
    try:
        array.wait_for_earlier_jobs()
        if shards := _shards_to_run(store, request):
            array.submit(shards)
        array.follow()
    except KeyboardInterrupt:
        array.cancel()
        raise
    if not store.has(name):
        raise UserError(f"no shard could start. The first to end was {array.problems[0]}")
    return store.read(name)
