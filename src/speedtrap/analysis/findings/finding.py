"""A finding, and its id: how it gets one, and keeps it once somebody has decided on it."""

from __future__ import annotations

import hashlib
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from speedtrap.analysis.findings.grouping import Group
from speedtrap.analysis.regressions import Regression
from speedtrap.core.cell import Cell
from speedtrap.core.decision import Decision
from speedtrap.core.groups import distinct, grouped
from speedtrap.core.metrics import ASPECTS, STATUS

State = Literal["suspected", "confirmed", "accepted", "resolved"]
_CELLS_REMEMBERED = 20


@dataclass
class Finding:
    id: str
    first_run: str
    base_run: str
    """The last run before it."""
    state: State
    title: str
    serious: bool = False
    """Confirmed, and large or wide enough to call someone."""
    trait: str = ""
    """What its regressions share: `widespread`, `error`, `config`, `family` or `drift`; else `scattered`."""
    aspect: str = ""
    workloads: list[str] = field(default_factory=list)
    configs: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """What else moved, and what did not."""
    resolved_run: str = ""
    regressions: list[Regression] = field(default_factory=list)
    """Worst first. While it is open, only those that have not recovered."""
    decisions: list[Decision] = field(default_factory=list)

    @property
    def is_open(self) -> bool:
        return self.state in ("suspected", "confirmed")

    @property
    def cells(self) -> list[Cell]:
        return distinct(change.cell for change in self.regressions)

    @property
    def thresholds(self) -> float:
        """The size of its largest change."""
        return max((change.thresholds for change in self.regressions if change.aspect.name == self.aspect), default=0)

    def last(self, *wanted: str) -> Decision | None:
        return next((decision for decision in reversed(self.decisions) if decision.kind in wanted), None)

    def decision(self, kind: str, note: str, latest_run: str, **details: Any) -> Decision:
        """For `Store.decide`. It holds what is needed to know this finding again."""
        details |= {"title": self.title, "base_run": self.base_run, "trait": self.trait, "thresholds": self.thresholds}
        cells = self.cells[:_CELLS_REMEMBERED]
        return Decision(kind, self.id, self.first_run, note, details, cells, self.aspect, latest_run)


def weight(finding: Finding) -> float:
    """How much harm it does: its largest changes count most, and failures and speed more than the rest."""
    harms = sorted(
        (change.thresholds / (1 + ASPECTS.index(change.aspect) // 2) for change in finding.regressions), reverse=True
    )
    counted = harms[:1] if finding.trait == "scattered" else harms
    return sum(harm / math.sqrt(place) for place, harm in enumerate(counted, 1))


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
    holders = [(change, finding) for finding in findings for change in finding.regressions] if decisions else []
    by_cell = grouped(holders, lambda holder: (holder[0].cell, holder[0].aspect.name))
    for past in (past for past in decisions if past.run in order):
        sharing = [(cell, finding) for cell in past.cells for _, finding in by_cell.get((cell, past.aspect), ())]
        for shared in grouped(sharing, lambda pair: id(pair[1])).values():
            cell, finding = shared[0]
            if _may_be(finding, past, order):
                yield (finding.first_run != past.run, cell != past.cells[0], -len(shared)), past.finding, finding


def assign_ids(
    findings: Sequence[Finding], groups: Sequence[Group], decisions: Sequence[Decision], order: Mapping[str, int]
) -> None:
    """A run's first finding is named after the run alone, so that it keeps its id as it gains and loses members."""
    unclaimed = {past.finding for past in decisions}
    taken = set(unclaimed)
    for _, known_id, finding in sorted(_matches(findings, decisions, order), key=lambda match: match[:2]):
        if not finding.id and known_id in unclaimed:
            finding.id = known_id
            unclaimed.remove(known_id)
    for finding, group in zip(findings, groups, strict=True):
        stem = ("drift", group.key) if group.trait == "drift" else (finding.first_run, str(group.aspect is STATUS))
        choices = itertools.chain([_id(*stem)], (_id(*stem, group.key, str(number)) for number in itertools.count()))
        finding.id = finding.id or next(choice for choice in choices if choice not in taken)
        taken.add(finding.id)
