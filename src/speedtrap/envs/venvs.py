"""Environments made by uv from requirements, and kept in a cache of bounded size that processes can share."""

from __future__ import annotations

import contextlib
import dataclasses
import fcntl
import hashlib
import math
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import platformdirs
from packaging.version import Version
from uv import find_uv_bin

from speedtrap.core.errors import UserError
from speedtrap.core.secrets import without_secrets
from speedtrap.envs import torch_requirements
from speedtrap.envs.indexes import Indexes, local_path
from speedtrap.envs.interpreter import OWN_CACHE, Interpreter
from speedtrap.system.disk import locked, publish

_DEFAULT_LIMIT_GB = 30
# Written last, so a folder without it was cut short.
_READY = "speedtrap-ready"
_INSTALLED = "*/lib/*/site-packages/*.dist-info"
_PIN = re.compile(r"([\w.-]+)==([^\s;]+)")
_LOCAL_FILE = re.compile(r"file://\S+|^(?:-e )?([./]\S*)")


class _Unsatisfiable(UserError):
    """uv read the indexes, and what was asked for is not there."""


@dataclass(frozen=True)
class Resolution:
    """Every package that an environment is to hold."""

    lines: tuple[str, ...]
    key: str
    """Its name in the cache."""

    @property
    def packages(self) -> dict[str, str]:
        """Versions by name, without the packages that come from a path or an address."""
        return _versions_in(self.lines)


