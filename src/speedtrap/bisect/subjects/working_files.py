"""The files that a search names, where the working copy has them otherwise than git does."""

from __future__ import annotations

import contextlib
import shutil
import tempfile
from collections.abc import Collection, Sequence
from pathlib import Path

from speedtrap.core.errors import UserError
from speedtrap.envs.checkouts import PARTIAL, Repository
from speedtrap.system.git import GitError, git


class WorkingFiles:
    """Takes them along to each checkout. Python imports first from beside its script, so none can stay where it is."""

    def __init__(
        self, repository: Repository, ends: Sequence[str], files: Collection[str], scripts: Collection[str]
    ) -> None:
        """`scripts` are those of the `files` that are copied to a commit which lacks them."""
        self._repository, self._ends = repository, ends
        if repository.root == repository.git_dir:
            files = scripts = ()
        self._scripts = self._places(scripts)
        # A Python script that is named in full is the same at every commit.
        self._fixed = self._places([word for word in scripts if word.startswith("/") and word.endswith(".py")])
        edited = {place for place in self._places(files) - self._fixed if self._is_edited(place)}
        self._edited = {place for place in edited if None not in (self._with_edits(place, end) for end in ends)}
        self.left_out = [
            f"The uncommitted edits of {place} conflict with its history, so they were left out."
            for place in sorted(edited - self._edited)
        ]

    def _places(self, words: Collection[str]) -> set[Path]:
        places = filter(None, map(self._repository.place_of, words))
        return {place for place in places if is_file(self._repository.root / place)}

    def _is_edited(self, place: Path) -> bool:
        # `git diff` would write to the repository's index.
        status = self._repository.git("--literal-pathspecs", "status", "--porcelain", "--", str(place))
        return status[:2] in (" M", "M ", "MM")

    def _differs(self, place: Path, *commits: str) -> bool:
        """Not if either commit lacks it."""
        options = ("-r", "--diff-filter=M", *commits, "--", str(place))
        return bool(self._repository.git("--literal-pathspecs", "diff-tree", *options))

    def _with_edits(self, place: Path, commit: str) -> bytes | None:
        """The commit's file with the uncommitted edits, or today's if it has none. None if they conflict."""
        today = self._repository.root / place
        if not self._differs(place, "HEAD", commit):
            return today.read_bytes()
        with tempfile.TemporaryDirectory(prefix="speedtrap-") as folder, contextlib.suppress(GitError):
            for name, revision in (("then", commit), ("now", "HEAD")):
                text = self._repository.git("cat-file", "--filters", f"{revision}:{place}")
                Path(folder, name).write_text(f"{text}\n", errors="surrogateescape")
            git(Path(folder), "merge-file", "then", "now", str(today))
            return Path(folder, "then").read_bytes()
        return None

    def contents(self) -> list[bytes]:
        return [(self._repository.root / place).read_bytes() for place in sorted(self._scripts | self._edited)]

    def copy_to(self, checkout: Path, commit: str) -> None:
        lacking = {place for place in self._scripts if not (checkout / place).exists()}
        for place in self._fixed | self._edited | lacking:
            today, copy = self._repository.root / place, checkout / place
            if (content := self._with_edits(place, commit) if place in self._edited else today.read_bytes()) is None:
                raise UserError(f"the uncommitted edits of {place} conflict with it")
            for folder in reversed(copy.parents):
                if not folder.exists():
                    folder.mkdir()
                    (folder / PARTIAL).touch()
            # It may be a link to somewhere else.
            copy.unlink(missing_ok=True)
            copy.write_bytes(content)
            shutil.copymode(today, copy)

    def check(self) -> None:
        """Once the ends have agreed: raises if that may only be for the files that they ran."""
        if self.left_out:
            raise UserError(f"the ends agree, but not with your files. {self.left_out[0]} Put them in a new file.")
        for place in self._fixed:
            if self._differs(place, *self._ends):
                raise UserError(
                    f"the ends agree, but both ran today's {place}, which differs between them. "
                    "To run each commit's own, name it by its path from the top of the repository."
                )


def is_file(path: Path) -> bool:
    """Any word of a command may be asked about, however long."""
    with contextlib.suppress(OSError):
        return path.is_file()
    return False
