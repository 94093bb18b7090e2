"""A private environment on top of others: it sees their packages, and whatever is installed goes into it alone."""

from __future__ import annotations

import contextlib
import json
import os
import shlex
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from speedtrap.core.projects import source_folders
from speedtrap.envs.interpreter import OWN_CACHE
from speedtrap.envs.venvs import VirtualEnvironment

_ASK = """
import sys
sys.path = [folder for folder in sys.path if folder]
import json
print(json.dumps([getattr(sys, "_base_executable", sys.executable), sys.executable, sys.version_info[:2], sys.path]))
"""


@dataclass(frozen=True)
class Installation:
    base: Path
    executable: Path
    version: str
    search_path: list[Path]

    @classmethod
    def of(cls, python: str, folder: Path | None = None) -> Installation | None:
        """Which Python a launcher such as pyenv starts depends on the folder."""
        try:
            answer = subprocess.run(
                [python, "-c", _ASK], cwd=folder, stdin=subprocess.DEVNULL, capture_output=True
            ).stdout
            base, executable, (major, minor), search_path = json.loads(answer.splitlines()[-1])
        except (OSError, ValueError, IndexError):
            return None
        return cls(Path(base).resolve(), Path(executable), f"{major}.{minor}", [*map(Path, search_path)])

    @property
    def package_folders(self) -> list[Path]:
        return [folder for folder in self.search_path if folder.name in ("site-packages", "dist-packages")]

    def imports_from(self, root: Path) -> list[Path]:
        """The folders of a project that it imports, or was installed, from. Relative to the root."""
        folders = [folder for folder in self.search_path if folder not in self.package_folders]
        folders += source_folders(self.package_folders)
        return [folder.resolve().relative_to(root) for folder in folders if folder.resolve().is_relative_to(root)]


def layer(folder: Path, *below: Installation, first: Sequence[Path] = ()) -> VirtualEnvironment:
    """Written by hand, since `venv` takes longer than many a whole build, and sees only a base Python's packages."""
    top, programs = below[0], folder / "bin"
    packages = folder / "lib" / f"python{top.version}" / "site-packages"
    packages.mkdir(parents=True)
    programs.mkdir()
    (folder / OWN_CACHE).mkdir()
    (folder / "pyvenv.cfg").write_text(f"home = {top.base.parent}\ninclude-system-site-packages = false\n")
    for name in ("python", "python3", f"python{top.version}"):
        (programs / name).symlink_to(top.base)
    folders = (*first, *(each for one in below for each in one.package_folders))
    additions = (f"import site; site.addsitedir({str(each)!a})\n" for each in folders)
    # Python reads these files by name, and what is installed here must come first.
    (packages / "~below.pth").write_text("".join(additions))
    scripts = {script.name: [str(script)] for one in reversed(below) for script in _scripts(one.executable.parent)}
    for name, words in (scripts | {"pip": ["-m", "pip"], "pip3": ["-m", "pip"]}).items():
        if not (program := programs / name).exists():
            program.write_text(f'#!/bin/sh\nexec {shlex.join([str(programs / "python"), *words])} "$@"\n')
            program.chmod(0o755)
    return VirtualEnvironment(folder)


def _scripts(folder: Path) -> list[Path]:
    """Programs such as pytest, which name their own environment's Python, and so would not see the layer."""
    found, own_python = [], os.fsencode(folder / "python")
    for path in folder.iterdir():
        with contextlib.suppress(OSError), path.open("rb") as file:
            if (start := file.read(300)).startswith(b"#!") and own_python in start:
                found.append(path)
    return found
