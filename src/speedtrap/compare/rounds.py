"""The whole of `speedtrap compare`: rounds of fresh processes, until there is a verdict or the time is up."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import random
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from speedtrap.compare import paired_timing
from speedtrap.compare.bisect_advice import bisect_command
from speedtrap.compare.planning import Lineup, line_up, match_cells
from speedtrap.compare.results import CellPairs, LiveComparison, ProcessPair, Sample
from speedtrap.compare.sequential import FEWEST_PAIRS, CompareVerdict, SequentialTest
from speedtrap.compare.sides import SharedOptions, SideSpec, prepare_sides
from speedtrap.core import jobs
from speedtrap.core.cell import Outcome, Status
from speedtrap.core.errors import UserError
from speedtrap.runner.device_lock import WAITING, turn
from speedtrap.runner.execute import preparation
from speedtrap.runner.resources import usable_memory
from speedtrap.runner.worker_pool import WorkerPool

BUDGET_PER_CELL_S = 240
_FEWEST_CELLS_BUDGETED = 2
# This share of the budget is not spent on cold compiles while a latency is undecided.
_KEPT_FOR_LATENCY = 1 / 3


def compare(
    specs: Mapping[str, SideSpec],
    shared: SharedOptions,
    settings_path: Path | None,
    tolerance: float,
    budget_s: float | None,
    say: Callable[[str], None],
    on_pair: Callable[[LiveComparison, CellPairs], None],
) -> LiveComparison:
    selection = shared.selection
    with contextlib.ExitStack() as cleanup:
        sides = prepare_sides(specs, shared, cleanup, say)
        say("Starting torch on both sides")
        lineups = line_up(sides, selection, settings_path, cleanup)
        matches = match_cells(lineups, selection, any(spec.config for spec in specs.values()))
        budget_s = budget_s or BUDGET_PER_CELL_S * max(len(matches), _FEWEST_CELLS_BUDGETED)
        comparison = LiveComparison(
            {name: lineup.facts for name, lineup in lineups.items()}, matches, tolerance, budget_s
        )
        plan = lineups["new"].plan
        cleanup.enter_context(turn(plan.cells[0].device, plan.options.device_indices, lambda: say(WAITING)))
        with tempfile.TemporaryDirectory(prefix="speedtrap-", ignore_cleanup_errors=True) as caches:
            rounds = _Rounds(comparison, lineups, Path(caches), on_pair)
            try:
                rounds.run()
            except KeyboardInterrupt:
                comparison.interrupted = True
            comparison.seconds = rounds.elapsed_s
    comparison.next_command = bisect_command(comparison, sides, shared, settings_path)
    return comparison


class _Rounds:
    """A round has a new parent for each side, and in it a child for each cell that is still open."""

    def __init__(
        self,
        comparison: LiveComparison,
        lineups: Mapping[str, Lineup],
        caches: Path,
        on_pair: Callable[[LiveComparison, CellPairs], None],
    ) -> None:
        self._comparison, self._lineups, self._caches, self._on_pair = comparison, lineups, caches, on_pair
        self._started, self._parents_s = time.monotonic(), 0.0
        self._memory = usable_memory()
        self._order = random.sample(list(lineups), len(lineups))

    @property
    def elapsed_s(self) -> float:
        return time.monotonic() - self._started

    @property
    def _left_s(self) -> float:
        return self._comparison.budget_s - self.elapsed_s

    def run(self) -> None:
        """The first round is never cut short: every cell gets a status, whatever the budget."""
        wanted = [(match, True) for match in self._comparison.matches if "new" in match.cells]
        for number in itertools.count():
            with contextlib.ExitStack() as cleanup:
                benches = self._parents(number == 0, cleanup)
                for match, cold in wanted:
                    if not match.pairs or match.expected_seconds(cold) <= self._left_s:
                        self._add_pair(match, benches, cold)
            self._order.reverse()
            if not (wanted := self._next_round()):
                return

    def _preparation(self, side: str) -> jobs.Prepare:
        plan = self._lineups[side].plan
        needed = any(config.uses_inductor for each in self._lineups.values() for config in each.plan.configs.values())
        return dataclasses.replace(
            preparation(plan, plan.cells), warm_toolchain=needed or plan.cells[0].device != "cpu"
        )

    def _parents(self, first: bool, cleanup: contextlib.ExitStack) -> dict[str, WorkerPool]:
        start, benches = time.monotonic(), {}
        for side, lineup in self._lineups.items():
            bench = lineup.bench if first else WorkerPool(lineup.bench.python, lineup.bench.share, threading.Event())
            bench.fork_safe = lineup.bench.fork_safe
            benches[side] = cleanup.enter_context(contextlib.closing(bench))

        def prepare(side: str) -> None:
            for config in self._lineups[side].plan.configs.values():
                with contextlib.suppress(UserError):  # Its cells will meet the same error, and report it.
                    benches[side].prepare(self._preparation(side), config.environment)

        with paired_timing.threads_for(list(benches.values())) as pool:
            list(pool.map(prepare, benches))
        self._parents_s = time.monotonic() - start
        return benches

    def _next_round(self) -> list[tuple[CellPairs, bool]]:
        """The cells that need another pair and have time for one, and whether it must compile from cold."""
        rule, left_s = self._comparison.rule, self._left_s - self._parents_s
        undecided = [(match, _undecided(match, rule)) for match in self._comparison.matches]
        undecided = [(match, metrics) for match, metrics in undecided if metrics or match.has_unconfirmed_failure]
        kept_s = (
            _KEPT_FOR_LATENCY * self._comparison.budget_s * any("latency_ms" in metrics for _, metrics in undecided)
        )
        cold_round_s = self._parents_s + sum(match.expected_seconds(cold=True) for match, _ in undecided)
        cold_rounds = int(max(left_s - kept_s, 0) / cold_round_s)
        wanted = []
        for match, metrics in undecided:
            for metric in {"compile_s", "peak_memory_bytes"}.intersection(metrics):
                if not _could_be_decided(match.ratios()[metric], rule, cold_rounds):
                    metrics.remove(metric)
            cold = "compile_s" in metrics or not self._may_reuse_code(match)
            if (metrics or match.has_unconfirmed_failure) and match.expected_seconds(cold) <= left_s:
                wanted.append((match, cold))
        return wanted

    def _may_reuse_code(self, match: CellPairs) -> bool:
        """A cache also holds what autotuning chose, and one lucky choice must not stand for every process."""
        configs = [self._lineups[side].plan.configs[cell.config] for side, cell in match.cells.items()]
        evidence = [sample.outcome.evidence.get("inductor_options") for sample in match.pairs[0].samples.values()]
        tunes = any(word in f"{configs}{evidence}" for word in ("autotune", "tuning", "benchmark"))
        return match.cell.device == "cpu" and not tunes and not any(map(match.failures, match.cells))

    def _add_pair(self, match: CellPairs, benches: Mapping[str, WorkerPool], cold: bool) -> None:
        start = time.monotonic()
        samples = self._measure(match, benches, cold)
        if not match.apart and len(samples) > 1 and any(r.outcome.status is Status.OOM for r in samples.values()):
            match.apart, cold = True, True
            samples = self._measure(match, benches, cold)
        match.pairs.append(ProcessPair(samples, paired_timing.ratios(samples, cold), time.monotonic() - start, cold))
        self._on_pair(self._comparison, match)

    def _measure(self, match: CellPairs, benches: Mapping[str, WorkerPool], cold: bool) -> dict[str, Sample]:
        samples, entrants = {}, {}
        for side in filter(match.cells.__contains__, self._order):
            if reason := self._lineups[side].plan.skip_reason(match.cells[side]):
                samples[side] = Sample(Outcome(match.cells[side], Status.SKIPPED, reason))
            else:
                entrants[side] = self._entrant(match, side, benches[side], cold)
        # A failure is confirmed without the other process there, which may have caused it.
        apart = match.apart or match.has_unconfirmed_failure
        for group in [{side: entrant} for side, entrant in entrants.items()] if apart else filter(None, [entrants]):
            samples |= paired_timing.measure_together(group, cold, profile=len(match.pairs) < FEWEST_PAIRS)
        return samples

    def _entrant(self, match: CellPairs, side: str, bench: WorkerPool, cold: bool) -> paired_timing.Entrant:
        plan = self._lineups[side].plan
        cap = plan.options.memory_cap_bytes or self._memory // (1 if match.apart else len(match.cells))
        cache = self._caches / f"{id(match)}-{side}"
        if cold:
            shutil.rmtree(cache, ignore_errors=True)
        capped = dataclasses.replace(plan, options=dataclasses.replace(plan.options, memory_cap_bytes=cap))
        return paired_timing.Entrant(bench, capped, match.cells[side], self._preparation(side), cache)


def _undecided(match: CellPairs, rule: SequentialTest) -> list[str]:
    if not match.ratios() and match.comparable and any(map(match.failures, match.cells)):
        # Each side has worked, but never yet in the same pair.
        return ["latency_ms"] if len(match.pairs) <= FEWEST_PAIRS else []
    return [each.metric for each in match.metric_results(rule) if each.estimate.verdict is CompareVerdict.INCONCLUSIVE]


def _could_be_decided(ratios: Sequence[float], rule: SequentialTest, more_pairs: int) -> bool:
    """Compiles cannot take turns, so they are noisy as well as dear. Giving up on a figure raises no false alarm."""
    if len(ratios) < FEWEST_PAIRS:
        return len(ratios) + more_pairs >= FEWEST_PAIRS
    return rule.judge(ratios, len(ratios) + more_pairs).verdict is not CompareVerdict.INCONCLUSIVE
