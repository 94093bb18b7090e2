"""Gives findings their ids, and knows those again that somebody has decided on."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from speedtrap.analysis.findings.grouping import Group
from speedtrap.core.decision import Decision
from speedtrap.core.groups import grouped
from speedtrap.core.metrics import STATUS

if TYPE_CHECKING:
    from speedtrap.analysis.findings.finding import Finding


def _id(*words: str) -> str:
    return hashlib.sha256("\0".join(words).encode()).hexdigest()[:8]


def _may_be(finding: Finding, past: Decision, order: Mapping[str, int]) -> bool:
    """Later runs may move a step by a run. Where a drift began is vague, and it may first have looked like a step."""
    start, then = order[finding.first_run], order[past.run]
    if start > order.get(past.latest_run, then):
        return False
    if finding.trait == "drift":
        return then >= start - 1 or past.details.get("trait") == "drift"
    return abs(start - then) <= 1


def _matches(
    findings: Sequence[Finding], decisions: Sequence[Decision], order: Mapping[str, int]
) -> Iterator[tuple[tuple[int, ...], str, Finding]]:
    """Each with a key by which the best sort first."""
    by_cell = grouped(
        ((change.cell, change.aspect.name, one) for one in findings for change in one.regressions), lambda row: row[:2]
    )
    for past in decisions:
        if past.run in order:
            sharing = [(cell, one) for cell in past.cells for *_, one in by_cell.get((cell, past.aspect), ())]
            for shared in grouped(sharing, lambda row: id(row[1])).values():
                if _may_be(finding := shared[0][1], past, order):
                    yield (
                        (finding.first_run != past.run, shared[0][0] != past.cells[0], -len(shared)),
                        past.finding,
                        finding,
                    )


def assign_ids(
    findings: Sequence[Finding], groups: Sequence[Group], decisions: Sequence[Decision], order: Mapping[str, int]
) -> None:
    """A run's first finding is named after the run alone, so that it keeps its id as it gains and loses members."""
    unclaimed = {past.finding for past in decisions}
    taken = set(unclaimed)
    for _, known_id, finding in (
        sorted(_matches(findings, decisions, order), key=lambda match: match[:2]) if decisions else ()
    ):
        if not finding.id and known_id in unclaimed:
            finding.id = known_id
            unclaimed.remove(known_id)
    for finding, group in zip(findings, groups, strict=True):
        stem = ("drift", group.key) if group.trait == "drift" else (finding.first_run, str(group.aspect is STATUS))
        choices = itertools.chain([_id(*stem)], (_id(*stem, group.key, str(number)) for number in itertools.count()))
        finding.id = finding.id or next(choice for choice in choices if choice not in taken)
        taken.add(finding.id)
