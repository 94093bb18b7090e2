"""The SQLite index. It is only a cache: each query first brings it level with the files, and rebuilds it if broken."""

from __future__ import annotations

import array
import collections
import contextlib
import hashlib
import logging
import sqlite3
import threading
import zlib
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec

from speedtrap.core.cell import Outcome, Status
from speedtrap.core.history import Result, RunInfo
from speedtrap.core.run import Run
from speedtrap.store.files import DamagedRun, Files
from speedtrap.system.disk import locked

_T = TypeVar("_T")
_log = logging.getLogger(__name__)

# Raise it whenever the tables, or the way in which files become results, change.
_VERSION = 7
_BUSY_TIMEOUT_S = 120
# A track is a cell on one kind of machine by one method. Results are ordered by run, so a night is one append,
# and a track's history is a look-up for each run. Each run is also kept whole, which reads several times faster,
# and as columns, which read a hundred times faster.
_TABLES = f"""
BEGIN IMMEDIATE;
CREATE TABLE runs (id INTEGER PRIMARY KEY, name TEXT, fingerprint TEXT, info BLOB, damage TEXT);
CREATE TABLE whole_runs (id INTEGER PRIMARY KEY, results BLOB);
CREATE TABLE columns (id INTEGER PRIMARY KEY, columns BLOB);
CREATE TABLE tracks (
    id INTEGER PRIMARY KEY,
    suite TEXT, workload TEXT, config TEXT, mode TEXT, dtype TEXT, device TEXT, machine TEXT, method TEXT
);
CREATE TABLE results (run INTEGER, track INTEGER, result BLOB, PRIMARY KEY (run, track)) WITHOUT ROWID;
PRAGMA user_version = {_VERSION};
COMMIT;
"""


class Stored(msgspec.Struct, array_like=True, gc=False):
    """What a series needs of a result."""

    status: Status
    workload_hash: str
    metrics: dict[str, float]


class Columns(msgspec.Struct, array_like=True, gc=False):
    """A run's results as packed arrays, in step."""

    tracks: bytes
    statuses: bytes
    workload_hashes: list[str]
    metrics: dict[str, tuple[bytes, bytes]]
    """The places of the results that have the metric and did not fail, and its values."""
    reasons: dict[int, str]
    """By place."""
    disturbed: dict[int, list[str]]


def identifier(*words: str) -> int:
    """The same after a rebuild, so that an answer can be put together from several queries."""
    return int.from_bytes(hashlib.blake2b("\0".join(words).encode(), digest_size=7).digest(), "big")


def _seal(value: object) -> bytes:
    """With a checksum, since SQLite would hand back a flipped bit as a figure."""
    packed = msgspec.msgpack.encode(value)
    return zlib.crc32(packed).to_bytes(4, "big") + packed


def _opener(kind: type[_T]) -> Callable[[Any], _T]:
    decode = msgspec.msgpack.Decoder(kind).decode

    def unseal(blob: Any) -> _T:
        if not isinstance(blob, bytes) or len(blob) <= 4 or zlib.crc32(blob[4:]) != int.from_bytes(blob[:4], "big"):
            raise sqlite3.DatabaseError("a checksum is wrong")
        return decode(blob[4:])

    return unseal


open_result, open_info, open_columns = _opener(Stored), _opener(RunInfo), _opener(Columns)
_WHOLE_RUN = msgspec.msgpack.Decoder(list[Result])


def open_whole_run(row: tuple[Any] | None) -> list[Result]:
    try:
        return _WHOLE_RUN.decode(zlib.decompress(row[0] if row else b""))
    except (zlib.error, TypeError):
        raise sqlite3.DatabaseError("a run's results are damaged") from None


def open_track(row: tuple[Any, ...]) -> tuple[str, ...]:
    """Its id is its checksum."""
    with contextlib.suppress(TypeError):
        if identifier(*row[1:]) == row[0]:
            return row[1:]
    raise sqlite3.DatabaseError("a track is not what its id says")


def _info(run: Run) -> RunInfo:
    counts = collections.Counter(outcome.status for outcome in run.outcomes)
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
        {status: counts[status] for status in Status if counts[status]},
        run.project.merge_base,
        run.project.default_branch,
        run.plan.schedule,
        run.environment.hash_without_torch(),
    )


def _results(run: Run) -> list[Result]:
    return [
        Result(
            each.cell,
            run.environment.machine_kind(each.cell.device),
            run.method,
            each.status,
            each.reason,
            each.workload_hash,
            each.seconds.get("total"),
            each.metrics,
        )
        for each in run.outcomes
    ]


