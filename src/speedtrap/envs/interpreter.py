"""The Python under test, and how to start our code in it."""

from __future__ import annotations

import functools
import hashlib
import importlib.metadata
import json
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import platformdirs
from packaging.utils import canonicalize_name

from speedtrap.core.errors import UserError
from speedtrap.core.installed import source_folders
from speedtrap.core.scripts import is_python

_BOOT = Path(__file__).parents[1] / "worker" / "boot.py"
# The environments that we make have this folder, so that their bytecode and warm toolchain are deleted with them.
OWN_CACHE = "speedtrap-cache"
# With these, uv and pip would install somewhere other than the active environment.
_ELSEWHERE = ("UV_PYTHON", "UV_SYSTEM_PYTHON", "UV_PROJECT_ENVIRONMENT", "PIP_PYTHON", "PIP_PREFIX", "PIP_TARGET")
_ASK = """
import sys
sys.path = [folder for folder in sys.path if folder]
import json
print(json.dumps([getattr(sys, "_base_executable", sys.executable), sys.executable, sys.path]))
"""


@dataclass(frozen=True)
class Installation:
    """Where a Python is, and which packages it has."""

    base: Path
    executable: Path
    search_path: list[Path]

    @property
    def package_folders(self) -> list[Path]:
        return [folder for folder in self.search_path if folder.name in ("site-packages", "dist-packages")]

    @functools.cached_property
    def packages(self) -> dict[str, importlib.metadata.Distribution]:
        # Reversed, so that of two copies of a package the one that Python imports wins.
        found = importlib.metadata.distributions(path=[*map(str, reversed(self.package_folders))])
        return {canonicalize_name(name): package for package in found if (name := package.metadata["Name"])}

    @functools.cached_property
    def from_index(self) -> dict[str, importlib.metadata.Distribution]:
        """Those that may be asked for by name: a project of the user's own may have a stranger's name there."""
        return {name: package for name, package in self.packages.items() if not package.read_text("direct_url.json")}

    @property
    def has_torch(self) -> bool:
        return any(
            any(folder.glob("torch-*-info")) or (folder / "torch/version.py").exists() for folder in self.search_path
        )

    @property
    def versions(self) -> dict[str, str]:
        return {name: package.version.partition("+")[0] for name, package in self.from_index.items()}

    def imports_from(self, root: Path) -> list[Path]:
        """The folders of a project that it imports, or was installed, from. Relative to the root."""
        folders = [folder for folder in self.search_path if folder not in self.package_folders]
        folders += source_folders(self.package_folders)
        return [folder.resolve().relative_to(root) for folder in folders if folder.resolve().is_relative_to(root)]


@dataclass(frozen=True)
class Overlay:
    """Another checkout of the user's project, to be read in place of the original. Both paths are resolved."""

    original: Path
    copy: Path


