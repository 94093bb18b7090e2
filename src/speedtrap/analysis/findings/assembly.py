"""From regressions to findings, each with a state, a title and a rank."""

from __future__ import annotations

import math
import statistics
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from speedtrap.analysis.detect.change_points import PERSISTS
from speedtrap.analysis.findings import titles
from speedtrap.analysis.findings.alignment import align, join_drifts, without_noise_after_collapse
from speedtrap.analysis.findings.finding import Finding, assign_ids, weight
from speedtrap.analysis.findings.grouping import Group, Planned, group, group_drifts
from speedtrap.analysis.regressions import Regression, scope_numbers
from speedtrap.core import decision as kinds
from speedtrap.core.decision import Decision
from speedtrap.core.groups import distinct, grouped
from speedtrap.core.metrics import STATUS
from speedtrap.store.history import Floats, History

_MOSTLY = 0.7


def _apply_reruns(regressions: Iterable[Regression], decisions: Iterable[Decision]) -> None:
    reruns = {
        (cell, decision.run, decision.aspect): decision
        for decision in decisions
        if decision.kind in (kinds.CONFIRMED, kinds.REFUTED)
        for cell in decision.cells
    }
    for change in regressions if reruns else ():
        if rerun := reruns.get((change.cell, change.first_run, change.aspect.name)):
            if rerun.kind == kinds.CONFIRMED:
                change.confirmed = True
            elif not change.confirmed:
                change.resolved_run = change.resolved_run or rerun.latest_run


def _groups(regressions: Sequence[Regression], planned: Planned, settled: Container[str]) -> list[Group]:
    """`settled`: the runs that enough others have followed to show what stayed worse."""
    groups, left = group(regressions, planned), []
    for found in groups:
        parts = grouped(found.regressions, lambda member: bool(member.resolved_run))
        if found.trait == "widespread" and len(parts.get(True, ())) >= _MOSTLY * len(found.regressions):
            # It is over. What did not come back with the rest has a cause of its own.
            found.regressions = parts[True]
            is_settled = statistics.mode(member.resolved_run for member in parts[True]) in settled
            left += [
                member
                for member in parts.get(False, ())
                if member.aspect is STATUS or (is_settled and member.confirmed and member.thresholds >= 1 / 2)
            ]
    return [*groups, *(replace(found, key=f"{found.key} left") for found in group(left, {}))]


def _finding(found: Group, order: Mapping[str, int]) -> Finding:
    members = [member for member in found.regressions if not member.resolved_run] or found.regressions
    aspect = found.aspect if any(member.aspect is found.aspect for member in members) else members[0].aspect
    members = sorted(
        members, key=lambda one: (one.aspect is not aspect, bool(one.seen_in), not one.confirmed, -one.thresholds)
    )
    sure, worst = [member for member in members if member.confirmed], members[0]
    ends = sorted((member.resolved_run for member in members if member.resolved_run), key=order.__getitem__)
    is_wide = found.trait == "widespread" and 4 * len(sure) >= len(members) and sure[len(sure) // 2].thresholds >= 1 / 5
    return Finding(
        "",
        worst.first_run,
        worst.base_run,
        "resolved" if ends else "confirmed" if sure else "suspected",
        titles.title(members, found.trait == "scattered"),
        is_wide or any(member.thresholds >= 1 / 2 for member in sure),
        found.trait,
        aspect.name,
        distinct(member.cell.workload for member in members),
        distinct(member.cell.config for member in members),
        resolved_run=ends[len(ends) // 2] if ends else "",
        regressions=members,
    )


def _gone(decisions: Sequence[Decision]) -> Finding:
    """One that was decided on, and that later runs show to have been noise."""
    last = decisions[-1]
    workloads = distinct(cell.workload for cell in last.cells)
    base, title = (str(last.details.get(name, "")) for name in ("base_run", "title"))
    notes = ["Later runs do not bear it out."]
    return Finding(last.finding, last.run, base, "resolved", title, workloads=workloads, notes=notes)


def _rank(finding: Finding) -> tuple[int, float]:
    doubt = 1 if finding.state == "confirmed" else 1 / 4
    return 0 if finding.is_open else 1 if finding.state == "accepted" else 2, -weight(finding) * doubt


def _is_accepted(finding: Finding) -> bool:
    """Only for as much as was accepted: what has since grown by another threshold is open again."""
    if not (last := finding.last(kinds.ACCEPTED, kinds.REOPENED)) or last.kind != kinds.ACCEPTED:
        return False
    then = float(last.details.get("thresholds", math.inf))
    return finding.thresholds <= then + max(1, (1 - _MOSTLY) * then)


def _all_groups(history: History, regressions: Sequence[Regression], order: Mapping[str, int]) -> list[Group]:
    scopes, numbers = scope_numbers(history)
    groups, settled = [], set(list(order)[: 1 - PERSISTS])
    steps = without_noise_after_collapse([change for change in regressions if not change.is_drift], order)
    for run, members in grouped(steps, lambda change: change.first_run).items():
        counts = np.bincount(numbers[history.planned[:, order[run]]], minlength=len(scopes))
        groups += _groups(members, dict(zip(scopes, counts.tolist(), strict=True)), settled)
    return [*groups, *group_drifts([change for change in regressions if change.is_drift])]


def make_findings(
    history: History, limits: Floats, regressions: Sequence[Regression], decisions: Sequence[Decision] = ()
) -> list[Finding]:
    """Most serious first."""
    order = {run.name: index for index, run in enumerate(history.runs)}
    decisions = [decision for decision in decisions if decision.finding]
    accepted_runs = {decision.run for decision in decisions if decision.kind == kinds.ACCEPTED}
    regressions = join_drifts(regressions, order)
    align([change for change in regressions if not change.is_drift], order, accepted_runs)
    _apply_reruns(regressions, decisions)
    groups = _all_groups(history, regressions, order)
    findings = [_finding(found, order) for found in groups]
    assign_ids(findings, groups, decisions, order)
    notes, known = titles.Notes(history, limits), {finding.id for finding in findings}
    for finding in findings:
        if finding.trait == "drift":
            finding.title = f"Drift since {finding.base_run}: {finding.title}"
        elif finding.trait != "scattered" or len(finding.workloads) == 1:
            finding.notes = notes.on(finding.regressions)
    by_id = grouped(decisions, lambda decision: decision.finding)
    findings += [_gone(past) for known_id, past in by_id.items() if known_id not in known]
    for finding in findings:
        finding.decisions = by_id.get(finding.id, [])
        if finding.is_open and _is_accepted(finding):
            finding.state = "accepted"
    return sorted(findings, key=lambda finding: (*_rank(finding), finding.id))
