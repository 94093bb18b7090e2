"""Calls git, without the user's hooks and without prompts."""

from __future__ import annotations

import os
import subprocess
from pathlib import Path

from speedtrap.core.errors import UserError
from speedtrap.core.secrets import without_secrets

# A git hook sets these, and they would point our commands, and the user's, back at the user's repository.
_LOCATING = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_OBJECT_DIRECTORY", "GIT_PREFIX")


class GitError(UserError):
    """A git command failed."""


def unlocated_variables() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name not in _LOCATING}


def git(folder: Path, *arguments: str) -> str:
    return os.fsdecode(git_bytes(folder, *arguments)).rstrip("\n")


def git_bytes(folder: Path, *arguments: str) -> bytes:
    command = ["git", "--no-optional-locks", "-c", f"core.hooksPath={os.devnull}", "-C", str(folder), *arguments]
    variables = unlocated_variables() | {"GIT_TERMINAL_PROMPT": "0"}
    try:
        result = subprocess.run(command, env=variables, stdin=subprocess.DEVNULL, capture_output=True)
    except FileNotFoundError:
        raise UserError("git is not installed, or not on PATH.") from None
    if result.returncode:
        said = without_secrets(result.stderr.decode(errors="replace").strip())
        raise GitError(said or f"git {arguments[0]} failed.")
    return result.stdout
