"""Findings as documents: a list, one in full, and an issue's draft."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from speedtrap.analysis.findings.finding import Finding
from speedtrap.analysis.regressions import Regression
from speedtrap.core.metrics import describe
from speedtrap.core.text import plural, tally
from speedtrap.report.advice import Advice, ShownChange
from speedtrap.report.render import document as doc
from speedtrap.report.views.run_view import CELL_FIELDS, cell_table, varying_fields
from speedtrap.store import decision as kinds
from speedtrap.store.results import RunInfo

DETECTABLE = "smallest detectable"
_MOST_CHANGES = 8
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
    cells = [change.cell for change in shown]
    fields = [name for name in CELL_FIELDS if name in (*varying_fields(cells), "config")]
    before = [describe(change.metric).format(change.before) for change in shown]
    after = [describe(change.metric).format(change.after) for change in shown]
    if all(change.metric == "status" for change in shown):
        columns = {"before": before, "now": after, "reason": [short_reason(change.reason) for change in shown]}
        return replace(cell_table(cells, fields, columns, None), total=len(changes))
    columns = {
        "metric": [describe(change.metric).label for change in shown],
        "before": before,
        "after": after,
        "change": [describe(change.metric).format_change(change.before, change.after) for change in shown],
        DETECTABLE: [share(_detectable(change)) for change in shown],
    }
    return replace(cell_table(cells, fields, columns, 1), total=len(changes))


def _detectable(change: Regression) -> float | None:
    """That figure is of one series alone, in three runs. More runs, other cells or a rerun can show less."""
    least = change.smallest_change
    return least if least is not None and math.log1p(least) <= change.size else None


def share(value: float | None) -> str:
    return "" if value is None else f"{value:.1%}"


def environment_line(changes: Sequence[ShownChange]) -> list[doc.Span]:
    spans: list[doc.Span] = []
    for change in changes[:_MOST_CHANGES]:
        text = f"{change.before} → {change.after}"
        spans += [f"{change.what} ", doc.Link(text, change.url) if change.url else text, "; "]
    more = len(changes) - _MOST_CHANGES
    return [*spans[:-1], f"; and {more} more." if more > 0 else "."] if spans else ["nothing that the two runs record."]


def outcome_lines(finding: Finding) -> Iterator[str]:
    if finding.continues:
        yield f"These did not recover with the rest of finding {finding.continues}."
    if recovered := len({change.cell for change in finding.regressions} - set(finding.cells)):
        yield f"It is over in {plural(recovered, 'other cell')}."
    if finding.state == "resolved":
        yield f"Resolved{f' in {finding.resolved_run}' if finding.resolved_run else ''}: {finding.resolution}."


def _facts(finding: Finding, advice: Advice | None) -> Iterator[doc.Line]:
    cells = f"{plural(len(finding.cells), 'cell')}, first" if finding.regressions else "First"
    yield f"{cells} in {finding.first_run}, after {finding.base_run}."
    if advice and finding.regressions:
        yield ["What differed: ", *environment_line(advice.altered)]
    if finding.notes:
        yield " ".join(finding.notes)
    yield from outcome_lines(finding)
    for decision in finding.decisions:
        if decision.kind in _DECISION_LABELS:
            note = doc.Link(decision.note, decision.note) if decision.kind == kinds.FILED else decision.note
            yield [f"{_DECISION_LABELS[decision.kind]} {decision.time[:10]}{': ' if note else ''}", note]


def finding_blocks(
    finding: Finding, advice: Advice | None, most_rows: int | None, with_id: bool = True
) -> list[doc.Block]:
    lines = list(_facts(finding, advice))
    if with_id:
        lines.insert(0, (state_span(finding), " ", doc.Mono(finding.id)))
    if advice and advice.next_command:
        lines.append(("Next: ", doc.Mono(advice.next_command)))
    blocks: list[doc.Block] = [doc.Heading(finding.title, 3), doc.Bullets(lines)]
    return [*blocks, changes_table(finding.current, most_rows)] if finding.regressions else blocks


def findings_table(findings: Sequence[Finding]) -> doc.Table:
    rows = [(doc.Mono(finding.id), state_span(finding), finding.first_run, finding.title) for finding in findings]
    return doc.Table(["id", "state", "first run", "finding"], rows)


def listing(findings: Sequence[Finding], runs: Sequence[RunInfo], left_out: int) -> list[doc.Block]:
    """`left_out`: how many of the store's runs are outside the history."""
    extent = f"in {plural(len(runs), 'run')} up to {runs[-1].name}" if runs else "and no run of the main branch"
    if left_out:
        extent += f", leaving out {plural(left_out, 'run')} of other branches or by hand"
    if not findings:
        return [doc.Paragraph(f"No findings {extent}.")]
    counts = tally(collections.Counter(finding.state for finding in findings))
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
    return [*blocks, doc.Paragraph(choices), doc.Heading("What moved", 3), changes_table(finding.current)]


def owners_paragraph(owners: Sequence[str]) -> doc.Paragraph:
    mentions = (span for owner in owners for span in (" ", doc.Mention(owner)))
    return doc.Paragraph(["Owners:" if len(owners) > 1 else "Owner:", *mentions])
