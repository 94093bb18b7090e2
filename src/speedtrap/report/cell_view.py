"""All that is known of one cell, in the terminal."""

from __future__ import annotations

import os
import shlex
from pathlib import Path

from rich.console import Console
from rich.text import Text

from speedtrap.core.cell import UNKNOWN, Cell, Outcome
from speedtrap.core.metrics import METRICS
from speedtrap.core.run import Run
from speedtrap.plan.selection import Source
from speedtrap.report.run_view import remarks
from speedtrap.report.terminal import facts, plural, printable, status_text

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


def print_cell(console: Console, run: Run, outcome: Outcome, folder: Path) -> None:
    console.print(Text.assemble((printable(str(outcome.cell)), "bold"), "  ", status_text(outcome.status)))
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
    console.print(facts(rows))
    # Outside the table, so that they can be copied as one line.
    if UNKNOWN not in vars(outcome.cell).values():
        console.print(printable(f"reproduce: {reproduce_command(run, outcome.cell)}"), soft_wrap=True)
    if outcome.log and explained.is_dir():
        console.print(f"traces and generated code: {explained}", soft_wrap=True)
    if log and log.is_file():
        console.print(f"log: {log}", soft_wrap=True)
        if outcome.status.failed:
            tail = log.read_text("utf-8", "replace").splitlines()[-_LOG_TAIL_LINES:]
            console.print(printable("\n".join(f"  {line}" for line in tail)), style="dim", soft_wrap=True)
