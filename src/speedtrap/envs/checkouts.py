"""Private checkouts of a git repository. The repository itself is only ever read."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import re
from dataclasses import dataclass
from pathlib import Path

from speedtrap.core.errors import UserError
from speedtrap.system.git import GitError, git

_ALTERNATES = "objects/info/alternates"
_CONFIG = "[include]\npath = {}\n[core]\nrepositoryformatversion = 1\nbare = false\n[extensions]\nobjectformat = {}\n"
# What git-crypt and local attributes need. Git LFS finds its objects through the alternates.
_SHARED = ("git-crypt", "info/attributes")
PARTIAL = ".speedtrap-partial"
"""Marks a folder that a checkout has only because a script was copied there."""
_PATH_PARTS = r"""(?:/[^\0\s;&|()<>'":,]*)"""


def short(revision: str) -> str:
    return revision[:10] if re.fullmatch(r"[0-9a-f]{40,}", revision) else revision


@dataclass(frozen=True)
class Repository:
    root: Path
    """The top of its working tree, or the repository itself if it is bare."""
    git_dir: Path

    @classmethod
    def find(cls, folder: Path) -> Repository:
        """The repository that holds this folder."""
        try:
            git_dir, in_tree = git(folder, "rev-parse", "--git-common-dir", "--is-inside-work-tree").splitlines()
            root = Path(git(folder, "rev-parse", "--show-toplevel")) if in_tree == "true" else folder / git_dir
        except GitError as error:
            raise UserError(f"{folder} is not a git repository that can be read: {error}") from None
        return cls(root.resolve(), (folder / git_dir).resolve())

    def git(self, *arguments: str) -> str:
        return git(self.root, *arguments)

    @property
    def shallow(self) -> bool:
        return (self.git_dir / "shallow").exists()

    def resolve(self, revision: str) -> str:
        """The full hash of the commit that a branch, tag or other spelling names."""
        try:
            return self.git("rev-parse", "--verify", "--quiet", "--end-of-options", f"{revision}^{{commit}}")
        except GitError:
            fetch = "git fetch --unshallow" if self.shallow else "git fetch"
            raise UserError(
                f"unknown revision {revision!r} in {self.root}. Check its spelling, or run `{fetch}` there."
            ) from None

    def place_of(self, path: str) -> Path | None:
        """Relative to the root, if the path leads into the working copy."""
        real = Path(os.path.realpath(self.root / os.path.expandvars(os.path.expanduser(path))))  # noqa: PTH111
        return real.relative_to(self.root) if real.is_relative_to(self.root) else None

    def tracks(self, place: Path) -> bool:
        """The file, or any file in the folder."""
        return bool(self.git("--literal-pathspecs", "ls-files", "--", str(place)))

    def redirect(self, text: str, checkout: Path) -> str:
        """Paths into the working copy lead into the checkout instead, or every commit would run the same files.

        Those of what only the working copy has, such as data or a virtual environment, stay as they are.
        """

        def redirected(path: re.Match[str]) -> str:
            if not (place := self.place_of(path[0])):
                return path[0]
            twin = checkout / place
            if not ((os.path.lexists(twin) and not os.path.lexists(twin / PARTIAL)) or self.tracks(place)):
                return path[0]
            return f"{twin}/" if path[0].endswith("/") else str(twin)

        # The root is spelt out, since it may hold spaces.
        whole = rf"{re.escape(str(self.root))}(?![\w.-]){_PATH_PARTS}*|(?:~|\$HOME|\$\{{HOME\}})?{_PATH_PARTS}+"
        return re.sub(rf"(?:(?<![\w./~}})-])|(?<=-[IL]))(?:{whole})", redirected, text)

    def check_out(self, commit: str, folder: Path, submodules: bool = True) -> None:
        """Make `folder` a checkout of the commit. It may be one of another commit already."""
        if not (folder / ".git" / _ALTERNATES).exists():
            self._borrow_objects(folder)
        git(folder, "--git-dir=.git", "checkout", "--quiet", "--force", "--detach", commit)
        if submodules and (folder / ".gitmodules").exists():
            self._update_submodules(folder)

    def _borrow_objects(self, folder: Path) -> None:
        """Unlike a worktree this leaves no trace in the repository.

        `git clone --shared` fails where CI needs it: of a shallow repository it copies the branches and loses other
        commits, and it refuses one that only `safe.directory` lets us read.
        """
        for part in ("refs", "info", "objects/info"):
            (folder / ".git" / part).mkdir(parents=True, exist_ok=True)
        for name in _SHARED:
            with contextlib.suppress(FileExistsError):
                if (self.git_dir / name).exists():
                    (folder / ".git" / name).symlink_to(self.git_dir / name)
        for name, content in self._borrowers_files.items():
            (folder / ".git" / name).write_bytes(os.fsencode(content))

    @functools.cached_property
    def _borrowers_files(self) -> dict[str, str]:
        """As gitrepository-layout(5) has them. Worked out once, since a search makes many checkouts."""
        # Its configuration has the filters that make the files, and the origin, for submodules and partial clones.
        own = json.dumps(str(self.git_dir / "config"), ensure_ascii=False)
        config = _CONFIG.format(own, self.git("rev-parse", "--show-object-format"))
        files = {"HEAD": "ref: refs/heads/none\n", "config": config}
        # Builds take their version from tags.
        if tags := self.git("for-each-ref", "--format=%(objectname) %(refname)", "refs/tags"):
            files["packed-refs"] = tags + "\n"
        if self.shallow:
            files["shallow"] = (self.git_dir / "shallow").read_text()
        # Last, since it marks the rest as written.
        return files | {_ALTERNATES: f"{self.git_dir / 'objects'}\n"}

    def _update_submodules(self, folder: Path) -> None:
        """From the repository's own copies where they have the commits, else from where they are published."""
        update = ("submodule", "update", "--quiet", "--init", "--recursive", "--force", "--jobs=8")
        with contextlib.suppress(GitError):
            keys = git(folder, "config", "--file=.gitmodules", "--name-only", "--get-regexp", r"\.url$").splitlines()
            copies = {key: self.git_dir / "modules" / key[len("submodule.") : -len(".url")] for key in keys}
            if local := {key: copy for key, copy in copies.items() if copy.is_dir()}:
                for key, copy in local.items():
                    git(folder, "config", key, str(copy))
                git(folder, "-c", "protocol.file.allow=always", *update)
                return
        git(folder, "submodule", "sync", "--quiet", "--recursive")
        git(folder, *update)
