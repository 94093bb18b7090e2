"""What the benchmarks of measuring share."""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from speedtrap.worker.host import adopt_orphans


def timed(command: list[str], variables: dict[str, str] | None = None) -> tuple[float, str]:
    """Wall seconds and standard output. Exit code 1 is a result; anything above is a broken benchmark."""
    start = time.perf_counter()
    result = subprocess.run(command, env=os.environ | (variables or {}), capture_output=True, text=True)
    if result.returncode not in (0, 1):
        sys.exit(f"{' '.join(command)}\n{result.stderr}")
    return time.perf_counter() - start, result.stdout


def cpu_seconds() -> float:
    """Of all the commands that have ended, with whatever they left behind. Call it before the first one too."""
    adopt_orphans()
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    return sum(os.times()[2:4])


def speedtrap_run(*arguments: str | Path, variables: dict[str, str] | None = None) -> tuple[float, list[Any]]:
    """The wall seconds of `speedtrap run`, and its outcomes."""
    with tempfile.TemporaryDirectory() as store:
        speedtrap = [sys.executable, "-m", "speedtrap", "--store", store]
        seconds, _ = timed([*speedtrap, "run", *map(str, arguments)], variables)
        return seconds, json.loads(timed([*speedtrap, "show", "latest", "--format", "json"])[1])["outcomes"]
