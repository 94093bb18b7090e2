"""What a compile costs: the time of the steps up to the steady state, beyond what as many steady steps take."""

from __future__ import annotations

import contextlib
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from speedtrap.core.cell import RECOMPILE_STALL, Outcome
from speedtrap.core.jobs import Stretch
from speedtrap.worker import host, pauses
from speedtrap.worker.workload.observation import Observation


def beyond_steady(unsteady: Sequence[float], steady: Sequence[float]) -> float:
    """Never quite zero: a series of zeros has no scale, and no compile is free."""
    return max(sum(unsteady) - len(unsteady) * statistics.fmean(steady or [0]), 1e-3)


@dataclass
class _StepCost:
    wall_s: float
    cpu_s: float
    is_whole: bool
    start: float
    end: float
    recompiled: bool = False


class CompileCost:
    """The steady steps are those that follow on the same cores, since a step takes longer there than when timed."""

    def __init__(self) -> None:
        self._set_up_s = self._set_up_cpu_s = 0.0
        self._steps: list[_StepCost] = []
        self._unsteady, self._start = 1, time.perf_counter()

    @contextlib.contextmanager
    def setting_up(self) -> Iterator[None]:
        cpu_start, start = host.cpu_seconds(), pauses.clock()
        self._start = time.perf_counter()
        yield
        self._set_up_s, self._set_up_cpu_s = pauses.clock() - start, host.cpu_seconds() - cpu_start

    def step(self, observe: Callable[[], Observation], is_whole: bool) -> Observation:
        cpu_start, start = host.cpu_seconds(), time.perf_counter()
        seen, end = observe(), time.perf_counter()
        self._steps.append(_StepCost(seen.seconds, host.cpu_seconds() - cpu_start, is_whole, start, end))
        return seen

    def has_compiled(self, again: bool) -> None:
        """In the last step."""
        self._unsteady, self._steps[-1].recompiled = len(self._steps), again

    @property
    def _steady(self) -> list[_StepCost]:
        later = self._steps[self._unsteady :]
        return [step for step in later if step.is_whole] or later

    def _beyond_steady(self, steps: list[_StepCost], seconds_of: Callable[[_StepCost], float]) -> float:
        return beyond_steady(list(map(seconds_of, steps)), list(map(seconds_of, self._steady)))

    def stretches(self) -> list[Stretch]:
        return [
            Stretch(self._start, self._steps[0].start, 1),
            *(Stretch(step.start, step.end, 1) for step in self._steps[: self._unsteady]),
            *(Stretch(step.start, step.end, -self._unsteady / len(self._steady)) for step in self._steady),
        ]

    @property
    def wall_s(self) -> float:
        return self._set_up_s + self._beyond_steady(self._steps[: self._unsteady], lambda step: step.wall_s)

    def record(self, outcome: Outcome) -> None:
        outcome.metrics["compile_s"] = self.wall_s
        cpu_s = self._beyond_steady(self._steps[: self._unsteady], lambda step: step.cpu_s)
        outcome.metrics["compile_cpu_s"] = self._set_up_cpu_s + cpu_s
        if again := [step for step in self._steps if step.recompiled]:
            outcome.evidence[RECOMPILE_STALL] = round(self._beyond_steady(again, lambda step: step.wall_s), 3)
