"""Made-up histories with known culprits, for the bisection benchmarks and tests."""

from __future__ import annotations

import math
import random
from dataclasses import dataclass

from speedtrap.bisect.search.failure_noise import Failures
from speedtrap.bisect.search.figure_noise import Figures
from speedtrap.bisect.search.locator import Search

COMMITS = 256


@dataclass(frozen=True)
class Scenario:
    steps: tuple[float, ...] = (0.15,)
    noise: float = 0.03
    outliers: float = 0.05
    threshold: float = 10
    unbuildable: float = 0
    broken_stretch: int = 0
    drift: float = 0
    """How much slower the machine gets in each run."""
    wander: float = 0
    """The size of its random walk, in each run."""
    jump: float = 0
    """How much slower it gets, once, in one of the first 40 runs."""
    reverted: float = 0
    """A slowdown that is put in, and taken out again before the culprit."""
    creep: float = 0
    """A slowdown spread evenly over all commits."""
    cold: float = 0
    """How much slower a commit's first run is."""
    two_speeds: float = 0
    """How much slower half of all runs are."""
    every_third: float = 0
    """How much slower every third run is."""
    steps_change_code: bool = False
    harmless_changes: int = 0
    """How many other commits change the generated code."""
    fails: tuple[float, float] | None = None
    """For a functional search: the share of runs that fail before the culprit, and from it on."""


STANDARD = {
    "quiet": Scenario(noise=0.01, outliers=0),
    "typical": Scenario(),
    "hard": Scenario((0.12,), noise=0.05),
    "small": Scenario((0.05,), noise=0.02, threshold=3),
    "no change": Scenario(()),
    "two steps": Scenario((0.15, 0.15)),
    "30% flaky failure": Scenario(fails=(0, 0.3)),
    "10% unbuildable": Scenario(unbuildable=0.1),
    "drift": Scenario(drift=0.004, wander=0.005),
}
FURTHER = {
    "drift, no change": Scenario((), drift=0.004, wander=0.005),
    "machine 30% slower midway": Scenario(jump=0.3),
    "20% outliers": Scenario(outliers=0.2),
    "10% noise, 20% step": Scenario((0.2,), noise=0.1),
    "5% step, under the threshold": Scenario((0.05,)),
    "three steps": Scenario((0.15, 1.0, 0.3)),
    "two steps, no noise": Scenario((0.2, 0.2), noise=0, outliers=0),
    "two 7% steps": Scenario((0.07, 0.07), noise=0.01),
    "a reverted slowdown": Scenario(reverted=0.6),
    "20% creep, no step": Scenario((), creep=0.2),
    "two speeds, 20% apart": Scenario(noise=0.005, outliers=0, two_speeds=0.2),
    "two speeds, no change": Scenario((), noise=0.005, outliers=0, two_speeds=0.2),
    "every third run 30% slower": Scenario(noise=0.005, outliers=0, every_third=0.3),
    "slow first runs": Scenario(cold=0.5),
    "40 unbuildable in a row": Scenario(broken_stretch=40),
    "steady failure": Scenario(fails=(0, 1)),
    "failure among 30% flakes": Scenario(fails=(0.3, 1)),
    "30% flakes, no change": Scenario((), fails=(0.3, 0.3)),
}
WITH_CODE = {
    "the step changes the code": Scenario(steps_change_code=True),
    "so do three other commits": Scenario(steps_change_code=True, harmless_changes=3),
    "only another commit does": Scenario(harmless_changes=1),
    "two steps change the code": Scenario((0.15, 0.15), steps_change_code=True),
    "the code changes, and not its speed": Scenario((), harmless_changes=3),
}


class History:
    """One draw of a scenario. It is also a probe for the search."""

    def __init__(self, scenario: Scenario, seed: int | str, commits: int = COMMITS) -> None:
        self.scenario, self.commits, self._random = scenario, commits, random.Random(seed)
        draw = self._random
        self.culprits = sorted(draw.sample(range(1, commits), len(scenario.steps)))
        self.broken = {commit for commit in range(1, commits - 1) if draw.random() < scenario.unbuildable}
        start = draw.randrange(1, commits - scenario.broken_stretch)
        self.broken |= set(range(start, start + scenario.broken_stretch))
        self._slow = range(*sorted(draw.choices(range(1, max(min(self.culprits, default=0), 2)), k=2)))
        self._jump_at, self._machine = draw.randrange(40), 0.0
        self._code_changes = draw.sample(range(1, commits), scenario.harmless_changes)
        self.built: set[int] = set()
        self.runs = 0

    def build_cost(self) -> float:
        return 1

    def run(self, commit: int) -> float | None:
        scenario, draw, is_first = self.scenario, self._random, commit not in self.built
        self.built.add(commit)
        if commit in self.broken:
            return None
        self.runs += 1
        steps = [step for step, culprit in zip(scenario.steps, self.culprits, strict=True) if commit >= culprit]
        if scenario.fails:
            return float(draw.random() < scenario.fails[bool(steps)])
        self._machine += draw.gauss(scenario.drift, scenario.wander)
        slowdowns = (
            *steps,
            scenario.reverted * (commit in self._slow),
            scenario.creep * commit / self.commits,
            scenario.cold * is_first,
            scenario.two_speeds and scenario.two_speeds * draw.randrange(2),
            scenario.every_third * (self.runs % 3 == 0),
            scenario.jump * (self.runs > self._jump_at),
            draw.uniform(0.1, 0.5) * (draw.random() < scenario.outliers),
        )
        return 10 * math.exp(self._machine + draw.gauss(0, scenario.noise)) * math.prod(1 + each for each in slowdowns)

    def run_pair(self, first: int, second: int) -> tuple[float, float] | int:
        """Each process has all the noise of a lone one, though a real pair shares most of it."""
        before, after = self.run(first), self.run(second)
        return first if before is None else second if after is None else (before, after)

    def code_of(self, commit: int) -> str:
        self.built.add(commit)
        changes = self._code_changes + self.culprits * self.scenario.steps_change_code
        return "" if commit in self.broken else str(sum(commit >= change for change in changes))

    def search(self, as_workload: bool = False) -> list[range]:
        """What speedtrap blames."""
        model = Failures() if self.scenario.fails else Figures(self.scenario.threshold, 1, as_workload)
        probes = (self.run_pair, self.code_of) if as_workload else ()
        found = Search(self.commits, self.run, self.build_cost, model, *probes).find()
        return [range(step.good + 1, step.bad + 1) for step in found.steps]

    def grade(self, blamed: list[range]) -> str:
        """`right` is every culprit, each as narrowly as builds allow; `wrong` is any blame without a culprit in it."""
        if any(not set(suspects) & set(self.culprits) for suspects in blamed):
            return "wrong"
        wanted = [
            culprit
            for culprit, step in zip(self.culprits, self.scenario.steps, strict=True)
            if sum(self.scenario.steps) * 100 > self.scenario.threshold and step
        ]
        narrow = len(blamed) == len(wanted) and all(set(suspects[:-1]) <= self.broken for suspects in blamed)
        return "right" if narrow else "neither"
