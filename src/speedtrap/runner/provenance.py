"""Where a run comes from: the user's project, what started it, and when."""

from __future__ import annotations

import contextlib
import functools
import json
import os
from datetime import datetime, timezone
from pathlib import Path

from speedtrap.core.environment import Project
from speedtrap.core.errors import UserError
from speedtrap.core.run import USUAL_DEFAULT_BRANCHES, Plan, Run
from speedtrap.core.suite import Entry
from speedtrap.system.git import git


def now() -> datetime:
    return datetime.now(timezone.utc)


def _git(folder: Path, *arguments: str) -> str:
    """Empty outside a repository, and without git."""
    with contextlib.suppress(UserError):
        # A branch's name need not be valid UTF-8, and what is stored must be.
        return os.fsencode(git(folder, *arguments)).decode(errors="replace")
    return ""


def _references(folder: Path, branch: str) -> list[str]:
    """Those that exist, the remote's first."""
    wanted = (f"refs/remotes/origin/{branch}", f"refs/heads/{branch}")
    return [reference for reference in wanted if _git(folder, "rev-parse", "--verify", "--quiet", reference)]


def _default_branch(folder: Path) -> str:
    if head := _git(folder, "symbolic-ref", "--quiet", "refs/remotes/origin/HEAD"):
        return head.removeprefix("refs/remotes/origin/")
    with contextlib.suppress(KeyError, OSError, TypeError, ValueError):
        return str(json.loads(Path(os.environ["GITHUB_EVENT_PATH"]).read_bytes())["repository"]["default_branch"])
    return next((name for name in USUAL_DEFAULT_BRANCHES if _references(folder, name)), "")


def _project_at(folder: Path, commit: str) -> Project:
    # GitHub checks out a bare commit, and says elsewhere which branch it came from.
    pull_request = os.environ.get("GITHUB_HEAD_REF")
    branch = _git(folder, "branch", "--show-current") or pull_request or os.environ.get("GITHUB_REF_NAME", "")
    dirty = bool(_git(folder, "status", "--porcelain", "--untracked-files=no"))
    default, merge_base = _default_branch(folder), ""
    # A fork's pull request may come from a branch that has the default one's name.
    if default and (branch != default or pull_request) and (references := _references(folder, default)):
        merge_base = _git(folder, "merge-base", commit, *references)
    if not branch and merge_base == commit:
        # A bare commit of the default branch, as many CI systems check it out.
        merge_base = ""
    return Project(branch, commit, dirty, default, merge_base)


def find_project(workload_folders: list[Path]) -> Project:
    """The checkout that holds the workloads, else the one that we were started in."""
    for folder in (*workload_folders, Path.cwd()):
        if commit := _git(folder, "rev-parse", "--verify", "HEAD"):
            return _project_at(folder, commit)
    return Project()


def _in_this_checkout(commit: str, path: Path, is_folder: bool) -> Path:
    root = Path(_git(Path.cwd(), "rev-parse", "--show-toplevel"))
    if path.is_relative_to(root) or (path.exists() and _git(root, "rev-parse", "HEAD") != commit):
        return path
    tails = (Path(*path.parts[start:]) for start in range(1, len(path.parts)))
    found = (root / tail for tail in tails if _git(root, "rev-parse", "--verify", "-q", f"{commit}:{tail}"))
    has_commit = _git(root, "rev-parse", "--verify", "-q", f"{commit}^{{commit}}")
    return next(found, root if is_folder and has_commit else path)


def plan_here(run: Run) -> Plan:
    """With its workload files in the checkout that we are in, if it ran in another clone, as each CI job does."""
    moved = functools.cache(functools.partial(_in_this_checkout, run.project.commit))

    def here(entry: Entry) -> Entry:
        return entry.moved_to(moved(entry.path, bool(entry.command))) if entry.path and run.project.commit else entry

    return run.plan.with_entries(here)


def find_trigger() -> str:
    if event := os.environ.get("GITHUB_EVENT_NAME"):
        return "manual" if event == "workflow_dispatch" else event
    return "ci" if os.environ.get("CI") else "manual"
