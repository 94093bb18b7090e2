"""Divides a plan among shards of equal duration. The same cells and durations always give the same shards."""

from __future__ import annotations

import bisect
import dataclasses
import heapq
import re
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from speedtrap.core.cell import Cell
from speedtrap.core.errors import UserError
from speedtrap.core.run import Plan

# The most jobs that GitHub allows in a matrix.
MOST_SHARDS = 256
_MOST_SWAPS = 200


@dataclass(frozen=True)
class Shard:
    number: int
    """From 1."""
    count: int

    @classmethod
    def parse(cls, text: str) -> Shard:
        if not (match := re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", text)):
            raise UserError(f"cannot read the shard {text!r}. Write I/N, such as 2/6 for the second of six.")
        number, count = int(match[1]), int(match[2])
        if not 1 <= count <= MOST_SHARDS:
            raise UserError(f"a plan can have 1 to {MOST_SHARDS} shards, not {count}.")
        if not 1 <= number <= count:
            raise UserError(f"there is no shard {number}/{count}. They count from 1: 1/{count} to {count}/{count}.")
        return cls(number, count)

    def __str__(self) -> str:
        return f"{self.number}/{self.count}"


_Item = tuple[float, int]
"""A workload's seconds, and its place in the list."""


def _swap(longest: list[_Item], other: list[_Item], gap: float) -> float:
    """Makes the move or swap that brings two sorted shards nearest to level. Returns the seconds handed over."""
    takeable = [(0.0, -1), *other]
    pairs = []
    for given in longest:
        ideal = bisect.bisect(takeable, (given[0] - gap / 2, 0))
        pairs += [(given, taken) for taken in takeable[max(ideal - 1, 0) : ideal + 1]]
    given, taken = min(pairs, key=lambda pair: abs(pair[0][0] - pair[1][0] - gap / 2))
    if not 0 < (handed := given[0] - taken[0]) < gap * 0.999:
        return 0
    longest.remove(given)
    bisect.insort(other, given)
    if taken[1] >= 0:
        other.remove(taken)
        bisect.insort(longest, taken)
    return handed


def balance(seconds: Sequence[float], count: int) -> list[int]:
    """For each duration a shard, from 1: the longest first to the emptiest shard, then swaps that level them."""
    shards: list[list[_Item]] = [[] for _ in range(count)]
    emptiest = [(0.0, 0, number) for number in range(count)]
    for index in sorted(range(len(seconds)), key=lambda index: -seconds[index]):
        total, held, number = emptiest[0]
        shards[number].append((seconds[index], index))
        heapq.heapreplace(emptiest, (total + seconds[index], held + 1, number))
    totals = {number: total for total, _, number in emptiest}
    for shard in shards:
        shard.sort()
    for _ in range(_MOST_SWAPS):
        *others, longest = sorted(range(count), key=totals.__getitem__)
        for other in others:
            gap = totals[longest] - totals[other]
            if gap > totals[longest] / 1000 and (handed := _swap(shards[longest], shards[other], gap)):
                totals[longest] -= handed
                totals[other] += handed
                break
        else:
            break
    numbers = {index: number for number, shard in enumerate(shards, 1) for _, index in shard}
    return [numbers[index] for index in range(len(seconds))]


def divide(plan: Plan, count: int, past: Mapping[Cell, float]) -> Plan:
    """A workload's cells stay together. One without a history counts as its workload's average, or as everyone's."""
    known: dict[tuple[str, str], list[float]] = {(cell.suite, cell.workload): [] for cell in plan.cells}
    runnable = dict.fromkeys(known, 0)
    for cell in plan.cells:
        if not plan.skip_reason(cell):
            runnable[cell.suite, cell.workload] += 1
            if (seconds := past.get(cell)) is not None:
                known[cell.suite, cell.workload].append(seconds)
    usual = statistics.fmean([seconds for of_workload in known.values() for seconds in of_workload] or [1])
    # By name, so that the order in which suites were given does not matter.
    workloads = sorted(known)
    totals = [runnable[workload] * statistics.fmean(known[workload] or [usual]) for workload in workloads]
    numbers = dict(zip(workloads, balance(totals, count), strict=True))
    shards = [numbers[cell.suite, cell.workload] for cell in plan.cells]
    return dataclasses.replace(plan, shard_count=count, shards=shards)
