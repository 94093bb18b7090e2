"""Starts a script's command, and talks to each of its ranks."""

from __future__ import annotations

import contextlib
import os
import pickle
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import torch

from speedtrap.core.cell import Status
from speedtrap.core.jobs import Measure, Progress
from speedtrap.core.scripts import is_python
from speedtrap.worker import host
from speedtrap.worker.phases import CellEnded
from speedtrap.worker.script import messages

_POLL_S = 0.05
# For the other ranks to reach their first compiled call. One that compiles nothing never does.
_RANKS_PATIENCE_S = 120
# For a launcher or a shell to end after the script has.
_EXIT_PATIENCE_S = 15
_ERROR_LINE = re.compile(
    r"^(?:\[rank\d+\]: )?([\w.]*(?:Error|Exception)\b.*|\S+: (?:error:|can't open).*)$", re.MULTILINE
)


class ScriptProcesses:
    def __init__(self, job: Measure, cleanup: contextlib.ExitStack, on_progress: Callable[[Progress], None]) -> None:
        self._on_progress = on_progress
        self._folder = Path(tempfile.mkdtemp())
        # Under /tmp, since a socket's path must be short.
        address = str(Path(cleanup.enter_context(tempfile.TemporaryDirectory(dir="/tmp")), "socket"))
        self._listener = cleanup.enter_context(socket.create_server(address, family=socket.AF_UNIX))
        (self._folder / messages.ADDRESS).write_text(address)
        (self._folder / messages.JOB).write_bytes(pickle.dumps(job, 4))
        self.ranks: dict[Connection, int] = {}
        """With each one's process id."""
        program, *arguments = job.entry.command
        variables = _variables(job, self._folder)
        found = sys.executable if is_python(program) else program
        try:
            # A process group of its own, to end it by. The same session, so that it does not count as a neighbour.
            self._process = subprocess.Popen(
                [found, *arguments], cwd=job.entry.folder, env=variables, preexec_fn=os.setpgrp
            )
        except OSError as error:
            raise CellEnded(Status.EAGER_ERROR, f"{program} cannot be started: {error.strerror}") from None
        self._log = Path(job.temporary_dir, "log")
        cleanup.callback(self._kill)
        signal.signal(signal.SIGUSR1, self._ask_for_stacks)

    def _ask_for_stacks(self, *_: object) -> None:
        for pid in self.ranks.values():
            with contextlib.suppress(OSError):
                os.kill(pid, messages.STACK_SIGNAL)

    def _kill(self) -> None:
        """All are frozen first. A script that saw its loader or a peer die would raise, and run its handlers."""
        # A launcher gives each rank a group of its own. Children come first: a frozen orphan is woken by the kernel.
        pids = [*reversed(host.descendants(self._process.pid)), *self.ranks.values(), -self._process.pid]
        for how in (signal.SIGSTOP, signal.SIGKILL):
            for pid in pids:
                with contextlib.suppress(OSError):
                    os.kill(pid, how)

    def connect(self) -> None:
        """Waits for the first compiled call of each rank."""
        wanted, deadline = 1, float("inf")
        while len(self.ranks) < wanted and time.monotonic() < deadline:
            if wait([self._listener], _POLL_S):
                connection = Connection(self._listener.accept()[0].detach())
                hello: messages.Hello = connection.recv()
                self.ranks[connection], wanted = hello.pid, hello.ranks
                if Path(hello.torch_file).resolve() != Path(torch.__file__).resolve():
                    reason = f"it runs in {hello.python}, whose torch is not the one under test. Pass that as --python"
                    raise CellEnded(Status.SKIPPED, f"{reason}, or let the command use the `python` on PATH")
                deadline = time.monotonic() + _RANKS_PATIENCE_S
            elif self._process.poll() is not None:
                raise self.failure() or self._never_compiled()
        self._listener.close()

    def _never_compiled(self) -> CellEnded:
        if not (self._folder / messages.STARTED).exists():
            reason = "it started no Python that reads PYTHONPATH. Leave out -I, -E and -S, and any container"
            return CellEnded(Status.NOT_COMPILED, reason)
        reason = messages.never_compiled((self._folder / messages.COMPILE_CALLED).exists())
        return CellEnded(Status.NOT_COMPILED, f"it ran to its end, and {reason}")

    def failure(self) -> CellEnded | None:
        """Waits a little for the command's end."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_PATIENCE_S)
        if not (code := self._process.returncode):
            return None
        if code < 0:
            return CellEnded(Status.CRASH, f"it died of signal {-code} ({signal.strsignal(-code)})")
        with self._log.open("rb") as log:
            log.seek(max(self._log.stat().st_size - (1 << 16), 0))
            printed = log.read().decode(errors="replace").strip()
        errors = [line for line in _ERROR_LINE.findall(printed) if "ChildFailed" not in line]
        last = (errors or printed.splitlines() or ["it printed nothing"])[-1]
        return CellEnded(Status.EAGER_ERROR, f"it exited with code {code}: {last[:400]}")

    def send(self, order: object) -> None:
        for connection in self.ranks:
            with contextlib.suppress(OSError):  # Its answer will be missed.
                connection.send(order)

    def answers(self) -> list[Any]:
        """One from each rank, or only the failure of one, for which the others may be waiting."""
        found: dict[Connection, Any] = {}
        while waiting := [connection for connection in self.ranks if connection not in found]:
            ready = wait(waiting)
            connection = next(connection for connection in waiting if connection in ready)
            try:
                answer = connection.recv()
            except (EOFError, OSError):
                raise self.failure() or CellEnded(Status.CRASH, "it ended abruptly, as by os._exit") from None
            if isinstance(answer, Progress):
                self._on_progress(answer)
            elif isinstance(answer, messages.ScriptEnded) and answer.failure:
                return [answer]
            else:
                found[connection] = answer
        return [found[connection] for connection in self.ranks]


def _variables(job: Measure, folder: Path) -> dict[str, str]:
    variables = dict(os.environ)
    startup = str(Path(__file__).parent / "startup")
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, [startup, os.environ.get("PYTHONPATH")]))
    # So that `torchrun`, or the `python` in a shell script, is that of the environment under test.
    variables["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])
    variables[messages.FOLDER_VARIABLE] = str(folder)
    if job.options.threads:
        variables["OMP_NUM_THREADS"] = variables["MKL_NUM_THREADS"] = str(job.options.threads)
    if job.cell.device == "cuda" and (job.device_index or job.options.device_indices):
        # HIP's wins over CUDA's. Both count within what ROCR_VISIBLE_DEVICES leaves, so that one stays as it is.
        chooser = "HIP_VISIBLE_DEVICES" if "HIP_VISIBLE_DEVICES" in os.environ else "CUDA_VISIBLE_DEVICES"
        visible = os.environ.get(chooser)
        own = visible.split(",")[job.device_index].strip() if visible else str(job.device_index)
        variables[chooser] = variables["CUDA_VISIBLE_DEVICES"] = own
    return variables
