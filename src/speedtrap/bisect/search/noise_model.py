"""What the search asks of a model of the noise. `Figures` and `Failures` each answer for one kind of run."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from enum import Enum

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]


class Answer(Enum):
    WORSE = "worse"
    SAME = "same"
    """They differ by less than the threshold."""
    BETTER = "better"
    UNSURE = "unsure"
    UNUSABLE = "unusable"
    """One of the two cannot be measured."""


class Contrast(ABC):
    """Two revisions, run in turn until it is clear whether the second is worse than the first."""

    is_strict = False
    """Whether it asks as much as a confirmation does."""

    def __init__(self) -> None:
        self.values: tuple[list[float], list[float]] = ([], [])
        self.order: list[int] = []
        """The side of each run."""
        self.answer: Answer | None = None
        self.size = 0.0
        """By how much the second is worse, on the model's scale."""
        self.margin = 0.0
        """Half the width of a 95% interval for the size."""

    def add(self, side: int, value: float) -> None:
        self.values[side].append(value)
        self.order.append(side)

    def sides(self) -> list[int]:
        """Which need another run."""
        return [0, 1]

    @abstractmethod
    def judge(self) -> None:
        """Set `answer` if the values so far settle it."""

    @abstractmethod
    def locator(self) -> Locator:
        """For the revisions between the two, once the second is known to be worse."""

    def first_runs_differ(self) -> bool:
        """Whether a revision's first run is unlike its later ones, as when it fills a cache."""
        return False

    def is_off_scale(self) -> bool:
        """Whether `size` is only a bound, so that sizes do not add up."""
        return False


class Locator(ABC):
    """How well each place for the step explains the runs.

    The measured revisions cut the chain into gaps, and all places in one gap explain them equally. So `state` has
    the axes quantity, gap and model of the noise, whatever the chain's length. Its first quantity is a log weight.
    """

    state: Array
    patience: int
    """After this many reruns in a row, one step does not explain the runs."""

    def split(self, gap: int) -> None:
        self.state = np.insert(self.state, gap, self.state[:, gap], axis=1)

    def weights(self, widths: Array) -> Array:
        """The posterior over gap and model."""
        weights: Array = np.exp(self.state[0] - self.state[0].max()) * widths[:, None]
        return weights / float(weights.sum())

    def is_bad_if(self, gaps_before: int) -> Array:
        """For each gap: 1 if a step there makes this revision bad."""
        return (np.arange(self.state.shape[1]) < gaps_before).astype(float)[:, None]

    @abstractmethod
    def observe(self, gaps_before: int, value: float) -> None: ...

    @abstractmethod
    def confirmation(self, widths: Array, reruns: Sequence[tuple[float, float]]) -> Contrast:
        """A test of one step on fresh runs, which takes from the earlier ones only how noisy runs are.

        `reruns` holds every two successive values of one revision.
        """

    def needs_the_ends(self, widths: Array, reruns: int) -> bool:
        """Whether it may have lost track of what good and bad revisions measure by now."""
        return False


class NoiseModel(ABC):
    threshold: float
    """The least difference that matters, on the model's scale."""
    sizes_add_up: bool
    """Whether the steps' sizes must account for the ends' difference."""

    @abstractmethod
    def contrast(self, threshold: float, brief: bool = False) -> Contrast:
        """A test of whether two revisions differ by the threshold. A brief one gives up sooner."""
