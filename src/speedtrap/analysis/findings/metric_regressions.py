"""Regressions of metrics: the steps that are for the worse, until they are undone; and drift.

Like the steps, a confirmed regression keeps its runs and its first size whatever comes later.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from speedtrap.analysis.detect.change_points import Circumstances, Course, Detection, Spread, detect, spread_of
from speedtrap.analysis.detect.series_batches import batches, value_of
from speedtrap.analysis.detect.tracker import LARGE, PERSISTS, PLAIN_NOISES, SETTLES, SIZE, DetectedStep
from speedtrap.analysis.regressions import LEAST_TOLD, Regression, together, worse_sides
from speedtrap.core.cell import WALL_CLOCK
from speedtrap.core.metrics import describe
from speedtrap.store.history import Floats, History, Ints, Mask, last_true

RECOVERED, EDITED = "it is back at its earlier level", "the workload was edited"
OTHER_CORES = "compiles now have another number of cores"
_MOST = 0.7


def _thresholds(history: History) -> Floats:
    return np.array([describe(name).aspect.threshold for name in history.metrics])


def _versions_of(history: History) -> Callable[[slice], Ints] | None:
    return history.series_versions if history.has_versions else None


def spread_in(history: History) -> Spread:
    """That part of `detect_in`."""
    parts = batches(history.values, _versions_of(history))
    return spread_of(history.values, _thresholds(history)[history.metric_of], parts)


def detect_in(history: History) -> Detection:
    thresholds = _thresholds(history)
    # A busy machine slows everything at once, so many times rising together say less than many ratios or counts.
    telling = np.log1p(thresholds) * [LARGE**2 if name in WALL_CLOCK else 1 for name in history.metrics]

    def are_shared(rows: Ints, runs: Ints, sizes: Floats) -> Mask:
        metrics = history.metric_of[rows]
        if (shared := np.abs(sizes) >= telling[metrics]).any():
            kinds = 2 * metrics + (sizes > 0)
            shared[shared] = together(history, history.track_of[rows[shared]], runs[shared], kinds[shared])
        return np.asarray(shared)

    order = {run.name: index for index, run in enumerate(history.runs)}
    disturbed: dict[int, list[int]] = {}
    for (track, run), metrics in history.disturbed.items():
        for metric in metrics if run in order else ():
            disturbed.setdefault(history.row(track, metric), []).append(order[run])
    known = Circumstances(_versions_of(history), are_shared, disturbed)
    return detect(history.values, history.metric_of, thresholds, known)


@dataclass
class _Loss:
    """Levels are logarithms, and places count the series' points."""

    step: DetectedStep
    before: float
    worst: float
    after: float
    is_drift: bool = False
    ended: tuple[int, int] | None = None
    """The first place that was back, and the one that showed it."""
    left: float | None = None
    """Its level when a later loss began. What lies beyond that is the later one's."""

    def meet(self, step: DetectedStep, threshold: float) -> None:
        """A later step may undo it, or a part of it. What is left counts unless it is too slight to tell."""
        assert step.confirmed is not None
        whole = self.worst - self.before
        slack = min(abs(whole) / 2, max(min(SIZE, threshold), PLAIN_NOISES * step.noise))
        for place, level in filter(None, [(step.confirmed, step.first_after), step.reviewed]):
            if (level - self.before) / whole * abs(whole) <= slack:
                self.ended, self.after = (step.start, place), self.worst
                return
        most = self.worst if self.left is None else self.left
        self.after = step.after if (step.after - self.before) / whole < _MOST * (most - self.before) / whole else most


def _losses(steps: list[DetectedStep], side: float, threshold: float) -> list[_Loss]:
    losses: list[_Loss] = []
    open_losses: list[_Loss] = []
    # Whether the step before undid a loss, and whether it undid a part of one.
    previous, latest, was_recovery, was_relief = None, None, False, False
    for step in steps:
        before, going_on, latest = step.before, latest, None
        lasted = step.start - (previous.start if previous else 0)
        follows_brief_gain = previous and previous.size * side < 0 and (step.is_return or lasted <= SETTLES)
        if previous and follows_brief_gain and not was_recovery and not (was_relief and lasted >= PERSISTS):
            # While something is broken another figure may look better. What follows is compared with the level before.
            before = previous.before
        is_loss = step.size * side > 0
        if before != step.before:
            is_loss &= not step.is_return and (step.first_after - before) * side > max(
                threshold / 2, PLAIN_NOISES * step.noise
            )
        levels = [loss.after for loss in open_losses]
        if step.confirmed is not None:
            if step.is_return and going_on and going_on.step is previous:
                going_on.ended = step.start, step.confirmed
            for loss in open_losses:
                if is_loss and loss is not going_on:
                    loss.left = loss.after
                if not loss.ended:
                    loss.meet(step, threshold)
        was_relief = levels != [loss.after for loss in open_losses]
        if is_loss:
            latest = _go_on(going_on, step) or _Loss(step, before, step.after, step.after)
            if latest is not going_on:
                losses.append(latest)
                open_losses.append(latest)
        was_recovery = any(loss.ended for loss in open_losses)
        previous, open_losses = step, [loss for loss in open_losses if not loss.ended]
    return losses