class Environments:
    """Raises `UserError` for what uv refuses, and `TimeoutError` once `deadline` (of `time.monotonic`) is past."""

    def __init__(self, python: str | None = None, indexes: Indexes | None = None, deadline: float = math.inf) -> None:
        self.python, self.indexes, self.deadline = python or sys.executable, indexes or Indexes.configured(), deadline
        self.folder = platformdirs.user_cache_path("speedtrap") / "environments"
        try:
            self._limit_bytes = float(os.environ.get("SPEEDTRAP_CACHE_GB") or _DEFAULT_LIMIT_GB) * 1e9
        except ValueError:
            raise UserError("SPEEDTRAP_CACHE_GB must be a number of gigabytes, such as 30.") from None

    def resolve(
        self, requirements: Sequence[str], like: Mapping[str, str] | None = None, cpu: bool = False
    ) -> Resolution:
        """Downloads little. Packages keep the versions in `like` wherever the requirements allow."""
        # A file may name indexes of its own, and what was found there must be installed from there.
        has_file = any(requirement.startswith("-r") for requirement in requirements)
        options = ["--emit-index-url", "--emit-find-links"] if has_file else []
        lines = self._compile(torch_requirements.complete(requirements, self.newest, cpu), options, like)
        return Resolution(lines, self._key(lines))

    def newest(self, requirement: str) -> Version | None:
        """The highest version on offer, for any platform. A yanked one is found only by `==`."""
        options = ["--no-deps", "--universal", "--prerelease=allow"]
        options += ["--index-strategy=first-index"] if self.indexes.added else []
        try:
            lines = self._compile([requirement], options)
        except _Unsatisfiable:
            # A release is not on the index of nightlies.
            return self._without_added().newest(requirement) if self.indexes.added else None
        return max(Version(pin[2]) for pin in map(_PIN.match, lines) if pin)

    def versions(self, package: str, low: Version, high: Version) -> list[Version]:
        """Those between the two, oldest first. uv cannot list them, so it is asked for each next one down."""
        found = set(self._without_added().versions(package, low, high) if self.indexes.added else ())
        while (below := self.newest(f"{package}<={high},!={high}")) and (high := Version(below.public)) > low:
            found.add(high)
        return sorted(found)

    def _without_added(self) -> Environments:
        return Environments(self.python, dataclasses.replace(self.indexes, added=()), self.deadline)

    def _compile(
        self, requirements: Sequence[str], options: list[str], like: Mapping[str, str] | None = None
    ) -> tuple[str, ...]:
        with tempfile.TemporaryDirectory(prefix="speedtrap-") as scratch:
            # uv prefers the versions that it finds in its output file.
            pins = Path(scratch, "pins.txt")
            pins.write_text("".join(f"{name}=={version}\n" for name, version in (like or {}).items()))
            output = ["--no-header", "--no-annotate", "--python", self.python, "--output-file", str(pins)]
            self._uv(f"resolve {', '.join(requirements)}", ["pip", "compile", "-", *output, *options], requirements)
            lines = tuple(line for line in pins.read_text().splitlines() if line.strip())
        _check_pins(_versions_in(lines), requirements)
        return lines

    @contextlib.contextmanager
    def use(self, resolution: Resolution) -> Iterator[Interpreter]:
        """Installs it unless it is cached. Nothing evicts it during the block, and nobody may change it."""
        folder = self.folder / resolution.key
        self.folder.mkdir(parents=True, exist_ok=True)
        with locked(folder.with_suffix(".use"), fcntl.LOCK_SH):
            with locked(folder.with_suffix(".make"), fcntl.LOCK_EX):
                if is_new := not (folder / _READY).exists():
                    self._create(resolution, folder)
            os.utime(folder / _READY)
            if is_new:
                self._evict()
            yield Interpreter.at(folder)

    def uv_variables(self) -> dict[str, str]:
        # A cache of our own, since environments are links into it: only so can evicting one free the disk.
        return {
            "UV_CACHE_DIR": os.environ.get("UV_CACHE_DIR") or str(self.folder / "uv"),
            **self.indexes.uv_variables(),
        }

    def create_empty(self, folder: Path) -> Interpreter:
        shutil.rmtree(folder, ignore_errors=True)
        self._uv("make an environment", ["venv", "--no-project", "--python", self.python, str(folder)])
        (folder / OWN_CACHE).mkdir()
        return Interpreter.at(folder)

    def _create(self, resolution: Resolution, folder: Path) -> None:
        try:
            made = self.create_empty(folder)
            if resolution.lines:
                install = ["pip", "install", "--no-deps", "--python", made.path, "--requirement", "-"]
                self._uv("install the packages", install, resolution.lines)
            publish(folder / _READY, b"")
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise

    def _key(self, lines: tuple[str, ...]) -> str:
        """A name and version mean the same files only on the same index, and a local file only until it changes."""
        python = Path(self.python).resolve()
        stamps = [python.stat().st_mtime_ns]
        local = [found[1] or found[0] for line in lines if (found := _LOCAL_FILE.search(line))]
        for location in (*local, *self.indexes.find_links):
            if (path := local_path(location)) and path.exists():
                unknowable = path.is_dir() and location in local
                stamps.append(time.time_ns() if unknowable else path.stat().st_mtime_ns)
        return hashlib.sha256(without_secrets(ascii((lines, python, self.indexes, stamps))).encode()).hexdigest()[:20]

    def _uv(self, purpose: str, arguments: list[str], requirements: Sequence[str] = ()) -> None:
        options = ["--no-index"] if arguments[0] == "pip" and not self.indexes.default else []
        try:
            result = subprocess.run(
                [find_uv_bin(), "--quiet", "--color=never", *arguments, *options],
                input="\n".join(requirements).encode(),
                env=os.environ | self.uv_variables(),
                capture_output=True,
                timeout=None if math.isinf(self.deadline) else max(self.deadline - time.monotonic(), 0),
            )
        except subprocess.TimeoutExpired:
            raise TimeoutError(without_secrets(f"the time ran out before uv could {purpose}")) from None
        if result.returncode:
            said = result.stderr.decode(errors="replace").strip()
            error = _Unsatisfiable if result.returncode == 1 else UserError
            raise error(without_secrets(f"uv could not {purpose}:\n{said}"))

    def _evict(self) -> None:
        """Least recently used first."""
        with locked(self.folder / "evict", fcntl.LOCK_EX):
            for cut_short in (mark.parent for mark in self.folder.glob("*/pyvenv.cfg")):
                if not (cut_short / _READY).exists():
                    _remove_unless_in_use(cut_short)
            before = {record.name for record in self.folder.glob(_INSTALLED)}
            for mark in sorted(self.folder.glob(f"*/{_READY}"), key=lambda mark: mark.stat().st_mtime):
                if _disk_bytes([kept.parent for kept in self.folder.glob(f"*/{_READY}")]) <= self._limit_bytes:
                    break
                _remove_unless_in_use(mark.parent)
            after = {record.name for record in self.folder.glob(_INSTALLED)}
            unused = {name.partition("-")[0] for name in before - after}
            if unused and "UV_CACHE_DIR" not in os.environ:
                with contextlib.suppress(UserError):
                    self._uv("clean its cache", ["cache", "clean", *sorted(unused)])


def _versions_in(lines: Sequence[str]) -> dict[str, str]:
    return {pin[1]: pin[2] for pin in map(_PIN.match, lines) if pin}


def _check_pins(versions: Mapping[str, str], requirements: Sequence[str]) -> None:
    """uv lets a project's overrides win without a word, and then every revision would be the same one."""
    for name, requirement in torch_requirements.by_name(requirements).items():
        version = versions.get(name)
        if version and not requirement.marker and not requirement.specifier.contains(version, prereleases=True):
            raise UserError(
                f"uv chose {name} {version} in place of {requirement}, as override-dependencies or UV_OVERRIDE tells "
                f"it to. Take {name} out of the overrides, or set UV_NO_CONFIG=1."
            )


def _remove_unless_in_use(folder: Path) -> None:
    with contextlib.suppress(BlockingIOError), locked(folder.with_suffix(".use"), fcntl.LOCK_EX | fcntl.LOCK_NB):
        (folder / _READY).unlink(missing_ok=True)
        shutil.rmtree(folder, ignore_errors=True)


def _disk_bytes(folders: Sequence[Path]) -> int:
    """Environments share the files of a package, and du counts each file once."""
    return 1024 * int(subprocess.run(["du", "-skc", *folders], capture_output=True).stdout.split()[-2])
