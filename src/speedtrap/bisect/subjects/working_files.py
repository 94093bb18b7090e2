"""The files that a search names, where the working copy has them otherwise than git does."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Collection, Sequence
from pathlib import Path

from speedtrap.core.errors import UserError
from speedtrap.core.text import listed
from speedtrap.envs.checkouts import PARTIAL, Repository
from speedtrap.system.git import GitError, git, git_bytes


class WorkingFiles:
    """Takes them along to each checkout. Python imports first from beside its script, so none can stay where it is."""

    def __init__(
        self, repository: Repository, ends: Sequence[str], files: Collection[str], scripts: Collection[str]
    ) -> None:
        """`scripts` are those of the `files` that are copied to a commit which lacks them."""
        self._repository, self._ends = repository, ends
        if is_bare := repository.root == repository.git_dir:
            files = scripts = ()
        dirty = set() if is_bare else self._uncommitted()
        self._scripts = self._places(scripts)
        # A Python script that is named in full is the same at every commit.
        self._fixed = self._places([word for word in scripts if word.startswith("/") and word.endswith(".py")])
        edited = (self._places(files) - self._fixed) & dirty
        # A search takes hours, in which the user goes on editing and committing.
        self._today = {place: (repository.root / place).read_bytes() for place in self._scripts | edited}
        self._modes = {place: (repository.root / place).stat().st_mode for place in self._today}
        self._head = repository.resolve("HEAD") if edited else ""
        self._edited = {place for place in edited if None not in (self._with_edits(place, end) for end in ends)}
        self._left_out = [
            f"The uncommitted edits of {place} conflict with its history, so they were left out."
            for place in sorted(edited - self._edited)
        ]
        applied = [f"Each commit was given the uncommitted edits of {place}." for place in sorted(self._edited)]
        self.notes = applied + self._left_out
        self.not_taken = sorted(dirty - edited - self._fixed)
        """The edited files that the search does not name."""
        if names := listed([*map(str, self.not_taken)]):
            self.notes.append(f"Each commit ran without the uncommitted edits of {names}.")

    def _places(self, words: Collection[str]) -> set[Path]:
        places = filter(None, map(self._repository.place_of, words))
        return {place for place in places if is_file(self._repository.root / place)}

    def _entries(self, command: str, *arguments: str) -> list[str]:
        return self._repository.git(command, "-z", *arguments).split("\0")[:-1]

    def _uncommitted(self) -> set[Path]:
        # `git diff` would write to the repository's index.
        lines = self._entries("status", "--porcelain", "--no-renames", "--untracked-files=no", "--ignore-submodules")
        return {Path(line[3:]) for line in lines if line[:2] in (" M", "M ", "MM")}

    def changed(self) -> set[Path]:
        """Between the ends."""
        return set(map(Path, self._entries("diff-tree", "-r", "--name-only", *self._ends)))

    def shared_scripts(self, changed: set[Path]) -> set[Path]:
        """Of those that the search names and the repository's shell scripts, all that both ends ran alike."""
        tracked = map(Path, self._entries("ls-tree", "-r", "--name-only", self._ends[-1]))
        return (self._scripts | {place for place in tracked if place.suffix == ".sh"}) - changed

    def _differs(self, place: Path, *commits: str) -> bool:
        """Not if either commit lacks it."""
        options = ("-r", "--diff-filter=M", *commits, "--", str(place))
        return bool(self._repository.git("--literal-pathspecs", "diff-tree", *options))

    def _with_edits(self, place: Path, commit: str) -> bytes | None:
        """The commit's file with the uncommitted edits, or today's if it has none. None if they conflict."""
        if not self._differs(place, self._head, commit):
            return self._today[place]
        with tempfile.TemporaryDirectory(prefix="speedtrap-") as folder, contextlib.suppress(GitError):
            for name, revision in (("then", commit), ("now", self._head)):
                content = git_bytes(self._repository.root, "cat-file", "--filters", f"{revision}:{place}")
                Path(folder, name).write_bytes(content)
            Path(folder, "edited").write_bytes(self._today[place])
            git(Path(folder), "merge-file", "then", "now", "edited")
            return Path(folder, "then").read_bytes()
        return None

    def contents(self) -> list[bytes]:
        return [self._today[place] for place in sorted(self._scripts | self._edited)]

    def copy_to(self, checkout: Path, commit: str) -> None:
        lacking = {place for place in self._scripts if not (checkout / place).exists()}
        for place in self._fixed | self._edited | lacking:
            copy = checkout / place
            # A build may link a folder of the working copy into the checkout, and those files are the user's.
            if not copy.parent.resolve().is_relative_to(checkout.resolve()):
                continue
            if (content := self._with_edits(place, commit) if place in self._edited else self._today[place]) is None:
                raise UserError(f"the uncommitted edits of {place} conflict with it")
            for folder in reversed(copy.parents):
                if not folder.exists():
                    folder.mkdir()
                    (folder / PARTIAL).touch()
            # It may be a link to somewhere else.
            copy.unlink(missing_ok=True)
            copy.write_bytes(content)
            copy.chmod(self._modes[place])

    def check(self) -> None:
        """Once the ends have agreed: raises if that may only be for the files that they ran."""
        if self._left_out:
            raise UserError(f"the ends agree, but not with your files. {self._left_out[0]} Put them in a new file.")
        for place in self._edited:
            if self._differs(place, *self._ends) and len({self._with_edits(place, end) for end in self._ends}) == 1:
                raise UserError(
                    f"the ends agree, but the uncommitted edits of {place} undo what changed in it between them. "
                    "To search without the edits, run `git stash` first."
                )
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
