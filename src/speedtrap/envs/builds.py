"""How a revision is made ready to run, for compare, confirm and bisect. `installs` has the builders of packages."""

from __future__ import annotations

import contextlib
import os
import shutil
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from speedtrap.core.environment import EnvironmentChange
from speedtrap.core.errors import UserError
from speedtrap.envs.checkouts import Repository
from speedtrap.envs.commands import execute, read_error
from speedtrap.envs.interpreter import Interpreter, Overlay
from speedtrap.envs.layers import layer, own_packages
from speedtrap.system.git import unlocated_variables


@dataclass(frozen=True)
class PreparedRevision:
    """A command runs in `folder` with `variables`. A cell is measured with `python`."""

    folder: Path
    variables: dict[str, str]
    python: Interpreter


class Builder(ABC):
    @abstractmethod
    def build(self, revision: str, log: Path) -> None:
        """Quick if it has been done before. Raises `UserError`, or `TimeoutError` once the deadline is past."""

    @abstractmethod
    def use(self, revision: str) -> contextlib.AbstractContextManager[PreparedRevision]:
        """For a revision that has been built."""

    def changed_with(self, before: str, after: str) -> list[EnvironmentChange]:
        """The other packages that could not be held fixed between two built revisions."""
        return []


def run_build(command: str, folder: Path, variables: Mapping[str, str], log: Path, deadline: float) -> None:
    finished = execute(["/bin/sh", "-c", command], folder, variables, log, deadline - time.monotonic())
    if finished.code is None:
        raise TimeoutError("the build ran out of time")
    if finished.code:
        raise UserError(f"{finished.how}: {read_error(finished.output, finished.errors)}".rstrip(": "))


class CheckoutBuilder(Builder):
    """Builds each commit in a checkout of its own, which is kept so that running it again costs no second build."""

    def __init__(
        self, repository: Repository, python: Interpreter | None, command: str | None, scratch: Path, deadline: float
    ) -> None:
        """`python` is that of the environment to run in. Without it, commands find whichever is on PATH."""
        self._repository, self._python, self._command = repository, python, command
        self._scratch, self._deadline = scratch, deadline
        self._installation = python.installation(repository.root) if python else None
        if not python and (on_path := shutil.which("python") or shutil.which("python3")):
            # The command may well need no Python.
            with contextlib.suppress(UserError):
                self._installation = Interpreter(on_path).installation(repository.root)
        self._imported = self._installation.imports_from(repository.root) if self._installation else []

    def build(self, revision: str, log: Path) -> None:
        if ((home := self._scratch / revision) / "built").exists():
            return
        shutil.rmtree(home, ignore_errors=True)
        self._repository.check_out(revision, self._tree(revision))
        if self._command:
            if self._installation:
                # A build may well install something, and neither the user's environment nor a cached one is ours.
                layer(self._private(revision).prefix, self._installation, first=self._own_folders(revision))
            try:
                with self.use(revision) as prepared:
                    command = self._repository.redirect(self._command, prepared.folder)
                    run_build(command, prepared.folder, prepared.variables, log, self._deadline)
            except UserError:
                shutil.rmtree(home, ignore_errors=True)
                raise
        (home / "built").touch()

    def _tree(self, revision: str) -> Path:
        return self._scratch / revision / "tree" / self._repository.root.name

    def _private(self, revision: str) -> Interpreter:
        return Interpreter.at(self._scratch / revision / "environment")

    def products(self, revision: str) -> list[Path]:
        """What is the revision's own: its checkout, and what its build installed."""
        private = self._private(revision)
        return [self._tree(revision), *(own_packages(private) if private.prefix.exists() else [])]

    def _own_folders(self, revision: str) -> list[Path]:
        """They must be imported first, or every commit would run the user's working copy."""
        return [self._tree(revision) / folder for folder in self._imported]

    @contextlib.contextmanager
    def use(self, revision: str) -> Iterator[PreparedRevision]:
        tree, private = self._tree(revision), self._private(revision)
        python, folders = Interpreter.find(self._python), self._own_folders(revision)
        # A home that is a repository still holds the user's caches.
        variables = {
            name: value if name == "HOME" else self._repository.redirect(value, tree)
            for name, value in unlocated_variables().items()
        }
        if self._python:
            variables = python.activated(variables)
        if private.prefix.exists():
            variables = private.activated(variables)
            # What the build installed comes before its sources, which may lack the compiled parts.
            folders.insert(0, private.site_packages)
            # If it installed nothing, cells keep the Python whose toolchain is warm already.
            python = private if own_packages(private) else python
        if self._imported and (variables.get("PYTHONPATH") or not private.prefix.exists()):
            variables["PYTHONPATH"] = os.pathsep.join(filter(None, [*map(str, folders), variables.get("PYTHONPATH")]))
        yield PreparedRevision(
            tree, variables, Interpreter(python.path, Overlay(self._repository.root, tree.resolve()))
        )
