"""The search, over a chain of revisions numbered from the good end to the bad. It only calls what it is given.

Each round compares the ends, locates a step between them, and confirms it on fresh runs. Only a confirmed step is
reported, so a model that is wrong about the noise costs runs, and not a wrong blame.
"""

from __future__ import annotations

import math
import random
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from speedtrap.bisect.search.noise_model import Answer, Array, Contrast, Locator, NoiseModel
from speedtrap.bisect.search.picking import next_inside

# After this many rounds in a row that confirm nothing, the change is taken to be gradual.
_ROUNDS = 6
_SURE = 0.98
_RANGE_DOUBT = 0.001


@dataclass(frozen=True)
class LocatedStep:
    good: int
    bad: int
    """The two are neighbours, unless the revisions between them could not be measured."""
    confirmation: Contrast | None
    """None if the budget ended first."""

    @property
    def size(self) -> float:
        return self.confirmation.size if self.confirmation else 0

    @property
    def margin(self) -> float:
        return self.confirmation.margin if self.confirmation else math.inf

    def slack(self, threshold: float) -> float:
        """How far its size may be from the ends' difference before it is worth looking for another step."""
        return min(max(0.4 * threshold, self.margin), max(0.7 * threshold, 0.2 * self.size))


@dataclass
class SearchResult:
    steps: list[LocatedStep] = field(default_factory=list)
    ends: Contrast | None = None
    """The latest comparison of the whole chain's ends."""
    undone: list[tuple[LocatedStep, LocatedStep]] = field(default_factory=list)
    """Steps that a later one took back, so that they are not why the ends differ."""
    unexplained: bool = False
    """Somewhere two revisions differ, and no step between them held up."""
    budget_spent: bool = False


