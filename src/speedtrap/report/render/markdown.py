"""A document as GitHub's Markdown, within a size."""

from __future__ import annotations

import bisect
import html
import re
from collections.abc import Iterator, Sequence
from urllib.parse import quote

from speedtrap.core.secrets import scrubber, without_secrets
from speedtrap.core.text import map_text, printable
from speedtrap.report.render import document as doc

_LONGEST_TEXT = 1000
LONGEST_CODE = 8000
_FEWEST_ROWS = 5
_CUT = "*The rest does not fit here.*"
# An underscore inside a word is no emphasis, and names are easier to search for without a backslash.
_MARKUP = re.compile(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])")
# GitHub finds mentions, references, emoji and addresses after it has read the Markdown, so no escape hides them.
_AUTOMATIC = re.compile(r"@|#(?=\d)|\bGH-(?=\d)|:(?=//|[\w+-]+:)|\bwww(?=\.)", re.IGNORECASE)
_BLOCK_START = re.compile(r"^(\d*)([#+=-]|(?<=\d)[.)](?= ))")


def _short(text: str, most: int = _LONGEST_TEXT) -> str:
    return printable(text if len(text) <= most else f"{text[: most - 1]}…")


def _one_line(text: str) -> str:
    return re.sub(r"\s+", " ", _short(text))


def _inert(text: str) -> str:
    return html.escape(_AUTOMATIC.sub("\\g<0>\N{ZERO WIDTH SPACE}", _one_line(text)), quote=False)


def inert_title(text: str, most: int) -> str:
    """For an issue's title, which is not Markdown."""
    return _short(_one_line(without_secrets(text)).replace("@", "@\N{ZERO WIDTH SPACE}"), most)


def _escaped(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", _inert(text))


def _fence(text: str, least: int) -> str:
    return "`" * max([least, *(len(ticks) + 1 for ticks in re.findall("`+", text))])


def _span(span: doc.Span, in_table: bool = False) -> str:
    match span:
        case doc.Strong(text):
            return f"**{_escaped(text).strip()}**" if text.strip() else ""
        case doc.Mono(text) if text and not in_table:
            fence, space = _fence(text, 1), " " if "`" in text else ""
            return f"{fence}{space}{_one_line(text)}{space}{fence}"
        case doc.Link(text, url) if url.startswith(("https://", "http://")):
            return f"[{_escaped(text)}]({quote(url, safe='/:?=&#%')})"
        case doc.Mention(name) if re.fullmatch(r"@?[A-Za-z0-9][\w-]*(/[\w.-]+)?", name):
            return f"@{name.lstrip('@')}"
        case doc.Mono(text) | doc.Link(text) | doc.Mention(text):
            return _escaped(text)
        case _:
            return _escaped(span)


def _line(line: doc.Line) -> str:
    return _BLOCK_START.sub(r"\1\\\2", "".join(map(_span, doc.spans(line))).strip())


def _table(table: doc.Table, most_rows: int | None) -> str:
    first_number = len(table.headers) if table.numbers_from is None else table.numbers_from
    rule = ["--:" if index >= first_number else "---" for index in range(len(table.headers))]
    head, *rows = ([_span(cell, True) for cell in row] for row in (table.headers, *table.rows[:most_rows]))
    lines = "\n".join(f"| {' | '.join(row)} |" for row in (head, rule, *rows))
    return f"{lines}\n\n{doc.left_out(len(rows), table.total or len(table.rows))}".rstrip()


def _block(block: doc.Block, most_rows: int | None) -> str:
    match block:
        case doc.Heading(text, level):
            return f"{'#' * level} {_escaped(text)}"
        case doc.Paragraph(line):
            return _line(line)
        case doc.Bullets(lines):
            shown = [*map(_line, lines[:most_rows]), doc.left_out(len(lines[:most_rows]), len(lines))]
            return "\n".join(f"- {line}" for line in shown if line)
        case doc.Table():
            return _table(block, most_rows)
        case doc.Code(text, language):
            return f"{_fence(text, 3)}{language}\n{_short(text, LONGEST_CODE).rstrip()}\n{_fence(text, 3)}"
        case doc.Image(description, path):
            return f"![{_escaped(description)}]({quote(path)})"
        case doc.Details(summary, blocks):
            inside = "\n\n".join(_block(inner, most_rows) for inner in blocks)
            return f"<details><summary>{_inert(summary)}</summary>\n\n{inside}\n\n</details>"


def _first_that_fit(blocks: Sequence[doc.Block], most_rows: int, room: int) -> Iterator[str]:
    for block in blocks:
        text = _block(block, most_rows)
        if (room := room - len(text.encode()) - 2) < len(_CUT) + 1:
            yield _CUT
            return
        yield text


def to_markdown(blocks: Sequence[doc.Block], most_bytes: int | None = None) -> str:
    """To fit, long tables and lists lose their last rows and say how many; then the last blocks go."""
    # Before anything is escaped or cut short, which would hide a secret from the search and not from a reader.
    blocks = map_text(list(blocks), scrubber())
    if most_bytes is None:
        return "\n\n".join(_block(block, None) for block in blocks) + "\n"

    def is_cut(most_rows: int) -> bool:
        return _CUT in _first_that_fit(blocks, most_rows, most_bytes)

    choices = [_FEWEST_ROWS << doublings for doublings in range(11)]
    most_rows = choices[max(bisect.bisect_left(choices, True, key=is_cut) - 1, 0)]
    return "\n\n".join(_first_that_fit(blocks, most_rows, most_bytes)) + "\n"
