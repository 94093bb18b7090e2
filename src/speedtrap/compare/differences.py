"""What differs between a comparison's two sides, apart from the figures."""

from __future__ import annotations

from collections.abc import Mapping

from speedtrap.compare.results import SIDES, CellPairs, LiveComparison
from speedtrap.core.cell import Status
from speedtrap.core.environment import EnvironmentChange, changes_between, diff

_SETTINGS = ("threads", "inductor_options", "compile_arguments", "step")


def _in_compiler(*sides: Mapping[str, object]) -> list[EnvironmentChange]:
    """What changed comes before what only came or went."""
    changes = changes_between(*({("compiler", name): str(value) for name, value in side.items()} for side in sides))
    return sorted(changes, key=lambda change: not change.is_on_both_sides)


def packages(comparison: LiveComparison) -> list[EnvironmentChange]:
    changes = diff(comparison.sides["base"].environment, comparison.sides["new"].environment)
    return sorted(changes, key=lambda one: (not one.is_on_both_sides, not one.name.startswith(("torch", "triton"))))


def compiler_defaults(comparison: LiveComparison) -> list[EnvironmentChange]:
    base, new = (comparison.sides[side].compiler_defaults for side in SIDES)
    return _in_compiler(base, new) if base and new else []


def graph_breaks(match: CellPairs) -> list[EnvironmentChange]:
    """By reason. Reasons are reworded between releases, so they count only if their number changed."""
    base, new = map(match.outcome, SIDES)
    if not (base and new and match.comparable) or base.metrics.get("graph_breaks") == new.metrics.get("graph_breaks"):
        return []
    return _in_compiler(base.graph_break_reasons, new.graph_break_reasons)


def notes(match: CellPairs) -> list[str]:
    """What a reader needs in order to trust the cell's figures, or not."""
    found = []
    base, new = map(match.outcome, SIDES)
    if base and new and match.comparable:
        if base.workload_hash != new.workload_hash:
            found.append("the workload's code or shapes differ between the sides")
        settings = _in_compiler(*({name: one.evidence.get(name, "") for name in _SETTINGS} for one in (base, new)))
        found += [f"{one.name} went from {one.before or 'none'} to {one.after or 'none'}" for one in settings]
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
