"""A private environment on top of others: it sees their packages, and whatever is installed goes into it alone."""

from __future__ import annotations

import contextlib
import os
import shlex
from collections.abc import Sequence
from pathlib import Path

from speedtrap.envs.indexes import Indexes
from speedtrap.envs.interpreter import Installation, Interpreter
from speedtrap.envs.venvs import Environments

# Python reads these files by name, and what is installed in the layer must come first.
_BELOW = "~below.pth"


def layer(folder: Path, *below: Installation, first: Sequence[Path] = ()) -> Interpreter:
    """Not --system-site-packages, which sees only a base Python's packages."""
    made, programs = Environments(str(below[0].base), Indexes()).create_empty(folder), folder / "bin"
    folders = (*first, *(path for installation in below for path in installation.package_folders))
    (made.site_packages / _BELOW).write_text(
        "".join(f"import site; site.addsitedir({str(path)!a})\n" for path in folders)
    )
    scripts = {script.name: [str(script)] for one in reversed(below) for script in _scripts(one.executable.parent)}
    for name, words in (scripts | {"pip": ["-m", "pip"], "pip3": ["-m", "pip"]}).items():
        if not (program := programs / name).exists():
            program.write_text(f'#!/bin/sh\nexec {shlex.join([str(programs / "python"), *words])} "$@"\n')
            program.chmod(0o755)
    return made


def own_packages(made: Interpreter) -> list[Path]:
    paths = made.site_packages.iterdir()
    return [path for path in paths if not path.name.startswith((_BELOW, "_virtualenv", "__pycache__"))]


def _scripts(folder: Path) -> list[Path]:
    """Programs such as pytest, which name their own environment's Python, and so would not see the layer."""
    found, own_python = [], os.fsencode(folder / "python")
    for path in folder.iterdir():
        with contextlib.suppress(OSError), path.open("rb") as file:
            if (start := file.read(300)).startswith(b"#!") and own_python in start:
                found.append(path)
    return found
