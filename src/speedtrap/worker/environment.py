"""What a run records of the machine and of the environment under test."""

from __future__ import annotations

import contextlib
import os
import platform
import re
import shlex
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import torch

from speedtrap.core.environment import Environment, Machine
from speedtrap.core.errors import UserError
from speedtrap.core.jobs import Description
from speedtrap.core.secrets import is_secret, without_secrets
from speedtrap.worker import devices, host, internals

# Named families only: the rest of the environment may hold anything, secrets included.
_RECORDED = re.compile(
    r"(TORCHINDUCTOR|TORCHDYNAMO|OMP|GOMP|KMP|MKL|ONEDNN|DNNL|MALLOC)_\w+"
    r"|PYTORCH_(CUDA_)?ALLOC_CONF|ATEN_CPU_CAPABILITY|LD_PRELOAD|CXX|CUDA_LAUNCH_BLOCKING|NVIDIA_TF32_OVERRIDE"
    r"|TORCH_COMPILE_DISABLE|TORCH_ALLOW_TF32_CUBLAS_OVERRIDE"
)
_NOT_RECORDED = re.compile(r"_DIR$|KEY|TOKEN|SECRET|PASS|HOST|URL|REMOTE_CACHE")


def _cxx_version() -> str:
    command = os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++")
    try:
        result = subprocess.run([*shlex.split(command), "--version"], capture_output=True, text=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return ""
    return result.stdout.partition("\n")[0]


def recorded_variables() -> dict[str, str]:
    return {
        name: without_secrets(value)
        for name, value in os.environ.items()
        if _RECORDED.fullmatch(name) and not _NOT_RECORDED.search(name)
    }


def _best_device() -> str:
    if torch.cuda.is_available():
        return "cuda"
    if torch.version.cuda and Path("/dev/nvidiactl").exists() and "CUDA_VISIBLE_DEVICES" not in os.environ:
        # Falling back would turn a broken driver into a green run on the wrong device.
        raise UserError("this machine has an NVIDIA driver, and torch cannot use it. Fix that, or pass --device cpu.")
    return "cpu"


def describe(device_name: str | None, index: int) -> Description:
    device = devices.find(device_name or _best_device())
    if index < (count := device.count()):
        device.select(index)
    machine = Machine(
        host=platform.node(),
        system=f"{platform.system()} {platform.release()} {platform.machine()}",
        cpu=host.cpu_model(),
        cores=os.cpu_count() or 0,
        memory_bytes=host.total_memory(),
        accelerator=device.describe() if count and device.name != "cpu" else "",
    )
    toolchain = {"c++": _cxx_version(), "cuda": torch.version.cuda, "hip": torch.version.hip}
    # Reversed, so that of two copies of a package the one that Python imports wins.
    installed = [dist.metadata for dist in reversed(list(metadata.distributions()))]
    environment = Environment(
        machine=machine,
        python=sys.executable,
        python_version=platform.python_version(),
        torch_version=str(torch.__version__),
        torch_commit=torch.version.git_version,
        toolchain={name: version for name, version in toolchain.items() if version},
        packages={facts["Name"].lower(): facts["Version"] for facts in installed if "Name" in facts},
        threads={"intra_op": torch.get_num_threads(), "inter_op": torch.get_num_interop_threads()},
        variables=recorded_variables(),
    )
    on_linux = sys.platform == "linux"
    return Description(environment, device.name, count, device.fork_safe and on_linux, device.is_shareable and on_linux)


def _plain(settings: dict[str, object]) -> dict[str, str]:
    """Paths and functions differ between any two environments, and texts may hold anything."""
    return {
        name: repr(value)
        for name, value in settings.items()
        if isinstance(value, bool | int | float | None)
        or (isinstance(value, str) and re.fullmatch(r"[\w+-]{0,30}", value) and not is_secret(name, value))
    }


def compiler_defaults() -> dict[str, str]:
    try:
        return _plain(internals.compiler_defaults())
    except NotImplementedError:
        return {}


def changed_settings() -> dict[str, str]:
    """A custom pass or other function goes by its name."""
    changed = internals.changed_settings()
    # Ours, and recorded with the run's threads.
    changed.pop("inductor.compile_threads", None)
    functions = {name: getattr(f, "__name__", type(f).__name__) for name, f in changed.items() if callable(f)}
    return _plain(changed) | functions


def loaded_modules() -> list[str]:
    """Also a package that was never imported, and whose shared library is in use."""
    maps = Path("/proc/self/maps")
    libraries = re.findall(r"-packages/([\w.]+)/", maps.read_text(errors="replace")) if maps.exists() else []
    return sorted({name.partition(".")[0] for name in (*list(sys.modules), *libraries)})


def _has_a_program(package: metadata.Distribution) -> bool:
    """A compiled one, such as ninja. A script that starts Python is no more than the modules that it imports."""
    for name in re.findall(r"(?m)^((?:[^,\n]*/)?bin/[^/,.\n]+),", package.read_text("RECORD") or ""):
        with contextlib.suppress(OSError), Path(str(package.locate_file(name))).open("rb") as file:
            if b"\0" in file.read(64):
                return True
    return False


def modules_by_package() -> dict[str, list[str]]:
    """Top-level ones. A package is absent if it has none, or has a program, which is used without being loaded."""
    found: dict[str, list[str]] = {}
    for module, packages in metadata.packages_distributions().items():
        for package in packages if module.isidentifier() else ():
            found.setdefault(str(package).lower(), []).append(module)
    for package_found in filter(_has_a_program, metadata.distributions()):
        found.pop(str(package_found.metadata["Name"]).lower(), None)
    return found
