"""Orders a script's steps, compiled and eager in turn, and turns their times into figures."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

from speedtrap.core.cell import Outcome, Status
from speedtrap.core.groups import grouped
from speedtrap.core.intervals import FEWEST_SAMPLES, median_interval
from speedtrap.worker.phases import CellEnded
from speedtrap.worker.script.messages import Probe, ScriptEnded, StepReport, TakeStep
from speedtrap.worker.script.processes import ScriptProcesses
from speedtrap.worker.script.uneven_steps import SizeGroups, Steps, averaged, period_of
from speedtrap.worker.timing import compile_cost, latency, sampling

# Steps without a compile before timing begins, where shapes stay and where they change.
_QUIET_STEPS, _QUIET_STEPS_OF_CHANGING_SHAPES = 2, 12
# Changing shapes are then watched for so many compiled steps, within the budget, for recompiles and the tail.
_STEPS_TO_WATCH = 100
_MOST_STEPS_TO_SETTLE = 200
# The first step after a switch finds the caches cold and the heap changed, and a median of three sets it aside.
_BLOCK_STEPS, _BLOCK_S, _SLOW_STEP_S = 3, 0.1, 0.3
# Longer than a loader's queue, and the difference from which its figure is taken in place of the rounds'.
_STRETCH_STEPS, _SHORTEST_STRETCH_S, _STRETCH_S, _STRETCH_MATTERS = 64, 1.0, 4.0, 1.05
_MEAN_MATTERS = 1.25
_ATTEMPTS = 3


class EndedEarly(Exception):
    """The script came to its own end."""


def _later_blocks(stretch: Steps) -> list[Steps]:
    later = stretch[len(stretch) // 2 :]
    size = max(len(later) // (2 * FEWEST_SAMPLES), 1)
    blocks = [later[index : index + size] for index in range(0, len(later), size)]
    return blocks if len(blocks) >= FEWEST_SAMPLES else []


class ScriptTimer:
    def __init__(self, processes: ScriptProcesses) -> None:
        self._processes = processes
        self.definition = self.mode = ""
        self.count = 0
        self.has_ended = False
        self.took_turns = True
        self.stalls: list[StepReport] = []
        self.steady: dict[bool, list[StepReport]] = {True: [], False: []}
        """By whether they were compiled."""
        self._quiet_steps, self._period = 0, 1
        self._short_rounds: list[tuple[Steps, Steps]] = []
        self._rounds: list[tuple[Steps, Steps]] = []
        """Eager's steps, and then compiled's."""

    def _receive(self, order: TakeStep) -> StepReport:
        """The slowest rank's step."""
        answers = self._processes.answers()
        ended = [answer for answer in answers if isinstance(answer, ScriptEnded)]
        steps = [answer.last_step if isinstance(answer, ScriptEnded) else answer for answer in answers]
        step: StepReport = dataclasses.replace(
            max(steps, key=lambda step: step.seconds),
            stalled_s=max(step.stalled_s for step in steps),
            stalled_cpu_s=max(step.stalled_cpu_s for step in steps),
            stalled_share=max(step.stalled_share for step in steps),
            recompile_s=max(step.recompile_s for step in steps),
            probed=[step.probed for step in steps],
        )
        if step.stalled_s:
            self.stalls.append(step)
            self._quiet_steps = 0
        if ended:
            self.has_ended, self.mode = True, ended[0].mode
            raise CellEnded(*ended[0].failure) if ended[0].failure else EndedEarly
        self.count += 1
        if step.definition != self.definition:
            # Those were parts of a step, and this one began at the old boundary.
            self.definition, self.steady, self._quiet_steps = step.definition, {True: [], False: []}, 0
            self._short_rounds, self._rounds = [], []
            return dataclasses.replace(step, stalled_s=step.seconds)
        if not step.stalled_s and not order.probe:
            self.steady[order.compiled].append(step)
            self._quiet_steps += order.compiled
        return step

    def step(self, compiled: bool, probe: Probe | None = None) -> StepReport:
        self._processes.send(order := TakeStep(compiled, probe))
        return self._receive(order)

    def probe(self, probe: Probe, compiled: bool) -> Any:
        """The answer of each rank, or the text that says why there is none."""
        for _ in range(_ATTEMPTS):
            if not (step := self.step(compiled, probe)).stalled_s:
                return next((answer for answer in step.probed if isinstance(answer, str)), step.probed)
        return "it kept compiling"

    @property
    def shapes_change(self) -> bool:
        return len({step.size for step in (*self.stalls, *self.steady[True], *self.steady[False])}) > 1

    def _compile_until_quiet(self, steps: int) -> None:
        """For fewer if they are slow."""
        for _ in range(_MOST_STEPS_TO_SETTLE):
            quiet_s = sum(step.seconds for step in self.steady[True][len(self.steady[True]) - self._quiet_steps :])
            if self._quiet_steps >= (_QUIET_STEPS if quiet_s > sampling.BUDGET_S / 2 else steps):
                return
            self.step(compiled=True)

    def settle(self) -> None:
        if not self.count:
            self._receive(TakeStep(compiled=True))
        self._compile_until_quiet(_QUIET_STEPS)
        if self.shapes_change:
            self._compile_until_quiet(_QUIET_STEPS_OF_CHANGING_SHAPES)

    def watch_changing_shapes(self) -> None:
        if self.shapes_change:
            self._compile_until_quiet(_STEPS_TO_WATCH)

    @property
    def _is_slow(self) -> bool:
        return not self.steady[True] or statistics.median(step.seconds for step in self.steady[True]) > _SLOW_STEP_S

    def _block(self, compiled: bool, is_short: bool) -> list[StepReport]:
        steps = [self.step(compiled) for _ in range(self._period)]
        while not is_short and (len(steps) < _BLOCK_STEPS or sum(step.seconds for step in steps) < _BLOCK_S):
            steps += [self.step(compiled) for _ in range(self._period)]
        return averaged([step for step in steps if not step.stalled_s], self._period)

    def _round(self, rounds: list[tuple[Steps, Steps]], is_short: bool) -> None:
        eager, compiled = self._block(False, is_short), self._block(True, is_short)
        if eager and compiled:
            rounds.append((eager, compiled))

    def take_short_rounds(self) -> None:
        """Of one step a side, so that even a script that ends soon has its figures."""
        self.step(compiled=False)
        # Eager has caches of its own to fill.
        self.steady[False].clear()
        for _ in range(_ATTEMPTS * FEWEST_SAMPLES):
            if len(self._short_rounds) < FEWEST_SAMPLES:
                self._round(self._short_rounds, is_short=True)

    def take_rounds(self, least: int) -> None:
        """Anew after a recompile, since other code runs from then on."""
        for _ in range(_ATTEMPTS):
            stalls, is_slow, start = len(self.stalls), self._is_slow, time.perf_counter()
            definition, self._rounds = self.definition, self._short_rounds[:] if is_slow else []
            start -= sum(step.seconds for blocks in self._rounds for block in blocks for step in block)
            while (len(self.stalls), self.definition) == (stalls, definition):
                if self._rounds and sampling.is_enough(self._samples(self._rounds), time.perf_counter() - start, least):
                    return
                self._round(self._rounds, is_slow)
            self.settle()

    def _stretch(self, compiled: bool) -> Steps:
        """Many steps in a row. Empty if they are too slow for that, or compile."""
        steps, start = list[StepReport](), time.perf_counter()
        seconds = 0 if self._is_slow else _STRETCH_S
        while time.perf_counter() - start < (seconds if len(steps) < _STRETCH_STEPS else _SHORTEST_STRETCH_S):
            if (step := self.step(compiled)).stalled_s:
                return []
            steps.append(step)
        return steps

    def find_period(self) -> Steps:
        """Returns the stretch that it took."""
        steps = self._stretch(compiled=True)
        self._period = 1 if self.shapes_change else period_of(steps)
        return steps

    def check_against_a_plain_stretch(self, least_rounds: int) -> None:
        """Eager's steps may help or hinder compiled's: a loader catches up during them, and they rearrange the heap."""
        alone = _later_blocks(self.find_period())
        if self._period > 1:
            self.take_rounds(least_rounds)
        elif alone and len(self._rounds) >= FEWEST_SAMPLES:
            in_turns, plain = (
                self._samples(rounds)[1] for rounds in (self._rounds, list(zip(alone, alone, strict=True)))
            )
            lower, higher = sorted((in_turns, plain), key=statistics.median)
            is_apart = median_interval(lower)[1] < median_interval(higher)[0]
            if is_apart and statistics.median(higher) > _STRETCH_MATTERS * statistics.median(lower):
                eager = _later_blocks(self._stretch(compiled=False)) or [block for block, _ in self._rounds]
                self._rounds, self.took_turns = list(zip(itertools.cycle(eager), alone)), False
        self.watch_changing_shapes()

    def _sampler(self) -> Callable[[Steps], float]:
        groups = SizeGroups(self.steady[True])
        medians = groups.medians(self.steady[True])
        return functools.partial(groups.sample, medians=medians, mean=groups.mean(medians, medians))

    def timer(self) -> sampling.Timer:
        """For turns with another process."""
        sample = self._sampler()
        return lambda: sample(self._block(True, self._is_slow) or self.steady[True][-1:])

    def _samples(self, rounds: Sequence[tuple[Steps, Steps]]) -> list[list[float]]:
        groups = SizeGroups([*self.steady[False], *self.steady[True]])
        eager, compiled = groups.medians(self.steady[False]), groups.medians(self.steady[True])
        mean, shared = groups.mean(compiled, compiled), eager.keys() & compiled.keys()
        # Each side may have met shapes that the other did not.
        eager_mean = (
            mean * groups.mean(eager, shared) / groups.mean(compiled, shared) if shared else groups.mean(eager, eager)
        )
        return [
            [groups.sample(block, eager, eager_mean) for block, _ in rounds],
            [groups.sample(block, compiled, mean) for _, block in rounds],
        ]

    def compile_seconds(
        self, stall_of: Callable[[StepReport], float], whole: Callable[[StepReport], float] = lambda step: step.seconds
    ) -> float:
        """Less what the same calls take once they are steady."""
        steady = statistics.median(map(whole, self.steady[True])) if self.steady[True] else 0.0
        stalled = [step for step in self.stalls if stall_of(step)]
        return compile_cost.beyond_steady(
            list(map(stall_of, stalled)), [steady * step.stalled_share for step in stalled] or [0]
        )

    def record_latency(self, outcome: Outcome, with_eager: bool) -> None:
        rounds = self._rounds if len(self._rounds) >= FEWEST_SAMPLES else [*self._short_rounds, *self._rounds]
        if len(rounds if with_eager else self.steady[True]) < FEWEST_SAMPLES:
            advice = (
                "Let it run for 20 steps or more; where a step is not what you would call one, call speedtrap.step()"
            )
            raise CellEnded(Status.UNCHECKED, f"it ended in step {self.count + 1}, too soon to be timed. {advice}")
        if with_eager:
            latency.record_rounds(outcome, *self._samples(rounds))
        else:
            sample = self._sampler()
            latency.record_samples(
                outcome,
                "latency_ms",
                [sample([step]) for step in averaged(self.steady[True], self._period)[-_STEPS_TO_WATCH:]],
            )
        mean_ms = 1e3 * statistics.fmean(step.seconds for step in self.steady[True])
        if self._period > 1:
            outcome.notes.append(f"one step in {self._period} is slow, so its latency is the mean over so many")
        elif mean_ms > _MEAN_MATTERS * outcome.metrics["latency_ms"] and outcome.evidence.get("quiet_while_timing"):
            outcome.notes.append(f"a few slow steps, which its latency leaves out, bring the mean to {mean_ms:.3g} ms")
        if not self.took_turns:
            outcome.notes.append("taking turns with eager changed its pace, so each side was timed in one long stretch")
        self._record_spread(outcome)

    def _record_spread(self, outcome: Outcome) -> None:
        steps = self.steady[True]
        groups, by_shape = SizeGroups(steps), dict[str, list[float]]()
        for _, alike in sorted(grouped(steps, groups.of).items()):
            ends = dict.fromkeys(end(alike, key=lambda step: step.size).shapes for end in (min, max))
            by_shape.setdefault(" to ".join(ends), []).extend(step.seconds for step in alike)
        latency.record_spread(outcome, by_shape)
