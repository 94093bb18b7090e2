"""All that is known of one cell."""

from __future__ import annotations

import shlex
from collections.abc import Iterator

from speedtrap.core.cell import Outcome, Status
from speedtrap.core.metrics import describe, in_usual_order
from speedtrap.core.run import Run
from speedtrap.core.text import plural
from speedtrap.report.facts import cell_facts, reproduce_command
from speedtrap.report.render import document as doc
from speedtrap.store import Store

_LOG_TAIL_LINES = 25


def _metric(outcome: Outcome, name: str) -> tuple[str, str]:
    show = describe(name).format
    text = show(outcome.metrics[name])
    if interval := outcome.intervals.get(name):
        count = f", {plural(len(outcome.samples[name]), 'sample')}" if name in outcome.samples else ""
        text += f"  (95%: {show(interval[0])} to {show(interval[1])}{count})"
    if name in outcome.targets:
        text += f"  (target {show(outcome.targets[name])})"
    return describe(name).label, text


def cell_blocks(store: Store, run: Run, outcome: Outcome) -> Iterator[doc.Block]:
    yield doc.Paragraph((doc.Strong(str(outcome.cell)), "  ", doc.status_span(outcome.status)))
    rows = [
        ("reason", outcome.reason),
        *(_metric(outcome, name) for name in in_usual_order(outcome.metrics)),
        *(("graph break", f"{count} × {why}") for why, count in outcome.graph_break_reasons.items()),
        *cell_facts(outcome),
        ("workload hash", outcome.workload_hash),
        ("seconds", ", ".join(f"{phase} {seconds:.1f}" for phase, seconds in outcome.seconds.items())),
    ]
    yield doc.facts(rows)
    log, explained = store.log_path(run.name, outcome), store.explain_folder(run.name, outcome)
    why = ["speedtrap", "explain", run.name, outcome.cell.workload, "--config", outcome.cell.config]
    places = {
        "why": shlex.join(why) if outcome.diagnostics or outcome.status is Status.TIMEOUT else "",
        "reproduce": reproduce_command(run, outcome.cell),
        "traces and generated code": explained,
        "log": log,
    }
    yield doc.Bullets([f"{label}: {place}" for label, place in places.items() if place], "")
    if log and outcome.status.failed:
        yield doc.Code("\n".join(log.read_text("utf-8", "replace").splitlines()[-_LOG_TAIL_LINES:]))
