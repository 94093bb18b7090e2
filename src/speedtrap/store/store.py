"""A store, and the questions that it answers."""

from __future__ import annotations

import dataclasses
import functools
import json
import logging
import os
import sqlite3
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from speedtrap.core.cell import Cell, Status
from speedtrap.core.decision import Decision
from speedtrap.core.errors import UserError, unknown
from speedtrap.core.history import Result, RunInfo, Series
from speedtrap.core.run import Run
from speedtrap.store import decisions
from speedtrap.store.files import LATEST, PLAN, Files, decode_plan
from speedtrap.store.imported import Part, merge
from speedtrap.store.index import (
    Index,
    Stored,
    identifier,
    open_columns,
    open_info,
    open_result,
    open_track,
    open_whole_run,
)

if TYPE_CHECKING:
    from speedtrap.store.history import History

_log = logging.getLogger(__name__)
_TRACK = "suite, workload, config, mode, dtype, device, machine, method"
_FAILED = frozenset(status for status in Status if status.failed)


class Store(Files):
    """Every answer is up to date with the files, whoever wrote them. A run's name may be "latest"."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        super().__init__(path)
        self._index = Index(self)
        self.damage: list[str] = []
        """Why runs were left out of the last listing."""

    def runs(self) -> list[RunInfo]:
        """Oldest first; those without a date come before all others."""

        def ask(database: sqlite3.Connection) -> tuple[list[RunInfo], list[str]]:
            rows = database.execute("SELECT info, damage FROM runs").fetchall()
            return [open_info(info) for info, damage in rows if not damage], [damage for _, damage in rows if damage]

        runs, damage = self._index.query(ask)
        for problem in damage:
            if problem not in self.damage:
                _log.warning("A run is left out: %s", problem)
        self.damage = damage
        return sorted(runs, key=lambda run: (run.started, run.name))

    def names(self) -> list[str]:
        return [run.name for run in self.runs()]

    def resolve(self, name: str) -> str:
        """A date stands for the last run of that day."""
        if name != LATEST:
            if self.has(name):
                return name
            if of_day := [run.name for run in self.runs() if name and run.started[:10] == name]:
                return of_day[-1]
            raise unknown("run", name, self.names(), "`speedtrap show` lists them.")
        names = self.names()
        if self.damage:
            raise UserError("the latest run is not known while one is damaged. Mend it, or name the run.")
        if not names:
            raise UserError(f"no runs in {self.path}. Start one with `speedtrap run`, or pass --store.")
        return names[-1]

    def read(self, name: str = LATEST) -> Run:
        """All that is known of a run, from its files. `results` is quicker."""
        return self.read_files(self.resolve(name))

    def heading(self, name: str) -> Run:
        """A run without its outcomes, which is much quicker to read."""
        if (plan := self.folder(name) / PLAN).exists():
            return dataclasses.replace(decode_plan(plan, plan.read_bytes()), name=name)
        return merge(name, [Part(part.facts, [], part.source) for part in self.parts(name)])

    def results(self, name: str = LATEST) -> list[Result]:
        """One for each planned cell, in the plan's order."""
        run_id = identifier(self.resolve(name))

        def ask(database: sqlite3.Connection) -> list[Result]:
            for (damage,) in database.execute("SELECT damage FROM runs WHERE id = ? AND damage NOT NULL", (run_id,)):
                raise UserError(damage)
            return open_whole_run(database.execute("SELECT results FROM whole_runs WHERE id = ?", (run_id,)).fetchone())

        return self._index.query(ask)

    def workloads(self) -> list[str]:
        select = "SELECT DISTINCT workload FROM tracks ORDER BY 1"
        return self._index.query(lambda database: [name for (name,) in database.execute(select)])

    def series(
        self,
        workload: str | None = None,
        metric: str | None = None,
        *,
        suite: str | None = None,
        config: str | None = None,
        mode: str | None = None,
        dtype: str | None = None,
        device: str | None = None,
        runs: Sequence[RunInfo] | None = None,
    ) -> Iterator[Series]:
        """Those that match, over all runs or the ones given. They come a cell at a time, so memory stays small."""
        every_run = self.runs()
        chosen = {identifier(run.name): run for run in (every_run if runs is None else runs)}
        filters = dict(suite=suite, workload=workload, config=config, mode=mode, dtype=dtype, device=device)  # noqa: C408
        given = {name: value for name, value in filters.items() if value is not None}
        where = " AND ".join(["1", *(f"{name} = :{name}" for name in given)])
        select = f"SELECT id, {_TRACK} FROM tracks WHERE {where} ORDER BY {_TRACK}"
        tracks = self._index.query(lambda database: [*map(open_track, database.execute(select, given))], refresh=False)
        run_ids = json.dumps(list(chosen))
        for *fields, machine, method in tracks:
            track_id = identifier(*fields, machine, method)
            found = self._index.query(functools.partial(_track_results, run_ids, track_id), refresh=False)
            points = [(run, found[run_id]) for run_id, run in chosen.items() if run_id in found]
            for workload_hash, alike in _by_version(points).items():
                yield from _series(Cell(*fields), machine, method, workload_hash, alike, metric)

    def history(self, runs: Sequence[RunInfo] | None = None) -> History:
        """Every series at once, over all runs or the ones given."""
        # Not at the top: most commands never need NumPy, which is slow to import.
        from speedtrap.store.history import assemble

        chosen = self.runs() if runs is None else list(runs)

        def ask(database: sqlite3.Connection) -> History:
            select = "SELECT (SELECT columns FROM columns WHERE id = ?)"
            columns = [open_columns(*database.execute(select, (identifier(run.name),)).fetchone()) for run in chosen]
            tracks = database.execute(f"SELECT id, {_TRACK} FROM tracks")
            return assemble(chosen, columns, {row[0]: open_track(row) for row in tracks})

        return self._index.query(ask)

    def decisions(self) -> list[Decision]:
        """Oldest first."""
        return decisions.read_all(self)

    def decide(self, decision: Decision) -> None:
        decisions.append(self, decision)


_Points = list[tuple[RunInfo, Stored]]


def _track_results(run_ids: str, track_id: int, database: sqlite3.Connection) -> dict[int, Stored]:
    select = "SELECT run, result FROM json_each(?) CROSS JOIN results ON run = value AND track = ?"
    return {run_id: open_result(result) for run_id, result in database.execute(select, (run_ids, track_id))}


def _by_version(points: _Points) -> dict[str, _Points]:
    """A cell that failed before it was built has no hash, and stays with the workload as it last was."""
    current = next((result.workload_hash for _, result in points if result.workload_hash), "")
    versions: dict[str, _Points] = {}
    for point in points:
        current = point[1].workload_hash or current
        versions.setdefault(current, []).append(point)
    return versions


def _series(
    cell: Cell, machine: str, method: str, workload_hash: str, points: _Points, metric: str | None
) -> Iterator[Series]:
    runs, statuses = [run for run, _ in points], [result.status for _, result in points]
    figures = [{} if result.status in _FAILED else result.metrics for _, result in points]
    # A cell that never worked still has a history, and it must not drop out of sight.
    names = sorted(set().union(*figures)) or [metric or "speedup"]
    for name in names:
        if metric in (None, name):
            values = [each.get(name) for each in figures]
            yield Series(cell, machine, method, workload_hash, name, runs, statuses, values)
