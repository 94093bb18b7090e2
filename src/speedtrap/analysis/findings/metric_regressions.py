"""Regressions of metrics: the shifts that are for the worse, until they are undone; and drift."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator

import numpy as np

from speedtrap.analysis.detect.change_points import LARGE, Detection, Shifts
from speedtrap.analysis.detect.segments import SHORTEST_STRETCH
from speedtrap.analysis.regressions import Regression, cell_keys, together, worse_sides
from speedtrap.core.cell import WALL_CLOCK
from speedtrap.store.history import Floats, History, Ints, Mask, last_true

_MOST = 0.7
# A small or doubtful change that so many points could not confirm is let go.
_SUSPECT_POINTS = 12


def _replaced_at(history: History) -> Ints:
    """By track: the run from which only other versions of its workload were measured, or the run count."""
    count = len(history.runs)
    last = np.where(history.planned.any(axis=1), count - history.planned[:, ::-1].argmax(axis=1), 0)
    replaced, first = np.full(len(last), count), 0
    for _, versions in itertools.groupby(cell_keys(history)):
        end = first + len(list(versions))
        for track in range(first, end) if end - first > 1 else ():
            if len(later := np.flatnonzero(history.planned[first:end, last[track] :].any(axis=0))):
                replaced[track] = last[track] + later[0]
        first = end
    return replaced


def _distance(before: Floats, after: Floats) -> Floats:
    """The logarithm of their ratio, or where that has no meaning their difference."""
    with np.errstate(all="ignore"):
        return np.where((before > 0) & (after > 0), np.log(after / before), after - before)


def _as_drifts(shifts: Shifts, limits: Floats, count: int) -> tuple[Shifts, Mask]:
    """A slope is cut into small steps, at places that move from night to night. This makes each slope one shift."""
    lasting = np.flatnonzero(shifts.is_step | (shifts.end == count))
    steps = shifts[lasting]
    is_small, is_soft = np.abs(steps.size) < limits[steps.row], steps.is_step & ~steps.is_sudden
    goes_on = np.zeros(len(lasting), bool)
    goes_on[1:] = (np.diff(steps.row) == 0) & (steps.size[1:] * steps.size[:-1] > 0) & is_small[1:] & is_small[:-1]
    goes_on[1:] &= is_soft[1:] | is_soft[:-1]
    first = np.flatnonzero(~goes_on)
    last, merged = np.append(first, len(lasting))[1:] - 1, shifts[np.arange(len(shifts.row))]
    merged.after[lasting[first]] = steps.after[last]
    for name in ("size", "suspected", "confirmed") if len(first) else ():
        getattr(merged, name)[lasting[first]] = np.add.reduceat(getattr(steps, name), first)
    is_long = steps.end[last] - steps.start[first] > _SUSPECT_POINTS
    is_drift, kept = np.zeros(len(shifts.row), bool), np.ones(len(shifts.row), bool)
    is_drift[lasting[first]], kept[lasting[goes_on]] = (last > first) & is_long, False
    return merged[kept], is_drift[kept]


def _recoveries(shifts: Shifts, slack: Floats, count: int) -> tuple[Ints, Floats]:
    """The run at which each shift was undone, or the run count; and its level, if it has only partly come back.

    A step is undone by a later level, never by a spike, and only when no more than its series' `slack` is left.
    """
    ends, levels = np.where(shifts.is_step, count, shifts.end), shifts.after.copy()
    lasting = np.flatnonzero(shifts.is_step | ((shifts.end == count) & shifts.suspected))
    first = np.flatnonzero(shifts.is_step[lasting])
    for distance in itertools.count(1):
        first = first[first + distance < len(lasting)]
        if not len(first := first[shifts.row[lasting[first]] == shifts.row[lasting[first + distance]]]):
            break
        step, later = lasting[first], lasting[first + distance]
        whole = _distance(shifts.before[step], shifts.after[step])
        left = _distance(shifts.before[step], shifts.after[later]) * np.sign(whole)
        back = left <= np.minimum((1 - _MOST) * np.abs(whole), slack[shifts.row[step]])
        ends[step[back]] = shifts.start[later[back]]
        levels[step] = np.where(~back & (left < _MOST * np.abs(whole)), shifts.after[later], shifts.after[step])
        first = first[~back]
    return ends, levels


def _past_brief_gains(shifts: Shifts, slack: Floats) -> Shifts:
    """While something is broken another figure may look better. What follows is compared with the level before."""
    previous = np.concatenate([[-1], last_true(shifts.is_step[None])[0]])[:-1]
    gain = shifts[previous]
    lasted = gain.points - np.where(shifts.is_step, 0, shifts.points)
    follows = (previous >= 0) & (gain.row == shifts.row) & (lasted <= SHORTEST_STRETCH) & (gain.size * shifts.size < 0)
    before, size = np.where(follows, gain.before, shifts.before), shifts.size + follows * gain.size
    is_loss = ~follows | (size * np.sign(shifts.size) > slack[shifts.row])
    return dataclasses.replace(shifts, before=before, size=size, suspected=shifts.suspected & is_loss)


def _confirmed(history: History, shifts: Shifts, sizes: Floats) -> Mask:
    """By their own series, or by the many that show the same. `sizes` are in thresholds."""
    tracks, metrics, confirmed = history.track_of[shifts.row], history.metric_of[shifts.row], shifts.confirmed.copy()
    is_telling = sizes >= np.array([LARGE**2 if name in WALL_CLOCK else 1 for name in history.metrics])[metrics]
    for chosen in (is_telling, shifts.is_step & (shifts.points >= SHORTEST_STRETCH)):
        confirmed[chosen] |= together(history, tracks[chosen], shifts.start[chosen], metrics[chosen])
    return confirmed


def metric_regressions(history: History, detection: Detection) -> Iterator[Regression]:
    count, limits, smallest = len(history.runs), np.log1p(detection.threshold), detection.smallest_change
    shifts, is_drift = _as_drifts(detection.shifts, limits, count)
    ends, levels = _recoveries(shifts, np.maximum(limits, np.log1p(smallest)), count)
    ends = np.minimum(ends, _replaced_at(history)[history.track_of[shifts.row]])
    shifts = _past_brief_gains(shifts, np.maximum(limits / 2, np.log1p(smallest)))
    worse = shifts.suspected & (shifts.size * worse_sides(history)[shifts.row] > 0)
    shifts, is_drift, ends, levels = shifts[worse], is_drift[worse], ends[worse], levels[worse]
    sizes = np.abs(shifts.size) / limits[shifts.row]
    confirmed, is_fresh = _confirmed(history, shifts, sizes), shifts.points <= _SUSPECT_POINTS
    is_worth_doubt = np.where(is_fresh, (sizes >= 1) | shifts.is_plain, sizes >= np.where(shifts.is_plain, 1, LARGE))
    names = [*(run.name for run in history.runs), ""]
    for at in np.flatnonzero(confirmed | ((ends == count) & is_worth_doubt)).tolist():
        row, level = shifts.row[at], levels[at] if ends[at] == count else shifts.after[at]
        track, metric = history.tracks[history.track_of[row]], history.metrics[history.metric_of[row]]
        was_busy = metric in history.disturbed.get((history.track_of[row], names[shifts.start[at]]), ())
        is_doubtful = was_busy and shifts.points[at] < SHORTEST_STRETCH
        if is_doubtful and ends[at] < count:
            continue
        yield Regression(
            track.cell,
            track.machine,
            metric,
            float(f"{shifts.before[at]:.7g}"),
            float(f"{level:.7g}"),
            names[shifts.base[at]],
            names[shifts.start[at]],
            bool(confirmed[at]) and not is_doubtful,
            names[ends[at]],
            "The machine was busy when this was measured." if was_busy else "",
            smallest_change=float(smallest[row]),
            is_drift=bool(is_drift[at]),
        )


def drift_from(history: History, detection: Detection, pinned: int) -> Iterator[Regression]:
    """Series whose latest points are all worse than those up to the pinned run, with no one step to account for it."""
    if len(history.runs) - pinned <= SHORTEST_STRETCH:
        return
    sides, shifts = worse_sides(history), detection.shifts
    then, now = (
        np.sort(_last_points(part * sides[:, None])) for part in np.split(history.values, [pinned + 1], axis=1)
    )
    counts = np.isfinite(then).sum(axis=1)
    before = then[np.arange(len(then)), np.maximum(counts - 1, 0) // 2] * sides
    after = now[:, SHORTEST_STRETCH // 2] * sides
    with np.errstate(all="ignore"):
        size = np.log(after / before) * sides
    largest_step = np.zeros(len(sides))
    steps = shifts[shifts.suspected & (shifts.start > pinned) & (shifts.is_step | (shifts.end == len(history.runs)))]
    np.maximum.at(largest_step, steps.row, steps.size * sides[steps.row])
    least = np.log1p(detection.level_limit)
    is_clear = np.isfinite(now[:, -1]) & (now[:, 0] > before * sides)
    is_current = _replaced_at(history)[history.track_of] == len(history.runs)
    for row in np.flatnonzero(is_clear & is_current & (size >= least) & (largest_step < _MOST * size)):
        track, metric = history.tracks[history.track_of[row]], history.metrics[history.metric_of[row]]
        ends, runs = (float(before[row]), float(after[row])), (history.runs[pinned].name, history.runs[pinned + 1].name)
        is_sure, smallest = bool(counts[row] >= 3), float(detection.smallest_change[row])
        yield Regression(
            track.cell, track.machine, metric, *ends, *runs, is_sure, smallest_change=smallest, is_drift=True
        )


def _last_points(values: Floats) -> Floats:
    """A few of each row, with NaN where it has fewer."""
    known = np.isfinite(values)
    from_end = known[:, ::-1].cumsum(axis=1, dtype=np.int32)[:, ::-1]
    rows, runs = np.nonzero(known & (from_end <= SHORTEST_STRETCH))
    points = np.full((len(values), SHORTEST_STRETCH), np.nan)
    points[rows, from_end[rows, runs] - 1] = values[rows, runs]
    return points
