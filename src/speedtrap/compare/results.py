"""One cell on the two sides of a comparison: the pairs of processes that measured it, and what they show."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import NamedTuple

from speedtrap.compare.sequential import CompareVerdict, Estimate, SequentialTest
from speedtrap.compare.sides import PreparedSide
from speedtrap.core.cell import UNKNOWN, Cell, Outcome, Status
from speedtrap.core.diagnostics import OUTSIDE_KERNELS
from speedtrap.core.jobs import Turn
from speedtrap.core.text import plural

SIDES = ("base", "new")
COUNTS = {"graph_breaks": "graph break", "recompiles": "recompile"}
"""The metrics that may not rise at all, and what each counts."""
COMPILE_TIMES = ("compile_s", "compile_cpu_s")
STEP_TIMES = ("latency_ms", "first_token_ms")
JUDGED_IN_PAIRS = (*STEP_TIMES, *COMPILE_TIMES, "peak_memory_bytes")
# One failure may be the machine's.
_FAILURES_THAT_COUNT = 2


@dataclass
class Sample:
    """What one process gave."""

    outcome: Outcome
    log: str = ""
    kernel_shares: dict[str, float] = field(default_factory=dict)
    turns: dict[str, list[Turn]] = field(default_factory=dict)
    """By metric."""

    @property
    def failed(self) -> bool:
        return self.outcome.status.failed and not self.outcome.ran


@dataclass
class ProcessPair:
    samples: dict[str, Sample]
    """By side. A side that lacks the cell is absent."""
    ratios: dict[str, float]
    """New over base, by metric."""
    seconds: float
    cold: bool = True
    """Whether its compile times count, as both sides had an empty cache."""
    same_cores: bool = False
    """Whether the sides compiled at once, on the same core."""
    started: float | None = None
    """The same for pairs that were measured side by side."""


class MetricResult(NamedTuple):
    metric: str
    base: float
    new: float
    estimate: Estimate
    pairs: int


class Kernel(NamedTuple):
    name: str
    base_ms: float
    new_ms: float


@dataclass
class CellPairs:
    cells: dict[str, Cell]
    """By side. A side that lacks the cell is absent."""
    pairs: list[ProcessPair] = field(default_factory=list)
    apart: bool = False
    """Its two processes cannot run together."""
    alone: bool = False
    """No other pair can run beside it."""
    compiles_in_turn: bool = False
    """Its sides have turned out to be unable to compile at once."""
    only_metrics: tuple[str, ...] = ()
    """If any are given, no other is judged."""

    def judges(self, metric: str) -> bool:
        return not self.only_metrics or metric in self.only_metrics

    @property
    def cell(self) -> Cell:
        """A script's has its mode and dtype once it has run."""
        planned = self.cells.get("new") or self.cells["base"]
        seen = (sample.outcome.cell for side in reversed(SIDES) for sample in self.samples(side))
        labelled = next((cell for cell in seen if cell.dtype != UNKNOWN), planned)
        return replace(planned, mode=labelled.mode, dtype=labelled.dtype)

    def samples(self, side: str) -> list[Sample]:
        return [pair.samples[side] for pair in self.pairs if side in pair.samples]

    def failures(self, side: str) -> list[Sample]:
        return [sample for sample in self.samples(side) if sample.failed]

    def _has_failed_again(self, side: str) -> bool:
        """At another time, since one event may hit all the pairs that run at once."""
        failed = (pair for pair in self.pairs if side in pair.samples and pair.samples[side].failed)
        return len({pair.started or id(pair) for pair in failed}) >= _FAILURES_THAT_COUNT

    def outcome(self, side: str) -> Outcome | None:
        """The one that stands for the side: a failure only if it came again, or nothing else came."""
        failures = self.failures(side)
        others = [sample for sample in self.samples(side) if not sample.failed]
        counted = failures if self._has_failed_again(side) or not others else others
        return counted[0].outcome if counted else None

    def runs_on(self, side: str) -> bool:
        outcome = self.outcome(side)
        return outcome is not None and outcome.ran

    @property
    def comparable(self) -> bool:
        return all(map(self.runs_on, SIDES))

    @property
    def has_unconfirmed_failure(self) -> bool:
        latest = self.pairs[-1].samples if self.pairs else {}
        failed = [side for side, sample in latest.items() if sample.failed]
        return not all(map(self._has_failed_again, failed))

    def added(self, count: str) -> int:
        """Nothing unless every process agrees on the direction: a script's random shapes can move a count."""
        # Where Dynamo gave up on a part of the model, that part's breaks were never counted.
        whole = [outcome for outcome in map(self.outcome, SIDES) if outcome and outcome.status.worked]
        counts = [outcome.metrics[count] for outcome in whole if count in outcome.metrics]
        if len(counts) < len(SIDES):
            return 0
        worked = ([one.outcome for one in self.samples(side) if one.outcome.status.worked] for side in SIDES)
        base, new = ([outcome.metrics[count] for outcome in side if count in outcome.metrics] for side in worked)
        return int(counts[1] - counts[0]) if min(new) > max(base) or max(new) < min(base) else 0

    def ratios(self) -> dict[str, list[float]]:
        found: dict[str, list[float]] = {}
        for pair in self.pairs if self.comparable else ():
            for metric, ratio in pair.ratios.items():
                if self.judges(metric):
                    found.setdefault(metric, []).append(ratio)
        return found

    def level(self, side: str, metric: str) -> float:
        """The new side's follows from the ratios. Its own median would hold the drift that pairing takes out."""
        pairs = [pair for pair in self.pairs if metric in pair.ratios]
        base = statistics.median(pair.samples["base"].outcome.metrics[metric] for pair in pairs)
        return base if side == "base" else base * statistics.geometric_mean(pair.ratios[metric] for pair in pairs)

    def expected_seconds(self, cold: bool) -> float:
        """For one more pair."""
        if alike := [pair for pair in self.pairs if pair.cold == cold]:
            return alike[-1].seconds
        last = self.pairs[-1]
        compiles_s = sum(sample.outcome.metrics.get("compile_s", 0) for sample in last.samples.values())
        return last.seconds if cold else max(last.seconds - compiles_s, 0)

    def has_one_speed(self, metric: str) -> bool:
        return metric in COMPILE_TIMES and all(pair.same_cores for pair in self.pairs if metric in pair.ratios)

    def estimate(self, rule: SequentialTest, metric: str, pairs: int = 0) -> Estimate:
        """With `pairs`, what so many would give if they went on as they have."""
        return rule.judge(self.ratios()[metric], pairs, self.has_one_speed(metric))

    def result(self, rule: SequentialTest) -> CellResult:
        metrics = [
            MetricResult(
                metric, self.level("base", metric), self.level("new", metric), self.estimate(rule, metric), len(ratios)
            )
            for metric, ratios in self.ratios().items()
        ]
        return CellResult(self, metrics, _cell_verdict(self, metrics))

    def kernels(self) -> list[Kernel]:
        """Each one's part of a step on both sides, the most changed first."""
        if "latency_ms" not in self.ratios():
            return []
        base, new = (self._kernel_ms(side) for side in SIDES)
        found = [Kernel(name, base.get(name, 0), new.get(name, 0)) for name in base | new] if base and new else []
        return sorted(found, key=lambda kernel: -abs(kernel.new_ms - kernel.base_ms))

    def _kernel_ms(self, side: str) -> dict[str, float]:
        profiles = [sample.kernel_shares for sample in self.samples(side) if sample.kernel_shares]
        names = {name for profile in profiles for name in profile}
        shares = {name: statistics.median(profile.get(name, 0) for profile in profiles) for name in sorted(names)}
        if shares:
            shares[OUTSIDE_KERNELS] = max(1 - sum(shares.values()), 0)
        latency = self.level(side, "latency_ms")
        return {name: share * latency for name, share in shares.items()}


