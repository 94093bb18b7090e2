"""Brings files into a store: keep the bytes, read them, and decide which run each belongs to."""

from __future__ import annotations

import collections
import contextlib
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

import msgspec

from speedtrap.core.cell import UNKNOWN
from speedtrap.core.errors import UserError
from speedtrap.core.run import Run
from speedtrap.core.text import listed
from speedtrap.formats import readers
from speedtrap.formats.common import input_files
from speedtrap.formats.common.csv_table import NotResults, word
from speedtrap.formats.common.input_files import InputFile
from speedtrap.formats.common.json_values import Problems
from speedtrap.formats.common.parsed import ParsedRun, iso_time
from speedtrap.formats.upstream.names import date_of_folder, parse_file_name
from speedtrap.formats.upstream.runner_folder import MANIFEST, Manifest, read_manifest
from speedtrap.store import Store
from speedtrap.store.files import as_name, check_name
from speedtrap.store.imported import Column, Facts, Part, Sheet, merge
from speedtrap.system.disk import publish

_CI_FOLDER = re.compile(r"test|test[-_]reports")
_CI_ARTIFACT = re.compile(r"test-(reports|jsons)-.+")
_SHARD = re.compile(r"(?:^|[-_. ])(?:shard|part|partition)[-_ ]?\d+(?:[-_ ]?of[-_ ]?\d+|[-_]\d+)?$", re.IGNORECASE)
_PROSE = (".md", ".log", ".html")


@dataclass(frozen=True)
class Given:
    """What the user says of the files. It fills in what they leave unknown."""

    name: str = ""
    column: Column = field(default_factory=lambda: Column("", "", "", "", ""))
    facts: Facts = field(default_factory=Facts)

    @classmethod
    def from_options(cls, options: Mapping[str, str | None]) -> Given:
        """Spelled as a file's own would be, or they would start another series."""
        text = collections.defaultdict(str, {name: value for name, value in options.items() if value})
        words = (text[name] and word(text[name], name) for name in ("mode", "dtype", "device"))
        facts = Facts(text["date"] and iso_time(text["date"]), text["commit"], text["branch"], text["machine"])
        return cls(text["name"], Column(text["suite"].strip(), text["config"].strip(), *words), facts)


@dataclass
class ImportReport:
    runs: dict[str, bool] = field(default_factory=dict)
    """Whether anything was added to each."""
    files_read: int = 0
    set_aside: dict[str, list[str]] = field(default_factory=dict)
    """The files that hold no results, by reason."""
    refused: list[str] = field(default_factory=list)
    superseded: list[str] = field(default_factory=list)
    """Earlier runs of the very same files, imported with fewer options."""


@dataclass
class _Waiting:
    named: bool
    """The run's name was stated, and so two files with one cell are repeats, not two nights."""
    parts: list[Part] = field(default_factory=list)
    files: list[str] = field(default_factory=list)


def _home(folders: tuple[str, ...]) -> tuple[str, bool]:
    """The name of the folder that holds a whole run, and whether the file lies in one shard of it."""
    sharded = False
    day = next((folder for folder in reversed(folders) if date_of_folder(folder)), None)
    for folder in reversed((day,) if day else folders):
        name = "" if _CI_ARTIFACT.fullmatch(folder) else _SHARD.sub("", folder)
        sharded |= name != folder
        if name and not _CI_FOLDER.fullmatch(name):
            return name, sharded
    return "imported", sharded


def _filled(column: Column, given: Column, config_is_vague: bool) -> Column:
    pairs = zip(msgspec.structs.astuple(column), msgspec.structs.astuple(given), strict=True)
    filled = Column(*(said if said != UNKNOWN else option or UNKNOWN for said, option in pairs))
    return msgspec.structs.replace(filled, config=given.config) if config_is_vague and given.config else filled


def part_of(found: ParsedRun, source_name: str, given: Given) -> Part:
    name = parse_file_name(source_name)
    # `speedup_inductor.csv` names a backend, which the user can tell more exactly.
    vague = bool(name.compiler) and not name.complete
    facts = found.facts.filled_from(given.facts)
    facts.machine = given.facts.machine or facts.machine
    sheets = [Sheet(_filled(column, given.column, vague), test, rows) for (column, test), rows in found.sheets.items()]
    return Part(facts, sheets)


def read_unstored(path: Path, given: Given) -> Run:
    """One file as a run, with no store."""
    problems = Problems()
    parts = [
        part_of(found, path.name, given) for found in readers.read(path.name, input_files.read_file(path), problems)
    ]
    if problems:
        raise problems[0]
    return merge(path.name, parts)


