"""Bisects a finding: its worst cell, over whatever changed between its two runs."""

from __future__ import annotations

import contextlib
import functools
import math
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from speedtrap.analysis.findings.finding import Finding
from speedtrap.bisect.bisection import DEFAULT_THRESHOLD_PERCENT, Bisection, BisectOptions, bisecting
from speedtrap.bisect.of_command import BisectRequest
from speedtrap.bisect.result import BisectObserver, BisectResult
from speedtrap.bisect.revisions.builds import CheckoutBuilder
from speedtrap.bisect.revisions.chain import Chain
from speedtrap.bisect.revisions.commits import Commits
from speedtrap.bisect.revisions.installs import Packages, WheelBuilder, name_of
from speedtrap.bisect.subjects.cells import STATUS, CellSubject, name_guilty_pass
from speedtrap.bisect.workspace import Workspace, default_logs, digest
from speedtrap.core.cell import Cell, Status
from speedtrap.core.decision import BISECTED
from speedtrap.core.errors import UserError
from speedtrap.envs.checkouts import Repository
from speedtrap.envs.interpreter import Interpreter
from speedtrap.plan.selection import Source
from speedtrap.runner.device_lock import WAITING, turn
from speedtrap.runner.provenance import plan_here
from speedtrap.store import Store

_MOST_PACKAGES = 3
_COMES_WITH_TORCH = re.compile(r"torch|torchvision|torchaudio|(pytorch-)?triton.*|nvidia-.*|cuda-.*")
_MOST_CULPRITS_STORED = 100


def bisect_finding(
    store: Store,
    finding: Finding,
    budget_s: float | None = None,
    build: str | None = None,
    *,
    as_of: str | None = None,
    observer: BisectObserver | None = None,
    request: BisectRequest | None = None,
    options: BisectOptions | None = None,
) -> BisectResult:
    """Attaches the result to the finding. `build` runs in each checkout of the project.

    Reports show it from the run `as_of` on, which is the latest by default.
    """
    if not finding.regressions:
        raise UserError(f"finding {finding.id} no longer shows in the history, so there is nothing to search.")
    request, options, worst = (
        request or BisectRequest(build=build),
        options or BisectOptions(budget_s=budget_s),
        finding.regressions[0],
    )
    # A finding under the usual threshold must still be found again.
    threshold = options.threshold_percent or min(DEFAULT_THRESHOLD_PERCENT, 100 * math.expm1(worst.size / 2))
    options = replace(
        options, kind="functional" if worst.metric == STATUS else "performance", threshold_percent=threshold
    )
    observer = observer or BisectObserver()
    with bisecting(options.logs or default_logs(store.path, finding.id), options, observer) as bisection:
        causes = _Causes(store, worst.base_run, worst.first_run, worst.cell, request, bisection.workspace)
        chains, plan = causes.chains(), causes.new.plan
        project = causes.repository.root if causes.repository else None
        subject = CellSubject(plan, worst.cell, worst.metric, causes.python, project, bisection.workspace)
        bisection.start(subject, digest(subject.title, worst.base_run, worst.first_run, request, threshold))
        with turn(worst.cell.device, plan.options.device_indices[:1], lambda: observer.say(WAITING)):
            chain = _search_each(bisection, chains)
            if chain and worst.after in (Status.WRONG, Status.COMPILE_ERROR):
                name_guilty_pass(bisection, chain, subject, observer)
    result = bisection.result
    note, culprits = f"{result.message} {result.guilt}".strip(), result.culprits[:_MOST_CULPRITS_STORED]
    store.decide(
        finding.decision(BISECTED, note, as_of or store.names()[-1], verdict=result.verdict, culprits=culprits)
    )
    return result


def _search_each(bisection: Bisection, chains: dict[str, Callable[[], Chain]]) -> Chain | None:
    """The first in which the change shows."""
    result = bisection.result
    tried: dict[str, UserError | str] = {}
    for name, make in chains.items():
        try:
            bisection.search(chain := make())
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


