"""One flat record for each cell: as JSON lines, CSV or Parquet, out and in."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import fields
from typing import Any

import msgspec

from speedtrap.core.cell import UNKNOWN, Cell
from speedtrap.core.errors import UserError
from speedtrap.core.metrics import METRICS
from speedtrap.core.run import Run
from speedtrap.formats.common.csv_table import (
    CsvRow,
    CsvTable,
    errors_in,
    identifier,
    keyword,
    parse_number,
    whole,
    word,
)
from speedtrap.formats.common.parsed import ParsedRun, iso_time
from speedtrap.formats.upstream.statuses import read_status
from speedtrap.store.imported import Column, Facts, Reading

_FACTS = ("started", "commit", "branch", "machine", "torch_version", "method")
TEXT_COLUMNS = ("run", *(field.name for field in fields(Cell)), "status", "reason", *_FACTS, "workload_hash")
COLUMNS = (*TEXT_COLUMNS, "batch_size")
_CLASH = "metrics."


def planned_record(run_name: str | None, cell: Cell) -> dict[str, Any]:
    return {"run": run_name, **vars(cell)}


def records(run: Run) -> Iterator[dict[str, Any]]:
    """What is unknown or was not measured is absent."""
    facts = Facts.of(run)
    of_run = {name: getattr(facts, name) for name in _FACTS}
    for outcome in run.outcomes:
        always = planned_record(run.name, outcome.cell) | {"status": outcome.status.value, "metrics": outcome.metrics}
        version = {"workload_hash": outcome.workload_hash, "batch_size": outcome.batch_size}
        version["code_hash"] = outcome.code_hash
        yield always | {name: value for name, value in {"reason": outcome.reason, **of_run, **version}.items() if value}


def metric_columns(metrics: Iterable[str]) -> dict[str, str]:
    """The column of each metric, ours first."""
    present = set(metrics)
    ordered = [*(name for name in METRICS if name in present), *sorted(present - METRICS.keys())]
    return {name: _CLASH + name if keyword(name) in COLUMNS else name for name in ordered}


def flat(record: Mapping[str, Any], metrics: Mapping[str, str]) -> dict[str, Any]:
    """With every column. `metrics` is as `metric_columns` gives it."""
    figures = {column: record["metrics"].get(name) for name, column in metrics.items()}
    return {name: record.get(name) for name in COLUMNS} | figures


def nested(row: Mapping[str, Any]) -> dict[str, Any]:
    metrics = {name.removeprefix(_CLASH): value for name, value in row.items() if name not in COLUMNS}
    return {name: row.get(name) for name in COLUMNS} | {"metrics": metrics}


def is_record(keys: Iterable[str]) -> bool:
    return {"workload", "status"} <= set(keys)


class TidyReader:
    def __init__(self) -> None:
        self._runs: dict[tuple[str, ...], ParsedRun] = {}

    def add(self, record: Mapping[str, Any]) -> None:
        text = {name: "" if (value := record.get(name)) is None else str(value) for name in TEXT_COLUMNS}
        key = tuple(text[name] for name in ("run", *_FACTS))
        names = [identifier(text[name] or UNKNOWN, name) for name in ("suite", "config")]
        column = Column(*names, *(word(text[name] or UNKNOWN, name) for name in ("mode", "dtype", "device")))
        if not isinstance(given := record.get("metrics") or {}, dict):
            raise UserError('"metrics" should be an object, such as {"speedup": 1.5}.')
        numbers = {identifier(name, "metric"): parse_number(str(value), name) for name, value in given.items()}
        reading = Reading(
            identifier(text["workload"], "workload"),
            read_status(text["status"])[1],
            text["reason"].encode(errors="replace").decode(),
            {name: float(value) for name, value in numbers.items() if value is not None},
            text["workload_hash"],
            whole(parse_number(str(record.get("batch_size")), "batch_size"), "batch_size"),
        )
        if key not in self._runs:
            facts = {name: text[name] for name in _FACTS} | {"started": text["started"] and iso_time(text["started"])}
            self._runs[key] = ParsedRun(msgspec.convert(facts, Facts), text["run"], anonymous=True)
        self._runs[key].add(column, "", reading)

    def found(self) -> list[ParsedRun]:
        return list(self._runs.values())


def read_csv(table: CsvTable, header: CsvRow) -> list[ParsedRun]:
    reader, spelled = TidyReader(), {keyword(cell): cell for cell in header.cells}
    for line, row in table.records(header):
        with errors_in(line):
            typed: dict[str, Any] = {}
            for name, text in row.items():
                if name in TEXT_COLUMNS:
                    typed[name] = text
                elif name in METRICS or name in COLUMNS:
                    typed[name] = table.number(text, name)
                elif not isinstance(value := table.number_or_text(text), str):
                    typed[spelled.get(name, name)] = value
            reader.add(nested(typed))
    return reader.found()
