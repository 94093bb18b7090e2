"""Cuts a failing graph down, by delta debugging. It knows a trial only as a function."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import TypeVar

from speedtrap.core.graphs import Cut, InputValues

Fails = Callable[[Cut], bool]
_T = TypeVar("_T")
# A fault that shows on most values may still miss a few small random ones.
_MADE_UP = ((InputValues.RANDOM, 0), (InputValues.RANDOM, 1), (InputValues.SCALED, 0), (InputValues.SCALED, 1))


def fewest(
    items: Sequence[_T], fails: Callable[[tuple[_T, ...]], bool], completed: Callable[[Iterable[_T]], tuple[_T, ...]]
) -> tuple[_T, ...]:
    """Drops ever shorter runs of items, the last first, until no single one can go. At least one stays."""
    kept, tried = tuple(items), {(), tuple(items)}
    length = (len(kept) + 1) // 2
    while True:
        for start in reversed(range(0, len(kept), max(length, 1))):
            rest = completed([*kept[:start], *kept[start + length :]])
            if rest not in tried:
                tried.add(rest)
                if fails(rest):
                    kept, length = rest, min(length, (len(rest) + 1) // 2)
                    break
        else:
            if length <= 1:
                return kept
            length = (length + 1) // 2


def _first_failing(cuts: Iterable[Cut], fails: Fails, otherwise: Cut) -> Cut:
    return next(filter(fails, cuts), otherwise)


def smallest(cut: Cut, fails: Fails) -> Cut:
    """The fewest operators, and then the fewest calls, outputs and features that still fail."""
    graph = cut.graph
    cut = replace(cut, kept=fewest(cut.kept, lambda kept: fails(replace(cut, kept=kept)), graph.completed))
    cut = replace(cut, calls=fewest(cut.calls, lambda calls: fails(replace(cut, calls=calls)), tuple))

    def returning(outputs: Sequence[str]) -> Cut:
        return replace(cut, unreturned=tuple(name for name in cut.outputs if name not in outputs))

    cut = returning(fewest(cut.outputs, lambda outputs: fails(returning(outputs)), tuple))
    if cut.gradients:
        cut = _first_failing([replace(cut, gradients=False)], fails, cut)
    if any(graph.dynamic_dimensions.get(name, True) for name in cut.inputs):
        cut = _first_failing([replace(cut, dynamic=False)], fails, cut)
    return cut


def with_least_data(cut: Cut, fails: Fails) -> Cut:
    """Random values in every input whose real ones the fault does not need."""
    made_up = (replace(cut, values=values, seed=seed) for values, seed in _MADE_UP)
    if found := next(filter(fails, made_up), None):
        return found
    mixed, tensors = replace(cut, values=InputValues.SCALED), list(filter(cut.graph.is_tensor, cut.inputs))
    return replace(mixed, real=fewest(tensors, lambda real: fails(replace(mixed, real=real)), tuple))
