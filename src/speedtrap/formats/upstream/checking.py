"""Checks a run against one file of expected results, and notes in the file what an update would change."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

from speedtrap.analysis.gate import (
    CheckVerdict,
    Judgement,
    is_in_band,
    judge_breaks,
    judge_status,
    judge_value,
    severity,
)
from speedtrap.core.cell import MODES, UNKNOWN, Outcome, Status
from speedtrap.core.errors import UserError, unknown
from speedtrap.core.groups import grouped
from speedtrap.core.metrics import describe
from speedtrap.core.run import UPSTREAM_METHOD, Run
from speedtrap.formats.common.csv_table import errors_in, keyword, whole
from speedtrap.formats.upstream.expected import DTYPE_COLUMNS, MODEL_BREAKS, ExpectedFile, ExpectedRow
from speedtrap.formats.upstream.rows import OUR_NAMES
from speedtrap.formats.upstream.statuses import read_status, word_of
from speedtrap.store.imported import ACCURACY

_SUITE_IN_NAME = {"torchbench": "torchbench", "huggingface": "huggingface", "timm": "timm_models"}
# What the jobs that upstream names its files after would be called here, the likeliest first.
_CONFIGS_IN_NAME = {
    "aot_inductor": ("aot_inductor",),
    "aot_eager": ("aot_eager",),
    "dynamo_eager": ("eager",),
    "dynamic": ("dynamic",),
    "freezing": ("freezing_cudagraphs", "freezing"),
    "inductor": ("cudagraphs", "default"),
}
_YES = {"true", "yes", "1", "x", "flaky"}
_RAN = (Status.PASS, Status.UNCHECKED, Status.WRONG)


def _only(outcomes: Sequence[Outcome], field: str, *wanted: str) -> list[Outcome]:
    return [outcome for outcome in outcomes if getattr(outcome.cell, field) in wanted]


def _values(outcomes: Sequence[Outcome], field: str) -> list[str]:
    return sorted({getattr(outcome.cell, field) for outcome in outcomes})


def _chosen(run: Run, path: Path, filters: Mapping[str, str]) -> list[Outcome]:
    """The cells that the file is about: by the options, and else by its name."""
    outcomes = run.outcomes
    for field, wanted in filters.items():
        if wanted not in _values(outcomes, field):
            raise unknown(field, wanted, _values(outcomes, field), f"These are what the run {run.name} has.")
        outcomes = _only(outcomes, field, wanted)
    words = re.split(r"[\W_]+", path.stem.lower())
    if "suite" not in filters and (suite := next((_SUITE_IN_NAME[w] for w in words if w in _SUITE_IN_NAME), "")):
        others = [name for name in _values(outcomes, "suite") if name not in _SUITE_IN_NAME.values()]
        outcomes = _only(outcomes, "suite", suite) or _only(outcomes, "suite", *others)
    if "mode" not in filters and outcomes and (mode := next((word for word in words if word in MODES), "")):
        if not (in_mode := _only(outcomes, "mode", mode, UNKNOWN)):
            other = outcomes[0].cell.mode
            raise UserError(f"it is for {mode}, and the run has only {other}. To use it anyway, pass --mode {other}.")
        outcomes = in_mode
    return outcomes if "config" in filters else _of_named_config(outcomes, words)


def _of_named_config(outcomes: list[Outcome], words: Sequence[str]) -> list[Outcome]:
    """A config of the user's own may stand for any job. One that stands for another job may not."""
    if not (job := next((job for job in _CONFIGS_IN_NAME if f"_{job}_" in f"_{'_'.join(words)}_"), "")):
        return outcomes
    for config in _CONFIGS_IN_NAME[job]:
        if found := _only(outcomes, "config", config):
            return found
    present = _values(outcomes, "config")
    if present and set(present) <= {config for configs in _CONFIGS_IN_NAME.values() for config in configs}:
        raise UserError(
            f"it is for {job}, and the run has only {', '.join(present)}. To use it anyway, pass --config {present[0]}."
        )
    return outcomes


def _by_workload(outcomes: Sequence[Outcome]) -> dict[str, Outcome]:
    found: dict[str, Outcome] = {}
    for outcome in outcomes:
        if (other := found.setdefault(outcome.cell.workload, outcome)) is not outcome:
            field = next(name for name, value in vars(outcome.cell).items() if value != getattr(other.cell, name))
            choices = ", ".join(_values(outcomes, field))
            raise UserError(f"it fits several cells of {outcome.cell.workload}. Choose with --{field}: {choices}.")
    return found


