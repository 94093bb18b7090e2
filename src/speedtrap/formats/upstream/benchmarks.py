"""Results of upstream's other benchmarks, which are named figures without an accuracy test: gpt_fast and pr_time."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any

from speedtrap.core.cell import UNKNOWN, Outcome, Row, Status
from speedtrap.core.errors import UserError
from speedtrap.core.metrics import METRICS
from speedtrap.formats.common.csv_table import CsvRow, CsvTable, Value, csv_text, errors_in, identifier, keyword, word
from speedtrap.formats.common.parsed import ParsedRun
from speedtrap.formats.upstream.rows import OUR_NAMES, targets_of
from speedtrap.formats.upstream.statuses import read_status
from speedtrap.store.imported import Column, Facts, Reading

GPT_FAST_SUITE = "gpt_fast"
GPT_FAST_NAME = "PyTorch gpt-fast benchmark"
GPT_FAST_FILE = "gpt_fast_benchmark.csv"
_MODEL, _KERNEL = "OSS model", "micro-benchmark"
GPT_FAST_KINDS = {"generate": _MODEL, "micro": _KERNEL}
"""Our suites that do gpt_fast's work, and what it calls their workloads."""
_GPT_FAST_METRICS = {
    "tokens_s": "token_per_sec",
    "bandwidth_gb_s": "memory_bandwidth(GB/s)",
    "compile_s": "compilation_time(s)",
    "peak_flop_share": "flops_utilization",
}
_SPELLED = {"memory_bandwidth(gb/s)": "memory_bandwidth(GB/s)", "memory_bandwidth": "memory_bandwidth(GB/s)"}


def reading_of(workload: str, row: Row) -> Reading:
    """Targets stay in the row: upstream's are for one GPU, and it never enforces them."""
    metrics = {
        OUR_NAMES.get(name.lower(), name): float(value)
        for name, value in row.values.items()
        if not isinstance(value, str)
    }
    status, reason = Status.UNCHECKED, "this benchmark does not compare outputs"
    if isinstance(verdict := row.values.get("accuracy"), str):
        spelled, status = read_status(verdict)
        reason = "" if status is Status.PASS else f"reported as {spelled}"
    elif not metrics or 0 in (metrics.get("tokens_s"), metrics.get("bandwidth_gb_s"), metrics.get("speedup")):
        status, reason, metrics = Status.CRASH, "it reported no figure, and no reason", {}
    return Reading(workload, status, reason, metrics, batch_size=row.batch_size, row=row)


def _about(kind: str) -> dict[str, Any]:
    return {"benchmark": {"name": GPT_FAST_NAME}, "model": {"type": kind, "origins": ["pytorch"]}}


def gpt_fast_row(outcome: Outcome) -> Row:
    """One of our kernels or generations as gpt_fast would have reported it."""

    def renamed(figures: dict[str, float]) -> dict[str, float]:
        return {theirs: figures[ours] for ours, theirs in _GPT_FAST_METRICS.items() if ours in figures}

    about = _about(GPT_FAST_KINDS[outcome.cell.suite])
    return Row("", {**renamed(outcome.metrics)}, targets=renamed(targets_of(outcome)), record=about)


class Collector:
    """Gathers figures that come one at a time into rows. A figure that comes again starts a repeat."""

    def __init__(self) -> None:
        self._rows: dict[tuple[str, Column, str], list[Row]] = {}

    def row_for(self, machine: str, column: Column, workload: str, metric: str, record: dict[str, Any]) -> Row:
        rows = self._rows.setdefault((machine, column, workload), [])
        if not rows or metric in rows[-1].values:
            rows.append(Row("", {}, record=record))
        return rows[-1]

    def found(self) -> list[ParsedRun]:
        by_machine: dict[str, ParsedRun] = {}
        for (machine, column, workload), rows in self._rows.items():
            found = by_machine.setdefault(machine, ParsedRun(Facts(machine=machine), anonymous=True))
            for row in rows:
                found.add(column, "", reading_of(workload, row))
        return list(by_machine.values())


def find_gpt_fast_header(table: CsvTable) -> CsvRow | None:
    return table.header(lambda words: {"metric", "actual"} <= words or any("[actual]" in word for word in words))


def _figures(record: dict[str, str]) -> Iterator[tuple[str, str, str]]:
    """Metric, actual and target, from a row of the long form or of the earlier, wide one."""
    if "metric" in record:
        if not re.fullmatch(r"[\w(/%.]*[\w)%]+", metric := keyword(record["metric"])):
            raise UserError(f"{metric[:80]!r} is not a metric's name. Correct it, or remove the row.")
        yield metric, record.get("actual", ""), record.get("target", "")
    for column, text in record.items():
        if column.endswith("[actual]"):
            stem = column.removesuffix("[actual]")
            yield stem.rstrip("_"), text, record.get(f"{stem}[target]", "")


def read_gpt_fast(table: CsvTable, header: CsvRow) -> list[ParsedRun]:
    collector = Collector()
    for line, record in table.records(header):
        with errors_in(line):
            workload = identifier(record.get("name", ""), "name")
            dtype = word(record.get("dtype") or record.get("mode", ""), "dtype")
            device = word(record.get("device") or UNKNOWN, "device")
            column = Column(GPT_FAST_SUITE, UNKNOWN, "inference", dtype, device)
            kind = _KERNEL if record.get("is_model", "").lower() == "false" else _MODEL
            if not (figures := list(_figures(record))):
                raise UserError("it has no figure. Fill it in, or remove the row.")
            for name, actual, target in figures:
                metric = _SPELLED.get(name, name)
                row = collector.row_for(record.get("arch", ""), column, workload, metric, _about(kind))
                if (value := table.number(actual, f"the actual {metric}")) is not None:
                    row.values[metric] = value
                if (least := table.number(target, f"the target of {metric}")) is not None:
                    row.targets[metric] = least
    return collector.found()


def gpt_fast_text(outcomes: Sequence[Outcome], machine: str) -> str:
    lines: list[Sequence[Value | None]] = [
        ("name", "metric", "target", "actual", "dtype", "device", "arch", "is_model")
    ]
    for outcome in outcomes:
        cell = outcome.cell
        for row in outcome.rows:
            is_model = str(row.record.get("model", {}).get("type") != _KERNEL)
            lines += [
                (cell.workload, name, row.targets.get(name), value, cell.dtype, cell.device, machine, is_model)
                for name, value in row.values.items()
            ]
    return csv_text(lines)


def named_figures(table: CsvTable, width: int) -> bool:
    """Whether it starts `benchmark,metric,number`: three cells for pr_time's results, four for what it expects."""
    cells = next((row.cells for row in table.below_title()), [])
    return len(cells) == width and ((metric := keyword(cells[1])) in METRICS or "instruction" in metric)


def read_named_figures(table: CsvTable) -> list[ParsedRun]:
    collector, column = Collector(), Column("pr_time_benchmarks", UNKNOWN, UNKNOWN, UNKNOWN, UNKNOWN)
    for line in table.below_title():
        with errors_in(line):
            if len(line.cells) != 3 or (value := table.number(line.cells[2], "the value")) is None:
                raise UserError("a row should be: benchmark, metric, value.")
            metric = keyword(identifier(line.cells[1], "metric"))
            collector.row_for("", column, identifier(line.cells[0], "name"), metric, {}).values[metric] = value
    return collector.found()
