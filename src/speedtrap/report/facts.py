"""What is told of a run and of a cell, alike in the terminal, in a report and in the dashboard."""

from __future__ import annotations

import re
import shlex
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from speedtrap.core.cell import (
    LATENCY_AT,
    OUTSIDE_COMPILED,
    RECOMPILE_STALL,
    STEP_DEFINITION,
    TAIL_LATENCY,
    UNKNOWN,
    WALL_CLOCK,
    Cell,
    Outcome,
)
from speedtrap.core.diagnostics import from_here
from speedtrap.core.groups import distinct
from speedtrap.core.metrics import describe, format_bytes, in_usual_order
from speedtrap.core.run import Run
from speedtrap.core.text import commas, plural
from speedtrap.envs.checkouts import short
from speedtrap.plan.selection import Source

_MOST_SHAPES = 8


def run_facts(run: Run) -> dict[str, str]:
    """By label, and only what is known."""
    environment, machine, project = run.environment, run.environment.machine, run.project
    size = f"{plural(machine.cores, 'core')}, {format_bytes(machine.memory_bytes)}" if machine.cores else ""

    def named(values: Mapping[str, object]) -> list[str]:
        return [f"{name} {value}" for name, value in values.items()]

    facts = {
        "started": [run.started and f"{run.started[:19].replace('T', ' ')} UTC", run.trigger],
        "plan": [run.plan.name],
        "machine": [machine.host, machine.accelerator, machine.cpu, size],
        "torch": [environment.torch_version, short(environment.torch_commit)],
        "python": [environment.python_version, environment.python],
        "toolchain": named(environment.toolchain),
        "threads": named(environment.threads),
        "variables": named(environment.variables),
        "project": [project.branch, short(project.commit), "with uncommitted changes" if project.dirty else ""],
    }
    return {label: commas(parts) for label, parts in facts.items() if any(parts)}


def main_metrics(present: Collection[str], of_memory: str) -> list[str]:
    """Those that a table of workloads shows; all, if it has none of the usual ones."""
    usual = ("speedup", "latency_ms", "compile_s", of_memory, "graph_breaks", "tokens_s", "bandwidth_gb_s")
    return [name for name in usual if name in present] or in_usual_order(present)


def latency_by_shape(outcome: Outcome) -> dict[str, float]:
    return {
        name.removeprefix(LATENCY_AT): value
        for name, value in outcome.evidence.items()
        if name.startswith(LATENCY_AT) and isinstance(value, float)
    }


def _step_remarks(outcome: Outcome) -> Iterator[str]:
    evidence, latency = outcome.evidence, describe("latency_ms").format
    if not outcome.ran or "latency_ms" not in outcome.metrics:
        return
    figures = {name: value for name, value in evidence.items() if isinstance(value, float)}
    by_shape = [f"{latency(value)} at {shape}" for shape, value in latency_by_shape(outcome).items()]
    tail = f"one step in twenty takes over {latency(figures[TAIL_LATENCY])}" if TAIL_LATENCY in figures else ""
    if step := evidence.get(STEP_DEFINITION):
        outside = figures.get(OUTSIDE_COMPILED)
        share = "" if outside is None else f"{outside:.0%} of it is outside compiled code"
        yield "; ".join(filter(None, [f"a step is {step}", share, "" if by_shape else tail]))
    if by_shape:
        yield "; ".join(filter(None, ["its latency is a mean over shapes", *by_shape[:_MOST_SHAPES], tail]))
    if stall := figures.get(RECOMPILE_STALL):
        count = plural(int(outcome.metrics.get("recompiles", 0)), "recompile")
        yield f"{count} stalled it for {describe('compile_s').format(stall)}, which its compile time includes"


def remarks(outcome: Outcome) -> Iterator[str]:
    for name, target in outcome.targets.items():
        metric = describe(name)
        if name in outcome.missed_targets:
            side = "below" if metric.higher_is_better else "above"
            value = metric.format(outcome.metrics[name])
            yield f"{metric.label} is {value}, {side} this device's target of {metric.format(target)}"
        elif name not in outcome.metrics and outcome.ran:
            yield f"it has a target for {name}, which was not measured"
    yield from _step_remarks(outcome)
    busy = [WALL_CLOCK[name].replace("_", " ") for name in outcome.disturbed_metrics]
    # Older runs have these among their notes.
    yield from distinct([*outcome.notes, *(f"other work on the machine disturbed the {what}" for what in busy)])
    yield from (f"{name} not measured: {why}" for name, why in outcome.not_measured.items())


def cell_facts(outcome: Outcome) -> Iterator[tuple[str, str]]:
    if accuracy := outcome.accuracy:
        yield "accuracy", f"{accuracy.tensor}: {accuracy.margin:.3g} of the error allowed, against {accuracy.rule}"
    yield from (("note", remark) for remark in remarks(outcome))
    yield "evidence", commas(f"{name}={value}" for name, value in outcome.evidence.items())
    yield "batch size", str(outcome.batch_size or "")


def workload_file(run: Run, cell: Cell) -> str | None:
    """`FILE.py:NAME`, for a workload that is in no suite."""
    entry = run.plan.entries.get(cell.suite, {}).get(cell.workload)
    return entry.builder if entry and entry.path and not entry.command else None


class CellWords(NamedTuple):
    """What makes a command measure one cell as a run did."""

    variables: list[str]
    """Quoted already."""
    source: str
    flags: list[str]
    script: list[str]
    """If it is one, this takes the place of the source."""


def cell_words(run: Run, cell: Cell, portable: bool) -> CellWords | None:
    """`portable`: for other people, and so without this machine's paths. None for an import that says too little."""
    entry = run.plan.entries.get(cell.suite, {}).get(cell.workload)
    script = entry.command if entry else []
    if UNKNOWN in vars(cell).values() and not script:
        return None
    source, options = workload_file(run, cell) or f"{cell.suite}:{cell.workload}", run.plan.options
    if portable and Source.parse(source).is_file:
        source = from_here(source)
    values = {
        "--config": cell.config,
        "--mode": entry.arguments.get("mode") if entry and script else cell.mode,
        "--dtype": not script and cell.dtype,
        "--device": f"{cell.device}:{options.device_indices[0]}" if options.device_indices else cell.device,
        "--batch-size": options.batch_size,
        "--threads": options.threads,
        "--python": "" if portable else run.environment.python,
    }
    flags = [word for flag, value in values.items() if value for word in (flag, str(value))]
    variables = [
        f"{name}={shlex.quote(value)}"
        for name, value in run.environment.variables.items()
        if name.isidentifier() and not (portable and "/" in value)
    ]
    if portable:
        script = [re.sub(r"(^|=)/.*/", r"\1", word) for word in script]
    return CellWords(variables, source, flags, script)


def reproduce_command(run: Run, cell: Cell, portable: bool = False) -> str:
    if not (found := cell_words(run, cell, portable)):
        return ""
    flags = found.flags + ["--no-skip"] * run.plan.options.no_skip
    words = [*flags, "--", *found.script] if found.script else [found.source, *flags]
    return " ".join([*found.variables, shlex.join(["speedtrap", "run", *words])])
