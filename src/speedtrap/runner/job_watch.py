"""Watches one running job: enforces its deadline and memory cap, and suspends it while it must wait."""

from __future__ import annotations

import contextlib
import pickle
import signal
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from io import FileIO
from multiprocessing.connection import Connection
from pathlib import Path

import psutil

from speedtrap.core import jobs
from speedtrap.core.cell import Status
from speedtrap.core.metrics import format_bytes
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


class Pause:
    """Asked on behalf of a job that must make way for another's timing."""


class Host:
    """Answers what a running job asks. This one has no other job to consider."""

    first_cores: tuple[int, ...] = ()
    """Empty for all of them."""

    def serve(self, ask: jobs.Ask | Pause) -> object:
        """The job is suspended meanwhile."""
        if isinstance(ask, jobs.Gather):
            return 0, [ask.value]
        return self.first_cores if isinstance(ask, jobs.WantCores) else None

    def expect(self, seconds: float) -> None: ...

    def must_pause(self) -> bool:
        return False

    def room_for(self, memory_bytes: int) -> int | None:
        """Told how much the job holds. Returns what the others leave it, if there are any."""
        return None

    def crowded_out(self) -> None:
        """The job was ended for lack of memory, though it was within its own cap."""


class JobWatch:
    def __init__(
        self,
        channel: Connection,
        tree: psutil.Process,
        worker_pid: int,
        host: Host,
        stop: threading.Event,
        pauses: FileIO,
    ) -> None:
        self._pauses = pauses
        self._channel, self._tree, self._worker_pid, self._host, self._stop = channel, tree, worker_pid, host, stop
        self.keeper: psutil.Process | None = None
        """The process above a forked job."""
        self.code: int | None = None
        self._has_started = False
        self._processes: list[psutil.Process] = []
        self._listed = self._waited_s = 0.0

    def until_end(self, log: Path, limits: JobLimits, is_forked: bool) -> tuple[Status, str] | None:
        """Returns the limit that the job broke first, if any."""
        start = checked = time.monotonic()
        while self.code is None:
            if self._channel.poll(_POLL_S) and not self._receive():
                break
            if self._stop.is_set():
                raise Stopped
            if self.code is None and self.keeper and self._host.must_pause():
                self._serve(Pause())
            if self.code is not None or (now := time.monotonic()) - checked < _POLL_S:
                continue
            checked = now
            if is_forked and not self._has_started:
                # Until then the worker's tree holds only the other jobs. Forking cannot hang, and death ends the wait.
                continue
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
            self._has_started = True
            # A Python inside a container reports a number that is some other process's out here.
            with contextlib.suppress(psutil.Error):
                if self._tree in (keeper := psutil.Process(message.pid)).parents():
                    self.keeper, self._processes = keeper, []
        elif isinstance(message, jobs.Expect):
            self._host.expect(message.seconds)
        else:
            self._serve(message)
        return True

    def _serve(self, ask: jobs.Ask | Pause) -> None:
        """Also a job that only waits is suspended: idle OpenMP threads spin, and it may have threads of its own."""
        start = time.perf_counter()
        if self.keeper and isinstance(ask, jobs.Gather):
            # It is being timed, and has started nothing since it was last suspended.
            watchdog.suspend(self._processes)
        elif self.keeper:
            self._processes = watchdog.suspend_descendants(self.keeper)
        # A job that did not ask has been running until now.
        start = time.perf_counter() if isinstance(ask, Pause) else start
        answer = self._host.serve(ask)
        self._waited_s += (end := time.perf_counter()) - start
        with contextlib.suppress(OSError):
            self._pauses.write(f"{start} {end}\n".encode())
        if not isinstance(ask, Pause):
            with contextlib.suppress(OSError):
                self._channel.send_bytes(pickle.dumps(answer, jobs.PICKLE_PROTOCOL))
        watchdog.signal_each(self._processes if self.keeper else (), signal.SIGCONT)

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
