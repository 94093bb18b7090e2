"""The noise of a figure: normal in its logarithm, of unknown size, with outliers, on a machine that may drift."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from statistics import median

import numpy as np

from speedtrap.bisect.search.noise_model import Answer, Array, Contrast, Locator, NoiseModel

# A factor of 150. A timeout, or a change from zero, counts as this much.
OFF_SCALE = 5.0
_NOISE_LEVELS = 16
_OUTLIER_SHARE = 0.06
_OUTLIER_SIZE = 0.25
# How far the machine wanders in one run, as a share of the step, and how likely that is beforehand.
_DRIFTS = np.array([0.0, 0.04, 0.15])
_DRIFT_PRIOR = np.array([0.85, 0.12, 0.03])
# Rounded or two-valued figures agree by chance too often for fewer pairs to be trusted.
_LEAST_PAIRS, _LEAST_CONFIRMING_PAIRS, _LEAST_IF_SAME = 3, 4, 6
_MOST_PAIRS, _MOST_BRIEF_PAIRS = 60, 15
# Places for a difference around the median: dense near it, and ever sparser, so that any size of noise is resolved.
_SPREAD = np.linspace(-1, 1, 81)


def level(figure: float) -> float:
    """The logarithm, continued through zero to negative figures."""
    return math.asinh(figure * 1e30)


def _density(residual: Array, variance: Array, outlier_share: float, outlier_size: float) -> tuple[Array, Array]:
    """Of an ordinary run, and of an outlier."""
    squared = residual * residual
    ordinary = np.exp(-0.5 * np.minimum(squared / variance, 200)) * (
        (1 - outlier_share) / np.sqrt(2 * np.pi * variance)
    )
    return ordinary, outlier_share * outlier_size / np.pi / (outlier_size**2 + squared)


class Figures(NoiseModel):
    sizes_add_up = True

    def __init__(self, threshold_percent: float, sign: int, in_pairs: bool = False) -> None:
        """`sign` is 1 if higher is worse, -1 if lower is, and 0 if the first two revisions that differ decide."""
        self.threshold, self.sign = math.log1p(threshold_percent / 100), sign
        self.in_pairs, self.measured_sides = in_pairs, (1,) if in_pairs else (0, 1)
        """In a pair only the ratio is measured. The first side has a fixed figure, which says nothing of the noise."""
        self.noises = np.geomspace(min(0.002, self.threshold / 20), 2, _NOISE_LEVELS)

    def contrast(self, threshold: float, brief: bool = False) -> Contrast:
        return _Ends(self, threshold, brief)

    def badness(self, figure: float) -> float:
        """An infinite figure stands for a timeout, which is bad whichever way is worse."""
        return math.inf if math.isinf(figure) else (self.sign or 1) * level(figure)

    def growth(self, first: float, second: float) -> float:
        if first == second:
            return 0.0
        return min(max(self.badness(second) - self.badness(first), -OFF_SCALE), OFF_SCALE)


class _Pairs(Contrast):
    """The posterior of the difference between neighbouring runs, which a drifting machine leaves alone."""

    def __init__(self, model: Figures, threshold: float, noise_prior: Array, scatter: Sequence[float] = ()) -> None:
        """`scatter` holds by how much successive runs of one revision have differed before."""
        super().__init__()
        self._earlier_scatter = scatter
        self._model, self._threshold, self._noise_prior = model, threshold, noise_prior

    def _fit(self) -> None:
        self._differences, noises = [*map(self._model.growth, *self.values)], self._model.noises
        offsets = noises[0] * np.sinh(_SPREAD * math.asinh(2 * OFF_SCALE / noises[0]))
        self._edges = median(self._differences) + offsets
        residuals = np.subtract.outer(self._differences, (self._edges[1:] + self._edges[:-1]) / 2)[:, :, None]
        ordinary, outlier = _density(residuals, 2 * noises**2, 2 * _OUTLIER_SHARE, _OUTLIER_SIZE)
        fit = np.log(ordinary + outlier).sum(axis=0)
        reruns = (itertools.pairwise(self.values[side]) for side in self._model.measured_sides)
        own = itertools.starmap(self._model.growth, itertools.chain(*reruns))
        # As the noise of one pair's difference. Two ratios differ by that of four processes.
        scale = math.sqrt(0.5) if self._model.in_pairs else 1
        self._scatter = sorted(abs(size) * scale for size in (*self._earlier_scatter, *own))
        # What a third of the reruns do is noise, however well the others agree.
        fit[:, noises < min(self._scatter[len(self._scatter) * 2 // 3] / 4, noises[-1])] = -np.inf
        weights = np.exp(fit - fit.max()) @ self._noise_prior * np.diff(self._edges)
        self._below = np.concatenate([[0], np.cumsum(weights)]) / weights.sum()
        low, self.size, high = np.interp([0.025, 0.5, 0.975], self._below, self._edges).tolist()
        self.margin = (high - low) / 2

    def _above(self, size: float) -> float:
        return 1 - float(np.interp(size, self._edges, self._below))

    def _under_minus(self, size: float) -> float:
        return 1 - self._above(-size)

    def first_runs_differ(self) -> bool:
        shifts = [self._model.growth(median(later), first) for first, *later in self.values]
        return min(shifts) > max(self.size / 2, 2 * self.margin)

    def is_off_scale(self) -> bool:
        return self.size > OFF_SCALE / 2

    def locator(self) -> Locator:
        good = median(self._model.badness(figure) for figure in self.values[0] if math.isfinite(figure))
        locator, figures = _Tracker(self._model, self._threshold, good, self.size), [*map(iter, self.values)]
        for side in filter(self._model.measured_sides.__contains__, self.order):
            locator.observe(side, next(figures[side]))
        return locator


class _Ends(_Pairs):
    def __init__(self, model: Figures, threshold: float, brief: bool) -> None:
        super().__init__(model, threshold, np.ones(_NOISE_LEVELS))
        self._least_if_same, self._most = (_LEAST_PAIRS, _MOST_BRIEF_PAIRS) if brief else (_LEAST_IF_SAME, _MOST_PAIRS)

    def judge(self) -> None:
        if (pairs := len(self.values[0])) < _LEAST_PAIRS:
            return
        self._fit()
        self.answer = self._answer(pairs)
        if not self._model.sign and self.answer in (Answer.WORSE, Answer.BETTER):
            self._model.sign = 1 if self.answer is Answer.WORSE else -1
            self._fit()
            self.answer = Answer.WORSE if self.size > 0 else Answer.BETTER

    def _answer(self, pairs: int) -> Answer | None:
        """A step just over the threshold can never be proved over it, so it need only be real and probably so big."""
        threshold = self._threshold
        # An interval shrinks with the root of the pairs, so one that will never be tight enough shows early.
        is_hopeless = pairs >= self._most / 3 and self.margin * math.sqrt(pairs / self._most) > 1.5 * threshold
        is_last = pairs >= self._most or (is_hopeless and abs(self.size) < self.margin / 2)
        for answer, beyond in ((Answer.WORSE, self._above), (Answer.BETTER, self._under_minus)):
            if beyond(0) > 0.99 and beyond(threshold / 2) > 0.93 and (beyond(threshold) > 0.35 or is_last):
                return answer
        is_no_better = self._under_minus(threshold) < (0.2 if self._model.sign else 0.002)
        if self._above(threshold) < 0.002 and is_no_better and pairs >= self._least_if_same:
            return Answer.SAME
        return Answer.UNSURE if is_last else None


class _Confirmation(_Pairs):
    """Half the threshold will do, since two such steps together pass it."""

    def judge(self) -> None:
        if (pairs := len(self.values[0])) < _LEAST_CONFIRMING_PAIRS:
            return
        self._fit()
        big_enough = self._above(self._threshold / 2)
        if self._above(0) > 0.998 and big_enough > 0.7 and self._chance_of_a_fluke() < 0.01:
            self.answer = Answer.WORSE
        elif big_enough < 0.02 or pairs >= _MOST_PAIRS:
            self.answer = Answer.SAME if big_enough < 0.02 else Answer.UNSURE

    def _chance_of_a_fluke(self) -> float:
        """That reruns alone give so many pairs with half the step. It assumes no shape of the noise.

        Figures that are rounded, or that jump between two speeds, can agree a few times and look free of noise.
        """
        scatter, half, pairs = self._scatter, self.size / 2, len(self._differences)
        chance = (sum(size > half for size in scatter) + 1) / (2 * len(scatter) + 2)
        seen = sum(size > half for size in self._differences)
        return sum(math.comb(pairs, n) * chance**n * (1 - chance) ** (pairs - n) for n in range(seen, pairs + 1))


class _Tracker(Locator):
    """A bank of Kalman filters, each of which follows the good level and the step's size, and discounts outliers."""

    patience = 30

    def __init__(self, model: Figures, threshold: float, good: float, step: float) -> None:
        self._model, self._threshold, self._good, self._step = model, threshold, good, step
        self._variance = np.repeat(model.noises**2, len(_DRIFTS))
        self._drift = np.tile((_DRIFTS * min(step, 1)) ** 2, _NOISE_LEVELS)
        prior, doubt = np.log(np.tile(_DRIFT_PRIOR, _NOISE_LEVELS)), 2 * self._variance
        of_good = doubt
        if model.in_pairs:
            # The good level is fixed, and a ratio has the noise of two processes.
            of_good, self._drift, self.patience = 0 * doubt, 0 * self._drift, 2 * self.patience
        self.state = np.array(np.broadcast_arrays(prior, 0.0, step, of_good, -of_good, doubt + of_good))[:, None, :]

    def observe(self, gaps_before: int, value: float) -> None:
        seen = self._model.badness(value) - self._good
        seen = self._step if seen > OFF_SCALE else max(seen, -OFF_SCALE)
        weight, good, step, good_variance, covariance, step_variance = self.state
        bad = self.is_bad_if(gaps_before)
        good_variance += self._drift
        residual = seen - good - bad * step
        with_good, with_step = good_variance + bad * covariance, covariance + bad * step_variance
        variance = with_good + bad * with_step + self._variance
        ordinary, outlier = _density(residual, variance, _OUTLIER_SHARE, _OUTLIER_SIZE)
        weight += np.log(ordinary + outlier)
        # The updates for an ordinary run and for an outlier, merged into one with the same mean and variance.
        trust, pull = ordinary / (ordinary + outlier), residual / variance
        gain = trust * (1 / variance - (1 - trust) * pull * pull)
        good += trust * pull * with_good
        step += trust * pull * with_step
        good_variance -= gain * with_good * with_good
        covariance -= gain * with_good * with_step
        step_variance -= gain * with_step * with_step

    def needs_the_ends(self, widths: Array, reruns: int) -> bool:
        weights, good, good_variance = self.weights(widths), self.state[1], self.state[3]
        doubt = (weights * (good_variance + good * good)).sum() - (weights * good).sum() ** 2
        return reruns > self.patience / 3 or bool(doubt > (self._step / 4) ** 2)

    def confirmation(self, widths: Array, reruns: Sequence[tuple[float, float]]) -> Contrast:
        noises = self.weights(widths).sum(axis=0).reshape(_NOISE_LEVELS, -1).sum(axis=1)
        scatter = [self._model.growth(*pair) for pair in reruns]
        # These two revisions may be quieter or noisier than the others.
        return _Confirmation(self._model, self._threshold, noises + 0.01, scatter)
