"""CSV as people save it, in; CSV that is safe in a spreadsheet, out."""

from __future__ import annotations

import contextlib
import csv
import functools
import io
import itertools
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from speedtrap.core.errors import UserError

Value = int | float | str

_TITLE_ROWS = 50
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
_DECIMAL_COMMA = re.compile(r"[+-]?\d+,\d+([eE][+-]?\d+)?")
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
# Thousands that cannot be mistaken: they come twice, or before decimals, or are spaces.
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}(?P<mark>[,. \xa0\u202f])\d{3}(?:(?P=mark)\d{3})*(?:(?!(?P=mark))[.,]\d+)?")
# Not a spreadsheet's error, such as #DIV/0!, in the first column.
_COMMENT = re.compile(r"```|#(?!N/A|[A-Z/0]+[!?])")
_BLANK = {"", "-", "na", "n/a", "#n/a", "nan", "-nan", "none", "null"}
_LARGEST = 1e100
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
_LONGEST_NAME = 1000
# A spreadsheet would run such a cell, or we would take it for a comment. Quotes in front count too, so that adding
# one can be undone.
_FORMULA = re.compile(r"'*[=+\-@\t\r#`]")


class BadLine(UserError):
    def __init__(self, line: int, problem: object) -> None:
        super().__init__(f"line {line}: {problem}")


class NotResults(UserError):
    """A file that is not broken, but holds no results to read. `ours` tells whether it is a benchmark's file at all."""

    def __init__(self, reason: str, ours: bool = True) -> None:
        super().__init__(reason)
        self.ours = ours


def as_text(content: bytes) -> str:
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise BadLine(content.count(b"\n", 0, error.start) + 1, "this is not UTF-8 text. Save it as UTF-8.") from None


@functools.lru_cache(1024)
def keyword(text: str) -> str:
    return re.sub(r"[\s-]+", "_", unicodedata.normalize("NFKC", text).strip().lower())


def identifier(text: str, what: str) -> str:
    if not text.strip():
        raise UserError(f"the {what} is empty. Fill it in, or remove the row.")
    if len(text) > _LONGEST_NAME or _CONTROL.search(text):
        raise UserError(f"the {what} {text[:80]!r} has control characters or is over {_LONGEST_NAME} long. Retype it.")
    return unicodedata.normalize("NFC", text.strip())


def word(text: str, what: str) -> str:
    """A mode, dtype or device, where a stray mark would quietly start another series."""
    if not re.fullmatch(r"[a-z0-9_:]+(\.[a-z0-9_]+)*", spelled := keyword(text)):
        raise UserError(f"{text[:80]!r} is not a {what}. Correct it, or remove the row.")
    return spelled.removeprefix("torch.")


def parse_number(text: str, what: str) -> int | float | None:
    """None for a cell that says there is no figure."""
    if _NUMBER.fullmatch(text) and abs(value := float(text)) < _LARGEST:
        return int(text) if len(text) < 19 and text.isdigit() else value
    if text.lower() in _BLANK:
        return None
    raise UserError(f"{what} is {text[:80]!r}, which is not a plain, finite number. Write it like 1234.5.")


def whole(value: float | None, what: str) -> int | None:
    if value is not None and not (0 <= value < 2**63 and value == int(value)):
        raise UserError(f"{what} is {value}, which is not a count. Write it without separators, like 1024.")
    return None if value is None else int(value)


@dataclass
class CsvRow:
    number: int
    last: int
    """A quoted cell may span lines."""
    cells: list[str]

    def __str__(self) -> str:
        return f"line {self.number}"


