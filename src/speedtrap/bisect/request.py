"""What to search, and the chain of revisions that this stands for."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from speedtrap.bisect.classify import Kind
from speedtrap.bisect.result import BisectResult
from speedtrap.bisect.revisions.chain import Chain
from speedtrap.bisect.revisions.commits import Commits
from speedtrap.bisect.revisions.versions import Versions
from speedtrap.bisect.workspace import Workspace
from speedtrap.core.errors import UserError
from speedtrap.envs.builds import CheckoutBuilder
from speedtrap.envs.checkouts import Repository
from speedtrap.envs.indexes import Indexes
from speedtrap.envs.installs import Packages, ReleaseBuilder, WheelBuilder
from speedtrap.envs.interpreter import Interpreter
from speedtrap.envs.torch_requirements import is_cpu_work, name_of
from speedtrap.envs.venvs import Environments


@dataclass(frozen=True)
class BisectRequest:
    """The options of `speedtrap bisect`. Its repr holds those that make it the same search when it is resumed."""

    store: Path = field(repr=False)
    say: Callable[[str], None] = field(repr=False)
    keep: Callable[[BisectResult], None] = field(repr=False)
    """Called as the search starts, and again however it ends."""
    budget_s: float | None = field(default=None, repr=False)
    logs: Path | None = field(default=None, repr=False)
    kind: Kind | None = None
    """None to go by what the ends print."""
    threshold_percent: float | None = None
    timeout_s: float | None = None
    good: str = ""
    bad: str = ""
    command: tuple[str, ...] = ()
    figure: str | None = None
    repo: str | None = None
    package: str | None = None
    build: str | None = None
    recipe: str | None = None
    requirements: tuple[str, ...] = ()
    nightlies: str | None = None
    source: str | None = None

    def check(self) -> None:
        if bool(self.repo) == bool(self.package):
            raise UserError("say what to search, with one of --repo DIR, --package NAME and --finding ID.")
        if not (self.good.strip() and self.bad.strip()):
            raise UserError("give both ends, with --good and --bad.")
        if self.repo and (self.source or (self.nightlies and not self.recipe)):
            raise UserError("--nightlies and --source go with --package.")
        if self.figure and self.kind == "functional":
            raise UserError("--figure goes with --type performance.")
        if self.package and self.recipe:
            raise UserError("--recipe goes with --repo. With --package torch, --source uses it already.")
        if self.package and self.build and not self.source:
            raise UserError("a package's versions need no --build. To build the commits between them, add --source.")
        if self.package and not re.fullmatch(r"\w[\w.-]*(\[[\w.,\s-]*\])?", self.package):
            raise UserError(f"--package takes a name, such as torch, and {self.package!r} is not one.")

    def figure_pattern(self) -> re.Pattern[str] | None:
        try:
            return re.compile(self.figure, re.MULTILINE) if self.figure else None
        except re.error as error:
            raise UserError(f"--figure takes a regular expression, such as 'mean: (\\S+ ms)': {error}.") from None

    def chain(self, workspace: Workspace, python: Interpreter | None = None, device: str = "") -> Chain:
        """With `python`, each revision goes in front of that environment."""
        if not self.repo:
            return self._versions(self.packages(workspace, python, device))
        repository = Repository.find(Path(self.repo).expanduser())
        good, bad = repository.resolve(self.good), repository.resolve(self.bad)
        if self.recipe:
            wheels = WheelBuilder(self.packages(workspace), "torch", self.repo, self.build, in_tree=True)
            return Commits.between(repository, wheels, good, bad)
        if self.requirements and not python:
            packages = self.packages(workspace)
            python = workspace.enter_context(packages.use(packages.resolve(["pip"] if self.build else [])))
        builder = CheckoutBuilder(repository, python, self.build, workspace.scratch, workspace.deadline)
        return Commits.between(repository, builder, good, bad)

    def packages(self, workspace: Workspace, python: Interpreter | None = None, device: str = "") -> Packages:
        indexes = Indexes.configured().adding(self.nightlies) if self.nightlies else None
        environments = Environments(python.path if python else None, indexes, workspace.deadline)
        below = python.installation() if python else None
        return Packages(environments, workspace.scratch, is_cpu_work(device), self.requirements, below)

    def _versions(self, packages: Packages) -> Versions:
        assert self.package
        source = WheelBuilder(packages, self.package, self.source, self.build, in_tree=False) if self.source else None
        variants = {end.partition("+")[2] for end in (self.good, self.bad)} - {""}
        if len(variants) > 1:
            raise UserError(f"{self.good} and {self.bad} are different variants. `speedtrap compare` compares those.")
        releases = ReleaseBuilder(packages, self.package, *variants)
        narrows = bool(self.nightlies or self.source) or name_of(self.package) == "torch"
        chain = Versions.between(releases, self.good, self.bad, narrows, source)
        for end in (chain.revisions[0], chain.revisions[-1]):
            releases.resolve(end)
        return chain
