"""Gives each revision of a package an environment: from an index, or from wheels that are built from its source."""

from __future__ import annotations

import contextlib
import re
import shlex
import shutil
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from uv import find_uv_bin

from speedtrap.core.environment import Environment, EnvironmentChange, diff
from speedtrap.core.errors import UserError
from speedtrap.core.secrets import without_secrets
from speedtrap.envs.builds import Builder, PreparedRevision, run_build
from speedtrap.envs.checkouts import Repository, short
from speedtrap.envs.commands import append
from speedtrap.envs.interpreter import Installation, Interpreter
from speedtrap.envs.layers import layer
from speedtrap.envs.torch_requirements import name_of
from speedtrap.envs.venvs import Environments, Resolution
from speedtrap.system.git import GitError, git, unlocated_variables

PYTORCH_RECIPE = f"sh {shlex.quote(str(Path(__file__).with_name('pytorch_recipe.sh')))}"
_ANY_PACKAGE = '"$UV" build --wheel'
_TORCH_COMPANIONS = ("torchvision", "torchaudio")


@dataclass
class Packages:
    """What every revision's environment holds besides the revision."""

    environments: Environments
    scratch: Path
    cpu: bool
    requirements: Sequence[str] = ()
    below: Installation | None = None
    """The user's environment, if each revision is to go in front of it, so that all else stays as it is."""
    held: dict[str, str] = field(default_factory=dict)
    """Each package at the version that it first had, which is at the good end if it is there."""

    def beside(self, own: Sequence[str]) -> list[str]:
        names, installed = {*map(name_of, own)}, self.below.packages if self.below else {}
        companions = [name for name in _TORCH_COMPANIONS if name in installed and "torch" in names]
        return [wanted for wanted in (*self.requirements, *companions) if name_of(wanted) not in names]

    def resolve(self, own: Sequence[str]) -> Resolution:
        like = self.held | self.below.versions if self.below else self.held
        resolution = self.environments.resolve([*own, *self.beside(own)], like, self.cpu)
        self.held = resolution.packages | self.held
        return resolution

    @contextlib.contextmanager
    def use(self, resolution: Resolution) -> Iterator[Interpreter]:
        with self.environments.use(resolution) as cached:
            folder = self.scratch / "layers" / resolution.key
            if self.below and not (folder / "made").exists():
                layer(folder, cached.installation(), self.below)
                (folder / "made").touch()
            yield Interpreter.at(folder) if self.below else cached


class _PackageBuilder(Builder):
    def __init__(self, packages: Packages, package: str) -> None:
        self._packages, self.package, self.environments = packages, package, packages.environments
        self._resolutions: dict[str, Resolution] = {}

    @abstractmethod
    def _requirements(self, revision: str) -> list[str]: ...

    def _folder(self, revision: str) -> Path:
        return Path.cwd()

    def resolve(self, revision: str) -> Resolution:
        if revision not in self._resolutions:
            self._resolutions[revision] = self._packages.resolve(self._requirements(revision))
        return self._resolutions[revision]

    def build(self, revision: str, log: Path) -> None:
        with self.use(revision):
            append(log, "\n".join(self.resolve(revision).lines))

    @contextlib.contextmanager
    def use(self, revision: str) -> Iterator[PreparedRevision]:
        with self._packages.use(self.resolve(revision)) as environment:
            variables = environment.activated(unlocated_variables())
            if variables.pop("PYTHONDONTWRITEBYTECODE", None):
                # Or each run spends seconds on compiling torch's sources. The user's folders still stay clean.
                variables["PYTHONPYCACHEPREFIX"] = str(environment.prefix / "bytecode")
            yield PreparedRevision(self._folder(revision), variables, environment)

    def changed_with(self, before: str, after: str) -> list[EnvironmentChange]:
        old, new = (Environment(packages=self.resolve(revision).packages) for revision in (before, after))
        others = [change for change in diff(old, new) if change.name != name_of(self.package)]
        return sorted(others, key=lambda change: change.name.startswith("nvidia-"))


