"""A store, and the questions that it answers."""

from __future__ import annotations

import dataclasses
import logging
import os
import shutil
from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta, timezone
from typing import TYPE_CHECKING

from speedtrap.core.errors import UserError, unknown
from speedtrap.core.run import Run
from speedtrap.store.files import LATEST, PLAN, PRUNED, Files, decode_plan
from speedtrap.store.imported import Part, merge
from speedtrap.store.index import Index
from speedtrap.store.results import Result, RunInfo, Series

if TYPE_CHECKING:
    from speedtrap.store.history import History

_log = logging.getLogger(__name__)


class Store(Files):
    """Every answer is up to date with the files, whoever wrote them. A run's name may be "latest"."""

    def __init__(self, path: str | os.PathLike[str], *, may_be_absent: bool = False) -> None:
        """Unless it `may_be_absent`, reading a folder that is not there is a mistake, and not an empty store."""
        super().__init__(path)
        self._may_be_absent = may_be_absent
        self._index = Index(self)
        self.damage: list[str] = []
        """Why runs were left out of the last listing."""

    def runs(self) -> list[RunInfo]:
        """Oldest first; those without a date come before all others."""
        if not (self._may_be_absent or self.path.exists()):
            raise UserError(f"there is no store at {self.path}, and so no runs. Check the path.")
        indexed = self._index.runs()
        damage = [run.damage for run in indexed if run.damage]
        for problem in damage:
            if problem not in self.damage:
                _log.warning("A run is left out: %s", problem)
        self.damage = damage
        return sorted((run.info for run in indexed if run.info), key=lambda run: (run.started, run.name))

    def names(self) -> list[str]:
        return [run.name for run in self.runs()]

    def hosts(self) -> set[str]:
        """The names of the machines that its runs were measured on."""
        return {host for run in self._index.runs() for host in run.hosts}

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
            raise UserError("the latest run is not known while one is damaged. Mend or remove it, or name the run.")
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
        (chunks,) = self._index.chunks([self.resolve(name)])
        placed = {position: result for chunk in chunks for position, result in chunk.results()}
        return [placed[position] for position in sorted(placed)]

    def workloads(self) -> list[str]:
        return sorted({track.cell.workload for track in self.history().tracks})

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
        """Those that match, over all runs or the ones given. A workload's versions come oldest first."""
        history = self.history(runs, workload)
        given = dict(suite=suite, workload=workload, config=config, mode=mode, dtype=dtype, device=device)  # noqa: C408
        wanted = {field: value for field, value in given.items() if value is not None}
        first_runs = history.planned.argmax(axis=1) if history.tracks else []
        matching = [
            (track.cell, track.machine, track.method, first_runs[number], number)
            for number, track in enumerate(history.tracks)
            if wanted.items() <= vars(track.cell).items()
        ]
        for *_, number in sorted(matching):
            yield from history.series(number, metric)

    def history(self, runs: Sequence[RunInfo] | None = None, workload: str | None = None) -> History:
        """Every series at once, over all runs or the ones given. With a workload, it holds few others."""
        # Not at the top: most commands never need NumPy, which is slow to import.
        from speedtrap.store.history import assemble

        chosen = self.runs() if runs is None else list(runs)
        return assemble(chosen, self._index.chunks([run.name for run in chosen], workload))

    def prune(self, older_than_days: int, dry_run: bool = False) -> dict[str, int]:
        """Deletes old runs' logs and traces, and never a result. Returns the bytes freed, by run."""
        cutoff = (datetime.now(timezone.utc) - timedelta(days=older_than_days)).isoformat()
        freed = {}
        for run in self.runs():
            folder = self.folder(run.name)
            bulky = [path for path in (folder / "logs", folder / "explain") if path.is_dir() and not path.is_symlink()]
            if bulky and run.started and run.started < cutoff:
                files = (path for top in bulky for path in top.rglob("*") if not path.is_dir())
                freed[run.name] = sum(path.lstat().st_size for path in files)
                if not dry_run:
                    for path in bulky:
                        shutil.rmtree(path)
                    # Afterwards, since the disk may have been full.
                    (folder / PRUNED).touch()
        return freed
