"""From what a user says of a comparison's two sides to a Python, a checkout and a config for each."""

from __future__ import annotations

import contextlib
import math
import re
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from speedtrap.core.environment import Environment
from speedtrap.core.errors import UserError
from speedtrap.core.secrets import without_secrets
from speedtrap.envs import implied_packages
from speedtrap.envs.builds import CheckoutBuilder
from speedtrap.envs.checkouts import Repository
from speedtrap.envs.interpreter import Interpreter
from speedtrap.envs.torch_requirements import by_name, is_cpu_work
from speedtrap.envs.venvs import Environments, Resolution
from speedtrap.plan.cells import workload_files
from speedtrap.plan.selection import Selection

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
    environment: Environment = field(default_factory=Environment)
    compiler_defaults: dict[str, str] = field(default_factory=dict)
    modules_by_package: dict[str, list[str]] = field(default_factory=dict)
    """All three are known once torch has started."""


@dataclass(frozen=True)
class SharedOptions:
    """What the sides share."""

    selection: Selection
    python: str | None = None
    extra_requirements: tuple[str, ...] = ()
    build: str = ""
    build_timeout_s: float = math.inf
    settings_path: Path | None = None
    metrics: tuple[str, ...] = ()
    """If any are given, no other is judged."""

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
    workload_files(shared.selection)
    sides = {name: PreparedSide(spec, Interpreter.find(spec.python or shared.python)) for name, spec in specs.items()}
    for side in sides.values():
        if side.spec.revision:
            side.commit = _repository(shared).resolve(side.spec.revision)
    for name, (environments, resolution) in _resolved(sides, shared, say).items():
        say(f"Preparing the environment for {sides[name].spec.label}")
        sides[name].python = cleanup.enter_context(environments.use(resolution))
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
    installed = (given[0] if given else Interpreter.find(shared.python)).installation()
    needed, like, found = implied_packages.needed_by(shared.selection, installed), installed.versions, {}
    cpu = is_cpu_work(shared.selection.device_name)
    for name, side in sides.items():
        if own := side.spec.requirements:
            say(f"Resolving {side.spec.label}")
            asked = [*own, *shared.extra_requirements]
            wanted = [*asked, *sorted(needed - by_name(asked).keys())]
            side.implied = sorted(needed - by_name(asked).keys() - installed.packages.keys())
            free = by_name(own).keys()
            environments = Environments(side.python.path)
            resolution = environments.resolve(wanted, {key: like[key] for key in like.keys() - free}, cpu)
            found[name], like = (environments, resolution), like | resolution.packages
    return found


def _check_out(
    side: PreparedSide, shared: SharedOptions, cleanup: contextlib.ExitStack, say: Callable[[str], None]
) -> None:
    label, log = side.spec.label, (scratch := scratch_folder(cleanup)) / "build.log"
    if shared.build:
        say(f"Building {label}")
    builder = CheckoutBuilder(
        _repository(shared), side.python, shared.build, scratch, time.monotonic() + shared.build_timeout_s
    )
    try:
        builder.build(side.commit, log)
    except UserError as error:
        raise UserError(f"{label} cannot be built ({error}).") from None
    except TimeoutError:
        raise UserError(
            f"the build of {label} was stopped after {shared.build_timeout_s:g} s. Raise --build-timeout."
        ) from None
    finally:
        if log.exists() and (output := log.read_text("utf-8").rstrip()):
            say(output)
    side.python = cleanup.enter_context(builder.use(side.commit)).python
    for file in shared.files:
        if side.python.take_along(file):
            side.notes.append(f"{label} has no {file.name}, so today's runs on that revision's code")


def scratch_folder(cleanup: contextlib.ExitStack) -> Path:
    return Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="speedtrap-", ignore_cleanup_errors=True)))