@dataclasses.dataclass(frozen=True)
class _Actual:
    word: str
    status: Status
    breaks: int | None = None
    reason: str = ""


_ABSENT = _Actual("missing", Status.MISSING, reason="it is not in the run")


def _actual(outcome: Outcome) -> _Actual:
    """Of an imported cell, what its accuracy test said: that is the test which these files describe."""
    if rows := [row for row in outcome.rows if row.test == ACCURACY]:
        reported = (read_status(str(row.values["accuracy"])) for row in rows)
        word, status = max(reported, key=lambda said: severity(said[1]))
        counts = [count for row in rows if not isinstance(count := row.values.get("graph_breaks", ""), str)]
        return _Actual(word, status, int(max(counts)) if counts else None)
    breaks = None if outcome.rows else outcome.metrics.get("graph_breaks")
    return _Actual(word_of(outcome.status), outcome.status, None if breaks is None else int(breaks), outcome.reason)


class _Check:
    def __init__(self, run: Run, file: ExpectedFile, flaky: Collection[str]) -> None:
        self._file, self._flaky, self._ours = file, flaky, run.method != UPSTREAM_METHOD
        # Upstream's training step always breaks the graph, so a file with a passing model at zero is not its count.
        passing = [entry for entry in file.entries if keyword(entry.cells.get("accuracy", "pass")) == "pass"]
        self._counts_step = all(self._count(entry, "graph_breaks") != 0 for entry in passing)

    def _count(self, entry: ExpectedRow, column: str) -> int | None:
        with errors_in(entry.line):
            return whole(self._file.table.number(entry.cells.get(column, ""), column), column)

    def _is_flaky(self, entry: ExpectedRow) -> bool:
        return entry.name in self._flaky or keyword(entry.cells.get("flaky", "")) in _YES

    def statuses(self, outcomes: Sequence[Outcome], column: str) -> Iterator[Judgement]:
        waiting, file = _by_workload(outcomes), self._file
        for entry in list(file.entries):
            outcome = waiting.pop(entry.name, None)
            actual = _actual(outcome) if outcome else _ABSENT
            if column in DTYPE_COLUMNS and not entry.cells.get(column):
                yield from self._unlisted(entry, outcome, column) if outcome else ()
                continue
            with errors_in(entry.line):
                word, expected = read_status(entry.cells.get(column, "") if column in file.columns else "pass")
            verdict = judge_status(expected, actual.status, self._is_flaky(entry))
            yield Judgement(entry.name, "status", word, actual.word, verdict, actual.reason)
            moved = verdict in (CheckVerdict.FAILED, CheckVerdict.IMPROVED) and actual.status is not Status.MISSING
            if moved:
                file.set(entry, column, actual.word)
            if outcome and column == "accuracy":
                yield from self._breaks(entry, outcome, expected, moved)
        for name, outcome in waiting.items():
            if outcome.status is not Status.SKIPPED:
                yield from self._unlisted(file.add(name), outcome, column)

    def _unlisted(self, entry: ExpectedRow, outcome: Outcome, column: str) -> Iterator[Judgement]:
        actual = _actual(outcome)
        if actual.status is not Status.SKIPPED:
            yield Judgement(
                entry.name, "status", "not listed", actual.word, CheckVerdict.FAILED, "the file does not list it"
            )
        if actual.status not in (Status.SKIPPED, Status.MISSING):
            self._file.set(entry, column, actual.word)
            if column == "accuracy":
                self._note_breaks(entry, outcome)

    def _counts_model_only(self, outcome: Outcome) -> bool:
        return self._ours and outcome.cell.mode == "training"

    def _note_breaks(self, entry: ExpectedRow, outcome: Outcome) -> None:
        if {"graph_breaks", MODEL_BREAKS} & set(self._file.columns):
            # In upstream's column, the zero of an unchecked model would not be taken for a count.
            apart = self._counts_model_only(outcome) or (self._ours and outcome.status is Status.UNCHECKED)
            column = MODEL_BREAKS if apart or (self._ours and entry.cells.get(MODEL_BREAKS)) else "graph_breaks"
            self._file.set(entry, column, str(_actual(outcome).breaks or 0))

    def _breaks(
        self, entry: ExpectedRow, outcome: Outcome, expected_status: Status, moved: bool
    ) -> Iterator[Judgement]:
        actual, model_only = _actual(outcome), self._counts_model_only(outcome)
        own = self._count(entry, MODEL_BREAKS) if self._ours else None
        expected = self._count(entry, "graph_breaks") if own is None else own
        # A model that did not run has a count of zero that means nothing, and upstream never compiles what it skips.
        skipped = expected_status is Status.UNCHECKED and not expected and own is None
        ran = expected_status in _RAN and not (skipped and (self._ours or moved))
        if moved or (actual.breaks is not None and (expected is None or (skipped and self._ours))):
            self._note_breaks(entry, outcome)
        if expected is None or actual.status not in _RAN or not ran:
            return
        if actual.breaks is None:
            if actual.status is Status.PASS:
                yield Judgement(entry.name, "graph_breaks", str(expected), "not measured", CheckVerdict.UNDECIDED)
            return
        includes_step = model_only and own is None and self._counts_step
        verdict = judge_breaks(expected, actual.breaks, self._is_flaky(entry), includes_step)
        note = "the file counts upstream's training step too, and we count only the model" if includes_step else ""
        yield Judgement(entry.name, "graph_breaks", str(expected), str(actual.breaks), verdict, note)
        if verdict is not CheckVerdict.FLAKY and (verdict is not CheckVerdict.OK or includes_step):
            self._note_breaks(entry, outcome)

    def values(self, outcomes: Sequence[Outcome]) -> Iterator[Judgement]:
        listed, table = {entry.name for entry in self._file.entries}, self._file.table
        by_name = _by_workload([outcome for outcome in outcomes if outcome.cell.workload in listed])
        for entry in self._file.entries:
            with errors_in(entry.line):
                expected, noise = (table.number(entry.cells.get(name, ""), name) for name in ("expected", "noise"))
                if expected is None or noise is None or not 0 <= noise < 1:
                    raise UserError("it needs an expected value, and a noise from 0 to 1: write 1.5% as 0.015.")
            spelled = entry.cells.get("metric", "")
            outcome = by_name.get(entry.name)
            metrics = outcome.metrics if outcome and not outcome.status.failed else {}
            metric = spelled if spelled in metrics else OUR_NAMES.get(keyword(spelled), keyword(spelled))
            band = f"{expected:,.12g} ± {noise:.1%}"
            if outcome is None or metric not in metrics:
                reason = outcome.reason if outcome and outcome.status.failed else "the run has no such figure"
                seen = word_of(outcome.status) if outcome and outcome.status.failed else "missing"
                yield Judgement(entry.name, metric, band, seen, CheckVerdict.FAILED, reason)
                continue
            value = int(metrics[metric]) if metrics[metric] % 1 == 0 else float(f"{metrics[metric]:.6g}")
            verdict = judge_value(
                expected, noise, metrics[metric], describe(metric).higher_is_better, self._is_flaky(entry)
            )
            yield Judgement(
                entry.name, metric, band, f"{value:,}", verdict, f"{value / expected - 1:+.1%}" if expected else ""
            )
            if verdict in (CheckVerdict.FAILED, CheckVerdict.IMPROVED):
                # Rounded, it could lie outside a narrow band of its own.
                if not is_in_band(value, noise, metrics[metric]):
                    value = metrics[metric]
                self._file.set(entry, "expected", str(value).replace(".", "," if table.decimal_comma else "."))
        for name in sorted({outcome.cell.workload for outcome in outcomes} - listed):
            yield Judgement(name, "", "not listed", "", CheckVerdict.UNLISTED)


