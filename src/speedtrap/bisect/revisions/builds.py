"""Builds each commit in a checkout of its own, which is kept so that running it again costs no second build."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

from speedtrap.bisect.revisions.chain import Builder, BuildError, PreparedRevision
from speedtrap.bisect.subjects.commands import append, execute
from speedtrap.bisect.subjects.readings import read_error
from speedtrap.bisect.workspace import Workspace
from speedtrap.envs.checkouts import Repository
from speedtrap.envs.layers import Installation, layer
from speedtrap.envs.venvs import VirtualEnvironment
from speedtrap.system.git import GitError, unlocated_variables


def run_build(command: str, folder: Path, variables: Mapping[str, str], log: Path, workspace: Workspace) -> None:
    finished = execute(["/bin/sh", "-c", command], folder, variables, log, workspace.seconds_left())
    if finished.code is None:
        raise TimeoutError
    if finished.code:
        raise BuildError(f"{finished.how}: {read_error(finished.output, finished.errors)}".rstrip(": "))


def check_out(repository: Repository, commit: str, folder: Path, log: Path, submodules: bool = True) -> None:
    try:
        repository.check_out(commit, folder, submodules)
    except GitError as error:
        append(log, str(error))
        raise BuildError(f"its checkout failed: {str(error).splitlines()[-1]}") from None


class CheckoutBuilder(Builder):
    def __init__(
        self, repository: Repository, workspace: Workspace, command: str | None = None, python: str | None = None
    ) -> None:
        """`python` is that of the environment to run in; by default, the one on PATH."""
        self._repository, self._workspace, self._command = repository, workspace, command
        self._chosen = python
        python = python or shutil.which("python") or shutil.which("python3")
        self._python = Installation.of(python, repository.root) if python else None
        self._imported = self._python.imports_from(repository.root) if self._python else []

    def build(self, revision: str, log: Path) -> None:
        if ((home := self._workspace.scratch / revision) / "built").exists():
            return
        shutil.rmtree(home, ignore_errors=True)
        check_out(self._repository, revision, self._tree(revision), log)
        if self._command:
            if self._python:
                # A build may well install something, and the user's environment is not ours to change.
                layer(home / "environment", self._python, first=self._own_folders(revision))
            try:
                with self.site(revision) as site:
                    run_build(self._command, site.folder, site.variables, log, self._workspace)
            except BuildError:
                shutil.rmtree(home, ignore_errors=True)
                raise
        (home / "built").touch()

    def _tree(self, revision: str) -> Path:
        return self._workspace.scratch / revision / "tree" / self._repository.root.name

    def _own_folders(self, revision: str) -> list[Path]:
        """They must be imported first, or every commit would run the user's working copy."""
        return [self._tree(revision) / folder for folder in self._imported]

    @contextlib.contextmanager
    def site(self, revision: str) -> Iterator[PreparedRevision]:
        tree, private = self._tree(revision), self._workspace.scratch / revision / "environment"
        python, variables = str(private / "bin" / "python") if private.exists() else self._chosen, unlocated_variables()
        if python:
            variables = VirtualEnvironment(Path(python).parents[1]).activated(variables)
        if self._imported and (variables.get("PYTHONPATH") or not private.exists()):
            # What the build installed comes before its sources, which may lack the compiled parts.
            folders = [*private.glob("lib/*/site-packages"), *self._own_folders(revision)]
            variables["PYTHONPATH"] = os.pathsep.join(filter(None, [*map(str, folders), variables.get("PYTHONPATH")]))
        yield PreparedRevision(tree, variables, python or "")
