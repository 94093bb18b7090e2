"""From regressions to findings, each with a state, a title and a rank."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from speedtrap.analysis import absences
from speedtrap.analysis.findings import titles
from speedtrap.analysis.findings.finding import Finding, State, weight
from speedtrap.analysis.findings.grouping import Calendar, group
from speedtrap.analysis.findings.identity import RawFinding, identify
from speedtrap.analysis.findings.records import REFUTED, Records
from speedtrap.analysis.findings.same_code import ReadOutcomes
from speedtrap.analysis.regressions import Regression
from speedtrap.core.cell import Status
from speedtrap.core.groups import distinct
from speedtrap.store import decision as kinds
from speedtrap.store.decision import Decision
from speedtrap.store.history import Floats, History

_STATE_RANKS = {"confirmed": 0, "suspected": 0, "accepted": 1, "resolved": 2}


def _is_serious(case: RawFinding, current: Sequence[Regression]) -> bool:
    sizes = sorted(change.thresholds for change in current if change.confirmed)
    is_wide = case.trait == "widespread" and 4 * len(sizes) >= len(current) and sizes[len(sizes) // 2] >= 1 / 5
    return is_wide or max(sizes, default=0) >= 1 / 2


def _state(current: Sequence[Regression], acceptances: Sequence[Decision | None]) -> State:
    if current[0].resolved_run:
        return "resolved"
    if all(verdict and verdict.kind == kinds.ACCEPTED for verdict in acceptances):
        return "accepted"
    return "confirmed" if any(change.confirmed for change in current) else "suspected"


def _finding(case: RawFinding, calendar: Calendar, records: Records) -> Finding:
    start, is_over = case.start(calendar), case.end(calendar) < math.inf

    def place(one: Regression) -> tuple[object, ...]:
        is_beside = one.aspect.name != case.aspect, not one.confirmed, one.first_run != start.first_run
        return bool(one.resolved_run), *is_beside, -one.thresholds

    members = sorted(case.members, key=place)
    current = [change for change in members if is_over or not change.resolved_run]
    verdicts = [records.verdict(change) for change in current]
    is_drift = any(change.is_drift for change in current)
    finding = Finding(
        case.id,
        start.first_run,
        start.base_run,
        _state(current, verdicts),
        f"{f'Drift since {start.base_run}: ' if is_drift else ''}{titles.title(current)}",
        _is_serious(case, current),
        "drift" if is_drift and case.trait not in ("widespread", "rest") else case.trait,
        current[0].aspect.name,
        distinct(change.cell.workload for change in current),
        distinct(change.cell.config for change in current),
        continues=case.continues,
        regressions=members,
    )
    covering = {verdict.time: verdict for verdict in verdicts if verdict and verdict.finding != case.id}
    finding.decisions = sorted(
        [*covering.values(), *_decided(records.by_id.get(case.id, ()))], key=lambda one: one.time
    )
    if is_over:
        ends = collections.Counter((change.resolved_run, change.resolution) for change in current)
        finding.resolved_run, finding.resolution = ends.most_common(1)[0][0]
    return finding


def _why_reopened(finding: Finding, records: Records) -> Iterator[str]:
    last = finding.last(kinds.ACCEPTED, kinds.REOPENED)
    if finding.is_open and last and last.kind == kinds.ACCEPTED:
        beyond = [change for change in finding.current if not records.verdict(change)] or finding.current
        accepted = last.details.get("title") or "less"
        yield f"It is open again, having outgrown its acceptance. Accepted: {accepted}. Now: {titles.title(beyond)}."


def _decided(records: Iterable[Decision]) -> list[Decision]:
    return [replace(record, changes=[]) for record in records if record.kind != kinds.LISTED]


def _gone(past: Sequence[Decision], successor: str, calendar: Calendar) -> Finding:
    """One that is remembered, and has no regression of its own any more."""
    last = past[-1]
    base, title = (str(last.details.get(name, "")) for name in ("base_run", "title"))
    cells = [change.cell for change in last.changes] or last.cells
    if successor:
        resolution = f"it is now a part of finding {successor}"
    elif last.run not in calendar.order:
        resolution = "its first run is no longer in the history"
    elif any(record.kind == kinds.REFUTED for record in past):
        resolution = REFUTED
    elif last.changes and last.changes[0].after in (Status.MISSING, Status.UNCHECKED):
        resolution = "the results that it lacked have been added, or were not planned"
    else:
        resolution = "the runs since added do not bear it out"
    workloads, configs = distinct(cell.workload for cell in cells), distinct(cell.config for cell in cells)
    return Finding(
        *(last.finding, last.run, base, "resolved", title),
        aspect=last.aspect,
        workloads=workloads,
        configs=configs,
        resolution=resolution,
        decisions=_decided(past),
    )


def _rank(finding: Finding) -> tuple[int, float, str]:
    doubt = 1 if finding.state == "confirmed" else 1 / 4
    return _STATE_RANKS[finding.state], -weight(finding) * doubt, finding.id


def make_findings(
    history: History,
    limits: Floats,
    regressions: Iterable[Regression],
    decisions: Sequence[Decision] = (),
    read: ReadOutcomes | None = None,
) -> tuple[list[Finding], list[Finding]]:
    """Most serious first; and the suspects that were listed once, and have gone away."""
    calendar = Calendar(history)
    records, notes = Records(history, calendar, regressions, decisions), titles.Notes(history, limits)
    findings: list[Finding] = []
    successors: dict[str, str] = {}
    for case in identify(group(records.regressions, calendar, read), calendar, records):
        findings.append(finding := _finding(case, calendar, records))
        finding.notes = [*_why_reopened(finding, records), *notes.on(finding)]
        if finding.state != "resolved":
            last = max(calendar.last_point(change)[1] for change in finding.current)
            if absences.has_lapsed(history, last, len(history.runs) - 1):
                finding.notes.append(f"It was last measured in {history.runs[last].name}.")
        successors |= {known: case.id for change in case.members for known in records.once_in.get(id(change), ())}
    gone = [
        _gone(records.by_id[known], successors.get(known, ""), calendar)
        for known in records.by_id.keys() - {f.id for f in findings}
    ]
    findings += [finding for finding in gone if records.is_firm(finding.id)]
    return sorted(findings, key=_rank), [finding for finding in gone if not records.is_firm(finding.id)]
