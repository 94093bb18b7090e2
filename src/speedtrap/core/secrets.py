"""Finds the secrets in variables and addresses, and takes them out of free text, however it has been escaped."""

from __future__ import annotations

import base64
import functools
import html
import json
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar
from urllib.parse import unquote

from speedtrap.core.cell import Outcome
from speedtrap.core.diagnostics import pack_code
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
_ESCAPED_LOGIN = re.compile(r"(%3A(?://|%2F%2F))(?:(?!%2F)[\w.~%+-])+%40")
_PASSWORD = re.compile(r"://[^/\s:]*:([^/\s]+)@")
# A shorter one is a person's name, which is also in the path of their home.
_TOKEN_AS_USER = re.compile(r"https?://([^/\s:@]{16,})(?::[^/\s]*)?@")
_SHELL_ESCAPES = re.compile(r"(?:\\+(?:[0-7]{1,4}|x[0-9A-Fa-f]{1,2}|[A-Za-z])?)+")
# Each level of quoting doubles them. The bound keeps a log full of backslashes quick to search.
_MOST_BACKSLASHES = 32
_ESCAPE = rf"\\{{0,{_MOST_BACKSLASHES}}}"
_LINE_BREAK = rf"(?:\s|\\{{1,{_MOST_BACKSLASHES}}}[nr]){{0,8}}"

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


def _longest_word(text: str) -> str:
    return str(max(re.findall("[A-Za-z0-9]*", text), key=len))


@dataclass
class _Secret:
    name: str
    pieces: Sequence[str]
    signs: Sequence[str]
    """Every spelling has one of these in it, and they are much quicker to look for than the pattern."""
    between: str = ""
    """A pattern for what may stand between its pieces."""

    @functools.cached_property
    def text(self) -> str:
        return "".join(self.pieces)

    @functools.cached_property
    def _pattern(self) -> re.Pattern[str]:
        return re.compile(self.between.join(map(_pattern_of, self.pieces)), re.DOTALL)

    def removed_from(self, text: str) -> str:
        may_be_there = any(map(text.__contains__, self.signs))
        return self._pattern.sub(lambda _: f"[{self.name}]", text) if may_be_there else text


def _in_base64(name: str, value: str) -> list[_Secret]:
    """The digits that it alone decides, at each of the three places where it can start, as in a login's header."""
    raw = os.fsencode(value)
    ends = [(shift, -(-shift * 4 // 3), (shift + len(raw)) * 4 // 3) for shift in range(3)]
    forms = [base64.b64encode(bytes(shift) + raw).decode()[start:end] for shift, start, end in ends]
    # Wrapped into lines, it keeps one half of its start whole.
    halves = [(form[: (half := min(len(form) // 2, 16))], form[half : 2 * half]) for form in forms]
    return [
        _Secret(name, list(form), [*map(_longest_word, signs)], _LINE_BREAK)
        for form, signs in zip(forms, halves, strict=True)
    ]


def _through_a_shell(name: str, value: str) -> list[_Secret]:
    """Each shell's `echo` and `printf` make something else of a backslash and what follows, and stop at `\\c`."""
    forms = (list(filter(None, _SHELL_ESCAPES.split(text))) for text in {value, value.partition("\\c")[0]})
    return [_Secret(name, pieces, [_longest_word(" ".join(pieces))], ".{0,8}?") for pieces in forms]


@functools.lru_cache(maxsize=1024)
def _secrets_in(name: str, value: str) -> list[_Secret]:
    logins = [*_PASSWORD.findall(value), *_TOKEN_AS_USER.findall(value)]
    texts, changed = [*logins, *map(unquote, logins)], []
    if is_secret(name, value):
        # A key's lines count one by one, since a log may hold only some.
        texts += [value, *value.splitlines()]
        changed = _in_base64(name, value) + (_through_a_shell(name, value.strip()) if "\\" in value else [])
    whole = [_Secret(name, [text], [_longest_word(text)]) for text in set(map(str.strip, texts))]
    # An escape takes two characters from a secret that was only just long enough.
    return [secret for secret in whole if len(secret.text) >= _SHORTEST_SECRET] + [
        secret for secret in changed if len(secret.text) >= _SHORTEST_SECRET - 2
    ]


def scrubber() -> Callable[[str], str]:
    """`without_secrets` for many texts: it looks through the variables once."""
    secrets = [secret for name, value in os.environ.items() for secret in _secrets_in(name, value)]
    # Longest first, since one secret may hold another.
    secrets.sort(key=lambda secret: (-len(secret.text), secret.text))

    def scrub(text: str) -> str:
        for secret in secrets:
            text = secret.removed_from(text)
        return _ESCAPED_LOGIN.sub(r"\1", _LOGIN.sub("://", text)).encode(errors="replace").decode()

    return scrub


def without_secrets(text: str) -> str:
    """For free text. Also makes it valid Unicode, which an exception's message need not be."""
    return scrubber()(text)


def with_scrubbed_text(record: _T) -> _T:
    """A copy of any nesting of records, without secrets in its free text."""
    return map_text(record, scrubber(), FREE_TEXT)


def scrubbed_outcome(outcome: Outcome) -> Outcome:
    """A workload's code has a say in nearly every field, so only those that come from the plan are spared."""
    scrubbed = map_text(outcome, scrub := scrubber())
    if outcome.diagnostics and scrubbed.diagnostics:
        code = outcome.diagnostics.code
        clean = {scrub(name): kernel._replace(source=scrub(kernel.source)) for name, kernel in code.items()}
        scrubbed.diagnostics.packed_code = outcome.diagnostics.packed_code if clean == code else pack_code(clean)
    return replace(scrubbed, cell=outcome.cell, workload_hash=outcome.workload_hash, log=outcome.log)
