"""What upstream's harness leaves behind: its CSV, and the lines that scripts read."""

from __future__ import annotations

import dataclasses
import statistics
from collections.abc import Sequence
from pathlib import Path

from speedtrap.core.cell import Outcome, Row, Status
from speedtrap.core.errors import UserError
from speedtrap.formats.common.csv_table import CsvTable, Value, errors_in
from speedtrap.formats.common.input_files import read_file
from speedtrap.formats.upstream import harness_csv
from speedtrap.formats.upstream.names import parse_file_name
from speedtrap.formats.upstream.rows import accuracy_row, performance_row
from speedtrap.formats.upstream.statuses import word_of
from speedtrap.store.imported import ACCURACY
from speedtrap.system.disk import writing


class Output:
    """Made before anything is measured, so that a file which cannot be continued costs no time."""

    def __init__(self, path: Path, test: str, append: bool, tag: str | None, warm: bool) -> None:
        self._path, self._test, self._append, self._tag, self._warm = path, test, append, tag, warm
        self._earlier()

    def _earlier(self) -> list[dict[str, Value]]:
        if not (self._append and self._path.is_file() and (content := read_file(self._path)).strip()):
            return []
        with errors_in(self._path):
            table = CsvTable(content)
            if not harness_csv.is_harness_file(table):
                raise UserError("it is not a file of the harness, so no row can be added. Choose another --output.")
            test, records = harness_csv.records(table, parse_file_name(self._path.name))
            if test != self._test:
                raise UserError(f"it holds {test} rows, so {self._test} rows cannot be added. Choose another --output.")
        return [
            {name: text if name == "name" else table.number_or_text(text) for name, text in record.items()}
            for _, record in records
        ]

    def begin(self) -> None:
        """A run that is cut short must not leave the last one's rows to be taken for its own."""
        if not self._append and self._path.is_file():
            self._path.resolve().unlink()

    def _row(self, outcome: Outcome) -> Row:
        if self._test == ACCURACY:
            return accuracy_row(outcome)
        if self._warm and "warm_compile_s" in outcome.metrics:
            outcome = dataclasses.replace(
                outcome, metrics=outcome.metrics | {"compile_s": outcome.metrics["warm_compile_s"]}
            )
        return performance_row(outcome)

    def write(self, outcomes: Sequence[Outcome]) -> None:
        """As upstream, it has no row for a model that its lists skip."""
        earlier, tag = self._earlier(), {"tag": self._tag} if self._tag else {}
        rows = [(outcome.cell, self._row(outcome)) for outcome in outcomes if outcome.status is not Status.SKIPPED]
        for _, row in rows:
            rounded = {name: round(value, 6) for name, value in row.values.items() if isinstance(value, float)}
            row.values |= rounded | tag
        used = [name for record in earlier for name in record if name not in harness_csv.KEYS]
        usual = [*tag, *harness_csv.USUAL_COLUMNS[self._test]]
        columns = list(dict.fromkeys([*usual, *used, *(name for _, row in rows for name in row.values)]))
        kept = [[record.get(name) for name in (*harness_csv.KEYS, *columns)] for record in earlier]
        with writing(self._path) as file:
            file.write(harness_csv.text_of(columns, [*kept, *harness_csv.lines_of(columns, rows)]).encode())

    def lines(self, outcomes: Sequence[Outcome], summary: bool) -> list[str]:
        """With one model, the last is its speedup or status alone, which is what a bisection reads."""
        printed = []
        for outcome in outcomes:
            cell, timed = outcome.cell, self._test != ACCURACY and "speedup" in outcome.metrics
            heading = f"{cell.device:4} {'train' if cell.mode == 'training' else 'eval':5} {cell.workload}"
            result = f"{outcome.metrics['speedup']:.3f}x" if timed else word_of(outcome.status)
            printed += [f"{heading:45} {result}"] if summary else [heading, result]
        ran = [outcome for outcome in outcomes if outcome.status is not Status.SKIPPED]
        speedups = [outcome.metrics["speedup"] for outcome in ran if "speedup" in outcome.metrics]
        if summary and ran:
            passed = sum(not outcome.status.failed for outcome in ran)
            printed.append(f"accuracy pass_rate={100 * passed / len(ran):.2f}%")
        if summary and speedups and self._test != ACCURACY:
            printed.append(
                f"speedup gmean={statistics.geometric_mean(speedups):.2f}x mean={statistics.fmean(speedups):.3f}x"
            )
        return printed
