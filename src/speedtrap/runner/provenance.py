"""Where a run comes from: the user's project, and what started it."""

from __future__ import annotations

import os
import subprocess
from pathlib import Path

from speedtrap.core.run import Project


def _git(folder: Path, *arguments: str) -> str:
    try:
        result = subprocess.run(
            ["git", "--no-optional-locks", "-C", folder, *arguments], capture_output=True, check=True
        )
    except (OSError, subprocess.CalledProcessError):
        return ""
    return result.stdout.decode(errors="replace").strip()


def find_project(workload_files: list[Path]) -> Project:
    """The checkout that holds the workloads, else the one that we were started in."""
    for folder in (*(path.parent for path in workload_files), Path.cwd()):
        if commit := _git(folder, "rev-parse", "--verify", "HEAD"):
            # GitHub checks out a bare commit, and says elsewhere which branch it came from.
            in_ci = os.environ.get("GITHUB_HEAD_REF") or os.environ.get("GITHUB_REF_NAME", "")
            dirty = bool(_git(folder, "status", "--porcelain", "--untracked-files=no"))
            return Project(_git(folder, "branch", "--show-current") or in_ci, commit, dirty)
    return Project()


def find_trigger() -> str:
    if event := os.environ.get("GITHUB_EVENT_NAME"):
        return "manual" if event == "workflow_dispatch" else event
    return "ci" if os.environ.get("CI") else "manual"
