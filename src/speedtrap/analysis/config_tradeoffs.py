"""Two configs side by side: which is faster, and after how many calls that repays its compile time."""

from __future__ import annotations

import collections
import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from speedtrap.analysis.overdue import start_of
from speedtrap.core.cell import Cell, Status
from speedtrap.store.history import STATUSES, Floats, History, Ints

_LATENCY, _COMPILE = "latency_ms", "compile_s"
_METRICS = (_LATENCY, _COMPILE, "peak_memory_bytes")


def calls_to_repay(extra_compile_s: float, saved_ms: float) -> int | None:
    """How many calls it takes to win back a longer compile: 0 if it is no longer, and None if they never do."""
    return max(0, math.ceil(round(1000 * extra_compile_s / saved_ms, 6))) if saved_ms > 0 else None


@dataclass(frozen=True)
class ConfigResult:
    """One config's result for a workload."""

    run: int
    status: Status
    figures: dict[str, float]
    margin: float
    """Of its latency; see `noise.margins`."""
    least_change: float


@dataclass(frozen=True)
class Tradeoff:
    cell: Cell
    """Under the new config."""
    base: ConfigResult
    new: ConfigResult

    @property
    def is_timed(self) -> bool:
        return all(side.figures.get(_LATENCY, 0) > 0 for side in (self.base, self.new))

    @property
    def ratio(self) -> float:
        """Of latencies, new over base."""
        return self.new.figures[_LATENCY] / self.base.figures[_LATENCY]

    @property
    def interval(self) -> tuple[float, float] | None:
        margin = math.hypot(self.base.margin, self.new.margin)
        return None if math.isnan(margin) else (self.ratio * math.exp(-margin), self.ratio * math.exp(margin))

    @property
    def is_clear(self) -> bool:
        """Whether the latencies differ by more than noise."""
        if interval := self.interval:
            return not interval[0] <= 1 <= interval[1]
        return abs(math.log(self.ratio)) > math.log1p(max(self.base.least_change, self.new.least_change))

    @property
    def has_compile_times(self) -> bool:
        return _COMPILE in self.base.figures and _COMPILE in self.new.figures

    @property
    def calls(self) -> int | None:
        base, new = self.base.figures, self.new.figures
        if not self.has_compile_times:
            return None
        return calls_to_repay(new[_COMPILE] - base[_COMPILE], base[_LATENCY] - new[_LATENCY])


@dataclass(frozen=True)
class Total:
    suite: str
    mode: str
    dtype: str
    device: str
    run: int
    workloads: int
    faster: int
    slower: int
    ratio: float
    """The geometric mean of the latencies' ratios."""
    calls: int | None
    """The median to repay, over the workloads that are clearly faster."""


class ConfigPairs:
    """`margins` and `least_changes` are by series."""

    def __init__(self, history: History, margins: Floats, least_changes: Floats) -> None:
        self._history, self._margins, self._least_changes = history, margins, least_changes
        self._times = np.array([start_of(run).timestamp() if run.started else 0 for run in history.runs])
        # By config, then by all else that makes two tracks alike.
        self._tracks: dict[str, dict[object, int]] = collections.defaultdict(dict)
        for number, track in enumerate(history.tracks):
            if history.planned[number].any():
                self._tracks[track.cell.config][replace(track, cell=replace(track.cell, config=""))] = number

    def _side(self, track: int, run: int) -> ConfigResult:
        history = self._history
        rows = {metric: row for metric in _METRICS if (row := history.row(track, metric)) >= 0}
        figures = {name: value for name, row in rows.items() if math.isfinite(value := history.values[row, run].item())}
        noise = [
            each[rows[_LATENCY]].item() if _LATENCY in rows else math.nan
            for each in (self._margins, self._least_changes)
        ]
        return ConfigResult(run, STATUSES[history.statuses[track, run]], figures, *noise)

    def _nearest(self, runs: Ints, to: int) -> int:
        return int(runs[np.lexsort((np.abs(runs - to), np.abs(self._times[runs] - self._times[to])))[0]])

    def _pairs(self, base: str, new: str) -> Iterator[Tradeoff]:
        """The config measured less lately sets the date, so a weekly one meets the nightly run nearest to it."""
        for alike, track in self._tracks[new].items():
            if (other := self._tracks[base].get(alike)) is not None:
                runs = {each: np.flatnonzero(self._history.planned[each]) for each in (other, track)}
                until = min(planned[-1] for planned in runs.values())
                sides = [self._side(each, self._nearest(planned, until)) for each, planned in runs.items()]
                yield Tradeoff(self._history.tracks[track].cell, *sides)

    def between(self, base: str, new: str) -> list[Tradeoff]:
        """For each cell that both configs have on one machine, by one method, in one version: the latest such."""
        return list(
            {each.cell: each for each in sorted(self._pairs(base, new), key=lambda each: each.new.run)}.values()
        )


def _total(setting: tuple[str, str, str, str], alike: Sequence[Tradeoff]) -> Total:
    clear = [each for each in alike if each.is_clear]
    calls = [each.calls for each in clear if each.calls is not None]
    return Total(
        *setting,
        run=max(each.new.run for each in alike),
        workloads=len(alike),
        faster=sum(each.ratio < 1 for each in clear),
        slower=sum(each.ratio > 1 for each in clear),
        ratio=statistics.geometric_mean(each.ratio for each in alike),
        calls=statistics.median_high(calls) if calls else None,
    )


def totals(tradeoffs: Sequence[Tradeoff]) -> list[Total]:
    groups = collections.defaultdict(list)
    for each in tradeoffs:
        if each.is_timed:
            groups[each.cell.suite, each.cell.mode, each.cell.dtype, each.cell.device].append(each)
    return [_total(setting, alike) for setting, alike in sorted(groups.items())]