class CellVerdict(NamedTuple):
    verdict: CompareVerdict
    reason: str = ""
    regression: bool = False
    metric: str = "status"
    """What decided it."""


def _told(outcome: Outcome) -> str:
    return f"{outcome.status}: {outcome.reason}"


def _cell_verdict(match: CellPairs, metric_results: Sequence[MetricResult]) -> CellVerdict:
    """A cell's verdict is its most serious metric's, unless a side does not run."""
    base, new = map(match.outcome, SIDES)
    if "new" not in match.cells:
        return CellVerdict(CompareVerdict.BROKEN, "only the base has this workload", regression=True)
    if new is None:
        return CellVerdict(CompareVerdict.INCONCLUSIVE, "it was not measured")
    both_partly_compiled = match.comparable and base and base.status is new.status
    if new.status.failed and not both_partly_compiled:
        verdict = CompareVerdict.WRONG if new.status is Status.WRONG else CompareVerdict.BROKEN
        # An error that has become a wrong answer is worse than it was: nobody will see it any more.
        newly_silent = new.status is Status.WRONG and base and base.status is not Status.WRONG
        if base and base.status.failed and not base.ran and not newly_silent:
            return CellVerdict(verdict, f"{_told(new)} (the base fails too, with {base.status})")
        return CellVerdict(verdict, _told(new), regression=True)
    if new.status is Status.SKIPPED:
        lost = match.runs_on("base")
        return CellVerdict(CompareVerdict.BROKEN if lost else CompareVerdict.INCONCLUSIVE, _told(new), regression=lost)
    if base is None:
        return CellVerdict(CompareVerdict.INCONCLUSIVE, "only the new side has this workload")
    if base.status in (Status.SKIPPED, Status.EAGER_ERROR):
        # Most often a missing package or build, and then nothing has been fixed.
        return CellVerdict(CompareVerdict.INCONCLUSIVE, f"it does not run on the base: {_told(base)}")
    verdicts = [
        CellVerdict(figure.estimate.verdict, "", figure.estimate.verdict is CompareVerdict.WORSE, figure.metric)
        for figure in metric_results
    ]
    if new.status is Status.UNCHECKED and base.status is not Status.UNCHECKED:
        verdicts.append(CellVerdict(CompareVerdict.INCONCLUSIVE, "its results could be checked on the base only"))
    elif base.status.failed and not both_partly_compiled:
        verdicts.append(CellVerdict(CompareVerdict.BETTER, f"it passes now; the base has {_told(base)}"))
    for count, noun in COUNTS.items():
        if (added := match.added(count)) > 0:
            verdicts.append(CellVerdict(CompareVerdict.WORSE, f"it has {plural(added, f'new {noun}')}", True, count))
    nothing = CellVerdict(CompareVerdict.SAME, "both sides run it, and there are no figures to compare")
    return min(verdicts, key=lambda one: one.verdict.rank, default=nothing)


