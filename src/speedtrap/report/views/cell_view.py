"""All that is known of one cell."""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterator
from pathlib import Path

from speedtrap.core.cell import UNKNOWN, Cell, Outcome
from speedtrap.core.metrics import METRICS
from speedtrap.core.run import Run
from speedtrap.core.text import plural
from speedtrap.plan.selection import Source
from speedtrap.report.render import document as doc
from speedtrap.report.views.run_view import remarks

_LOG_TAIL_LINES = 25


def reproduce_command(run: Run, cell: Cell, portable: bool = False) -> str:
    """`portable`: for other people, and so without this machine's paths."""
    entry, options = run.plan.entries.get(cell.suite, {}).get(cell.workload), run.plan.options
    source = entry.builder if entry and Source.parse(entry.builder).is_file else f"{cell.suite}:{cell.workload}"
    if portable and Source.parse(source).is_file:
        source = os.path.relpath(source) if Path(source).is_relative_to(Path.cwd()) else Path(source).name
    values = {
        "--config": cell.config,
        "--mode": cell.mode,
        "--dtype": cell.dtype,
        "--device": f"{cell.device}:{options.device_indices[0]}" if options.device_indices else cell.device,
        "--batch-size": options.batch_size,
        "--threads": options.threads,
        "--python": "" if portable else run.environment.python,
    }
    flags = [word for flag, value in values.items() if value for word in (flag, str(value))]
    variables = [
        f"{name}={shlex.quote(value)}"
        for name, value in run.environment.variables.items()
        if not (portable and "/" in value)
    ]
    return " ".join([*variables, shlex.join(["speedtrap", "run", source, *flags, *["--no-skip"] * options.no_skip])])


def _metric(outcome: Outcome, name: str) -> tuple[str, str]:
    if name not in METRICS:
        return name, f"{outcome.metrics[name]:g}"
    show = METRICS[name].format
    text = show(outcome.metrics[name])
    if interval := outcome.intervals.get(name):
        count = f", {plural(len(outcome.samples[name]), 'sample')}" if name in outcome.samples else ""
        text += f"  (95%: {show(interval[0])} to {show(interval[1])}{count})"
    if name in outcome.targets:
        text += f"  (target {show(outcome.targets[name])})"
    return METRICS[name].label, text


def cell_blocks(run: Run, outcome: Outcome, folder: Path) -> Iterator[doc.Block]:
    yield doc.Paragraph((doc.Strong(str(outcome.cell)), "  ", doc.status_span(outcome.status)))
    accuracy = outcome.accuracy
    log = folder / outcome.log if outcome.log else None
    explained = folder / "explain" / Path(outcome.log).stem
    rows = [
        ("reason", outcome.reason),
        *(_metric(outcome, name) for name in {**METRICS, **outcome.metrics} if name in outcome.metrics),
        *(("graph break", f"{count} × {why}") for why, count in outcome.graph_break_reasons.items()),
        (
            "accuracy",
            f"{accuracy.tensor}: {accuracy.margin:.3g} of the error allowed, against {accuracy.rule}"
            if accuracy
            else "",
        ),
        *(("note", remark) for remark in remarks(outcome)),
        ("evidence", ", ".join(f"{name}={value}" for name, value in outcome.evidence.items())),
        ("batch size", str(outcome.batch_size or "")),
        ("workload hash", outcome.workload_hash),
        ("seconds", ", ".join(f"{phase} {seconds:.1f}" for phase, seconds in outcome.seconds.items())),
    ]
    yield doc.facts(rows)
    has_log = bool(log and log.is_file())
    places = {
        "reproduce": "" if UNKNOWN in vars(outcome.cell).values() else reproduce_command(run, outcome.cell),
        "traces and generated code": explained if outcome.log and explained.is_dir() else "",
        "log": log if has_log else "",
    }
    yield doc.Bullets([f"{label}: {place}" for label, place in places.items() if place], "")
    if log and has_log and outcome.status.failed:
        yield doc.Code("\n".join(log.read_text("utf-8", "replace").splitlines()[-_LOG_TAIL_LINES:]))