@dataclass(frozen=True)
class Interpreter:
    path: str
    overlay: Overlay | None = None

    @classmethod
    def find(cls, given: str | Interpreter | None) -> Interpreter:
        """A program, an environment's folder, or a name on PATH; by default our own Python."""
        if isinstance(given, Interpreter):
            return given
        if not given:
            return cls(sys.executable)
        candidate = Path(given).expanduser()
        if not (found := shutil.which(str(candidate / "bin/python" if candidate.is_dir() else candidate))):
            raise UserError(f"there is no Python at {given}. Give an environment's folder, or its bin/python.")
        # Not resolved: a virtual environment's Python is a link, and following it leaves the environment.
        return cls(str(Path(found).absolute()))

    @classmethod
    def at(cls, environment: Path) -> Interpreter:
        return cls(str(environment / "bin/python"))

    @property
    def prefix(self) -> Path:
        return Path(self.path).parent.parent

    @property
    def site_packages(self) -> Path:
        return next(self.prefix.glob("lib/*/site-packages"))

    def activated(self, variables: Mapping[str, str]) -> dict[str, str]:
        path = os.pathsep.join([str(self.prefix / "bin"), variables.get("PATH", os.defpath)])
        kept = {name: value for name, value in variables.items() if name not in ("PYTHONHOME", *_ELSEWHERE)}
        return kept | {"PATH": path, "VIRTUAL_ENV": str(self.prefix)}

    @classmethod
    def of_command(cls, command: Sequence[str]) -> str | None:
        """The Python that a command would run in: its own first word, or the one beside that, or the one on PATH."""
        if not command:
            return None
        program = shutil.which(command[0])
        if is_python(command[0]) and "/" in command[0]:
            return command[0]
        beside = program and (program if is_python(program) else shutil.which(Path(program).with_name("python")))
        for path in filter(None, (beside, shutil.which("python"), shutil.which("python3"))):
            # One without torch is the system's, found because no environment is activated.
            if Path(path).parent == Path(sys.executable).parent or cls(path).installation().has_torch:
                return None if Path(path).parent == Path(sys.executable).parent else path
        return None

    def installation(self, folder: Path | None = None) -> Installation:
        """Which Python a launcher such as pyenv starts depends on the folder."""
        try:
            command = [self.path, "-B", "-c", _ASK]
            answer = subprocess.run(
                command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, errors="replace"
            )
            base, executable, search_path = json.loads(answer.stdout.splitlines()[-1])
        except (OSError, ValueError, IndexError) as error:
            raise self.does_not_start(str(error) if isinstance(error, OSError) else answer.stderr) from None
        return Installation(Path(base).resolve(), Path(executable), [*map(Path, search_path)])

    def locate(self, path: Path) -> Path:
        """Where this Python finds one of the project's files."""
        overlay, place = self.overlay, path.resolve()
        if overlay and place.is_relative_to(overlay.original) and not place.is_relative_to(overlay.copy):
            return overlay.copy / place.relative_to(overlay.original)
        return path

    def take_along(self, file: Path) -> bool:
        """Copy a workload file to the other checkout if that lacks it, and say whether it did."""
        if (there := self.locate(file)).exists() or not file.is_file():
            return False
        there.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, there)
        return True

    @property
    def working_folder(self) -> Path:
        folder = self.locate(Path.cwd())
        return next(nearest for nearest in (folder, *folder.parents) if nearest.is_dir())

    def command(self, module: str, *arguments: str) -> list[str]:
        return [self.path, str(_BOOT), module, *arguments]

    def variables(self) -> dict[str, str]:
        if not (cache := self.prefix / OWN_CACHE).is_dir():
            cache = platformdirs.user_cache_path("speedtrap") / hashlib.sha256(os.fsencode(self.path)).hexdigest()[:16]
        inherited = dict(os.environ)
        if self.path != sys.executable:
            # As activating it would, so that its own ninja or compiler is found.
            inherited["PATH"] = os.pathsep.join([str(Path(self.path).parent), os.environ.get("PATH", os.defpath)])
        if self.overlay:
            inherited["SPEEDTRAP_OVERLAY_ORIGINAL"] = str(self.overlay.original)
            inherited["SPEEDTRAP_OVERLAY_COPY"] = str(self.overlay.copy)
        return inherited | {
            "PYTHONDONTWRITEBYTECODE": "1",
            "PYTHONUNBUFFERED": "1",
            "SPEEDTRAP_BYTECODE_DIR": str(cache / "bytecode"),
            "SPEEDTRAP_TOOLCHAIN_DIR": str(cache / "toolchain"),
            # A worker that has started CUDA or a compile pool cannot fork.
            "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
            "TORCH_WARM_POOL": "0",
            # Or the profiler's chatter would end every log.
            "KINETO_LOG_LEVEL": "6",
            # A cold compile may not be served from anywhere.
            "TORCHINDUCTOR_FX_GRAPH_REMOTE_CACHE": "0",
            "TORCHINDUCTOR_AUTOGRAD_REMOTE_CACHE": "0",
            "TORCHINDUCTOR_AUTOTUNE_REMOTE_CACHE": "0",
        }

    def plugins(self) -> dict[str, dict[str, Any]]:
        """The configs and suites that its plug-ins add."""
        with tempfile.TemporaryDirectory(prefix="speedtrap-") as folder:
            answer = Path(folder, "plugins")
            command = self.command("plugin_catalog", str(answer))
            result = subprocess.run(command, env=self.variables(), stdin=subprocess.DEVNULL, capture_output=True)
            if not answer.exists():
                raise self.does_not_start(result.stderr.decode(errors="replace"))
            found: dict[str, dict[str, Any]] = pickle.loads(answer.read_bytes())
        return found

    def does_not_start(self, output: str) -> UserError:
        last_lines = "\n".join(output.strip().splitlines()[-8:]) or "It printed nothing."
        return UserError(f"{self.path} did not start as a Python with torch. Check --python.\n{last_lines}")
