"""Whether a regression still shows today, beside a control that a slower machine slows just as much."""

from __future__ import annotations

import contextlib
import logging
import math
import time
from pathlib import Path

from speedtrap.analysis.regressions import Regression
from speedtrap.compare.results import JUDGED_IN_PAIRS, SIDES, CellPairs, LiveComparison
from speedtrap.compare.rounds import Rounds
from speedtrap.compare.sequential import CompareVerdict, SequentialTest
from speedtrap.compare.sides import scratch_folder
from speedtrap.core.cell import Outcome
from speedtrap.core.errors import UserError
from speedtrap.core.metrics import COMPILE, GRAPHS, SPEED, describe
from speedtrap.core.run import Run
from speedtrap.envs.builds import CheckoutBuilder
from speedtrap.envs.checkouts import Repository
from speedtrap.envs.installs import Packages
from speedtrap.envs.interpreter import Interpreter
from speedtrap.envs.rebuildable import comes_with_torch, rebuildable_changes
from speedtrap.envs.torch_requirements import is_cpu_work, name_of
from speedtrap.envs.venvs import Environments
from speedtrap.runner.rerun import Rerunner

_EAGER = "eager_latency_ms"
# Statuses and counts have no noise, but one process can be unlucky, so the best of three decides.
_AGREEING = 2
MOST_PROCESSES = 20


def earlier_python(
    base: Run,
    new: Run,
    python: Interpreter,
    project: Path,
    build: str | None,
    deadline: float,
    cleanup: contextlib.ExitStack,
) -> Interpreter | None:
    """Today's Python, with all that changed between the two runs put back. None if there is nothing, or it cannot be.

    A control that kept a part of the change could hide the cause, and so close a true finding.
    """
    changes = rebuildable_changes(base, new)
    names = {change.name for change in changes}
    left = [change for change in new.changes_since(base) if change.name not in names and change.kind != "host"]
    if not changes or base.project.dirty or not all(comes_with_torch(change, changes) for change in left):
        return None
    pinned = [change for change in changes if change.kind != "project" and not comes_with_torch(change, changes)]
    scratch, installed = scratch_folder(cleanup), python.installation()
    if any(name_of(change.name) not in installed.from_index for change in pinned):
        return None
    try:
        if pinned:
            cpu = is_cpu_work(new.plan.cells[0].device)
            packages = Packages(Environments(python.path, deadline=deadline), scratch, cpu, below=installed)
            resolution = packages.resolve([f"{change.name}=={change.before}" for change in pinned])
            python = cleanup.enter_context(packages.use(resolution))
        if base.project.commit != new.project.commit:
            builder = CheckoutBuilder(Repository.find(project), python, build, scratch, deadline)
            builder.build(base.project.commit, scratch / "build.log")
            python = cleanup.enter_context(builder.use(base.project.commit)).python
    except (UserError, TimeoutError) as error:
        logging.getLogger(__name__).warning("Eager is the control, since %s cannot be rebuilt: %s", base.name, error)
        return None
    return python


def metric_in_pairs(regression: Regression) -> str:
    """Empty if live pairs do not measure it. Speedups and rates follow the latency."""
    if regression.metric in JUDGED_IN_PAIRS:
        return regression.metric
    return "latency_ms" if regression.aspect is SPEED and regression.metric != _EAGER else ""


def _tolerance(regression: Regression) -> float:
    """Halfway between the old level and the new."""
    return math.expm1(regression.size / 2)


def _is_worse(ratios: list[float], regression: Regression) -> bool | None:
    estimate = SequentialTest(_tolerance(regression), questions=1).judge(ratios)
    if estimate.verdict is CompareVerdict.WORSE:
        return True
    return False if estimate.interval and estimate.interval[1] <= 1 + _tolerance(regression) else None


def shows_against_earlier(regression: Regression, earlier: Rerunner, today: Rerunner, budget_s: float) -> bool:
    """In live pairs, as `compare` measures.

    False refutes nothing: the control shares whatever no run records, such as code installed outside the checkout.
    """
    metric = metric_in_pairs(regression)
    match = CellPairs(dict.fromkeys(SIDES, regression.cell), only_metrics=(metric,))
    earlier.check_device()
    comparison = LiveComparison({}, [match], _tolerance(regression), budget_s)
    Rounds(comparison, {"base": earlier, "new": today}, lambda *_: None).run()
    hashes = {outcome.workload_hash for outcome in map(match.outcome, SIDES) if outcome}
    is_comparable = metric in match.ratios() and len(hashes) == 1
    return is_comparable and match.estimate(comparison.rule, metric).verdict is CompareVerdict.WORSE


def shows_against_stored(regression: Regression, stored: Outcome, today: Rerunner, deadline: float) -> bool | None:
    """Against the level before it. `stored` is the cell in the run before it. None if the reruns cannot tell."""
    outcomes: list[Outcome] = []
    while len(outcomes) < MOST_PROCESSES and time.monotonic() < deadline:
        outcomes.append(outcome := today.measure(regression.cell).outcome)
        today.restart()
        if regression.metric == "status":
            # Another failure says nothing of this one.
            if not (outcome.status.worked or outcome.status in (regression.before, regression.after)):
                return None
        elif (
            outcome.status.failed
            or regression.metric not in outcome.metrics
            or outcome.workload_hash != stored.workload_hash
        ):
            return None
        if None not in (answers := _answers(regression, stored, outcomes)):
            is_disturbed = any(regression.metric in outcome.disturbed_metrics for outcome in outcomes)
            return None if len(answers) > 1 or (True in answers and is_disturbed) else answers.pop()
    return None


def _answers(regression: Regression, stored: Outcome, outcomes: list[Outcome]) -> set[bool | None]:
    """A time has two, which must agree: as measured, and allowing for how much slower its control is today."""
    before, after, metric = regression.before, regression.after, regression.metric
    if isinstance(before, str) or isinstance(after, str):
        return {_best_of_three([outcome.status == after for outcome in outcomes])}
    values = [outcome.metrics[metric] for outcome in outcomes]
    if regression.aspect is GRAPHS or min(before, after, *values) <= 0:
        return {_best_of_three([abs(value - after) < abs(value - before) for value in values])}
    ratios = [before / value if describe(metric).higher_is_better else value / before for value in values]
    if regression.aspect not in (SPEED, COMPILE) or metric == "speedup":
        return {_is_worse(ratios, regression)}
    control = "latency_ms" if metric == _EAGER else _EAGER
    if not all(control in outcome.metrics for outcome in (stored, *outcomes)):
        return {_is_worse(ratios, regression), False}
    slowdowns = [outcome.metrics[control] / stored.metrics[control] for outcome in outcomes]
    beyond_control = [ratio / slowdown for ratio, slowdown in zip(ratios, slowdowns, strict=True)]
    return {_is_worse(ratios, regression), _is_worse(beyond_control, regression)}


def _best_of_three(votes: list[bool]) -> bool | None:
    return next((vote for vote in votes if votes.count(vote) >= _AGREEING), None)