class ReleaseBuilder(_PackageBuilder):
    def __init__(self, packages: Packages, package: str, variant: str | None = None) -> None:
        """`variant` is what follows the + of a version, such as `cu126`."""
        super().__init__(packages, package)
        self._suffix = f"+{variant}" if variant else ""

    def _requirements(self, revision: str) -> list[str]:
        return [f"{self.package}=={revision}{self._suffix}"]

    def version_files(self, revision: str) -> list[str]:
        """What the package's own version.py holds. Read and not imported, since the revision may be broken."""
        with self.environments.use(self.resolve(revision)) as environment:
            files = environment.installation().packages[name_of(self.package)].files or []
            return [file.read_text() for file in files if re.fullmatch(r"\w+/_?version\.py", str(file))]


class WheelBuilder(_PackageBuilder):
    """Builds every commit in one tree, so that a compiler cache sees the same paths, and keeps only the wheels."""

    def __init__(self, packages: Packages, package: str, source: str, command: str | None, in_tree: bool) -> None:
        """`source` is a folder or an address. With `in_tree`, commands run in a checkout of their commit."""
        super().__init__(packages, package)
        self._source, self._scratch, self._in_tree = source, packages.scratch, in_tree
        self._command = command or (PYTORCH_RECIPE if name_of(package) == "torch" else _ANY_PACKAGE)
        self._is_remote = bool(re.match(r"[\w+]+://|[\w.-]+@[\w.-]+:", source))
        self._repository = None if self._is_remote else Repository.find(Path(source).expanduser())
        if self._is_remote:
            try:
                git(Path.cwd(), "ls-remote", "--", source, "HEAD")
            except GitError as error:
                raise UserError(without_secrets(f"cannot read the repository {source}: {error}")) from None

    def repository(self) -> Repository:
        if not self._repository:
            if not (mirror := self._scratch / "source.git").exists():
                shutil.rmtree(draft := mirror.with_suffix(".part"), ignore_errors=True)
                git(mirror.parent, "clone", "--quiet", "--bare", "--single-branch", "--", self._source, str(draft))
                draft.rename(mirror)
            self._repository = Repository.find(mirror)
        return self._repository

    def fetch(self, commit: str) -> str:
        """Its full hash. Only our own mirror is fetched into."""
        if self._is_remote:
            self.repository().git("fetch", "--quiet", "origin", commit)
        try:
            return self.repository().resolve(commit)
        except UserError:
            raise UserError(
                f"{without_secrets(self._source)} lacks the commit {short(commit)}. Fetch there the branch that wheels "
                "are built from, which for PyTorch is `git fetch origin nightly main`."
            ) from None

    def _requirements(self, revision: str) -> list[str]:
        wheels = sorted((self._scratch / revision / "wheels").glob("*.whl"))
        return [f"{wheel.name.partition('-')[0]} @ {wheel.as_uri()}" for wheel in wheels]

    def _folder(self, revision: str) -> Path:
        return self._scratch / revision / "tree" if self._in_tree else Path.cwd()

    def build(self, revision: str, log: Path) -> None:
        if not (wheels := self._scratch / revision / "wheels").exists():
            made = self._make_wheels(revision, log)
            wheels.parent.mkdir(exist_ok=True)
            if self._in_tree:
                self.repository().check_out(revision, self._folder(revision), submodules=False)
            made.rename(wheels)
        super().build(revision, log)

    def _make_wheels(self, revision: str, log: Path) -> Path:
        tree, tools = self._scratch / "tree", self._scratch / "tools"
        for stale in tree.glob(".git/*.lock"):
            stale.unlink()
        self.repository().check_out(revision, tree)
        # What an earlier commit left behind could end up in this one's wheel.
        git(tree, "clean", "-ffdxq")
        build_tools = [] if self._command == _ANY_PACKAGE else ["pip", "setuptools"]
        with self.environments.use(self.environments.resolve(build_tools)) as base:
            variables = layer(tools, base.installation()).activated(unlocated_variables())
            variables |= self.environments.uv_variables() | {
                "UV": find_uv_bin(),
                "SPEEDTRAP_WITH": " ".join(map(name_of, self._packages.beside([self.package]))),
                "SPEEDTRAP_CPU": "1" if self._packages.cpu else "",
            }
            run_build(self._command, tree, variables, log, self.environments.deadline)
        if not any(tree.glob("dist/*.whl")):
            raise UserError("the build left no wheel in dist/")
        return tree / "dist"
