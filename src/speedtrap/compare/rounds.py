"""The whole of `speedtrap compare`: rounds of fresh processes, until there is a verdict or the time is up."""

from __future__ import annotations

import collections
import contextlib
import random
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from speedtrap.compare.bisect_advice import bisect_command
from speedtrap.compare.defaults import try_defaults
from speedtrap.compare.paired_timing import PairRequest, add_pairs
from speedtrap.compare.planning import match_cells, start_sides
from speedtrap.compare.results import COMPILE_TIMES, JUDGED_IN_PAIRS, STEP_TIMES, CellPairs, LiveComparison
from speedtrap.compare.sequential import FEWEST_PAIRS, CompareVerdict, SequentialTest
from speedtrap.compare.sides import SharedOptions, SideSpec, prepare_sides, scratch_folder
from speedtrap.core.errors import require_known
from speedtrap.runner import resources
from speedtrap.runner.code_cache import CodeCache
from speedtrap.runner.device_lock import turn
from speedtrap.runner.rerun import Rerunner

BUDGET_PER_CELL_S = 240
_FEWEST_CELLS_BUDGETED = 2
# This share of the budget is not spent on cold compiles while a latency is undecided.
_KEPT_FOR_LATENCY = 1 / 3
# Pairs are timed one by one, so more of them at once would mostly wait.
_MOST_LANES = 8
_LEAST_MEMORY_PER_PROCESS = 4 << 30


def compare(
    specs: Mapping[str, SideSpec],
    shared: SharedOptions,
    tolerance: float,
    budget_s: float | None,
    say: Callable[[str], None],
    on_pair: Callable[[LiveComparison, CellPairs], None],
) -> LiveComparison:
    require_known("metric", shared.metrics, JUDGED_IN_PAIRS)
    with contextlib.ExitStack() as cleanup:
        sides = prepare_sides(specs, shared, cleanup, say)
        say("Starting torch on both sides")
        rerunners = start_sides(sides, shared, cleanup)
        matches = match_cells(rerunners, shared, any(spec.config for spec in specs.values()))
        budget_s = budget_s or BUDGET_PER_CELL_S * max(len(matches), _FEWEST_CELLS_BUDGETED)
        comparison = LiveComparison(sides, matches, tolerance, budget_s)
        plan = rerunners["new"].plan
        cleanup.enter_context(turn(plan.cells[0].device, plan.options.device_indices, say))
        try:
            Rounds(comparison, rerunners, on_pair).run()
            try_defaults(
                comparison, rerunners["new"], lambda trial, pair: Rounds(trial, pair, lambda *_: None).run(), say
            )
        except KeyboardInterrupt:
            comparison.interrupted = True
    comparison.next_command = bisect_command(comparison, shared)
    return comparison


@dataclass
class _Lane:
    """A parent for each side. Its children are alike in their luck, so it gives one pair of each cell."""

    rerunners: dict[str, Rerunner]
    measured: set[int] = field(default_factory=set)
    """The cells, by their `id`."""

    def take(self, match: CellPairs) -> dict[str, Rerunner]:
        if id(match) in self.measured:
            self.measured.clear()
            self.rerunners = dict(reversed(self.rerunners.items()))
            for rerunner in self.rerunners.values():
                rerunner.restart()
        self.measured.add(id(match))
        return {side: rerunner for side, rerunner in self.rerunners.items() if side in match.cells}


