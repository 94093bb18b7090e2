"""Judges one run against another: for a branch, for a gate, and for the report's difference of two nights."""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from speedtrap.analysis.comparison import CellPair, Difference, compare_results
from speedtrap.analysis.detect.segments import SHORTEST_STRETCH
from speedtrap.analysis.findings.review import Review
from speedtrap.analysis.regressions import Regression, scope_of, thresholds
from speedtrap.core.cell import Status
from speedtrap.core.history import Result
from speedtrap.core.metrics import describe
from speedtrap.store.history import Floats

_FALSE_ALARMS = 0.01


@dataclass
class RunDifference:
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


def limits(reviewed: Review) -> Floats:
    """By series: the relative difference between two single runs that counts as a change.

    It is the aspect's threshold while the series is short. After that it is what the noise of two runs would hardly
    give in any of this many series, but never below half the threshold.
    """
    history, detection, stated = reviewed.history, reviewed.detection, thresholds(reviewed.history)
    points = np.isfinite(history.values).sum(axis=1)
    noises = math.sqrt(2) * -statistics.NormalDist().inv_cdf(_FALSE_ALARMS / max(len(stated), 1))
    # A few points may understate a series' noise, so it is not taken as far below that of its metric's other series.
    usual = np.zeros(len(history.metrics))
    for metric in np.unique(history.metric_of[points > 0]):
        usual[metric] = np.nanmedian(detection.noise[history.metric_of == metric])
    noise = np.maximum(detection.noise, 0.8 * usual[history.metric_of])
    by_noise = np.expm1(noises * (1 + 2 / np.sqrt(np.maximum(points, 1))) * noise)
    own = np.maximum(np.maximum(by_noise, detection.smallest_change), stated / 2)
    return np.where(points >= SHORTEST_STRETCH, own, stated)


def _is_beyond(difference: Difference, limit: float) -> bool:
    # The edge is inside the limit, whichever way the quotient rounds.
    size = abs(math.log(difference.ratio)) - 1e-12 if difference.ratio and difference.ratio > 0 else math.inf
    return difference.new != difference.base and size > math.log1p(limit)


def _judge_pair(judged: RunDifference, pair: CellPair, limit_of: Mapping[str, float]) -> None:
    base, new, runs = pair.base, pair.new, (judged.base, judged.run)
    lost_its_check = base.status is Status.PASS and new.status is Status.UNCHECKED
    if lost_its_check or (base.status.worked and not new.status.worked):
        judged.newly_failing.append(
            Regression(new.cell, new.machine, "status", base.status, new.status, *runs, True, reason=new.reason)
        )
    elif base.status.failed and new.status.worked:
        judged.fixed += 1
    elif new.status.worked and pair.unlike:
        judged.unlike[pair.unlike] = judged.unlike.get(pair.unlike, 0) + 1
    elif new.status.worked:
        judged.compared += 1
    differences = pair.differences
    for metric, each in differences.items():
        limit = limit_of.get(metric, describe(metric).aspect.threshold)
        # A speedup also falls when eager gets faster, and that is no regression.
        own = differences.get(describe(metric).own_figure, each)
        if _is_beyond(each, limit) and _is_beyond(own, limit) and own.worse == each.worse:
            change = Regression(new.cell, new.machine, metric, each.base, each.new, *runs, False, smallest_change=limit)
            (judged.worse if each.worse else judged.better).append(change)


def judge_runs(
    reviewed: Review, names: tuple[str, str], base: Sequence[Result], new: Sequence[Result], strictly: bool = False
) -> RunDifference:
    """`strictly`: an imported run must have every cell of its base, and not only every model in the files it has."""
    history, comparison, judged = reviewed.history, compare_results(base, new), RunDifference(*names)
    by_series, pairs = limits(reviewed).tolist(), comparison.pairs
    if any(run.imported and run.name == judged.run for run in reviewed.everything.runs):
        # It has no plan to show that a model was left out on purpose.
        scopes, is_gate = {scope_of(result.cell) for result in new}, strictly and bool(pairs)
        lost = (each for each in comparison.dropped if is_gate or scope_of(each.cell) in scopes)
        pairs = [
            *pairs,
            *(CellPair(each, replace(each, status=Status.MISSING, reason="it has no row")) for each in lost),
        ]
    for pair in pairs:
        _judge_pair(judged, pair, {metric: by_series[row] for metric, row in history.rows_of(pair.base).items()})
    judged.dropped = len(comparison.dropped) - (len(pairs) - len(comparison.pairs))
    for changes in (judged.worse, judged.better):
        changes.sort(key=lambda each: -each.thresholds)
    return judged
