"""Finds the line of a key in a TOML file, which no TOML reader tells."""

from __future__ import annotations

import re
from collections.abc import Iterator

_PART = r"""[\w-]+|"[^"\n]*"|'[^'\n]*'"""
_KEY = rf"(?:{_PART})(?:[ \t]*\.[ \t]*(?:{_PART}))*"
_STATEMENT = re.compile(
    rf"""^[ \t]*(?:\[[ \t]*(?P<table>{_KEY})[ \t]*\][ \t]*(?=\#|$)|(?P<key>{_KEY})[ \t]*=)"""
    # Strings and comments are matched only so that what they hold is passed over.
    r"""|\"\"\"(?s:.*?)\"\"\"|'''(?s:.*?)'''|"(?:\\.|[^"\\\n])*"|'[^'\n]*'|\#.*""",
    re.MULTILINE,
)


def _paths(text: str) -> Iterator[tuple[list[str], int]]:
    """Each heading and key by its whole path, and where it starts."""
    table: list[str] = []
    for match in _STATEMENT.finditer(text):
        parts = [part.strip("\"'") for part in re.findall(_PART, match["table"] or match["key"] or "")]
        if match["table"]:
            table = parts
        if parts:
            yield parts if match["table"] else table + parts, match.start()


def line_of(text: str, path: tuple[str, ...]) -> int | None:
    """Of the key, or else of the nearest table that holds it."""
    statements = list(_paths(text))
    for depth in range(len(path), 0, -1):
        for parts, start in statements:
            if tuple(parts[:depth]) == path[:depth]:
                return text.count("\n", 0, start) + 1
    return None
