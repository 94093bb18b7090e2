"""From what a user says of a comparison's two sides to a Python, a checkout and a config for each."""

from __future__ import annotations

import contextlib
import dataclasses
import re
import subprocess
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from speedtrap.core.errors import UserError
from speedtrap.core.secrets import without_secrets
from speedtrap.envs import implied_packages
from speedtrap.envs.checkouts import Repository
from speedtrap.envs.interpreter import Interpreter, Overlay
from speedtrap.envs.layers import Installation, layer
from speedtrap.envs.torch_requirements import by_name, has_accelerator
from speedtrap.envs.venvs import Environments, Resolution
from speedtrap.plan.selection import Selection, Source
from speedtrap.system.git import unlocated_variables

_REQUIREMENT = re.compile(r"[A-Za-z0-9][\w.-]*(\[[\w.,\s-]*\])?\s*([=!~]=|[<>@]).*|.*\.whl")


@dataclass(frozen=True)
class SideSpec:
    """What is not given is as it is here."""

    label: str = "here"
    python: str = ""
    requirements: tuple[str, ...] = ()
    revision: str = ""
    config: str = ""

    @classmethod
    def parse(cls, texts: Sequence[str]) -> SideSpec:
        parts: dict[str, list[str]] = {"python": [], "requirements": [], "git": [], "config": []}
        for text in texts:
            kind, value = _kind_of(text.strip())
            parts[kind].append(value)
        for kind, values in parts.items():
            if kind != "requirements" and len(values) > 1:
                raise UserError(f"a side has one {kind}, and this one was given {' and '.join(values)}.")
        label = re.sub(r"(git:[0-9a-f]{10})[0-9a-f]{30,}", r"\1", " ".join(texts))
        return cls(
            without_secrets(label) or cls.label,
            python="".join(parts["python"]),
            requirements=tuple(parts["requirements"]),
            revision="".join(parts["git"]),
            config="".join(parts["config"]),
        )


def _kind_of(text: str) -> tuple[str, str]:
    kind, _, value = text.partition(":")
    if kind in ("git", "config") and value:
        return kind, value
    if text.endswith(".txt"):
        if not Path(text).is_file():
            raise UserError(f"there is no requirements file {text}.")
        return "requirements", f"-r {Path(text).absolute()}"
    if _REQUIREMENT.fullmatch(text):
        return "requirements", text
    if text and (
        text.startswith(("python", "/", ".", "~")) or Path(text, "bin/python").exists() or Path(text).is_file()
    ):
        return "python", Interpreter.find(text).path
    raise UserError(
        f"cannot tell what the side {without_secrets(text)!r} is. Write a requirement as torch==2.9.1, a revision as "
        "git:main, a config as config:freezing, or give the path of a Python, an environment or a requirements .txt."
    )


@dataclass
class PreparedSide:
    spec: SideSpec
    python: Interpreter
    commit: str = ""
    notes: list[str] = field(default_factory=list)
    implied: list[str] = field(default_factory=list)
    """What the workloads import and the user has not installed."""


@dataclass(frozen=True)
class SharedOptions:
    """What the sides share."""

    selection: Selection
    python: str | None = None
    extra_requirements: tuple[str, ...] = ()
    build: str = ""

    @property
    def files(self) -> list[Path]:
        return [Path(source.place) for source in self.selection.sources if source.is_file]


def prepare_sides(
    specs: Mapping[str, SideSpec], shared: SharedOptions, cleanup: contextlib.ExitStack, say: Callable[[str], None]
) -> dict[str, PreparedSide]:
    """All that can be refused is refused before anything is installed or built."""
    if shared.extra_requirements and not any(spec.requirements for spec in specs.values()):
        raise UserError("--with adds to a side's requirements, and neither has any. Your own Pythons are not changed.")
    if shared.build and not any(spec.revision for spec in specs.values()):
        raise UserError("--build runs in the checkout of a git: side, and there is none.")
    for file in shared.files:
        if not file.is_file():
            raise UserError(f"there is no file {file}. Check the path, or see `speedtrap list` for the suites.")
    sides = {name: PreparedSide(spec, Interpreter.find(spec.python or shared.python)) for name, spec in specs.items()}
    for side in sides.values():
        if side.spec.revision:
            side.commit = _repository(shared).resolve(side.spec.revision)
    for name, (environments, resolution) in _resolved(sides, shared, say).items():
        say(f"Preparing the environment for {sides[name].spec.label}")
        sides[name].python = cleanup.enter_context(environments.use(resolution)).python
    for side in sides.values():
        if side.commit:
            _check_out(side, shared, cleanup, say)
    return sides