class Importer:
    def __init__(self, store: Store, given: Given) -> None:
        if given.name:
            check_name(given.name)
        self._store, self._given, self._report = store, given, ImportReport()
        self._waiting: dict[str, _Waiting] = {}
        self._manifest: tuple[str, Manifest | None] = ("", None)
        self._renamed: set[str] = set()
        self._named_without_results: list[str] = []
        self._seen_before: set[str] = set()

    def run(self, paths: Iterable[Path]) -> ImportReport:
        self._store.check_version()
        report = self._report
        for path in paths:
            before = self._files_answered()
            for source in input_files.find(path, skip=self._store.path):
                self._take(source)
            if self._files_answered() == before:
                report.refused.append(f"{path}: it holds no results.")
        self._save(list(self._waiting))
        if self._seen_before and any(report.runs.values()):
            undated = (run.name for run in self._store.runs() if run.imported and not run.started)
            report.superseded = [name for name in undated if name not in report.runs and self._came_again(name)]
        # A pattern such as *.csv also names summaries, which is no mistake if it names results too.
        if not report.files_read:
            report.refused += self._named_without_results
            report.set_aside = {} if self._named_without_results else report.set_aside
        return report

    def _files_answered(self) -> int:
        return self._report.files_read + len(self._report.refused) + len(self._named_without_results)

    def _came_again(self, name: str) -> bool:
        return {part.source for part in self._store.parts(name)} <= self._seen_before

    def _take(self, source: InputFile) -> None:
        problems = Problems()
        try:
            if source.name != MANIFEST:
                self._read(source, problems)
        except NotResults as reason:
            if source.named and not reason.ours:
                problems.append(reason)
            else:
                self._report.set_aside.setdefault(str(reason), []).append(source.shown)
                if source.named:
                    self._named_without_results.append(f"{source.shown}: {reason}.")
        except UserError as error:
            problems.insert(0, error)
        self._report.refused += [f"{source.shown}: {problem}" for problem in problems[:5]]

    def _read(self, source: InputFile, problems: Problems) -> None:
        # A log could hold anything, tokens included, so it never enters a store that may be shared.
        if not (source.named or source.name.lower().endswith(input_files.SUFFIXES)) or source.name.endswith(_PROSE):
            raise NotResults("not a CSV, JSON or Parquet file")
        content, (home, sharded) = source.read(), _home(source.folders)
        original = self._store.original(home, source.name, content)
        copy = self._store.path / original
        if is_new := not copy.exists():
            self._store.prepare()
            publish(copy, content)
        else:
            self._seen_before.add(original)
        manifest = self._manifest_of(source)
        try:
            found = readers.read(source.name, content, problems, manifest.files.get(source.name) if manifest else None)
        except NotResults as reason:
            if is_new and not reason.ours:
                copy.unlink(missing_ok=True)
                with contextlib.suppress(OSError):
                    copy.parent.rmdir()
            raise
        placed = [self._place(run, source, home, sharded, manifest) for run in found]
        # Each run is saved once its files have gone by, so that years of them need not fit in memory.
        self._save(self._waiting.keys() - {name for name, _, _ in placed})
        for name, named, part in placed:
            part.source = original
            waiting = self._waiting.setdefault(name, _Waiting(named))
            waiting.parts.append(part)
            waiting.files.append(source.shown)
        self._report.files_read += 1

    def _manifest_of(self, source: InputFile) -> Manifest | None:
        if (folder := f"{source.shown.removesuffix(source.name)}/") != self._manifest[0]:
            content = source.beside(MANIFEST)
            self._manifest = folder, read_manifest(content) if content else None
        return self._manifest[1]

    def _place(
        self, found: ParsedRun, source: InputFile, home: str, sharded: bool, manifest: Manifest | None
    ) -> tuple[str, bool, Part]:
        """A run's name depends on the file alone, never on what else is imported, so order cannot matter."""
        if manifest:
            found.facts = (Facts() if source.name in manifest.files else found.facts).filled_from(manifest.facts)
        if (day := date_of_folder(home)) and not found.run and not found.facts.started.startswith(day):
            found.facts.started = day
        part = part_of(found, source.name, self._given)
        stated = found.run or (home if manifest or home.startswith("day_") else "")
        if self._given.name:
            self._renamed |= {stated} - {""}
            if len(self._renamed) > 1:
                raise UserError(
                    "--name would merge runs that have names of their own. Import one at a time, or drop it."
                )
        if name := self._given.name or stated:
            with contextlib.suppress(UserError):
                check_name(name)
                return name, True, part
            return as_name(name), True, part
        marks = [part.facts.started[:10], part.facts.commit[:8]]
        if found.anonymous and not sharded and not any(marks):
            return f"{as_name(PurePosixPath(source.name).stem)}-{part.digest()[:8]}", True, part
        return as_name("-".join(filter(None, [home, *marks, found.facts.machine]))), False, part

    def _save(self, names: Iterable[str]) -> None:
        for name in sorted(names):
            waiting = self._waiting.pop(name)
            try:
                added = self._store.add_parts(name, waiting.parts, allow_repeats=waiting.named)
                self._report.runs[name] = added or self._report.runs.get(name, False)
            except UserError as error:
                self._report.refused.append(f"{listed(waiting.files, 2)}: not added to the run {name}: {error}")
