"""A cell is the unit of work; an outcome is what became of it."""

from __future__ import annotations

import collections
from collections.abc import Container, Iterable
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any

from speedtrap.core.diagnostics import Diagnostics
from speedtrap.core.metrics import describe

MODES = ("inference", "training")
DTYPES = ("float32", "bfloat16", "float16", "amp")
SCOPE_FIELDS = ("suite", "config", "mode", "dtype", "device")
UNKNOWN = "unknown"
"""Stands for a field of a cell that an imported file did not give, or that a script has yet to show."""
WALL_CLOCK = {
    "latency_ms": "timing",
    "eager_latency_ms": "timing",
    "compile_s": "compiling",
    "warm_compile_s": "warm_compiling",
}
"""The metrics that a busy machine moves, each with the activity that it is the time of."""
OF_MACHINE = "machine"
"""Among a cell's seconds: its share of the run's wall time, which is less than its total if others ran beside it."""
COMPILE_CORES = "compile_cores"
"""Evidence, absent where the compile had all cores."""
UNTUNED_LATENCY, LAYOUT = "default_malloc_latency_ms", "output_layout"
OUTSIDE_COMPILED, STEP_DEFINITION, TAIL_LATENCY, RECOMPILE_STALL = (
    "outside_compiled",
    "step",
    "p95_latency_ms",
    "recompile_s",
)
LATENCY_AT = "latency_ms at "
"""Evidence that is shown with the results, where a cell has it. The last is followed by the inputs' shapes."""


class Status(str, Enum):
    PASS = "pass"
    UNCHECKED = "unchecked"
    WRONG = "wrong"
    COMPILE_ERROR = "compile_error"
    NOT_COMPILED = "not_compiled"
    CRASH = "crash"
    TIMEOUT = "timeout"
    OOM = "oom"
    EAGER_ERROR = "eager_error"
    NONDETERMINISTIC = "nondeterministic"
    SKIPPED = "skipped"
    MISSING = "missing"

    def __str__(self) -> str:
        return self.value

    @property
    def worked(self) -> bool:
        """A skipped cell has neither worked nor failed."""
        return self in (Status.PASS, Status.UNCHECKED)

    @property
    def failed(self) -> bool:
        return self not in (Status.PASS, Status.UNCHECKED, Status.SKIPPED)

    def has_figures(self, metrics: Container[str]) -> bool:
        """They mean something if the cell worked, or was timed with only a part of it compiled."""
        return self.worked or (self is Status.NOT_COMPILED and "latency_ms" in metrics)


STATUSES = tuple(Status)
"""Where a status must be a number, it is its place here."""


def count_statuses(statuses: Iterable[Status]) -> dict[Status, int]:
    counts = collections.Counter(statuses)
    return {status: counts[status] for status in Status if counts[status]}


@dataclass(frozen=True, order=True)
class Cell:
    suite: str
    workload: str
    config: str
    mode: str
    dtype: str
    device: str

    def __str__(self) -> str:
        return f"{self.suite}:{self.workload} {self.config} {self.mode} {self.dtype} {self.device}"

    @property
    def unlabelled(self) -> Cell:
        """As a script's cell is planned. Only running it shows its mode and dtype."""
        return replace(self, mode=UNKNOWN, dtype=UNKNOWN)

    @property
    def scope(self) -> tuple[str, str, str, str, str]:
        """All but the workload: the cells among which a change may be widespread."""
        return self.suite, self.config, self.mode, self.dtype, self.device


@dataclass(frozen=True)
class Accuracy:
    """The tensor that came nearest to failing, or failed worst."""

    tensor: str
    margin: float
    """Its error as a share of the error allowed: above 1 fails."""
    rule: str
    """What it was compared with: eager, float64, or the workload's own check."""


@dataclass
class Row:
    """One line of an imported file, in that file's own words, so that it can be written back unchanged."""

    test: str
    """`performance` or `accuracy` for upstream's harness; empty for another benchmark."""
    values: dict[str, int | float | str]
    batch_size: int | None = None
    compiler: str = ""
    """What the file called the config."""
    targets: dict[str, float] = field(default_factory=dict)
    record: dict[str, Any] = field(default_factory=dict)
    """How another benchmark describes itself and the workload in the v3 format."""


@dataclass
class Outcome:
    cell: Cell
    status: Status
    reason: str = ""
    metrics: dict[str, float] = field(default_factory=dict)
    """What was not measured is absent, never zero."""
    samples: dict[str, list[float]] = field(default_factory=dict)
    intervals: dict[str, tuple[float, float]] = field(default_factory=dict)
    """95% confidence intervals, by metric."""
    not_measured: dict[str, str] = field(default_factory=dict)
    """Why a metric that was wanted is absent."""
    targets: dict[str, float] = field(default_factory=dict)
    """The worst that a metric may be on this run's device."""
    accuracy: Accuracy | None = None
    graph_break_reasons: dict[str, int] = field(default_factory=dict)
    evidence: dict[str, bool | int | float | str] = field(default_factory=dict)
    """What shows that the numbers mean what they say: graphs compiled, cache cold, machine quiet."""
    notes: list[str] = field(default_factory=list)
    workload_hash: str = ""
    batch_size: int | None = None
    seconds: dict[str, float] = field(default_factory=dict)
    """Where the cell's wall time went, by phase."""
    log: str = ""
    """The log's path, relative to the run's folder."""
    rows: list[Row] = field(default_factory=list)
    """What it was imported from."""
    code_hash: str = ""
    """Of the code that Inductor generated for the steady state."""
    diagnostics: Diagnostics | None = None

    @property
    def disturbed_metrics(self) -> list[str]:
        """Those that other work on the machine may have raised. Speedup's two sides take turns, and suffer alike."""
        return [name for name, activity in WALL_CLOCK.items() if self.evidence.get(f"quiet_while_{activity}") is False]

    @property
    def missed_targets(self) -> list[str]:
        measured = (name for name in self.targets if name in self.metrics)
        return [name for name in measured if describe(name).is_worse(self.metrics[name], self.targets[name])]

    @property
    def ran(self) -> bool:
        return self.status.has_figures(self.metrics)

    @property
    def failed(self) -> bool:
        return self.status.failed or bool(self.missed_targets)
