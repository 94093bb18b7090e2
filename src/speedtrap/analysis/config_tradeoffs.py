"""Two configs side by side: which is faster, and after how many calls that repays its compile time."""

from __future__ import annotations

import collections
import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from speedtrap.analysis.timeline import start_of
from speedtrap.analysis.two_runs import has_moved
from speedtrap.core.cell import SCOPE_FIELDS, STATUSES, Cell, Status
from speedtrap.core.groups import grouped
from speedtrap.store.history import Floats, History, Ints

_LATENCY, _COMPILE = "latency_ms", "compile_s"
_METRICS = (_LATENCY, _COMPILE, "peak_memory_bytes")


def calls_to_repay(extra_compile_s: float, saved_ms: float) -> int | None:
    """How many calls it takes to win back a longer compile: 0 if it is no longer, and None if they never do."""
    return max(0, math.ceil(round(1000 * extra_compile_s / saved_ms, 6))) if saved_ms > 0 else None


@dataclass(frozen=True)
class Tradeoff:
    """One workload under two configs. The cell and the run are the new config's."""

    cell: Cell
    run: int
    statuses: tuple[Status, Status]
    base: dict[str, float]
    new: dict[str, float]
    ratio: float | None = None
    """Of latencies, new over base, if both were timed."""
    interval: tuple[float, float] | None = None
    moved: bool = False
    calls: int | None = None
    """To repay its compile time. None also if the latency did not move, or a compile was not timed."""


class ConfigPairs:
    """`margins` and `limits` are by series."""

    def __init__(self, history: History, margins: Floats, limits: Floats) -> None:
        self._history, self._margins, self._limits = history, margins, limits
        self._times = np.array([start_of(run).timestamp() if run.started else 0 for run in history.runs])
        # By config, then by all else that makes two tracks alike.
        self._tracks: dict[str, dict[object, int]] = collections.defaultdict(dict)
        for number, track in enumerate(history.tracks):
            if history.planned[number].any():
                self._tracks[track.cell.config][replace(track, cell=replace(track.cell, config=""))] = number

    def _figures(self, track: int, run: int) -> dict[str, float]:
        history = self._history
        rows = {metric: row for metric in _METRICS if (row := history.row(track, metric)) >= 0}
        return {name: value for name, row in rows.items() if math.isfinite(value := history.values.item(row, run))}

    def _nearest(self, runs: Ints, to: int) -> int:
        return int(runs[np.lexsort((np.abs(runs - to), np.abs(self._times[runs] - self._times[to])))[0]])

    def _tradeoff(self, tracks: list[int]) -> Tradeoff | None:
        """The config measured less lately sets the date, so a weekly one meets the nightly run nearest to it."""
        history = self._history
        of_base, of_new = (history.runs_by_version(track, _COMPILE) for track in tracks)
        if not (shared := [[of_base[version], runs] for version, runs in of_new.items() if version in of_base]):
            return None
        planned = max(shared, key=lambda both: min(both[0][-1], both[1][-1]))
        runs = [self._nearest(own, min(planned[0][-1], planned[1][-1])) for own in planned]
        base, new = map(self._figures, tracks, runs)
        base_status, new_status = (STATUSES[code] for code in history.statuses[tracks, runs])
        found = Tradeoff(history.tracks[tracks[1]].cell, runs[1], (base_status, new_status), base, new)
        if min(before := base.get(_LATENCY, 0), after := new.get(_LATENCY, 0)) <= 0:
            return found
        rows, ratio = [history.row(track, _LATENCY) for track in tracks], after / before
        margin, moved = math.hypot(*self._margins[rows]), has_moved(before, after, self._limits[rows].max())
        interval = None if math.isnan(margin) else (ratio * math.exp(-margin), ratio * math.exp(margin))
        can_repay = moved and _COMPILE in base and _COMPILE in new
        calls = calls_to_repay(new[_COMPILE] - base[_COMPILE], before - after) if can_repay else None
        return replace(found, ratio=ratio, interval=interval, moved=moved, calls=calls)

    def between(self, base: str, new: str) -> list[Tradeoff]:
        """For each cell that both configs have on one machine, by one method, in one version: the latest such."""
        bases, news = self._tracks[base], self._tracks[new]
        found = filter(None, (self._tradeoff([bases[alike], track]) for alike, track in news.items() if alike in bases))
        return list({row.cell: row for row in sorted(found, key=lambda row: row.run)}.values())


def totals(timed: Sequence[Tradeoff]) -> Iterator[dict[str, Any]]:
    """For each suite and setting. `calls` is the median over the workloads that got faster."""
    for scope, rows in sorted(grouped(timed, lambda row: row.cell.scope).items()):
        faster = [row.new[_LATENCY] < row.base[_LATENCY] for row in rows if row.moved]
        calls = [row.calls for row in rows if row.calls is not None]
        yield dict(zip(SCOPE_FIELDS, scope, strict=True)) | {
            "run": max(row.run for row in rows),
            "workloads": len(rows),
            "faster": faster.count(True),
            "slower": faster.count(False),
            "ratio": statistics.geometric_mean(row.ratio for row in rows if row.ratio),
            "calls": statistics.median_high(calls) if calls else None,
        }
