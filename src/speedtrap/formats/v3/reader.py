"""Reads v3 records, each of which holds one metric."""

from __future__ import annotations

import functools
import json
from dataclasses import dataclass, field
from datetime import datetime, timezone
from pathlib import PurePosixPath
from typing import Any

import msgspec

from speedtrap.core.cell import UNKNOWN, Row
from speedtrap.core.errors import UserError
from speedtrap.formats.common.csv_table import Value, identifier, keyword, parse_number, whole
from speedtrap.formats.common.json_values import Problems
from speedtrap.formats.common.parsed import ParsedRun
from speedtrap.formats.upstream import benchmarks, rows
from speedtrap.formats.upstream.names import parse_file_name
from speedtrap.formats.v3.record import CI_FIELDS, HARNESS, LABEL, SKIPPED, Label, V3Metric, V3Record
from speedtrap.store.imported import ACCURACY, PERFORMANCE, Column, Facts

_TEST_OF_METRIC = {column: test for test, column in rows.VERDICT_COLUMNS.items()}
# No date in seconds is this large before the year 5000, and every date in milliseconds since 1974 is.
_MILLISECONDS = 1e11
_parse_output = functools.lru_cache(256)(parse_file_name)
_parse_label = functools.lru_cache(256)(msgspec.json.Decoder(Label).decode)


@dataclass
class _Group:
    """The records that were one row."""

    line: int
    test: str
    compiler: str
    batch_size: int | None
    about: dict[str, Any]
    values: dict[str, list[Value | None]] = field(default_factory=dict)
    targets: dict[str, float] = field(default_factory=dict)
    reason: str = ""
    workload_hash: str = ""


def _value(given: object, name: str) -> Value | None:
    try:
        return parse_number(str(given).strip(), name)
    except UserError:
        if isinstance(given, str) and given.strip()[:1].isalpha():
            return identifier(given, name)
        raise


def _values(metric: V3Metric) -> list[Value | None]:
    given = metric.benchmark_values or (metric.extra_info or {}).get("benchmark_values")
    # The database keeps every extra_info value as text.
    if isinstance(given, str):
        given = json.loads(given.replace("'", '"')) if given.startswith("[") else [given]
    if not given or not isinstance(given, list):
        raise UserError(f"the metric {metric.name!r} has no benchmark_values.")
    return [_value(value, metric.name) for value in given]


def _facts(record: V3Record, machine: str) -> Facts:
    started = ""
    if record.timestamp:
        seconds = record.timestamp / (1000 if record.timestamp > _MILLISECONDS else 1)
        started = datetime.fromtimestamp(seconds, timezone.utc).isoformat("T", "microseconds")
    ci = {name: value for name in CI_FIELDS if (value := getattr(record, name))}
    of_torch = (record.repo or "/pytorch").endswith("/pytorch")
    if record.head_sha and not of_torch:
        ci["head_sha"] = record.head_sha
    commit = record.head_sha if of_torch else ""
    return Facts(started, commit or "", record.head_branch or "", machine, ci=ci)


def _machine(record: V3Record, device: str) -> str:
    runner = record.runners[0] if record.runners else None
    return (runner and (runner.cpu_info if device == "cpu" else runner.gpu_info or runner.type)) or ""


def _word(text: object) -> str:
    return keyword(identifier(str(text), "field")).removeprefix("torch.") if text else UNKNOWN


def _column(record: V3Record, info: dict[str, Any]) -> Column:
    benchmark, model, output = record.benchmark, record.model, str(info.get("output") or "")
    name, device = _parse_output(output), _word(info.get("device")).partition(":")[0]
    suite, config, mode = benchmark.name, model.backend or UNKNOWN, _word(benchmark.mode)
    if benchmark.name == HARNESS:
        if name.complete:
            return name.column(name.device if device == UNKNOWN else device)
        suite = next(iter(model.origins or ()), "") or UNKNOWN
        # Only the output's name can tell two ways of running one backend apart.
        config = name.compiler or PurePosixPath(output).stem or config
    elif benchmark.name == benchmarks.GPT_FAST_NAME:
        suite, mode = benchmarks.GPT_FAST_SUITE, "inference"
    return Column(
        identifier(suite, "benchmark's name"), identifier(config, "backend"), mode, _word(benchmark.dtype), device
    )


def _about(item: dict[str, Any]) -> dict[str, Any]:
    about = {key: dict(item[key]) for key in ("benchmark", "model", "inputs") if item.get(key)}
    info = about["benchmark"].get("extra_info") or {}
    about["benchmark"]["extra_info"] = {key: value for key, value in info.items() if key != LABEL}
    # Through our encoder, so that what cannot be stored is refused here, with its line.
    return dict(msgspec.json.decode(msgspec.json.encode(about)))


def _settings(group: _Group) -> dict[str, str]:
    places = [group.about.get(key, {}).get("extra_info") or {} for key in ("benchmark", "model")]
    return {key: str(value) for info in (*places, group.about.get("inputs", {})) for key, value in info.items()}


