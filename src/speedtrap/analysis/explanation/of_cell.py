"""Gathers what a store holds about one cell, into its explanation."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from speedtrap.analysis.explanation import causes, changes, generated_code
from speedtrap.analysis.explanation.causes import Cause, recorded
from speedtrap.core.cell import Cell, Outcome, Status
from speedtrap.core.diagnostics import ALL_CODE_FILE, GraphBreak, Recompile
from speedtrap.core.environment import EnvironmentChange, unlike_builds
from speedtrap.core.jobs import TRACE
from speedtrap.core.run import Run
from speedtrap.core.secrets import scrubber
from speedtrap.core.text import map_text
from speedtrap.store import Store


@dataclass
class Recorded:
    """One run's side of it."""

    run: str
    status: Status
    code_hash: str
    graph_breaks: list[GraphBreak]
    recompiles: list[Recompile]
    phases_s: dict[str, float]
    passes_s: dict[str, float]
    cache_misses: dict[str, int] | None
    kernels_ms: dict[str, float]
    eager_kernels_ms: dict[str, float]
    settings: dict[str, str]
    not_measured: dict[str, str]
    log: str
    traces: list[str]
    """For tlparse."""


@dataclass
class Explanation:
    cell: Cell
    causes: list[Cause]
    new: Recorded
    base: Recorded | None = None
    kernels: list[changes.ChangedPart] = field(default_factory=list)
    code_diff: str | None = None
    """None unless the code changed. Empty if the runs did not keep the source that did."""
    environment: list[EnvironmentChange] = field(default_factory=list)


def _not_measured(run: Run, outcome: Outcome) -> dict[str, str]:
    if not (found := outcome.diagnostics):
        why = "the run was imported" if run.imported else "an older speedtrap measured it"
        return {"graph breaks, guards, phases, kernels and code": why} if outcome.ran else {}
    absent = {}
    if "latency_ms" in outcome.metrics and not found.kernels_ms:
        absent["kernels"] = "the profiler saw none on this device"
    if outcome.ran and not outcome.code_hash:
        absent["generated code"] = "only Inductor's is read, and there was none"
    if "warm_compile_s" in outcome.metrics and found.cache_misses is None:
        absent["caches"] = "this torch does not report them"
    return absent | found.not_measured


def _recorded(store: Store, run: Run, outcome: Outcome) -> Recorded:
    found, kept = recorded(outcome), store.explain_folder(run.name, outcome)
    return Recorded(
        run.name,
        outcome.status,
        outcome.code_hash,
        found.graph_breaks,
        found.recompiles,
        found.phases_s,
        found.passes_s,
        found.cache_misses,
        causes.kernels_ms(outcome),
        causes.eager_kernels_ms(outcome),
        found.settings,
        _not_measured(run, outcome),
        str(store.log_path(run.name, outcome) or ""),
        sorted(str(log) for log in kept.glob(f"{TRACE}/*.log") if store.lies_in(run.name, log)) if kept else [],
    )


def _sources(store: Store, run: Run, outcome: Outcome) -> dict[str, str]:
    """All of them if the run was made with --explain."""
    sources = generated_code.kept_sources(outcome)
    if (folder := store.explain_folder(run.name, outcome)) and store.lies_in(run.name, file := folder / ALL_CODE_FILE):
        with contextlib.suppress(OSError, msgspec.DecodeError):
            sources = msgspec.json.decode(file.read_bytes(), type=dict[str, str])
    return map_text(sources, scrubber())


def explain(store: Store, run: Run, outcome: Outcome, base: Run | None = None) -> Explanation:
    new = _recorded(store, run, outcome)
    log = Path(new.log).read_text("utf-8", "replace") if new.log and outcome.status is Status.TIMEOUT else ""
    before = next((one for one in base.outcomes if one.cell == outcome.cell), None) if base else None
    if not (base and before):
        absent = [Cause("no base", f"The run {base.name} does not have this cell.")] if base else []
        return Explanation(outcome.cell, [*absent, *causes.causes(outcome, log)], new)
    found = list(changes.changes(before, outcome, log))
    if not outcome.ran and before.status is outcome.status:
        found.insert(0, causes.failure(outcome, log))
    if builds := unlike_builds(base.environment, run.environment):
        found.append(Cause("build", builds, "Install both from the same package index."))
    kinds = [one.environment.machine_kind(outcome.cell.device) or "unknown" for one in (base, run)]
    if kinds[0] != kinds[1]:
        found.insert(0, Cause("machine", f"The runs are from different machines: {kinds[0]}, then {kinds[1]}."))
    explanation = Explanation(
        outcome.cell, found, new, _recorded(store, base, before), changes.kernel_parts(before, outcome)
    )
    explanation.environment = sorted(run.changes_since(base), key=lambda change: not change.is_on_both_sides)
    if (code := generated_code.code_change(before, outcome)) and not code.is_same:
        sources = _sources(store, base, before), _sources(store, run, outcome)
        explanation.code_diff = generated_code.diff(*sources, (base.name, run.name))
    return explanation
