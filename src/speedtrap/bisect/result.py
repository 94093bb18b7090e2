"""What a bisection answers."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

BisectVerdict = Literal["found", "range", "no_change", "inconclusive"]


@dataclass
class BisectedChange:
    suspects: list[str]
    """Oldest first. Just one, if it is the culprit."""
    is_confirmed: bool
    """Fresh runs on both sides of it showed it."""
    is_fix: bool
    parent: str
    """The revision before it, which it was compared with."""
    title: str = ""
    before: str = ""
    after: str = ""
    error: str = ""
    """How the bad side of it fails."""
    error_kind: str = ""
    """An exit code, a signal, or a cell's status."""
    ratio: float | None = None
    """The figure after it, over the figure before."""
    interval: tuple[float, float] | None = None
    """For the ratio, at 95%."""
    within: list[str] = field(default_factory=list)
    """The release, nightly or merge that it was narrowed from, widest first."""
    changed_with: list[str] = field(default_factory=list)
    is_narrowed: bool = True
    """False if every revision between the ends is still a suspect."""
    likeliest: list[str] = field(default_factory=list)
    """Those of the suspects that the runs so far point to, where some between them were measured."""

    @property
    def is_culprit(self) -> bool:
        return self.is_confirmed and len(self.suspects) == 1


@dataclass
class Tried:
    revision: str
    runs: int
    result: str


@dataclass
class BisectResult:
    verdict: BisectVerdict = "inconclusive"
    culprits: list[str] = field(default_factory=list)
    """Full hashes or versions, oldest first. For a range, every revision in it."""
    builds: int = 0
    runs: int = 0
    message: str = ""
    changes: list[BisectedChange] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    compiler_pass: str = ""
    """The backend and pass that torch's compiler bisector blames."""
    subject: str = ""
    """The command, or the cell and its metric."""
    good: str = ""
    bad: str = ""
    tried: list[Tried] = field(default_factory=list)
    seconds: float = 0
    logs: str = ""
