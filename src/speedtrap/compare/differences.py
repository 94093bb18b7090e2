"""What differs between a comparison's two sides, apart from the figures."""

from __future__ import annotations

from collections.abc import Mapping

from speedtrap.analysis.explanation import changes as explained
from speedtrap.analysis.explanation.causes import recorded
from speedtrap.analysis.explanation.generated_code import CodeChange, code_change
from speedtrap.compare.results import SIDES, CellPairs, CellResult, LiveComparison
from speedtrap.compare.sequential import CompareVerdict
from speedtrap.core.cell import Status
from speedtrap.core.diagnostics import GraphBreak, Recompile
from speedtrap.core.environment import EnvironmentChange, changes_between, diff

_SETTINGS = ("threads", "inductor_options", "compile_arguments", "step")


def _in_compiler(*sides: Mapping[str, object]) -> list[EnvironmentChange]:
    """What changed comes before what only came or went."""
    changes = changes_between(*({("compiler", name): str(value) for name, value in side.items()} for side in sides))
    return sorted(changes, key=lambda change: not change.is_on_both_sides)


def _unused_packages(comparison: LiveComparison) -> set[str]:
    """Those that no cell loaded on either side. There are none if a cell cannot say, as when an import failed."""
    samples = [sample for match in comparison.matches for side in SIDES for sample in match.samples(side)]
    loaded = [recorded(sample.outcome).modules for sample in samples if sample.outcome.status is not Status.SKIPPED]
    if not loaded or not all(loaded):
        return set()
    used = {module for modules in loaded for module in modules}
    provided = [entry for side in comparison.sides.values() for entry in side.modules_by_package.items()]
    return {name for name, _ in provided} - {name for name, modules in provided if used.intersection(modules)}


def packages(comparison: LiveComparison) -> list[EnvironmentChange]:
    unused = _unused_packages(comparison)
    changes = diff(comparison.sides["base"].environment, comparison.sides["new"].environment)
    changes = [change for change in changes if change.kind != "package" or change.name not in unused]
    return sorted(changes, key=lambda one: (not one.is_on_both_sides, not one.name.startswith(("torch", "triton"))))


def generated_code(match: CellPairs) -> CodeChange | None:
    """None also where a side's own processes generated different code, as autotuning makes them."""
    hashes = [{sample.outcome.code_hash for sample in match.samples(side) if not sample.failed} for side in SIDES]
    base, new = map(match.outcome, SIDES)
    return code_change(base, new) if base and new and all(len(own) == 1 for own in hashes) else None


def compile_phase(result: CellResult) -> str:
    """The phase behind a change in compile time, by the pair of processes whose change is the median."""
    figure = next((figure for figure in result.metrics if figure.metric == "compile_s"), None)
    if not figure or figure.estimate.verdict not in (CompareVerdict.WORSE, CompareVerdict.BETTER):
        return ""
    cold = [pair for pair in result.match.pairs if "compile_s" in pair.ratios]
    samples = sorted(cold, key=lambda pair: pair.ratios["compile_s"])[len(cold) // 2].samples
    return explained.phase_behind(samples["base"].outcome, samples["new"].outcome, figure.estimate.ratio > 1)


def new_graph_breaks(match: CellPairs) -> list[GraphBreak]:
    base, new = map(match.outcome, SIDES)
    return explained.new_graph_breaks(base, new) if base and new and match.comparable else []


def new_recompiles(match: CellPairs) -> list[Recompile]:
    base, new = map(match.outcome, SIDES)
    return explained.new_recompiles(base, new) if base and new and match.comparable else []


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
