"""Bisects a command, over a repository's commits or a package's versions."""

from __future__ import annotations

from pathlib import Path

from speedtrap.bisect.bisection import bisecting
from speedtrap.bisect.request import BisectRequest
from speedtrap.bisect.result import BisectResult
from speedtrap.bisect.revisions.chain import Chain
from speedtrap.bisect.revisions.commits import Commits
from speedtrap.bisect.subjects.commands import Command
from speedtrap.bisect.workspace import digest
from speedtrap.core.errors import UserError
from speedtrap.envs.torch_requirements import name_of

_DEEPER = (
    "To narrow it to a nightly and then to a commit, add --nightlies https://download.pytorch.org/whl/nightly/cpu "
    "(or your CUDA version's) and --source https://github.com/pytorch/pytorch."
)


def bisect_command(request: BisectRequest) -> BisectResult:
    name = digest(request, Path.cwd())
    with bisecting(name, request) as bisection:
        request.check()
        command = Command(request.command)
        if request.repo and not (request.build or request.recipe or request.requirements):
            command.check_program()
        chain = request.chain(bisection.workspace)
        if isinstance(chain, Commits):
            command.carry_scripts(chain.repository)
        bisection.trials.start(command, digest(name, chain.revisions[0], chain.revisions[-1], command.fingerprint()))
        bisection.search(chain)
        if request.package and bisection.result.verdict == "no_change":
            _check_python(command, chain)
        if name_of(request.package or "") == "torch" and bisection.result.culprits and not request.source:
            bisection.result.notes.append(_DEEPER)
    return bisection.result


def _check_python(command: Command, chain: Chain) -> None:
    """Only once the ends have agreed, since a program with a Python of its own may well start the right one."""
    with chain.builder.use(chain.revisions[0]) as prepared:
        python = command.own_python(prepared.variables)
        if python and Path(python).parent != Path(prepared.python.path).parent:
            raise UserError(
                f"the ends agree, but the command ran in {python}, which does not have the versions under test. "
                "Start it with plain `python`, or add its program with --with, as in --with pytest."
            )
