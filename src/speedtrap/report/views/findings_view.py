"""Findings as documents: a list, one in full, and an issue's draft."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from speedtrap.analysis.findings.finding import Finding
from speedtrap.analysis.findings.titles import change_text, figure
from speedtrap.analysis.regressions import Regression
from speedtrap.core import decision as kinds
from speedtrap.core.groups import grouped
from speedtrap.core.history import RunInfo
from speedtrap.core.metrics import describe
from speedtrap.core.text import plural
from speedtrap.report.advice import Advice, ShownChange
from speedtrap.report.render import document as doc
from speedtrap.report.views.run_view import CELL_FIELDS, varying_fields

_MOST_ALTERED = 8
_REASON_LENGTH = 160
_DECISION_LABELS = {
    kinds.ACCEPTED: "Accepted",
    kinds.REOPENED: "Reopened",
    kinds.CONFIRMED: "Rerun",
    kinds.REFUTED: "Rerun",
    kinds.BISECTED: "Bisected",
    kinds.FILED: "Filed",
}


def short_reason(reason: str) -> str:
    return reason if len(reason) <= _REASON_LENGTH else f"{reason[:_REASON_LENGTH]}…"


def state_span(finding: Finding) -> doc.Strong:
    if finding.is_open:
        return doc.Strong(finding.state, "bad" if finding.state == "confirmed" else "doubt")
    return doc.Strong(finding.state, "good" if finding.state == "resolved" else "")


def changes_table(changes: Sequence[Regression], most: int | None = None) -> doc.Table:
    shown = changes[:most]
    fields = varying_fields([each.cell for each in shown]) if shown else []
    fields = [name for name in CELL_FIELDS if name in (*fields, "config")]
    if all(each.metric == "status" for each in shown):
        headers, numbers_from = ["before", "now", "reason"], None
        details = [[str(each.before), str(each.after), short_reason(each.reason)] for each in shown]
    else:
        headers, numbers_from = ["metric", "before", "after", "change", "catches"], len(fields) + 1
        details = [
            [
                describe(each.metric).label,
                figure(each.metric, each.before),
                figure(each.metric, each.after),
                change_text(each.metric, each.before, each.after),
                "" if each.smallest_change is None else f"{each.smallest_change:.1%}",
            ]
            for each in shown
        ]
    rows = [[*(getattr(each.cell, name) for name in fields), *row] for each, row in zip(shown, details, strict=True)]
    return doc.Table([*fields, *headers], rows, numbers_from, len(changes))


def altered_line(altered: Sequence[ShownChange]) -> list[doc.Span]:
    spans: list[doc.Span] = []
    for each in altered[:_MOST_ALTERED]:
        text = f"{each.before} → {each.after}"
        spans += [f"{'; ' * bool(spans)}{each.what} ", doc.Link(text, each.url) if each.url else text]
    more = len(altered) - _MOST_ALTERED
    return [*spans, f"; and {more} more." if more > 0 else "."] if spans else ["nothing that the two runs record."]


def _facts(finding: Finding, advice: Advice | None) -> Iterator[doc.Line]:
    back = f", and back in {finding.resolved_run}" if finding.resolved_run else ""
    cells = f"{plural(len(finding.cells), 'cell')}, first" if finding.regressions else "First"
    yield f"{cells} in {finding.first_run}, after {finding.base_run}{back}."
    if finding.notes:
        yield " ".join(finding.notes)
    if advice and finding.regressions:
        yield ["What differed: ", *altered_line(advice.altered)]
    for each in finding.decisions:
        if each.kind in _DECISION_LABELS:
            note = doc.Link(each.note, each.note) if each.kind == kinds.FILED else each.note
            yield [f"{_DECISION_LABELS[each.kind]} {each.time[:10]}{': ' * bool(each.note)}", note]


def finding_blocks(
    finding: Finding, advice: Advice | None, most_rows: int | None, with_id: bool = True
) -> list[doc.Block]:
    lines = list(_facts(finding, advice))
    if with_id:
        lines.insert(0, (state_span(finding), " ", doc.Mono(finding.id)))
    if advice and advice.next_command:
        lines.append(("Next: ", doc.Mono(advice.next_command)))
    blocks: list[doc.Block] = [doc.Heading(finding.title, 3), doc.Bullets(lines)]
    return [*blocks, changes_table(finding.regressions, most_rows)] if finding.regressions else blocks


def findings_table(findings: Sequence[Finding]) -> doc.Table:
    rows = [(doc.Mono(each.id), state_span(each), each.first_run, each.title) for each in findings]
    return doc.Table(["id", "state", "first run", "finding"], rows)


def listing(findings: Sequence[Finding], runs: Sequence[RunInfo]) -> list[doc.Block]:
    extent = f"in {plural(len(runs), 'run')} up to {runs[-1].name}" if runs else "and no run of the main branch"
    if not findings:
        return [doc.Paragraph(f"No findings {extent}.")]
    counts = ", ".join(f"{len(alike)} {state}" for state, alike in grouped(findings, lambda each: each.state).items())
    more = doc.Mono(f"speedtrap findings show {findings[0].id}")
    return [findings_table(findings), doc.Paragraph([f"{counts}, {extent}. For one in full: ", more])]


def issue_blocks(finding: Finding, advice: Advice, reproduction: str, owners: Sequence[str]) -> list[doc.Block]:
    blocks: list[doc.Block] = [
        doc.Paragraph(["speedtrap finding ", doc.Mono(finding.id), ", ", state_span(finding), "."]),
        doc.Bullets(list(_facts(finding, advice))),
    ]
    if owners:
        blocks.append(owners_paragraph(owners))
    if reproduction:
        blocks += [doc.Heading("To reproduce the worst cell", 3), doc.Code(reproduction, "sh")]
    choices = ("Fix it, or record it as a trade-off: ", doc.Mono(f"speedtrap findings accept {finding.id} --note WHY"))
    return [*blocks, doc.Paragraph(choices), doc.Heading("What moved", 3), changes_table(finding.regressions)]


def owners_paragraph(owners: Sequence[str]) -> doc.Paragraph:
    return doc.Paragraph(
        ["Owner" + "s" * (len(owners) > 1) + ":", *(span for each in owners for span in (" ", doc.Mention(each)))]
    )
