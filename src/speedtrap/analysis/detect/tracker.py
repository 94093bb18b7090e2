"""Follows one series point by point, and decides when it has left its level. No step is ever taken back.

All sizes are of logarithms, so 0.02 is 2%. "Noise" is a standard deviation, estimated from a median. What each
constant does to the scores is in docs/method/detection.md.
"""

from __future__ import annotations

import enum
import math
from bisect import bisect_left, bisect_right
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from operator import sub
from typing import Any

from speedtrap.analysis.detect.noise_model import chance_of_strays

SIZE, NOISES = 0.018, 1.5
"""A step must be this large, in both measures."""
PLAIN_NOISES = 3.5
"""A slighter one counts if it is this large."""
SIZE_DOUBT = 0.5
"""Standard errors by which it must pass that. It is measured again each night, and would otherwise pass by luck."""
LARGE = 2.5
"""A change of this many thresholds may be confirmed, or undone, by one point."""
PERSISTS, SETTLES, REVIEW = 3, 5, 8
"""The points that a sizeable step needs, that any other does, and that a slight one does."""
SIZEABLE, HUGE = 0.08, 0.4
ODDS, THIRD_NIGHT_ODDS, SUSPECT_ODDS = 0.0002, 0.01, 0.5
"""False alarms to expect in a run, over all its series. One on a third night is gone the next, so it costs less."""
OPENING_ODDS = 0.05
"""Likewise for a step just after a series' first points, which has this one chance to mislead."""
SERIES_PER_POINT = 2
"""A long series has had many chances to mislead, so even alone it counts as this many for each of its points."""
NEAR = 0.85
"""An earlier point is a precedent if it came this near."""
WILDEST = 40
"""Beyond so many times the noise, a stray that is larger may raise more doubt, but confirms no sooner."""
CLEAR_NOISES = 12
"""A jump this large is no part of a slope, and needs shorter odds if it cleanly follows a series' first few points."""
SPARED = 5
"""One new point in so many may fall short."""
SLOPE_LEEWAY = 4
"""In noises. A step's start was picked to fit, so two levels fit a slope somewhat better than they should."""
ALARM = 3.5
"""The cumulative sum at which a step is worth weighing. It only saves time."""
REACH, MEMORY = 64, 200
"""How many points back a step may begin, and how many of a level are kept."""
LEAST_NOISE = 0.0004
"""Figures that repeat exactly still need a scale, and a change in the fourth digit is no news."""
GAP_IN_NOISES = 0.954
"""The median difference between neighbours, for a bell curve."""


class Cue(enum.IntEnum):
    """Why a point is worth a look."""

    NONE = 0
    OFF = 1
    DRIFTED = 2
    UNHEARD_OF = 3
    """A large jump, far beyond any spike in the store."""
    SHARED = 4
    """A jump that many series made in this run."""


@dataclass
class DetectedStep:
    """Places count a series' points, and levels are logarithms."""

    start: int
    before: float
    first_after: float
    noise: float
    confirmed: int | None = None
    after: float = math.nan
    """Over all the points of the new level. It alone changes as more come."""
    reviewed: tuple[int, float] | None = None
    """The place at which the new level was measured again, and what it was then."""
    is_gradual: bool = False
    """It goes on from the step before, and a slope fits their points better."""
    is_return: bool = False
    """It undoes the step before, which did not hold."""

    @property
    def size(self) -> float:
        return self.first_after - self.before


