"""What differs between a comparison's two sides, apart from the figures."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from speedtrap.compare.results import SIDES, CellPairs, LiveComparison
from speedtrap.core.cell import Status

_SETTINGS = ("threads", "inductor_options")


class Disparity(NamedTuple):
    """None where a side has no such thing."""

    name: str
    base: str | None
    new: str | None


def _disparities(base: Mapping[str, object], new: Mapping[str, object]) -> list[Disparity]:
    """What changed comes before what only came or went."""
    found = [
        Disparity(name, *(str(side[name]) if name in side else None for side in (base, new)))
        for name in {*base, *new}
        if base.get(name) != new.get(name)
    ]
    return sorted(found, key=lambda each: (None in each, not each.name.startswith(("torch", "triton")), each.name))


def packages(comparison: LiveComparison) -> list[Disparity]:
    environments = (comparison.sides[side].environment for side in SIDES)
    return _disparities(
        *(each.packages | each.toolchain | {"python": each.python_version} | each.variables for each in environments)
    )


def compiler_defaults(comparison: LiveComparison) -> list[Disparity]:
    base, new = (comparison.sides[side].compiler_defaults for side in SIDES)
    return _disparities(base, new) if base and new else []


def graph_breaks(match: CellPairs) -> list[Disparity]:
    """By reason. Reasons are reworded between releases, so they count only if their number changed."""
    base, new = map(match.outcome, SIDES)
    if not (base and new and match.comparable) or base.metrics.get("graph_breaks") == new.metrics.get("graph_breaks"):
        return []
    return _disparities(base.graph_break_reasons, new.graph_break_reasons)


def notes(match: CellPairs) -> list[str]:
    """What a reader needs in order to trust the cell's figures, or not."""
    found = []
    base, new = map(match.outcome, SIDES)
    if base and new and match.comparable:
        if base.workload_hash != new.workload_hash:
            found.append("the workload's code or shapes differ between the sides")
        found += [
            f"{each.name} went from {each.base or 'none'} to {each.new or 'none'}"
            for each in _disparities(*({name: one.evidence.get(name, "") for name in _SETTINGS} for one in (base, new)))
        ]
    if match.apart:
        found.append("the two sides do not fit in memory together, so they were timed one after the other")
    for side in SIDES:
        outcome, failures = match.outcome(side), match.failures(side)
        if failures and len(failures) < len(match.samples(side)):
            first, count = failures[0].outcome, f"{len(failures)} of {len(match.samples(side))}"
            found.append(f"{side}: {count} processes failed, with {first.status}: {first.reason}")
        if outcome and outcome.status is Status.UNCHECKED:
            found.append(f"{side}: its results are unchecked: {outcome.reason}")
        # The intervals already show what other work did.
        found += [f"{side}: {note}" for note in (outcome.notes if outcome else ()) if "disturbed" not in note]
    return found
