"""An imported run is a set of parts, one for each file. Merging them gives the same run in any order."""

from __future__ import annotations

import hashlib
import itertools
import math
import statistics
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import msgspec

from speedtrap.core.cell import Cell, Outcome, Row, Status
from speedtrap.core.environment import Environment, Machine, Project
from speedtrap.core.errors import UserError
from speedtrap.core.run import UPSTREAM_METHOD, Plan, Run

PERFORMANCE, ACCURACY = "performance", "accuracy"
# Upstream's harness writes each figure twice: to six decimals in its CSV, and in full in its JSON.
_ROUNDING = 1e-6


class Column(msgspec.Struct, frozen=True, order=True, array_like=True):
    """A cell without its workload: what one of upstream's files is about."""

    suite: str
    config: str
    mode: str
    dtype: str
    device: str

    @classmethod
    def of(cls, cell: Cell) -> Column:
        return cls(cell.suite, cell.config, cell.mode, cell.dtype, cell.device)

    def cell(self, workload: str) -> Cell:
        return Cell(self.suite, workload, self.config, self.mode, self.dtype, self.device)


class Facts(msgspec.Struct, omit_defaults=True):
    """What a file or an option says of a run. An empty field is unknown."""

    started: str = ""
    commit: str = ""
    """Of torch."""
    branch: str = ""
    machine: str = ""
    torch_version: str = ""
    method: str = ""
    plan: str = ""
    trigger: str = ""
    ci: dict[str, str | int] = {}

    @classmethod
    def of(cls, run: Run) -> Facts:
        environment, kinds = run.environment, (run.environment.machine_kind(cell.device) for cell in run.plan.cells)
        return cls(
            run.started,
            environment.torch_commit,
            run.project.branch,
            next(kinds, ""),
            environment.torch_version,
            run.method,
            run.plan.name,
            run.trigger,
            run.ci,
        )

    def filled_from(self, other: Facts) -> Facts:
        return Facts(**{name: getattr(self, name) or getattr(other, name) for name in self.__struct_fields__})


class Reading(msgspec.Struct, omit_defaults=True, gc=False):
    """One line of a file, in our words."""

    workload: str
    status: Status
    reason: str = ""
    metrics: dict[str, float] = {}
    workload_hash: str = ""
    batch_size: int | None = None
    row: Row | None = None


class Sheet(msgspec.Struct):
    column: Column
    test: str
    """Empty if each reading is a whole outcome."""
    readings: list[Reading]


class Part(msgspec.Struct):
    """What one file holds for one run."""

    facts: Facts
    sheets: list[Sheet]
    source: str = ""
    """The copy of the file, relative to the store."""

    def digest(self) -> str:
        """Of what it says, however the file was spelled or wherever it lay."""
        return hashlib.sha256(msgspec.json.encode((self.facts, self.sheets), order="sorted")).hexdigest()


def merge_facts(parts: Iterable[Part]) -> Facts:
    """Shards start at different times, but they cannot differ in what they measured, or on what."""
    facts, merged = [part.facts for part in parts], Facts()
    for name in Facts.__struct_fields__:
        if name != "ci" and (values := sorted({getattr(said, name) for said in facts} - {""})):
            if name in ("commit", "machine", "method") and len(values) > 1:
                raise UserError(f"its files disagree on the {name}: {values[0]} and {values[1]}")
            setattr(merged, name, values[0])
    merged.ci = dict(sorted({item for said in facts for item in said.ci.items()}, key=repr, reverse=True))
    return merged


def _same_values(some: dict[str, Any], others: dict[str, Any]) -> bool:
    def same(one: Any, other: Any) -> bool:
        if isinstance(one, str) or isinstance(other, str | None):
            return bool(one == other)
        return math.isclose(one, other, abs_tol=_ROUNDING)

    return all(same(value, others.get(name)) for name, value in some.items())


def _restates(short: Sequence[Reading], long: Sequence[Reading]) -> bool:
    """Whether one file only says again what another does: as its JSON twin, or as itself before it grew."""
    return len(short) <= len(long) and all(
        one.status is other.status
        and (
            _same_values(one.row.values, other.row.values)
            if one.row and other.row and not one.status.failed
            else _same_values(one.metrics, other.metrics)
        )
        for one, other in zip(short, long, strict=False)
    )


def _distinct(by_file: list[list[Reading]]) -> list[list[Reading]]:
    if len(by_file) == 1:
        return by_file
    texts = {msgspec.json.encode(readings, order="sorted"): readings for readings in by_file}
    kept: list[list[Reading]] = []
    for text in sorted(texts, key=lambda text: (-len(texts[text]), -len(text), text)):
        readings = texts[text]
        if not any(_restates(readings, other) or _restates(other, readings) for other in kept):
            kept.append(readings)
    return kept


_Gathered = dict[Column, dict[str, dict[str, list[list[Reading]]]]]


