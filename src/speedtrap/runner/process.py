"""One worker process: sends it jobs, and enforces each one's deadline and memory cap."""

from __future__ import annotations

import contextlib
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil

from speedtrap.core import jobs
from speedtrap.core.cell import Status
from speedtrap.core.errors import UserError
from speedtrap.core.metrics import format_bytes
from speedtrap.envs.interpreter import Interpreter
from speedtrap.runner import logs, watchdog

# A process fills a few hundred MB in this time, which is how far past its cap it can get.
_POLL_S = 0.05
# Listing the tree reads every process's status, so it is done less often, on cores that are being timed.
_RELIST_S = 1.0


class Stopped(Exception):
    """The run was interrupted."""


@dataclass(frozen=True)
class JobLimits:
    timeout_s: float
    memory_bytes: int
    excused_s: Callable[[], float] | None = None
    """How long the job has been kept waiting, which does not count against its deadline."""


@dataclass(frozen=True)
class JobEnding:
    answer: Any
    """The job's last answer, or None."""
    status: Status
    """What to call the job if that answer is not a final one."""
    reason: str


class WorkerProcess:
    def __init__(
        self,
        python: Interpreter,
        variables: Mapping[str, str],
        cores: Sequence[int],
        scratch: Path,
        stop: threading.Event,
    ) -> None:
        self._scratch, self._stop = scratch, stop
        self.start_log = scratch / f"worker-{time.time_ns()}.log"
        ours, theirs = socket.socketpair()
        descriptor = str(theirs.fileno())
        command = [sys.executable, watchdog.__file__, str(scratch), ",".join(map(str, cores)), descriptor]
        with theirs, self.start_log.open("ab") as log:
            self._watchdog = subprocess.Popen(
                [*command, *python.command("server", descriptor)],
                env=python.variables() | {"SPEEDTRAP_SCRATCH_DIR": str(scratch), **variables},
                cwd=python.working_folder,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                pass_fds=[theirs.fileno()],
                # Ctrl-C is for the runner alone, which then ends things in order.
                start_new_session=True,
            )
        self._connection = Connection(ours.detach())
        self._tree = psutil.Process(self._watchdog.pid)
        self._pid = self._read_watchdog()
        self.alive = True

    def _read_watchdog(self) -> int:
        assert self._watchdog.stdout
        return int(self._watchdog.stdout.readline() or -1)

    def ask(self, job: jobs.Job, log: Path, limits: JobLimits, fork: bool = True) -> JobEnding:
        answer_path = self._scratch / "answer"
        answer_path.unlink(missing_ok=True)
        request = jobs.Request(job, str(log), str(answer_path), fork)
        spare = self._pid if fork else None
        breach = code = None
        with contextlib.suppress(EOFError, ConnectionError):
            self._connection.send_bytes(pickle.dumps(request, jobs.PICKLE_PROTOCOL))
            breach = self._watch(log, limits, spare)
            if breach:
                watchdog.kill_descendants(self._tree, spare)
            # A worker that is itself stuck is replaced.
            code = int(self._connection.recv_bytes()) if self._connection.poll(5) else None
        if code is None:
            watchdog.kill_descendants(self._tree)
            self.alive, code = False, self._read_watchdog()
        watchdog.kill_descendants(self._tree, self._pid)
        answer = pickle.loads(answer_path.read_bytes()) if answer_path.exists() else None
        if isinstance(answer, jobs.Refusal):
            raise UserError(answer.message)
        return JobEnding(answer, *(breach or (Status.CRASH, _describe_exit(code))))

    def _watch(self, log: Path, limits: JobLimits, spare: int | None) -> tuple[Status, str] | None:
        """Wait for the job's end. Returns the limit that it broke first, if any."""
        start = listed = time.monotonic()
        processes: list[psutil.Process] = []
        while not self._connection.poll(_POLL_S):
            now = time.monotonic()
            if self._stop.is_set():
                raise Stopped
            if not processes or now - listed > _RELIST_S:
                processes, listed = watchdog.living_descendants(self._tree, spare), now
                logs.trim(log)
            if _exceeds(processes, limits.memory_bytes):
                return Status.OOM, f"went past the memory cap of {format_bytes(limits.memory_bytes)}"
            if now - start - (limits.excused_s() if limits.excused_s else 0) > limits.timeout_s:
                _ask_for_stack(self._pid, forked=spare is not None)
                return Status.TIMEOUT, f"still running after {limits.timeout_s:g} s"
        return None

    def close(self) -> None:
        self._watchdog.communicate(b"goodbye")
        self._connection.close()


def _exceeds(processes: list[psutil.Process], cap: int) -> bool:
    """Resident sizes are cheap but count shared pages in each process, so a breach is confirmed by the true shares."""
    resident = shares = 0
    for process in processes:
        with contextlib.suppress(psutil.Error):
            resident += process.memory_info().rss
    if resident <= cap:
        return False
    for process in processes:
        with contextlib.suppress(psutil.Error):
            memory = process.memory_full_info()
            shares += getattr(memory, "pss", memory.uss)
    return shares > cap


def _ask_for_stack(worker_pid: int, forked: bool) -> None:
    with contextlib.suppress(psutil.Error):
        worker = psutil.Process(worker_pid)
        for process in worker.children() if forked else [worker]:
            process.send_signal(signal.SIGUSR1)
        time.sleep(0.1)


def _describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with code {code} before it had finished"
    if code == -signal.SIGKILL:
        return "was killed (SIGKILL), as the kernel does when memory runs out"
    return f"died of signal {-code} ({signal.strsignal(-code)})"
