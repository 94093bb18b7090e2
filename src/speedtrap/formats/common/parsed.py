"""What every reader gives back."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime, timezone

from speedtrap.core.errors import UserError
from speedtrap.store.imported import Column, Facts, Reading

_DAYS = ("%Y/%m/%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d %b %Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y")


@dataclass
class ParsedRun:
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


def _readings(text: str) -> Iterator[datetime]:
    for day, time in itertools.product(_DAYS, ("", " %H:%M", " %H:%M:%S")):
        with contextlib.suppress(ValueError):
            yield datetime.strptime(text, day + time)


def iso_time(text: str) -> str:
    """A date, or a time in UTC."""
    spelled = text.strip().upper().removesuffix(" UTC")
    try:
        moment = datetime.fromisoformat(spelled.replace("Z", "+00:00"))
    except ValueError:
        if len(moments := set(_readings(spelled))) != 1:
            problem = "could have the day or the month first" if moments else "is not a date that speedtrap can read"
            raise UserError(f"{text[:80]!r} {problem}. Write it like 2024-03-30 or 2024-03-30T07:00.") from None
        moment = moments.pop()
    if ":" not in spelled:
        return moment.date().isoformat()
    try:
        moment = moment.replace(tzinfo=moment.tzinfo or timezone.utc).astimezone(timezone.utc)
    except OverflowError:
        raise UserError(f"{text[:80]!r} is out of range. Write it like 2024-03-30T07:00.") from None
    return moment.isoformat("T", "microseconds")
