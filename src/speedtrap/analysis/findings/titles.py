"""Says in words what a group of regressions is, and what did and did not move with it."""

from __future__ import annotations

import collections
import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from speedtrap.analysis.regressions import Regression
from speedtrap.core.cell import Cell, Status
from speedtrap.core.groups import grouped
from speedtrap.core.metrics import GRAPHS, METRICS, SPEED, STATUS, describe
from speedtrap.core.text import format_ratio, listed, plural
from speedtrap.store.history import History

_CELLS_LOOKED_AT = 300
_RUNS_EACH_SIDE = 3
# Less than this share of the change is no move.
_STILL = 0.25


def change_text(metric: str, before: float | str, after: float | str) -> str:
    if isinstance(before, str) or isinstance(after, str):
        return ""
    is_count = describe(metric).aspect is GRAPHS
    return f"{after - before:+.3g}" if is_count or min(before, after) <= 0 else format_ratio(after / before)


def figure(metric: str, value: float | str) -> str:
    return str(value) if isinstance(value, str) else describe(metric).format(value)


def _distinct(words: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(words))


def _lead(regressions: Sequence[Regression]) -> list[Regression]:
    """Those of the metric that tells the first one's aspect best: the compiled side's, if that moved."""
    by_metric = grouped(
        (each for each in regressions if each.aspect is regressions[0].aspect), lambda each: each.metric
    )
    most = max(map(len, by_metric.values()))
    order = ("latency_ms", "peak_memory_bytes", *METRICS, *by_metric)
    return next(by_metric[name] for name in order if 2 * len(by_metric.get(name, ())) > most)


def _where(regressions: Sequence[Regression]) -> str:
    workloads = _distinct(each.cell.workload for each in regressions)
    who = listed(workloads) if len(workloads) <= 3 else plural(len(workloads), "workload")
    return f"{who} ({listed(_distinct(each.cell.config for each in regressions))})"


def title(regressions: Sequence[Regression], is_scattered: bool) -> str:
    """The first regression sets the aspect."""
    lead = _lead(regressions)
    if lead[0].aspect is STATUS:
        statuses = [str(status) for status, _ in collections.Counter(each.after for each in lead).most_common()]
        if statuses == [Status.MISSING]:
            return f"No result for {_where(lead)}"
        return f"Stopped passing: {_where(lead)}, now {listed(statuses)}"
    if is_scattered and len({each.cell.workload for each in regressions}) > 1:
        worst = regressions[0]
        change = change_text(worst.metric, worst.before, worst.after)
        what = f"{worst.cell.workload} {describe(worst.metric).label} {change}"
        return f"Scattered changes in {plural(len({each.cell for each in regressions}), 'cell')}, led by {what}"
    middle = sorted(lead, key=lambda each: each.size)[len(lead) // 2]
    label, change = describe(middle.metric).label, change_text(middle.metric, middle.before, middle.after)
    ends = f"{figure(middle.metric, middle.before)} to {figure(middle.metric, middle.after)}"
    same_aspect = [each for each in regressions if each.aspect is middle.aspect]
    return f"{label[0].upper()}{label[1:]} {change}{f' ({ends})' if len(lead) == 1 else ''} in {_where(same_aspect)}"


class Narrator:
    def __init__(self, history: History) -> None:
        self._history = history
        self._run_index = {run.name: index for index, run in enumerate(history.runs)}
        self._tracks: dict[tuple[Cell, str], dict[str, list[int]]] = {}
        for index, track in enumerate(history.tracks):
            configs = self._tracks.setdefault((replace(track.cell, config=""), track.machine), {})
            configs.setdefault(track.cell.config, []).append(index)

    def _moves(self, tracks: Sequence[int], metric: str, first: int) -> list[tuple[float, float]]:
        """Each track's median just before the run and from it on, where it has both."""
        if metric not in self._history.metrics:
            return []
        rows = self._history.rows[self._history.metrics.index(metric), tracks]
        start = max(first - _RUNS_EACH_SIDE, 0)
        found = []
        for values in self._history.values[rows[rows >= 0], start : first + _RUNS_EACH_SIDE].tolist():
            before, after = (
                [v for v in part if not math.isnan(v)] for part in (values[: first - start], values[first - start :])
            )
            if before and after:
                # A change that lasted one run must not be outvoted by the two after it.
                found.append((statistics.median(before), after[0]))
        return found

    def _shift(self, tracks: Sequence[int], metric: str, first: int) -> float | None:
        sizes = [math.log(after / before) for before, after in self._moves(tracks, metric, first) if before * after > 0]
        return statistics.median(sizes) if sizes else None

    def _sides(self, tracks: Sequence[int], first: int) -> str:
        compiled, eager = (self._shift(tracks, metric, first) for metric in ("latency_ms", "eager_latency_ms"))
        if compiled is None or eager is None:
            return ""
        least, (one, other) = (
            _STILL * max(abs(compiled), abs(eager)),
            (format_ratio(math.exp(x)) for x in (compiled, eager)),
        )
        if abs(eager) <= least:
            return f"Compiled latency moved ({one}); eager did not."
        if abs(compiled) <= least:
            return f"Eager latency moved ({other}); compiled did not."
        advice = ", which points to the machine or to a kernel that they share" * (0.5 < compiled / eager < 2)
        return f"Both compiled ({one}) and eager ({other}) latency moved{advice}."

    def _breaks(self, tracks: Sequence[int], first: int) -> str:
        moves = self._moves(tracks, "graph_breaks", first)
        if rose := sum(after > before for before, after in moves):
            return f"Graph breaks rose in {rose} of {plural(len(moves), 'cell')}."
        return "Graph breaks did not rise." if moves else ""

    def _is_still(self, tracks: Sequence[int], lead: Sequence[Regression], first: int) -> bool:
        if lead[0].aspect is STATUS:
            worked = self._history.worked[tracks, max(first - 1, 0)] & self._history.planned[tracks, first]
            return bool(worked.any() and np.mean(self._history.worked[tracks, first][worked]) >= 0.9)
        shift, size = self._shift(tracks, lead[0].metric, first), statistics.median(each.size for each in lead)
        return shift is not None and abs(shift) <= min(_STILL * size, 0.05)

    def notes(self, regressions: Sequence[Regression]) -> list[str]:
        lead = _lead(regressions)[:_CELLS_LOOKED_AT]
        first = self._run_index[lead[0].first_run]
        by_config: dict[str, list[int]] = collections.defaultdict(list)
        own: list[int] = []
        for each in lead:
            configs = self._tracks[replace(each.cell, config=""), each.machine]
            own += configs[each.cell.config]
            for config, tracks in configs.items():
                by_config[config] += tracks
        others = sorted(by_config.keys() - {each.cell.config for each in regressions})
        still = [config for config in others if self._is_still(by_config[config], lead, first)]
        notes = [self._sides(own, first), self._breaks(own, first)] if lead[0].aspect is SPEED else []
        notes.append(lead[0].reason * (lead[0].aspect is not STATUS))
        if still:
            verb = "did not fail" if lead[0].aspect is STATUS else "did not move"
            notes.append(f"The config{'s' * (len(still) > 1)} {listed(still, 6)} {verb}.")
        return list(filter(None, notes))
