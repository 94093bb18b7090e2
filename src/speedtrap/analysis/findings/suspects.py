"""Which suspicions are worth a place on the list. One that is left out is still confirmed if it lasts."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

import numpy as np

from speedtrap.analysis import absences
from speedtrap.analysis.detect.change_points import LARGE
from speedtrap.analysis.findings.grouping import Calendar
from speedtrap.analysis.regressions import Regression
from speedtrap.core.groups import grouped
from speedtrap.core.metrics import METRICS, SPEED, STATUS, describe
from speedtrap.store.history import History

_COLLAPSE, _COLLAPSE_NOISES = math.log(2), 3
_RATIOS = {name: metric.own_figure for name, metric in METRICS.items() if metric.own_figure}
_PARTNERS = _RATIOS | {own: ratio for ratio, own in _RATIOS.items()}


def _is_the_compilers(change: Regression, history: History, track: int, base: int, last: int) -> bool:
    """A hiccup of the machine moves a latency and not its speedup; a quick eager run does the reverse."""
    if change.metric.startswith("eager_"):
        return False
    if (row := history.row(track, partner := _PARTNERS.get(change.metric, ""))) < 0:
        return True
    before, after = history.values[row, [base, last]].tolist()
    if not (before > 0 and after > 0) or (change.metric not in _RATIOS and change.thresholds >= LARGE):
        return True
    return bool(describe(partner).is_worse(after, before)) and 2 * abs(math.log(after / before)) > change.size


def without_idle_suspects(history: History, regressions: Iterable[Regression]) -> Iterator[Regression]:
    calendar, parts = Calendar(history), grouped(regressions, lambda change: change.confirmed)
    yield from parts.get(True, ())
    lasting = (change for change in parts.get(True, ()) if change.aspect is SPEED and not change.resolved_run)
    collapses = {(change.cell, change.machine): change.size for change in lasting if change.size > _COLLAPSE}
    for alike in grouped(parts.get(False, ()), lambda change: (change.first_run, change.metric)).values():
        widespread = set(map(id, calendar.widespread(alike)))
        for change in alike:
            (track, last), base = calendar.last_point(change), calendar.order[change.base_run]
            works = history.worked[track, last]
            if (row := history.row(track, change.metric)) >= 0:
                last = int(np.flatnonzero(np.isfinite(history.values[row]))[-1])
            # No run will settle it while its cell fails, or is no longer measured.
            if absences.has_lapsed(history, last, len(history.runs) - 1):
                continue
            if change.aspect is STATUS or (
                works
                # A cell that has collapsed is noisier for it.
                and _COLLAPSE_NOISES * change.size > collapses.get((change.cell, change.machine), 0)
                and (id(change) in widespread or _is_the_compilers(change, history, track, base, last))
            ):
                yield change
