"""A run, or a plan, as a document."""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence

from speedtrap.analysis.best_config import BestConfig, Choice, best_configs
from speedtrap.core.cell import LAYOUT, UNKNOWN, UNTUNED_LATENCY, Cell, Outcome, Status, count_statuses
from speedtrap.core.metrics import describe
from speedtrap.core.run import Plan, Run
from speedtrap.core.text import commas, duration, listed, plural, printable, tally
from speedtrap.report.facts import remarks
from speedtrap.report.render import document as doc

CELL_FIELDS = ("suite", "workload", "config", "mode", "dtype", "device")
# Two tables, because one would not fit a terminal.
_MODEL_COLUMNS = {
    "speedup": "speedup",
    "latency_ms": "latency",
    "compile_s": "compile",
    "warm_compile_s": "warm",
    "peak_memory_bytes": "memory",
    "eager_peak_memory_bytes": "in eager",
    "graph_breaks": "breaks",
}
_RATE_METRICS = ("tokens_s", "first_token_ms", "bandwidth_gb_s", "peak_bandwidth_share", "flop_s", "peak_flop_share")


def varying_fields(cells: Sequence[Cell]) -> list[str]:
    """The fields that tell these cells apart, and always the workload."""
    return [name for name in CELL_FIELDS if name == "workload" or len({getattr(cell, name) for cell in cells}) > 1]


def label(cell: Cell, fields: Sequence[str]) -> str:
    return printable(" ".join(getattr(cell, name) for name in fields))


def cell_table(
    cells: Sequence[Cell], fields: Sequence[str], columns: Mapping[str, Iterable[doc.Span]], numbers_from: int | None
) -> doc.Table:
    """The cells' fields, then more columns by header. `numbers_from` counts from the first of those."""
    every = [*([getattr(cell, name) for cell in cells] for name in fields), *columns.values()]
    first_number = None if numbers_from is None else len(fields) + numbers_from
    return doc.Table([*fields, *columns], list(zip(*every, strict=True)), first_number)


def metric_columns(rows: Sequence[Mapping[str, float]], headers: Mapping[str, str]) -> dict[str, list[str]]:
    """`headers` are by metric. One that no row has is left out."""
    return {
        header: [describe(name).format(row[name]) if name in row else "" for row in rows]
        for name, header in headers.items()
        if any(name in row for row in rows)
    }


def _surprise_columns(outcomes: Sequence[Outcome]) -> dict[str, list[str]]:
    """What a user's own program would meet, though the cell passes. A column that no cell needs is left out."""
    untuned = [outcome.evidence.get(UNTUNED_LATENCY) for outcome in outcomes]
    columns = {
        "default malloc": [describe("latency_ms").format(float(value)) if value else "" for value in untuned],
        "layout": [str(outcome.evidence.get(LAYOUT, "")) for outcome in outcomes],
    }
    return {header: column for header, column in columns.items() if any(column)}


def _metrics_table(
    outcomes: Sequence[Outcome], fields: list[str], headers: Mapping[str, str], more: Mapping[str, list[str]]
) -> doc.Table:
    statuses = {"status": [doc.status_span(outcome.status) for outcome in outcomes]}
    metrics = metric_columns([outcome.metrics for outcome in outcomes], headers)
    return cell_table([outcome.cell for outcome in outcomes], fields, {**statuses, **metrics, **more}, 1)


def _remark_lines(outcomes: Sequence[Outcome], fields: Sequence[str]) -> Iterator[doc.Line]:
    cells_of_remark: dict[str, list[Cell]] = {}
    for outcome in outcomes:
        for remark in filter(None, [outcome.reason and f"{outcome.status}: {outcome.reason}", *remarks(outcome)]):
            cells_of_remark.setdefault(remark, []).append(outcome.cell)
    for remark, affected in cells_of_remark.items():
        others = f" and {len(affected) - 1} more" if len(affected) > 1 else ""
        yield doc.Strong(label(affected[0], fields) + others), ": ", remark


def _choice_name(choice: Choice) -> str:
    if not choice.outcome:
        # Plain "eager" is the name of a config.
        return "eager (no compile)"
    return choice.outcome.cell.config + (" (unchecked)" if choice.outcome.status is Status.UNCHECKED else "")


def _best_line(best: BestConfig, fields: Sequence[str]) -> doc.Line:
    names, fastest = [*map(_choice_name, best.choices)], best.choices[0]
    if len(names) > 1:
        text = f"{listed(names, len(names))} cannot be told apart"
    else:
        text = f"{names[0]} is fastest" + (f", at {fastest.speedup:.2f}x" if fastest.outcome else "")
    if repaid := best.soonest_repaid:
        whose = f"{_choice_name(repaid)} repays" if len(names) > 1 else "it repays"
        text += f"; {whose} its compile after {plural(repaid.calls or 1, 'call')}"
    return doc.Strong(label(best.cell, [name for name in fields if name != "config"])), ": ", text


def run_blocks(run: Run) -> Iterator[doc.Block]:
    cells, version = run.plan.cells, run.environment.torch_version
    fields = varying_fields(cells)
    shared = (value for cell in cells[:1] for name, value in vars(cell).items() if name not in fields)
    about = commas([*(value for value in shared if value != UNKNOWN), version and f"torch {version}"])
    yield doc.Paragraph((doc.Strong(f"Run {run.name}"), about and f": {about}"))
    yield _metrics_table(run.outcomes, fields, _MODEL_COLUMNS, _surprise_columns(run.outcomes))
    if with_rates := [outcome for outcome in run.outcomes if outcome.metrics.keys() & _RATE_METRICS]:
        yield _metrics_table(with_rates, fields, {name: describe(name).label for name in _RATE_METRICS}, {})
    yield doc.Bullets(list(_remark_lines(run.outcomes, fields)), "")
    counts = count_statuses(outcome.status for outcome in run.outcomes)
    idle = " Nothing was measured." if counts.keys() <= {Status.SKIPPED} else ""
    yield doc.Paragraph(f"{plural(len(cells), 'cell')}: {tally(counts)}.{idle}")
    yield doc.Bullets([_best_line(best, fields) for best in best_configs(run.outcomes, run.plan.configs)], "")


def expected_seconds(cells: Sequence[Cell], past: Mapping[Cell, float]) -> float | None:
    """A cell without a history is taken to be as long as the average of the others."""
    known = [past[cell] for cell in cells if cell in past] or past.values()
    return statistics.fmean(known) * len(cells) if known else None


def plan_blocks(plan: Plan, past: Mapping[Cell, float], workers: int) -> Iterator[doc.Block]:
    skips = {cell: plan.skip_reason(cell) for cell in plan.cells}
    rows = [
        [*vars(cell).values(), f"skipped: {skip}" if skip else duration(past[cell]) if cell in past else ""]
        for cell, skip in skips.items()
    ]
    yield doc.Table([*CELL_FIELDS, "expected"], rows)
    runnable = [cell for cell, skip in skips.items() if not skip]
    skipped = f", of which {len(skips) - len(runnable)} skipped" if len(runnable) < len(skips) else ""
    known = sum(cell in past for cell in runnable)
    total = known and expected_seconds(runnable, past)
    estimate = (
        f"About {duration(total / workers)}, from the history of {known}." if total else "No history to time it by."
    )
    yield doc.Paragraph(f"{plural(len(skips), 'cell')}{skipped}. {estimate}")
