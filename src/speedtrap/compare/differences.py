"""What differs between a comparison's two sides, apart from the figures."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from speedtrap.compare.results import SIDES, CellPairs, LiveComparison
from speedtrap.core.cell import Status
from speedtrap.core.environment import diff

_SETTINGS = ("threads", "inductor_options")


class SideDifference(NamedTuple):
    """None where a side has no such thing."""

    name: str
    base: str | None
    new: str | None


def _differences(base: Mapping[str, object], new: Mapping[str, object]) -> list[SideDifference]:
    """What changed comes before what only came or went."""
    found = [
        SideDifference(name, *(str(side[name]) if name in side else None for side in (base, new)))
        for name in {*base, *new}
        if base.get(name) != new.get(name)
    ]
    return sorted(found, key=lambda difference: (None in difference, difference.name))


def packages(comparison: LiveComparison) -> list[SideDifference]:
    changes = diff(comparison.sides["base"].environment, comparison.sides["new"].environment)
    found = [SideDifference(change.name, change.before or None, change.after or None) for change in changes]
    return sorted(found, key=lambda one: (None in one, not one.name.startswith(("torch", "triton"))))


def compiler_defaults(comparison: LiveComparison) -> list[SideDifference]:
    base, new = (comparison.sides[side].compiler_defaults for side in SIDES)
    return _differences(base, new) if base and new else []


def graph_breaks(match: CellPairs) -> list[SideDifference]:
    """By reason. Reasons are reworded between releases, so they count only if their number changed."""
    base, new = map(match.outcome, SIDES)
    if not (base and new and match.comparable) or base.metrics.get("graph_breaks") == new.metrics.get("graph_breaks"):
        return []
    return _differences(base.graph_break_reasons, new.graph_break_reasons)


def notes(match: CellPairs) -> list[str]:
    """What a reader needs in order to trust the cell's figures, or not."""
    found = []
    base, new = map(match.outcome, SIDES)
    if base and new and match.comparable:
        if base.workload_hash != new.workload_hash:
            found.append("the workload's code or shapes differ between the sides")
        found += [
            f"{name} went from {before or 'none'} to {after or 'none'}"
            for name, before, after in _differences(
                *({name: one.evidence.get(name, "") for name in _SETTINGS} for one in (base, new))
            )
        ]
    if match.apart:
        found.append(
            "the sides do not fit in memory together, or the device admits one process, so each was timed alone"
        )
    for side in SIDES:
        outcome, failures = match.outcome(side), match.failures(side)
        if failures and len(failures) < len(match.samples(side)):
            first, count = failures[0].outcome, f"{len(failures)} of {len(match.samples(side))}"
            found.append(f"{side}: {count} processes failed, with {first.status}: {first.reason}")
        if outcome and outcome.status is Status.UNCHECKED:
            found.append(f"{side}: its results are unchecked: {outcome.reason}")
        found += [f"{side}: {note}" for note in (outcome.notes if outcome else ())]
    return found
