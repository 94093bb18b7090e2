"""The one record of where a run was measured, and the one way to tell what differs between two."""

from __future__ import annotations

import hashlib
import itertools
import os
from dataclasses import dataclass, field
from typing import Literal, get_args

ChangeKind = Literal[
    "torch",
    "project",
    "uncommitted",
    "hardware",
    "host",
    "system",
    "python",
    "toolchain",
    "threads",
    "package",
    "variable",
    "compiler",
]
"""In the order in which changes are listed. Only a live comparison sees the compiler's settings and graph breaks."""
TORCH_VERSION, TORCH_COMMIT, PROJECT_COMMIT = "torch", "torch commit", "project commit"
NO_GPUS = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": "-1"}
"""Variables that hide every GPU from torch. ROCm prefers the second, and some versions take an empty one for unset."""


@dataclass(frozen=True)
class Machine:
    """An empty field is unknown."""

    host: str = ""
    system: str = ""
    cpu: str = ""
    cores: int = 0
    memory_bytes: int = 0
    accelerator: str = ""


@dataclass
class Environment:
    """What the run was measured in. An empty field is unknown."""

    machine: Machine = field(default_factory=Machine)
    python: str = ""
    python_version: str = ""
    torch_version: str = ""
    torch_commit: str = ""
    toolchain: dict[str, str] = field(default_factory=dict)
    packages: dict[str, str] = field(default_factory=dict)
    threads: dict[str, int] = field(default_factory=dict)
    variables: dict[str, str] = field(default_factory=dict)
    """Only those known to change what torch does."""

    def machine_kind(self, device: str) -> str:
        """Part of a series' identity: figures of two kinds of machine are never compared. Empty if unknown."""
        machine, threads = self.machine, self.threads.get("intra_op")
        if device != "cpu":
            return machine.accelerator
        return f"{machine.cpu}, threads={threads}" if threads else machine.cpu

    def hash_without_torch(self) -> str:
        """Equal for two environments in which `diff` finds nothing but torch."""
        rest = [(key, value) for key, value in _facts(self, Project()).items() if key[0] != "torch"]
        return hashlib.sha256(repr(sorted(rest)).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class Project:
    """The git checkout that the run was started in. An empty field is unknown."""

    branch: str = ""
    commit: str = ""
    dirty: bool = False
    default_branch: str = ""
    merge_base: str = ""
    """Where it left the default branch. Empty on that branch itself, and in a clone too shallow to tell."""


@dataclass(frozen=True)
class EnvironmentChange:
    kind: ChangeKind
    name: str
    before: str
    after: str
    """Either is empty where that side has no such thing. Commits are whole."""

    @property
    def label(self) -> str:
        return f"${self.name}" if self.kind == "variable" else self.name

    @property
    def is_private(self) -> bool:
        """Its values stay out of what is published."""
        return self.kind in ("host", "variable")

    @property
    def is_on_both_sides(self) -> bool:
        return bool(self.before and self.after)

    @property
    def can_bisect(self) -> bool:
        """Revisions lie between its two ends. None do for a package that came or went."""
        return self.kind in ("torch", "project", "package") and self.is_on_both_sides


_Facts = dict[tuple[ChangeKind, str], str]


def _facts(environment: Environment, project: Project) -> _Facts:
    machine, packages = environment.machine, dict(environment.packages)
    installed_torch = packages.pop("torch", "")
    return {
        ("torch", TORCH_VERSION): environment.torch_version or installed_torch,
        ("torch", TORCH_COMMIT): environment.torch_commit,
        ("project", PROJECT_COMMIT): project.commit,
        ("uncommitted", "uncommitted changes"): "some" if project.dirty else "",
        ("hardware", "accelerator"): machine.accelerator,
        ("hardware", "processor"): machine.cpu,
        ("host", "host"): machine.host,
        ("system", "system"): machine.system,
        ("python", "Python"): environment.python_version,
        **{("toolchain", name): version for name, version in environment.toolchain.items()},
        **{("threads", f"{name} threads"): str(count) for name, count in environment.threads.items()},
        **{("package", name): version for name, version in packages.items()},
        # A variable that is set to nothing is still set.
        **{("variable", name): value or '""' for name, value in environment.variables.items()},
    }


def changes_between(old: _Facts, new: _Facts) -> list[EnvironmentChange]:
    """By kind, then name."""
    keys = sorted(old | new, key=lambda key: (get_args(ChangeKind).index(key[0]), key[1]))
    changes = (EnvironmentChange(*key, old.get(key, ""), new.get(key, "")) for key in keys)
    return [change for change in changes if change.before != change.after]


_NO_PROJECTS = (Project(), Project())


def diff(
    before: Environment, after: Environment, projects: tuple[Project, Project] = _NO_PROJECTS
) -> list[EnvironmentChange]:
    """An imported run lists no packages and knows little, so only what both record counts then."""
    changes = changes_between(_facts(before, projects[0]), _facts(after, projects[1]))
    both_are_whole = bool(before.packages and after.packages)
    return [change for change in changes if both_are_whole or change.is_on_both_sides]


def unlike_builds(before: Environment, after: Environment) -> str:
    """A warning if torch was built for different accelerators, as by two package indexes."""

    def build(environment: Environment) -> str:
        return next((name for key, name in (("cuda", "CUDA"), ("hip", "ROCm")) if key in environment.toolchain), "CPU")

    if not (before.packages and after.packages) or build(before) == build(after):
        return ""
    return (
        f"The base has a {build(before)} build of torch and the new side a {build(after)} build. "
        "They link other libraries, so their speed can differ even on the CPU."
    )


def _listed_in(variable: str) -> list[str] | None:
    """Drivers stop at the first entry that is empty or negative."""
    if variable not in os.environ:
        return None
    names = (name.strip() for name in os.environ[variable].split(","))
    return list(itertools.takewhile(lambda name: name and not name.startswith("-"), names))


def visible_devices(device: str) -> list[str] | None:
    """The machine's own number or id for each device that this process may see, or None if no variable limits them."""
    if device != "cuda":
        return (_listed_in("ZE_AFFINITY_MASK") or None) if device == "xpu" else None
    chosen = _listed_in("HIP_VISIBLE_DEVICES" if "HIP_VISIBLE_DEVICES" in os.environ else "CUDA_VISIBLE_DEVICES")
    # On ROCm this one picks first, and the others count within what it leaves.
    if (offered := _listed_in("ROCR_VISIBLE_DEVICES")) is None or chosen is None:
        return offered if chosen is None else chosen
    return [offered[int(name)] if name.isdecimal() and int(name) < len(offered) else name for name in chosen]
