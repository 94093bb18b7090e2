"""A store's plain files: for each run its plan, journals of outcomes, and logs."""

from __future__ import annotations

import contextlib
import dataclasses
import fcntl
import itertools
import os
import re
import secrets
import tempfile
import time
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import BinaryIO

import msgspec

from speedtrap.core.cell import Cell, Outcome, Status
from speedtrap.core.errors import UserError, unknown
from speedtrap.core.run import Run

FORMAT_VERSION = 1
LATEST = "latest"
_RECENT_RUNS = 10
_RUN_NAME = re.compile(r"\w[\w.+=@-]{0,199}")


class _Versioned(msgspec.Struct):
    format: int


class _RunFile(_Versioned):
    run: Run


class Journal:
    """One writer's outcomes, a line each, on disk before `append` returns."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file

    def append(self, outcome: Outcome) -> None:
        self._file.write(msgspec.json.encode(outcome) + b"\n")
        self._file.flush()
        os.fsync(self._file.fileno())


class Store:
    def __init__(self, path: Path) -> None:
        self.path = path.absolute()

    def folder(self, name: str) -> Path:
        return self.path / "runs" / name

    def check_new_name(self, name: str) -> None:
        if name == LATEST or not _RUN_NAME.fullmatch(name):
            raise UserError(
                f"{name!r} cannot name a run. Use up to 200 letters, digits and . _ - + = @, and not {LATEST!r}."
            )
        if self.folder(name).exists():
            raise UserError(f"run {name!r} exists. Choose another --name, or finish it with --resume.")

    def free_name(self, wanted: str) -> str:
        numbered = (f"{wanted}-{number}" for number in itertools.count(2))
        return next(name for name in itertools.chain([wanted], numbered) if not self.folder(name).exists())

    def create(self, run: Run) -> None:
        """Publish a run's plan. The folder appears whole or not at all, and only one creator wins."""
        self.check_new_name(run.name)
        folder = self.folder(run.name)
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".new-") as holder:
            draft = Path(holder, "run")
            draft.mkdir()
            with (draft / "plan.json").open("wb") as file:
                file.write(msgspec.json.encode(_RunFile(FORMAT_VERSION, dataclasses.replace(run, outcomes=[]))))
                file.flush()
                os.fsync(file.fileno())
            try:
                draft.rename(folder)
            except OSError:
                self.check_new_name(run.name)
                raise

    @contextlib.contextmanager
    def journal(self, name: str) -> Iterator[Journal]:
        """A new journal. None is ever reopened, so a line cut short by a kill stays the last of its file."""
        folder = self.folder(name)
        with (folder / ".lock").open("w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise UserError(f"run {name!r} is being measured by another process. Wait for it to end.") from None
            with (folder / f"journal-{time.time_ns()}-{secrets.token_hex(4)}.jsonl").open("xb") as file:
                yield Journal(file)

    def names(self) -> list[str]:
        """Oldest first."""
        plans = [self._read_plan(path.parent.name) for path in self.path.glob("runs/[!.]*/plan.json")]
        return [run.name for run in sorted(plans, key=lambda run: (run.started, run.name))]

    def read(self, name: str = LATEST) -> Run:
        """A run with one outcome for each planned cell; a cell that never reported is `missing`."""
        if name == LATEST:
            if not (names := self.names()):
                raise UserError(f"no runs in {self.path}. Start one with `speedtrap run`, or pass --store.")
            name = names[-1]
        elif not (_RUN_NAME.fullmatch(name) and self.folder(name).is_dir()):
            raise unknown("run", name, self.names(), "`speedtrap show` lists them.")
        run = self._read_plan(name)
        reported: dict[Cell, Outcome] = {}
        decoder = msgspec.json.Decoder(Outcome)
        for journal in sorted(self.folder(name).glob("journal-*.jsonl")):
            for line in journal.read_bytes().splitlines():
                # A line cut short leaves its cell missing, which shows and can be resumed.
                with contextlib.suppress(msgspec.DecodeError):
                    outcome = decoder.decode(line)
                    reported.setdefault(outcome.cell, outcome)
        run.outcomes = [
            reported.get(cell) or Outcome(cell, Status.MISSING, "planned, but never reported")
            for cell in run.plan.cells
        ]
        return run

    def past_seconds(self, cells: Collection[Cell]) -> dict[Cell, float]:
        """How long each of these cells took when it was last measured, if that was in a recent run."""
        wanted, found = set(cells), {}
        for name in reversed(self.names()[-_RECENT_RUNS:]):
            for outcome in self.read(name).outcomes:
                if outcome.cell in wanted and "total" in outcome.seconds:
                    found[outcome.cell] = outcome.seconds["total"]
                    wanted.remove(outcome.cell)
            if not wanted:
                break
        return found

    def _read_plan(self, name: str) -> Run:
        path = self.folder(name) / "plan.json"
        content = path.read_bytes()
        try:
            if (version := msgspec.json.decode(content, type=_Versioned).format) > FORMAT_VERSION:
                raise UserError(
                    f"{path} has format {version}, and this speedtrap reads up to {FORMAT_VERSION}. Upgrade speedtrap."
                )
            return dataclasses.replace(msgspec.json.decode(content, type=_RunFile).run, name=name)
        except msgspec.DecodeError as error:
            raise UserError(f"{path} is damaged ({error}). Restore it, or move its folder out of the store.") from None
