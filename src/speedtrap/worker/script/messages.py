"""What a script and the process that measures it say to each other. Each order gets one answer."""

from __future__ import annotations

import signal
from dataclasses import dataclass
from enum import Enum
from typing import Any

from speedtrap.core.cell import Outcome, Status

# In the folder that the two share. The last two are empty, and tell how far a command came that never connected.
FOLDER_VARIABLE = "SPEEDTRAP_SCRIPT_DIR"
JOB, ADDRESS, STARTED, COMPILE_CALLED = "job", "address", "started", "compile-called"
# Asks for a stack. Not SIGUSR1, on which many training scripts save a checkpoint.
STACK_SIGNAL = signal.SIGURG


def never_compiled(has_called_compile: bool) -> str:
    if has_called_compile:
        return (
            "it never called what torch.compile returned. Check that it uses the compiled model, and not the original"
        )
    return "it never called torch.compile. Pass the script's own option for that, if it has one"


@dataclass(frozen=True)
class Hello:
    """Sent at the first compiled call. The script then takes its first step unasked."""

    pid: int
    ranks: int
    """On this machine."""
    python: str
    torch_file: str


class Probe(str, Enum):
    """What to find out from a step, which is then not timed."""

    MEMORY = "memory"
    COMPILED_GRAPHS = "compiled graphs"
    COMPILED_SHARE = "compiled share"
    KERNELS = "kernels"
    TRACE = "trace"


@dataclass(frozen=True)
class TakeStep:
    """Answered by a `StepReport`, or by `ScriptEnded`."""

    compiled: bool
    probe: Probe | None = None


@dataclass
class StepReport:
    seconds: float = 0.0
    stalled_s: float = 0.0
    """In calls that compiled, or recorded a CUDA graph."""
    recompile_s: float = 0.0
    """The part of that in functions that had been compiled before."""
    stalled_cpu_s: float = 0.0
    cpu_s: float = 0.0
    stalled_share: float = 0.0
    """Of its compiled calls."""
    size: int = 0
    """The elements that its compiled calls took."""
    shapes: str = ""
    """Of its first call."""
    definition: str = ""
    """What a step is. It changes when a better boundary shows up."""
    probed: Any = None


@dataclass(frozen=True)
class ScriptEnded:
    last_step: StepReport
    """Unfinished."""
    failure: tuple[Status, str] | None = None
    mode: str = ""
    """If it has shown one."""


@dataclass(frozen=True)
class Conclude:
    """Answered by a `Progress` for each phase, and then by `Conclusion`."""

    check: bool
    kernels_s: dict[str, float]
    """Of a compiled step, if one was profiled."""


@dataclass(frozen=True)
class Conclusion:
    outcome: Outcome
    """All but the figures that come from steps."""


@dataclass(frozen=True)
class Leave:
    """The script is left to itself. Not answered."""
