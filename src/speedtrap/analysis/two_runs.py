"""Two runs side by side, and the one rule for whether a value moved between them: `has_moved`, given its `limits`."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from speedtrap.analysis.detect.change_points import Spread
from speedtrap.analysis.detect.tracker import SETTLES
from speedtrap.analysis.regressions import Regression
from speedtrap.core.cell import Status
from speedtrap.core.metrics import COMPILE, describe, ratio_of
from speedtrap.core.scripts import SCRIPTS_SUITE
from speedtrap.store.history import Floats, History
from speedtrap.store.results import Result, RunInfo

_FALSE_ALARMS = 0.01
EDITED = "the workload changed"


def has_moved(before: float, after: float, limit: float) -> bool:
    # The edge is inside the limit, whichever way the quotient rounds.
    size = abs(math.log(after / before)) - 1e-12 if min(before, after) > 0 else math.inf
    return after != before and size > math.log1p(limit)


def limits(history: History, spread: Spread) -> Floats:
    """By series: the relative difference between two single runs that counts as a change.

    It is the aspect's threshold while the series is short. After that it is what the noise of two runs would hardly
    give in any of this many series, but never below half the threshold.
    """
    points = spread.points
    noises = math.sqrt(2) * -statistics.NormalDist().inv_cdf(_FALSE_ALARMS / max(len(points), 1))
    # A few points may understate a series' noise, so it is not taken as far below that of its metric's other series.
    usual = np.zeros(len(history.metrics))
    for metric in np.unique(history.metric_of[points > 0]):
        usual[metric] = np.nanmedian(spread.noise[history.metric_of == metric])
    noise = np.maximum(spread.noise, 0.8 * usual[history.metric_of])
    by_noise = np.expm1(noises * (1 + 2 / np.sqrt(np.maximum(points, 1))) * noise)
    return np.where(points >= SETTLES, np.maximum(by_noise, spread.level_limit), spread.threshold)


def limit_for(suite: str, metric: str, of_series: float | None) -> float:
    """`of_series`: its entry in `limits`, if it has a series."""
    if suite == SCRIPTS_SUITE and metric == "recompiles":
        # They depend on its data and on how far it got, so two single runs cannot be held to them.
        return math.inf
    return describe(metric).aspect.threshold if of_series is None else of_series


def why_unlike(base: tuple[str, str], new: tuple[str, str]) -> str:
    """Why figures of one machine and method cannot be compared with those of another, if they cannot."""
    if base[0] != new[0]:
        return f"another machine: {base[0] or 'unknown'}, then {new[0] or 'unknown'}"
    return f"another method: {base[1]}, then {new[1]}" if base[1] != new[1] else ""


def status_change(base: Status, base_ran: bool, new: Status, new_ran: bool) -> Literal["failing", "fixed", "ran", ""]:
    """What became of a cell that both runs planned. It ran if it has figures."""
    lost_its_check = base is Status.PASS and new is Status.UNCHECKED
    # An error that has become a wrong answer is worse than it was: nobody will see it any more.
    went_wrong = new is Status.WRONG and base not in (Status.WRONG, Status.MISSING, Status.SKIPPED)
    if lost_its_check or went_wrong or (base.worked and not new.worked) or (base_ran and not new_ran):
        return "failing"
    return "fixed" if base.failed and new.worked else "ran" if new_ran else ""


@dataclass(frozen=True)
class Difference:
    metric: str
    base: float
    new: float

    @property
    def ratio(self) -> float | None:
        """New over base; None unless the base is above zero."""
        return ratio_of(self.base, self.new)

    @property
    def worse(self) -> bool:
        return bool(describe(self.metric).is_worse(self.new, self.base))


@dataclass(frozen=True)
class ResultPair:
    """One cell in both runs."""

    base: Result
    new: Result

    @property
    def unlike(self) -> str:
        """Why their figures cannot be compared, if they cannot."""
        base, new = self.base, self.new
        is_edited = base.workload_hash and new.workload_hash and base.workload_hash != new.workload_hash
        return why_unlike((base.machine, base.method), (new.machine, new.method)) or (EDITED if is_edited else "")

    @property
    def differences(self) -> dict[str, Difference]:
        """By metric, for all that both measured. Empty if they are unlike or either failed."""
        if self.unlike or not (self.base.ran and self.new.ran):
            return {}
        base, new = self.base.metrics, self.new.metrics
        same_cores = self.base.compile_cores == self.new.compile_cores
        names = (name for name in base if name in new and (same_cores or describe(name).aspect is not COMPILE))
        return {name: Difference(name, base[name], new[name]) for name in names}


@dataclass(frozen=True)
class Comparison:
    pairs: list[ResultPair]
    dropped: list[Result]
    """Planned in the base run only."""
    added: list[Result]

    @property
    def newly_failing(self) -> list[ResultPair]:
        return [pair for pair in self.pairs if pair.new.status.failed and not pair.base.status.failed]


def compare_results(base: Iterable[Result], new: Iterable[Result]) -> Comparison:
    """Says what differs, and leaves what is noise to its caller."""
    before, after = ({result.cell: result for result in results} for results in (base, new))
    return Comparison(
        [ResultPair(before[cell], result) for cell, result in after.items() if cell in before],
        [result for cell, result in before.items() if cell not in after],
        [result for cell, result in after.items() if cell not in before],
    )


@dataclass
class RunDifference:
    """What moved from a base run to another: for a branch, for a gate, and for the report's two nights."""

    base: str
    run: str
    compared: int = 0
    """The cells whose figures could be compared."""
    newly_failing: list[Regression] = field(default_factory=list)
    worse: list[Regression] = field(default_factory=list)
    better: list[Regression] = field(default_factory=list)
    """Both largest first."""
    fixed: int = 0
    dropped: int = 0
    """Cells that only the base planned."""
    unlike: dict[str, int] = field(default_factory=dict)
    """Why cells were not compared, and how many."""

    def add(self, pair: ResultPair, limit_of: Mapping[str, float]) -> None:
        base, new, runs = pair.base, pair.new, (self.base, self.run)
        became = status_change(base.status, base.ran, new.status, new.ran)
        if became == "failing":
            self.newly_failing.append(
                Regression(new.cell, new.machine, "status", base.status, new.status, *runs, True, reason=new.reason)
            )
        elif became == "fixed":
            self.fixed += 1
        elif became and pair.unlike:
            self.unlike[pair.unlike] = self.unlike.get(pair.unlike, 0) + 1
        elif became:
            self.compared += 1
        differences = pair.differences
        for metric, difference in differences.items():
            limit, ends = limit_for(new.cell.suite, metric, limit_of.get(metric)), (difference.base, difference.new)
            # A speedup also falls when eager gets faster, and that is no regression.
            own = differences.get(describe(metric).own_figure, difference)
            if has_moved(*ends, limit) and has_moved(own.base, own.new, limit) and own.worse == difference.worse:
                change = Regression(new.cell, new.machine, metric, *ends, *runs, False, smallest_change=limit)
                (self.worse if difference.worse else self.better).append(change)


def run_difference(
    history: History, by_series: Floats, base: RunInfo, run: RunInfo, comparison: Comparison, strictly: bool = False
) -> RunDifference:
    """`strictly`: the base was named as a gate, so it is the plan that an imported run lacks."""
    lost = comparison.dropped if strictly and run.imported and comparison.pairs else []
    absent = [ResultPair(result, replace(result, status=Status.MISSING, reason="it has no row")) for result in lost]
    found = RunDifference(base.name, run.name, dropped=len(comparison.dropped) - len(lost))
    for pair in (*comparison.pairs, *absent):
        found.add(pair, {metric: by_series.item(row) for metric, row in history.rows_of(pair.base).items()})
    for changes in (found.worse, found.better):
        changes.sort(key=lambda change: -change.thresholds)
    return found