def median(ordered: Sequence[float]) -> float:
    low, high = ordered[(len(ordered) - 1) // 2], ordered[len(ordered) // 2]
    # Between zero and any other figure, logarithms have no middle.
    return (low + high) / 2 if high - low < 20 else high


def noise_floor(threshold: Any, points: Any) -> Any:
    """With two points the threshold alone decides, and each further one says more. For numbers or arrays of them."""
    return threshold / PLAIN_NOISES * (2 / points) ** 1.5


@dataclass
class Tracker:
    points: list[float]
    threshold: float
    least: float
    series_in_run: Sequence[int]
    unheard_of: Sequence[float]
    """Like `series_in_run`, by place: the least size that no spike in the store had come near."""
    disturbed: Container[int]
    """The places that were measured on a busy machine."""

    def __post_init__(self) -> None:
        self._steps: list[DetectedStep] = []
        self._size, self._noise = max(min(SIZE, self.threshold), self.least), LEAST_NOISE
        # Where the present level began, and the sorted distances of the points before that from their own levels.
        self._first = 0
        self._residuals: list[float] = []
        self._before_last_step = self._first, self._residuals
        self._sorted_until, self._sorted = -1, self._residuals

    def _level_until(self, end: int) -> list[float]:
        if end != self._sorted_until:
            self._sorted_until, self._sorted = end, sorted(self.points[max(self._first, end - MEMORY) : end])
        return self._sorted

    def _measure_noise(self, now: int) -> None:
        """Differences between neighbours are blind to steps."""
        recent = self.points[max(now - REACH, 0) : now + 1]
        gaps = sorted(map(abs, map(sub, recent[1:], recent)))
        own = gaps[(len(gaps) - 1) // 2] / GAP_IN_NOISES if now > 1 else 0
        self._noise = max(own, LEAST_NOISE, noise_floor(self.threshold, now + 1))

    def _locate(self, now: int, before: float, after: float) -> int:
        """The start that puts most points on the right side of the middle between two levels."""
        points, middle, half = self.points, (before + after) / 2, (after - before) / 2
        votes, most, start = 0.0, -math.inf, now
        for place in range(now, max(self._steps[-1].start if self._steps else 0, now - REACH), -1):
            vote = (points[place] - middle) / half
            votes += 1 if vote > 1 else -1 if vote < -1 else vote
            if votes > most:
                most, start = votes, place
            elif votes < most - PERSISTS:
                break
        return start

    def _chance(self, strays: list[float], usual: list[float], level: float, side: int, wildest: float) -> float:
        """That noise alone puts points as far from `level` as these, going by how often it has. Both are sorted."""
        residuals, count, chance = self._residuals, len(strays), 1.0
        # The residuals are from other levels, and this one is known only so well.
        doubt = self._noise / math.sqrt(len(usual))
        for spared in {0, count // SPARED}:
            if (line := NEAR * side * (strays[spared if side > 0 else -1 - spared] - level)) <= 0:
                continue
            known = len(usual) + len(residuals)
            if side > 0:
                precedents = known - bisect_left(usual, level + line) - bisect_left(residuals, line - doubt)
            else:
                precedents = bisect_right(usual, level - line) + bisect_right(residuals, doubt - line)
            noises = min(line / self._noise, wildest)
            chance = min(chance, chance_of_strays(count - spared, count, precedents, known, noises))
        return chance

    def _weigh(self, start: int, now: int, side: int, wildest: float = math.inf) -> tuple[DetectedStep, float] | None:
        """A step with its chance, if it is large enough to tell."""
        old, new, noise = self._level_until(start), sorted(self.points[start : now + 1]), self._noise
        before, after = median(old), median(new)
        least = min(max(self._size, NOISES * noise), max(self.least, PLAIN_NOISES * noise))
        if side * (after - before) < least + SIZE_DOUBT * noise * math.sqrt(1 / len(old) + 1 / len(new)):
            return None
        chance = self._chance(new, old, before, side, wildest)
        if len(old) < len(new):
            # The fewer points may be the strays, however many follow them.
            chance = max(chance, self._chance(old, new, after, -side, wildest))
        return DetectedStep(start, before, after, noise), chance

    def _is_clear_from_the_start(self, step: DetectedStep, now: int) -> bool:
        """So few old points never give long odds, however many follow. One alone may always have been a stray."""
        size = abs(step.size)
        if not 1 < step.start < SETTLES or not max(self.threshold, CLEAR_NOISES * step.noise) <= size < HUGE:
            return False
        old, new = self.points[: step.start], self.points[step.start : now + 1]
        return max(max(old) - min(old), max(new) - min(new)) < size / 4

    def _is_sure(self, step: DetectedStep, chance: float, now: int, cue: Cue) -> bool:
        count, size = now + 1 - step.start, abs(step.size)
        is_unheard_of = cue is Cue.UNHEARD_OF and size >= self.unheard_of[now]
        alarms = chance * max(self.series_in_run[now], SERIES_PER_POINT * min(now, MEMORY))
        if count >= SETTLES:
            is_unlikely = alarms <= ODDS and (count >= REVIEW or size >= self._size)
            is_unlikely |= alarms <= OPENING_ODDS and self._is_clear_from_the_start(step, now)
            return is_unlikely or is_unheard_of or cue is Cue.SHARED
        if step.start in self.disturbed:
            return False
        if (is_unheard_of and step.start >= PERSISTS) or (cue is Cue.SHARED and size >= self.threshold):
            return True
        # Huge spikes come back at just the same height, so three in a row say less.
        odds = THIRD_NIGHT_ODDS if count == PERSISTS and size < HUGE else ODDS
        return count >= PERSISTS and size >= min(SIZEABLE, self.threshold) and alarms <= odds

    def _step(self, since: int, now: int, level: float, side: int, cue: Cue) -> DetectedStep | None:
        """The points have leant to one side since `since`, where they had this cue."""
        guess = median(sorted(self.points[(since + now + 1) // 2 : now + 1]))
        if side * (guess - level) <= 0:
            return None
        start = self._locate(now, level, guess)
        if start != since or cue < Cue.UNHEARD_OF:
            cue = Cue.NONE
            is_small = abs(guess - level) < min(SIZEABLE, self.threshold) / 2
            if now + 1 - start < (SETTLES if is_small else PERSISTS):
                return None
        weighed = self._weigh(start, now, side, WILDEST)
        return weighed[0] if weighed and self._is_sure(*weighed, now, cue) else None

    def _return(self, last: DetectedStep, now: int) -> DetectedStep | None:
        """Going back is one guess rather than one of thousands, so while a step is new it needs less evidence."""
        assert last.confirmed is not None
        band = max(min(self.threshold, abs(last.size) / 5), PLAIN_NOISES * self._noise)
        if now == last.confirmed + REVIEW:
            # Unlike the points that confirmed it, these were not picked for lying far out.
            fresh = median(sorted(self.points[last.confirmed + 1 : now + 1]))
            last.reviewed = now, fresh
            if last.is_return or (fresh - last.before) / last.size > 1 / 3:
                return None
        else:
            count = 1 if abs(last.size) >= LARGE * self.threshold or now - last.start == PERSISTS else 2
            near = min(abs(last.size) / 2 - self._noise / 2, band)
            is_back = abs(self.points[now] - last.before) < near > abs(self.points[now + 1 - count] - last.before)
            if last.is_return or not is_back or now + 1 - count - last.start >= REVIEW:
                return None
        start = self._locate(now, last.first_after, last.before)
        after = median(sorted(self.points[start : now + 1]))
        step = DetectedStep(start, median(self._level_until(start)), after, self._noise, is_return=True)
        return step if abs(after - last.before) < band and step.size * last.size < 0 else None

    def _goes_on(self, step: DetectedStep, now: int) -> bool:
        """Whether it is more of the last step: a slope fits their points about as well as two levels do."""
        if not self._steps or step.size * (last := self._steps[-1]).size < 0:
            return False
        jump = self.points[last.start] - self.points[last.start - 1]
        if not last.is_gradual and jump / last.size > 2 / 3 and abs(jump) > CLEAR_NOISES * last.noise:
            # It came overnight, so a slope that follows has another cause.
            return False
        first = max(last.start, step.start - MEMORY)
        points, middle = self.points[first : now + 1], (step.start - 1 - first) / 2
        slope, levels = 2 * step.size / len(points), [step.before] * (step.start - first)
        levels += [step.first_after] * (len(points) - len(levels))
        line = (step.before + slope * (place - middle) for place in range(len(points)))
        worse_by = sum(map(abs, map(sub, points, line))) - sum(map(abs, map(sub, points, levels)))
        return bool(worse_by < (2 if last.is_gradual else 1) * SLOPE_LEEWAY * self._noise)

    def _take(self, step: DetectedStep, now: int) -> None:
        step.confirmed, step.is_gradual = now, self._goes_on(step, now)
        if self._steps:
            self._steps[-1].after = step.before
        if step.is_return:
            # The old level goes on, and the points that left it are precedents.
            self._first, self._residuals = self._before_last_step
        else:
            self._before_last_step = self._first, self._residuals
            kept = self._residuals[:: 1 + len(self._residuals) // MEMORY]
            self._residuals = sorted([point - step.before for point in self._level_until(step.start)] + kept)
            self._first = step.start
        self._steps.append(step)
        self._sorted_until = -1

    def _watch(self, woken: int, cues: Mapping[int, Cue]) -> int:
        """From a cue to the place returned, where all is quiet. A cumulative sum on each side says when to weigh."""
        points, last = self.points, self._steps[-1] if self._steps else None
        self._measure_noise(woken)
        back = {Cue.OFF: REACH // 5, Cue.DRIFTED: REACH // 2}.get(cues[woken], 0)
        level = median(self._level_until(max(woken - back, (self._first + woken + 1) // 2)))
        unit = max(self._noise, min(self._size, max(self.least, PLAIN_NOISES * self._noise)) / 2)
        up = down = 0.0
        up_since = down_since = first = max(woken - back, last.start + 1 if last else 1)
        reviewed = young_until = -1
        for now in range(first, len(points)):
            off = (points[now] - level) / unit
            off = 3 if off > 3 else -3 if off < -3 else off
            if now in cues and cues[now] >= Cue.UNHEARD_OF:
                if off > 0:
                    up, up_since = ALARM, now
                else:
                    down, down_since = ALARM, now
            if (up := up + off - 1) <= 0:
                up, up_since = 0, now + 1
            if (down := down - off - 1) <= 0:
                down, down_since = 0, now + 1
            if now < woken:
                continue
            step = self._return(last, now) if last and (now == reviewed or (now < reviewed and off * off > 1)) else None
            side, since, total = (1, up_since, up) if off > 0 else (-1, down_since, down)
            if not step and total >= ALARM and side * off > 1:
                if now < REACH // 2:
                    self._measure_noise(now)
                step = self._step(since, now, level, side, cues.get(since, Cue.NONE))
                if not step and now - since > min(REACH, 3 * (since - self._first) + SETTLES):
                    return now
            if step:
                self._take(step, now)
                # A return may leave a part of the step, which is then a change from the old level.
                last, level = step, last.before if last and step.is_return else step.first_after
                # The screen is half blind while the last step is in its window.
                reviewed, young_until = now + REVIEW, now + 2 * REVIEW
                up, down, up_since, down_since = 0, 0, now + 1, now + 1
            elif up < 1 and down < 1 and now >= young_until:
                return now
        return len(points)

    def _suspect(self) -> DetectedStep | None:
        """The likeliest step among the last few points, if it is worth a doubt. No later verdict depends on it."""
        now = len(self.points) - 1
        starts = range(max(len(self.points) - SETTLES, self._steps[-1].start if self._steps else 0) + 1, now + 1)
        if not starts:
            return None
        self._measure_noise(now)
        level = median(self._level_until(starts[0]))
        if (
            abs(off := self.points[now] - level) < self.least
            or (start := self._locate(now, level, level + off)) < starts[0]
        ):
            return None
        if not (weighed := self._weigh(start, now, 1 if off > 0 else -1)):
            return None
        step, chance = weighed
        if start < SETTLES:
            return step if abs(step.size) >= self.threshold else None
        is_plain = abs(step.size) >= PLAIN_NOISES * self._noise and not self._goes_on(step, now)
        return step if is_plain and chance * self.series_in_run[now] <= SUSPECT_ODDS else None

    def follow(self, cues: Mapping[int, Cue], has_just_moved: bool) -> list[DetectedStep]:
        """The confirmed steps, and last of all perhaps a suspect. `cues` are by place, in order."""
        seen = 0
        for place in cues:
            if place > seen:
                seen = self._watch(place, cues)
        suspect = self._suspect() if has_just_moved else None
        if self._steps:
            last, end = self._steps[-1], suspect.start if suspect else len(self.points)
            # On a slope, only the latest points say where the series is.
            first = max(last.start, end - (REVIEW if last.is_gradual else MEMORY))
            last.after = median(sorted(self.points[first:end]))
        if not suspect:
            return self._steps
        suspect.after = suspect.first_after
        return [*self._steps, suspect]
