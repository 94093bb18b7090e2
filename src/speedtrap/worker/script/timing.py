"""Orders a script's steps, compiled and eager in turn, and turns their times into figures."""

from __future__ import annotations

import bisect
import collections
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
from speedtrap.worker.timing import latency, sampling

# Steps without a compile before timing begins, where shapes stay and where they change.
_QUIET_STEPS, _QUIET_STEPS_OF_CHANGING_SHAPES = 2, 12
# Changing shapes are then watched for so many compiled steps, within the budget, for recompiles and the tail.
_STEPS_TO_WATCH = 100
_MOST_STEPS_TO_SETTLE = 200
_MOST_SIZE_GROUPS = 8
# The first step after a switch finds the caches cold and the heap changed, and a median of three sets it aside.
_BLOCK_STEPS, _BLOCK_S, _SLOW_STEP_S = 3, 0.1, 0.3
# Longer than a loader's queue, and the difference from which its figure is taken in place of the rounds'.
_STRETCH_STEPS, _STRETCH_S, _STRETCH_MATTERS = 64, 4.0, 1.05
_ATTEMPTS = 3

Steps = Sequence[StepReport]


class EndedEarly(Exception):
    """The script came to its own end."""


class SizeGroups:
    """Steps of other shapes take other times, and no two rounds hold the same. So each is set against its like."""

    def __init__(self, steps: Steps) -> None:
        sizes = sorted(step.size for step in steps)
        self._starts = sorted(set(sizes))
        if len(self._starts) > _MOST_SIZE_GROUPS:
            count = max(min(_MOST_SIZE_GROUPS, len(sizes) // FEWEST_SAMPLES), 1)
            self._starts = sorted({sizes[len(sizes) * index // count] for index in range(count)})
        self.counts = collections.Counter(map(self.of, steps))

    def of(self, step: StepReport) -> int:
        return max(bisect.bisect_right(self._starts, step.size) - 1, 0)

    def medians(self, steps: Steps) -> dict[int, float]:
        return {group: statistics.median(s.seconds for s in alike) for group, alike in grouped(steps, self.of).items()}

    def mean(self, medians: dict[int, float], among: Any) -> float:
        """A step's seconds, over the script's own mix of these groups."""
        return sum(self.counts[group] * medians[group] for group in among) / sum(self.counts[group] for group in among)

    def sample(self, block: Steps, medians: dict[int, float], mean: float) -> float:
        """What the mean would be, if all steps ran as these did."""
        return mean * statistics.median(step.seconds / medians.get(self.of(step), step.seconds) for step in block)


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
        self._quiet_steps = 0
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
        steps = [self.step(compiled)]
        while not is_short and (len(steps) < _BLOCK_STEPS or sum(step.seconds for step in steps) < _BLOCK_S):
            steps.append(self.step(compiled))
        return [step for step in steps if not step.stalled_s]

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

    def _stretch(self, compiled: bool) -> list[Steps]:
        """The second half of many steps in a row, as blocks. Empty if they are too slow, or compile."""
        steps, start = list[StepReport](), time.perf_counter()
        while time.perf_counter() - start < (_STRETCH_S if len(steps) < _STRETCH_STEPS else sampling.SHORTEST_S * 2):
            if (step := self.step(compiled)).stalled_s:
                return []
            steps.append(step)
        later = steps[len(steps) // 2 :]
        size = max(len(later) // (2 * FEWEST_SAMPLES), 1)
        blocks: list[Steps] = [later[index : index + size] for index in range(0, len(later), size)]
        return blocks if len(blocks) >= FEWEST_SAMPLES else []

    def check_against_a_plain_stretch(self) -> None:
        """Eager's steps may help or hinder compiled's: a loader catches up during them, and they rearrange the heap."""
        if len(self._rounds) >= FEWEST_SAMPLES and not self._is_slow and (alone := self._stretch(compiled=True)):
            in_turns, plain = (
                self._samples(rounds)[1] for rounds in (self._rounds, list(zip(alone, alone, strict=True)))
            )
            lower, higher = sorted((in_turns, plain), key=statistics.median)
            is_apart = median_interval(lower)[1] < median_interval(higher)[0]
            if is_apart and statistics.median(higher) > _STRETCH_MATTERS * statistics.median(lower):
                eager = self._stretch(compiled=False) or [block for block, _ in self._rounds]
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

    def compile_seconds(self, stall_of: Callable[[StepReport], float]) -> float:
        """Less what the same calls take once they are steady."""
        steady = statistics.median(step.seconds for step in self.steady[True]) if self.steady[True] else 0.0
        stalled = [step for step in self.stalls if stall_of(step)]
        return latency.beyond_steady(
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
                outcome, "latency_ms", [sample([step]) for step in self.steady[True][-_STEPS_TO_WATCH:]]
            )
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
