"""What every reader gives back."""

from __future__ import annotations

from dataclasses import dataclass, field
from datetime import datetime, timezone

from speedtrap.core.errors import UserError
from speedtrap.store.imported import Column, Facts, Reading


@dataclass
class Found:
    """What one file holds of one run."""

    facts: Facts = field(default_factory=Facts)
    run: str = ""
    """The run's name, if the file gives it."""
    anonymous: bool = False
    """Nothing in the file or its name ties it to the files beside it."""
    sheets: dict[tuple[Column, str], list[Reading]] = field(default_factory=dict)
    """By column and test."""

    def add(self, column: Column, test: str, reading: Reading) -> None:
        self.sheets.setdefault((column, test), []).append(reading)


def iso_time(text: str) -> str:
    """A date, or a time in UTC. Day-first and month-first dates look alike, so neither is taken."""
    spelled = text.strip().replace("/", "-").upper().removesuffix(" UTC").replace("Z", "+00:00")
    try:
        moment = datetime.fromisoformat(spelled)
    except ValueError:
        raise UserError(
            f"cannot be sure what date {text[:80]!r} is. Write it like 2024-03-30 or 2024-03-30T07:00."
        ) from None
    if len(spelled) <= len("2024-03-30"):
        return moment.date().isoformat()
    return moment.replace(tzinfo=moment.tzinfo or timezone.utc).astimezone(timezone.utc).isoformat("T", "microseconds")
