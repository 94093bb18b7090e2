"""Upstream's files of expected results, read so that an update changes only the lines that it must."""

from __future__ import annotations

import codecs
from dataclasses import dataclass
from pathlib import Path

from speedtrap.formats.common.csv_table import BadLine, CsvRow, CsvTable, csv_text, errors_in, identifier, keyword
from speedtrap.formats.common.input_files import read_file
from speedtrap.system.disk import publish

DTYPE_COLUMNS = ("float32", "bfloat16", "float16", "amp_bf16", "amp_fp16", "amp")
BAND_COLUMNS = ("name", "metric", "expected", "noise")
MODEL_BREAKS = "model_graph_breaks"
"""Our count in training. Upstream's checkers pass over a column that they do not know."""
_JUDGED = {"accuracy", "graph_breaks", MODEL_BREAKS, "expected", *DTYPE_COLUMNS}


def find_header(table: CsvTable) -> CsvRow | None:
    return table.header(lambda words: "name" in words and words & _JUDGED)


@dataclass
class ExpectedRow:
    name: str
    cells: dict[str, str]
    line: CsvRow | None = None
    changed: bool = False


class ExpectedFile:
    def __init__(self, path: Path, content: bytes | None = None) -> None:
        self.path = path
        self._content = read_file(path) if content is None else content
        self.table = table = CsvTable(self._content)
        self._header = find_header(table)
        if self._header:
            self.columns = list(map(keyword, self._header.cells))
            records = list(table.records(self._header))
        else:
            self.columns = list(BAND_COLUMNS)
            records = [(row, dict(zip(BAND_COLUMNS, row.cells, strict=False))) for row in table.below_title()]
            if not records or any(len(row.cells) != len(BAND_COLUMNS) for row, _ in records):
                line = next((row.number for row, _ in records if len(row.cells) != len(BAND_COLUMNS)), 1)
                raise BadLine(
                    line,
                    "expected results have the header name,accuracy,graph_breaks, or name and a column for each "
                    "dtype, or no header and rows of name,metric,expected,noise.",
                )
        self._columns_at_first = len(self.columns)
        self.entries: list[ExpectedRow] = []
        seen: dict[tuple[str, str], int] = {}
        for row, cells in records:
            with errors_in(row):
                entry = ExpectedRow(identifier(cells.get("name", ""), "name"), cells, row)
            if (first := seen.setdefault((entry.name, cells.get("metric", "")), row.number)) != row.number:
                raise BadLine(row.number, f"{entry.name} is also on line {first}. Remove one.")
            self.entries.append(entry)

    def add(self, name: str) -> ExpectedRow:
        self.entries.append(ExpectedRow(name, {"name": name}))
        return self.entries[-1]

    def set(self, entry: ExpectedRow, column: str, text: str) -> None:
        if column not in self.columns:
            self.columns.append(column)
        entry.changed |= entry.cells.get(column) != text
        entry.cells[column] = text

    def save(self) -> int:
        """Returns how many rows changed. Comments, blank lines, the separator and the line ends stay."""
        lines, changed = list(self.table.lines), [entry for entry in self.entries if entry.changed]
        if not changed:
            return 0
        ending = lines[0][len(lines[0].rstrip("\r\n")) :] or "\n"
        if not lines[-1].endswith(("\r", "\n")):
            lines[-1] += ending
        wider = self.columns[self._columns_at_first :]
        replacements: list[tuple[CsvRow | None, list[str]]] = []
        if self._header and wider:
            replacements.append((self._header, [*self._header.cells, *wider]))
        replacements += [
            (entry.line, [entry.cells.get(column, "") for column in self.columns])
            for entry in self.entries
            if entry.changed or (wider and entry.line)
        ]
        for line, cells in replacements:
            text = csv_text([cells], self.table.separator, ending)
            if line:
                lines[line.number - 1 : line.last] = [text, *[""] * (line.last - line.number)]
            else:
                lines.append(text)
        encoding = "utf-8-sig" if self._content.startswith(codecs.BOM_UTF8) else "utf-8"
        publish(self.path.resolve(), "".join(lines).encode(encoding))
        return len(changed)
