"""Measures a finding's cells again, to settle a suspicion without waiting for more nights."""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

from speedtrap.analysis.findings.finding import Finding
from speedtrap.analysis.findings.review import Review
from speedtrap.analysis.regressions import Regression
from speedtrap.compare import controls
from speedtrap.compare.rounds import BUDGET_PER_CELL_S
from speedtrap.compare.sequential import FEWEST_PAIRS
from speedtrap.core.cell import Outcome
from speedtrap.core.errors import UserError
from speedtrap.core.metrics import describe
from speedtrap.core.run import Run
from speedtrap.core.text import plural
from speedtrap.envs.interpreter import Interpreter
from speedtrap.runner.device_lock import turn
from speedtrap.runner.provenance import plan_here
from speedtrap.runner.rerun import Rerunner, project_folder
from speedtrap.store import Store
from speedtrap.store.decision import CONFIRMED, REFUTED

MOST_CELLS = 10
_UNDECIDED = (
    "No rerun could tell: the time ran out, the machine was busy, eager and compiled have slowed alike, "
    "the cells failed, or the workload has been edited"
)


def _run_to_repeat(store: Store, reviewed: Review, finding: Finding) -> Run:
    """The latest that has the worst cell: its environment is the one that is still installed."""
    history, worst = reviewed.history, finding.regressions[0]
    tracks = [
        at for at, track in enumerate(history.tracks) if (track.cell, track.machine) == (worst.cell, worst.machine)
    ]
    run = store.read(history.runs[history.planned[tracks].nonzero()[1].max()].name)
    if run.imported:
        raise UserError(
            f"finding {finding.id} is in imported runs, which cannot be repeated. It is confirmed if later ones agree."
        )
    return run


def _check_machine(run: Run, today: Rerunner) -> None:
    here, device = replace(run.environment, machine=today.check_device().machine), run.plan.cells[0].device
    if (kind := here.machine_kind(device)) != (wanted := run.environment.machine_kind(device)):
        raise UserError(f"{run.name} ran on {wanted}, and this is {kind}. Confirm it there.")


def _suspects(finding: Finding, run: Run) -> list[Regression]:
    """One regression for each of its worst cells. Speedup is preferred, since it holds its own control."""
    suspects = []
    for cell in [cell for cell in finding.cells if cell in run.plan.cells][:MOST_CELLS]:
        own = [regression for regression in finding.current if regression.cell == cell]
        alike = [regression for regression in own if regression.aspect is own[0].aspect]
        suspects.append(min(alike, key=lambda one: (one.metric != "speedup", one.metric == "eager_latency_ms")))
    return suspects


def _outcome_in(run: Run, suspect: Regression) -> Outcome:
    return next(outcome for outcome in run.outcomes if outcome.cell == suspect.cell)


def _outcome_before(suspect: Regression, base: Run, latest: Run) -> Outcome:
    """A cell that the base run lacks has no figures from before."""
    earlier = [outcome for outcome in base.outcomes if outcome.cell == suspect.cell and outcome.ran]
    return earlier[0] if earlier else replace(_outcome_in(latest, suspect), metrics={})


def _budget_for_pairs(process_s: float, left_s: float) -> float:
    """At most half of the time, since the stored level may be asked next. Zero if too few pairs would fit."""
    budget_s = min(left_s / 2, max(2 * BUDGET_PER_CELL_S, controls.MOST_PROCESSES * process_s))
    return budget_s if budget_s > 2 * FEWEST_PAIRS * process_s else 0


def _measure(
    store: Store, run: Run, suspects: Sequence[Regression], python: Interpreter, build: str | None, deadline: float
) -> Iterator[bool | None]:
    """For each suspect, whether it shows again. It stops early if the time is up."""
    plan, read = plan_here(run), functools.cache(store.read)

    with contextlib.ExitStack() as cleanup:

        @functools.cache
        def earlier_python(base: str, first: str) -> Interpreter | None:
            project = project_folder(plan, suspects[0].cell)
            return controls.earlier_python(read(base), read(first), python, project, build, deadline, cleanup)

        for suspect in itertools.takewhile(lambda _: time.monotonic() < deadline, suspects):
            own, shows = replace(plan, cells=[suspect.cell]), False
            process_s = _outcome_in(run, suspect).seconds.get("total", 0)
            with Rerunner(own, python) as today:
                _check_machine(run, today)
                if (
                    controls.metric_in_pairs(suspect)
                    and _budget_for_pairs(process_s, deadline - time.monotonic())
                    and (earlier := earlier_python(suspect.base_run, suspect.first_run))
                ):
                    # Building it has taken some of the time.
                    budget_s = _budget_for_pairs(process_s, deadline - time.monotonic())
                    # An earlier revision that no longer starts is no control.
                    with contextlib.suppress(UserError), Rerunner(own, earlier) as control:
                        shows = controls.shows_against_earlier(suspect, control, today, budget_s)
                    today.restart()
                stored = _outcome_before(suspect, read(suspect.base_run), run)
                yield shows or controls.shows_against_stored(suspect, stored, today, deadline)


def confirm(
    store: Store,
    reviewed: Review,
    finding: Finding,
    budget_s: float | None = None,
    python: str | None = None,
    build: str | None = None,
) -> str:
    """Records which of its worst cells show the change again, and says so. `build` runs in the control's checkout."""
    if not finding.regressions or finding.state == "resolved":
        raise UserError(f"finding {finding.id} is resolved, so there is nothing to confirm.")
    run = _run_to_repeat(store, reviewed, finding)
    interpreter, suspects = Interpreter.find(python or run.environment.python), _suspects(finding, run)
    with turn(run.plan.cells[0].device, run.plan.options.device_indices[:1], logging.getLogger(__name__).warning):
        answers = list(_measure(store, run, suspects, interpreter, build, time.monotonic() + (budget_s or math.inf)))
    told = []
    for kind, verb, shown in ((CONFIRMED, "again", True), (REFUTED, "no longer", False)):
        if decided := [suspect for suspect, answer in zip(suspects, answers, strict=False) if answer is shown]:
            example = f"{decided[0].cell.workload} near {describe(decided[0].metric).format(decided[0].after)}"
            told.append(f"{plural(len(decided), 'cell')} of {len(suspects)} {verb} showed it ({example})")
            for aspect in dict.fromkeys(suspect.aspect for suspect in decided):
                cells = [suspect.cell for suspect in decided if suspect.aspect is aspect]
                decision = finding.decision(kind, f"{told[-1]}.", reviewed.latest_run)
                store.decide(replace(decision, cells=cells, aspect=aspect.name))
    return f"{'; '.join(told) or _UNDECIDED}."
