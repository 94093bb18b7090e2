"""Runs the user's commands to a deadline, so that nothing that they start outlives them, or us."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import signal
import subprocess
import tempfile
import threading
from collections.abc import Mapping, Sequence
from concurrent import futures
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from speedtrap.core.secrets import without_secrets
from speedtrap.core.text import ends_of

_KEPT_BYTES = 1 << 16
LONGEST_LINE = 300
_EXCEPTION = re.compile(r"(?:E\s+)?([A-Za-z_][\w.]*(?:Error|Exception|Failed|Unsupported)\b(?::.*)?)")
ALARMING = re.compile(r"error|fail|fatal|exception|abort|panic", re.IGNORECASE)
# Leaves a process behind that kills the whole group once our pipe closes, as it does even if we are killed outright.
_GUARDED = 'exec 3<&0 </dev/null; ( (read line <&3; kill -KILL 0) >/dev/null 2>&1 & ); exec "$@" 3<&-'
# Other shells drop exported functions, such as a cluster's `module`, from the environment.
_SHELL = (_bash, "--posix") if (_bash := shutil.which("bash")) else ("/bin/sh",)


@dataclass(frozen=True)
class Finished:
    code: int | None
    """None if it ran out of time."""
    output: str
    errors: str

    @property
    def how(self) -> str:
        return f"signal {-self.code}" if self.code and self.code < 0 else f"exit code {self.code}"


def execute(words: Sequence[str], folder: Path, variables: Mapping[str, str], log: Path, timeout_s: float) -> Finished:
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        with subprocess.Popen(
            [*_SHELL, "-c", _GUARDED, "speedtrap", *words],
            cwd=folder,
            env=variables,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=errors,
            start_new_session=True,
        ) as process:
            code = _wait(process, timeout_s)
        finished = Finished(code, _ends_of(output), _ends_of(errors))
    append(log, finished.errors + finished.output)
    return finished


def append(log: Path, text: str) -> None:
    with log.open("a", encoding="utf-8") as file:
        file.write(without_secrets(text if text[-1:] in ("", "\n") else text + "\n"))


def _wait(process: subprocess.Popen[bytes], timeout_s: float) -> int | None:
    # Not wait(timeout), which polls, and so wakes up to 50 ms after the end.
    with futures.ThreadPoolExecutor(1) as waiter:
        try:
            return waiter.submit(process.wait).result(timeout_s if timeout_s < threading.TIMEOUT_MAX else None)
        except futures.TimeoutError:
            return None
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)


def _ends_of(file: IO[bytes]) -> str:
    """More is read than is kept, so that no secret is cut in two before it is looked for."""
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    content = file.read(2 * _KEPT_BYTES)
    file.seek(max(size - 2 * _KEPT_BYTES, len(content)))
    return ends_of(without_secrets((content + file.read()).decode(errors="replace")), _KEPT_BYTES)


def plain(output: str) -> str:
    """Without colours."""
    return re.sub(r"\x1b\[[0-9;]*[A-Za-z]", "", output)


def _lines(output: str) -> list[str]:
    return [line.strip()[:LONGEST_LINE] for line in plain(output).splitlines() if line.strip()]


def last_line(output: str) -> str:
    return "".join(_lines(output)[-1:])


def read_error(output: str, errors: str) -> str:
    """The line that best tells this failure from another."""
    for lines in (_lines(errors), _lines(output)):
        if exception := next(filter(None, map(_EXCEPTION.fullmatch, reversed(lines))), None):
            return exception[1]
    complaints = [line for line in _lines(errors) if "warn" not in line.lower()]
    alarms = [line for line in (*_lines(output), *complaints) if ALARMING.search(line)]
    return "".join((alarms or complaints)[-1:])
