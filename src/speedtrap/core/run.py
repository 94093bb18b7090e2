"""A plan is a frozen list of cells; a run is one execution of it in one environment."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from speedtrap.core.cell import Cell, Outcome, Status
from speedtrap.core.config import Config
from speedtrap.core.environment import Environment, EnvironmentChange, Project, diff
from speedtrap.core.suite import Entry

METHOD = "speedtrap-1"
"""How our figures are measured. It is part of a series' identity: change it when a metric changes meaning."""
UPSTREAM_METHOD = "upstream"
"""The method of figures that PyTorch's own tools measured."""
USUAL_DEFAULT_BRANCHES = ("main", "master", "trunk")
"""For a repository or a run that does not say which is its default branch."""
# Hosts, their kernels, paths and limits may differ. An edit that matters shows in the code of a workload.
_HARMLESS = ("host", "system", "uncommitted")


@dataclass(frozen=True)
class Options:
    """How cells are measured."""

    timeout_s: float = 2000
    memory_cap_bytes: int | None = None
    threads: int | None = None
    batch_size: int | None = None
    warm_compile: bool = False
    explain: bool = False
    """Also keep a profiler trace and the generated code."""
    no_skip: bool = False
    device_indices: tuple[int, ...] = ()
    """Which of several devices to use, if that was chosen."""
    least_rounds: int = 0
    """Time at least this many rounds, however tight the interval is."""
    compiler_defaults: tuple[tuple[str, str], ...] = ()
    """Settings to start from, as `compare` lists them: each one's name, and its value as Python writes it."""
    compile_cores: int | None = None
    """How many cores each compile has. None for all of them."""


@dataclass
class Plan:
    """All that is needed to measure the cells again."""

    cells: list[Cell]
    name: str = ""
    configs: dict[str, Config] = field(default_factory=dict)
    entries: dict[str, dict[str, Entry]] = field(default_factory=dict)
    """By suite, then workload."""
    options: Options = field(default_factory=Options)
    schedule: str = ""
    """The cron line, in UTC, if it has one."""
    owners: tuple[str, ...] = ()
    shard_count: int = 0
    """0 unless it is measured in shards."""
    shards: list[int] = field(default_factory=list)
    """For each cell, its shard, from 1."""

    @property
    def device_text(self) -> str:
        """As --device spells it."""
        return f"{self.cells[0].device}:{','.join(map(str, self.options.device_indices))}".rstrip(":")

    def cells_of(self, shard: int) -> list[Cell]:
        """Shard 0 is the whole plan."""
        if not shard:
            return self.cells
        return [cell for cell, number in zip(self.cells, self.shards, strict=True) if number == shard]

    def entry(self, cell: Cell) -> Entry:
        return self.entries[cell.suite][cell.workload]

    def with_entries(self, change: Callable[[Entry], Entry]) -> Plan:
        entries = {suite: {name: change(named[name]) for name in named} for suite, named in self.entries.items()}
        return replace(self, entries=entries)

    def skip_reason(self, cell: Cell) -> str:
        skips = () if self.options.no_skip else self.entry(cell).skips
        listed = next((skip.reason for skip in skips if skip.matches(cell)), "")
        return self.configs[cell.config].skip_reason(cell.mode, cell.device) or listed


@dataclass
class Run:
    name: str
    started: str
    """ISO 8601, in UTC. An imported run may have only a date, or nothing."""
    plan: Plan
    environment: Environment = field(default_factory=Environment)
    project: Project = field(default_factory=Project)
    trigger: str = ""
    method: str = METHOD
    outcomes: list[Outcome] = field(default_factory=list)
    """Once read from a store: one for each planned cell, in the plan's order."""
    imported: bool = False
    sources: list[str] = field(default_factory=list)
    """The files that it was imported from, relative to the store."""
    ci: dict[str, str | int] = field(default_factory=dict)
    """Where it ran, under the v3 format's names: `repo`, `workflow_id`, `run_attempt`, `job_id`, `name`."""

    def changes_since(self, base: Run) -> list[EnvironmentChange]:
        return diff(base.environment, self.environment, (base.project, self.project))

    @property
    def missing(self) -> list[Cell]:
        return [outcome.cell for outcome in self.outcomes if outcome.status is Status.MISSING]

    @property
    def failed(self) -> bool:
        return any(outcome.failed for outcome in self.outcomes)


def part_of(run: Run, shard: int) -> Run:
    """The run with one shard's cells alone; shard 0 is all of it."""
    if not shard:
        return run
    own = dict.fromkeys(run.plan.cells_of(shard))
    plan = replace(run.plan, cells=list(own), shards=[shard] * len(own))
    return replace(run, plan=plan, outcomes=[outcome for outcome in run.outcomes if outcome.cell in own])


def _settings(run: Run) -> dict[str, object]:
    """All that could change a figure, outside the environment."""
    plan = run.plan
    return {
        "the method": run.method,
        "the batch size": plan.options.batch_size,
        "--warm-compile": plan.options.warm_compile,
        "--no-skip": plan.options.no_skip,
        **{f"the config {name}": replace(config, description="") for name, config in plan.configs.items()},
        **{
            f"the code of {name} in {suite}" if len(plan.entries) > 1 else f"the code of {name}": entry.version
            for suite, entries in plan.entries.items()
            for name, entry in entries.items()
        },
    }


def first_mismatch(first: Run, later: Run) -> str:
    """What keeps cells measured at different times, or on different machines, from forming one run; or nothing."""
    if first.plan.shard_count != later.plan.shard_count:
        return f"the number of shards changed from {first.plan.shard_count} to {later.plan.shard_count}"
    if first.plan.cells != later.plan.cells and (odd := set(first.plan.cells) ^ set(later.plan.cells)):
        return f"the plan changed, in {min(odd)} for one"
    for change in later.changes_since(first):
        # A package may be added before a resume. Shards come in any order, so they must be alike both ways.
        may_be_added = change.kind == "package" and not change.before and not first.plan.shard_count
        if change.kind not in _HARMLESS and not may_be_added:
            return f"{change.label} changed from {change.before or 'none'} to {change.after or 'none'}"
    then, now = _settings(first), _settings(later)
    for what in then | now:
        if (before := then.get(what)) != (after := now.get(what)):
            return f"{what} changed from {before or 'none'} to {after or 'none'}"
    return ""
