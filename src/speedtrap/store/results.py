"""What a store's index answers with: runs in brief, their results, and series."""

from __future__ import annotations

from dataclasses import dataclass

from speedtrap.core.cell import Cell, Status


@dataclass(frozen=True)
class RunInfo:
    """An empty field is unknown."""

    name: str
    started: str
    plan: str
    trigger: str
    method: str
    imported: bool
    torch_version: str
    torch_commit: str
    branch: str
    commit: str
    """The branch and commit of the project that the run was started in."""
    statuses: dict[Status, int]
    """How many cells have each."""
    merge_base: str = ""
    """Where its branch left the default one; empty on the default branch."""
    default_branch: str = ""
    schedule: str = ""
    """Its plan's cron line."""
    environment_hash: str = ""
    """Of the machine, tools, variables and packages other than torch, so that a change in them is quick to find."""
    compile_cores: int = 0
    """0 where each compile had all of them. Compile times on different numbers are never compared."""


@dataclass
class Result:
    """An outcome without its samples and evidence, and with all that decides what it may be compared with."""

    cell: Cell
    machine: str
    method: str
    status: Status
    reason: str
    workload_hash: str
    seconds: float | None
    metrics: dict[str, float]
    compile_cores: int = 0

    @property
    def ran(self) -> bool:
        return self.status.has_figures(self.metrics)


@dataclass
class Series:
    """One metric of one cell on one kind of machine. The three lists run in step, oldest run first."""

    cell: Cell
    machine: str
    method: str
    workload_hash: str
    metric: str
    runs: list[RunInfo]
    """Every run that planned the cell, failures included."""
    statuses: list[Status]
    values: list[float | None]
    """None where it was not measured, or the cell failed: the speed of a wrong answer is not a result."""
