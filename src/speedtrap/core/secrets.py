"""Finds the secrets in variables and addresses, and takes them out of free text, however it has been escaped."""

from __future__ import annotations

import base64
import functools
import html
import json
import os
import re
from collections.abc import Callable
from typing import TypeVar
from urllib.parse import unquote

from speedtrap.core.text import map_text

_T = TypeVar("_T")
_SECRET_NAME = re.compile(
    r"TOKEN(?!S|IZER)|SECRET|PASSW|PASSPHRASE|CREDENTIAL|WEBHOOK|CONNECTION_STRING|(API|ACCESS|PRIVATE)_?KEY"
    r"|(^|_)(PAT|JWT)(_|$)|_(KEY|PASS|PWD|AUTH|COOKIE|DSN)(_B(ASE)?64)?$",
    re.IGNORECASE,
)
# These name a thing, as BUILDKITE_STEP_KEY does, or a compiler's pass, and open nothing.
_PUBLIC_NAME = re.compile(
    r"(^|_)((STEP|GROUP|CACHE|PLAN|PROJECT|PUBLIC)_KEY|(ENABLED?|DISABLED?|SKIP|DUMP|CUSTOM|GRAD|GRAPH|FUSION)_PASS)$",
    re.IGNORECASE,
)
_SECRET_VALUE = re.compile(r"gh[opsur]_\w{20}|github_pat_|glpat-|hf_[A-Za-z]{30}|xox[abp]-|-+BEGIN .*PRIVATE KEY")
# Shorter values are switches, and would be found all over a log.
_SHORTEST_SECRET = 8
# A token may stand in the user's place. It stops at quotes and escapes, so that it cannot take in the next line.
_LOGIN = re.compile(r"""://[^/\s"\\]+@""")
_PASSWORD = re.compile(r"://[^/\s:]*:([^/\s]+)@")
# Each level of quoting doubles them. The bound keeps a log full of backslashes quick to search.
_MOST_BACKSLASHES = 32
_ESCAPE = rf"\\{{0,{_MOST_BACKSLASHES}}}"

FREE_TEXT = frozenset(
    {"reason", "note", "notes", "message", "title", "error", "next_command"}
    | {"evidence", "not_measured", "graph_break_reasons"}
)
"""The fields of our records that hold prose. All others hold names, which must stay as they are to mean anything."""


def is_secret(name: str, value: str) -> bool:
    is_named = _SECRET_NAME.search(name) and not _PUBLIC_NAME.search(name)
    return len(value) >= _SHORTEST_SECRET and bool(is_named or _SECRET_VALUE.match(value))


def _spellings(character: str) -> set[str]:
    """As Python, JSON, an address, HTML or a shell writes it."""
    raw = os.fsencode(character)
    escaped = (ascii(character)[1:-1], json.dumps(character)[1:-1], repr(raw)[2:-1], html.escape(character))
    special = {"'": ("'\"'\"'", "'\\''", "&#39;"), " ": ("+",), '"': ('""',)}.get(character, ())
    return {character, *escaped, *special, "".join(f"%{byte:02X}" for byte in raw)}


def _any_spelling(characters: str) -> str:
    """Escaped once more, or many times, a spelling only gains backslashes."""
    forms = set().union(*map(_spellings, characters))
    parts = (re.findall(r"[A-Za-z0-9]+|[^\\]", form) for form in forms)
    patterns = {"".join(_ESCAPE + re.escape(part) for part in of_form) for of_form in parts}
    return "|".join(sorted(patterns, key=lambda pattern: (-len(pattern), pattern)))


def _pattern_of(secret: str) -> str:
    """Every way of escaping leaves ASCII letters and digits as they are."""

    def piece(found: re.Match[str]) -> str:
        if found["backslashes"]:
            return rf"(?:\\|%5C){{1,{_MOST_BACKSLASHES * len(found[0])}}}"
        if found["space"]:
            # It may have been joined into one line, or wrapped, and `pprint` puts quotes around each part.
            return f"(?:{_any_spelling(found[0] + ' ' + os.linesep)}|{_ESCAPE}['\"])+"
        return f"(?:{_any_spelling(found[0])})"

    return re.sub(r"(?P<backslashes>\\+)|(?P<space>\s+)|[^A-Za-z0-9]", piece, secret)


def _in_base64(secret: str) -> list[str]:
    """The digits that it alone decides, at each of the three places where it can start, as in a login's header."""
    raw = os.fsencode(secret)
    ends = [(shift, -(-shift * 4 // 3), (shift + len(raw)) * 4 // 3) for shift in range(3)]
    return [base64.b64encode(bytes(shift) + raw).decode()[start:end] for shift, start, end in ends]


class _Secret:
    def __init__(self, name: str, text: str) -> None:
        self.text, self._label, self._pattern = text, f"[{name}]", re.compile(_pattern_of(text))
        # Every spelling has this in it, and it is much quicker to look for than the pattern.
        self._longest_word = max(re.findall("[A-Za-z0-9]*", text), key=len)

    def removed_from(self, text: str) -> str:
        return self._pattern.sub(lambda _: self._label, text) if self._longest_word in text else text


@functools.lru_cache(maxsize=1024)
def _secrets_in(name: str, value: str) -> list[_Secret]:
    """A key's lines count one by one, since a log may hold only some."""
    texts = [value, *value.splitlines(), *_in_base64(value)] if is_secret(name, value) else []
    texts += [form for password in _PASSWORD.findall(value) for form in (password, unquote(password))]
    return [_Secret(name, text) for text in set(map(str.strip, texts)) if len(text) >= _SHORTEST_SECRET]


def scrubber() -> Callable[[str], str]:
    """`without_secrets` for many texts: it looks through the variables once."""
    secrets = [secret for name, value in os.environ.items() for secret in _secrets_in(name, value)]
    # Longest first, since one secret may hold another.
    secrets.sort(key=lambda secret: (-len(secret.text), secret.text))

    def scrub(text: str) -> str:
        for secret in secrets:
            text = secret.removed_from(text)
        return _LOGIN.sub("://", text).encode(errors="replace").decode()

    return scrub


def without_secrets(text: str) -> str:
    """For free text. Also makes it valid Unicode, which an exception's message need not be."""
    return scrubber()(text)


def with_scrubbed_text(record: _T) -> _T:
    """A copy of any nesting of records, without secrets in its free text."""
    return map_text(record, scrubber(), FREE_TEXT)
