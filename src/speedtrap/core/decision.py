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


def _now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="microseconds")


@dataclass(frozen=True)
class Decision:
    kind: str
    """One of the words above. A reader passes over any other."""
    finding: str
    """Its id; empty for a pin."""
    run: str
    """The finding's first run, or the pinned run."""
    note: str = ""
    """One line for people: the reason to accept, the culprit, the comment's address."""
    details: dict[str, Any] = field(default_factory=dict)
    cells: list[Cell] = field(default_factory=list)
    """The finding's worst cells, by which it keeps its id if later runs regroup its changes."""
    aspect: str = ""
    """What had changed in them: `status`, `speed`, `memory`, and so on."""
    latest_run: str = ""
    """The newest run when this was decided, so that a look at an earlier night leaves it out."""
    time: str = field(default_factory=_now)
