"""Measurements that overlap on one device take turns, whichever store or user they belong to."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import math
import os
import tempfile
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO
from urllib.parse import quote

from speedtrap.system.variables import with_variables

# Not TMPDIR, which CI runners set for each job.
_FOLDER = "/tmp"
_HELD = "SPEEDTRAP_TURNS_HELD"
_POLL_S = 0.2
WAITING = "Waiting for the device, which another speedtrap is using."


class Busy(Exception):
    """The device did not come free in the time allowed."""


def _units(device: str, indices: Sequence[int]) -> set[int]:
    """The cores or accelerators meant, by the machine's own numbers. Each is one byte of the device's lock file."""
    if device == "cpu":
        return set(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else {0}
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if device == "cuda" else []
    names = [visible[index].strip() if any(visible[index : index + 1]) else str(index) for index in indices or [0]]
    return {int(name) if name.isdecimal() else zlib.crc32(name.encode()) for name in names}


def _open(device: str) -> BinaryIO:
    # Slurm gives each job devices of its own, and numbers them from 0 in each.
    name = "-".join(filter(None, ["speedtrap-turn", device, os.environ.get("SLURM_JOB_ID")]))
    usual = _FOLDER if os.access(_FOLDER, os.W_OK) else tempfile.gettempdir()
    path = Path(os.environ.get("SPEEDTRAP_TURNS_DIR") or usual, quote(name, safe=""))
    path.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(FileExistsError):
        created = os.open(path, os.O_CREAT | os.O_EXCL)
        # Other users lock it too. It never holds anything.
        os.fchmod(created, 0o666)
        os.close(created)
    return os.fdopen(os.open(path, os.O_RDWR | os.O_NOFOLLOW), "r+b")


def _take_all(file: BinaryIO, units: set[int]) -> bool:
    """Or none, so that two who wait cannot hold each other up."""
    try:
        for unit in sorted(units):
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, unit)
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EAGAIN):
            raise
        fcntl.lockf(file, fcntl.LOCK_UN)
        return False
    return True


@contextlib.contextmanager
def turn(
    device: str, indices: Sequence[int] = (), on_wait: Callable[[], object] | None = None, most_wait_s: float = math.inf
) -> Iterator[None]:
    """Holds the device for the block, and for the processes started in it. A kill frees it."""
    held = os.environ.get(_HELD, "")
    if device in held.split():
        yield
        return
    units, deadline = _units(device, indices), time.monotonic() + most_wait_s
    with _open(device) as file:
        if not _take_all(file, units):
            if on_wait:
                on_wait()
            while not _take_all(file, units):
                if time.monotonic() > deadline:
                    raise Busy(device)
                time.sleep(_POLL_S)
        with with_variables({_HELD: f"{held} {device}".strip()}):
            yield
