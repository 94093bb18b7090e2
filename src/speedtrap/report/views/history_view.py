"""A store's runs, and a workload's history."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence

from speedtrap.core.groups import distinct
from speedtrap.core.metrics import describe, in_usual_order
from speedtrap.core.text import commas, tally
from speedtrap.envs.checkouts import short
from speedtrap.report.facts import main_metrics
from speedtrap.report.render import document as doc
from speedtrap.store.results import RunInfo, Series

RUN_HEADERS = ("run", "started", "torch", "cells")


def run_row(run: RunInfo) -> tuple[str, ...]:
    torch = run.torch_version or short(run.torch_commit)
    return run.name, run.started[:16].replace("T", " "), torch, tally(run.statuses)


def runs_table(runs: Sequence[RunInfo]) -> doc.Table:
    rows = [run_row(run) for run in runs]
    used = [any(column) for column in zip(*rows, strict=True)]
    headers, *body = (list(itertools.compress(row, used)) for row in (RUN_HEADERS, *rows))
    return doc.Table(headers, body)


def _figure(metric: str, value: float | None) -> str:
    return "" if value is None else describe(metric).format(value)


def history_blocks(found: Iterable[Series], last: int | None, every_metric: bool) -> Iterator[doc.Block]:
    """A table for each cell; another machine, method or version of the workload starts another table."""
    for _, group in itertools.groupby(found, operator.attrgetter("cell", "machine", "method", "workload_hash")):
        # Compile times are several series where the number of cores changed.
        first = max(alike := list(group), key=lambda series: len(series.runs))
        by_metric: dict[str, dict[str, float | None]] = {}
        for series in alike:
            by_run = zip((run.name for run in series.runs), series.values, strict=True)
            by_metric.setdefault(series.metric, {}).update(by_run)
        names = in_usual_order(by_metric) if every_metric else main_metrics(by_metric, "peak_memory_bytes")
        rows: list[list[doc.Span]] = [
            [
                run.name,
                run.started[:10],
                doc.status_span(status),
                *(_figure(name, by_metric[name].get(run.name)) for name in names),
            ]
            for run, status in zip(first.runs, first.statuses, strict=True)
        ]
        shown = rows[-last:] if last else rows
        about = [first.machine, f"method {first.method}", first.workload_hash and f"workload {first.workload_hash}"]
        if len(cores := distinct(str(run.compile_cores or "all") for run in first.runs)) > 1:
            about.append(f"compiled on {', then '.join(cores)} cores")
        about.append(f"the last {len(shown)} of {len(rows)} runs" if len(shown) < len(rows) else "")
        yield doc.Paragraph((doc.Strong(f"History of {first.cell}"), f" ({commas(about)})"))
        yield doc.Table(["run", "date", "status", *(describe(name).label for name in names)], shown, 3)
