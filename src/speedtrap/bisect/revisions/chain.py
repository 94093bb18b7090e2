"""What is searched: revisions in a row, from the good end to the bad."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace

from speedtrap.envs.builds import Builder


@dataclass
class Chain(ABC):
    builder: Builder
    revisions: Sequence[str]
    """From the good end to the bad."""
    oldest: int
    """Where the oldest revision stands. Up to there the chain goes back in time, so a step there is a fix."""

    noun = "revision"

    def in_order(self, good: int, bad: int) -> tuple[str, str]:
        """The older of two revisions, and the newer."""
        older, newer = (bad, good) if bad <= self.oldest else (good, bad)
        return self.revisions[older], self.revisions[newer]

    def part(self, good: int, bad: int) -> Chain:
        return replace(
            self, revisions=self.revisions[good : bad + 1], oldest=min(max(self.oldest - good, 0), bad - good)
        )

    @abstractmethod
    def suspects(self, good: int, bad: int) -> list[str]:
        """Every revision that may have made these two differ, oldest first."""

    @abstractmethod
    def inside(self, good: int, bad: int) -> list[Chain]:
        """Finer chains that a step between these two may lie in."""

    def caveat(self, good: int, bad: int) -> str:
        """What the user should know before a step between these two is narrowed."""
        return ""

    def title(self, revision: str) -> str:
        return ""