class Rounds:
    """A round has a pair of processes in each lane, for the open cells that have had the fewest."""

    def __init__(
        self,
        comparison: LiveComparison,
        rerunners: Mapping[str, Rerunner],
        on_pair: Callable[[LiveComparison, CellPairs], None],
    ) -> None:
        self._comparison, self._rerunners, self._on_pair = comparison, rerunners, on_pair
        self._started, self._cleanup = time.monotonic(), contextlib.ExitStack()
        self._matches = [match for match in comparison.matches if "new" in match.cells]
        for side in rerunners.values():
            side.plan.options = replace(side.plan.options, warm_compile=False)
        each = rerunners["new"].plan.options.memory_cap_bytes or _LEAST_MEMORY_PER_PROCESS
        count = max(min(len(rerunners["new"].compile_slots()), resources.usable_memory() // (2 * each), _MOST_LANES), 1)
        order = random.sample(list(rerunners), len(rerunners))
        self._lanes = [_Lane({side: rerunners[side] for side in order})]
        for _ in range(1, count):
            order.reverse()
            self._lanes.append(_Lane({side: rerunners[side].another() for side in order}))
        folder = scratch_folder(self._cleanup)
        self._caches = {own: CodeCache(folder) for match in self._matches for own in match.cells.items()}

    @property
    def _left_s(self) -> float:
        return self._comparison.budget_s - (time.monotonic() - self._started)

    def run(self) -> None:
        with self._cleanup:
            for lane in self._lanes:
                for rerunner in lane.rerunners.values():
                    self._cleanup.enter_context(rerunner)
            try:
                while requests := self._next_round():
                    add_pairs(requests)
                    for match in {id(request.match): request.match for request in requests}.values():
                        self._on_pair(self._comparison, match)
            finally:
                self._comparison.seconds = time.monotonic() - self._started

    def _next_round(self) -> list[PairRequest]:
        rule = self._comparison.rule
        cold_pairs = self._cold_pairs_left(rule)
        requests: list[PairRequest] = []
        for lane in self._lanes:
            planned = collections.Counter(id(request.match) for request in requests)
            wanted = [self._request(match, rule, planned[id(match)], cold_pairs) for match in self._matches]
            fitting = [request for request in wanted if request and not (requests and request.needs_the_machine)]
            if not fitting:
                break
            request = min(
                fitting, key=lambda one: (len(one.match.pairs) + planned[id(one.match)], id(one.match) in lane.measured)
            )
            requests.append(replace(request, rerunners=lane.take(request.match)))
            if request.needs_the_machine:
                break
        return requests

    def _cold_pairs_left(self, rule: SequentialTest) -> int:
        """How many more each open cell could have."""
        undecided = [(match, metrics) for match in self._matches if (metrics := _undecided(match, rule))]
        has_open_latency = any("latency_ms" in metrics for _, metrics in undecided)
        kept_s = _KEPT_FOR_LATENCY * self._comparison.budget_s if has_open_latency else 0
        one_each_s = sum(
            match.expected_seconds(cold=True) / (len(self._lanes) if match.pairs[0].same_cores else 1)
            for match, _ in undecided
        )
        return int(max(self._left_s - kept_s, 0) / one_each_s) if undecided else 0

    def _request(self, match: CellPairs, rule: SequentialTest, planned: int, cold_pairs: int) -> PairRequest | None:
        """The pair that the cell needs after those `planned`, if any, and if there is time. There is for its first."""
        if not match.pairs or match.has_unconfirmed_failure:
            metrics = [] if planned else list(filter(match.judges, JUDGED_IN_PAIRS))
        else:
            metrics = [
                metric
                for metric in _undecided(match, rule)
                if not (planned and _could_be_decided(match, metric, rule, planned))
                # Giving up on a figure raises no false alarm.
                and (metric in STEP_TIMES or _is_worth_pursuing(match, metric, rule, cold_pairs))
            ]
        caches = {side: self._caches[side, cell] for side, cell in match.cells.items()}
        must_compile = not any(cache.is_reusable for cache in caches.values()) and bool(match.pairs)
        cold = must_compile or any(metric in COMPILE_TIMES for metric in metrics)
        if not metrics or (match.pairs and match.expected_seconds(cold) > self._left_s):
            return None
        rerunners = {side: self._rerunners[side] for side in match.cells}
        timed = any(metric in STEP_TIMES for metric in metrics)
        return PairRequest(match, rerunners, caches, cold, timed, profiled=timed and len(match.pairs) < FEWEST_PAIRS)


def _undecided(match: CellPairs, rule: SequentialTest) -> list[str]:
    if not match.ratios() and match.comparable and any(map(match.failures, match.cells)):
        # Each side has worked, but never yet in the same pair.
        return list(filter(match.judges, JUDGED_IN_PAIRS)) if len(match.pairs) <= FEWEST_PAIRS else []
    return [metric for metric in match.ratios() if match.estimate(rule, metric).verdict is CompareVerdict.INCONCLUSIVE]


def _is_worth_pursuing(match: CellPairs, metric: str, rule: SequentialTest, more_pairs: int) -> bool:
    """One odd pair among the first few says little of those to come, so it is also asked without that one."""
    if _could_be_decided(match, metric, rule, more_pairs):
        return True
    if not more_pairs or len(ratios := match.ratios().get(metric, ())) < FEWEST_PAIRS:
        return False
    middle = statistics.median(ratios)
    usual = [middle, *sorted(ratios, key=lambda ratio: abs(ratio - middle))[:-1]]
    estimate = rule.judge(usual, len(usual) + more_pairs, match.has_one_speed(metric))
    return estimate.verdict is not CompareVerdict.INCONCLUSIVE


def _could_be_decided(match: CellPairs, metric: str, rule: SequentialTest, more_pairs: int) -> bool:
    if (pairs := len(match.ratios().get(metric, ()))) < FEWEST_PAIRS:
        return pairs + more_pairs >= FEWEST_PAIRS
    return match.estimate(rule, metric, pairs + more_pairs).verdict is not CompareVerdict.INCONCLUSIVE
