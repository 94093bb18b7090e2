"""What to do where two stores hold different bytes under one name: the whole file wins, and a journal gains lines."""

from __future__ import annotations

import msgspec

from speedtrap.store import files
from speedtrap.store.files import PLAN


def is_whole(content: bytes) -> bool:
    try:
        msgspec.json.decode(content, type=dict)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return False
    return True


def _whole_lines(journal: bytes) -> list[bytes]:
    return [line for line in journal.split(b"\n") if is_whole(line)]


def mended(key: str, ours: bytes, theirs: bytes, is_same_run: bool) -> bytes | None:
    """What their copy is to become, if ours has something that it lacks. `is_same_run`: as far as journals tell."""
    if key.endswith(".jsonl"):
        our_lines, their_lines = _whole_lines(ours), _whole_lines(theirs)
        merged = b"".join(line + b"\n" for line in dict.fromkeys([*our_lines, *their_lines]))
        return None if set(our_lines) <= set(their_lines) else merged
    if ours == theirs or not files.is_damaged(key, theirs) or files.is_damaged(key, ours):
        return None
    # Every run has a file of this name, and one run's plan must not be put over another's journals.
    if key.endswith(f"/{PLAN}") and not is_same_run and files.decode_plan(key, ours).started.encode() not in theirs:
        return None
    return ours
