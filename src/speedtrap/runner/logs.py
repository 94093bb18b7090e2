"""Keeps a cell's log bounded, and free of the secrets in our environment."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

from speedtrap.core.secrets import without_secrets
from speedtrap.core.text import ends_of

# Of a longer log, this much of its start and of its end is kept.
KEPT_BYTES = 1 << 19
_WHILE_RUNNING_BYTES = 64 << 20


def trim(log: Path) -> None:
    """Writers append, so they carry on from the cut."""
    with contextlib.suppress(FileNotFoundError):
        if log.stat().st_size > _WHILE_RUNNING_BYTES:
            os.truncate(log, 3 * KEPT_BYTES)


def read(log: Path) -> str:
    content = log.read_bytes() if log.exists() else b""
    return ends_of(without_secrets(content.decode(errors="replace")), KEPT_BYTES)
