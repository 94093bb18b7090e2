"""The report's tables of suite × config: this run's figures, and their difference from the base run's."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from speedtrap.analysis.summary import HELD_RUNS, PASS_RATE, SUMMARISED, SUMMARY_METRICS, SummaryScope
from speedtrap.core.cell import UNKNOWN
from speedtrap.core.metrics import METRICS, Metric
from speedtrap.report.model import RunReport, SummaryRow
from speedtrap.report.render import document as doc
from speedtrap.report.views.findings_view import environment_line

SUMMARY_LABELS = {metric: metric.label for metric in SUMMARISED} | {
    METRICS["speedup"]: "geomean speedup",
    METRICS["compression_ratio"]: "compression",
}
_HELD = (
    f"† Counts workloads that stopped working in the last {HELD_RUNS} runs at their last figure, "
    "since it would look better without them."
)


def scope_fields(scopes: Sequence[SummaryScope]) -> list[str]:
    varying = (name for name in vars(scopes[0]) if len({getattr(scope, name) for scope in scopes}) > 1)
    return list(dict.fromkeys(["suite", "config", *varying]))


def _level(row: SummaryRow, metric: Metric) -> str:
    figure = row.figures[metric.name]
    text = "" if figure.value is None else metric.format(figure.value)
    if metric is not PASS_RATE:
        return f"{text}†" if figure.held else text
    unchecked = f", {row.unchecked} unchecked" if row.unchecked else ""
    return f"{text} ({row.passed}/{row.cells}{unchecked})".strip()


def _difference(row: SummaryRow, metric: Metric) -> str:
    if not (common := row.figures[metric.name].common):
        return ""
    before, after = map(metric.format, common[:2])
    if before == after:
        return after
    return f"{before} → {after}" + ("" if metric is PASS_RATE else f" ({metric.format_change(*common[:2])})")


def _in_both(row: SummaryRow) -> int:
    return max((common[2] for name in SUMMARY_METRICS if (common := row.figures[name].common)), default=0)


def summary_blocks(report: RunReport) -> Iterator[doc.Block]:
    if not (rows := report.summaries):
        return
    fields = scope_fields([row.scope for row in rows])
    metrics = [PASS_RATE, *(METRICS[name] for name in SUMMARY_METRICS if any(row.figures[name].value for row in rows))]
    headers = [SUMMARY_LABELS[metric] for metric in metrics]

    def label(row: SummaryRow) -> list[str]:
        return [getattr(row.scope, name) for name in fields]

    shared = (value for name, value in vars(rows[0].scope).items() if name not in (*fields, "method"))
    yield doc.Heading(f"Summary: {', '.join(value for value in shared if value not in ('', UNKNOWN))}".rstrip(": "))
    levels = [[*label(row), *(_level(row, metric) for metric in metrics)] for row in rows]
    yield doc.Table([*fields, *headers], levels, len(fields))
    if any(figure.held for row in rows for figure in row.figures.values()):
        yield doc.Paragraph(_HELD)
    if not report.difference:
        return
    yield doc.Heading(f"From {report.difference.base} to {report.run}")
    yield doc.Paragraph(["Over the workloads that both measured. What differed: ", *environment_line(report.altered)])
    if common := [row for row in rows if any(figure.common for figure in row.figures.values())]:
        moves = [[*label(row), str(_in_both(row)), *(_difference(row, metric) for metric in metrics)] for row in common]
        yield doc.Table([*fields, "in both", *headers], moves, len(fields))
