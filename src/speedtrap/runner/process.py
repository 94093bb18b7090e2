"""One worker process: sends it jobs, and enforces each one's deadline and memory cap."""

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
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.reduction import send_handle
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


class Host:
    """Answers what a running job asks. This one has no other job to consider."""

    first_cores: tuple[int, ...] = ()
    """Empty for all of them."""

    def serve(self, ask: jobs.Ask, suspend: Callable[[], None]) -> object:
        if isinstance(ask, jobs.Gather):
            return 0, [ask.value]
        return self.first_cores if isinstance(ask, jobs.WantCores) else None

    def room_for(self, memory_bytes: int) -> int | None:
        """Told how much the job holds. Returns what the others leave it, if there are any."""
        return None

    def crowded_out(self) -> None: ...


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
        self._connection = Connection(ours.detach())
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
        ours, theirs = socket.socketpair()
        with theirs, self._sending, contextlib.suppress(OSError):
            request = jobs.Request(job, str(log), str(answer_path), fork)
            self._connection.send_bytes(pickle.dumps(request, jobs.PICKLE_PROTOCOL))
            send_handle(self._connection, theirs.fileno(), self._pid)
        with Connection(ours.detach()) as channel:
            watch = _JobWatch(channel, self._tree, self._pid, host or Host(), self._stop)
            breach = watch.until_end(log, limits)
            code = self._clean_up(watch, bool(breach))
        answer = pickle.loads(answer_path.read_bytes()) if answer_path.exists() else None
        answer_path.unlink(missing_ok=True)
        if isinstance(answer, jobs.Refusal):
            raise UserError(answer.message)
        return JobEnding(answer, *(breach or (Status.CRASH, _describe_exit(code))))

    def _clean_up(self, watch: _JobWatch, was_stopped: bool) -> int:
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


class _JobWatch:
    def __init__(
        self, channel: Connection, tree: psutil.Process, worker_pid: int, host: Host, stop: threading.Event
    ) -> None:
        self._channel, self._tree, self._worker_pid, self._host, self._stop = channel, tree, worker_pid, host, stop
        self.keeper: psutil.Process | None = None
        """The process above a forked job."""
        self.code: int | None = None
        self._processes: list[psutil.Process] = []
        self._listed = self._waited_s = 0.0

    def until_end(self, log: Path, limits: JobLimits) -> tuple[Status, str] | None:
        """Returns the limit that the job broke first, if any."""
        start = checked = time.monotonic()
        while self.code is None:
            if self._channel.poll(_POLL_S) and not self._receive():
                break
            if self._stop.is_set():
                raise Stopped
            if self.code is not None or (now := time.monotonic()) - checked < _POLL_S:
                continue
            checked = now
            if not self._processes or now - self._listed > _RELIST_S:
                if self.keeper and not watchdog.is_living(self.keeper):
                    break
                self._list_processes()
                logs.trim(log)
            if breach := self._memory_breach(limits.memory_bytes):
                return breach
            if now - start - self._waited_s - (limits.excused_s() if limits.excused_s else 0) > limits.timeout_s:
                self._ask_for_stack()
                return Status.TIMEOUT, f"still running after {limits.timeout_s:g} s"
        return None

    def _list_processes(self) -> None:
        self._processes, self._listed = watchdog.living_descendants(self.keeper or self._tree), time.monotonic()

    def _receive(self) -> bool:
        """False once nobody is left at the other end."""
        try:
            message = pickle.loads(self._channel.recv_bytes())
        except (EOFError, OSError):
            return False
        if isinstance(message, jobs.Exited):
            self.code = message.code
        elif isinstance(message, jobs.Started):
            # A Python inside a container reports a number that is some other process's out here.
            with contextlib.suppress(psutil.Error):
                if self._tree in (keeper := psutil.Process(message.pid)).parents():
                    self.keeper, self._processes = keeper, []
        else:
            self._serve(message)
        return True

    def _serve(self, ask: jobs.Ask) -> None:
        """A job that waits is suspended: idle OpenMP threads spin, and a workload may have threads of its own."""
        start, suspended = time.monotonic(), list[psutil.Process]()

        def suspend() -> None:
            if not self._processes or not isinstance(ask, jobs.Gather | jobs.WantDevice):
                self._list_processes()
            suspended.extend(self._processes if self.keeper else ())
            watchdog.signal_each(suspended, signal.SIGSTOP)

        answer = self._host.serve(ask, suspend)
        with contextlib.suppress(OSError):
            self._channel.send_bytes(pickle.dumps(answer, jobs.PICKLE_PROTOCOL))
        watchdog.signal_each(suspended, signal.SIGCONT)
        self._waited_s += time.monotonic() - start

    def _memory_breach(self, cap: int) -> tuple[Status, str] | None:
        """Resident sizes are cheap but count shared pages in each process, so a breach is confirmed by true shares."""
        resident = shares = 0
        for process in self._processes:
            with contextlib.suppress(psutil.Error):
                resident += process.memory_info().rss
        room = self._host.room_for(resident)
        if resident <= (limit := cap if room is None else min(cap, room)):
            return None
        for process in self._processes:
            with contextlib.suppress(psutil.Error):
                memory = process.memory_full_info()
                shares += getattr(memory, "pss", memory.uss)
        if limit < shares <= cap:
            self._host.crowded_out()
        return (Status.OOM, f"went past the memory cap of {format_bytes(cap)}") if shares > limit else None

    def _ask_for_stack(self) -> None:
        with contextlib.suppress(psutil.Error):
            # The keeper's first child is the job; the others are orphans that it adopted.
            below = sorted(self.keeper.children(), key=psutil.Process.create_time)[:1] if self.keeper else None
            watchdog.signal_each([psutil.Process(self._worker_pid)] if below is None else below, signal.SIGUSR1)
            time.sleep(0.1)


def _describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with code {code} before it had finished"
    if code == -signal.SIGKILL:
        return "was killed (SIGKILL), as the kernel does when memory runs out"
    return f"died of signal {-code} ({signal.strsignal(-code)})"
