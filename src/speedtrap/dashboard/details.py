"""What only a run's own files hold: samples, evidence, explanations, logs, and the commands to measure a cell again."""

from __future__ import annotations

import shlex
from dataclasses import replace
from typing import Any

import numpy as np

from speedtrap.analysis.explanation.of_cell import explain
from speedtrap.core.cell import STATUSES, Cell, Outcome
from speedtrap.core.metrics import in_usual_order
from speedtrap.core.run import Run
from speedtrap.core.text import printable
from speedtrap.dashboard import explanations
from speedtrap.dashboard.encoding import file_id
from speedtrap.envs.rebuildable import revisions_of
from speedtrap.report.facts import cell_facts, cell_words, latency_by_shape, reproduce_command
from speedtrap.runner import logs
from speedtrap.store import Store

_MOST_SAMPLES = 400


def part_of(cell: Cell) -> str:
    """A run's details come in sixteen files: one would be slow to load, and one for each workload slow to export."""
    return file_id(cell.suite, cell.workload)[0]


def log_name(run: Run, number: int) -> str:
    return f"log-{file_id(run.name)}-{number}"


def log_text(store: Store, run: Run, number: int) -> str:
    path = store.log_path(run.name, run.outcomes[number]) if number < len(run.outcomes) else None
    if not path:
        raise FileNotFoundError(log_name(run, number))
    return printable(logs.read(path))


def _metrics(outcome: Outcome) -> list[dict[str, Any]]:
    return [
        {"metric": name, "value": outcome.metrics[name], "low": low, "high": high, "target": outcome.targets.get(name)}
        for name in in_usual_order(outcome.metrics)
        for low, high in [outcome.intervals.get(name, (None, None))]
    ]


def _samples(outcome: Outcome) -> list[dict[str, Any]]:
    """Both sides' latencies, which share an axis. Very many are thinned evenly."""
    return [
        {"metric": name, "count": len(values), "values": np.array(values[:: 1 + (len(values) - 1) // _MOST_SAMPLES])}
        for name in ("latency_ms", "eager_latency_ms")
        if (values := outcome.samples.get(name))
    ]


def _published(run: Run, private: bool) -> Run:
    if private:
        return run
    torch = {name: version for name, version in run.environment.packages.items() if name == "torch"}
    return replace(run, environment=replace(run.environment, variables={}, packages=torch))


def revisions(run: Run, private: bool) -> list[dict[str, str]]:
    """What a bisection from or to this run can search."""
    return [
        {"option": shlex.join(option), "name": "the project" if option[0] == "--repo" else option[1], "revision": each}
        for option, each in revisions_of(_published(run, private)).items()
    ]


def bisection(run: Run, cell: Cell, private: bool) -> tuple[str, str] | None:
    """The command that bisects this cell: what goes before the revisions and the metric, and what after."""
    if not (words := cell_words(_published(run, private), cell, not private)):
        return None
    subject = [*words.flags, "--", *words.script] if words.script else ["--workload", words.source, *words.flags]
    return " ".join([*words.variables, "speedtrap bisect"]), shlex.join(subject)


def changes(store: Store, base: Run, run: Run, private: bool) -> list[dict[str, Any]]:
    """Of the cells that both have outcomes of."""
    alone = {outcome.cell: replace(base, outcomes=[outcome]) for outcome in base.outcomes}
    return [
        {"cell": outcome.cell, **explanations.shown(explain(store, run, outcome, alone[outcome.cell]), private)}
        for outcome in run.outcomes
        if outcome.cell in alone
    ]


def details(store: Store, run: Run, part: str, private: bool) -> list[dict[str, Any]]:
    """Unless `private`, without logs, or the name, interpreter and variables of the machine that measured it."""
    shown = _published(run, private)

    def of(number: int, outcome: Outcome) -> dict[str, Any]:
        cell, has_log = outcome.cell, store.log_path(run.name, outcome) is not None
        evidence = {name: value for name, value in outcome.evidence.items() if private or name != "host"}
        return {
            "cell": cell,
            "status": STATUSES.index(outcome.status),
            "reason": outcome.reason,
            "metrics": _metrics(outcome),
            "samples": _samples(outcome),
            "graph_breaks": list(outcome.graph_break_reasons.items()),
            "facts": [(label.capitalize(), text) for label, text in cell_facts(replace(outcome, evidence=evidence))],
            "shapes": list(latency_by_shape(outcome).items()),
            "explanation": outcome.diagnostics and explanations.shown(explain(store, run, outcome), private),
            "reproduce": reproduce_command(shown, cell, not private),
            "log": log_name(run, number) if has_log and private else None,
            "log_withheld": has_log and not private,
        }

    return [of(number, outcome) for number, outcome in enumerate(run.outcomes) if part_of(outcome.cell) == part]
