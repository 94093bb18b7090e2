"""Measurements that overlap on one device take turns in the order in which they came, whoever they belong to.

A device has one lock file. Each core or accelerator is one byte's lock in it. Its content is the queue: a line for
each process that came, which counts for as long as that process holds the line's own lock. So a kill frees everything.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import math
import os
import platform
import shlex
import sys
import tempfile
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from io import FileIO
from pathlib import Path
from urllib.parse import quote

import msgspec
import psutil

from speedtrap.core.environment import visible_devices
from speedtrap.core.errors import UserError
from speedtrap.core.secrets import without_secrets
from speedtrap.core.text import printable
from speedtrap.system.variables import with_variables

# Not TMPDIR, which CI runners set for each job.
_FOLDER = "/tmp"
_HELD = "SPEEDTRAP_TURNS_HELD"
_POLL_S = 0.2
# Where the locks lie that are not a core's or an accelerator's: one for joining the queue, then one for each line.
_JOINING = 1 << 40
_LINES = _JOINING + 1
_LONGEST_COMMAND = 100


class Busy(Exception):
    """The device did not come free in the time allowed."""


class _Claim(msgspec.Struct):
    units: set[int]
    owner: str


def _units(device: str, indices: Sequence[int]) -> set[int]:
    """The cores or accelerators meant, by the machine's own numbers."""
    if device == "cpu":
        return set(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else {0}
    visible = visible_devices(device) or []
    names = [visible[index] if index < len(visible) else str(index) for index in indices or [0]]
    return {int(name) if name.isdecimal() else zlib.crc32(name.encode()) for name in names}


def _open(device: str) -> FileIO:
    # Slurm gives each job devices of its own, and numbers them from 0 in each.
    name = "-".join(filter(None, ["speedtrap-turn", device, os.environ.get("SLURM_JOB_ID")]))
    usual = _FOLDER if os.access(_FOLDER, os.W_OK) else tempfile.gettempdir()
    path = Path(os.environ.get("SPEEDTRAP_TURNS_DIR") or usual, quote(name, safe=""))
    path.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(FileExistsError):
        created = os.open(path, os.O_CREAT | os.O_EXCL)
        # Other users lock it too.
        os.fchmod(created, 0o666)
        os.close(created)
    file = FileIO(os.open(path, os.O_RDWR | os.O_NOFOLLOW), "r+")
    if os.fstat(file.fileno()).st_nlink > 1:
        file.close()
        raise UserError(f"{path} is a link to another file. Remove it, or name another folder in SPEEDTRAP_TURNS_DIR.")
    return file


def _try_lock(file: FileIO, how: int, start: int, length: int = 1) -> bool:
    try:
        fcntl.lockf(file, how | fcntl.LOCK_NB, length, start)
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EAGAIN):
            raise
        return False
    return True


def _take_all(file: FileIO, units: set[int]) -> bool:
    """Or none, so that two who wait cannot hold each other up."""
    if not (taken := all(_try_lock(file, fcntl.LOCK_EX, unit) for unit in sorted(units))):
        fcntl.lockf(file, fcntl.LOCK_UN, _JOINING)
    return taken


def _is_free(file: FileIO, start: int, length: int = 1) -> bool:
    """A length of 0 reaches to the end."""
    if free := _try_lock(file, fcntl.LOCK_SH, start, length):
        fcntl.lockf(file, fcntl.LOCK_UN, length, start)
    return free


def _owner() -> str:
    command = without_secrets(shlex.join(["speedtrap", *sys.argv[1:]]))[:_LONGEST_COMMAND]
    since = time.strftime("%a %H:%M UTC", time.gmtime())
    return f"`{command}` ({psutil.Process().username()}, process {os.getpid()} on {platform.node()}, since {since})"


def _join(file: FileIO, claim: _Claim) -> list[tuple[int, _Claim]]:
    """Adds our line. Returns the earlier claims that overlap ours, each with the place of its lock."""
    fcntl.lockf(file, fcntl.LOCK_EX, 1, _JOINING)
    if _is_free(file, _LINES, 0):
        file.truncate(0)
    place, ahead = _LINES, []
    for line in file.readall().splitlines(keepends=True):
        with contextlib.suppress(msgspec.DecodeError, UnicodeError):
            if (earlier := msgspec.json.decode(line, type=_Claim)).units & claim.units:
                ahead.append((place, earlier))
        place += len(line)
    fcntl.lockf(file, fcntl.LOCK_EX, 1, place)
    # On a full disk we lose our place in the queue, and still wait for the device.
    with contextlib.suppress(OSError):
        file.write(msgspec.json.encode(claim) + b"\n")
    fcntl.lockf(file, fcntl.LOCK_UN, 1, _JOINING)
    return ahead


def _waiting_for(device: str, owners: list[str]) -> str:
    others = f", and {len(owners) - 1} more in the queue" if len(owners) > 1 else ""
    return printable(f"Waiting for {device}, behind {owners[0] if owners else 'another speedtrap'}{others}.")


@contextlib.contextmanager
def turn(
    device: str, indices: Sequence[int], say: Callable[[str], object], most_wait_s: float = math.inf
) -> Iterator[None]:
    """Holds the device for the block, and for the processes started in it. `say` is told whom we wait for."""
    held = os.environ.get(_HELD, "")
    if device in held.split():
        yield
        return
    units, deadline, said = _units(device, indices), time.monotonic() + most_wait_s, ""
    with _open(device) as file:
        ahead = _join(file, _Claim(units, _owner()))
        while True:
            owners = [claim.owner for place, claim in ahead if not _is_free(file, place)]
            if not owners and _take_all(file, units):
                break
            if said != (message := _waiting_for(device, owners)):
                say(said := message)
            if time.monotonic() > deadline:
                raise Busy(device)
            time.sleep(_POLL_S)
        with with_variables({_HELD: f"{held} {device}".strip()}):
            yield
