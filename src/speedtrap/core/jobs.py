"""What the runner asks of a worker, and what comes back. Both sides import this, and pickle carries it."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from speedtrap.core.cell import Cell, Outcome
from speedtrap.core.config import Config
from speedtrap.core.environment import Environment
from speedtrap.core.run import Options
from speedtrap.core.suite import Entry

# The two sides may be different Pythons.
PICKLE_PROTOCOL = 4
# More than one, or a compile that has lost its parallelism could not be told from one that has it.
COMPILE_THREADS_IN_PAIR = 2


@dataclass(frozen=True)
class Describe:
    """Answered by a `Description`. With no device named, the best one present is chosen."""

    device: str | None
    index: int = 0


@dataclass(frozen=True)
class Description:
    environment: Environment
    device: str
    device_count: int
    fork_safe: bool
    is_shareable: bool


@dataclass(frozen=True)
class Prepare:
    """Pay, in the worker itself, for what all its children share. Answered by a `Prepared`."""

    device: str
    imports: tuple[str, ...]
    warm_toolchain: bool
    needs_inductor: bool = True
    """If not, the C++ compiler is left alone, whose first probes take many seconds in a new environment."""


@dataclass(frozen=True)
class Prepared:
    toolchain_error: str = ""
    fork_safe: bool = True
    is_shareable: bool = True


@dataclass(frozen=True)
class Discover:
    """Import a user's file. Answered by the names of its workloads."""

    path: str


@dataclass(frozen=True)
class ListBackends:
    """Answered by the names of Dynamo's backends, with those that these files register."""

    paths: tuple[str, ...]


@dataclass(frozen=True)
class ListDefaults:
    """Answered by the compiler's settings as text, by name."""


@dataclass(frozen=True)
class ListModules:
    """Answered by the top-level modules of each installed package."""


@dataclass(frozen=True)
class CheckSetup:
    """Call these `module:function` names. Answered by True."""

    functions: tuple[str, ...]


@dataclass(frozen=True)
class Measure:
    """Answered by a `Progress` at the start of each phase and at the end."""

    cell: Cell
    entry: Entry
    config: Config
    options: Options
    cache_dir: str
    """The private compile cache."""
    temporary_dir: str
    references_dir: str | None
    """Shared by the cells that differ only in config, if there are several."""
    worker_dir: str
    """Shared by all cells that run on this device."""
    explain_dir: str
    device_index: int = 0
    warm_after: Outcome | None = None
    """If given, only add the warm compile time to this outcome."""
    timed: bool = True
    """If not, only compile and check."""
    turns_dir: str | None = None
    """If given, time the compiled side alone, by the orders that come through the pipes in this folder."""
    graphs_dir: str | None = None
    """If given, leave there each graph that is compiled, as a pickled `Graph` in a `.graph` file."""
    compile_cores: tuple[int, ...] = ()
    """The logical processors that it starts on, and as many as it compiles on. Empty for all of them."""

    @property
    def compile_core_count(self) -> int:
        """A core may have two logical processors."""
        return min(self.options.compile_cores or len(self.compile_cores), len(self.compile_cores))

    @property
    def compile_threads(self) -> int:
        return COMPILE_THREADS_IN_PAIR if self.turns_dir else self.compile_core_count


@dataclass(frozen=True)
class WantCores:
    """A running job waits for cores of its own. Answered by their logical processors; none stands for all."""

    to_compile: bool
    """If not, more cores than a compile's are welcome, since nothing is being timed."""


@dataclass(frozen=True)
class WantMachine:
    """A running job waits until nothing else runs."""

    shares_eager: bool
    """Whether it can be timed in turns with the other configs of its workload."""


@dataclass(frozen=True)
class WantDevice:
    """A running job waits until no other uses the accelerator, or lets go of it."""

    holds: bool
    free_bytes: int


@dataclass(frozen=True)
class Gather:
    """Lets each job that is timed with this one come as far. Answered by this one's place, and all their values."""

    value: object


@dataclass(frozen=True)
class Expect:
    """A running job has seen how long its steps are, and needs at least this much longer. It is not answered."""

    seconds: float


Ask = WantCores | WantMachine | WantDevice | Gather


@dataclass(frozen=True)
class Started:
    """The process below which the job runs."""

    pid: int


@dataclass(frozen=True)
class Exited:
    code: int


TRACE = "tlparse"
"""In a job's temporary folder, and then in its `explain_dir`: the folder of torch's structured trace."""
ORDERS, REPLIES = "orders", "replies"
STRETCHES = "stretches"
"""Beside those pipes, after a compile on shared cores: each `Stretch` of it, as JSON."""


class Stretch(NamedTuple):
    """By `time.perf_counter`, which is the same clock in every process."""

    start: float
    end: float
    weight: float
    """How often it counts in the compile time. A steady step's is negative."""


class Order(str, Enum):
    """One line to a worker that takes turns. It says its process id when ready, and replies in lines of JSON."""

    GO_ON = "go on"
    """To one that waits to start a compile beside the other side's, or for that one to end."""
    TIME = "time"
    PROFILE = "profile"
    FINISH = "finish"


class Turn(NamedTuple):
    """The reply to `Order.TIME` has one for each metric."""

    seconds: float
    undisturbed_seconds: float | None
    """Without the time that other work kept it from its cores, where that is known."""


@dataclass(frozen=True)
class BisectCompiler:
    """Answered by a `CompilerFault`."""

    measure: Measure


@dataclass(frozen=True)
class CompilerFault:
    """The part of the compiler that makes a cell fail."""

    backend: str = ""
    """Empty if none was named."""
    subsystem: str = ""
    number: int | None = None
    """Which application of the subsystem, from 0."""
    detail: str = ""
    """The pass, decomposition or lowered operation."""
    reason: str = ""
    """Why none was named."""

    def __str__(self) -> str:
        if not self.backend:
            return f"No part of the compiler was named: {self.reason}."
        if not self.subsystem:
            return f"The fault is in the backend {self.backend}, and in no part of it that can be switched off."
        if self.detail == self.subsystem:
            return f"The fault is in the backend {self.backend}, and goes when {self.subsystem} is changed."
        where = f"{self.detail or 'application'} (number {self.number})"
        return f"The fault is in the backend {self.backend}, subsystem {self.subsystem}, at {where}."


class Phase(str, Enum):
    TOOLCHAIN = "toolchain"
    LOAD = "load"
    EAGER = "eager"
    COMPILE = "compile"
    TIMING = "timing"
    MEMORY = "memory"
    CHECK = "check"
    FLOAT64 = "float64"
    ACCURACY_PASS = "accuracy pass"
    EXPLAIN = "explain"
    DONE = "done"


@dataclass
class Progress:
    phase: Phase
    outcome: Outcome
    last_phase: Phase | None = None
    """Once done, the phase in which it ended."""


@dataclass(frozen=True)
class Refusal:
    """The answer to any job that the environment cannot do."""

    message: str


Job = Describe | Prepare | Discover | ListBackends | ListDefaults | ListModules | CheckSetup | Measure | BisectCompiler


@dataclass(frozen=True)
class Request:
    """A socket follows it. That carries `Started`, each `Ask` and its answer, and `Exited`."""

    job: Job
    log_path: str
    answer_path: str
    pauses_path: str
    """Gets a line for each time that the job was suspended: its start and end, by `time.perf_counter`."""
    fork: bool = True
