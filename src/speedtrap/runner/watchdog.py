"""Stands between the runner and a worker, so that nothing outlives the runner even if that is killed outright.

Run as a script: `watchdog.py SCRATCH CORES DESCRIPTOR COMMAND...`. It prints the worker's exit code, and ends when
its standard input closes.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Sequence

import psutil

_PR_SET_CHILD_SUBREAPER = 36
# A process stuck in a driver cannot be killed, and must not hold up the run.
_PATIENCE_S = 30
_TIME_TO_STOP_S = 1


def is_living(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return bool(process.status() != psutil.STATUS_ZOMBIE)
    return False


def living_descendants(root: psutil.Process, spare: int | None = None) -> list[psutil.Process]:
    with contextlib.suppress(psutil.NoSuchProcess):
        return [process for process in root.children(recursive=True) if process.pid != spare and is_living(process)]
    return []


def signal_each(processes: Iterable[psutil.Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)


def suspend(processes: Sequence[psutil.Process]) -> None:
    """Returns once they stand still. Until one thread has taken the signal, a process's others go on."""
    signal_each(processes, signal.SIGSTOP)
    deadline = time.monotonic() + _TIME_TO_STOP_S
    for process in processes:
        with contextlib.suppress(psutil.Error):
            while process.status() in (psutil.STATUS_RUNNING, psutil.STATUS_SLEEPING) and time.monotonic() < deadline:
                time.sleep(0.0001)


def suspend_descendants(root: psutil.Process) -> list[psutil.Process]:
    """Repeats until none is new, since they may fork meanwhile."""
    suspended: list[psutil.Process] = []
    while new := [process for process in living_descendants(root) if process not in suspended]:
        suspend(new)
        suspended += new
    return suspended


def kill_descendants(root: psutil.Process, spare: int | None = None) -> None:
    """Repeats until none is left, since they may fork while they are being killed."""
    deadline = time.monotonic() + _PATIENCE_S
    while (processes := living_descendants(root, spare)) and time.monotonic() < deadline:
        # All are frozen first: a script that saw its loader die would raise, and save a checkpoint on its way out.
        for number in (signal.SIGSTOP, signal.SIGKILL):
            # Children first, since the kernel wakes a frozen orphan.
            signal_each(reversed(processes), number)
        time.sleep(0.005)


def _reap(worker: int) -> None:
    with contextlib.suppress(ChildProcessError, BrokenPipeError):
        while True:
            pid, status = os.wait()
            if pid == worker:
                os.write(1, f"{os.waitstatus_to_exitcode(status)}\n".encode())


def _main(scratch: str, cores: str, descriptor: str, *command: str) -> None:
    if sys.platform == "linux":
        # Orphans come to us and not to init, so even a daemon stays in the tree.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        if cores:
            os.sched_setaffinity(0, map(int, cores.split(",")))
    worker = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=2, pass_fds=[int(descriptor)])
    os.close(int(descriptor))
    with contextlib.suppress(BrokenPipeError):
        os.write(1, f"{worker.pid}\n".encode())
    threading.Thread(target=_reap, args=[worker.pid], daemon=True).start()
    said_goodbye = sys.stdin.buffer.read()
    kill_descendants(psutil.Process())
    if not said_goodbye:
        shutil.rmtree(scratch, ignore_errors=True)
    os._exit(0)


if __name__ == "__main__":
    _main(*sys.argv[1:])