class _Causes:
    """What differs between two runs, and can be searched."""

    def __init__(
        self, store: Store, base: str, new: str, cell: Cell, request: BisectRequest, workspace: Workspace
    ) -> None:
        self.base, self.new = store.heading(base), store.heading(new)
        self._cell, self._request, self._workspace = cell, request, workspace
        if self.base.imported or self.new.imported:
            raise UserError(
                f"{base} or {new} was imported, so its cells cannot be run again. Bisect a command instead."
            )
        self.new = replace(self.new, plan=plan_here(self.new))
        recorded = self.new.environment.python
        self.python = Interpreter.find(recorded if Path(recorded).is_file() else None)
        self.repository = self._find_repository()

    def _find_repository(self) -> Repository | None:
        source = Source.parse(self.new.plan.entry(self._cell).builder)
        for folder in (self._request.repo, source.is_file and Path(source.place).parent, Path.cwd()):
            with contextlib.suppress(UserError):
                if folder:
                    return Repository.find(Path(folder))
        return None

    def chains(self) -> dict[str, Callable[[], Chain]]:
        """By name, the cheapest to search first."""
        old, new = self.base.environment, self.new.environment
        chains: dict[str, Callable[[], Chain]] = {}
        if self.base.project.commit and self.new.project.commit not in ("", self.base.project.commit):
            chains["the project"] = self._project
        if (old.torch_version, old.torch_commit) != (new.torch_version, new.torch_commit):
            chains["torch"] = self._torch
        changed = [name for name, version in new.packages.items() if old.packages.get(name, version) != version]
        others = [name for name in changed if not ("torch" in chains and _COMES_WITH_TORCH.fullmatch(name_of(name)))]
        used = {module.partition(".")[0] for module in self.new.plan.entry(self._cell).imports}
        for name in sorted(others, key=lambda name: name not in used)[:_MOST_PACKAGES]:
            chains[name] = functools.partial(self._versions, name, old.packages[name], new.packages[name])
        if not chains:
            dirty = self.base.project.dirty or self.new.project.dirty
            raise UserError(
                f"{self.base.name} and {self.new.name} have the same project commit and packages, so there is nothing "
                f"to search. Look at {'the uncommitted changes that they ran with' if dirty else 'the machine'}."
            )
        return chains

    def _project(self) -> Chain:
        if not self.repository:
            raise UserError("its repository is not here. Name it with --repo.")
        trees = CheckoutBuilder(self.repository, self._workspace, self._request.build, self.python.path)
        return Commits.between(self.repository, trees, self.base.project.commit, self.new.project.commit)

    def _packages(self, package: str) -> Packages:
        installed, cpu = self.new.environment.packages, self._cell.device == "cpu"
        return replace(self._request, package=package).packages(self._workspace, cpu, self.python.path, installed)

    def _torch(self) -> Chain:
        old, new = self.base.environment, self.new.environment
        versions = [each.packages.get("torch", each.torch_version) for each in (old, new)]
        if not any("+git" in version for version in versions) and versions[0] != versions[1]:
            return self._versions("torch", *versions)
        if not (source := self._request.source):
            raise UserError("it was built from source. Name its repository with --source.")
        wheels = WheelBuilder(self._packages("torch"), "torch", source, self._workspace, None, in_tree=False)
        return Commits.between(wheels.repository(), wheels, *map(wheels.fetch, (old.torch_commit, new.torch_commit)))

    def _versions(self, package: str, good: str, bad: str) -> Chain:
        if good.partition("+")[2] != bad.partition("+")[2]:
            good, bad = good.partition("+")[0], bad.partition("+")[0]
        source = self._request.source if package == "torch" else None
        request = replace(self._request, package=package, good=good, bad=bad, build=None, source=source)
        return request.versions(self._packages(package), self._workspace)
