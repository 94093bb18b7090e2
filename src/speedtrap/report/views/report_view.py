"""The report as a document: first what to do, then all the figures."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterator, Sequence

from speedtrap.analysis.findings.titles import figure
from speedtrap.core.cell import Status
from speedtrap.core.groups import grouped
from speedtrap.core.metrics import describe
from speedtrap.core.text import plural
from speedtrap.report.model import Flagged, RunReport
from speedtrap.report.render import document as doc
from speedtrap.report.views.findings_view import changes_table, finding_blocks, findings_table, short_reason
from speedtrap.report.views.run_view import varying_fields
from speedtrap.report.views.summary_view import summary_blocks

_WORKLOAD_METRICS = (
    "speedup",
    "latency_ms",
    "compile_s",
    "compression_ratio",
    "graph_breaks",
    "tokens_s",
    "bandwidth_gb_s",
)
_ROWS_OF_A_FINDING = 5
_FINDINGS_IN_FULL = 10
_CHANGES_LISTED = 50
_TONES: dict[str, doc.Tone] = {"regressed": "bad", "incomplete": "bad", "no new regression": "good"}


def _verdict(report: RunReport) -> doc.Paragraph:
    states = collections.Counter((each.id in report.new_findings, each.state) for each in report.findings)
    new = "new " * report.in_history
    counts = {
        f"{new}confirmed": states[True, "confirmed"],
        f"{new}suspected": states[True, "suspected"],
        "still open": states[False, "confirmed"] + states[False, "suspected"],
        "resolved by this run": states[False, "resolved"],
    }
    told = ", ".join(f"{count:,} {what}" for what, count in counts.items() if count)
    word = doc.Strong(f"{report.verdict.capitalize()}.", _TONES.get(report.verdict, "doubt"))
    return doc.Paragraph([word, f" Findings: {told}." if told else ""])


def _context(report: RunReport) -> Iterator[doc.Line]:
    planned, missing = sum(report.coverage.values()), report.coverage.get(Status.MISSING, 0)
    tally = ", ".join(f"{count:,} {status}" for status, count in report.coverage.items())
    yield f"Coverage: {planned - missing:,} of {plural(planned, 'planned cell')} reported. {tally}."
    if not (judged := report.difference):
        yield "No earlier run has any of these cells, so nothing is compared."
        return
    if report.base_is_merge_base is not None:
        which = "its merge base" if report.base_is_merge_base else "since no run is of its merge base"
        yield f"A branch run: it stays out of the history, and is compared with {judged.base}, {which}."
    elif not report.in_history:
        yield f"This {report.kind} run is compared with {judged.base} alone."
    for why, count in judged.unlike.items():
        yield [doc.Strong("Not compared", "doubt"), f" with {judged.base}: {plural(count, 'cell')} ({why})."]
    if judged.dropped:
        yield f"This run's plan leaves out {plural(judged.dropped, 'cell')} of {judged.base}."


def _findings(report: RunReport) -> Iterator[doc.Block]:
    new = [each for each in report.findings if each.id in report.new_findings]
    if new:
        yield doc.Heading("New findings" if report.in_history else "Findings")
    for each in new[:_FINDINGS_IN_FULL]:
        yield from finding_blocks(each, report.advice[each.id], _ROWS_OF_A_FINDING, report.in_history)
    if new[_FINDINGS_IN_FULL:]:
        yield findings_table(new[_FINDINGS_IN_FULL:])
    earlier = [each for each in report.findings if each.id not in report.new_findings and each.state != "accepted"]
    if sure := [each for each in earlier if each.state == "confirmed" or (each.state == "resolved" and each.serious)]:
        yield from (doc.Heading("Earlier findings"), findings_table(sure))
    shown = {each.id for each in (*new, *sure)}
    quiet = grouped((each for each in report.findings if each.id not in shown), lambda each: each.state)
    if quiet:
        counts = ", ".join(f"{len(members)} {state}" for state, members in quiet.items())
        yield doc.Paragraph([f"Not listed here: {counts}. See ", doc.Mono("speedtrap findings"), "."])


def _changes(report: RunReport) -> Iterator[doc.Block]:
    if not (judged := report.difference):
        return
    if judged.newly_failing:
        yield doc.Details(
            f"Passed before and does not now ({len(judged.newly_failing):,})", [changes_table(judged.newly_failing)]
        )
    for word, changes in (("Worse", judged.worse), ("Better", judged.better)):
        if changes:
            yield doc.Details(
                f"{word} than in {judged.base} ({len(changes):,})", [changes_table(changes, _CHANGES_LISTED)]
            )


def _why(each: Flagged) -> str:
    if each.limit is None or isinstance(each.value, str):
        return short_reason(each.reason)
    return f"{'over' if each.value > each.limit else 'under'} {figure(each.metric, each.limit)}"


def _target(each: Flagged) -> str:
    target = each.limit or 0
    if isinstance(each.value, str):
        return f"{figure(each.metric, target)}: not measured"
    return f"{figure(each.metric, target)}: {'missed' if describe(each.metric).is_worse(each.value, target) else 'met'}"


def _flagged_table(flagged: Sequence[Flagged], header: str, remark: Callable[[Flagged], str]) -> doc.Table:
    fields = varying_fields([each.cell for each in flagged])
    rows = [
        [
            *(getattr(each.cell, name) for name in fields),
            describe(each.metric).label,
            figure(each.metric, each.value),
            remark(each),
        ]
        for each in flagged
    ]
    return doc.Table([*fields, "metric", "value", header], rows)


def _workloads(report: RunReport) -> Iterator[doc.Block]:
    for suite, rows in grouped(report.workloads, lambda row: row.cell.suite).items():
        fields = varying_fields([row.cell for row in rows])
        present = {name for row in rows for name in row.metrics}
        metrics = [name for name in _WORKLOAD_METRICS if name in present] or sorted(present)[: len(_WORKLOAD_METRICS)]
        rows.sort(key=lambda row: (not row.status.failed, row.metrics.get("speedup", 0)))
        body = [
            [
                *(getattr(row.cell, name) for name in fields),
                str(row.status),
                str(row.batch_size or ""),
                *(figure(name, row.metrics[name]) if name in row.metrics else "" for name in metrics),
                f"{row.smallest_change[metrics[0]]:.1%}"
                if metrics and metrics[0] in row.metrics.keys() & row.smallest_change
                else "",
            ]
            for row in rows
        ]
        headers = [*fields, "status", "batch", *(describe(name).label for name in metrics), "catches"]
        yield doc.Details(f"Workloads of {suite} ({len(rows):,})", [doc.Table(headers, body, len(fields) + 1)])


def opening(report: RunReport) -> list[doc.Block]:
    """The verdict, the coverage and the findings."""
    plan = f", plan {report.plan}" if report.plan else ""
    kind = f", {report.kind}" if report.kind not in ("nightly", report.plan) else ""
    title = doc.Heading(f"speedtrap: {report.run}{plan}{kind}", 1)
    return [title, _verdict(report), doc.Bullets(list(_context(report))), *_findings(report)]


def blocks(report: RunReport, graphs: Sequence[doc.Block] = ()) -> list[doc.Block]:
    found = [*opening(report), *summary_blocks(report), *graphs, *_changes(report)]
    if report.warnings:
        found.append(
            doc.Details(f"Warnings ({len(report.warnings):,})", [_flagged_table(report.warnings, "why", _why)])
        )
    if report.targets:
        found.append(doc.Details("Against targets", [_flagged_table(report.targets, "target", _target)]))
    build = doc.Details(
        "Build", [doc.Bullets([f"{label}: {text}" for label, text in {"run": report.run, **report.build}.items()])]
    )
    legend = doc.Paragraph(
        '"Catches" is the smallest change that a series could show; among workloads, that of the first figure.'
    )
    return [*found, build, *_workloads(report), legend]
