"""Divides a plan among shards of equal duration. The same cells and durations always give the same shards."""

from __future__ import annotations

import dataclasses
import heapq
import re
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from speedtrap.core.cell import Cell
from speedtrap.core.errors import UserError
from speedtrap.core.run import Plan
from speedtrap.plan.runners import MOST_SHARDS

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


def _best_swap(sizes: NDArray[np.float64], shards: NDArray[np.int_]) -> list[int]:
    """The two items whose exchange shortens the longest shard most; none if that gains next to nothing."""
    totals = np.bincount(shards, sizes)
    gaps, least_gain = totals.max() - totals[shards], totals.max() / 2000
    if gaps.max() <= least_gain:
        return []
    of_longest = np.flatnonzero(shards == totals.argmax())
    handed = sizes[of_longest, None] - sizes
    gains = np.minimum(handed, gaps - handed)
    given, taken = divmod(int(gains.argmax()), len(sizes))
    return [of_longest[given], taken] if gains.max() > least_gain else []


def balance(seconds: Sequence[float], count: int) -> list[int]:
    """For each duration a shard, from 1: the longest first to the emptiest shard, then swaps that level them."""
    # Each shard also gets an item of no length, so that a move is a swap too.
    sizes, shards = np.array([*seconds, *[0.0] * count]), np.array([*[0] * len(seconds), *range(count)])
    emptiest = [(0.0, 0, number) for number in range(count)]
    for index in sorted(range(len(seconds)), key=lambda index: -seconds[index]):
        total, held, shards[index] = emptiest[0]
        heapq.heapreplace(emptiest, (total + seconds[index], held + 1, int(shards[index])))
    for _ in range(_MOST_SWAPS):
        if not (pair := _best_swap(sizes, shards)):
            break
        shards[pair] = shards[pair[::-1]]
        shards[-count:] = range(count)
    return [int(shard) + 1 for shard in shards[:-count]]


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
