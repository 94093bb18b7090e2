"""A user's own command, as a workload."""

from __future__ import annotations

import hashlib
import itertools
import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from speedtrap.core.cell import MODES
from speedtrap.core.errors import UserError
from speedtrap.core.secrets import is_secret, without_secrets
from speedtrap.core.suite import SCRIPT, Entry

SCRIPTS_SUITE = "scripts"


def is_python(program: str) -> bool:
    return bool(re.fullmatch(r"python[\d.]*", Path(program).name))


def name_of(command: Sequence[str]) -> str:
    """Its Python file, else its module, else its shell script or program."""
    files = (Path(word).stem for word in command if word.endswith(".py") and not word.startswith("-"))
    modules = (word for flag, word in itertools.pairwise(command) if flag == "-m" and not word.startswith("torch."))
    others = (Path(word).stem for word in command if word.endswith(".sh"))
    name = next(itertools.chain(files, modules, others), Path(command[0]).name)
    return re.sub(r"[^\w.-]+", "_", name) or "script"


def _holds_a_secret(command: Sequence[str]) -> bool:
    """Also inside a word that a shell will split. A path, or a token such as `<|endoftext|>`, is none."""
    line = " ".join(command)
    pairs = itertools.pairwise(["", *re.split(r"""[\s="']+""", line)])
    return without_secrets(line) != line or any(
        is_secret(name.replace("-", "_") if name.startswith("-") or name.isupper() else "", value)
        for name, value in pairs
        if re.fullmatch(r"\w[\w+.:-]*", value) and not Path(value[:200]).exists()
    )


def script_entry(name: str, command: Sequence[str], folder: Path, mode: str = "") -> Entry:
    """Its version is that of the command alone, whichever Python runs it and wherever the project lies."""
    if not command:
        raise UserError("the command is empty. Write it like: python train.py")
    if re.fullmatch(r"\w+=.*", command[0]):
        raise UserError("set variables before speedtrap, or begin the command with env.")
    if _holds_a_secret(command):
        raise UserError(
            "a command is stored with each run, and this one holds a secret. Pass that in a variable, or in a file."
        )
    words = ["python" if is_python(command[0]) else command[0], *command[1:]]
    version = hashlib.sha256(shlex.join(words).replace(f"{folder}/", "").encode()).hexdigest()[:16]
    arguments = {"command": list(command), **({"mode": mode} if mode else {})}
    return Entry(name, f"{folder}:{SCRIPT}", arguments, version, modes=(mode,) if mode else MODES)
