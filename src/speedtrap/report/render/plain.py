"""A document as terminal text. Without rich, whose tables take a millisecond a row."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence

import click

from speedtrap.core.secrets import without_secrets
from speedtrap.core.text import printable
from speedtrap.report.render import document as doc

_COLOURS = {"": None, "good": "green", "bad": "red", "doubt": "yellow"}


def _text(span: doc.Span) -> str:
    text = span if isinstance(span, str) else span.name if isinstance(span, doc.Mention) else span.text
    return printable(text).replace("\n", " ")


def _styled(span: doc.Span, text: str) -> str:
    return click.style(text, fg=_COLOURS[span.tone], bold=True) if isinstance(span, doc.Strong) else text


def _line(line: doc.Line) -> str:
    return "".join(
        f"{_text(span)} <{printable(span.url)}>" if isinstance(span, doc.Link) else _styled(span, _text(span))
        for span in doc.spans(line)
    )


def _table(table: doc.Table) -> str:
    rows = [table.headers, *table.rows]
    columns, last = [], len(table.headers) - 1
    for index, cells in enumerate(zip(*rows, strict=True)):
        # Most columns repeat a few values, and a plan can have 100,000 rows.
        texts = {cell: _text(cell) for cell in set(cells)}
        width, is_number = max(map(len, texts.values())), table.numbers_from is not None and index >= table.numbers_from
        shown = {}
        for cell, text in texts.items():
            gap = " " * (width - len(text)) if is_number or index < last else ""
            shown[cell] = gap + _styled(cell, text) if is_number else _styled(cell, text) + gap
        columns.append(map(shown.__getitem__, cells))
    head, *lines = ("  ".join(row).rstrip() for row in zip(*columns, strict=True))
    more = doc.left_out(len(table.rows), table.total or 0)
    return "\n".join(filter(None, [head and click.style(head, dim=True), *lines, more]))


def _block(block: doc.Block) -> str:
    match block:
        case doc.Heading(text, level):
            rule = f"\n{'═─'[level - 1] * min(len(text), 80)}" if level < 3 else ""
            return click.style(_text(text), bold=True) + rule
        case doc.Paragraph(line):
            return _line(line)
        case doc.Bullets(lines, marker):
            return "\n".join(marker + _line(line) for line in lines)
        case doc.Table():
            return _table(block)
        case doc.Code(text):
            return textwrap.indent(printable(text).rstrip(), "  ")
        case doc.Image():
            return ""
        case doc.Details(summary, blocks):
            return to_plain([doc.Heading(summary), *blocks])


def to_plain(blocks: Sequence[doc.Block]) -> str:
    """Print it with `click.echo`, which drops the colours unless they go to a terminal."""
    return without_secrets("\n\n".join(filter(None, map(_block, blocks))))