def _dtype_column(outcome: Outcome, columns: Sequence[str]) -> str:
    """Autocast takes bfloat16 on the CPU and float16 elsewhere."""
    if outcome.cell.dtype == "amp" and "amp" not in columns:
        return "amp_bf16" if outcome.cell.device == "cpu" else "amp_fp16"
    return outcome.cell.dtype


def check(run: Run, file: ExpectedFile, filters: Mapping[str, str], flaky: Collection[str]) -> list[Judgement]:
    outcomes, checker = _chosen(run, file.path, filters), _Check(run, file, flaky)
    if "expected" in file.columns:
        judgements = list(checker.values(outcomes))
    elif dtypes := [column for column in file.columns if column in DTYPE_COLUMNS]:
        by_column = grouped(outcomes, lambda outcome: _dtype_column(outcome, dtypes)) or {dtypes[0]: []}
        if other := sorted(by_column.keys() - set(dtypes)):
            raise UserError(
                f"it has no column for the dtype {other[0]}. Pass --dtype with one of: {', '.join(dtypes)}."
            )
        judgements = [
            dataclasses.replace(judgement, dtype=column)
            for column, alike in by_column.items()
            for judgement in checker.statuses(alike, column)
        ]
    else:
        judgements = list(checker.statuses(outcomes, "accuracy"))
    return [dataclasses.replace(judgement, file=str(file.path)) for judgement in judgements]
