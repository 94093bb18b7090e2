"""One search's folders, clock and journal. The journal holds every build and run, so that a killed search resumes."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import math
import shutil
import time
from pathlib import Path

import msgspec
import platformdirs

from speedtrap.bisect.subjects.readings import TrialResult
from speedtrap.core.errors import UserError
from speedtrap.envs.checkouts import short

_FORMAT = 2
_ABANDONED_S = 14 * 86400


class SearchStarted(msgspec.Struct, tag=True):
    format: int
    fingerprint: str


class Built(msgspec.Struct, tag=True):
    revision: str
    seconds: float
    failure: str = ""


class Ran(msgspec.Struct, tag=True):
    revision: str
    seconds: float
    reading: TrialResult


class SearchEnded(msgspec.Struct, tag=True):
    pass


JournalEntry = SearchStarted | Built | Ran | SearchEnded


def digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:12]


class Workspace(contextlib.ExitStack):
    """`logs` stays. `scratch` holds the builds, and stays only while there is something to resume."""

    def __init__(self, logs: Path, budget_s: float | None = None) -> None:
        super().__init__()
        self.logs = logs.absolute()
        self.scratch = platformdirs.user_cache_path("speedtrap") / "bisect" / digest(self.logs.resolve())
        self.started = time.monotonic()
        self.deadline = self.started + (math.inf if budget_s is None else budget_s)

    def __enter__(self) -> Workspace:
        self.logs.mkdir(parents=True, exist_ok=True)
        self._journal = self.enter_context((self.logs / "journal.jsonl").open("a+b", buffering=0))
        try:
            fcntl.flock(self._journal, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.close()
            raise UserError(f"another search is using {self.logs}. Wait for it, or give other --logs.") from None
        return self

    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    def log(self, revision: str) -> Path:
        return self.logs / f"{short(revision)}.log"

    def resume(self, fingerprint: str) -> list[Built | Ran]:
        """What an unfinished search with the same inputs had done. Anything else there is cleared away."""
        entries, start = self._read(), SearchStarted(_FORMAT, fingerprint)
        done = [entry for entry in entries if isinstance(entry, Built | Ran)]
        if entries[:1] != [start] or SearchEnded() in entries:
            for entry in done:
                self.log(entry.revision).unlink(missing_ok=True)
            shutil.rmtree(self.scratch, ignore_errors=True)
            self._journal.truncate(0)
            self.record(start)
            done = []
        # A checkout's configuration names its origin, which in CI often holds a token.
        self.scratch.mkdir(0o700, parents=True, exist_ok=True)
        self.scratch.touch()
        for other in self.scratch.parent.iterdir():
            with contextlib.suppress(FileNotFoundError):
                if time.time() - other.stat().st_mtime > _ABANDONED_S:
                    shutil.rmtree(other, ignore_errors=True)
        return done

    def record(self, entry: JournalEntry) -> None:
        self._journal.write(msgspec.json.encode(entry) + b"\n")

    def finish(self) -> None:
        self.record(SearchEnded())
        shutil.rmtree(self.scratch, ignore_errors=True)

    def _read(self) -> list[JournalEntry]:
        self._journal.seek(0)
        content, entries, decoder = self._journal.read(), [], msgspec.json.Decoder(JournalEntry)
        if not content.endswith(b"\n"):
            self._journal.truncate(content.rfind(b"\n") + 1)
        for line in content.split(b"\n")[:-1]:
            with contextlib.suppress(msgspec.DecodeError, UnicodeError):
                entries.append(decoder.decode(line))
        return entries


def default_logs(store: Path, name: str) -> Path:
    """In the store, and out of git's sight, since the store may lie in the user's checkout."""
    (folder := store / "bisect").mkdir(parents=True, exist_ok=True)
    (folder / ".gitignore").write_text("*\n")
    return folder / name