def _gather(parts: Iterable[Part]) -> _Gathered:
    """By column, test and workload: the readings of each file."""
    gathered: _Gathered = {}
    for part in parts:
        for sheet in part.sheets:
            by_workload: dict[str, list[Reading]] = {}
            for reading in sheet.readings:
                by_workload.setdefault(reading.workload, []).append(reading)
            of_test = gathered.setdefault(sheet.column, {}).setdefault(sheet.test, {})
            for workload, readings in by_workload.items():
                of_test.setdefault(workload, []).append(readings)
    return gathered


def repeated_cells(parts: Iterable[Part]) -> Iterator[Cell]:
    """Those for which two files give different figures, as shards never do."""
    for column, tests in _gather(parts).items():
        for workloads in tests.values():
            for workload, by_file in workloads.items():
                if len(_distinct(by_file)) > 1:
                    yield column.cell(workload)


def can_join(some: Sequence[Part], others: Sequence[Part]) -> bool:
    """Whether what two stores imported under one name can be one run, and not two nights."""
    try:
        merge_facts([*some, *others])
    except UserError:
        return False
    return set(repeated_cells([*some, *others])) <= {*repeated_cells(some), *repeated_cells(others)}


def _take_figures(outcome: Outcome, readings: list[Reading]) -> None:
    if not (measured := [reading for reading in readings if reading.metrics] or readings):
        return
    last = measured[-1]
    outcome.workload_hash, outcome.batch_size, outcome.metrics = last.workload_hash, last.batch_size, last.metrics
    if len(measured) > 1:
        alike = [reading for reading in measured if reading.batch_size == last.batch_size]
        if len(alike) < len(measured):
            outcome.notes.append(f"rows at other batch sizes than {last.batch_size} are left out of the figures")
        for reading in alike:
            for name, value in reading.metrics.items():
                outcome.samples.setdefault(name, []).append(value)
        outcome.metrics = {name: statistics.median(values) for name, values in outcome.samples.items()}


def _outcome(cell: Cell, tests: dict[str, list[Reading]]) -> Outcome:
    """`tests` has an entry, perhaps empty, for each test that the cell's column has a file of."""
    checked, timed, whole = tests.get(ACCURACY, []), tests.get(PERFORMANCE, []), tests.get("", [])
    # An export of an unfinished run, or of one shard, calls `missing` what another export reports.
    whole = [reading for reading in whole if reading.status is not Status.MISSING] or whole
    readings = [*checked, *timed, *whole]
    outcome = Outcome(cell, Status.MISSING, rows=[reading.row for reading in readings if reading.row])
    # The accuracy test counts graph breaks in another step, so its counts never fill a gap in a timed series.
    _take_figures(outcome, whole or (timed if PERFORMANCE in tests else checked))
    failures = [reading for reading in readings if reading.status.failed or reading.status is Status.SKIPPED]
    if failures:
        outcome.status, outcome.reason = failures[0].status, failures[0].reason
        for repeats in (checked, timed, whole):
            if 0 < (count := sum(reading.status.failed for reading in repeats)) < len(repeats):
                outcome.notes.append(f"{count} of {len(repeats)} repeats failed")
    elif not readings:
        outcome.reason = "it has no row, though another config has one"
    elif not whole and (absent := [test for test in (PERFORMANCE, ACCURACY) if tests.get(test) == []]):
        outcome.reason = f"it has no row in the {absent[0]} file"
    else:
        outcome.status, outcome.reason = readings[0].status, readings[0].reason
    return outcome


def merge(name: str, parts: Sequence[Part]) -> Run:
    gathered, facts = _gather(parts), merge_facts(parts)
    # Since a crash leaves no row in upstream's files, only the other configs show that a model is absent.
    expected: dict[Column, set[str]] = {}
    for column, tests in gathered.items():
        siblings = expected.setdefault(msgspec.structs.replace(column, config=""), set())
        siblings.update(tests.get(PERFORMANCE, ()), tests.get(ACCURACY, ()))
    outcomes = []
    for column, tests in gathered.items():
        others = expected[msgspec.structs.replace(column, config="")] if tests.keys() - {""} else ()
        for workload in {*others, *tests.get("", ())}:
            readings = {
                test: [*itertools.chain(*_distinct(by[workload]))] if workload in by else []
                for test, by in tests.items()
            }
            outcomes.append(_outcome(column.cell(workload), readings))
    outcomes.sort(key=lambda outcome: tuple(vars(outcome.cell).values()))
    devices = {column.device for column in gathered}
    cpu, accelerator = facts.machine if "cpu" in devices else "", "" if devices == {"cpu"} else facts.machine
    return Run(
        name,
        facts.started,
        Plan([outcome.cell for outcome in outcomes], facts.plan),
        Environment(
            Machine(cpu=cpu, accelerator=accelerator), torch_version=facts.torch_version, torch_commit=facts.commit
        ),
        Project(facts.branch),
        facts.trigger,
        facts.method or UPSTREAM_METHOD,
        outcomes,
        imported=True,
        sources=sorted({part.source for part in parts}),
        ci=facts.ci,
    )