@dataclass
class Search:
    count: int
    run: Callable[[int], float | None]
    """One run of a revision, built if need be. None if it cannot be measured. `TimeoutError` ends the search."""
    build_cost: Callable[[], float]
    """How many runs a build takes as long as."""
    model: NoiseModel
    run_pair: Callable[[int, int], tuple[float, float] | int] | None = None
    """If given, in place of `run`: two revisions' figures, taken side by side. Or the one that cannot be measured."""
    code_of: Callable[[int], str] | None = None
    """If given, a hash of the code that a revision compiles to, which is cheaper than a run. Empty if not known."""

    def __post_init__(self) -> None:
        self._chain = range(self.count)
        self._latest: dict[int, float] = {}
        self._anchors: dict[int, float] = {}
        self._latest_in_pair: dict[tuple[int, int], float] = {}
        self._reruns: list[tuple[float, float]] = []
        # Seeded, so that a resumed search asks for its runs in the same order.
        self._lot = random.Random(0)
        self._skipped: set[int] = set()
        self._warm_up, self._failed_rounds = False, 0
        self._found = SearchResult()
        self._suspect: LocatedStep | None = None

    def find(self, threshold: float | None = None) -> SearchResult:
        found, threshold = self._found, threshold or self.model.threshold
        try:
            self._explain(self._chain, threshold)
            if self.model.sizes_add_up:
                self._drop_undone(threshold)
        except TimeoutError:
            found.budget_spent = True
        found.steps = _that_matter(self._regressions(), threshold) if self.model.sizes_add_up else self._regressions()
        return found

    def _regressions(self) -> list[LocatedStep]:
        return sorted((step for step in self._found.steps if step.good < step.bad), key=lambda step: step.good)

    def _explain(self, span: range, threshold: float) -> None:
        """Find the steps that make the span's last revision worse than its first."""
        located, known = self._find_step(span, threshold), len(self._found.steps)
        if isinstance(located, int):
            # That revision is like neither end, so there may be a step on each side of it.
            for least in sorted({threshold, self.model.threshold / 2}, reverse=True):
                if len(self._found.steps) == known:
                    self._explain_around(span, located, located, least)
            self._found.unexplained |= len(self._found.steps) == known
        elif located:
            step, ends = located
            self._found.steps.append(step)
            if self.model.sizes_add_up and (ends.size - step.size > step.slack(threshold) or ends.is_off_scale()):
                least = self.model.threshold / 2 if step.size + step.margin / 2 < threshold else threshold
                self._explain_around(span, step.good, step.bad, least)

    def _explain_around(self, span: range, first: int, last: int, threshold: float) -> None:
        self._explain(span[: span.index(first) + 1], threshold)
        self._explain(span[span.index(last) :], threshold)

    def _drop_undone(self, threshold: float) -> None:
        """Steps that add up to more than the ends' difference may include one that was reverted."""
        found, steps = self._found, self._regressions()
        if not steps or not found.ends:
            return
        if sum(step.size - step.slack(threshold) for step in steps) < found.ends.size + threshold / 2:
            return
        for step, stop in zip(steps, [*(step.good for step in steps[1:]), self._chain[-1]], strict=True):
            known = len(found.steps)
            self._explain(range(stop, step.bad - 1, -1), threshold)
            if revert := max(found.steps[known:], key=lambda revert: revert.size, default=None):
                if (
                    self._compare(step.good, revert.good, self.model.contrast(threshold, brief=True))
                    is not Answer.WORSE
                ):
                    found.steps.remove(step)
                    found.undone.append((step, revert))
                self._explain(range(revert.good, stop + 1), threshold)

    def _find_step(self, span: range, threshold: float) -> tuple[LocatedStep, Contrast] | int | None:
        """A confirmed step, and the comparison of the span's ends. Or a revision like neither end."""
        if len(span) < 2:
            return None
        is_first_round = True
        try:
            while self._failed_rounds < _ROUNDS:
                # A failed round may mean that the machine has changed, so the next keeps only its builds.
                ends = self.model.contrast(threshold, brief=span != self._chain)
                if span == self._chain:
                    self._found.ends = ends
                if self._compare(span[0], span[-1], ends) is not Answer.WORSE:
                    return None
                if len(self._chain) == 2 and ends.is_strict:
                    return LocatedStep(0, 1, ends), ends
                self._failed_rounds += 1
                self._warm_up |= ends.first_runs_differ()
                self._suspect = LocatedStep(span[0], span[-1], None)
                # The code may have changed harmlessly, so it only says where to look first.
                part, is_first_round = self._where_code_changes(span) if is_first_round else span, False
                if isinstance(located := self._locate(part, ends.locator(), span), int):
                    return located
                if located and self._compare(*located) is Answer.WORSE:
                    self._failed_rounds = 0
                    return LocatedStep(*located), ends
                self._suspect = LocatedStep(span[0], span[-1], None)
        except TimeoutError:
            if self._suspect:
                self._found.steps.append(self._suspect)
            raise
        finally:
            self._suspect = None
        self._found.unexplained = True
        return None

    def _where_code_changes(self, span: range) -> range:
        """The part of the span before which the code is its first revision's, and after which it is its last one's."""
        if not self.code_of:
            return span
        low, high, codes = 0, len(span) - 1, (self.code_of(span[0]), self.code_of(span[-1]))
        while all(codes) and codes[0] != codes[1] and (place := next_inside(span, low, high, (), self._skipped)):
            if (code := self.code_of(span[place])) not in codes:
                break
            low, high = (place, high) if code == codes[0] else (low, place)
        return span[low : high + 1]

    def _measure_pair(self, first: int, second: int) -> tuple[float, float] | None:
        """The first always has the figure that it had first, so that the machine's speed drops out of both."""
        assert self.run_pair
        if self._skipped & {first, second}:
            return None
        if isinstance(pair := self.run_pair(first, second), int):
            self._skipped.add(pair)
            return None
        before, after = pair
        if 0 < before < math.inf:
            anchor = self._anchors.setdefault(first, before)
            before, after = anchor, after * anchor / before
        if (first, second) in self._latest_in_pair:
            self._reruns.append((self._latest_in_pair[first, second], after))
        self._latest_in_pair[first, second] = self._latest[second] = after
        return before, after

    def _measure_beside(self, reference: int, revision: int) -> float | None:
        if not self.run_pair:
            return self._measure(revision)
        pair = self._measure_pair(reference, revision)
        return pair[1] if pair else None

    def _measure(self, revision: int) -> float | None:
        if revision in self._skipped:
            return None
        value = self.run(revision)
        if value is not None and self._warm_up and revision not in self._latest:
            value = self.run(revision)
        if value is None:
            self._skipped.add(revision)
            return None
        if revision in self._latest:
            self._reruns.append((self._latest[revision], value))
        self._latest[revision] = value
        return value

    def _compare(self, good: int, bad: int, contrast: Contrast) -> Answer:
        way = 1
        while not contrast.answer:
            # ABBA cancels a steady drift, and choosing between it and BAAB by lot defeats a periodic disturbance.
            pairs = len(contrast.values[0])
            way = -way if pairs % 2 else self._lot.choice((1, -1)) if pairs else 1
            together = (self._measure_pair(good, bad) or (None, None)) if self.run_pair else None
            for side in contrast.sides()[::way]:
                if (value := together[side] if together else self._measure((good, bad)[side])) is None:
                    contrast.answer = Answer.UNUSABLE
                    return contrast.answer
                contrast.add(side, value)
            contrast.judge()
        return contrast.answer

    def _locate(self, span: range, locator: Locator, whole: range) -> tuple[int, int, Contrast] | int | None:
        """The revisions on both sides of the likeliest step, and its test. Or the one that fits neither side.

        None if a revision that could be measured no longer can. The locator is from the ends of the `whole`.
        """
        cuts, reruns = [0, len(span) - 1], 0
        while True:
            widths = np.diff(cuts).astype(float)
            chance_of_bad = np.concatenate([[0], locator.weights(widths).sum(axis=1).cumsum()])
            if span == whole:
                self._suspect = _credible_range(span, cuts, chance_of_bad)
            doubts = np.minimum(chance_of_bad, 1 - chance_of_bad)
            gap = int(np.searchsorted(chance_of_bad, 0.5)) - 1
            inside = next_inside(span, cuts[gap], cuts[gap + 1], self._latest, self._skipped)
            if doubts.max() > (self._tolerated_doubt() if inside else (1 - _SURE) / 2):
                if (reruns := reruns + 1) > locator.patience:
                    return span[cuts[int(doubts.argmax())]]
                place = cuts[int(doubts.argmax())]
                if reruns % 2 == 0 and locator.needs_the_ends(widths, reruns):
                    place = cuts[-1] if reruns % 4 == 0 else 0
            elif inside:
                place, reruns = inside, 0
            else:
                return span[cuts[gap]], span[cuts[gap + 1]], locator.confirmation(widths, self._reruns)
            if (value := self._measure_beside(whole[0], span[place])) is None:
                if place in cuts or whole[0] in self._skipped:
                    return None
                continue
            if place not in cuts:
                cuts.insert(gap + 1, place)
                locator.split(gap)
            locator.observe(bisect_left(cuts, place), value)

    def _tolerated_doubt(self) -> float:
        """A revision put on the wrong side wastes about three builds, so a rerun pays while that is likely enough."""
        return min(max(1 / (3 * self.build_cost() + 1), 0.002), 0.05)


def _that_matter(steps: list[LocatedStep], threshold: float) -> list[LocatedStep]:
    """Steps under the threshold are named only where it takes several of them to pass it."""
    if any(step.size > threshold for step in steps):
        return [step for step in steps if step.size + step.margin / 2 >= threshold]
    return steps if sum(step.size + step.margin for step in steps) >= threshold else []


def _credible_range(span: range, cuts: list[int], chance_of_bad: Array) -> LocatedStep:
    low, high = np.searchsorted(chance_of_bad, [_RANGE_DOUBT, 1 - _RANGE_DOUBT])
    return LocatedStep(span[cuts[low - 1]], span[cuts[high]], None)
