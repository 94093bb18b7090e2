"""A store's plain files, which are its truth."""

from __future__ import annotations

import contextlib
import dataclasses
import fcntl
import functools
import hashlib
import itertools
import logging
import os
import re
import secrets
import tempfile
import time
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import TypeVar

import msgspec

from speedtrap.core.cell import Cell, Outcome, Status
from speedtrap.core.errors import UserError
from speedtrap.core.run import Run
from speedtrap.core.secrets import scrubbed_outcome, with_scrubbed_text, without_secrets
from speedtrap.store.decision import LISTED, Decision
from speedtrap.store.imported import Part, merge, merge_facts, repeated_cells
from speedtrap.store.journal import Journal, read_journal
from speedtrap.system.disk import locked, publish, sync_folder

FORMAT_VERSION = 1
LATEST = "latest"
MARKER = "store.json"
PLAN = "plan.json"
PRUNED = ".pruned"
"""In a run's folder: its logs were deleted on purpose, and are not to come back."""
RUN_FILE = re.compile(r"plan\.json|journal-.+\.jsonl|import-.+\.json")
REMOVALS = "removals"
_RUN_NAME = re.compile(r"\w[\w.+=@-]{0,199}")
NOT_FOR_GIT = b"index.sqlite*\n.lock*\n.new-*\n.pruned\n/slurm/\n/reports/\n/dashboard/\n"
_HOW_TO_MEND = "Push or pull a whole copy, or give its run or the decision's file to `speedtrap store remove NAME`."
_log = logging.getLogger(__name__)


class DamagedRun(UserError):
    """One run cannot be read. The others can."""


class _Versioned(msgspec.Struct):
    format: int


class _PlanFile(_Versioned):
    run: Run


class _ImportFile(_Versioned):
    parts: list[Part]


class _DecisionFile(_Versioned):
    decision: Decision


class Removal(_Versioned):
    """What `store remove` deleted, so that other stores delete it too."""

    run: str
    plan_digest: str
    files: list[str]
    """Its journals or import files, or a decision, by their paths from the store's root."""
    was_damaged: bool = False
    """Then only damaged copies go. A whole one stays, to mend the others."""


_File = TypeVar("_File", bound=_Versioned)


def decode(place: object, content: bytes, kind: type[_File]) -> _File:
    try:
        if (version := msgspec.json.decode(content, type=_Versioned).format) > FORMAT_VERSION:
            raise UserError(
                f"{place} has format {version}, and this speedtrap reads up to {FORMAT_VERSION}. "
                "Upgrade speedtrap, or pass another --store."
            )
        return msgspec.json.decode(content, type=kind)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise DamagedRun(f"{place} is damaged ({error}). {_HOW_TO_MEND}") from None


@functools.cache
def _warn_once(problem: str) -> None:
    _log.warning("%s", problem)


def decode_or_warn(place: object, content: bytes, kind: type[_File]) -> _File | None:
    """For a file that the others do not depend on."""
    try:
        return decode(place, content, kind)
    except DamagedRun as error:
        _warn_once(f"A file is left out: {error}")
        return None


def check_marker(place: object, content: bytes) -> None:
    decode(place, content, _Versioned)


def decode_plan(place: object, content: bytes) -> Run:
    run = decode(place, content, _PlanFile).run
    if len(run.plan.shards) != (len(run.plan.cells) if run.plan.shard_count else 0):
        raise DamagedRun(f"{place} is damaged (its shards do not fit its cells). {_HOW_TO_MEND}")
    return run


def decode_parts(place: object, content: bytes) -> list[Part]:
    return decode(place, content, _ImportFile).parts


def is_damaged(key: str, content: bytes) -> bool:
    """Whether a reader would call it so. `key` is the path of a plan, an import, a decision or a removal."""
    kinds: dict[str, type[_Versioned]] = {"runs": _ImportFile, "decisions": _DecisionFile, REMOVALS: Removal}
    try:
        if key.endswith(f"/{PLAN}"):
            decode_plan(key, content)
        else:
            decode(key, content, kinds[key.partition("/")[0]])
    except UserError as error:
        return isinstance(error, DamagedRun)
    return False


def _scrubbed(imported: Run, parts: Sequence[Part]) -> Run:
    """Walking through every outcome is slow, and there is seldom a secret to find."""
    if without_secrets(text := msgspec.json.encode(parts).decode()) != text:
        imported.outcomes = list(map(scrubbed_outcome, imported.outcomes))
    return imported


def as_name(text: str) -> str:
    """The nearest text that can name a run or a file."""
    name = re.sub(r"[^\w.+=@-]+", "-", text).lstrip(".+=@-").rstrip("-").encode()[:160].decode(errors="ignore")
    return f"{name}-run" if name == LATEST else name or "unnamed"


def check_name(name: str) -> None:
    if name == LATEST or not _RUN_NAME.fullmatch(name):
        raise UserError(
            f"{name!r} cannot name a run. Use up to 200 letters, digits and . _ - + = @, and not {LATEST!r}."
        )


