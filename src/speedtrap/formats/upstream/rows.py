"""The rows of upstream's harness, to our readings and from our outcomes."""

from __future__ import annotations

import collections
from collections.abc import Iterator

from speedtrap.core.cell import Outcome, Row, Status
from speedtrap.core.errors import UserError
from speedtrap.core.metrics import METRICS, with_compression
from speedtrap.core.run import Run
from speedtrap.formats.common.csv_table import Value
from speedtrap.formats.upstream.statuses import CRASHED, read_status, word_of
from speedtrap.store.imported import ACCURACY, PERFORMANCE, Column, Reading

_GB = 1e9
# Upstream's columns and metrics that we know under another name.
OUR_NAMES = {
    "abs_latency": "latency_ms",
    "compilation_latency": "compile_s",
    "token_per_sec": "tokens_s",
    "memory_bandwidth": "bandwidth_gb_s",
    "memory_bandwidth(gb/s)": "bandwidth_gb_s",
    "compilation_time(s)": "compile_s",
}
_MEMORY = {"eager_peak_mem": "eager_peak_memory_bytes", "dynamo_peak_mem": "peak_memory_bytes"}
_PERFORMANCE_METRICS = {name: name for name in METRICS} | OUR_NAMES | _MEMORY
# In an accuracy file, `compilation_latency` comes from another timer.
_ACCURACY_METRICS = {name: name for name in METRICS}
_COUNTS = ("graph_breaks", "cudagraph_skips")
VERDICT_COLUMNS = {ACCURACY: "accuracy", PERFORMANCE: "speedup"}
"""The column that says how each test went."""
_NO_REASON = "upstream gives no reason"


def targets_of(outcome: Outcome) -> dict[str, float]:
    """By our metrics' names. An imported benchmark keeps its targets in its rows, under its own."""
    imported = {OUR_NAMES.get(name.lower(), name): goal for row in outcome.rows for name, goal in row.targets.items()}
    return imported | outcome.targets


def _metrics(row: Row, names: dict[str, str]) -> dict[str, float]:
    """A zero is upstream's padding, except in a count."""
    metrics = {}
    for column, value in row.values.items():
        if (name := names.get(column)) and not isinstance(value, str) and (value or name in _COUNTS):
            if value < 0 and name != "compile_s":
                raise UserError(f"{column} is {value}, and cannot be below zero. Correct it, or leave it empty.")
            metrics[name] = float(round(value * _GB) if column in _MEMORY else value)
    return metrics


def reading_of(workload: str, row: Row) -> Reading:
    """Also respells the row's status word as upstream would."""
    key, batch_size = VERDICT_COLUMNS[row.test], row.batch_size or None
    verdict = row.values.get(key, 0)
    if row.test == PERFORMANCE and not isinstance(verdict, str):
        if not verdict:
            return Reading(workload, Status.CRASH, f"the performance run failed; {_NO_REASON}", row=row)
        metrics = _metrics(row, _PERFORMANCE_METRICS)
        if "latency_ms" in metrics:
            metrics.setdefault("eager_latency_ms", round(verdict * metrics["latency_ms"], 9))
        # The batch size is all that these files say of a workload, and another one is other work.
        version = f"batch-{row.batch_size}" if row.batch_size else ""
        reason = "there is no accuracy file"
        return Reading(workload, Status.UNCHECKED, reason, metrics, version, batch_size, row)
    word, status = read_status(str(verdict))
    row.values[key] = word
    if row.test == PERFORMANCE and not status.failed and status is not Status.SKIPPED:
        raise UserError(f"speedup is {word!r}, not a number. If this is an accuracy file, name the column accuracy.")
    reason = f"the accuracy run crashed; {_NO_REASON}" if word == CRASHED else f"reported as {word}"
    # The counters of a model that was not run are padding too.
    ran = status in (Status.PASS, Status.WRONG) or (status is Status.UNCHECKED and row.values.get("unique_graphs", 1))
    metrics = _metrics(row, _ACCURACY_METRICS) if ran else {}
    return Reading(workload, status, "" if status is Status.PASS else reason, metrics, "", batch_size, row)


def _counters(outcome: Outcome) -> dict[str, Value]:
    metrics = outcome.metrics
    counters = {
        "calls_captured": outcome.evidence.get("captured_calls"),
        "unique_graphs": outcome.evidence.get("graphs"),
        "graph_breaks": metrics.get("graph_breaks"),
        "unique_graph_breaks": len(outcome.graph_break_reasons) if "graphs" in outcome.evidence else None,
        "cudagraph_skips": metrics.get("cudagraph_skips"),
    }
    return {name: int(value) for name, value in counters.items() if value is not None}


def accuracy_row(outcome: Outcome) -> Row:
    return Row(ACCURACY, {"accuracy": word_of(outcome.status)} | _counters(outcome), outcome.batch_size or 0)


def performance_row(outcome: Outcome) -> Row:
    metrics = outcome.metrics
    if "speedup" not in metrics:
        return Row(PERFORMANCE, {"speedup": 0.0}, 0)
    figures = {
        "speedup": metrics["speedup"],
        "abs_latency": metrics.get("latency_ms"),
        "compilation_latency": metrics.get("compile_s"),
        "compression_ratio": with_compression(metrics).get("compression_ratio"),
        **{column: metrics[name] / _GB for column, name in _MEMORY.items() if name in metrics},
    }
    values: dict[str, Value] = {name: value for name, value in figures.items() if value is not None}
    return Row(PERFORMANCE, values | _counters(outcome), outcome.batch_size)


def _showing_absence(rows: list[Row], tests_of_column: set[str]) -> list[Row]:
    """A missing model shows by its absence among others. If its file had no rows at all, a row has to say so."""
    own, word = {row.test for row in rows}, word_of(Status.MISSING)
    if tests_of_column - own or any(word in row.values.values() for row in rows):
        return rows
    test = PERFORMANCE if ACCURACY in own else ACCURACY
    return [*rows, Row(test, {VERDICT_COLUMNS[test]: word}, 0)]


def rows_of(run: Run) -> Iterator[tuple[Outcome, list[Row]]]:
    """Imported rows as they came, and our own outcomes as upstream would have written them."""
    verbatim = any(outcome.rows for outcome in run.outcomes)
    timed: dict[Column, set[bool]] = collections.defaultdict(set)
    tests: dict[Column, set[str]] = collections.defaultdict(set)
    for outcome in run.outcomes:
        tests[Column.of(outcome.cell)].update(row.test for row in outcome.rows)
        if not outcome.status.failed and outcome.status is not Status.SKIPPED:
            timed[Column.of(outcome.cell)].add("speedup" in outcome.metrics)
    for outcome in run.outcomes:
        if verbatim and outcome.status is Status.MISSING:
            yield outcome, _showing_absence(outcome.rows, tests[Column.of(outcome.cell)])
        elif outcome.rows:
            yield outcome, outcome.rows
        elif outcome.status is Status.SKIPPED or timed[Column.of(outcome.cell)] == {False}:
            yield outcome, [accuracy_row(outcome)]
        else:
            yield outcome, [accuracy_row(outcome), performance_row(outcome)]


def metrics_beyond(outcome: Outcome, row: Row) -> dict[str, float]:
    """Those of an outcome that the row has no column for."""
    held = {_PERFORMANCE_METRICS.get(column) for column in row.values}
    return {name: value for name, value in outcome.metrics.items() if name not in held}
