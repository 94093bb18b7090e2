"""How the generated code of two outcomes differs. Unlike a timing, this has no noise in it."""

from __future__ import annotations

import difflib
from collections.abc import Mapping
from dataclasses import dataclass

from speedtrap.analysis.explanation.causes import recorded
from speedtrap.core.cell import Outcome
from speedtrap.core.diagnostics import OTHER_KERNELS, WRAPPER, KernelCode
from speedtrap.core.text import listed, plural

_MOST_RENAMED = 4


@dataclass(frozen=True)
class CodeChange:
    """Kernels by name. Of a large model, only those among the slowest in both."""

    is_same: bool
    changed: list[str]
    added: list[str]
    removed: list[str]
    counts: tuple[int, int]
    """Of all kernels, before and after."""

    def __str__(self) -> str:
        if self.is_same:
            return "The generated code is unchanged."
        before, after = self.counts
        kernels = [name for name in self.changed if name != WRAPPER]
        parts = [
            f"{plural(after, 'kernel')} where there {'was' if before == 1 else 'were'} {before}" * (before != after),
            f"{listed(kernels)} changed" * bool(kernels),
            f"{listed(self.added)} came" * bool(self.added),
            f"{listed(self.removed)} went" * bool(self.removed),
        ]
        otherwise = "in the code that calls the kernels" if WRAPPER in self.changed else "outside its slowest kernels"
        return f"The generated code changed: {'; '.join(filter(None, parts)) or otherwise}."


def code_change(base: Outcome, new: Outcome) -> CodeChange | None:
    """None unless both generated code, and recorded it."""
    if not (base.code_hash and new.code_hash):
        return None
    before, after = recorded(base).code, recorded(new).code
    if not (before and after):
        before = after = {}

    def only_in(one: Mapping[str, KernelCode], other: Mapping[str, KernelCode]) -> list[str]:
        return [] if OTHER_KERNELS in other else [name for name in one if name not in (*other, OTHER_KERNELS)]

    def count(code: Mapping[str, KernelCode]) -> int:
        return sum(kernel.copies for name, kernel in code.items() if name != WRAPPER)

    changed = [name for name in after if name in before and before[name].digest != after[name].digest]
    is_same = base.code_hash == new.code_hash
    return CodeChange(is_same, changed, only_in(after, before), only_in(before, after), (count(before), count(after)))


def kept_sources(outcome: Outcome) -> dict[str, str]:
    """Empty for a kernel that it had no room for."""
    return {name: kernel.source for name, kernel in recorded(outcome).code.items() if name != OTHER_KERNELS}


def diff(before: Mapping[str, str], after: Mapping[str, str], labels: tuple[str, str]) -> str:
    """Of the sources that both sides have. Without indentation, which one more block would change on every line."""
    came, went = [name for name in after if name not in before], [name for name in before if name not in after]
    pairs = [([name], [name]) for name in after if name in before]
    # A kernel is named after its operators, so one that gains or loses an operator changes its name.
    pairs += [(went, came)] if went and came and len(went + came) <= _MOST_RENAMED else []
    lines: list[str] = []
    for old, new in sorted(pairs, key=lambda pair: WRAPPER in pair[0]):
        sides = [before[name] for name in old], [after[name] for name in new]
        if all(map(all, sides)):
            a, b = ([line.strip() for line in "\n".join(sources).splitlines()] for sources in sides)
            names = f"{listed(old)} in {labels[0]}", f"{listed(new)} in {labels[1]}"
            lines += difflib.unified_diff(a, b, *names, n=1, lineterm="")
    return "\n".join(lines)
