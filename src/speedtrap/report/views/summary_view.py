"""The report's tables of suite × config: this run's figures, and their difference from the base run's."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from speedtrap.analysis.findings.titles import change_text, figure
from speedtrap.analysis.summary import HELD_RUNS, Scope
from speedtrap.core.cell import UNKNOWN
from speedtrap.report.model import RunReport, SummaryRow
from speedtrap.report.render import document as doc
from speedtrap.report.views.findings_view import altered_line

SUMMARY_LABELS = {
    "pass_rate": "pass rate",
    "speedup": "geomean speedup",
    "compile_s": "compile time",
    "compression_ratio": "compression",
    "latency_ms": "latency",
}
_HELD = (
    f"† Counts workloads that stopped working in the last {HELD_RUNS} runs at their last figure, "
    "since it would look better without them."
)


def summary_text(metric: str, value: float | None) -> str:
    return "" if value is None else f"{value:.0%}" if metric == "pass_rate" else figure(metric, value)


def scope_fields(scopes: Sequence[Scope]) -> list[str]:
    varying = (name for name in vars(scopes[0]) if len({getattr(each, name) for each in scopes}) > 1)
    return list(dict.fromkeys(["suite", "config", *varying]))


def _level(row: SummaryRow, metric: str) -> str:
    each = row.figures[metric]
    if metric != "pass_rate":
        return summary_text(metric, each.value) + "†" * bool(each.held)
    unchecked = f", {row.unchecked} unchecked" if row.unchecked else ""
    return f"{summary_text(metric, each.value)} ({row.passed}/{row.cells}{unchecked})".strip()


def _difference(row: SummaryRow, metric: str) -> str:
    if not (common := row.figures[metric].common):
        return ""
    before, after = (summary_text(metric, value) for value in common[:2])
    if before == after:
        return after
    return f"{before} → {after}" + ("" if metric == "pass_rate" else f" ({change_text(metric, *common[:2])})")


def _in_both(row: SummaryRow) -> int:
    return max([0, *(each.common[2] for metric, each in row.figures.items() if each.common and metric != "pass_rate")])


def summary_blocks(report: RunReport) -> Iterator[doc.Block]:
    if not (rows := report.summaries):
        return
    fields = scope_fields([row.scope for row in rows])
    metrics = [name for name in SUMMARY_LABELS if name == "pass_rate" or any(row.figures[name].value for row in rows)]
    headers = [SUMMARY_LABELS[name] for name in metrics]

    def label(row: SummaryRow) -> list[str]:
        return [getattr(row.scope, name) for name in fields]

    shared = (value for name, value in vars(rows[0].scope).items() if name not in (*fields, "method"))
    yield doc.Heading(f"Summary: {', '.join(value for value in shared if value not in ('', UNKNOWN))}".rstrip(": "))
    levels = [[*label(row), *(_level(row, name) for name in metrics)] for row in rows]
    yield doc.Table([*fields, *headers], levels, len(fields))
    if any(each.held for row in rows for each in row.figures.values()):
        yield doc.Paragraph(_HELD)
    if not report.difference:
        return
    yield doc.Heading(f"From {report.difference.base} to {report.run}")
    yield doc.Paragraph(["Over the workloads that both measured. What differed: ", *altered_line(report.altered)])
    if common := [row for row in rows if any(each.common for each in row.figures.values())]:
        moves = [[*label(row), str(_in_both(row)), *(_difference(row, name) for name in metrics)] for row in common]
        yield doc.Table([*fields, "in both", *headers], moves, len(fields))
