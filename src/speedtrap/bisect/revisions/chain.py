"""What is searched: a chain of revisions, and a builder that makes each ready to run."""

from __future__ import annotations

import contextlib
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path


class BuildError(Exception):
    """One revision cannot be made ready. The message says why, in a line."""


@dataclass(frozen=True)
class PreparedRevision:
    """Where a revision runs."""

    folder: Path
    variables: dict[str, str]
    python: str = ""
    """The revision's own, if it has one."""


class Builder(ABC):
    @abstractmethod
    def build(self, revision: str, log: Path) -> None:
        """Quick if it has been done before. Raises `BuildError`, or `TimeoutError` once the budget is spent."""

    @abstractmethod
    def site(self, revision: str) -> contextlib.AbstractContextManager[PreparedRevision]:
        """Of a revision that has been built."""

    def changed_with(self, before: str, after: str) -> list[str]:
        """The other packages that could not be held fixed between two built revisions."""
        return []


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

    @abstractmethod
    def suspects(self, good: int, bad: int) -> list[str]:
        """Every revision that may have made these two differ, oldest first."""

    @abstractmethod
    def inside(self, good: int, bad: int) -> list[Chain]:
        """Finer chains that a step between these two may lie in."""

    def title(self, revision: str) -> str:
        return ""


def short(revision: str) -> str:
    return revision[:10] if re.fullmatch(r"[0-9a-f]{40,}", revision) else revision
