"""What the runs' diagnostics add to a finding: whether the generated code changed, and which compile phase grew."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Sequence

from speedtrap.analysis.explanation import changes
from speedtrap.analysis.explanation.generated_code import code_change
from speedtrap.analysis.findings.finding import Finding
from speedtrap.analysis.findings.same_code import ReadOutcomes, before_and_after
from speedtrap.core.cell import Outcome
from speedtrap.core.diagnostics import WRAPPER
from speedtrap.core.metrics import GRAPHS, MEMORY, SPEED
from speedtrap.core.text import listed, plural

_Pairs = Sequence[tuple[Outcome, Outcome]]


def _pairs(finding: Finding, read: ReadOutcomes) -> Iterator[tuple[Outcome, Outcome]]:
    """Of its worst cells, before and after."""
    # Eager's figures owe nothing to the generated code.
    lead = (one for one in finding.current if one.aspect.name == finding.aspect and not one.metric.startswith("eager_"))
    return before_and_after(list(lead), read)


def _code(pairs: _Pairs, of_all: int) -> str:
    known = [change for pair in pairs if (change := code_change(*pair))]
    if len(known) == of_all == 1:
        return str(known[0])
    if not known:
        return ""
    cells = f"{'its' if len(known) == of_all else 'the worst'} {plural(len(known), 'cell')}"
    if not (changed := [change for change in known if not change.is_same]):
        return f"The generated code is unchanged in {cells}."
    kernels = collections.Counter(name for one in changed for name in (*one.changed, *one.added) if name != WRAPPER)
    named = f": {listed([name for name, _ in kernels.most_common()])}" if kernels else ""
    return f"The generated code changed in {len(changed)} of {cells}{named}."


def code_notes(finding: Finding, read: ReadOutcomes) -> list[str]:
    """They are published, so they name no guard and quote no source."""
    is_compile_time = finding.current[0].metric == "compile_s"
    if not is_compile_time and finding.aspect not in (SPEED.name, MEMORY.name, GRAPHS.name):
        return []
    if not (pairs := list(_pairs(finding, read))):
        return []
    workload = pairs[0][1].cell.workload
    if is_compile_time:
        return [f"In {workload}, {phase}."] if (phase := changes.phase_behind(*pairs[0], rose=True)) else []
    if finding.aspect == GRAPHS.name:
        new = {
            "graph break": [one.place for one in changes.new_graph_breaks(*pairs[0])],
            "recompile": [one.place for one in changes.new_recompiles(*pairs[0])],
        }
        return [f"{workload} has a new {what} at {found[0]}." for what, found in new.items() if found]
    return list(filter(None, [_code(pairs, len(finding.cells))]))
