"""What every terminal view shares: consoles that keep users' text as text, tables, and styles."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from speedtrap.core.cell import Status
from speedtrap.core.text import duration as duration
from speedtrap.core.text import plural as plural
from speedtrap.core.text import printable as printable

# Output that goes to a file or a pipe is never wrapped, so that it can be searched.
_UNLIMITED_WIDTH = 10_000


def console(stderr: bool = False) -> Console:
    made = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not made.is_terminal:
        made.width = _UNLIMITED_WIDTH
    return made


def status_text(status: Status) -> Text:
    return Text(status.value, "bold red" if status.failed else "green" if status is Status.PASS else "yellow")


def _cells(row: Sequence[str | Text]) -> list[Text]:
    return [Text(printable(cell)) if isinstance(cell, str) else cell for cell in row]


def table(headers: Sequence[str], rows: Iterable[Sequence[str | Text]], numbers_from: int | None = None) -> Table:
    """Columns from `numbers_from` on are aligned right. A narrow terminal folds text, and never cuts it."""
    made = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for index, header in enumerate(headers):
        is_number = numbers_from is not None and index >= numbers_from
        made.add_column(header, justify="right" if is_number else "left", overflow="fold")
    for row in rows:
        made.add_row(*_cells(row))
    return made


def facts(rows: Iterable[tuple[str, str | Text]]) -> Table:
    """Labels beside values. A row without a value is left out."""
    made = Table.grid(padding=(0, 2))
    made.add_column(style="dim", no_wrap=True)
    made.add_column(overflow="fold")
    for row in rows:
        if row[1]:
            made.add_row(*_cells(row))
    return made
