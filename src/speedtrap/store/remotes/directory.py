"""A store in a directory: a shared one, or the local one."""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
from pathlib import Path

from speedtrap.store.files import RUN_FILE
from speedtrap.store.remotes.remote import SHARED_FOLDERS, Remote
from speedtrap.system.disk import publish


class Directory(Remote):
    @functools.cached_property
    def path(self) -> Path:
        return Path(self.address).expanduser()

    def sizes(self) -> dict[str, int]:
        found = {}
        for top in SHARED_FOLDERS:
            for folder, _, names in os.walk(self.path / top):
                for path in (Path(folder, name) for name in names):
                    # A link could lead to anything of the user's, and a draft can be gone by now.
                    with contextlib.suppress(FileNotFoundError):
                        if path.is_file() and not path.is_symlink():
                            found[path.relative_to(self.path).as_posix()] = path.stat().st_size
        return found

    def get(self, key: str) -> bytes | None:
        try:
            return (self.path / key).read_bytes()
        except FileNotFoundError:
            return None

    def put(self, key: str, content: bytes, replace: bool = True) -> None:
        try:
            publish(self.path / key, content, replace)
        except FileExistsError:
            if replace:
                raise

    def delete(self, key: str) -> None:
        (path := self.path / key).unlink(missing_ok=True)
        is_result = path.parent.parent == self.path / "runs" and RUN_FILE.fullmatch(path.name)
        if is_result and not any(RUN_FILE.fullmatch(other.name) for other in path.parent.glob("*")):
            # The locks and empty folders that are left would keep the run's name taken.
            shutil.rmtree(path.parent, ignore_errors=True)
