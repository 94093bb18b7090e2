"""Writes v3 records, as the database's uploader and its dashboard need them."""

from __future__ import annotations

import dataclasses
import functools
import json
import re
from collections.abc import Iterator
from datetime import datetime, timezone
from typing import Any
from urllib.parse import quote

import msgspec

from speedtrap.core.cell import UNKNOWN, Cell, Outcome, Row, Status
from speedtrap.core.run import Run
from speedtrap.formats.upstream.benchmarks import GPT_FAST_KINDS, gpt_fast_row
from speedtrap.formats.upstream.names import compiler_of, file_stem
from speedtrap.formats.upstream.rows import metrics_beyond, rows_of
from speedtrap.formats.v3.record import HARNESS, LABEL, SKIPPED, Label
from speedtrap.store.imported import Column, Facts


def _texts(info: dict[str, Any]) -> dict[str, str]:
    """The database holds each extra_info as text to text."""
    given = {key: value for key, value in info.items() if value not in (None, "", UNKNOWN)}
    return {key: value if isinstance(value, str) else json.dumps(value) for key, value in given.items()}


def _metadata(facts: Facts) -> dict[str, Any]:
    """What is unknown is left out, for the uploader to fill in."""
    known = {"schema_version": "v3", "head_sha": facts.commit, "head_branch": facts.branch, **facts.ci}
    if facts.started:
        known["timestamp"] = int(datetime.fromisoformat(facts.started).replace(tzinfo=timezone.utc).timestamp())
    return {key: value for key, value in known.items() if value}


def _device(cell: Cell, machine: str) -> str:
    """torch calls an AMD GPU `cuda`, and the dashboard does not."""
    return "rocm" if cell.device == "cuda" and re.search(r"^rocm|\b(AMD|Radeon|Instinct)\b", machine) else cell.device


def _output(cell: Cell, machine: str, test: str) -> str:
    """The dashboard's config is what stands here between the last folder and the cell's other fields.

    It knows only the CI's spellings, and drops the timings of any name that holds `_accuracy`.
    """
    dtype = "notset" if (cell.device, cell.dtype) == ("mps", "float32") else cell.dtype
    column = Column(cell.suite, cell.config, cell.mode, dtype, _device(cell, machine))
    compiler = quote(compiler_of(cell.config, ci=True), safe=":+=@").replace("_accuracy", "%5Faccuracy")
    return f"test/test-reports/{file_stem(compiler, column, machine)}_{test}.csv"


def _subject(outcome: Outcome, row: Row, machine: str, label: str) -> dict[str, Any]:
    cell = outcome.cell
    info: dict[str, Any] = {"device": cell.device, "arch": machine}
    benchmark: dict[str, Any] = {"name": cell.suite, "mode": cell.mode, "dtype": cell.dtype}
    model: dict[str, Any] = {"name": cell.workload, "backend": cell.config}
    if row.test:
        info |= {"output": _output(cell, machine, row.test), "batch_size": row.batch_size, row.test: "true"}
        benchmark["name"] = SKIPPED if outcome.status is Status.SKIPPED else HARNESS
        backend = "inductor" if compiler_of(cell.config, ci=True).startswith("inductor") else cell.config
        model |= {"type": "OSS model", "backend": backend, "origins": [cell.suite]}
        model["extra_info"] = {"workload_hash": "" if outcome.rows else outcome.workload_hash}
    benchmark, model = benchmark | row.record.get("benchmark", {}), model | row.record.get("model", {})
    benchmark["extra_info"] = _texts(info | benchmark.get("extra_info", {}) | {LABEL: label})
    model["extra_info"] = _texts(model.get("extra_info") or {})
    parts = {"benchmark": benchmark, "model": model}
    known = {
        name: {key: value for key, value in part.items() if value and value != UNKNOWN} for name, part in parts.items()
    }
    known["benchmark"]["name"], known["model"]["name"] = benchmark["name"], model["name"]
    # Left to the uploader, the runner would be its own machine, which the dashboard prefers to `device` and `arch`.
    runners = {} if cell.device == UNKNOWN else {"runners": [{"name": _device(cell, machine), "type": machine}]}
    return row.record | known | runners


def records(run: Run) -> Iterator[dict[str, Any]]:
    facts = Facts.of(run)
    metadata = _metadata(facts)
    label = functools.cache(lambda column: msgspec.json.encode(Label(run.name, column, facts)).decode())
    for outcome, rows in rows_of(run):
        if rows and not outcome.rows:
            rows[-1] = dataclasses.replace(rows[-1], values=rows[-1].values | metrics_beyond(outcome, rows[-1]))
        # The gpt-fast page shows no accuracy, so only what worked goes there.
        if outcome.cell.suite in GPT_FAST_KINDS and outcome.status.worked:
            rows = [*rows, gpt_fast_row(outcome)]
        for row in rows:
            subject = metadata | _subject(outcome, row, facts.machine, label(Column.of(outcome.cell)))
            for name, value in row.values.items():
                metric: dict[str, Any] = {"name": name, "benchmark_values": [value]}
                if isinstance(value, str):
                    reason = {} if outcome.rows else _texts({"reason": outcome.reason})
                    metric = {"name": name, "extra_info": {"benchmark_values": [value], **reason}}
                if name in (targets := row.targets or outcome.targets):
                    metric["target_value"] = targets[name]
                yield subject | {"metric": metric}
