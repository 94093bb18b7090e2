"""Measures a finding's cells again, to settle a suspicion without waiting for more nights."""

from __future__ import annotations

import dataclasses
import functools
import logging
import math
import time
from collections.abc import Sequence

from speedtrap.analysis.findings.finding import Finding
from speedtrap.analysis.findings.review import Review
from speedtrap.analysis.regressions import Regression
from speedtrap.core.cell import Outcome
from speedtrap.core.decision import CONFIRMED, REFUTED
from speedtrap.core.errors import UserError
from speedtrap.core.metrics import describe
from speedtrap.core.run import Run
from speedtrap.core.text import plural
from speedtrap.envs.interpreter import Interpreter
from speedtrap.plan.selection import Selection
from speedtrap.plan.settings import Settings
from speedtrap.runner.device_lock import turn
from speedtrap.runner.provenance import plan_here
from speedtrap.runner.rerun import sample
from speedtrap.runner.session import Session
from speedtrap.store import Store

MOST_CELLS = 10
# The best of three decides, since one process can be unlucky.
_AGREEING = 2


def _shows(regression: Regression, outcome: Outcome, workload_hash: str) -> bool | None:
    """Whether it is nearer to the new level than to the old. None if this outcome cannot say."""
    before, after = regression.before, regression.after
    if isinstance(before, str) or isinstance(after, str):
        if outcome.status == after:
            return True
        # Another failure says nothing of this one.
        return False if outcome.status.worked or outcome.status == before else None
    value = outcome.metrics.get(regression.metric)
    if value is None or outcome.status.failed or outcome.workload_hash != workload_hash:
        return None
    middle = math.sqrt(before * after) if min(before, after) > 0 else (before + after) / 2
    shows = (value - middle) * (after - before) > 0
    return None if shows and regression.metric in outcome.disturbed_metrics else shows


def _run_to_repeat(store: Store, reviewed: Review, finding: Finding) -> Run:
    """The latest that has the worst cell: its environment is the one that is still installed."""
    history, worst = reviewed.history, finding.regressions[0]
    tracks = [at for at, each in enumerate(history.tracks) if (each.cell, each.machine) == (worst.cell, worst.machine)]
    run = store.read(history.runs[history.planned[tracks].nonzero()[1].max()].name)
    if run.imported:
        raise UserError(
            f"finding {finding.id} is in imported runs, which cannot be repeated. It is confirmed if later ones agree."
        )
    return run


def _check_machine(run: Run, python: Interpreter) -> None:
    with Session(Selection(device=run.plan.device_text), Settings(), python) as session:
        here = dataclasses.replace(run.environment, machine=session.description.environment.machine)
    device = run.plan.cells[0].device
    if (kind := here.machine_kind(device)) != run.environment.machine_kind(device):
        raise UserError(
            f"{run.name} ran on {run.environment.machine_kind(device)}, and this is {kind}. Confirm it there."
        )


def _vote(run: Run, suspects: Sequence[Regression], python: Interpreter, deadline: float) -> list[list[bool | None]]:
    plan, hashes = plan_here(run), {outcome.cell: outcome.workload_hash for outcome in run.outcomes}
    votes: list[list[bool | None]] = [[] for _ in suspects]
    for regression, own in zip(suspects, votes, strict=True):
        while None not in own and _AGREEING not in map(own.count, (True, False)) and time.monotonic() < deadline:
            (outcome,) = sample(plan, [regression.cell], python)
            own.append(_shows(regression, outcome, hashes[regression.cell]))
    return votes


def confirm(
    store: Store, reviewed: Review, finding: Finding, budget_s: float | None = None, python: str | None = None
) -> str:
    """Records which of its worst cells show the change again, and says so in a sentence."""
    if not finding.regressions or finding.state == "resolved":
        raise UserError(f"finding {finding.id} is resolved, so there is nothing to confirm.")
    run = _run_to_repeat(store, reviewed, finding)
    interpreter, planned = Interpreter.find(python or run.environment.python), set(run.plan.cells)
    worst = {each.cell: each for each in reversed(finding.regressions) if each.cell in planned}
    # Unlike latency, it can be trusted on a machine that has become busier.
    worst |= {
        each.cell: each
        for each in finding.regressions
        if each.metric == "speedup" and each.cell in planned and worst[each.cell].aspect is each.aspect
    }
    suspects = [worst[cell] for cell in finding.cells if cell in worst][:MOST_CELLS]
    waiting = functools.partial(logging.getLogger(__name__).warning, "Waiting for another measurement")
    with turn(run.plan.cells[0].device, run.plan.options.device_indices[:1], waiting):
        _check_machine(run, interpreter)
        votes = _vote(run, suspects, interpreter, time.monotonic() + (budget_s or math.inf))
    told = []
    for kind, verb, shown in ((CONFIRMED, "again", True), (REFUTED, "no longer", False)):
        if cells := [each for each, own in zip(suspects, votes, strict=True) if own.count(shown) == _AGREEING]:
            example = f"{cells[0].cell.workload} near {describe(cells[0].metric).format(cells[0].after)}"
            told.append(f"{plural(len(cells), 'cell')} of {len(suspects)} {verb} showed it ({example})")
            for aspect in dict.fromkeys(each.aspect for each in cells):
                alike = [each.cell for each in cells if each.aspect is aspect]
                decision = finding.decision(kind, f"{told[-1]}.", reviewed.latest_run)
                store.decide(dataclasses.replace(decision, cells=alike, aspect=aspect.name))
    undecided = (
        "No rerun could tell: the time ran out, the machine was busy, the cells failed, or the workload has been edited"
    )
    return f"{'; '.join(told) or undecided}."
