"""The full report's file, with the summaries over time as one SVG image."""

from __future__ import annotations

import html
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

from speedtrap.core.metrics import Metric
from speedtrap.core.text import printable
from speedtrap.report.model import RunReport, SummaryRow
from speedtrap.report.render import document as doc
from speedtrap.report.render.markdown import to_markdown
from speedtrap.report.views.report_view import blocks
from speedtrap.report.views.summary_view import SUMMARY_LABELS, scope_fields
from speedtrap.system.disk import publish

_WIDTH, _HEIGHT, _LEFT, _TOP, _GAP = 200, 56, 64, 40, 34


def _text(x: float, y: float, text: str, style: str = "") -> str:
    return f'<text x="{x}" y="{y}" {style}>{html.escape(printable(text))}</text>'


def _chart(metric: Metric, values: Sequence[float | None]) -> Iterator[str]:
    if not (known := [value for value in values if value is not None]):
        return
    # Never narrower than a tenth of the level, or noise would fill the chart.
    margin = max(0, 0.1 * abs(known[-1]) - (max(known) - min(known))) / 2 or (max(known) == min(known))
    low, high = min(known) - margin, max(known) + margin
    step = (_WIDTH - _LEFT - 12) / max(len(values) - 1, 1)

    def height(value: float) -> float:
        return round(_HEIGHT * (high - value) / (high - low), 1)

    points = [(round(_LEFT + step * run, 1), height(value)) for run, value in enumerate(values) if value is not None]
    yield f'<rect x="{_LEFT}" width="{_WIDTH - _LEFT - 12}" height="{_HEIGHT}" fill="#f3f4f6"/>'
    line = " ".join(f"{x},{y}" for x, y in points)
    yield f'<polyline points="{line}" fill="none" stroke="#0072b2" stroke-width="1.5"/>'
    yield f'<circle cx="{points[-1][0]}" cy="{points[-1][1]}" r="2.5" fill="#0072b2"/>'
    ends = [min(known), max(known)] if height(min(known)) - height(max(known)) > 12 else known[-1:]
    yield from (_text(_LEFT - 4, height(value) + 4, metric.format(value), 'text-anchor="end"') for value in ends)


def _band(row: SummaryRow, fields: Sequence[str]) -> Iterator[str]:
    yield _text(8, -8, ", ".join(getattr(row.scope, name) for name in fields), 'font-weight="bold"')
    for column, metric in enumerate(SUMMARY_LABELS):
        chart = "".join(_chart(metric, row.figures[metric.name].trend))
        yield f'<g transform="translate({column * _WIDTH})">{chart}</g>'


def to_svg(report: RunReport) -> str:
    fields, runs = scope_fields([row.scope for row in report.summaries]), report.trend_runs
    width, height = _WIDTH * len(SUMMARY_LABELS), _TOP + (_HEIGHT + _GAP) * len(report.summaries) + 8
    parts = itertools.chain(
        (_text(column * _WIDTH + _LEFT, 14, label) for column, label in enumerate(SUMMARY_LABELS.values())),
        (
            f'<g transform="translate(0 {_TOP + index * (_HEIGHT + _GAP)})">{"".join(_band(row, fields))}</g>'
            for index, row in enumerate(report.summaries)
        ),
        [_text(8, height - 14, f"{len(runs)} runs, from {runs[0]} to {runs[-1]}")],
    )
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" font-family="sans-serif" '
        f'font-size="11" fill="#1f2328"><rect width="100%" height="100%" fill="#fff"/>{"".join(parts)}</svg>\n'
    )


def write_full_report(report: RunReport, path: Path) -> None:
    graphs: list[doc.Block] = []
    if report.summaries:
        image = path.with_name(f"{path.name}.svg")
        publish(image, to_svg(report).encode())
        graphs = [doc.Heading("Over time"), doc.Image("Each summary over the latest runs", image.name)]
    publish(path, to_markdown(blocks(report, graphs)).encode())
