"""Bisects a command, over a repository's commits or a package's versions."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement

from speedtrap.bisect.bisection import BisectOptions, bisecting
from speedtrap.bisect.result import BisectObserver, BisectResult
from speedtrap.bisect.revisions.builds import CheckoutBuilder
from speedtrap.bisect.revisions.chain import Chain
from speedtrap.bisect.revisions.commits import Commits
from speedtrap.bisect.revisions.installs import Packages, ReleaseBuilder, WheelBuilder, name_of
from speedtrap.bisect.revisions.versions import Versions
from speedtrap.bisect.subjects.commands import Command
from speedtrap.bisect.workspace import Workspace, default_logs, digest
from speedtrap.core.errors import UserError
from speedtrap.envs.checkouts import Repository
from speedtrap.envs.indexes import Indexes
from speedtrap.envs.torch_requirements import has_accelerator
from speedtrap.envs.venvs import Environments

_COMPANIONS = ("torchvision", "torchaudio")
_DEEPER = (
    "To narrow it to a nightly and then to a commit, add --nightlies https://download.pytorch.org/whl/nightly/cpu "
    "(or your CUDA version's) and --source https://github.com/pytorch/pytorch."
)


@dataclass(frozen=True)
class BisectRequest:
    """The options of `speedtrap bisect` that say what to search."""

    good: str = ""
    bad: str = ""
    command: tuple[str, ...] = ()
    repo: str | None = None
    package: str | None = None
    build: str | None = None
    recipe: str | None = None
    requirements: tuple[str, ...] = ()
    nightlies: str | None = None
    source: str | None = None

    def packages(
        self, workspace: Workspace, cpu: bool, python: str | None = None, beside: Mapping[str, str] | None = None
    ) -> Packages:
        """`beside` holds the packages of an environment that each version is to go in front of."""
        indexes = Indexes.configured().adding(self.nightlies) if self.nightlies else None
        held = {name_of(name): version for name, version in (beside or {}).items()}
        companions = [name for name in _COMPANIONS if name in held and name_of(self.package or "") == "torch"]
        return Packages(Environments(python, indexes, workspace.deadline), [*self.requirements, *companions], cpu, held)

    def versions(self, packages: Packages, workspace: Workspace) -> Versions:
        assert self.package
        source = (
            WheelBuilder(packages, self.package, self.source, workspace, self.build, False) if self.source else None
        )
        variants = {end.partition("+")[2] for end in (self.good, self.bad)} - {""}
        if len(variants) > 1:
            raise UserError(f"{self.good} and {self.bad} are different variants. `speedtrap compare` compares those.")
        releases = ReleaseBuilder(packages, self.package, *variants)
        narrows = bool(self.nightlies or self.source) or name_of(self.package) == "torch"
        chain = Versions.between(releases, self.good, self.bad, narrows, source)
        for end in (chain.revisions[0], chain.revisions[-1]):
            releases.resolve(end)
        return chain


def bisect_command(
    request: BisectRequest, options: BisectOptions, store: Path, observer: BisectObserver
) -> BisectResult:
    name = digest(request, options.kind, options.threshold_percent, options.timeout_s, Path.cwd())
    with bisecting(options.logs or default_logs(store, name), options, observer) as bisection:
        check(request)
        command = Command(request.command)
        if request.repo and not (request.build or request.recipe or request.requirements):
            command.check_program()
        chain = _chain(request, bisection.workspace)
        if isinstance(chain, Commits):
            command.carry_scripts(chain.repository)
        bisection.start(command, digest(name, chain.revisions[0], chain.revisions[-1], command.fingerprint()))
        bisection.search(chain)
        if request.package and bisection.result.verdict == "no_change":
            _check_python(command, chain)
        if name_of(request.package or "") == "torch" and bisection.result.culprits and not request.source:
            bisection.result.notes.append(_DEEPER)
    return bisection.result


def _check_python(command: Command, chain: Chain) -> None:
    """Only once the ends have agreed, since a program with a Python of its own may well start the right one."""
    with chain.builder.site(chain.revisions[0]) as site:
        if (python := command.own_python(site.variables)) and Path(python).parent != Path(site.python).parent:
            raise UserError(
                f"the ends agree, but the command ran in {python}, which does not have the versions under test. "
                "Start it with plain `python`, or add its program with --with, as in --with pytest."
            )


def check(request: BisectRequest) -> None:
    if bool(request.repo) == bool(request.package):
        raise UserError("say what to search, with one of --repo DIR, --package NAME and --finding ID.")
    if not (request.good.strip() and request.bad.strip()):
        raise UserError("give both ends, with --good and --bad.")
    if request.repo and (request.nightlies or request.source):
        raise UserError("--nightlies and --source go with --package.")
    if request.package and request.recipe:
        raise UserError("--recipe goes with --repo. With --package torch, --source uses it already.")
    if request.package and request.build and not request.source:
        raise UserError("a package's versions need no --build. To build the commits between them, add --source.")
    if request.package:
        try:
            parsed = Requirement(request.package)
        except InvalidRequirement:
            parsed = None
        if not parsed or parsed.specifier or parsed.url or parsed.marker:
            raise UserError(f"--package takes a name, such as torch, and {request.package!r} is not one.")


def _chain(request: BisectRequest, workspace: Workspace) -> Chain:
    cpu = not has_accelerator()
    if not request.repo:
        return request.versions(request.packages(workspace, cpu), workspace)
    repository = Repository.find(Path(request.repo).expanduser())
    good, bad = repository.resolve(request.good), repository.resolve(request.bad)
    if request.recipe:
        wheels = WheelBuilder(request.packages(workspace, cpu), "torch", request.repo, workspace, request.build, True)
        return Commits.between(repository, wheels, good, bad)
    python = None
    if request.requirements:
        packages = request.packages(workspace, cpu)
        resolution = packages.resolve(["pip"] if request.build else [])
        python = workspace.enter_context(packages.environments.use(resolution)).python.path
    return Commits.between(repository, CheckoutBuilder(repository, workspace, request.build, python), good, bad)
