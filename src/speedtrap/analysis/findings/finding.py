"""A finding: regressions that are likely to share a cause, reported once."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, Literal

from speedtrap.analysis.regressions import Regression
from speedtrap.core.cell import Cell
from speedtrap.core.groups import distinct
from speedtrap.core.metrics import ASPECTS
from speedtrap.store.decision import ACCEPTED, LISTED, REOPENED, Decision, KnownChange

State = Literal["suspected", "confirmed", "accepted", "resolved"]
CELLS_NAMED = 20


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
    """What its regressions share: `widespread`, `error`, `config`, `family` or `drift`; `rest` if it continues one."""
    aspect: str = ""
    workloads: list[str] = field(default_factory=list)
    configs: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """What else moved, and what did not."""
    resolved_run: str = ""
    resolution: str = ""
    """Why it is resolved."""
    continues: str = ""
    """The id of the finding that ended without these regressions."""
    regressions: list[Regression] = field(default_factory=list)
    """Worst first; while it is open, those that have recovered come last."""
    decisions: list[Decision] = field(default_factory=list)

    @property
    def is_open(self) -> bool:
        return self.state in ("suspected", "confirmed")

    @property
    def current(self) -> list[Regression]:
        """What its title and workloads are of: those that have not recovered, or all once it is resolved."""
        return [change for change in self.regressions if self.state == "resolved" or not change.resolved_run]

    @property
    def cells(self) -> list[Cell]:
        return distinct(change.cell for change in self.current)

    def last(self, *wanted: str) -> Decision | None:
        return next((decision for decision in reversed(self.decisions) if decision.kind in wanted), None)

    def decision(self, kind: str, note: str, latest_run: str, **details: Any) -> Decision:
        """For `Store.decide`. It holds what is needed to know this finding again, and all that is accepted."""
        details |= {"title": self.title, "base_run": self.base_run, "trait": self.trait, "continues": self.continues}
        details["workloads"] = self.workloads
        cells = self.cells[:CELLS_NAMED]
        about = self.current if kind in (ACCEPTED, REOPENED) else self.regressions
        changes = [
            KnownChange(
                one.cell, one.machine, one.metric, one.before, one.after, one.base_run, one.first_run, one.confirmed
            )
            for one in about
            if kind in (ACCEPTED, REOPENED, LISTED) or one.cell in cells
        ]
        return Decision(kind, self.id, self.first_run, note, details, cells, self.aspect, latest_run, changes=changes)


def weight(finding: Finding) -> float:
    """How much harm it does: its largest changes count most, and failures and speed more than the rest."""
    harms = sorted(
        (change.thresholds / (1 + ASPECTS.index(change.aspect) // 2) for change in finding.current), reverse=True
    )
    return sum(harm / math.sqrt(place) for place, harm in enumerate(harms, 1))
