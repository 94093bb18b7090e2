"""One search's folders, clock and journal. The journal holds every build and run, so that a killed search resumes."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import itertools
import math
import os
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec
import platformdirs

from speedtrap.bisect.subjects.readings import TrialResult
from speedtrap.core.errors import UserError
from speedtrap.envs.checkouts import short
from speedtrap.system.disk import locked

SUMMARY, RESULT = "summary.md", "result.json"
_ABANDONED_S = 14 * 86400


class Built(msgspec.Struct, tag=True):
    revision: str
    seconds: float
    failure: str = ""


class Ran(msgspec.Struct, tag=True):
    revision: str
    seconds: float
    reading: TrialResult


class Compiled(msgspec.Struct, tag=True):
    """Only to see its code."""

    revision: str
    code_hash: str


JournalEntry = Built | Ran | Compiled


def digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:12]


class Workspace(contextlib.ExitStack):
    """`logs` stays. `scratch` holds the builds, and stays only while there is something to resume."""

    def __init__(self, logs: Path, budget_s: float | None, is_ours: bool) -> None:
        """Unless the folder `is_ours`, only files that a search made there are ever replaced."""
        super().__init__()
        self.logs, self._is_ours = logs.absolute(), is_ours
        self._made = self.logs / ".speedtrap-bisect"
        self.scratch = platformdirs.user_cache_path("speedtrap") / "bisect" / digest(self.logs.resolve())
        self.started = time.monotonic()
        self.deadline = self.started + (math.inf if budget_s is None else budget_s)

    def __enter__(self) -> Workspace:
        self.logs.mkdir(parents=True, exist_ok=True)
        self._claim(SUMMARY, RESULT)
        try:
            self.enter_context(locked(self._made, fcntl.LOCK_EX | fcntl.LOCK_NB))
        except BlockingIOError:
            raise UserError(f"another search is using {self.logs}. Wait for it, or give other --logs.") from None
        return self

    def _names_made(self) -> list[str]:
        return self._made.read_text().split() if self._made.exists() else []

    def _claim(self, *names: str) -> None:
        new = [name for name in names if name not in self._names_made()]
        for path in (self.logs / name for name in new):
            if os.path.lexists(path) and not self._is_ours:
                raise UserError(
                    f"{path} is not from a search, and would be overwritten. Move it, or give other --logs."
                )
        with self._made.open("a") as file:
            file.writelines(f"{name}\n" for name in new)

    @contextlib.contextmanager
    def rewriting_results(self, say: Callable[[str], None]) -> Iterator[None]:
        """One that is no longer as a search left it has the user's work in it, and is first given another name."""
        paths, record = [self.logs / SUMMARY, self.logs / RESULT], self.logs / ".speedtrap-written"
        for path in filter(Path.is_file, paths if record.exists() else []):
            if digest(path.read_bytes()) not in record.read_text():
                names = (path.with_stem(f"{path.stem}.edited-{number}") for number in itertools.count(1))
                kept = path.rename(next(itertools.filterfalse(os.path.lexists, names)))
                say(f"{path.name} was edited, so it is kept as {kept}.")
        yield
        record.write_text(" ".join(digest(path.read_bytes()) for path in filter(Path.is_file, paths)))

    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    def log(self, revision: str) -> Path:
        self._claim(name := f"{short(revision)}.log")
        return self.logs / name

    def resume(self, fingerprint: str) -> Iterator[JournalEntry]:
        """What an unfinished search with the same inputs had done. Any other's builds and logs are cleared away."""
        self._journal = self.logs / f".speedtrap-bisect-{fingerprint}"
        if not self._journal.exists():
            self.clear()
            for log in self.logs.glob("*.log"):
                if log.name in self._names_made():
                    log.unlink()
            self._made.write_text(f"{SUMMARY}\n{RESULT}\n")
            self._journal.touch()
        self.scratch.mkdir(0o700, parents=True, exist_ok=True)
        self.scratch.touch()
        for other in self.scratch.parent.iterdir():
            with contextlib.suppress(FileNotFoundError):
                if time.time() - other.stat().st_mtime > _ABANDONED_S:
                    shutil.rmtree(other, ignore_errors=True)
        for line in self._journal.read_bytes().splitlines():
            with contextlib.suppress(msgspec.DecodeError, UnicodeError):
                yield msgspec.json.decode(line, type=JournalEntry)

    def record(self, entry: JournalEntry) -> None:
        # The line break comes first, so that a line that a kill cut short spoils no other.
        with self._journal.open("ab") as file:
            file.write(b"\n" + msgspec.json.encode(entry))

    def forget(self) -> None:
        """Leaves nothing to resume."""
        for journal in self.logs.glob(".speedtrap-bisect-*"):
            journal.unlink()

    def clear(self) -> None:
        self.forget()
        shutil.rmtree(self.scratch, ignore_errors=True)


def default_logs(store: Path, name: str) -> Path:
    """In the store, and out of git's sight, since the store may lie in the user's checkout."""
    (folder := store / "bisect" / name).mkdir(parents=True, exist_ok=True)
    (folder / ".gitignore").write_text("*\n")
    return folder
