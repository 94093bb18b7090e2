"""Bisects a command, over a repository's commits or a package's versions."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path

from speedtrap.bisect.bisection import bisecting
from speedtrap.bisect.dependence import check_dependence
from speedtrap.bisect.request import BisectRequest
from speedtrap.bisect.result import BisectResult
from speedtrap.bisect.revisions.commits import Commits
from speedtrap.bisect.subjects.commands import Command
from speedtrap.bisect.workspace import digest
from speedtrap.core.errors import UserError
from speedtrap.envs.builds import CheckoutBuilder, PreparedRevision
from speedtrap.envs.torch_requirements import name_of

_DEEPER = (
    "To narrow it to a nightly and then to a commit, add --nightlies https://download.pytorch.org/whl/nightly/cpu "
    "(or your CUDA version's) and --source https://github.com/pytorch/pytorch. That index has about the last 60 "
    "nightlies, so an older release takes a dozen builds from source."
)


def bisect_command(request: BisectRequest) -> BisectResult:
    if request.figure and not request.kind:
        request = replace(request, kind="performance")
    name = digest(request, Path.cwd())
    with bisecting(name, request) as bisection:
        request.check()
        command = Command(request.command, request.figure_pattern())
        if request.repo and not (request.build or request.recipe or request.requirements):
            command.check_program()
        chain = request.chain(bisection.workspace)
        ends = chain.revisions[0], chain.revisions[-1]
        files = command.run_in(chain.repository, ends) if isinstance(chain, Commits) else None
        bisection.trials.start(command, digest(name, ends, command.contents()), files)
        bisection.search(chain)
        if bisection.result.verdict == "no_change":
            with bisection.checking():
                # A search that was resumed may not have built it.
                chain.builder.build(ends[1], bisection.workspace.log(ends[1]))
                with chain.builder.use(ends[1]) as prepared:
                    if request.package:
                        _check_package(name_of(request.package), command, prepared)
                    else:
                        command.check_files(prepared.folder)
                if bisection.ends_agree and isinstance(chain.builder, CheckoutBuilder):
                    check_dependence(bisection.trials, chain.builder, ends[1])
        if name_of(request.package or "") == "torch" and bisection.result.culprits and not request.source:
            bisection.result.notes.append(_DEEPER)
    return bisection.result


def _check_package(package: str, command: Command, prepared: PreparedRevision) -> None:
    """Only once the ends have agreed, since a program with a Python of its own may well start the right one."""
    python = command.own_python(prepared.variables)
    if python and Path(python).parent != Path(prepared.python.path).parent:
        raise UserError(
            f"the ends agree, but the command ran in {python}, which does not have the versions under test. "
            "Start it with plain `python`, or add its program with --with, as in --with pytest."
        )
    for folder in ("", *prepared.variables.get("PYTHONPATH", "").split(os.pathsep)):
        if (copy := prepared.folder / folder / package.replace("-", "_") / "__init__.py").is_file():
            raise UserError(
                f"the ends agree, but Python may have imported {copy.parent} in place of the versions under test. "
                "Start the search in another folder, and keep that one off PYTHONPATH."
            )