def _go_on(loss: _Loss | None, step: DetectedStep) -> _Loss | None:
    """The loss that this step continues: a slope is one, and so are slight steps in a row."""
    if not loss or step.confirmed is None:
        return None
    was_slight = abs(loss.step.first_after - loss.before) < SIZE
    if not step.is_gradual and not ((was_slight or loss.is_drift) and abs(step.size) < SIZE):
        return None
    if max(abs(level - loss.before) for level in (loss.step.first_after, loss.after)) < LEAST_TOLD:
        # It was too slight for a finding, so the sum is told afresh.
        return _Loss(step, loss.before, step.after, step.after, is_drift=True)
    loss.worst, loss.after, loss.is_drift = step.after, step.after, True
    return loss


def end_if_edited(change: Regression, history: History, track: int, run: int) -> None:
    """Once this run's version of the workload has stayed away. A night or two at another batch size may be a trial."""
    if not history.has_versions:
        return
    planned = np.flatnonzero(history.planned[track])
    then, each = (history.series_version(change.metric, track, runs) for runs in (run, planned))
    later = planned[np.flatnonzero(each == then)[-1] + 1 :]
    if len(later) >= (needed := PERSISTS if change.confirmed else 1):
        change.resolved_run, change.closed_run = (history.runs[later[at]].name for at in (0, needed - 1))
        is_edited = history.version(track, run) != history.version(track, later[0])
        change.resolution = EDITED if is_edited else OTHER_CORES


def _regressions(history: History, detection: Detection, course: Course, side: float) -> Iterator[Regression]:
    row, runs, number = course.row, course.runs, int(history.track_of[course.row])
    track, metric = history.tracks[number], history.metrics[history.metric_of[row]]
    for loss in _losses(course.steps, side, math.log1p(detection.threshold[row])):
        step = loss.step
        base, first = (history.runs[runs[place]].name for place in (step.start - 1, step.start))
        ends = value_of(loss.before), value_of(loss.after)
        found = Regression(track.cell, track.machine, metric, *ends, base, first, step.confirmed is not None)
        found.smallest_change, found.is_drift = float(detection.smallest_change[row]), loss.is_drift
        if metric in history.disturbed.get((number, first), ()):
            found.reason = "The machine was busy when this was measured."
        if step.confirmed is not None:
            found.confirmed_run, found.confirmed_after = (
                history.runs[runs[step.confirmed]].name,
                value_of(step.first_after),
            )
        if loss.ended:
            found.resolved_run, found.closed_run = (history.runs[runs[place]].name for place in loss.ended)
            found.resolution = RECOVERED
        else:
            end_if_edited(found, history, number, runs[0])
        if found.confirmed or not found.resolved_run:
            yield found


def metric_regressions(history: History, detection: Detection) -> Iterator[Regression]:
    """All that were ever confirmed, and the suspects of the latest runs."""
    sides = worse_sides(history)
    for course in detection.courses:
        yield from _regressions(history, detection, course, sides.item(course.row))


def drift_from(history: History, detection: Detection, pinned: int) -> Iterator[Regression]:
    """Series whose latest points are all worse than those up to the pinned run, with no one step to account for it."""
    if len(history.runs) - pinned <= SETTLES:
        return
    sides, values = worse_sides(history), history.values
    if history.has_versions:
        versions, last = history.series_versions(), last_true(history.planned)[history.track_of, -1:]
        values = np.where(versions == np.take_along_axis(versions, last, 1), values, np.nan)
    then, now = (np.sort(_last_points(part * sides[:, None])) for part in np.split(values, [pinned + 1], axis=1))
    counts = np.isfinite(then).sum(axis=1)
    before = then[np.arange(len(then)), np.maximum(counts - 1, 0) // 2] * sides
    after = now[:, SETTLES // 2] * sides
    with np.errstate(all="ignore"):
        size = np.log(after / before) * sides
    largest_step = np.zeros(len(sides))
    for course in detection.courses:
        steps = (step for step in course.steps if course.runs[step.start] > pinned)
        largest_step[course.row] = max(
            [largest_step[course.row], *((step.after - step.before) * sides[course.row] for step in steps)]
        )
    least = np.log1p(detection.level_limit)
    is_clear = np.isfinite(now[:, -1]) & (now[:, 0] > before * sides)
    for row in np.flatnonzero(is_clear & (size >= least) & (largest_step < _MOST * size)):
        track, metric = history.tracks[history.track_of[row]], history.metrics[history.metric_of[row]]
        ends, runs = (float(before[row]), float(after[row])), (history.runs[pinned].name, history.runs[pinned + 1].name)
        is_sure, smallest = bool(counts[row] >= PERSISTS), float(detection.smallest_change[row])
        yield Regression(
            track.cell, track.machine, metric, *ends, *runs, is_sure, smallest_change=smallest, is_drift=True
        )


def _last_points(values: Floats) -> Floats:
    """A few of each row, with NaN where it has fewer."""
    known = np.isfinite(values)
    from_end = known[:, ::-1].cumsum(axis=1, dtype=np.int32)[:, ::-1]
    rows, runs = np.nonzero(known & (from_end <= SETTLES))
    points = np.full((len(values), SETTLES), np.nan)
    points[rows, from_end[rows, runs] - 1] = values[rows, runs]
    return points
