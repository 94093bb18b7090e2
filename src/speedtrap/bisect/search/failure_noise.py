"""The noise of a verdict: a bad revision may fail only now and then, and so may a good one."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from speedtrap.bisect.search.noise_model import Answer, Array, Contrast, Locator, NoiseModel

# The shares of runs that may fail, and how likely each is beforehand on the good side and on the bad.
_RATES = np.array([0.0005, 0.04, 0.15, 0.3, 0.45, 0.6, 0.8, 0.95, 0.9995])
_IF_GOOD = np.array([0.86, 0.05, 0.04, 0.03, 0.015, 0.005, 0, 0, 0])
_IF_BAD = np.array([0, 0, 0.06, 0.1, 0.08, 0.06, 0.06, 0.04, 0.6])
_IF_SAME = (_IF_GOOD + _IF_BAD) / 2
_LEAST_GROWTH = 0.14
_GROWTH = _RATES - _RATES[:, None]
# By the first revision's rate, then the second's. Rates that are close could not be told apart in time.
_IF_WORSE = np.outer(_IF_GOOD, _IF_BAD) * (np.maximum(_RATES[:, None], 0.01) * 1.6 < _RATES) * (_GROWTH > _LEAST_GROWTH)
_PRIOR = 0.6 * _IF_WORSE + 0.35 * np.diag(_IF_SAME) + 0.05 * _IF_WORSE.T
_LEAST_RUNS, _MOST_RUNS = 3, 100


def _log_chance(values: list[float]) -> Array:
    failed = sum(values)
    chance: Array = failed * np.log(_RATES) + (len(values) - failed) * np.log1p(-_RATES)
    return chance


class Failures(NoiseModel):
    """A run's value is 1 if it failed and 0 if it passed. Sizes are differences in the share of runs that fail."""

    threshold = _LEAST_GROWTH
    sizes_add_up = False

    def contrast(self, threshold: float, brief: bool = False) -> Contrast:
        return _Counts(_PRIOR)


class _Counts(Contrast):
    is_strict = True

    def __init__(self, prior: Array) -> None:
        super().__init__()
        self._prior = prior

    def sides(self) -> list[int]:
        # Until something fails, more passes of the good side tell nothing.
        nothing_failed = len(self.values[0]) >= _LEAST_RUNS and not any(map(any, self.values))
        return [1] if nothing_failed else super().sides()

    def judge(self) -> None:
        if len(self.values[0]) < _LEAST_RUNS:
            return
        fit = _log_chance(self.values[0])[:, None] + _log_chance(self.values[1])
        weights = self._prior * np.exp(fit - fit.max())
        self._posterior = weights / weights.sum()
        self.size = float((self._posterior * _GROWTH).sum())
        self.margin = 2 * float((self._posterior * (_GROWTH - self.size) ** 2).sum()) ** 0.5
        worse, better = self._posterior[_GROWTH > 0].sum(), self._posterior[_GROWTH < 0].sum()
        if worse > 0.995:
            self.answer = Answer.WORSE
        elif worse < 0.002:
            self.answer = Answer.BETTER if better > 0.5 else Answer.SAME
        elif len(self.values[1]) >= _MOST_RUNS:
            self.answer = Answer.UNSURE

    def locator(self) -> Locator:
        return _Rates(self._posterior)


class _Rates(Locator):
    patience = 100

    def __init__(self, prior: Array) -> None:
        self._good, self._bad = np.nonzero(_IF_WORSE)
        self.state = np.log(prior[self._good, self._bad] + 1e-300)[None, None, :]

    def observe(self, gaps_before: int, value: float) -> None:
        chance = _log_chance([value])
        self.state[0] += np.where(self.is_bad_if(gaps_before), chance[self._bad], chance[self._good])

    def confirmation(self, widths: Array, reruns: Sequence[tuple[float, float]]) -> Contrast:
        step = np.zeros_like(_PRIOR)
        step[self._good, self._bad] = self.weights(widths).sum(axis=0)
        both_alike = np.diag(step.sum(axis=0) + step.sum(axis=1))
        return _Counts(step + both_alike + 0.05 * _PRIOR)
