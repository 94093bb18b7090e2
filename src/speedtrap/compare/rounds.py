"""The whole of `speedtrap compare`: rounds of fresh processes, until there is a verdict or the time is up."""

from __future__ import annotations

import contextlib
import os
import random
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from speedtrap.compare import paired_timing
from speedtrap.compare.bisect_advice import bisect_command
from speedtrap.compare.defaults import try_defaults
from speedtrap.compare.planning import match_cells, start_sides
from speedtrap.compare.results import CellPairs, LiveComparison, ProcessPair, Sample
from speedtrap.compare.sequential import FEWEST_PAIRS, CompareVerdict, SequentialTest
from speedtrap.compare.sides import SharedOptions, SideSpec, prepare_sides, scratch_folder
from speedtrap.core.cell import Outcome
from speedtrap.core.config import Config
from speedtrap.runner.device_lock import turn
from speedtrap.runner.rerun import Rerunner

BUDGET_PER_CELL_S = 240
_FEWEST_CELLS_BUDGETED = 2
# This share of the budget is not spent on cold compiles while a latency is undecided.
_KEPT_FOR_LATENCY = 1 / 3


def compare(
    specs: Mapping[str, SideSpec],
    shared: SharedOptions,
    tolerance: float,
    budget_s: float | None,
    say: Callable[[str], None],
    on_pair: Callable[[LiveComparison, CellPairs], None],
) -> LiveComparison:
    with contextlib.ExitStack() as cleanup:
        sides = prepare_sides(specs, shared, cleanup, say)
        say("Starting torch on both sides")
        rerunners = start_sides(sides, shared, cleanup)
        matches = match_cells(rerunners, shared.selection, any(spec.config for spec in specs.values()))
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


class Rounds:
    """A round has a new parent for each side, and in it a child for each cell that is still open."""

    def __init__(
        self,
        comparison: LiveComparison,
        rerunners: Mapping[str, Rerunner],
        on_pair: Callable[[LiveComparison, CellPairs], None],
    ) -> None:
        self._comparison, self._rerunners, self._on_pair = comparison, rerunners, on_pair
        self._started, self._parents_s = time.monotonic(), 0.0
        self._order = random.sample(list(rerunners), len(rerunners))
        inductor = any(config.uses_inductor for side in rerunners.values() for config in side.plan.configs.values())
        for side in rerunners.values():
            side.plan.options = replace(side.plan.options, warm_compile=False)
            if not inductor and side.preparation.device == "cpu":
                side.preparation = replace(side.preparation, warm_toolchain=False)

    @property
    def _left_s(self) -> float:
        return self._comparison.budget_s - (time.monotonic() - self._started)

    def run(self) -> None:
        """The first round is never cut short: every cell gets a status, whatever the budget."""
        wanted = [(match, True) for match in self._comparison.matches if "new" in match.cells]
        with contextlib.ExitStack() as cleanup:
            caches = scratch_folder(cleanup)
            for rerunner in self._rerunners.values():
                cleanup.enter_context(rerunner)
            try:
                while wanted:
                    self._round(wanted, caches)
                    wanted = self._next_round()
            finally:
                self._comparison.seconds = time.monotonic() - self._started

    def _round(self, wanted: list[tuple[CellPairs, bool]], caches: Path) -> None:
        start = time.monotonic()
        with paired_timing.threads_for(self._rerunners) as pool:
            # Each parent tries the device, which may admit one process at a time.
            apply = pool.map if wanted[0][0].cell.device == "cpu" else map
            list(apply(Rerunner.start_parents, self._rerunners.values()))
        self._parents_s = time.monotonic() - start
        for match, cold in wanted:
            if not match.pairs or match.expected_seconds(cold) <= self._left_s:
                self._add_pair(match, caches / str(id(match)), cold)
        for rerunner in self._rerunners.values():
            rerunner.restart()
        self._order.reverse()

    def _next_round(self) -> list[tuple[CellPairs, bool]]:
        """The cells that need another pair and have time for one, and whether it must compile from cold."""
        rule, left_s = self._comparison.rule, self._left_s - self._parents_s
        undecided = [(match, _undecided(match, rule)) for match in self._comparison.matches]
        undecided = [(match, metrics) for match, metrics in undecided if metrics or match.has_unconfirmed_failure]
        has_open_latency = any("latency_ms" in metrics for _, metrics in undecided)
        kept_s = _KEPT_FOR_LATENCY * self._comparison.budget_s if has_open_latency else 0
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
        tunes = any(
            _autotunes(self._rerunners[side].plan.configs[sample.outcome.cell.config], sample.outcome)
            for side, sample in match.pairs[0].samples.items()
        )
        return match.cell.device == "cpu" and not tunes and not any(map(match.failures, match.cells))

    def _add_pair(self, match: CellPairs, caches: Path, cold: bool) -> None:
        # A failure is confirmed without the other process there, which may have caused it.
        start, apart = time.monotonic(), match.apart or match.has_unconfirmed_failure
        samples = self._measure(match, caches, cold, apart)
        if not apart and len(samples) > 1 and (crowded := [side for side in samples if samples[side].may_be_crowded]):
            samples, cold = self._measure(match, caches, True, apart=True), True
            match.apart = not all(samples[side].may_be_crowded for side in crowded)
        match.pairs.append(ProcessPair(samples, paired_timing.ratios(samples, cold), time.monotonic() - start, cold))
        self._on_pair(self._comparison, match)

    def _measure(self, match: CellPairs, caches: Path, cold: bool, apart: bool) -> dict[str, Sample]:
        samples: dict[str, Sample] = {}
        running = {side: self._rerunners[side] for side in self._order if side in match.cells}
        for group in [{side: running[side]} for side in running] if apart else [running]:
            samples |= paired_timing.measure_together(group, match, caches, cold)
        return samples


def _autotunes(config: Config, outcome: Outcome) -> bool:
    """Inductor has many settings that choose by timing, and more in each release, so they are known by their names."""
    variables = [name.lower() for name in (*os.environ, *config.environment) if name.startswith("TORCHINDUCTOR_")]
    workloads_own = [str(outcome.evidence.get(name, "")) for name in ("inductor_options", "compile_arguments")]
    settings = [config.mode or "", *config.options, *variables, *workloads_own]
    return any(word in setting for setting in settings for word in ("autotune", "tuning", "benchmark"))


def _undecided(match: CellPairs, rule: SequentialTest) -> list[str]:
    if not match.ratios() and match.comparable and any(map(match.failures, match.cells)):
        # Each side has worked, but never yet in the same pair.
        return ["latency_ms"] if len(match.pairs) <= FEWEST_PAIRS else []
    return [
        figure.metric for figure in match.result(rule).metrics if figure.estimate.verdict is CompareVerdict.INCONCLUSIVE
    ]


def _could_be_decided(ratios: Sequence[float], rule: SequentialTest, more_pairs: int) -> bool:
    """Compiles cannot take turns, so they are noisy as well as dear. Giving up on a figure raises no false alarm."""
    if len(ratios) < FEWEST_PAIRS:
        return len(ratios) + more_pairs >= FEWEST_PAIRS
    return rule.judge(ratios, len(ratios) + more_pairs).verdict is not CompareVerdict.INCONCLUSIVE
