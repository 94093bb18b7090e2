"""Says in words what a group of regressions is, and what did and did not move with it."""

from __future__ import annotations

import collections
import math
import statistics
from collections.abc import Container, Iterator, Sequence
from dataclasses import replace

import numpy as np

from speedtrap.analysis.findings.finding import Finding
from speedtrap.analysis.regressions import Regression
from speedtrap.analysis.two_runs import has_moved
from speedtrap.core.cell import Status
from speedtrap.core.groups import distinct, grouped
from speedtrap.core.metrics import GRAPHS, METRICS, SPEED, STATUS, describe
from speedtrap.core.text import format_ratio, listed, plural
from speedtrap.store.history import Floats, History
from speedtrap.store.results import RunInfo

_CELLS_LOOKED_AT = 300
_RUNS_EACH_SIDE = 3
# A small finding is itself within the limit of two runs, so "did not move" is said only of far less than it.
_NEGLIGIBLE = 0.25
_ONE_FIGURE = 1.25


def _main_metrics(regressions: Sequence[Regression]) -> list[str]:
    """Those of the first one's aspect that many of them show, with the compiled side's first."""
    first = regressions[0]
    alike = (change for change in regressions if (change.aspect, change.confirmed) == (first.aspect, first.confirmed))
    counts = collections.Counter(change.metric for change in alike)
    order = ("latency_ms", "peak_memory_bytes", *METRICS, *counts)
    return [name for name in order if 2 * counts[name] > max(counts.values())]


def _lead(regressions: Sequence[Regression]) -> list[Regression]:
    metric = _main_metrics(regressions)[0]
    return [change for change in regressions if change.metric == metric]


def _where(regressions: Sequence[Regression]) -> str:
    workloads = distinct(change.cell.workload for change in regressions)
    who = listed(workloads) if len(workloads) <= 3 else plural(len(workloads), "workload")
    return f"{who} ({listed(distinct(change.cell.config for change in regressions))})"


