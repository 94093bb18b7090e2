"""Sorts the regressions that began in one run into groups that are likely to share a cause."""

from __future__ import annotations

import functools
import re
import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from speedtrap.analysis.detect.change_points import LARGE
from speedtrap.analysis.regressions import Regression, is_widespread
from speedtrap.core.cell import Status
from speedtrap.core.groups import grouped
from speedtrap.core.metrics import ASPECTS, STATUS, Aspect

Planned = Mapping[tuple[str, ...], int]
"""How many cells the run has in each scope."""
# Past this many in a run, groups are pooled: nobody reads twenty findings of one night.
_MOST_APART = 3
# A change this many times the usual one in a widespread group has a cause of its own.
_OUTLIER = 4


@dataclass
class Group:
    trait: Literal["widespread", "error", "config", "family", "scattered", "drift"]
    key: str
    """With the trait and the first run, it makes the finding's id."""
    regressions: list[Regression]

    @property
    def aspect(self) -> Aspect:
        return self.regressions[0].aspect


@functools.cache
def family(workload: str) -> str:
    """`resnet` for resnet50 and timm_resnet18; `bert` for BertForMaskedLM and hf_Bert_large."""
    name = re.sub(r"^(hf|timm|tf|pytorch|torchvision)_", "", workload.rpartition("/")[2])
    return (name[:2] + re.split(r"For[A-Z]|[\d_-]", name[2:])[0]).lower()


def _error(regression: Regression) -> str:
    """Without what differs between models that fail alike."""
    reason = "" if regression.after in (Status.MISSING, Status.WRONG, Status.NONDETERMINISTIC) else regression.reason
    common = re.sub(r"0x\w+|\d+|'[^']*'|/\S+", "", reason.replace(regression.cell.workload, ""))
    return f"{regression.after} {common[:80]}"


def _widespread_in(regressions: Iterable[Regression], planned: Planned) -> list[Regression]:
    by_scope = grouped(regressions, lambda change: change.cell.scope)
    return [
        change
        for scope, members in by_scope.items()
        if scope in planned and is_widespread(len({member.cell for member in members}), planned[scope])
        for change in members
    ]


class _Sorting:
    def __init__(self, regressions: Sequence[Regression], planned: Planned) -> None:
        self._left, self._planned = list(regressions), planned

    def _left_of(self, aspect: Aspect) -> list[Regression]:
        return [change for change in self._left if change.aspect is aspect]

    def _take(self, belongs: Callable[[Regression], bool]) -> list[Regression]:
        parts = grouped(self._left, belongs)
        self._left = parts.get(False, [])
        return parts.get(True, [])

    def _take_with_side_effects(self, members: Sequence[Regression]) -> list[Regression]:
        """These, then the changes of less grave aspects in their cells."""
        cells, rank = {change.cell for change in members}, ASPECTS.index(members[0].aspect)
        chosen = set(map(id, members))
        self._take(lambda change: id(change) in chosen)
        return [*members, *self._take(lambda change: change.cell in cells and ASPECTS.index(change.aspect) >= rank)]

    def widespread(self, aspect: Aspect, least_thresholds: float) -> Iterator[Group]:
        candidates = [change for change in self._left_of(aspect) if change.thresholds >= least_thresholds]
        if not (core := _widespread_in(candidates, self._planned)):
            return
        configs = {change.cell.config for change in core}
        most = _OUTLIER * statistics.median(change.size for change in core)

        def belongs(change: Regression) -> bool:
            is_usual = change.size <= most or change.thresholds < 1
            return change.aspect is aspect and (aspect is STATUS or (change.cell.config in configs and is_usual))

        members = self._take(belongs)
        if least_thresholds and aspect is not STATUS:
            # What is many times slower also runs out of time or memory.
            members += self._take(
                lambda change: (
                    change.cell.config in configs
                    and (change.aspect is not STATUS or change.after in (Status.TIMEOUT, Status.OOM, Status.CRASH))
                    and (change.aspect is STATUS or change.size <= most)
                    and change.aspect is not aspect
                )
            )
        yield Group("widespread", aspect.name, members)

    def errors(self) -> Iterator[Group]:
        by_error = sorted(grouped(self._take(lambda change: change.aspect is STATUS), _error).items(), key=_sure_first)
        apart = [Group("error", error, members) for error, members in by_error[:_MOST_APART] if _is_sure(members)]
        yield from apart
        if rest := [change for _, members in by_error[len(apart) :] for change in members]:
            yield Group("error", by_error[-1][0] if len(by_error) == len(apart) + 1 else "", rest)

    def related(self, aspect: Aspect) -> Iterator[Group]:
        """Changes that are sure and sizeable, or huge, linked by a config or a model family."""
        large = [
            change for change in self._left_of(aspect) if change.thresholds >= (1 / 2 if change.confirmed else LARGE**2)
        ]
        while large:
            traits: set[tuple[int, str]] = set()
            reach = _traits(max(large, key=lambda change: change.thresholds))
            while reach != traits:
                traits, linked = reach, [change for change in large if _traits(change) & reach]
                reach = set().union(*map(_traits, linked))
            large = [change for change in large if not _traits(change) & traits]
            families = {family(change.cell.workload) for change in linked}
            linked += [change for change in self._left_of(aspect) if family(change.cell.workload) in families]
            members = self._take_with_side_effects(list({id(change): change for change in linked}.values()))
            yield Group("family" if len(families) == 1 else "config", f"{aspect.name} {min(traits)[1]}", members)

    def rest(self) -> Iterator[Group]:
        yield Group("scattered", "", sorted(self._left, key=lambda change: (not change.confirmed, -change.thresholds)))


def _traits(regression: Regression) -> set[tuple[int, str]]:
    return set(enumerate([regression.cell.config, family(regression.cell.workload)]))


def _is_sure(members: Iterable[Regression]) -> bool:
    return any(change.confirmed for change in members)


def _sure_first(item: tuple[str, list[Regression]]) -> tuple[bool, int, str]:
    return not _is_sure(item[1]), -len(item[1]), item[0]


def group(regressions: Sequence[Regression], planned: Planned) -> list[Group]:
    """Each regression is in exactly one group."""
    sorting = _Sorting(regressions, planned)
    groups: list[Group] = []
    for aspect in ASPECTS:
        groups += sorting.widespread(aspect, 1)
    groups += sorting.errors()
    for aspect in ASPECTS:
        groups += [*sorting.widespread(aspect, 0), *sorting.related(aspect)]
    return [found for found in (*groups, *sorting.rest()) if found.regressions]


def group_drifts(drifts: Sequence[Regression]) -> Iterator[Group]:
    """By aspect and model family, whenever each began."""
    for aspect, members in grouped(drifts, lambda change: change.aspect.name).items():
        by_family = grouped(members, lambda change: family(change.cell.workload))
        for name, related in by_family.items() if len(by_family) <= _MOST_APART else [("", members)]:
            yield Group("drift", f"{aspect} {name}", related)
