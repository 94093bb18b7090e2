"""Makes a script run in another revision's checkout as it does in the user's own."""

from __future__ import annotations

import itertools
import os
from collections.abc import Sequence
from pathlib import Path

from speedtrap.envs.interpreter import Overlay
from speedtrap.system.git import git

# What a revision may lack because it is older, or must build for itself.
_CODE = (".py", ".pyc", ".so", ".pth", ".egg-info")
# A folder with no code among so many files is a data set.
_MOST_FILES_SEARCHED = 2000


def command_in(overlay: Overlay, command: Sequence[str], folder: Path) -> list[str]:
    """A path into the project leads to the checkout, and one that climbs out of it still leads where it did."""

    def moved(word: str) -> str:
        option, equals, value = word.rpartition("=")
        if not value.startswith(("/", "../")):
            return word
        path = Path(os.path.normpath(folder / value))
        if not path.resolve().is_relative_to(overlay.original):
            return f"{option}{equals}{path}"
        there = overlay.copy / path.resolve().relative_to(overlay.original)
        return f"{option}{equals}{there if there.exists() else path}"

    return list(map(moved, command))


def _holds_code(folder: Path) -> bool:
    return any(path.name.endswith(_CODE) for path in itertools.islice(folder.rglob("*"), _MOST_FILES_SEARCHED))


def link_data(overlay: Overlay) -> None:
    """A script reads files that git does not hold, such as its data. Not code, which both sides would then share."""

    def link(path: Path) -> None:
        there = overlay.copy / path.relative_to(overlay.original)
        if path.name.endswith(_CODE) or path.name == "__pycache__" or path.name.startswith("."):
            return
        if path.is_dir() and (there.is_dir() or _holds_code(path)):
            for child in () if there.is_symlink() else path.iterdir():
                link(child)
        elif not os.path.lexists(there) and not overlay.copy.is_relative_to(path):
            there.parent.mkdir(parents=True, exist_ok=True)
            there.symlink_to(path)

    for name in filter(None, git(overlay.original, "ls-files", "-z", "--others", "--directory").split("\0")):
        link(overlay.original / name)
