"""What was known after a run, as `report RUN` and `findings --as-of RUN` have it."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterable

from speedtrap.analysis import timeline, two_runs
from speedtrap.analysis.findings.metric_regressions import spread_in
from speedtrap.analysis.findings.review import Review
from speedtrap.core.groups import distinct
from speedtrap.core.text import plural
from speedtrap.dashboard.lines import Json
from speedtrap.report.model import judge
from speedtrap.report.views.report_view import TONES
from speedtrap.store import Store
from speedtrap.store.history import Floats, History

# Each moment is an analysis of all the runs up to it, so an export can afford only so many, of so many values in all.
_FINDINGS_BUDGET, _LIMITS_BUDGET = (100, 20_000_000), (400, 100_000_000)
_BRANCHES, _NEWEST_RUNS = 5, 30


def verdict(store: Store, review: Review, run: str) -> Json:
    judged = judge(store, review, run)
    noun = "new finding" if judged.in_history else "finding"
    count = f": {plural(len(judged.new_findings), noun)}" if judged.new_findings else ""
    base = f", against {judged.difference.base}" if judged.difference and not judged.in_history else ""
    tone = TONES.get(judged.verdict, "warn" if judged.new_findings else "plain")
    return {"tone": tone, "text": judged.verdict.capitalize() + count + base}


def limits(review: Review, run: str) -> Floats:
    """Those of its review, without the search for changes that takes most of its time."""
    names = [info.name for info in review.everything.runs]
    if run == names[-1]:
        return review.limits
    known = review.everything.runs[: names.index(run) + 1]
    history = review.everything.only(timeline.main_line(known))
    return two_runs.limits(history, spread_in(history))


def _afforded(history: History, wanted: Iterable[int], budget: tuple[int, int]) -> list[int]:
    """For each run, itself if it is among the first of those `wanted`, or else the next that is."""
    most_runs, most_values = budget
    runs = distinct(wanted)[:most_runs]
    spent = itertools.accumulate(((run + 1) * len(history.values) for run in runs), initial=0)
    chosen = sorted(run for run, before in zip(runs, spent, strict=False) if before < most_values)
    return [chosen[bisect.bisect_left(chosen, run)] for run in range(len(history.runs))]


def exported(history: History) -> tuple[list[int], list[int]]:
    """For each run, the one whose findings an export shows for it, and the one whose limits it does."""
    newest_first = range(len(history.runs))[::-1]
    last_of_branch = {run.branch: index for index, run in enumerate(history.runs)}
    last_of_day = {run.started[:10]: index for index, run in enumerate(history.runs)}
    first = [
        *newest_first[:1],
        *timeline.main_line(history.runs)[-1:],
        *sorted(last_of_branch.values(), reverse=True)[:_BRANCHES],
        *newest_first[:_NEWEST_RUNS],
    ]
    wanted = [*first, *sorted(last_of_day.values(), reverse=True), *newest_first]
    return _afforded(history, wanted, _FINDINGS_BUDGET), _afforded(history, [*first, *newest_first], _LIMITS_BUDGET)
