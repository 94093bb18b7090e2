"""Bisects a finding: its worst cell, over whatever changed between its two runs."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from speedtrap.analysis.findings.finding import Finding
from speedtrap.bisect.bisection import DEFAULT_THRESHOLD_PERCENT, Bisection, BisectOptions, bisecting
from speedtrap.bisect.request import BisectRequest
from speedtrap.bisect.result import BisectResult
from speedtrap.bisect.revisions.chain import Chain
from speedtrap.bisect.revisions.commits import Commits
from speedtrap.bisect.subjects.cells import STATUS, CellSubject
from speedtrap.bisect.workspace import Workspace, digest
from speedtrap.core.cell import Cell
from speedtrap.core.decision import BISECTED
from speedtrap.core.environment import TORCH_COMMIT, EnvironmentChange
from speedtrap.core.errors import UserError
from speedtrap.core.run import Run
from speedtrap.core.text import listed
from speedtrap.envs.installs import WheelBuilder
from speedtrap.envs.interpreter import Interpreter
from speedtrap.envs.rebuildable import comes_with_torch, rebuildable_changes
from speedtrap.runner.provenance import plan_here
from speedtrap.runner.rerun import project_folder
from speedtrap.store import Store

_MOST_PACKAGES = 3
_MOST_CULPRITS_STORED = 100


def bisect_finding(
    store: Store, finding: Finding, request: BisectRequest, options: BisectOptions, as_of: str | None = None
) -> BisectResult:
    """Attaches the result to the finding. Reports show it from the run `as_of` on, which is the latest by default."""
    if request.command or request.good or request.bad or request.package or request.recipe or options.kind:
        raise UserError("a finding names its own cell and ends. Leave out the command, --good, --bad and the like.")
    if not finding.regressions:
        raise UserError(f"finding {finding.id} no longer shows in the history, so there is nothing to search.")
    worst = finding.regressions[0]
    # A finding under the usual threshold must still be found again.
    threshold = options.threshold_percent or min(DEFAULT_THRESHOLD_PERCENT, 100 * math.expm1(worst.size / 2))
    options = replace(
        options, kind="functional" if worst.metric == STATUS else "performance", threshold_percent=threshold
    )
    with bisecting(finding.id, options) as bisection:
        base, new = store.heading(worst.base_run), store.heading(worst.first_run)
        plan = plan_here(new)
        changes = _to_search(base, new, worst.cell)
        python = Interpreter.find(new.environment.python if Path(new.environment.python).is_file() else None)
        request = replace(request, repo=request.repo or str(project_folder(plan, worst.cell)))
        subject = CellSubject(plan, worst.cell, worst.metric)
        with subject.searched_in(bisection, digest(subject.title, base.name, new.name, request, threshold)):
            chain_of = functools.partial(_chain, request, bisection.workspace, python, worst.cell.device)
            if chain := _search_each(bisection, changes, chain_of):
                subject.name_compiler_pass(bisection, chain)
    result = bisection.result
    note, culprits = f"{result.message} {result.compiler_pass}".strip(), result.culprits[:_MOST_CULPRITS_STORED]
    store.decide(
        finding.decision(BISECTED, note, as_of or store.names()[-1], verdict=result.verdict, culprits=culprits)
    )
    return result


def _search_each(
    bisection: Bisection, changes: list[EnvironmentChange], chain_of: Callable[[EnvironmentChange], Chain]
) -> Chain | None:
    """The first in which the change shows."""
    result = bisection.result
    tried: dict[str, UserError | str] = {}
    for change in changes:
        name = {"project": "the project", "torch": "torch"}.get(change.kind, change.name)
        try:
            bisection.search(chain := chain_of(change))
        except UserError as error:
            tried[name] = error
            continue
        if result.changes or bisection.is_cut_short:
            result.notes += [f"In {other}: {why}" for other, why in tried.items()]
            return chain if result.changes else None
        tried[name] = result.message
    result.message = " ".join(f"In {name}: {why}" for name, why in tried.items())
    if all(isinstance(why, UserError) for why in tried.values()):
        raise UserError(result.message)
    if any(isinstance(why, UserError) for why in tried.values()):
        result.verdict = "inconclusive"
    return None


def _to_search(base: Run, new: Run, cell: Cell) -> list[EnvironmentChange]:
    """The cheapest first: the project, torch, and then a few other packages, led by those that the workload imports."""
    if base.imported or new.imported:
        raise UserError(
            f"{base.name} or {new.name} was imported, so its cells cannot be run again. Bisect a command instead."
        )
    if not (changes := rebuildable_changes(base, new, has_torch_source=True)):
        others = listed([change.label for change in new.changes_since(base)])
        others = others or ("the uncommitted changes that they ran with" if new.project.dirty else "the machine")
        raise UserError(f"no commits or versions lie between {base.name} and {new.name} to search. Look at {others}.")
    used = {module.partition(".")[0] for module in new.plan.entry(cell).imports}
    packages = [change for change in changes if change.kind == "package" and not comes_with_torch(change, changes)]
    packages.sort(key=lambda change: change.name not in used)
    return [change for change in changes if change.kind != "package"] + packages[:_MOST_PACKAGES]


def _chain(
    request: BisectRequest, workspace: Workspace, python: Interpreter, device: str, change: EnvironmentChange
) -> Chain:
    good, bad = change.before, change.after
    if change.kind == "project":
        return replace(request, good=good, bad=bad).chain(workspace, python)
    if change.name == TORCH_COMMIT:
        if not request.source:
            raise UserError("it was built from source. Name its repository with --source.")
        wheels = WheelBuilder(request.packages(workspace, python, device), "torch", request.source, None, in_tree=False)
        return Commits.between(wheels.repository(), wheels, wheels.fetch(good), wheels.fetch(bad))
    if good.partition("+")[2] != bad.partition("+")[2]:
        good, bad = good.partition("+")[0], bad.partition("+")[0]
    source = request.source if change.kind == "torch" else None
    versions = replace(request, repo=None, package=change.name, good=good, bad=bad, build=None, source=source)
    return versions.chain(workspace, python, device)