class CellResult(NamedTuple):
    match: CellPairs
    metrics: list[MetricResult]
    overall: CellVerdict


class Effect(str, Enum):
    """What putting back a changed default does to a regression."""

    UNDOES = "undoes it"
    NONE = "does not undo it"
    FAILS = "fails in another way"
    UNDECIDED = "undecided"


@dataclass
class Undoing:
    settings: dict[str, str]
    """The old values, as Python writes them. There are several if neither half of them is enough."""
    ratio: float | None
    """With them, the new side's figure over the base's. None for a status or a count."""


@dataclass
class DefaultsTried:
    effects: dict[str, Effect]
    undone_by: list[Undoing]


@dataclass
class LiveComparison:
    """A whole comparison."""

    sides: dict[str, PreparedSide]
    matches: list[CellPairs]
    tolerance: float
    budget_s: float
    seconds: float = 0
    interrupted: bool = False
    next_command: str = ""
    """The bisection of its most serious regression, where there is something to search."""
    defaults_tried: dict[Cell, DefaultsTried] = field(default_factory=dict)

    @property
    def rule(self) -> SequentialTest:
        return SequentialTest(self.tolerance, max(sum(len(match.ratios()) for match in self.matches), 1))

    def results(self) -> list[CellResult]:
        """Most serious first."""
        results = [match.result(self.rule) for match in self.matches]
        return sorted(results, key=lambda result: (not result.overall.regression, result.overall.verdict.rank))

    @property
    def undecided(self) -> bool:
        """Whether a regression could still be hiding: in an open figure, or a cell that did not run on both sides."""
        return any(
            result.overall.verdict is CompareVerdict.INCONCLUSIVE
            or not result.match.comparable
            or result.match.failures("new")
            for result in self.results()
        )

    @property
    def failed(self) -> bool:
        """Something regressed, or nothing runs on the new side: neither may pass for a green run."""
        regressed = any(result.overall.regression for result in self.results())
        return regressed or not any(match.runs_on("new") for match in self.matches)
