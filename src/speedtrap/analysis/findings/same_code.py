"""Whether cells were slowed by the same change of generated code, which their sizes cannot tell."""

from __future__ import annotations

import collections
import re
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence

from speedtrap.analysis.explanation.causes import recorded
from speedtrap.analysis.explanation.changes import kernel_parts
from speedtrap.analysis.findings.finding import CELLS_NAMED
from speedtrap.analysis.regressions import Regression
from speedtrap.core.cell import Cell, Outcome
from speedtrap.core.groups import grouped

ReadOutcomes = Callable[[str, Collection[Cell]], Mapping[Cell, Outcome]]
# An upgrade may touch every kernel, so a change counts only in a kernel that took this much of the added time.
_LEAST_SHARE = 0.25


def before_and_after(changes: Sequence[Regression], read: ReadOutcomes) -> Iterator[tuple[Outcome, Outcome]]:
    """Of each of their first cells that both runs have."""
    runs_of = {change.cell: (change.base_run, change.first_run) for change in changes}
    for runs, cells in grouped(list(runs_of)[:CELLS_NAMED], runs_of.__getitem__).items():
        before, after = (read(run, cells) for run in runs)
        yield from ((before[cell], after[cell]) for cell in cells if cell in before and cell in after)


def _lines(source: str) -> collections.Counter[str]:
    """One more variable would renumber all that follow."""
    return collections.Counter(re.sub(r"\btmp\d+", "tmp", line.strip()) for line in source.splitlines())


def _edit(before: str, after: str) -> tuple[frozenset[str], ...]:
    """The lines that went and came, without the sizes and the repeats in which two models' kernels differ."""
    old, new = _lines(before), _lines(after)
    return tuple(frozenset(re.sub(r"\d+", "", line) for line in lines) for lines in (old - new, new - old))


def _marks(base: Outcome, new: Outcome) -> set[Hashable]:
    """Of the change in the kernel that slowed most, of those that changed. Any of them identifies it."""
    before, after = recorded(base).code, recorded(new).code
    least = _LEAST_SHARE * (new.metrics.get("latency_ms", 0) - base.metrics.get("latency_ms", 0))
    for name, was, now in kernel_parts(base, new) if before and after and base.code_hash != new.code_hash else ():
        if not (kernel := after.get(name)) or not kernel.digest or now - was <= max(least, 0):
            continue
        if not (old := before.get(name)):
            # It is named after its operators, so it is one that gained or lost some.
            return {(name, kernel.digest)}
        if old.digest != kernel.digest:
            edit = _edit(old.source, kernel.source) if old.source and kernel.source else ()
            # An edit of numbers alone has two equal halves, and could be any.
            return {(name, old.digest, kernel.digest), *([edit] if len(set(edit)) > 1 else [])}
    return set()


def shares_a_change(read: ReadOutcomes, change: Regression, others: Sequence[Regression]) -> bool:
    """With any of the others. Runs are read only for this question, so it is asked last."""
    own = {mark for pair in before_and_after([change], read) for mark in _marks(*pair)}
    return bool(own) and any(own & _marks(*pair) for pair in before_and_after(others, read))
