"""A store in a branch of a git repository."""

from __future__ import annotations

import base64
import hashlib
import os
import random
import time
from collections.abc import Callable
from pathlib import Path

from speedtrap.core.errors import UserError
from speedtrap.core.text import plural
from speedtrap.store.files import MARKER
from speedtrap.store.remotes.directory import Directory
from speedtrap.store.remotes.remote import Transfer
from speedtrap.system.disk import locked, publish
from speedtrap.system.git import GitError, git
from speedtrap.system.variables import with_variables

CLONES = ".branches"
_MOST_PUSHES = 8
# By this the next fetch knows what it has already.
_LATEST = "refs/remotes/latest"
_SETTINGS = (
    *("user.name=speedtrap", "user.email=speedtrap@localhost", "commit.gpgSign=false"),
    *("core.autocrlf=false", "core.symlinks=false", "gc.autoDetach=false", "maintenance.autoDetach=false"),
)


def _authorisation() -> dict[str, str]:
    """Git gets the job's token for this GitHub server alone, and not through a file or a command line."""
    server, token = os.environ.get("GITHUB_SERVER_URL"), os.environ.get("GITHUB_TOKEN")
    if not (server and token):
        return {}
    count = int(os.environ.get("GIT_CONFIG_COUNT") or 0)
    credentials = base64.b64encode(f"x-access-token:{token}".encode()).decode()
    return {
        "GIT_CONFIG_COUNT": str(count + 1),
        f"GIT_CONFIG_KEY_{count}": f"http.{server.rstrip('/')}/.extraHeader",
        f"GIT_CONFIG_VALUE_{count}": f"Authorization: Basic {credentials}",
    }


def _subject(transfer: Transfer) -> str:
    if transfer.removed and not transfer.runs:
        return f"Remove {plural(transfer.removed, 'file')}"
    return f"Add {', '.join(sorted(transfer.runs)[-3:]) or 'decisions'}"


class GitBranch(Directory):
    """`git:BRANCH` of this checkout's origin, or `git:URL#BRANCH`, through a private clone of its latest commit."""

    def __init__(self, address: str, store_path: Path, endpoint: str) -> None:
        url, _, self._name = address.removeprefix("git:").rpartition("#")
        try:
            git(Path(), "check-ref-format", f"refs/heads/{self._name}")
            self._url = url or git(Path(), "remote", "get-url", "origin")
        except GitError:
            raise UserError(
                "write a branch as git:BRANCH, inside a checkout that has an origin, or as git:URL#BRANCH."
            ) from None
        if Path(self._url).exists():
            self._url = str(Path(self._url).resolve())
        digest = hashlib.sha256(f"{self._url}#{self._name}".encode()).hexdigest()[:16]
        super().__init__(f"the branch {self._name}")
        self.path = store_path.absolute() / CLONES / digest

    def _git(self, *arguments: str) -> str:
        try:
            return git(self.path, *(word for setting in _SETTINGS for word in ("-c", setting)), *arguments)
        except GitError as error:
            raise GitError(f"cannot use {self.address}: {error}") from None

    def exchange(self, copy: Callable[[], Transfer], writes: bool) -> Transfer:
        """A push is never forced. If someone else pushed first, we copy again on top of theirs."""
        publish(self.path.parent / ".gitignore", b"*\n")
        self.path.mkdir(exist_ok=True)
        with locked(self.path.with_suffix(".lock")), with_variables(_authorisation()):
            # Nobody else is in here, so such a lock was left by a kill.
            for stale in self.path.glob(".git/*.lock"):
                stale.unlink()
            self._git("init", "--quiet", "--template=")
            for attempt in range(1, _MOST_PUSHES + 1):
                parent, transfer = self._fetch(), copy()
                try:
                    if (transfer.files or transfer.removed) and writes:
                        self._push(parent, _subject(transfer))
                    break
                except GitError:
                    if attempt == _MOST_PUSHES or self._tip() == parent:
                        raise
                    time.sleep(random.uniform(0, 0.2 * attempt))
        return transfer

    def _tip(self) -> str:
        return self._git("ls-remote", "--", self._url, f"refs/heads/{self._name}").partition("\t")[0]

    def _fetch(self) -> str:
        """Makes the clone what the branch is now, or empty if there is none. Returns its commit."""
        if tip := self._tip():
            wanted = f"+refs/heads/{self._name}:{_LATEST}"
            self._git("fetch", "--quiet", "--no-tags", "--depth=1", "--", self._url, wanted)
            tip = self._git("rev-parse", _LATEST)
            if not self._git("ls-tree", tip, MARKER):
                raise UserError(f"{self.address} holds other files than a store. Name a new one, like git:results.")
        self._git("read-tree", *(("--reset", "-u", tip) if tip else ("--empty",)))
        self._git("clean", "--quiet", "-dfx")
        return tip

    def _push(self, parent: str, message: str) -> None:
        self._git("add", "--all", "--force")
        commit = self._git("commit-tree", self._git("write-tree"), "-m", message, *(("-p", parent) if parent else ()))
        self._git("push", "--quiet", "--", self._url, f"{commit}:refs/heads/{self._name}")
        self._git("update-ref", _LATEST, commit)
