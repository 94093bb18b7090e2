"""A run, or a plan, as a document."""

from __future__ import annotations

import collections
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence

from speedtrap.core.cell import UNKNOWN, Cell, Outcome, Status
from speedtrap.core.metrics import METRICS, describe, format_bytes
from speedtrap.core.run import Plan, Run
from speedtrap.core.text import duration, plural, printable
from speedtrap.report.render import document as doc

CELL_FIELDS = ("suite", "workload", "config", "mode", "dtype", "device")
# Two tables, because one would not fit a terminal.
_MODEL_COLUMNS = {
    "speedup": "speedup",
    "latency_ms": "latency",
    "compile_s": "compile",
    "warm_compile_s": "warm",
    "peak_memory_bytes": "memory",
    "graph_breaks": "breaks",
}
_RATE_METRICS = ("tokens_s", "first_token_ms", "bandwidth_gb_s", "peak_bandwidth_share", "flop_s", "peak_flop_share")


def varying_fields(cells: Sequence[Cell]) -> list[str]:
    """The fields that tell these cells apart, and always the workload."""
    return [name for name in CELL_FIELDS if name == "workload" or len({getattr(cell, name) for cell in cells}) > 1]


def label(cell: Cell, fields: Sequence[str]) -> str:
    return printable(" ".join(getattr(cell, name) for name in fields))


def _shared(cells: Sequence[Cell]) -> str:
    varying = varying_fields(cells)
    shared = (getattr(cell, name) for cell in cells[:1] for name in CELL_FIELDS if name not in varying)
    return ", ".join(value for value in shared if value != UNKNOWN)


def tally(outcomes: Iterable[Outcome]) -> str:
    counts = collections.Counter(outcome.status for outcome in outcomes)
    return ", ".join(f"{counts[status]} {status}" for status in Status if counts[status])


def _metrics_table(outcomes: Sequence[Outcome], fields: list[str], columns: Mapping[str, str]) -> doc.Table:
    present = [name for name in columns if any(name in outcome.metrics for outcome in outcomes)]
    rows = [
        [
            *(getattr(outcome.cell, name) for name in fields),
            doc.status_span(outcome.status),
            *(METRICS[name].format(outcome.metrics[name]) if name in outcome.metrics else "" for name in present),
        ]
        for outcome in outcomes
    ]
    return doc.Table([*fields, "status", *(columns[name] for name in present)], rows, len(fields) + 1)


def _target_remarks(outcome: Outcome) -> Iterator[str]:
    for name, target in outcome.targets.items():
        metric = describe(name)
        if name in outcome.missed_targets:
            side = "below" if metric.higher_is_better else "above"
            value = metric.format(outcome.metrics[name])
            yield f"{metric.label} is {value}, {side} this device's target of {metric.format(target)}"
        elif name not in outcome.metrics and outcome.ran:
            yield f"it has a target for {name}, which was not measured"


def remarks(outcome: Outcome) -> list[str]:
    not_measured = [f"{name} not measured: {why}" for name, why in outcome.not_measured.items()]
    return [*_target_remarks(outcome), *outcome.notes, *not_measured]


def _remark_lines(outcomes: Sequence[Outcome], fields: Sequence[str]) -> Iterator[doc.Line]:
    cells_of_remark: dict[str, list[Cell]] = {}
    for outcome in outcomes:
        for remark in [f"{outcome.status}: {outcome.reason}"] * bool(outcome.reason) + remarks(outcome):
            cells_of_remark.setdefault(remark, []).append(outcome.cell)
    for remark, affected in cells_of_remark.items():
        others = f" and {len(affected) - 1} more" if len(affected) > 1 else ""
        yield doc.Strong(label(affected[0], fields) + others), ": ", remark


def run_blocks(run: Run) -> Iterator[doc.Block]:
    cells, version = run.plan.cells, run.environment.torch_version
    fields, about = varying_fields(cells), ", ".join(filter(None, [_shared(cells), version and f"torch {version}"]))
    yield doc.Paragraph((doc.Strong(f"Run {run.name}"), about and f": {about}"))
    yield _metrics_table(run.outcomes, fields, _MODEL_COLUMNS)
    if with_rates := [outcome for outcome in run.outcomes if outcome.metrics.keys() & _RATE_METRICS]:
        yield _metrics_table(with_rates, fields, {name: METRICS[name].label for name in _RATE_METRICS})
    yield doc.Bullets(list(_remark_lines(run.outcomes, fields)), "")
    is_idle = all(outcome.status is Status.SKIPPED for outcome in run.outcomes)
    yield doc.Paragraph(f"{plural(len(cells), 'cell')}: {tally(run.outcomes)}." + " Nothing was measured." * is_idle)


def provenance(run: Run) -> list[tuple[str, str]]:
    environment, machine, project = run.environment, run.environment.machine, run.project
    size = f"{plural(machine.cores, 'core')}, {format_bytes(machine.memory_bytes)}" if machine.cores else ""

    def joined(*parts: str) -> str:
        return ", ".join(filter(None, parts))

    def listed(values: Mapping[str, object]) -> str:
        return joined(*(f"{name} {value}" for name, value in values.items()))

    return [
        ("started", joined(run.started[:19].replace("T", " ") + " UTC" * bool(run.started), run.trigger)),
        ("plan", run.plan.name),
        ("machine", joined(machine.host, machine.accelerator, machine.cpu, size)),
        ("torch", joined(environment.torch_version, environment.torch_commit[:12])),
        ("python", joined(environment.python_version, environment.python)),
        ("toolchain", listed(environment.toolchain)),
        ("threads", listed(environment.threads)),
        ("variables", listed(environment.variables)),
        ("project", joined(project.branch, project.commit[:12], "with uncommitted changes" * project.dirty)),
    ]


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
