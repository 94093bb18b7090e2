"""One cause can show at different runs in different series. This puts such regressions together before grouping."""

from __future__ import annotations

from collections.abc import Callable, Container, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace

from speedtrap.analysis.regressions import Regression
from speedtrap.core.groups import grouped
from speedtrap.core.metrics import STATUS

RunOrder = Mapping[str, int]
"""Each run's place in the history."""
# Changes that differ by more than this factor are taken to have different causes.
_UNLIKE = 3
_CROWD = 3
_DRIFT_VAGUENESS = 10


def _move(regression: Regression, beside: Regression) -> None:
    regression.base_run, regression.first_run = beside.base_run, beside.first_run


def _is_faint(regression: Regression) -> bool:
    return regression.smallest_change is not None and regression.size < 2 * regression.smallest_change


def _join_neighbours(alike: Sequence[Regression], order: RunOrder, majority: int) -> None:
    """Noise can put a faint step a run or two off."""
    by_run = grouped(alike, lambda change: order[change.first_run])
    for run, members in by_run.items() if len(by_run) > 1 else ():
        others = max((by_run.get(run + offset, []) for offset in (-1, 1, -2, 2)), key=len)
        if len(others) >= majority * len(members) and (len(others), run) > (len(members), order[others[0].first_run]):
            for change in filter(_is_faint, members):
                _move(change, others[0])


def _join_across_gaps(alike: Sequence[Regression], order: RunOrder, fewest: int, closed: Container[str]) -> None:
    """A weekly config, or a cell that was failing, shows a change only when it is next measured."""
    by_run = grouped(alike, lambda change: order[change.first_run])
    for change in alike if len(by_run) > 1 else ():
        for run in range(order[change.base_run] + 1, order[change.first_run]):
            like = [
                other
                for other in by_run.get(run, ())
                if 1 / _UNLIKE < other.size / change.size < _UNLIKE
                and order.get(other.resolved_run, len(order)) > order[change.first_run]
            ]
            if len(like) >= fewest and like[0].first_run not in closed:
                change.seen_in = change.first_run
                _move(change, like[0])
                break


def join_drifts(regressions: Sequence[Regression], order: RunOrder) -> list[Regression]:
    """One slope may look like a drift in latency, and like small steps in speedup or in another config."""
    for alike in grouped(regressions, lambda change: (change.cell.suite, change.cell.workload, change.aspect)).values():
        starts = [order[change.first_run] for change in alike if change.is_drift and not change.resolved_run]
        for change in alike if starts else ():
            change.is_drift |= change.thresholds < 1 and order[change.first_run] >= min(starts) - _DRIFT_VAGUENESS
    joined = [change for change in regressions if change.resolved_run or not change.is_drift]
    drifts = (change for change in regressions if change.is_drift and not change.resolved_run)
    for parts in grouped(drifts, lambda change: (change.cell, change.machine, change.metric)).values():
        joined.append(replace(parts[0], after=parts[-1].after, confirmed=any(change.confirmed for change in parts)))
    return joined


def align(regressions: Sequence[Regression], order: RunOrder, accepted_runs: Container[str]) -> None:
    """What was accepted of some workloads must not take in another."""
    keys: Mapping[int, Callable[[Regression], Hashable]] = {
        _CROWD: lambda change: (change.cell.config, change.aspect),
        1: lambda change: (change.cell.suite, change.cell.workload, change.aspect),
    }
    for needed, key in keys.items():
        for alike in grouped(regressions, key).values():
            _join_neighbours(alike, order, needed)
            if needed == 1 or alike[0].aspect is not STATUS:
                _join_across_gaps(alike, order, needed, accepted_runs if needed == _CROWD else ())


def without_noise_after_collapse(regressions: Sequence[Regression], order: RunOrder) -> Iterator[Regression]:
    """A cell that has collapsed is noisier for it, and that is no new suspicion."""
    for of_cell in grouped(regressions, lambda change: change.cell).values():
        lasting = [big for big in of_cell if big.confirmed and not big.resolved_run and big.aspect is not STATUS]
        for change in of_cell:
            earlier = (big.size for big in lasting if order[big.first_run] < order[change.first_run])
            if change.confirmed or change.aspect is STATUS or max(earlier, default=0) <= _UNLIKE * change.size:
                yield change
