"""From groups to the members and the id of each finding. An id keeps its subject for good."""

from __future__ import annotations

import collections
import hashlib
import itertools
import math
import statistics
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass

from speedtrap.analysis.findings.grouping import Calendar, Group, stands_alone, subject_of
from speedtrap.analysis.findings.records import Records
from speedtrap.analysis.regressions import Regression
from speedtrap.core.groups import grouped
from speedtrap.core.metrics import ASPECTS, STATUS

_MOSTLY = 0.7


@dataclass
class RawFinding:
    """A finding before it is put into words."""

    members: list[Regression]
    trait: str
    aspect: str
    id: str = ""
    continues: str = ""
    subject: Container[str] | None = None
    """The workloads that it was first shown with, if it is remembered."""
    is_sudden: bool = False
    """It was confirmed by the very run in which it began, so it never had another id."""

    @property
    def lead(self) -> list[Regression]:
        alike = (change for change in self.members if change.aspect.name == self.aspect)
        return [change for change in alike if self.subject is None or change.cell.workload in self.subject]

    def founders(self, calendar: Calendar) -> list[Regression]:
        """Those that opened it. It lasts as long as they do."""
        night = min(map(calendar.confirmed, lead := self.lead))
        return [change for change in lead if calendar.confirmed(change) == night]

    def start(self, calendar: Calendar) -> Regression:
        """A founder with the base and first run that most of them have."""
        founders = self.founders(calendar)
        ends = statistics.mode(sorted((change.first_run, change.base_run) for change in founders))
        return next(change for change in founders if (change.first_run, change.base_run) == ends)

    def end(self, calendar: Calendar) -> float:
        """The night on which its founders were all back, or most if they are many."""
        nights = sorted(map(calendar.closed, self.founders(calendar)))
        return nights[math.ceil(_MOSTLY * len(nights)) - 1 if self.trait == "widespread" else -1]


def _id(*words: str) -> str:
    return hashlib.sha256("\0".join(words).encode()).hexdigest()[:8]


def _apart(changes: Iterable[Regression], trait: str, continues: str = "") -> Iterator[RawFinding]:
    """For what a finding cannot hold."""
    for alike in grouped(sorted(changes, key=lambda change: ASPECTS.index(change.aspect)), subject_of).values():
        if any(stands_alone(change, max(change.first_size, change.size)) for change in alike):
            yield RawFinding(alike, trait, alike[0].aspect.name, continues=continues)


class _Naming:
    def __init__(self, calendar: Calendar, records: Records) -> None:
        self._calendar, self._records = calendar, records
        self._taken = {known for known in records.by_id if records.is_firm(known)}

    def _choices(self, case: RawFinding) -> Iterator[str]:
        """The id that it had as a suspect; else one made of its subject, so that no other can come by it."""
        founders = case.founders(self._calendar)
        earlier = collections.Counter(
            known for change in founders for known in self._records.once_in.get(id(change), ())
        )
        yield from (known for known, _ in earlier.most_common() if self._records.by_id[known][0].aspect == case.aspect)
        start, cell = case.start(self._calendar), min(change.cell for change in founders)
        if case.is_sudden:
            # Which of these comes first is settled that night, so the run alone can name it.
            yield _id(start.first_run, str(start.aspect is STATUS))
        stem = start.first_run, subject_of(start), cell.workload, case.continues
        yield _id(*stem)
        yield from (_id(*stem, str(cell), str(number)) for number in itertools.count())

    def name(self, case: RawFinding) -> None:
        case.id = case.id or next(choice for choice in self._choices(case) if choice not in self._taken)
        self._taken.add(case.id)


def _known_and_new(groups: Sequence[Group], records: Records) -> list[RawFinding]:
    """A remembered finding keeps its regressions, and takes the others of their group unless it was accepted."""
    new: list[RawFinding] = []
    for found in groups:
        records.extend_to(found.members)
        for change in found.members:
            if id(change) not in records.owner and (verdict := records.verdict(change)):
                records.owner[id(change)] = verdict.finding
        owners = collections.Counter(filter(None, (records.owner.get(id(change)) for change in found.members)))
        free, aspect = [change for change in found.members if id(change) not in records.owner], found.seed.aspect.name
        alike = [known for known, _ in owners.most_common() if records.by_id[known][0].aspect == aspect]
        if heir := next((known for known in alike if not records.is_sealed(known)), None):
            records.owner |= dict.fromkeys(map(id, free), heir)
        elif alike or not any(change is found.seed for change in free):
            new += _apart(free, found.trait)
        else:
            new.append(
                RawFinding(free, found.trait, aspect, is_sudden=found.seed.confirmed_run == found.seed.first_run)
            )
    cases = []
    owned = (change for change in records.regressions if id(change) in records.owner)
    for known, members in grouped(owned, lambda change: records.owner[id(change)]).items():
        first, last = records.by_id[known][0], records.by_id[known][-1]
        trait, continues = (str(last.details.get(name, "")) for name in ("trait", "continues"))
        subject = set(first.details.get("workloads") or (cell.workload for cell in first.cells))
        case = RawFinding(members, "config" if trait == "scattered" else trait, first.aspect, known, continues, subject)
        if any(change.confirmed or not records.was_confirmed(known) for change in case.lead):
            cases.append(case)
        else:
            # Its subject is gone, and its id must not pass to what came with that.
            new += _apart(members, "config")
    return [*cases, *new]


def identify(groups: Sequence[Group], calendar: Calendar, records: Records) -> Iterator[RawFinding]:
    """When a finding ends, what has not come back with the rest has a cause of its own, and goes on as another."""
    naming, waiting = _Naming(calendar, records), collections.deque(_known_and_new(groups, records))
    while waiting:
        naming.name(case := waiting.popleft())
        end = case.end(calendar)
        parts = grouped(case.members, lambda change: calendar.closed(change) <= end)  # noqa: B023
        case.members = parts[True]
        waiting += _apart(parts.get(False, ()), "rest", case.id)
        yield case
