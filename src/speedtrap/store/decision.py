"""What was decided or learnt about a finding after the runs that show it."""

from __future__ import annotations

from dataclasses import dataclass, field
from datetime import datetime, timezone
from typing import Any

from speedtrap.core.cell import Cell

ACCEPTED, REOPENED = "accepted", "reopened"
CONFIRMED, REFUTED = "confirmed", "refuted"
"""A rerun showed the change again, or did not."""
NOTIFIED, FILED = "notified", "filed"
BISECTED = "bisected"
PINNED = "pinned"
LISTED = "listed"
"""Findings were shown, so their ids must last, whatever runs are added before them."""


def _now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="microseconds")


@dataclass(frozen=True)
class KnownChange:
    """One of a finding's regressions, as it stood when something was decided."""

    cell: Cell
    machine: str
    metric: str
    before: float | str
    after: float | str
    base_run: str
    first_run: str
    confirmed: bool


@dataclass(frozen=True)
class Decision:
    kind: str
    """One of the words above. A reader passes over any other."""
    finding: str
    """Its id; empty for a pin and for a listing."""
    run: str
    """The finding's first run, or the pinned run."""
    note: str = ""
    """One line for people: the reason to accept, the culprit, the comment's address."""
    details: dict[str, Any] = field(default_factory=dict)
    cells: list[Cell] = field(default_factory=list)
    """The finding's worst cells, or those that a rerun measured."""
    aspect: str = ""
    """What had changed in them: `status`, `speed`, `memory`, and so on."""
    latest_run: str = ""
    """The newest run when this was decided, so that a look at an earlier night leaves it out."""
    time: str = field(default_factory=_now)
    changes: list[KnownChange] = field(default_factory=list)
    """What it is about. Those of version 0.1.0 have only `cells`."""
    parts: list[Decision] = field(default_factory=list)
    """A listing has one for each finding that was news, so that it is one file."""
