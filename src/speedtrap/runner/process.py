"""One worker process: sends it jobs, and ends all that each has started."""

from __future__ import annotations

import contextlib
import pickle
import select
import signal
import socket
import subprocess
import sys
import threading
import time
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from io import FileIO
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil

from speedtrap.core import jobs
from speedtrap.core.cell import Status
from speedtrap.core.errors import UserError
from speedtrap.envs.interpreter import Interpreter
from speedtrap.runner import watchdog
from speedtrap.runner.job_watch import Host, JobLimits, JobWatch


@dataclass(frozen=True)
class JobEnding:
    answer: Any
    """The job's last answer, or None."""
    status: Status
    """What to call the job if that answer is not a final one."""
    reason: str
    was_killed: bool
    """As the kernel does when memory runs out."""
    had_keeper: bool
    """Without one, its processes cannot be told from another job's."""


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
                # So that `alive` sees a line that has not been read.
                bufsize=0,
                stderr=log,
                pass_fds=[theirs.fileno()],
                # Ctrl-C is for the runner alone, which then ends things in order.
                start_new_session=True,
            )
        self._socket, self._connection = ours, Connection(ours.dup().detach())
        self._tree = psutil.Process(self._watchdog.pid)
        self._pid = self._read_watchdog()
        self._is_spent = False
        self._exit_code: int | None = None
        self._sending = threading.Lock()

    def _read_watchdog(self) -> int:
        assert self._watchdog.stdout
        return int(self._watchdog.stdout.readline() or -1)

    @property
    def alive(self) -> bool:
        assert self._watchdog.stdout
        return not (self._is_spent or select.select([self._watchdog.stdout], [], [], 0)[0])

    def retire(self) -> None:
        self._is_spent = True

    def ask(
        self, job: jobs.Job, log: Path, limits: JobLimits, fork: bool = True, host: Host | None = None
    ) -> JobEnding:
        """Forked jobs may be asked from several threads at once."""
        answer_path = self._scratch / f"answer-{uuid.uuid4().hex}"
        pauses = FileIO(pauses_path := answer_path.with_suffix(".pauses"), "a")
        ours, theirs = socket.socketpair()
        with theirs, self._sending, contextlib.suppress(OSError):
            request = jobs.Request(job, str(log), str(answer_path), str(pauses_path), fork)
            self._connection.send_bytes(pickle.dumps(request, jobs.PICKLE_PROTOCOL))
            socket.send_fds(self._socket, [b"."], [theirs.fileno()])
        with pauses, Connection(ours.detach()) as channel:
            watch = JobWatch(channel, self._tree, self._pid, host or Host(), self._stop, pauses)
            breach = watch.until_end(log, limits, fork)
            code = self._clean_up(watch, bool(breach))
        answer = pickle.loads(answer_path.read_bytes()) if answer_path.exists() else None
        answer_path.unlink(missing_ok=True)
        pauses_path.unlink(missing_ok=True)
        if isinstance(answer, jobs.Refusal):
            raise UserError(answer.message)
        return JobEnding(
            answer,
            *(breach or (Status.CRASH, _describe_exit(code))),
            not breach and code == -signal.SIGKILL,
            bool(watch.keeper),
        )

    def _clean_up(self, watch: JobWatch, was_stopped: bool) -> int:
        """Ends all that the job started, and returns its exit code."""
        if keeper := watch.keeper:
            watchdog.kill_descendants(keeper)
            with contextlib.suppress(psutil.Error):
                keeper.kill()
            if watch.code is None and not was_stopped:
                self._kill_strays()
            return -signal.SIGKILL if watch.code is None else watch.code
        if watch.code is not None:
            watchdog.kill_descendants(self._tree, self._pid)
            return watch.code
        # The worker itself is dead or stuck, and is replaced.
        watchdog.kill_descendants(self._tree)
        with self._sending:
            if self._exit_code is None:
                self._is_spent, self._exit_code = True, self._read_watchdog()
            return self._exit_code

    def _kill_strays(self) -> None:
        """What a dead keeper leaves comes to the watchdog."""
        with contextlib.suppress(psutil.Error):
            for stray in (child for child in self._tree.children() if child.pid != self._pid):
                watchdog.kill_descendants(stray)
                with contextlib.suppress(psutil.Error):
                    stray.kill()

    def close(self) -> None:
        self._watchdog.communicate(b"goodbye")
        self._connection.close()
        self._socket.close()


def _describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with code {code} before it had finished"
    if code == -signal.SIGKILL:
        return "was killed (SIGKILL), as the kernel does when memory runs out"
    return f"died of signal {-code} ({signal.strsignal(-code)})"
