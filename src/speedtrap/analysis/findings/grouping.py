"""Sorts the regressions that began in one run into groups that are likely to share a cause."""

from __future__ import annotations

import functools
import re
import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from speedtrap.analysis.detect.change_points import LARGE
from speedtrap.analysis.regressions import Regression, is_widespread, scope_of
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
    return (
        f"{regression.after} "
        + re.sub(r"0x\w+|\d+|'[^']*'|/\S+", "", reason.replace(regression.cell.workload, ""))[:80]
    )


def _widespread_in(regressions: Iterable[Regression], planned: Planned) -> list[Regression]:
    by_scope = grouped(regressions, lambda each: scope_of(each.cell))
    return [
        each
        for scope, members in by_scope.items()
        if scope in planned and is_widespread(len({member.cell for member in members}), planned[scope])
        for each in members
    ]


class _Sorting:
    def __init__(self, regressions: Sequence[Regression], planned: Planned) -> None:
        self._left, self._planned = list(regressions), planned

    def _take(self, belongs: Callable[[Regression], bool]) -> list[Regression]:
        parts = grouped(self._left, belongs)
        self._left = parts.get(False, [])
        return parts.get(True, [])

    def _take_with_side_effects(self, members: Sequence[Regression]) -> list[Regression]:
        """These, then the changes of less grave aspects in their cells."""
        cells, rank, chosen = {each.cell for each in members}, ASPECTS.index(members[0].aspect), set(map(id, members))
        self._take(lambda each: id(each) in chosen)
        return [*members, *self._take(lambda each: each.cell in cells and ASPECTS.index(each.aspect) >= rank)]

    def widespread(self, aspect: Aspect, least_thresholds: float) -> Iterator[Group]:
        candidates = [each for each in self._left if each.aspect is aspect and each.thresholds >= least_thresholds]
        if not (core := _widespread_in(candidates, self._planned)):
            return
        configs = {each.cell.config for each in core}
        most = _OUTLIER * statistics.median(each.size for each in core)

        def belongs(each: Regression) -> bool:
            return each.aspect is aspect and each.cell.config in configs and (each.size <= most or each.thresholds < 1)

        members = self._take(lambda each: each.aspect is STATUS) if aspect is STATUS else self._take(belongs)
        if least_thresholds and aspect is not STATUS:
            # What is many times slower also runs out of time or memory.
            members += self._take(
                lambda each: (
                    each.cell.config in configs
                    and (each.aspect is not STATUS or each.after in (Status.TIMEOUT, Status.OOM, Status.CRASH))
                    and (each.aspect is STATUS or each.size <= most)
                    and ASPECTS.index(each.aspect) != ASPECTS.index(aspect)
                )
            )
        yield Group("widespread", aspect.name, members)

    def errors(self) -> Iterator[Group]:
        by_error = sorted(grouped(self._take(lambda each: each.aspect is STATUS), _error).items(), key=_sure_first)
        yield from (Group("error", error, members) for error, members in by_error[:_MOST_APART] if _is_sure(members))
        apart = [members for _, members in by_error[:_MOST_APART] if _is_sure(members)]
        if rest := [each for _, members in by_error[len(apart) :] for each in members]:
            yield Group("error", by_error[-1][0] if len(by_error) == len(apart) + 1 else "", rest)

    def kin(self, aspect: Aspect) -> Iterator[Group]:
        """Changes that are sure and sizeable, or huge, linked by a config or a model family."""
        large = [
            each
            for each in self._left
            if each.aspect is aspect and each.thresholds >= (1 / 2 if each.confirmed else LARGE**2)
        ]
        while large:
            traits: set[tuple[int, str]] = set()
            reach = _traits(max(large, key=lambda each: each.thresholds))
            while reach != traits:
                traits, linked = reach, [each for each in large if _traits(each) & reach]
                reach = set().union(*map(_traits, linked))
            large = [each for each in large if not _traits(each) & traits]
            families = {family(each.cell.workload) for each in linked}
            linked += [each for each in self._left if each.aspect is aspect and family(each.cell.workload) in families]
            members = self._take_with_side_effects(list({id(each): each for each in linked}.values()))
            yield Group("family" if len(families) == 1 else "config", f"{aspect.name} {min(traits)[1]}", members)

    def rest(self) -> Iterator[Group]:
        yield Group("scattered", "", sorted(self._left, key=lambda each: (not each.confirmed, -each.thresholds)))


def _traits(regression: Regression) -> set[tuple[int, str]]:
    return set(enumerate([regression.cell.config, family(regression.cell.workload)]))


def _is_sure(members: Iterable[Regression]) -> bool:
    return any(each.confirmed for each in members)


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
        groups += [*sorting.widespread(aspect, 0), *sorting.kin(aspect)]
    return [each for each in (*groups, *sorting.rest()) if each.regressions]


def group_drifts(drifts: Sequence[Regression]) -> Iterator[Group]:
    """By aspect and model family, whenever each began."""
    for aspect, members in grouped(drifts, lambda each: each.aspect.name).items():
        by_family = grouped(members, lambda each: family(each.cell.workload))
        for name, kin in by_family.items() if len(by_family) <= _MOST_APART else [("", members)]:
            yield Group("drift", f"{aspect} {name}", kin)
