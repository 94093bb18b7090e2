"""What a requirement on torch implies for the packages around it."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from speedtrap.core.errors import UserError
from speedtrap.envs.indexes import Indexes

# torch declares neither on every Python, but warns without NumPy, and older Inductors import setuptools.
_UNDECLARED = ("numpy", "setuptools")
# torchvision 0.22 goes with torch 2.7.
_VISION_AHEAD = 15
# NVIDIA, AMD, and either under WSL.
_ACCELERATORS = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")


def by_name(requirements: Iterable[str]) -> dict[str, Requirement]:
    """Without paths and options, which name no package."""
    named = {}
    for text in requirements:
        with contextlib.suppress(InvalidRequirement):
            requirement = Requirement(text)
            named[str(canonicalize_name(requirement.name))] = requirement
    return named


def has_accelerator() -> bool:
    """Told without torch, since it decides which torch to install."""
    return os.environ.get("CUDA_VISIBLE_DEVICES") != "" and any(Path(each).exists() for each in _ACCELERATORS)


def complete(requirements: Sequence[str], indexes: Indexes, cpu: bool) -> list[str]:
    """The requirements, with torch's build chosen and its companions held to the same release."""
    named = by_name(requirements)
    if "torch" not in named:
        return list(requirements)
    added = [name for name in _UNDECLARED if name not in named]
    if version := _pinned(named["torch"]):
        # Offline, or with credentials that only uv has, the index cannot be listed and uv may still succeed.
        with contextlib.suppress(UserError):
            added += _build(version, indexes, cpu)
        bare = {name for name, requirement in named.items() if not requirement.specifier and not requirement.url}
        added += [name + bounds for name, bounds in _companions(version).items() if name in bare]
    return [*requirements, *added]


def _pinned(requirement: Requirement) -> Version | None:
    for specifier in requirement.specifier:
        with contextlib.suppress(InvalidVersion):
            if specifier.operator == "==":
                return Version(specifier.version)
    return None


def _build(version: Version, indexes: Indexes, cpu: bool) -> list[str]:
    if version.local:
        return []
    builds = {offered.local for offered in indexes.versions("torch") if Version(offered.public) == version}
    if "cpu" not in builds or len(builds) == 1:
        return []
    return [f"torch{'==' if cpu else '!='}{version}+cpu"]


def _companions(torch: Version) -> dict[str, str]:
    """Each pins its torch, but left alone a resolver that finds no match falls back on one too old to pin any."""
    if torch.major != 2:
        return {}
    first, vision = ".0.dev0" if torch.is_prerelease else "", torch.minor + _VISION_AHEAD
    return {"torchvision": f">=0.{vision}{first},<0.{vision + 1}", "torchaudio": f">=2.0{first},<2.{torch.minor + 1}"}
