"""A document says what to show, and `markdown` and `plain` how. Every `str` in one is text, never markup."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from speedtrap.core.cell import Status

Tone = Literal["", "good", "bad", "doubt"]


@dataclass(frozen=True)
class Strong:
    text: str
    tone: Tone = ""


@dataclass(frozen=True)
class Mono:
    text: str


@dataclass(frozen=True)
class Link:
    text: str
    url: str


@dataclass(frozen=True)
class Mention:
    """A GitHub user or team who is meant to be notified. No other text notifies anyone."""

    name: str


Span = str | Strong | Mono | Link | Mention
Line = Span | Sequence[Span]


@dataclass(frozen=True)
class Heading:
    text: str
    level: int = 2


@dataclass(frozen=True)
class Paragraph:
    line: Line


@dataclass(frozen=True)
class Bullets:
    lines: Sequence[Line]
    marker: str = "- "
    """In terminal text."""


@dataclass(frozen=True)
class Table:
    """Put the worst rows first: the last ones go when there is no room."""

    headers: Sequence[str]
    rows: Sequence[Sequence[Span]]
    numbers_from: int | None = None
    """The columns from this one on are aligned right."""
    total: int | None = None
    """How many rows there are, if `rows` is only the first of them."""


@dataclass(frozen=True)
class Code:
    text: str
    language: str = ""


@dataclass(frozen=True)
class Image:
    """Left out of terminal text."""

    description: str
    path: str


@dataclass(frozen=True)
class Details:
    """Folded in Markdown."""

    summary: str
    blocks: Sequence[Block]


Block = Heading | Paragraph | Bullets | Table | Code | Image | Details


def facts(rows: Iterable[tuple[str, str]]) -> Table:
    """Labels beside values. A row without a value is left out."""
    return Table(("", ""), [row for row in rows if row[1]])


def status_span(status: Status) -> Strong:
    return Strong(status.value, "bad" if status.failed else "good" if status is Status.PASS else "doubt")


def spans(line: Line) -> Sequence[Span]:
    return [line] if isinstance(line, Span) else line


def left_out(shown: int, total: int) -> str:
    return f"… and {total - shown:,} more, of {total:,}." if total > shown else ""