def _columns(results: list[Outcome], track_ids: list[int]) -> Columns:
    metrics: dict[str, tuple[array.array[int], array.array[float]]]
    metrics = collections.defaultdict(lambda: (array.array("i"), array.array("d")))
    for place, result in enumerate(results):
        for name, value in () if result.status.failed else result.metrics.items():
            places, values = metrics[name]
            places.append(place)
            values.append(value)
    code = {status: number for number, status in enumerate(Status)}
    return Columns(
        array.array("q", track_ids).tobytes(),
        bytes(code[result.status] for result in results),
        [result.workload_hash for result in results],
        {name: (places.tobytes(), values.tobytes()) for name, (places, values) in metrics.items()},
        {place: each.reason for place, each in enumerate(results) if each.reason and each.status.failed},
        {place: names for place, each in enumerate(results) if each.evidence and (names := each.disturbed_metrics)},
    )


class Index:
    def __init__(self, files: Files) -> None:
        self._files = files
        self.path = files.path / "index.sqlite"
        self._stand_in: sqlite3.Connection | None = None
        self._turn = threading.Lock()

    def query(self, ask: Callable[[sqlite3.Connection], _T], refresh: bool = True) -> _T:
        if not self._stand_in and (self._files.path / "runs").is_dir():
            for mend in (False, True):
                try:
                    return self._query_file(ask, refresh, mend)
                except (sqlite3.DatabaseError, OSError, UnicodeError) as error:
                    _log.debug("cannot use %s: %s", self.path, error)
            # The store is read-only or its disk is full. An empty name gives a private, temporary database.
            self._stand_in = sqlite3.connect("", check_same_thread=False)
        with self._turn:
            database = self._stand_in or sqlite3.connect(":memory:")
            if refresh or not _version(database):
                self._refresh(database)
            return ask(database)

    def _connect(self) -> contextlib.closing[sqlite3.Connection]:
        # Not in WAL mode, which needs shared memory and so breaks on NFS.
        return contextlib.closing(sqlite3.connect(self.path, timeout=_BUSY_TIMEOUT_S))

    def _query_file(self, ask: Callable[[sqlite3.Connection], _T], refresh: bool, mend: bool) -> _T:
        if not mend:
            fingerprints = self._files.fingerprints() if refresh else None
            with self._connect() as database:
                database.execute("BEGIN")
                if _version(database) == _VERSION and (not refresh or _indexed(database) == fingerprints):
                    return ask(database)
        with locked(self._files.path / ".lock-index"):
            if mend:
                # Another process may have mended it while we waited.
                with contextlib.suppress(sqlite3.DatabaseError, UnicodeError), self._connect() as database:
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
        run_id, run, damage = identifier(name), None, None
        try:
            run = self._files.read_files(name) if fingerprint else None
        except DamagedRun as error:
            damage = str(error)
        results, tracks, rows = _results(run) if run else [], [], []
        for result in results:
            track = (*vars(result.cell).values(), result.machine, result.method)
            tracks.append((track_id := identifier(*track), *track))
            rows.append((run_id, track_id, _seal(Stored(result.status, result.workload_hash, result.metrics))))
        whole = zlib.compress(msgspec.msgpack.encode(results), 1)
        columns = _seal(_columns(run.outcomes if run else [], [int(track[0]) for track in tracks]))
        with database:
            for table in ("runs", "whole_runs", "columns"):
                database.execute(f"DELETE FROM {table} WHERE id = ?", (run_id,))
            database.execute("DELETE FROM results WHERE run = ?", (run_id,))
            if fingerprint:
                info = _seal(_info(run)) if run else None
                database.execute("INSERT INTO runs VALUES (?, ?, ?, ?, ?)", (run_id, name, fingerprint, info, damage))
                database.execute("INSERT INTO whole_runs VALUES (?, ?)", (run_id, whole))
                database.execute("INSERT INTO columns VALUES (?, ?)", (run_id, columns))
            database.executemany("INSERT OR IGNORE INTO tracks VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", tracks)
            database.executemany("INSERT OR IGNORE INTO results VALUES (?, ?, ?)", sorted(rows))


def _version(database: sqlite3.Connection) -> int:
    return int(database.execute("PRAGMA user_version").fetchone()[0])


def _indexed(database: sqlite3.Connection) -> dict[str, str]:
    rows = database.execute("SELECT id, name, fingerprint FROM runs").fetchall()
    if any(run_id != identifier(str(name)) for run_id, name, _ in rows):
        raise sqlite3.DatabaseError("a run is not what its id says")
    return {name: fingerprint for _, name, fingerprint in rows}
