"""What a requirement on torch implies for the packages around it."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from speedtrap.core.environment import visible_devices

# torch declares neither on every Python, but warns without NumPy, and older Inductors import setuptools.
_UNDECLARED = ("numpy", "setuptools")
# torchvision 0.22 goes with torch 2.7.
_VISION_AHEAD = 15
# NVIDIA, AMD, and either under WSL.
_ACCELERATORS = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")


def name_of(requirement: str) -> str:
    return canonicalize_name(re.split(r"[^\w.-]", requirement.strip())[0])


def by_name(requirements: Iterable[str]) -> dict[str, Requirement]:
    """Without paths and options, which name no package."""
    named = {}
    for text in requirements:
        with contextlib.suppress(InvalidRequirement):
            requirement = Requirement(text)
            named[str(canonicalize_name(requirement.name))] = requirement
    return named


def is_cpu_work(device: str = "") -> bool:
    """Told without torch, since it decides which torch to install. With no device named, the machine decides."""
    if device:
        return device.lower() == "cpu"
    return visible_devices("cuda") == [] or not any(Path(device).exists() for device in _ACCELERATORS)


def complete(requirements: Sequence[str], is_on_offer: Callable[[str], object], cpu: bool) -> list[str]:
    """The requirements, with torch's build chosen and its companions held to the same release."""
    named = by_name(requirements)
    if "torch" not in named:
        return list(requirements)
    added = [name for name in _UNDECLARED if name not in named]
    if version := _pinned(named["torch"]):
        build = f"torch=={version}+cpu" if cpu else f"torch=={version},!={version}+cpu"
        if not version.local and is_on_offer(build):
            added.append(build)
        bare = {name for name, requirement in named.items() if not requirement.specifier and not requirement.url}
        added += [name + bounds for name, bounds in _companions(version).items() if name in bare]
    return [*requirements, *added]


def _pinned(requirement: Requirement) -> Version | None:
    for specifier in requirement.specifier:
        with contextlib.suppress(InvalidVersion):
            if specifier.operator == "==":
                return Version(specifier.version)
    return None


def _companions(torch: Version) -> dict[str, str]:
    """Each pins its torch, but left alone a resolver that finds no match falls back on one too old to pin any."""
    if torch.major != 2:
        return {}
    first, vision = ".0.dev0" if torch.is_prerelease else "", torch.minor + _VISION_AHEAD
    return {"torchvision": f">=0.{vision}{first},<0.{vision + 1}", "torchaudio": f">=2.0{first},<2.{torch.minor + 1}"}