class V3Reader:
    def __init__(self, problems: Problems) -> None:
        self._problems = problems
        self._runs: dict[object, tuple[ParsedRun, dict[tuple[Column, str], list[_Group]]]] = {}

    def add(self, line: int, item: dict[str, Any]) -> None:
        try:
            self._add(line, item)
        except UserError as error:
            self._problems.add(line, error)
        except (ValueError, OverflowError, OSError, RecursionError) as error:
            self._problems.add(line, f"this is not a v3 record ({error}).")

    def _add(self, line: int, item: dict[str, Any]) -> None:
        record = msgspec.convert(item, V3Record, strict=False)
        info, metric, values = record.benchmark.extra_info or {}, record.metric, _values(record.metric)
        workload, name = identifier(record.model.name, "model's name"), identifier(metric.name, "metric's name")
        output = _parse_output(str(info.get("output") or ""))
        label: Label | None = _parse_label(str(info[LABEL])) if LABEL in info else None
        column = label.column if label else _column(record, info)
        if label and record.benchmark.name == benchmarks.GPT_FAST_NAME and column.suite in benchmarks.GPT_FAST_KINDS:
            # Our export has these figures under the harness's name too.
            return
        groups = self._groups(record, label, str(info.get("arch") or _machine(record, column.device) or output.machine))
        earlier = groups.setdefault((column, workload), [])
        test, about = "", {}
        if record.benchmark.name in (HARNESS, SKIPPED):
            flagged = (test for test in (PERFORMANCE, ACCURACY) if str(info.get(test)).lower() == "true")
            last = earlier[-1].test if earlier else PERFORMANCE
            test = _TEST_OF_METRIC.get(name) or output.test or next(flagged, last)
        else:
            about = _about(item)
        group = next((group for group in reversed(earlier) if group.test == test and group.about == about), None)
        if not group or name in group.values:
            batch_size = whole(parse_number(str(info.get("batch_size")), "batch_size"), "batch_size") if test else None
            group = _Group(line, test, output.compiler if output.complete else "", batch_size, about)
            earlier.append(group)
        group.values[name] = values
        if (target := parse_number(str(metric.target_value), "target_value")) is not None:
            group.targets[name] = target
        if label:
            group.reason = str((metric.extra_info or {}).get("reason", group.reason))
            group.workload_hash = str((record.model.extra_info or {}).get("workload_hash", ""))

    def _groups(self, record: V3Record, label: Label | None, machine: str) -> dict[tuple[Column, str], list[_Group]]:
        if label:
            return self._runs.setdefault(label.run, (ParsedRun(label.facts, label.run), {}))[1]
        facts = _facts(record, machine)
        key = (record.workflow_id or facts.started[:10], record.run_attempt, record.head_sha, machine)
        if key not in self._runs:
            attempt = f"-attempt-{record.run_attempt}" if (record.run_attempt or 1) > 1 else ""
            name = f"workflow-{record.workflow_id}{attempt}" + (f"-{machine}" if machine else "")
            self._runs[key] = ParsedRun(facts, name if record.workflow_id else ""), {}
        found, groups = self._runs[key]
        found.facts.started = min(filter(None, (found.facts.started, facts.started)), default="")
        return groups

    def found(self) -> list[ParsedRun]:
        for found, cells in self._runs.values():
            for (column, workload), groups in cells.items():
                for name, group in _told_apart(workload, groups):
                    try:
                        _add_readings(found, column, name, group)
                    except UserError as error:
                        self._problems.add(group.line, error)
        return [found for found, _ in self._runs.values() if found.sheets]


def _told_apart(workload: str, groups: list[_Group]) -> list[tuple[str, _Group]]:
    """One metric of one model under different settings is not a repeat, so the settings become part of the name."""
    seen: dict[tuple[str, str], set[str | None]] = {}
    settings = [_settings(group) for group in groups]
    keys = {key for setting in settings for key in setting}
    for group, setting in zip(groups, settings, strict=True):
        for metric in group.values if keys else ():
            for key in keys:
                seen.setdefault((metric, key), set()).add(setting.get(key))
    differing = sorted({key for (_, key), values in seen.items() if len(values) > 1})
    suffixes = (",".join(f"{key}={setting.get(key)}" for key in differing) for setting in settings)
    return [(f"{workload}[{text}]" if text else workload, group) for text, group in zip(suffixes, groups, strict=True)]


def _add_readings(found: ParsedRun, column: Column, workload: str, group: _Group) -> None:
    """Several values of one metric are repeats."""
    for index in range(max(map(len, group.values.values()))):
        given = {name: values[index] for name, values in group.values.items() if index < len(values)}
        values = {name: value for name, value in given.items() if value is not None}
        # Without its verdict, a row of the harness is only some figures, and no sign of a failure.
        test = group.test if any(_TEST_OF_METRIC.get(name) == group.test for name in given) else ""
        if group.test and not test and index:
            continue
        row = Row(test, values, group.batch_size, group.compiler, group.targets, group.about)
        reading = (rows.reading_of if test else benchmarks.reading_of)(workload, row)
        reading.reason = group.reason or reading.reason
        reading.workload_hash = group.workload_hash or reading.workload_hash
        found.add(column, test, reading)
