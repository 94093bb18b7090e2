"""The report as a document: first what to do, then all the figures."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterator, Sequence

from speedtrap.analysis.findings.finding import Finding
from speedtrap.core.cell import Status
from speedtrap.core.groups import grouped
from speedtrap.core.metrics import describe
from speedtrap.core.text import plural, tally
from speedtrap.report.facts import main_metrics
from speedtrap.report.model import Flagged, RunReport
from speedtrap.report.render import document as doc
from speedtrap.report.views.findings_view import (
    DETECTABLE,
    changes_table,
    finding_blocks,
    findings_table,
    share,
    short_reason,
)
from speedtrap.report.views.run_view import cell_table, metric_columns, varying_fields
from speedtrap.report.views.summary_view import summary_blocks

_MOST_METRICS = 7
_ROWS_OF_A_FINDING = 5
_FINDINGS_IN_FULL = 10
_CHANGES_LISTED = 50
TONES: dict[str, doc.Tone] = {"regressed": "bad", "incomplete": "bad", "no new regression": "good"}


def _verdict(report: RunReport) -> doc.Paragraph:
    states = collections.Counter((finding.id in report.new_findings, finding.state) for finding in report.findings)
    new = "new " if report.in_history else ""
    counts = {
        f"{new}confirmed": states[True, "confirmed"],
        f"{new}suspected": states[True, "suspected"],
        "still open": states[False, "confirmed"] + states[False, "suspected"],
        "resolved by this run": states[False, "resolved"],
    }
    word = doc.Strong(f"{report.verdict.capitalize()}.", TONES.get(report.verdict, "doubt"))
    return doc.Paragraph([word, f" Findings: {tally(counts)}." if any(counts.values()) else ""])


def _context(report: RunReport) -> Iterator[doc.Line]:
    planned, missing = sum(report.coverage.values()), report.coverage.get(Status.MISSING, 0)
    yield f"Coverage: {planned - missing:,} of {plural(planned, 'planned cell')} reported. {tally(report.coverage)}."
    if not (difference := report.difference):
        yield "No earlier run has any of these cells, so nothing is compared."
        return
    if report.base_is_merge_base is not None:
        which = "its merge base" if report.base_is_merge_base else "since no run is of its merge base"
        yield f"A branch run: it stays out of the history, and is compared with {difference.base}, {which}."
    elif not report.in_history:
        yield f"This {report.kind} run is compared with {difference.base} alone."
    for why, count in difference.unlike.items():
        yield [doc.Strong("Not compared", "doubt"), f" with {difference.base}: {plural(count, 'cell')} ({why})."]
    if difference.dropped:
        yield f"This run's plan leaves out {plural(difference.dropped, 'cell')} of {difference.base}."


def _is_notable(earlier: Finding) -> bool:
    return earlier.state == "confirmed" or (earlier.state == "resolved" and earlier.serious)


def _findings(report: RunReport) -> Iterator[doc.Block]:
    new = [finding for finding in report.findings if finding.id in report.new_findings]
    if new:
        yield doc.Heading("New findings" if report.in_history else "Findings")
    for finding in new[:_FINDINGS_IN_FULL]:
        yield from finding_blocks(finding, report.advice[finding.id], _ROWS_OF_A_FINDING, report.in_history)
    if new[_FINDINGS_IN_FULL:]:
        yield findings_table(new[_FINDINGS_IN_FULL:])
    earlier = grouped((finding for finding in report.findings if finding.id not in report.new_findings), _is_notable)
    if True in earlier:
        yield from (doc.Heading("Earlier findings"), findings_table(earlier[True]))
    if quiet := collections.Counter(finding.state for finding in earlier.get(False, ())):
        yield doc.Paragraph([f"Not listed here: {tally(quiet)}. See ", doc.Mono("speedtrap findings"), "."])


def _changes(report: RunReport) -> Iterator[doc.Block]:
    if not (difference := report.difference):
        return
    if difference.newly_failing:
        title = f"Passed before and does not now ({len(difference.newly_failing):,})"
        yield doc.Details(title, [changes_table(difference.newly_failing)])
    for word, changes in (("Worse", difference.worse), ("Better", difference.better)):
        if changes:
            title = f"{word} than in {difference.base} ({len(changes):,})"
            yield doc.Details(title, [changes_table(changes, _CHANGES_LISTED)])


def _why(flag: Flagged) -> str:
    if flag.limit is None or isinstance(flag.value, str):
        return short_reason(flag.reason)
    return f"{'over' if flag.value > flag.limit else 'under'} {describe(flag.metric).format(flag.limit)}"


def _target(flag: Flagged) -> str:
    metric, target = describe(flag.metric), flag.limit or 0
    if isinstance(flag.value, str):
        return f"{metric.format(target)}: not measured"
    return f"{metric.format(target)}: {'missed' if metric.is_worse(flag.value, target) else 'met'}"


def _flagged_table(flags: Sequence[Flagged], header: str, remark: Callable[[Flagged], str]) -> doc.Table:
    cells = [flag.cell for flag in flags]
    columns = {
        "metric": [describe(flag.metric).label for flag in flags],
        "value": [describe(flag.metric).format(flag.value) for flag in flags],
        header: list(map(remark, flags)),
    }
    return cell_table(cells, varying_fields(cells), columns, None)


def _workloads(report: RunReport) -> Iterator[doc.Block]:
    for suite, rows in grouped(report.workloads, lambda row: row.cell.suite).items():
        rows.sort(key=lambda row: (not row.status.failed, row.metrics.get("speedup", 0)))
        cells, present = [row.cell for row in rows], {name for row in rows for name in row.metrics}
        metrics = main_metrics(present, "compression_ratio")[:_MOST_METRICS]
        first = metrics[0] if metrics else ""
        columns = {
            "status": [str(row.status) for row in rows],
            "batch": [str(row.batch_size or "") for row in rows],
            **metric_columns([row.metrics for row in rows], {name: describe(name).label for name in metrics}),
            DETECTABLE: [share(row.smallest_change.get(first)) if first in row.metrics else "" for row in rows],
        }
        table = cell_table(cells, varying_fields(cells), columns, 1)
        yield doc.Details(f"Workloads of {suite} ({len(rows):,})", [table])


def opening(report: RunReport) -> list[doc.Block]:
    """The verdict, the coverage and the findings."""
    plan = f", plan {report.plan}" if report.plan else ""
    kind = f", {report.kind}" if report.kind not in ("nightly", report.plan) else ""
    title = doc.Heading(f"speedtrap: {report.run}{plan}{kind}", 1)
    return [title, _verdict(report), doc.Bullets(list(_context(report))), *_findings(report)]


def blocks(report: RunReport, graphs: Sequence[doc.Block] = ()) -> list[doc.Block]:
    found = [*opening(report), *summary_blocks(report), *graphs, *_changes(report)]
    if report.warnings:
        table = _flagged_table(report.warnings, "why", _why)
        found.append(doc.Details(f"Warnings ({len(report.warnings):,})", [table]))
    if report.targets:
        found.append(doc.Details("Against targets", [_flagged_table(report.targets, "target", _target)]))
    build = doc.Bullets([f"{label}: {text}" for label, text in {"run": report.run, **report.build}.items()])
    legend = "The smallest detectable change is the least that a series could show; for a workload, its first metric's."
    return [*found, doc.Details("Build", [build]), *_workloads(report), doc.Paragraph(legend)]
