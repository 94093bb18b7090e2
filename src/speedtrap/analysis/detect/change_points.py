"""The detector: it screens all series at once, and has the tracker follow those that moved.

What it confirms in a run depends on no later run, so more runs only ever add to its changes.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from speedtrap.analysis.detect import tracker
from speedtrap.analysis.detect.screen import screen
from speedtrap.analysis.detect.series_batches import Batch, batches
from speedtrap.analysis.detect.tracker import LARGE as LARGE
from speedtrap.analysis.detect.tracker import PERSISTS as PERSISTS
from speedtrap.analysis.detect.tracker import Cue, DetectedStep, Tracker

if TYPE_CHECKING:
    from speedtrap.store.history import Floats, Ints, Mask

LEAST_SIZE = 0.01
UNHEARD_OF = 3
"""Times the largest spike that any series of the kind has had."""
_CUES = list(Cue)


@dataclass(frozen=True)
class Circumstances:
    """What a store knows of its series, beyond their values."""

    versions_of: Callable[[slice], Ints] | None = None
    """Series × run, for these series. The points of each version are a series apart."""
    are_shared: Callable[[Ints, Ints, Floats], Mask] | None = None
    """Of jumps by series, run and size: whether so many came together that they need no waiting."""
    disturbed: Mapping[int, Collection[int]] = field(default_factory=dict)
    """By series, the runs in which the machine was busy."""


@dataclass(frozen=True)
class Course:
    """The steps of one series, or of one version of it."""

    row: int
    runs: list[int]
    """Of its points, by the places that the steps count."""
    steps: list[DetectedStep]


@dataclass(frozen=True)
class Spread:
    """How much each series varies from run to run."""

    points: Ints
    """By series. This and the noise are of its latest version."""
    noise: Floats
    """By series, as a share of its level; NaN if it has no point."""
    smallest_change: Floats
    """By series: the relative change that would be reported within three runs."""
    threshold: Floats
    """By series."""

    @property
    def level_limit(self) -> Floats:
        """By series: how far apart two of its levels must be to differ. Single runs need more."""
        return np.maximum(self.smallest_change, self.threshold / 2)


@dataclass(frozen=True)
class Detection(Spread):
    courses: list[Course]
    """Of the series that have steps, in order."""


class _Search:
    def __init__(self, values: Floats, kinds: Ints, thresholds: Floats, least: Floats, known: Circumstances) -> None:
        self._kinds, self._known, self._limits = kinds, known, np.log1p(thresholds)[kinds]
        self._least = np.log1p(least)[kinds]
        self._series_in_run = np.isfinite(values).sum(axis=0)
        self.batches = list(batches(values, known.versions_of))
        self._screened = [screen(batch, self._least[batch.rows], self._limits[batch.rows]) for batch in self.batches]
        self._unheard_of = np.zeros((len(thresholds), values.shape[1]))
        if any(len(screened.jumps.size) for screened in self._screened):
            self._judge_jumps()

    def _judge_jumps(self) -> None:
        """Only the whole store can tell whether a jump is news."""
        parts = [screened.jumps for screened in self._screened]
        columns = [(part.row, part.run, part.size, part.ends_a_spike) for part in parts]
        rows, runs, signed, spikes = map(np.concatenate, zip(*columns, strict=True))
        sizes = np.abs(signed)
        np.maximum.at(self._unheard_of, (self._kinds[rows[spikes]], runs[spikes]), UNHEARD_OF * sizes[spikes])
        self._unheard_of = np.maximum.accumulate(self._unheard_of, axis=1)
        is_unheard_of = sizes >= np.maximum(LARGE * self._limits[rows], self._unheard_of[self._kinds[rows], runs])
        cues = is_unheard_of * np.int8(Cue.UNHEARD_OF)
        if self._known.are_shared:
            cues[self._known.are_shared(rows, runs, signed)] = Cue.SHARED
        first = 0
        for screened, part in zip(self._screened, parts, strict=True):
            own = cues[first : (first := first + len(part.size))]
            screened.cues[part.at] = np.maximum(screened.cues[part.at], own)

    def _course(self, batch: Batch, index: int, cues: Ints, has_just_moved: bool) -> Course:
        row, count = batch.rows.item(index), batch.counts.item(index)
        runs, busy = batch.runs[index, :count], self._known.disturbed.get(row)
        follower = Tracker(
            batch.logs[index, :count].tolist(),
            self._limits.item(row),
            self._least.item(row),
            self._series_in_run[runs].data,
            self._unheard_of[self._kinds[row]][runs].data,
            set(np.flatnonzero(np.isin(runs, list(busy))).tolist()) if busy else (),
        )
        places = cues[:count].nonzero()[0]
        by_place = dict(zip(places.tolist(), map(_CUES.__getitem__, cues[places].tolist()), strict=True))
        steps = follower.follow(by_place, has_just_moved)
        return Course(row, runs.tolist() if steps else [], steps)

    def courses(self) -> Iterator[Course]:
        for batch, screened in zip(self.batches, self._screened, strict=True):
            for index in (screened.cues.any(axis=1) | screened.has_just_moved).nonzero()[0].tolist():
                course = self._course(batch, index, screened.cues[index], screened.has_just_moved[index])
                if course.steps:
                    yield course


def steps_of(values: Floats, threshold: float, least_size: float) -> Course | None:
    """What `detect` finds in a store that holds this series alone."""
    search = _Search(values[None], np.zeros(1, np.intp), np.array([threshold]), np.array([least_size]), Circumstances())
    return next(search.courses(), None)


def _spread(batch: Batch, limits: Floats) -> tuple[Floats, Floats]:
    """Of each row's last points: the noise as the tracker has it, and the least step that would stand out."""
    places = np.maximum(batch.counts[:, None] - np.arange(min(tracker.REACH + 1, batch.logs.shape[1]), 0, -1), 0)
    gaps = np.sort(np.abs(np.diff(np.take_along_axis(batch.logs, places, 1))))
    counts = np.minimum(batch.counts - 1, gaps.shape[1])
    # A short row was filled up with gaps of zero.
    middle, upper = (gaps[np.arange(len(gaps)), -1 - counts // share] for share in (2, 4))
    floor = np.maximum(tracker.noise_floor(limits, batch.counts), tracker.LEAST_NOISE)
    noise = np.maximum(np.where(counts > 1, middle, 0) / tracker.GAP_IN_NOISES, floor)
    return noise, np.where(batch.counts > PERSISTS, np.maximum(tracker.PLAIN_NOISES * noise, upper), limits)


def spread_of(values: Floats, thresholds: Floats, parts: Iterable[Batch]) -> Spread:
    """From the `batches` of these values, with a threshold for each series. Much quicker than `detect`."""
    limits, points = np.log1p(thresholds), np.array(np.isfinite(values).any(axis=1), np.intp)
    noise, smallest = np.where(points, [limits / tracker.PLAIN_NOISES, limits], np.nan)
    for batch in parts:
        rows = batch.rows[batch.is_latest]
        points[rows] = batch.counts[batch.is_latest]
        noise[rows], smallest[rows] = (part[batch.is_latest] for part in _spread(batch, limits[batch.rows]))
    return Spread(points, noise, np.maximum(np.expm1(smallest), np.minimum(thresholds, LEAST_SIZE)), thresholds)


def detect(values: Floats, kinds: Ints, thresholds: Floats, known: Circumstances | None = None) -> Detection:
    """For a grid of series × run, with NaN for gaps. Each series is of a kind, such as its metric, with a threshold."""
    search = _Search(values, kinds, thresholds, np.minimum(thresholds, LEAST_SIZE), known or Circumstances())
    courses = sorted(search.courses(), key=lambda course: (course.row, course.runs[0]))
    return Detection(**vars(spread_of(values, thresholds[kinds], search.batches)), courses=courses)
