"""The performance and accuracy files of upstream's harness."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence

import msgspec

from speedtrap.core.cell import UNKNOWN, Cell, Row
from speedtrap.core.errors import UserError
from speedtrap.formats.common.csv_table import (
    BadLine,
    CsvRow,
    CsvTable,
    Value,
    above_header,
    csv_text,
    errors_in,
    identifier,
    keyword,
    whole,
    word,
)
from speedtrap.formats.common.parsed import ParsedRun
from speedtrap.formats.upstream.names import DEVICES, FileName
from speedtrap.formats.upstream.rows import VERDICT_COLUMNS, reading_of
from speedtrap.store.imported import ACCURACY, PERFORMANCE, Column, Facts

KEYS = ("dev", "name", "batch_size")
_FIGURES = ("speedup", "abs_latency", "compilation_latency", "compression_ratio", "eager_peak_mem", "dynamo_peak_mem")
_COUNTERS = ("calls_captured", "unique_graphs", "graph_breaks", "unique_graph_breaks")
_LATER = ("autograd_captures", "autograd_compiles", "cudagraph_skips")
_NEWEST = (*_COUNTERS[:2], "fallbacks_to_eager", *_COUNTERS[2:], *_LATER)
_SEPTEMBER_2022 = ("speedup", "start_latency", "peak_memory")
# The columns after the keys in every era, oldest first. A file that lost its header is known by its width.
_ERAS: dict[str, tuple[tuple[str, ...], ...]] = {
    PERFORMANCE: (
        _FIGURES[:1],
        ("speedup", "compilation_latency", "compression_ratio"),
        _FIGURES[:4],
        (*_FIGURES, *_COUNTERS),
        (*_FIGURES, *_COUNTERS, *_LATER[:2]),
        (*_FIGURES, *_COUNTERS, *_LATER),
        (*_FIGURES, *_NEWEST),
    ),
    ACCURACY: (
        ("accuracy",),
        ("accuracy", *_COUNTERS),
        ("accuracy", *_COUNTERS, *_LATER[:2]),
        ("accuracy", *_COUNTERS, *_LATER),
        ("accuracy", *_COUNTERS, *_LATER, "compilation_latency"),
        ("accuracy", *_NEWEST, "compilation_latency"),
    ),
}
USUAL_COLUMNS = {PERFORMANCE: _ERAS[PERFORMANCE][3], ACCURACY: _ERAS[ACCURACY][1]}
_NUMERIC = {*_FIGURES, *_NEWEST, *_SEPTEMBER_2022}
_DEVICE = re.compile(r"([a-z][a-z0-9_]*)(:\d+)?")
_WORD = re.compile(r"[A-Za-z_]{3,}[\w ]*")
_ZERO = re.compile(r"0([.,]0*)?")
# Columns that people add when they gather several files in one sheet.
_OF_CELL = {"suite": identifier, "config": identifier, "mode": word, "dtype": word}
_OF_FILE = ("compiler", "backend", "run", "date", "commit", "machine")


def _find_header(table: CsvTable) -> CsvRow | None:
    return table.header(lambda words: {"dev", "name"} <= words or {"name", "speedup"} <= words)


def is_harness_file(table: CsvTable) -> bool:
    """With its header, or without."""
    return bool(_find_header(table)) or any(map(_is_result, table.below_title()[:1]))


def _is_result(row: CsvRow) -> bool:
    return len(row.cells) >= 4 and row.cells[0].lower() in DEVICES


def _headerless(table: CsvTable, name: FileName) -> tuple[str, list[tuple[CsvRow, dict[str, str]]]]:
    rows = table.below_title()
    has_words = any(_WORD.fullmatch(cell) for row in rows for cell in row.cells[3:4])
    has_figures = any(re.match(r"[0.,]*[1-9]", cell) for row in rows for cell in row.cells[3:4])
    test = name.test or (ACCURACY if has_words and not has_figures else PERFORMANCE)
    by_width = {len(KEYS) + len(columns): columns for columns in _ERAS[test]}
    widest = max(rows, key=lambda row: len(row.cells))
    if len(widest.cells) == 6 and not name.test:
        # Two eras have six columns, and only the later one has the test in its file names.
        by_width[6] = _SEPTEMBER_2022 if name.complete else ()
    # When every model failed, the rows are a verdict and some padding, and need be as wide as no era.
    only_failures = not has_figures and all(_ZERO.fullmatch(cell) for row in rows for cell in row.cells[4:])
    if not (columns := by_width.get(len(widest.cells)) or (_ERAS[test][0] if only_failures else ())):
        raise BadLine(
            widest.number, f"there is no header, and {len(widest.cells)} cells do not tell the columns. Add the header."
        )
    return test, [(row, dict(zip((*KEYS, *columns), row.cells, strict=False))) for row in rows]


def records(table: CsvTable, name: FileName) -> tuple[str, list[tuple[CsvRow, dict[str, str]]]]:
    """The test that the file is of, and its rows by column."""
    if not (header := _find_header(table)):
        return _headerless(table, name)
    if stray := next(filter(_is_result, table.rows[: table.rows.index(header)]), None):
        raise above_header(stray, header)
    words = set(map(keyword, header.cells))
    if not words & {"speedup", "accuracy"}:
        raise BadLine(header.number, "the header needs a column `name`, and one called `speedup` or `accuracy`.")
    return PERFORMANCE if "speedup" in words else ACCURACY, list(table.records(header))


def _row(table: CsvTable, test: str, record: dict[str, str], compiler: str) -> Row:
    values: dict[str, Value] = {}
    for column, text in record.items():
        if column in KEYS or column in _OF_CELL or not text:
            continue
        if column in ("accuracy", "tag"):
            values[column] = text
        elif column not in _NUMERIC:
            values[column] = table.number_or_text(text)
        elif column == "speedup" and _WORD.fullmatch(text) and text.lower() not in ("nan", "none", "null", "inf"):
            values[column] = text
        elif (number := table.number(text, column)) is not None:
            values[column] = number
    if test == ACCURACY and "accuracy" not in values:
        raise UserError("it has no status. Fill it in, or remove the row.")
    batch_size = whole(table.number(record.get("batch_size", ""), "batch_size"), "batch_size")
    return Row(test, values, batch_size, compiler)


def _device(text: str) -> str:
    if not (found := _DEVICE.fullmatch(keyword(text))):
        raise UserError(f"{text[:80]!r} is not a device. Write it like cuda or cpu, or remove the row.")
    return found[1]


def read(table: CsvTable, name: FileName, stated: Column | None = None) -> ParsedRun:
    test, lines = records(table, name)
    found = ParsedRun(Facts(machine=name.machine), anonymous=not name.complete)
    if not lines and name.complete:
        found.sheets[stated or name.column(name.device), test] = []
    _refuse_cut_short(table, lines)
    # Rows with different tags are different experiments, not repeats.
    tagged = len({record.get("tag") for _, record in lines}) > 1
    firsts: dict[Cell, dict[str, str]] = {}
    for line, record in lines:
        with errors_in(line):
            workload = identifier(record.get("name", ""), "name")
            column = stated or name.column(_device(record["dev"]) if "dev" in record else name.device)
            if own := {field: spell(record[field], field) for field, spell in _OF_CELL.items() if record.get(field)}:
                column = msgspec.structs.replace(column, **own)
            if tagged:
                config = f"{column.config}@{identifier(record.get('tag') or UNKNOWN, 'tag')}"
                column = msgspec.structs.replace(column, config=config)
            if (first := firsts.setdefault(column.cell(workload), record)) is not record:
                _refuse_other_run(first, record)
            as_named = name.complete and name.suite == column.suite and not tagged and "config" not in own
            for its_test, cells in _by_test(record, test).items():
                row = _row(table, its_test, cells, name.compiler if as_named else "")
                found.add(column, its_test, reading_of(workload, row))
    return found


def _by_test(record: dict[str, str], usual: str) -> dict[str, dict[str, str]]:
    """Files of the two tests get joined: one below the other, or side by side."""
    tests = [test for test, column in VERDICT_COLUMNS.items() if record.get(column)] or [usual]
    if len(tests) == 1:
        return {tests[0]: record}
    return {
        PERFORMANCE: {column: text for column, text in record.items() if column != "accuracy"},
        ACCURACY: {column: text for column, text in record.items() if column not in _FIGURES},
    }


def _refuse_other_run(first: dict[str, str], repeat: dict[str, str]) -> None:
    if column := next((column for column in _OF_FILE if first.get(column, "") != repeat.get(column, "")), ""):
        raise UserError(
            f"{repeat['name']} comes again with another {column}, so it is no repeat. Give each {column} its own file."
        )


def _refuse_cut_short(table: CsvTable, lines: Sequence[tuple[CsvRow, dict[str, str]]]) -> None:
    """A copy that was cut off ends inside a row, whose last number would read as a smaller one."""
    if lines and not table.lines[-1].endswith(("\n", "\r")):
        last, widest = lines[-1][0], max(table.rows, key=lambda row: len(row.cells))
        failure = len(last.cells) == 4 and re.fullmatch(r"0[.,]0+|[A-Za-z_]\w*", last.cells[3])
        short = last.last == len(table.lines) and table.lines[-1].count(table.separator) < len(widest.cells) - 1
        if short and not failure:
            raise BadLine(last.number, "the file ends in the middle of this row. Copy it again, or remove the row.")


def columns_of(rows: Sequence[Row]) -> list[str]:
    """Those of the earliest era that holds all that the rows do, and then any others."""
    used = dict.fromkeys(column for row in rows for column in row.values)
    known = used.keys() & _NUMERIC
    eras = [*_ERAS[rows[0].test], _SEPTEMBER_2022]
    era = next((columns for columns in eras if known <= set(columns)), ())
    return list(dict.fromkeys([*(used.keys() & {"tag"}), *era, *used]))


def lines_of(columns: Sequence[str], rows: Sequence[tuple[Cell, Row]]) -> Iterator[list[Value | None]]:
    for cell, row in rows:
        # Upstream's scripts expect a failure to be padded with zeros. Elsewhere a zero would pass for a figure.
        padding = 0 if row.values.get("speedup") == 0 else None
        yield [cell.device, cell.workload, row.batch_size, *(row.values.get(name, padding) for name in columns)]


def text_of(columns: Sequence[str], lines: Iterable[Sequence[Value | None]]) -> str:
    return csv_text([[*KEYS, *columns], *lines])
