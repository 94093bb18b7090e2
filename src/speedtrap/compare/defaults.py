"""Which changed default of the compiler is behind a regression: the new side is measured with the old value back."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from speedtrap.analysis.explanation.causes import recorded
from speedtrap.compare import differences
from speedtrap.compare.results import (
    COUNTS,
    SIDES,
    CellResult,
    DefaultsTried,
    Effect,
    LiveComparison,
    Undoing,
)
from speedtrap.compare.sequential import CompareVerdict
from speedtrap.core.cell import Outcome
from speedtrap.core.environment import EnvironmentChange
from speedtrap.core.text import listed
from speedtrap.runner.rerun import Rerunner

_PAIRS_FOR_A_FAILURE = 3

RunRounds = Callable[[LiveComparison, Mapping[str, Rerunner]], None]
Trial = Callable[[Sequence[str], bool], Effect]
"""Puts some settings back. It looks at one pair of processes, unless it is told to make sure."""


def search(groups: Sequence[Sequence[str]], trial: Trial) -> tuple[dict[str, Effect], list[list[str]]]:
    """Each setting's effect, and the sets that undo the regression. A group is halved unless it changes nothing."""
    effects: dict[str, Effect] = {}
    undoing: list[list[str]] = []

    def look_at(group: Sequence[str]) -> None:
        effect, known = trial(group, False), len(undoing)
        if len(group) > 1 and effect in (Effect.UNDOES, Effect.FAILS):
            look_at(group[: len(group) // 2])
            look_at(group[len(group) // 2 :])
            if len(undoing) > known or effect is Effect.FAILS:
                return
        if effect is Effect.UNDOES and (effect := trial(group, True)) is Effect.UNDOES:
            undoing.append(list(group))
        effects.update(dict.fromkeys(group, effect))

    for group in filter(None, groups):
        look_at(group)
    return effects, undoing


def _kind(value: str) -> str:
    return "text" if value.startswith("'") else "switch" if value in ("True", "False") else "number"


def _has_changed_type(change: EnvironmentChange) -> bool:
    """Then the new release may fail on the old value."""
    return "None" not in (change.before, change.after) and _kind(change.before) != _kind(change.after)


class _Trials:
    """Of one regression. In each, the new side with some settings put back is the base for the new side as it is."""

    def __init__(
        self,
        result: CellResult,
        old_values: Mapping[str, str],
        new: Rerunner,
        run: RunRounds,
        deadline: float,
        say: Callable[[str], None],
    ) -> None:
        self._match, self._metric = result.match, result.overall.metric
        self._ratio = next((one.estimate.ratio for one in result.metrics if one.metric == self._metric), None)
        self._old_values, self._new, self._run, self._deadline, self._say = old_values, new, run, deadline, say
        self.left: dict[str, float] = {}
        """By a set's first setting: the figure with that set put back, over the base's."""

    def _with(self, names: Sequence[str]) -> Rerunner:
        other, defaults = self._new.another(), tuple((name, self._old_values[name]) for name in names)
        other.plan = replace(other.plan, options=replace(other.plan.options, compiler_defaults=defaults))
        return other

    def __call__(self, names: Sequence[str], make_sure: bool) -> Effect:
        """A failure that comes and goes would sooner or later go with any setting."""
        count = _PAIRS_FOR_A_FAILURE if make_sure and self._metric == "status" else 1
        effects = (self._trial(names, make_sure) for _ in range(count))
        return next((effect for effect in effects if effect is not Effect.UNDOES), Effect.UNDOES)

    def _trial(self, names: Sequence[str], make_sure: bool) -> Effect:
        if (left_s := self._deadline - time.monotonic()) < self._match.expected_seconds(cold=True):
            return Effect.UNDECIDED
        self._say(f"{self._match.cell.workload}: {'again ' * make_sure}with the old default of {listed(list(names))}")
        cells = dict.fromkeys(SIDES, self._match.cells["new"])
        match = replace(
            self._match, cells=cells, pairs=[], only_metrics=(self._metric if self._ratio else "latency_ms",)
        )
        # Halfway between the two sides. A first pair is measured whatever the budget, and only a figure needs more.
        tolerance = math.sqrt(self._ratio or 1) - 1
        comparison = LiveComparison({}, [match], tolerance, left_s if make_sure and self._ratio else 0)
        self._run(comparison, {"base": self._with(names), "new": self._with(())})
        put_back, as_it_is = map(match.outcome, SIDES)
        first = self._match.outcome("new")
        if not (put_back and as_it_is and first and as_it_is.status is first.status):
            return Effect.UNDECIDED
        if self._metric == "status" and (put_back.status.worked or self._is_as_the_base(put_back)):
            return Effect.UNDOES
        if put_back.status is not first.status:
            return Effect.FAILS
        if self._metric == "status":
            return Effect.NONE if put_back.reason[:30] == first.reason[:30] else Effect.FAILS
        if self._metric in COUNTS:
            return Effect.UNDOES if match.added(self._metric) >= self._match.added(self._metric) else Effect.NONE
        if not (self._ratio and (figures := match.result(comparison.rule).metrics)):
            return Effect.UNDECIDED
        estimate = figures[0].estimate
        self.left[names[0]] = self._ratio / estimate.ratio
        if not make_sure:
            return Effect.UNDOES if estimate.ratio > 1 + tolerance else Effect.NONE
        verdicts = {CompareVerdict.WORSE: Effect.UNDOES, CompareVerdict.INCONCLUSIVE: Effect.UNDECIDED}
        return verdicts.get(estimate.verdict, Effect.NONE)

    def _is_as_the_base(self, outcome: Outcome) -> bool:
        base = self._match.outcome("base")
        return base is not None and outcome.status is base.status


def try_defaults(comparison: LiveComparison, new: Rerunner, run: RunRounds, say: Callable[[str], None]) -> None:
    """For each regression, most serious first, in what is left of the budget."""
    changed = [change for change in differences.compiler_defaults(comparison) if change.is_on_both_sides]
    if not changed or len({side.spec.config for side in comparison.sides.values()}) > 1:
        return
    start, culprits = time.monotonic(), set[str]()
    deadline = start + comparison.budget_s - comparison.seconds
    try:
        for result in comparison.results():
            match = result.match
            if not (result.overall.regression and match.runs_on("base") and "new" in match.cells):
                continue
            # What the workload or its config sets does not follow the default.
            own = {name for outcome in map(match.outcome, SIDES) if outcome for name in recorded(outcome).settings}
            groups: list[list[str]] = [[], [], []]
            for change in (change for change in changed if change.name not in own):
                groups[0 if change.name in culprits else 2 if _has_changed_type(change) else 1].append(change.name)
            old_values = {change.name: change.before for change in changed}
            trials = _Trials(result, old_values, new, run, deadline, say)
            effects, undoing = search(groups, trials)
            found = [({name: old_values[name] for name in names}, trials.left.get(names[0])) for names in undoing]
            comparison.defaults_tried[match.cell] = DefaultsTried(effects, [Undoing(*one) for one in found])
            culprits.update(*undoing)
    finally:
        comparison.seconds += time.monotonic() - start
