"""Writes that a kill, a full disk or a power cut cannot leave half done, and locks that a kill frees."""

from __future__ import annotations

import contextlib
import fcntl
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


@contextlib.contextmanager
def locked(path: Path, how: int = fcntl.LOCK_EX) -> Iterator[None]:
    """With `LOCK_NB` it raises `BlockingIOError` where it would wait."""
    # NFS grants a shared lock only to a reader, and an exclusive one only to a writer.
    with path.open("a+b") as file:
        fcntl.flock(file, how)
        yield


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        # Some network file systems cannot sync a folder, and keep their own order.
        with contextlib.suppress(OSError):
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def publishing(path: Path, replace: bool = True) -> Iterator[BinaryIO]:
    """A file that appears at `path` whole, once the block ends well, or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".new-{secrets.token_hex(8)}")
    try:
        with draft.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        (os.replace if replace else os.link)(draft, path)
    except OSError as error:
        if error.filename in (None, str(draft)):
            error.filename, error.filename2 = str(path), None
        raise
    finally:
        draft.unlink(missing_ok=True)
    sync_folder(path.parent)


def publish(path: Path, content: bytes, replace: bool = True) -> None:
    with publishing(path, replace) as file:
        file.write(content)


def writing(path: Path) -> contextlib.AbstractContextManager[BinaryIO]:
    """For a path that the user chose. A link is followed, and a device or a pipe is written to, not replaced."""
    return path.open("wb") if path.exists() and not path.is_file() else publishing(path.resolve())
