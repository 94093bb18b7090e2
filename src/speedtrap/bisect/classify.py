"""Turns runs into the values that the search takes, and sets aside those that say nothing about the change."""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from speedtrap.bisect.revisions.chain import Chain
from speedtrap.bisect.search.failure_noise import Failures
from speedtrap.bisect.search.figure_noise import Figures, level
from speedtrap.bisect.search.noise_model import NoiseModel
from speedtrap.bisect.subjects.readings import Quantity, TrialResult
from speedtrap.bisect.trials import Trials

Kind = Literal["performance", "functional"]
# How many useless runs in a row put a revision aside. Losing an end, or one that has worked, costs far more.
_TRIES, _TRIES_IF_NEEDED = 3, 8
_VARIED_ERRORS = 3
# Stands for a timeout, where figures are ranked.
_LARGEST = 1e200
_SET_ASIDE = {"unbuildable": "cannot be built", "skipped": "is skipped"}


class Classifier:
    def __init__(self, kind: Kind, threshold_percent: float, good: str, bad: str, in_pairs: bool = False) -> None:
        self.model: NoiseModel = Figures(threshold_percent, 0, in_pairs) if kind == "performance" else Failures()
        self.ends = good, bad
        self.unusable: dict[str, str] = {}
        """Why, by revision."""
        self.failures: dict[str, TrialResult] = {}
        """The latest of each revision."""
        self.without_figure: set[str] = set()
        self._errors_of_bad: list[TrialResult] = []
        self._reworded: list[TrialResult] = []
        self._values: defaultdict[str, list[float]] = defaultdict(list)
        self._first_figure: Quantity | None = None

    def measure(self, trials: Trials, chain: Chain, position: int) -> float | None:
        revision = chain.revisions[position]
        tries = _TRIES_IF_NEEDED if revision in self._values or revision in self.ends else _TRIES
        for _ in range(tries):
            reading = trials.read(chain.builder, revision)
            if phrase := _SET_ASIDE.get(reading.ending):
                self.unusable[revision] = f"{phrase} ({reading.line or 'exit code 125'})"
                return None
            value = (self._figure if isinstance(self.model, Figures) else self._verdict)(revision, reading)
            if not isinstance(value, str):
                self._values[revision].append(value)
                return value
            why = value
            if revision in self.without_figure and not self._values:
                # Nothing has had a figure yet, so the command is at fault, and not this run.
                break
        self.unusable[revision] = why
        return None

    def measure_pair(self, trials: Trials, chain: Chain, first: int, second: int) -> tuple[float, float] | int:
        """Or the position that cannot be measured."""
        if broken := trials.pair_up(chain.builder, chain.revisions[first], chain.revisions[second]):
            self.measure(trials, chain, position := first if broken == chain.revisions[first] else second)
            return position
        before, after = self.measure(trials, chain, first), self.measure(trials, chain, second)
        return first if before is None else second if after is None else (before, after)

    def _figure(self, revision: str, reading: TrialResult) -> float | str:
        """Its value, or why it has none."""
        if reading.ending == "timed out" and revision != self.ends[0]:
            return math.inf
        if reading.ending != "passed":
            self.failures[revision] = reading
            return str(reading)
        if not (figure := reading.figure):
            self.without_figure.add(revision)
            printed = f"its last line is {reading.line!r}" if reading.line else "it printed nothing"
            return f"gives no figure that can be read: {printed}"
        if not self._first_figure:
            assert isinstance(self.model, Figures)
            self._first_figure, self.model.sign = figure, figure.worse
        if figure.unit != self._first_figure.unit:
            return f"gives {figure}, which cannot be compared with {self._first_figure}"
        return figure.value

    def _verdict(self, revision: str, reading: TrialResult) -> float | str:
        if reading.ending == "passed":
            return 0.0
        self.failures[revision] = reading
        is_known = any(map(reading.is_same_failure, self._errors_of_bad))
        if revision == self.ends[1] and not is_known:
            self._errors_of_bad.append(reading)
        # If the bad end never words its error the same way, only the kind of failure can be compared.
        if len(self._errors_of_bad) >= _VARIED_ERRORS:
            is_known |= any(reading.kind == known.kind for known in self._errors_of_bad)
        is_known |= any(map(reading.is_same_failure, self._reworded))
        return 1.0 if is_known or revision in self.ends else f"{reading}, which is not the bad end's error"

    def accept_rewordings(self, revisions: Sequence[str]) -> bool:
        """Takes back those that were set aside for the bad end's exception in other words. Whether there were any."""
        reworded = {
            revision: failure
            for revision in revisions
            if revision in self.unusable and (failure := self.failures.get(revision))
            if any(map(failure.is_same_exception, self._errors_of_bad))
            and not any(map(failure.is_same_failure, self._reworded))
        }
        for revision, failure in reworded.items():
            del self.unusable[revision]
            self._reworded.append(failure)
        return bool(reworded)

    def likeliest_step(self, revisions: Sequence[str]) -> tuple[str, str] | None:
        """The measured neighbours at which two levels fit the runs best. None if only the ends were measured."""
        measured = [revision for revision in revisions if revision in self._values]
        scale = (lambda value: level(min(value, _LARGEST))) if self._first_figure else float
        middle = statistics.median if self._first_figure else statistics.fmean
        levels = [middle([*map(scale, self._values[revision])]) for revision in measured]

        def misfit(cut: int) -> float:
            return sum(abs(value - statistics.median(part)) for part in (levels[:cut], levels[cut:]) for value in part)

        if len(measured) <= 2:
            return None
        cut = min(range(1, len(measured)), key=misfit)
        return measured[cut - 1], measured[cut]

    def describe(self, values: Sequence[float]) -> str:
        if not self._first_figure:
            failed = round(sum(values))
            return f"fails {failed} of {len(values)} runs" if failed else f"passes {len(values)} of {len(values)} runs"
        middle = statistics.median_low(values) if math.inf in values else statistics.median(values)
        return "a timeout" if math.isinf(middle) else str(replace(self._first_figure, value=middle))
