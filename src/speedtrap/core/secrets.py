"""Finds the secrets in variables and addresses, which no stored result may hold."""

from __future__ import annotations

import os
import re

_SECRET_NAME = re.compile(r"TOKEN(?!S|IZER)|SECRET|PASSW|CREDENTIAL|(API|ACCESS|PRIVATE)_?KEY|_KEY$", re.IGNORECASE)
# Shorter values are switches, and would be found all over a log.
_SHORTEST_SECRET = 8
# A token may stand in the user's place. It stops at quotes and escapes, so that JSON stays whole.
_LOGIN = re.compile(r"""(?<=://)[^/\s"\\]+@""")


def is_secret(name: str, value: str) -> bool:
    return len(value) >= _SHORTEST_SECRET and bool(_SECRET_NAME.search(name))


def without_secrets(text: str) -> str:
    """Also makes it valid Unicode, which an exception's message need not be."""
    for name, value in os.environ.items():
        if is_secret(name, value):
            text = text.replace(value, f"[{name}]")
    return _LOGIN.sub("", text).encode(errors="replace").decode()