class Files:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).absolute()

    def folder(self, name: str) -> Path:
        return self.path / "runs" / name

    def lies_in(self, name: str, path: Path) -> bool:
        """Run files can come from anybody's bucket, so a file counts only if it really lies in its run's folder."""
        return path.exists() and path.resolve().is_relative_to(self.folder(name).parent.resolve() / name)

    def log_path(self, name: str, outcome: Outcome) -> Path | None:
        path = self.folder(name) / outcome.log
        return path if path.is_file() and self.lies_in(name, path) else None

    def explain_folder(self, name: str, outcome: Outcome) -> Path | None:
        """Where a run with --explain kept the cell's traces and generated code."""
        path = self.folder(name) / "explain" / PurePosixPath(outcome.log).stem
        return path if outcome.log and path.is_dir() and self.lies_in(name, path) else None

    def exists(self) -> bool:
        return (self.path / MARKER).exists() or (self.path / "runs").is_dir()

    def check_version(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            check_marker(self.path / MARKER, (self.path / MARKER).read_bytes())

    def prepare(self) -> None:
        """Before any write."""
        self.check_version()
        if not (self.path / MARKER).exists():
            if not (self.path / ".gitignore").exists():
                publish(self.path / ".gitignore", NOT_FOR_GIT)
            publish(self.path / MARKER, msgspec.json.encode(_Versioned(FORMAT_VERSION)) + b"\n")

    def run_files(self, name: str) -> list[os.DirEntry[str]]:
        try:
            with os.scandir(f"{self.path}/runs/{name}") as entries:
                return sorted((file for file in entries if RUN_FILE.fullmatch(file.name)), key=lambda file: file.name)
        except (FileNotFoundError, NotADirectoryError):
            return []

    def has(self, name: str) -> bool:
        return bool(_RUN_NAME.fullmatch(name) and self.run_files(name))

    def fingerprints(self) -> dict[str, str]:
        """For each run, a text that changes whenever one of its files does."""
        self.check_version()
        found = {}
        with contextlib.suppress(FileNotFoundError):
            for name in os.listdir(self.path / "runs"):  # noqa: PTH208 (every query pays for this, and Path is slow)
                if _RUN_NAME.fullmatch(name) and (files := self.run_files(name)):
                    found[name] = repr([(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files])
        return found

    def check_new_name(self, name: str) -> None:
        check_name(name)
        self.check_version()
        if self.has(name):
            raise UserError(f"run {name!r} exists. Choose another --name, or finish it with --resume.")

    def free_name(self, wanted: str) -> str:
        """Held by an empty folder, so that nobody who asks in the same instant gets it too."""
        self.prepare()
        for name in itertools.chain([wanted], (f"{wanted}-{number}" for number in itertools.count(2))):
            with contextlib.suppress(FileExistsError):
                self.folder(name).mkdir(parents=True)
                break
        return name

    def create(self, run: Run) -> None:
        """Publish a run's plan. The folder appears whole or not at all, and only one creator wins."""
        self.check_new_name(run.name)
        self.prepare()
        folder = self.folder(run.name)
        folder.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".new-") as holder:
            draft = Path(holder, "run")
            publish(draft / PLAN, msgspec.json.encode(_PlanFile(FORMAT_VERSION, dataclasses.replace(run, outcomes=[]))))
            try:
                draft.rename(folder)
            except OSError:
                self.check_new_name(run.name)
                raise
        sync_folder(folder.parent)

    @contextlib.contextmanager
    def claimed(self, name: str, shard: int = 0) -> Iterator[None]:
        """Each shard has one writer at a time, and shard 0 is the whole run."""
        with contextlib.ExitStack() as locks:
            try:
                locks.enter_context(locked(self.folder(name) / f".lock-{shard}", fcntl.LOCK_EX | fcntl.LOCK_NB))
                if shard:
                    locks.enter_context(locked(self.folder(name) / ".lock-0", fcntl.LOCK_SH | fcntl.LOCK_NB))
            except BlockingIOError:
                raise UserError(f"run {name!r} is being measured by another process. Wait for it to end.") from None
            yield

    @contextlib.contextmanager
    def journal(self, name: str, shard: int = 0) -> Iterator[Journal]:
        """A new journal. None is reopened, so a line cut short stays the last."""
        folder = self.folder(name)
        if not (folder / PLAN).exists():
            raise UserError(f"run {name!r} was imported, so it cannot be measured further. Start a new run.")
        with self.claimed(name, shard):
            path = folder / f"journal-{time.time_ns()}-{secrets.token_hex(4)}.jsonl"
            with path.open("xb", buffering=0) as file:
                sync_folder(folder)
                yield Journal(file)

    def original(self, folder: str, name: str, content: bytes) -> str:
        """Where an imported file's bytes belong, under names that still say what it is."""
        path, digest = PurePosixPath(name), hashlib.sha256(content).hexdigest()[:16]
        return f"originals/{as_name(folder)}/{as_name(path.stem)}.{digest}.{as_name(path.suffix.lower())}"

    def parts(self, name: str) -> list[Part]:
        paths = [Path(file.path) for file in self.run_files(name) if file.name.startswith("import-")]
        return [part for path in paths for part in decode_parts(path, path.read_bytes())]

    def add_parts(self, name: str, parts: Sequence[Part], allow_repeats: bool) -> bool:
        """Add to an imported run, all or nothing. Returns whether any of it was new."""
        check_name(name)
        self.prepare()
        if (self.folder(name) / PLAN).exists():
            raise UserError("a measured run has that name. Import under another --name, or into another --store.")
        with locked(self.path / ".lock-import"):
            stored = self.parts(name)
            known = {part.digest() for part in stored}
            if not (new := {digest: part for part in parts if (digest := part.digest()) not in known}):
                return False
            try:
                merge_facts([*stored, *parts])
            except UserError as error:
                raise UserError(f"{error}. Import each under a --name of its own.") from None
            if not allow_repeats and (cell := next(repeated_cells([*stored, *parts]), None)):
                raise UserError(
                    f"two files give different figures for {cell}. If they are from different nights, import each "
                    f"with its --date or --name. If they are repeats, pass --name {name}."
                )
            content = msgspec.json.encode(_ImportFile(FORMAT_VERSION, [new[digest] for digest in sorted(new)]))
            # A removal deletes the old file's name wherever it finds it, so what is imported again needs a new one.
            removals = "".join(sorted(path.name for path in (self.path / REMOVALS / name).glob("[!.]*")))
            file_id = hashlib.sha256(content + removals.encode()).hexdigest()[:16]
            publish(self.folder(name) / f"import-{file_id}.json", content)
        return True

    def _reported(
        self, name: str, planned: Collection[Cell], only_these: bool = False
    ) -> tuple[dict[Cell, Outcome], list[str]]:
        reported: dict[Cell, Outcome] = {}
        damage: list[str] = []
        for journal in sorted(self.folder(name).glob("journal-*.jsonl")):
            outcomes, problems = read_journal(journal, {cell.workload for cell in planned} if only_these else None)
            damage += problems
            for outcome in outcomes:
                cell = outcome.cell if outcome.cell in planned else outcome.cell.unlabelled
                # A line that says `missing` only gives the reason, until the cell is measured.
                if reported.setdefault(cell, outcome).status is Status.MISSING:
                    reported[cell] = outcome
        return reported, damage

    def outcomes_of(self, name: str, cells: Collection[Cell]) -> dict[Cell, Outcome]:
        """Those of these cells that a measured run reported. Much quicker than reading all of it."""
        reported, _ = self._reported(name, cells, only_these=True)
        return {cell: reported[cell] for cell in cells if cell in reported}

    def read_files(self, name: str) -> Run:
        """A run with one outcome for each planned cell; a cell that never reported is `missing`."""
        self.check_version()
        folder = self.folder(name)
        if parts := self.parts(name):
            try:
                return _scrubbed(merge(name, parts), parts)
            except UserError as error:
                raise DamagedRun(f"{folder} mixes two runs: {error}. Move one import file out of it.") from None
        if not (folder / PLAN).exists():
            raise DamagedRun(f"{folder} has journals but no {PLAN}. Copy that in, or move the folder out of the store.")
        run = decode_plan(folder / PLAN, (folder / PLAN).read_bytes())
        planned = set(run.plan.cells)
        reported, damage = self._reported(name, planned)
        reason = f"never reported, or lost: {damage[0]}" if damage else "planned, but never reported"
        shard_of = {} if damage else dict(zip(run.plan.cells, run.plan.shards, strict=False))

        def missing(cell: Cell) -> Outcome:
            by = f" by shard {shard_of[cell]}/{run.plan.shard_count}" if shard_of else ""
            return Outcome(cell, Status.MISSING, reason + by)

        outcomes = [reported.get(cell) or missing(cell) for cell in dict.fromkeys(run.plan.cells)]
        if damage and not reported.keys() >= planned:
            _log.warning("In run %s, %s. `speedtrap run --resume` measures what is missing.", name, damage[0])
        run.plan.cells = [reported[cell].cell if cell in reported else cell for cell in run.plan.cells]
        return dataclasses.replace(run, name=name, outcomes=outcomes)

    def decision_files(self, suffix: str = "json") -> list[Path]:
        return sorted(self.path.glob(f"decisions/[!.]*.{suffix}"))

    def _decisions(self, suffix: str) -> list[Decision]:
        found = (decode_or_warn(path, path.read_bytes(), _DecisionFile) for path in self.decision_files(suffix))
        return with_scrubbed_text([file.decision for file in found if file])

    def decisions(self) -> list[Decision]:
        """Oldest first."""
        return self._decisions("json")

    def listings(self) -> list[Decision]:
        """Which findings were shown. They are nobody's decision, so a reader of those does not meet them."""
        return self._decisions(LISTED)

    def decide(self, decision: Decision) -> None:
        """Each decision is a file of its own, so that stores merge by copying."""
        self.prepare()
        content = msgspec.json.encode(_DecisionFile(FORMAT_VERSION, with_scrubbed_text(decision)))
        suffix = LISTED if decision.kind == LISTED else "json"
        publish(self.path / f"decisions/{time.time_ns()}-{secrets.token_hex(4)}.{suffix}", content + b"\n")