def _repository(shared: SharedOptions) -> Repository:
    """The one that we are in, else the one that holds the first workload file."""
    with contextlib.suppress(UserError):
        return Repository.find(Path.cwd())
    return Repository.find(shared.files[0].absolute().parent if shared.files else Path.cwd())


def _resolved(
    sides: Mapping[str, PreparedSide], shared: SharedOptions, say: Callable[[str], None]
) -> dict[str, tuple[Environments, Resolution]]:
    """Packages that a side does not name are held at the other side's versions, or at those installed here."""
    if not any(side.spec.requirements for side in sides.values()):
        return {}
    given = [side.python for side in sides.values() if not side.spec.requirements]
    installed = implied_packages.installed_in(given[0] if given else Interpreter.find(shared.python))
    needed, like, found = implied_packages.needed_by(shared.selection, installed), installed.versions, {}
    device = shared.selection.device_name
    cpu = device == "cpu" or not (device or has_accelerator())
    for name, side in sides.items():
        if own := side.spec.requirements:
            say(f"Resolving {side.spec.label}")
            asked = [*own, *shared.extra_requirements]
            wanted = [*asked, *sorted(needed - by_name(asked).keys())]
            side.implied = sorted(needed - by_name(asked).keys() - installed.versions.keys())
            free = by_name(own).keys()
            environments = Environments(side.python.path)
            resolution = environments.resolve(wanted, {key: like[key] for key in like.keys() - free}, cpu)
            found[name], like = (environments, resolution), like | resolution.packages
    return found


def _check_out(
    side: PreparedSide, shared: SharedOptions, cleanup: contextlib.ExitStack, say: Callable[[str], None]
) -> None:
    repository = _repository(shared)
    copy = cleanup.enter_context(repository.checkout(side.commit))
    side.python = side.python.reading(Overlay(repository.root, copy))
    for file in shared.files:
        if side.python.take_along(file):
            side.notes.append(f"{side.spec.label} has no {file.name}, so today's runs on that revision's code")
    if shared.build:
        say(f"Building {side.spec.label}")
        _build(side, shared.build, copy, cleanup)


def _build(side: PreparedSide, command: str, checkout: Path, cleanup: contextlib.ExitStack) -> None:
    """A build may well install something, and neither the user's environment nor a cached one is ours to change."""
    if not (installation := Installation.of(side.python.path)):
        raise side.python.does_not_start("")
    scratch = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="speedtrap-", ignore_cleanup_errors=True))
    private = layer(Path(scratch), installation)
    variables = private.activated(unlocated_variables() | {"PATH": side.python.variables()["PATH"]})
    if code := subprocess.call(command, shell=True, cwd=checkout, env=variables, stdin=subprocess.DEVNULL, stdout=2):
        raise UserError(f"the build of {side.spec.label} exited with code {code}; its output is above.")
    # If it installed nothing, the side keeps the Python whose toolchain is warm already.
    if len(list(private.folder.glob("lib/*/site-packages/*"))) > 1:
        side.python = dataclasses.replace(side.python, path=private.python.path)


def selection_for(side: PreparedSide, selection: Selection) -> Selection:
    """Another revision may lack a workload, so there whole files are planned, and `is_wanted` picks from them."""
    if not side.python.overlay:
        return selection
    sources = [
        Source(str(side.python.locate(Path(each.place))), "") if each.is_file else each for each in selection.sources
    ]
    return dataclasses.replace(selection, suites=tuple(map(str, sources)), select=())


def is_wanted(suite: str, workload: str, selection: Selection) -> bool:
    names = [each.workload for each in selection.sources if each.is_file and Path(each.place).stem == suite]
    return selection.keeps(workload) and (not names or "" in names or workload in names)
