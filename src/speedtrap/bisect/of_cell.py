"""Bisects one cell: between ends that the user names, or over whatever changed between a finding's two runs."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from speedtrap.analysis.findings.finding import Finding
from speedtrap.analysis.regressions import Regression
from speedtrap.bisect.bisection import DEFAULT_THRESHOLD_PERCENT, Bisection, bisecting
from speedtrap.bisect.request import BisectRequest
from speedtrap.bisect.result import BisectResult
from speedtrap.bisect.revisions.chain import Chain
from speedtrap.bisect.revisions.commits import Commits
from speedtrap.bisect.subjects.cells import STATUS, CellSubject
from speedtrap.bisect.subjects.working_files import WorkingFiles
from speedtrap.bisect.workspace import Workspace, digest
from speedtrap.compare.controls import metric_in_pairs
from speedtrap.core.cell import Cell, Status
from speedtrap.core.environment import TORCH_COMMIT, EnvironmentChange
from speedtrap.core.errors import UserError, require_known
from speedtrap.core.metrics import METRICS
from speedtrap.core.run import Run
from speedtrap.core.text import listed
from speedtrap.envs.checkouts import short
from speedtrap.envs.installs import WheelBuilder
from speedtrap.envs.interpreter import Interpreter
from speedtrap.envs.rebuildable import comes_with_torch, rebuildable_changes
from speedtrap.envs.torch_requirements import name_of
from speedtrap.plan.selection import Selection
from speedtrap.plan.settings import load_settings
from speedtrap.runner.device_lock import turn
from speedtrap.runner.provenance import plan_here
from speedtrap.runner.rerun import project_folder
from speedtrap.runner.session import Session
from speedtrap.store import Store
from speedtrap.store.decision import BISECTED

_MOST_PACKAGES = 3
_MOST_CULPRITS_STORED = 100


def bisect_workload(
    selection: Selection,
    request: BisectRequest,
    metric: str | None,
    python_path: str | None,
    settings_path: Path | None,
) -> BisectResult:
    python, settings = (
        Interpreter.find(python_path or Interpreter.of_command(selection.command)),
        load_settings(settings_path),
    )
    metric = metric or (STATUS if request.kind == "functional" else "latency_ms")
    name = digest(selection, python, metric, request, Path.cwd())
    request = replace(request, kind="functional" if metric == STATUS else "performance")
    with bisecting(name, request) as bisection:
        request.check()
        require_known("metric", [metric], [*METRICS, STATUS])
        if request.command or request.figure or request.recipe or (request.repo and request.requirements):
            raise UserError(
                "--workload takes the place of a command, of --figure and --recipe, and of --with on a repository."
            )
        chain = request.chain(bisection.workspace, python, selection.device_name)
        if name_of(request.package or "") == "torch" and "torch" not in python.installation().packages:
            # Listing a file's workloads needs some torch.
            python = bisection.workspace.enter_context(chain.builder.use(chain.revisions[0])).python
        with Session(replace(selection, warm_compile=metric == "warm_compile_s"), settings, python) as session:
            plan = session.plan()
        if len(plan.cells) != 1:
            raise UserError(
                f"a search follows one cell, and these were chosen: {listed([*map(str, plan.cells)])}. "
                "Name a workload after a colon, and give --config, --mode or --dtype."
            )
        # The plan holds the workload's version and the config, so runs of an edited one are not resumed.
        ends, subject = (chain.revisions[0], chain.revisions[-1]), CellSubject(plan, plan.cells[0], metric)
        paths = [str(Path(source.place).absolute()) for source in selection.sources if source.is_file]
        files = WorkingFiles(chain.repository, ends, paths, ()) if isinstance(chain, Commits) else None
        _start(bisection, subject, digest(name, ends, plan), files)
        bisection.search(chain)
        _name_compiler_pass(bisection, subject, chain)
    return bisection.result


def bisect_finding(store: Store, finding: Finding, request: BisectRequest, as_of: str | None = None) -> BisectResult:
    """Attaches the result to the finding. Reports show it from the run `as_of` on, which is the latest by default."""
    if any((request.command, request.figure, request.good, request.bad, request.package, request.recipe, request.kind)):
        raise UserError("a finding names its own cell and ends. Leave out the command, --good, --bad and the like.")
    if not finding.regressions:
        raise UserError(f"finding {finding.id} no longer shows in the history, so there is nothing to search.")
    worst = _to_follow(finding)
    # A finding under the usual threshold must still be found again.
    threshold = request.threshold_percent or min(DEFAULT_THRESHOLD_PERCENT, 100 * math.expm1(worst.size / 2))
    request = replace(
        request, kind="functional" if worst.metric == STATUS else "performance", threshold_percent=threshold
    )
    with bisecting(finding.id, request) as bisection:
        base, new = store.heading(worst.base_run), store.heading(worst.first_run)
        plan = plan_here(new)
        changes = _to_search(base, new, worst.cell)
        python = Interpreter.find(new.environment.python if Path(new.environment.python).is_file() else None)
        request = replace(request, repo=request.repo or str(project_folder(plan, worst.cell)))
        subject = CellSubject(plan, worst.cell, worst.metric)
        _start(bisection, subject, digest(subject.title, base.name, new.name, request))
        chain_of = functools.partial(_chain, request, bisection.workspace, python, worst.cell.device)
        if chain := _search_each(bisection, changes, chain_of):
            _name_compiler_pass(bisection, subject, chain)
    result = bisection.result
    note, culprits = f"{result.message} {result.compiler_pass}".strip(), result.culprits[:_MOST_CULPRITS_STORED]
    store.decide(
        finding.decision(BISECTED, note, as_of or store.names()[-1], verdict=result.verdict, culprits=culprits)
    )
    return result


def _to_follow(finding: Finding) -> Regression:
    """Its worst; or the latency behind that, which can be timed in pairs, as a speedup or a rate cannot."""
    worst = finding.regressions[0]
    wanted = (worst.cell, worst.machine, worst.first_run, metric_in_pairs(worst))
    behind = (one for one in finding.regressions if (one.cell, one.machine, one.first_run, one.metric) == wanted)
    return next(behind, worst)


def _start(bisection: Bisection, subject: CellSubject, fingerprint: str, files: WorkingFiles | None = None) -> None:
    """The device is held until the bisection ends."""
    bisection.trials.start(subject, fingerprint, files)
    device, indices = subject.cell.device, subject.plan.options.device_indices[:1]
    bisection.workspace.enter_context(turn(device, indices, bisection.say))


def _name_compiler_pass(bisection: Bisection, subject: CellSubject, chain: Chain) -> None:
    """If the search has found a wrong result or a compile error, and time is left."""
    result, workspace = bisection.result, bisection.workspace
    kinds = {change.error_kind for change in result.changes if not change.is_fix}
    if not kinds & {Status.WRONG.value, Status.COMPILE_ERROR.value} or bisection.trials.must_stop:
        return
    revision = result.culprits[-1] if result.culprits[-1] in chain.revisions else chain.revisions[-1]
    bisection.say(f"Looking for the faulty pass in {short(revision)}, with torch's compiler bisector.")
    try:
        chain.builder.build(revision, log := workspace.log(revision))
        with chain.builder.use(revision) as prepared:
            result.compiler_pass = subject.bisect_compiler(prepared, log, workspace.seconds_left())
    except (UserError, TimeoutError) as error:
        result.notes.append(f"No pass could be named: {error}")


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
