"""Builds revisions and runs the subject in them, within the budget, and never twice for the sake of a kill."""

from __future__ import annotations

import contextlib
import math
import statistics
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Protocol

from speedtrap.bisect.subjects.cells import CellSubject
from speedtrap.bisect.subjects.readings import TrialResult
from speedtrap.bisect.subjects.working_files import WorkingFiles
from speedtrap.bisect.workspace import Built, Compiled, JournalEntry, Ran, Workspace, digest
from speedtrap.core.errors import UserError
from speedtrap.core.text import duration, plural
from speedtrap.envs.builds import Builder, PreparedRevision
from speedtrap.envs.checkouts import short
from speedtrap.envs.commands import append

# Without --timeout, a run that takes this many times the longest that passed is taken to hang.
_HANG_FACTOR, _LEAST_HANG_S = 20, 60
_LONGEST_FAILURE = 400


class SearchSubject(Protocol):
    """What is run in each revision: a command or a cell."""

    title: str

    def run(self, prepared: PreparedRevision, log: Path, timeout_s: float) -> TrialResult: ...


class Trials:
    def __init__(self, workspace: Workspace, say: Callable[[str], None], timeout_s: float | None) -> None:
        self._workspace, self._say, self._timeout_s = workspace, say, timeout_s
        self.subject: SearchSubject | None = None
        self.files: WorkingFiles | None = None
        self.needs_figure = False
        self.builds: dict[str, Built] = {}
        self.runs: list[Ran] = []
        self.code_hashes: dict[str, str] = {}
        self.interrupted = False
        self._exact: dict[str, TrialResult] = {}
        self._ready: set[str] = set()
        self._waiting: defaultdict[str, deque[TrialResult]] = defaultdict(deque)

    def start(self, subject: SearchSubject, fingerprint: str, files: WorkingFiles | None) -> None:
        """Once the inputs have been checked."""
        self.subject, self.files = subject, files
        for entry in self._workspace.resume(digest(fingerprint, files and files.contents())):
            self._note(entry)
            if isinstance(entry, Ran):
                self._waiting[entry.revision].append(entry.reading)
        if self.builds:
            self._say(f"Resuming after {plural(len(self.builds), 'build')} and {plural(len(self.runs), 'run')}.")

    def _note(self, entry: JournalEntry) -> None:
        if isinstance(entry, Built):
            self.builds[entry.revision] = entry
        elif isinstance(entry, Compiled):
            self.code_hashes[entry.revision] = entry.code_hash
        else:
            self.runs.append(entry)
            self.code_hashes.setdefault(entry.revision, entry.reading.code_hash)
            if entry.reading.figure and entry.reading.figure.is_exact:
                self._exact[entry.revision] = entry.reading

    def _record(self, entry: JournalEntry) -> None:
        self._workspace.record(entry)
        self._note(entry)

    def build_cost(self) -> float:
        build_s = statistics.fmean(built.seconds for built in self.builds.values())
        return build_s / max(statistics.fmean(ran.seconds for ran in self.runs), 1e-3)

    def describe(self, reading: TrialResult) -> str:
        return "no figure" if self.needs_figure and reading.ending == "passed" and not reading.figure else str(reading)

    def peek(self, builder: Builder, revision: str) -> TrialResult:
        """The revision's next run, which `read` will give again."""
        self._waiting[revision].appendleft(reading := self.read(builder, revision))
        return reading

    def read(self, builder: Builder, revision: str) -> TrialResult:
        """The revision's next run. Raises `TimeoutError` once the search must stop."""
        if self._waiting[revision]:
            return self._waiting[revision].popleft()
        if revision in self._exact:
            return self._exact[revision]
        with self._until_interrupted():
            if not self._is_built(builder, revision):
                return TrialResult("unbuildable", line=self.builds[revision].failure)
            log = self._start_run(revision)
            return self._end_run(self._execute(builder, revision, log, self._workspace.deadline))

    def pair_up(self, builder: Builder, *revisions: str) -> str | None:
        """Runs two revisions side by side, for `read` to give next. Returns the one that cannot be built, if any."""
        assert isinstance(self.subject, CellSubject)
        if all(self._waiting[revision] for revision in revisions):
            return None
        with self._until_interrupted(), contextlib.ExitStack() as cleanup:
            if broken := next((revision for revision in revisions if not self._is_built(builder, revision)), None):
                return broken
            logs = [self._start_run(revision, ahead) for ahead, revision in enumerate(revisions)]
            prepared = [cleanup.enter_context(self._use(builder, revision)) for revision in revisions]
            start = time.monotonic()
            readings = self.subject.run_pair(prepared, logs, min(self._limit_s(), self._workspace.deadline - start))
            for revision, reading in zip(revisions, readings, strict=True):
                # What a kill has left of an earlier pair has no partner.
                self._waiting[revision].clear()
                self._end_run(Ran(revision, time.monotonic() - start, reading))
            for revision, reading in zip(revisions, readings, strict=True):
                self._waiting[revision].append(reading)
        return None

    def code_hash(self, builder: Builder, revision: str) -> str:
        """Empty if it has none, or cannot be built."""
        assert isinstance(self.subject, CellSubject)
        with self._until_interrupted():
            if revision not in self.code_hashes and self._is_built(builder, revision):
                self._check_budget()
                with self._use(builder, revision) as prepared:
                    found = self.subject.code_hash(prepared, min(self._limit_s(), self._workspace.seconds_left()))
                self._check_budget()
                self._record(Compiled(revision, found))
                append(self._workspace.log(revision), f"=== {self.describe_code(revision)}")
                self._say(f"  {self.describe_code(revision)}")
        return self.code_hashes.get(revision, "")

    def describe_code(self, revision: str) -> str:
        code = self.code_hashes.get(revision)
        first = next((other for other, its in self.code_hashes.items() if its == code), revision)
        if not code:
            return "not run"
        return "compiles to code of its own" if first == revision else f"compiles to the same code as {short(first)}"

    @contextlib.contextmanager
    def _until_interrupted(self) -> Iterator[None]:
        try:
            yield
        except KeyboardInterrupt:
            self.interrupted = True
            raise TimeoutError from None

    @property
    def must_stop(self) -> bool:
        return self.interrupted or self._workspace.seconds_left() <= 0

    def _check_budget(self) -> None:
        if self.must_stop:
            raise TimeoutError

    def _is_built(self, builder: Builder, revision: str) -> bool:
        self._build(builder, revision)
        return not self.builds[revision].failure

    def _build(self, builder: Builder, revision: str) -> None:
        known = self.builds.get(revision)
        if revision not in self._ready and not (known and known.failure):
            self._check_budget()
            log, start, failure = self._workspace.log(revision), time.monotonic(), ""
            if not known:
                self._say(f"[build {len(self.builds) + 1}] {short(revision)}")
            append(log, f"=== build of {revision}")
            try:
                builder.build(revision, log)
                if self.files:
                    with builder.use(revision) as prepared:
                        self.files.copy_to(prepared.folder, revision)
                self._ready.add(revision)
            except UserError as error:
                append(log, str(error))
                failure = " ".join(str(error).split())[:_LONGEST_FAILURE]
                self._say(f"  skipped, since it cannot be built: {failure}")
            if failure or not known:
                self._record(Built(revision, time.monotonic() - start, failure))

    def _limit_s(self) -> float:
        longest = max((ran.seconds for ran in self.runs if ran.reading.ending == "passed"), default=math.inf)
        return self._timeout_s or max(_HANG_FACTOR * longest, _LEAST_HANG_S)

    def give_up_build(self, builder: Builder, revision: str) -> None:
        """Before its files are spoilt. No later search will take it up."""
        self._build(builder, revision)
        self._workspace.forget()

    def try_spoilt(self, builder: Builder, revision: str) -> TrialResult:
        """It says nothing of the revision, so it is not counted. The answer hangs on it, so it outlasts the budget."""
        append(log := self._workspace.log(revision), "=== a run with spoilt files, to see whether they are read")
        reading = self._execute(builder, revision, log, math.inf).reading
        append(log, f"=== {reading}")
        return reading

    @contextlib.contextmanager
    def _use(self, builder: Builder, revision: str) -> Iterator[PreparedRevision]:
        # A kernel that another revision compiled would hide the change.
        cache = self._workspace.scratch / "caches" / revision
        private = {"TORCHINDUCTOR_CACHE_DIR": str(cache / "inductor"), "TRITON_CACHE_DIR": str(cache / "triton")}
        with builder.use(revision) as prepared:
            prepared.variables.update(private)
            yield prepared

    def _execute(self, builder: Builder, revision: str, log: Path, deadline: float) -> Ran:
        assert self.subject
        with self._use(builder, revision) as prepared:
            start = time.monotonic()
            reading = self.subject.run(prepared, log, min(self._limit_s(), deadline - start))
            return Ran(revision, time.monotonic() - start, reading)

    def _start_run(self, revision: str, ahead: int = 0) -> Path:
        """Returns its log."""
        self._check_budget()
        append(log := self._workspace.log(revision), f"=== run {len(self.runs) + 1 + ahead}")
        return log

    def _end_run(self, ran: Ran) -> TrialResult:
        if ran.reading.ending == "timed out":
            self._check_budget()
        self._record(ran)
        append(self._workspace.log(ran.revision), f"=== {self.describe(ran.reading)}")
        took = f", in {duration(ran.seconds)}" if ran.seconds >= 1 else ""
        self._say(f"[run {len(self.runs)}] {short(ran.revision)}: {self.describe(ran.reading)}{took}")
        return ran.reading