def _how_much(lead: Sequence[Regression]) -> str:
    """One figure only where it is near every member's."""
    metric, by_size = describe(lead[0].metric), sorted(lead, key=_told_size)
    least, middle, most = (
        metric.format_change(by_size[at].before, by_size[at].after) for at in (0, len(lead) // 2, -1)
    )
    if len(lead) == 1:
        return f"{middle} ({metric.format(lead[0].before)} to {metric.format(lead[0].after)})"
    if least == most or _told_size(by_size[-1]) <= _ONE_FIGURE * _told_size(by_size[0]):
        return middle
    median = f" (median {_bare(middle)})" if len(lead) > 4 else ""
    return f"{_bare(least)} to {most}{median}"


def _bare(change: str) -> str:
    return change.partition(" ")[0]


def _told_size(change: Regression) -> float:
    """A count's change is told as a difference."""
    return abs(float(change.after) - float(change.before)) if change.aspect is GRAPHS else change.size


def title(regressions: Sequence[Regression]) -> str:
    """The first regression sets the aspect. Workloads that show something else are counted apart."""
    lead = _lead(regressions)
    if lead[0].aspect is STATUS:
        statuses = [str(status) for status, _ in collections.Counter(change.after for change in lead).most_common()]
        if statuses == [Status.MISSING]:
            return f"No result for {_where(lead)}"
        what = "Lost the accuracy check" if statuses == [Status.UNCHECKED] else "Stopped passing"
        if all(change.is_intermittent for change in lead):
            return f"Intermittent: {_where(lead)}, at times {listed(statuses)}"
        return f"{what}: {_where(lead)}, now {listed(statuses)}"
    label = describe(lead[0].metric).label
    others = {change.cell.workload for change in regressions} - {change.cell.workload for change in lead}
    more = f", with other changes in {len(others):,} more" if others else ""
    return f"{label[0].upper()}{label[1:]} {_how_much(lead)} in {_where(lead)}{more}"


def _shared_cause(base: RunInfo, run: RunInfo) -> str:
    """For when both sides slowed alike. The machine is blamed only where nothing else is known to differ."""
    records = {
        "the project's commit": (base.commit, run.commit),
        "torch": (base.torch_commit or base.torch_version, run.torch_commit or run.torch_version),
        "the environment": ("", "") if run.imported else (base.environment_hash, run.environment_hash),
    }
    if differed := [what for what, (old, new) in records.items() if old and new and old != new]:
        return f" as {listed(differed)} changed, which points to something that both sides use"
    if any(old and new for old, new in records.values()):
        return " though nothing that the runs record changed, which points to the machine"
    return ", so the cause is not the compiler's alone"


class Notes:
    """Says what moved with a finding and what did not, by the rule for two runs. `limits` are by series."""

    def __init__(self, history: History, limits: Floats) -> None:
        self._history, self._limits = history, limits
        self._run_index = {run.name: index for index, run in enumerate(history.runs)}
        self._tracks = grouped(range(len(history.tracks)), lambda track: history.tracks[track].cell.workload)

    def _of_all_configs(self, change: Regression) -> Iterator[int]:
        for number in self._tracks[change.cell.workload]:
            track = self._history.tracks[number]
            if track.machine == change.machine and replace(change.cell, config=track.cell.config) == track.cell:
                yield number

    def _ends(self, tracks: Sequence[int], metric: str, first: int) -> Iterator[tuple[float, float, float]]:
        """Each track's median just before the run, its first value from then on, and its limit."""
        start, count = max(first - _RUNS_EACH_SIDE, 0), len(self._history.runs)
        for row in (row for track in tracks if (row := self._history.row(track, metric)) >= 0):
            track, runs = self._history.track_of.item(row), np.arange(start, min(first + _RUNS_EACH_SIDE, count))
            each, then = (self._history.series_version(metric, track, at) for at in (runs, first))
            is_alike = each == then
            values = np.where(is_alike, self._history.values[row, runs], np.nan).tolist()
            before, after = (
                list(filter(math.isfinite, part)) for part in (values[: first - start], values[first - start :])
            )
            if before and after:
                # A change that lasted one run must not be outvoted by the two after it.
                yield statistics.median(before), after[0], self._limits.item(row)

    def _shift(self, tracks: Sequence[int], metric: str, first: int) -> tuple[float, bool] | None:
        """The logarithm of the median track's ratio, and whether that is a move."""
        if not (ends := [(old, new, limit) for old, new, limit in self._ends(tracks, metric, first) if old * new > 0]):
            return None
        size = statistics.median(math.log(new / old) for old, new, _ in ends)
        return size, has_moved(1, math.exp(size), statistics.median(limit for _, _, limit in ends))

    def _sides(self, tracks: Sequence[int], base: int, first: int, detected: Container[str]) -> str:
        """`detected`: the metrics that the history shows to have moved, be it by less than two runs could."""
        shifts = [self._shift(tracks, metric, first) for metric in ("latency_ms", "eager_latency_ms")]
        if not (shifts[0] and shifts[1]):
            return ""
        (compiled, compiled_moved), (eager, eager_moved) = shifts[0], shifts[1]
        compiled_moved |= "latency_ms" in detected
        eager_moved |= "eager_latency_ms" in detected
        one, other = format_ratio(math.exp(compiled)), format_ratio(math.exp(eager))
        if compiled_moved and eager_moved:
            is_alike = eager and 0.5 < compiled / eager < 2
            advice = _shared_cause(*(self._history.runs[at] for at in (base, first))) if is_alike else ""
            return f"Both compiled ({one}) and eager ({other}) latency moved{advice}."
        if compiled_moved and abs(eager) <= _NEGLIGIBLE * abs(compiled):
            return f"Compiled latency moved ({one}); eager did not."
        if eager_moved and abs(compiled) <= _NEGLIGIBLE * abs(eager):
            return f"Eager latency moved ({other}); compiled did not."
        return ""

    def _breaks(self, tracks: Sequence[int], first: int) -> str:
        ends = list(self._ends(tracks, "graph_breaks", first))
        if rose := sum(after > before for before, after, _ in ends):
            return f"Graph breaks rose in {rose} of {plural(len(ends), 'cell')}."
        return "Graph breaks did not rise." if ends else ""

    def _is_still(self, tracks: Sequence[int], lead: Sequence[Regression], first: int) -> bool:
        if lead[0].aspect is STATUS:
            worked = self._history.worked[tracks, max(first - 1, 0)] & self._history.planned[tracks, first]
            return bool(worked.any() and np.mean(self._history.worked[tracks, first][worked]) >= 0.9)
        size, moved = self._shift(tracks, lead[0].metric, first) or (0, True)
        return not moved and abs(size) <= _NEGLIGIBLE * statistics.median(change.size for change in lead)

    def on(self, finding: Finding) -> list[str]:
        regressions = finding.current
        lead = _lead(regressions)[:_CELLS_LOOKED_AT]
        base, first, aspect = self._run_index[lead[0].base_run], self._run_index[lead[0].first_run], lead[0].aspect
        by_config: dict[str, list[int]] = collections.defaultdict(list)
        own: list[int] = []
        for change in lead:
            for track in self._of_all_configs(change):
                by_config[config := self._history.tracks[track].cell.config].append(track)
                if config == change.cell.config:
                    own.append(track)
        notes = [] if aspect is STATUS else [lead[0].reason]
        if aspect is SPEED:
            notes[:0] = self._sides(own, base, first, _main_metrics(regressions)), self._breaks(own, first)
        beside = grouped((change for change in regressions if change.aspect is not aspect), lambda one: one.aspect)
        notes += [f"With it: {(told := title(alike))[0].lower()}{told[1:]}." for alike in beside.values()]
        others = sorted(by_config.keys() - {change.cell.config for change in regressions})
        still = [config for config in others if self._is_still(by_config[config], lead, first)]
        if still and lead[0].after not in (Status.MISSING, Status.UNCHECKED):
            verb = "did not fail" if aspect is STATUS else "did not move"
            notes.append(f"The {'configs' if len(still) > 1 else 'config'} {listed(still, 6)} {verb}.")
        return list(filter(None, notes))