@contextlib.contextmanager
def errors_in(place: object) -> Iterator[None]:
    """Starts any error with the file, line or row that it is about."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{place}: {error}") from None


class CsvTable:
    """The rows of a file that are neither blank nor `#` comments, with their cells trimmed."""

    def __init__(self, content: bytes) -> None:
        text = as_text(content)
        self.lines = list(io.StringIO(text, newline=""))
        # Commas between digits may be decimal commas, so they are no evidence.
        sample = re.sub(r'"[^"]*"|(?<=\d),(?=\d)|(?m:^#.*)', "", text[:20_000])
        self.separator = max(",;\t|", key=sample.count)
        self.rows: list[CsvRow] = []
        reader = csv.reader(self.lines, delimiter=self.separator, skipinitialspace=True, strict=True)
        first = 1
        try:
            for row in reader:
                cells = [cell[1:] if cell[:1] == "'" and _FORMULA.match(cell) else cell.strip() for cell in row]
                while cells and not cells[-1]:
                    cells.pop()
                if cells and not _COMMENT.match(row[0]):
                    self.rows.append(CsvRow(first, reader.line_num, cells))
                first = reader.line_num + 1
        except csv.Error as error:
            raise BadLine(first, f"this is not valid CSV ({error}). Look for a stray quote.") from None

    def header(self, wanted: Callable[[set[str]], object]) -> CsvRow | None:
        """The first row, below any title, whose keywords are wanted."""
        return next((row for row in self.rows[:_TITLE_ROWS] if wanted(set(map(keyword, row.cells)))), None)

    def below_title(self) -> list[CsvRow]:
        """For a file without a header, whose rows have at least three cells."""
        return list(itertools.dropwhile(lambda row: len(row.cells) < 3, self.rows))

    def records(self, header: CsvRow) -> Iterator[tuple[CsvRow, dict[str, str]]]:
        """Each row below the header, by keyword. Where files were joined, a header may come again."""
        names, place = _column_names(header), self.rows.index(header)
        for row in self.rows[:place]:
            # A title is not as wide as the table. A sort in a spreadsheet moves rows above their header.
            if len(row.cells) >= max(len(names), 4) and any(map(_is_figure, row.cells)):
                raise above_header(row, header)
        for row in self.rows[place + 1 :]:
            if list(map(keyword, row.cells[:3])) == names[:3]:
                names = _column_names(row)
            elif len(row.cells) > len(names):
                raise BadLine(
                    row.number,
                    f"it has {len(row.cells)} cells, and the header has {len(names)}. "
                    f"Put quotes around any cell that holds {self.separator!r}.",
                )
            else:
                yield row, {name: cell for name, cell in zip(names, row.cells, strict=False) if name}

    @functools.cached_property
    def decimal_comma(self) -> bool:
        found = [cell for row in self.rows for cell in row.cells if "," in cell and _DECIMAL_COMMA.fullmatch(cell)]
        return bool(found) and (self.separator == ";" or not all(map(_GROUPED.fullmatch, found)))

    def number(self, text: str, what: str) -> int | float | None:
        if (grouped := _THOUSANDS.fullmatch(text)) and not re.fullmatch(r".?\d+[.,]\d{3}", text):
            text = text.replace(grouped["mark"], "").replace(",", ".")
        elif self.decimal_comma:
            if "." in text:
                raise UserError(f"{what} is {text!r}, but other numbers have a decimal comma. Use one kind throughout.")
            text = text.replace(",", ".")
        elif "," in text and _GROUPED.fullmatch(text):
            raise UserError(f"{what} is {text!r}: the comma may mark decimals or thousands. Write it like 1234.5.")
        return parse_number(text, what)

    def number_or_text(self, text: str) -> Value:
        try:
            return text if (value := self.number(text, "")) is None else value
        except UserError:
            return text


def _is_figure(text: str) -> bool:
    return bool(_NUMBER.fullmatch(text) or _DECIMAL_COMMA.fullmatch(text))


def above_header(row: CsvRow, header: CsvRow) -> BadLine:
    return BadLine(row.number, f"this row is above the header, which is on line {header.number}. Move the header up.")


def _column_names(header: CsvRow) -> list[str]:
    names = list(map(keyword, header.cells))
    if len(set(filter(None, names))) < len(list(filter(None, names))):
        raise BadLine(header.number, "two columns have the same name. Remove or rename one.")
    return names


def _cell_text(value: Value | None) -> str:
    """Six decimals, as upstream writes them, unless that would lose something."""
    if isinstance(value, str):
        return f"'{value}" if _FORMULA.match(value) else value
    if isinstance(value, float):
        return text if float(text := f"{value:.6f}") == value else repr(value)
    return "" if value is None else str(value)


def csv_text(rows: Iterable[Iterable[Value | None]], separator: str = ",", ending: str = "\n") -> str:
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator=ending).writerows(map(_cell_text, row) for row in rows)
    return text.getvalue()
