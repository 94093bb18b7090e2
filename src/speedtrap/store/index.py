"""The SQLite index. It is only a cache: each query first updates it from the files, and rebuilds it if broken."""

from __future__ import annotations

import contextlib
import functools
import logging
import sqlite3
import threading
import zlib
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import msgspec

from speedtrap.core.cell import count_statuses
from speedtrap.core.run import Run
from speedtrap.core.secrets import scrubber
from speedtrap.store.chunks import Chunk, chunk_of, chunks_of
from speedtrap.store.files import DamagedRun, Files
from speedtrap.store.results import RunInfo
from speedtrap.system.disk import locked

_T = TypeVar("_T")
_log = logging.getLogger(__name__)

# Raise it whenever the tables, or the way in which files become results, change.
_VERSION = 12
_BUSY_TIMEOUT_S = 120
_BROKEN = (sqlite3.DatabaseError, UnicodeError)
_TABLES = f"""
BEGIN IMMEDIATE;
CREATE TABLE runs (name TEXT, fingerprint TEXT, entry BLOB);
CREATE TABLE chunks (run TEXT, number INTEGER, chunk BLOB, PRIMARY KEY (run, number));
PRAGMA user_version = {_VERSION};
COMMIT;
"""


class IndexedRun(msgspec.Struct, array_like=True):
    info: RunInfo | None = None
    chunk_count: int = 0
    damage: str = ""
    """Why it cannot be read, if it has no `info`."""
    hosts: list[str] = []


def _pack(value: object) -> bytes:
    """zlib's level 0 only adds a checksum, without which SQLite would hand back a flipped bit as a figure."""
    return zlib.compress(msgspec.msgpack.encode(value), 0)


def _unpack(row: tuple[Any] | None, kind: type[_T]) -> _T:
    try:
        return msgspec.msgpack.decode(zlib.decompress(row[0] if row else b""), type=kind)
    except (zlib.error, TypeError):
        raise sqlite3.DatabaseError("a row is lost, or its checksum is wrong") from None


def _info(run: Run) -> RunInfo:
    return RunInfo(
        run.name,
        run.started,
        run.plan.name,
        run.trigger,
        run.method,
        run.imported,
        run.environment.torch_version,
        run.environment.torch_commit,
        run.project.branch,
        run.project.commit,
        count_statuses(outcome.status for outcome in run.outcomes),
        run.project.merge_base,
        run.project.default_branch,
        run.plan.schedule,
        run.environment.hash_without_torch(),
        run.plan.options.compile_cores or 0,
    )


def _hosts(run: Run) -> list[str]:
    of_shards = {str(outcome.evidence.get("host", "")) for outcome in run.outcomes}
    return sorted({run.environment.machine.host, *of_shards} - {""})


class Index:
    def __init__(self, files: Files) -> None:
        self._files = files
        self.path = files.path / "index.sqlite"
        self._temporary: sqlite3.Connection | None = None
        self._lock = threading.Lock()

    def runs(self) -> list[IndexedRun]:
        select = "SELECT entry FROM runs"
        return self._query(lambda database: [_unpack(row, IndexedRun) for row in database.execute(select)])

    def chunks(self, names: Sequence[str], workload: str | None = None) -> list[list[Chunk]]:
        """For each run, all its chunks or the workload's. A run that is gone has none."""
        scrub = functools.cache(scrubber())

        def of_run(database: sqlite3.Connection, name: str, entry: object) -> list[Chunk]:
            if (run := _unpack((entry,), IndexedRun)).damage:
                raise DamagedRun(run.damage)
            numbers = range(run.chunk_count) if workload is None else [chunk_of(workload, run.chunk_count)]
            select = "SELECT chunk FROM chunks WHERE run = ? AND number = ?"
            found = [_unpack(database.execute(select, (name, number)).fetchone(), Chunk) for number in numbers]
            # Whoever built the index may have had other secrets than we have.
            for chunk in found:
                chunk.reasons = {row: scrub(reason) for row, reason in chunk.reasons.items()}
            return found

        def ask(database: sqlite3.Connection) -> list[list[Chunk]]:
            entries = dict(database.execute("SELECT name, entry FROM runs"))
            return [of_run(database, name, entries[name]) if name in entries else [] for name in names]

        return self._query(ask)

    def _query(self, ask: Callable[[sqlite3.Connection], _T]) -> _T:
        if not self._temporary and (self._files.path / "runs").is_dir():
            try:
                return self._query_file(ask)
            except (*_BROKEN, OSError) as error:
                _log.debug("cannot use %s: %s", self.path, error)
            # The store is read-only or its disk is full. An empty name gives a private, temporary database.
            self._temporary = sqlite3.connect("", check_same_thread=False)
        with self._lock:
            database = self._temporary or sqlite3.connect(":memory:")
            self._refresh(database)
            return ask(database)

    def _connect(self) -> contextlib.closing[sqlite3.Connection]:
        # Not in WAL mode, which needs shared memory and so breaks on NFS.
        return contextlib.closing(sqlite3.connect(self.path, timeout=_BUSY_TIMEOUT_S))

    def _query_file(self, ask: Callable[[sqlite3.Connection], _T]) -> _T:
        fingerprints = self._files.fingerprints()
        with contextlib.suppress(*_BROKEN), self._connect() as database:
            database.execute("BEGIN")
            if _version(database) == _VERSION and _indexed(database) == fingerprints:
                return ask(database)
        with locked(self._files.path / ".lock-index"):
            with contextlib.suppress(*_BROKEN), self._connect() as database:
                self._refresh(database)
                return ask(database)
            for path in (self.path.with_name(f"{self.path.name}-journal"), self.path):
                path.unlink(missing_ok=True)
            with self._connect() as database:
                self._refresh(database)
                return ask(database)

    def _refresh(self, database: sqlite3.Connection) -> None:
        # Taken before the files are read: what is written meanwhile shows as a change next time.
        fingerprints = self._files.fingerprints()
        if not (version := _version(database)):
            database.executescript(_TABLES)
        elif version != _VERSION:
            raise sqlite3.DatabaseError("it was built by another version")
        indexed = _indexed(database)
        for name in sorted(indexed.keys() | fingerprints.keys()):
            if indexed.get(name) != fingerprints.get(name):
                self._replace(database, name, fingerprints.get(name))

    def _replace(self, database: sqlite3.Connection, name: str, fingerprint: str | None) -> None:
        entry, chunks = IndexedRun(), []
        try:
            if fingerprint:
                chunks = chunks_of(run := self._files.read_files(name))
                entry = IndexedRun(_info(run), len(chunks), hosts=_hosts(run))
        except DamagedRun as error:
            entry.damage = str(error)
        with database:
            database.execute("DELETE FROM runs WHERE name = ?", (name,))
            database.execute("DELETE FROM chunks WHERE run = ?", (name,))
            if fingerprint:
                database.execute("INSERT INTO runs VALUES (?, ?, ?)", (name, fingerprint, _pack(entry)))
            for number, chunk in enumerate(chunks):
                database.execute("INSERT INTO chunks VALUES (?, ?, ?)", (name, number, _pack(chunk)))


def _version(database: sqlite3.Connection) -> int:
    return int(database.execute("PRAGMA user_version").fetchone()[0])


def _indexed(database: sqlite3.Connection) -> dict[str, str]:
    fingerprints = dict(database.execute("SELECT name, fingerprint FROM runs"))
    if not all(isinstance(name, str) for name in fingerprints):
        raise sqlite3.DatabaseError("a run has lost its name")
    return fingerprints
