"""How a workload is described: the API of users' files, built-in suites and plug-ins."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

_Builder = TypeVar("_Builder", bound=Callable[..., Any])


class Unavailable(Exception):
    """Raise while building a workload that cannot run here. Its cells are `skipped`, with this message."""


class Inputs:
    """One call's arguments: `Inputs(tokens, attention_mask=mask)`."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        self.args = args
        self.kwargs = kwargs


@dataclass(frozen=True)
class Tolerance:
    """The relative error allowed, in place of the default, and why."""

    value: float
    reason: str

    def __post_init__(self) -> None:
        if not 0 < self.value < 1:
            raise ValueError(f"a tolerance is a relative error between 0 and 1, not {self.value!r}")
        if not self.reason.strip():
            raise ValueError("a tolerance needs its reason")


@dataclass(frozen=True)
class Target:
    """The worst that a metric may be, on devices whose name contains `device`."""

    device: str
    metric: str
    value: float
    configs: tuple[str, ...] = ()
    """The configs that it holds for; empty for all."""


@dataclass(frozen=True)
class Context:
    """The cell that a workload is being built for."""

    device: str
    dtype: str
    mode: str
    batch_size: int | None = None


@dataclass
class Workload:
    model: Callable[..., Any]
    """An `nn.Module` or a function."""
    inputs: Any
    """One input set, a list of them, or a function that draws one. A set is a tensor, a tuple, a dict or `Inputs`."""
    loss: Callable[[Any], Any] | None = None
    """From the output to a scalar. By default the output's own `loss`, or its squared distance from a fixed ramp."""
    optimizer: Callable[[list[Any]], Any] | Literal["default"] | None = "default"
    """From the parameters to an optimizer; None trains without one."""
    tolerance: Tolerance | None = None
    check: Callable[[Any, Any], bool | None] | None = None
    """Given the compiled and the eager output, returns False or raises if they differ. Replaces our comparison."""
    reference: Callable[..., Any] | None = None
    """Given the inputs, returns the output in float64. Spares a float64 copy of the model; inference only."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """Inductor's settings that belong to the workload. A config's own win."""
    cast: bool = True
    """False if the builder has put the model and inputs on the device and in the dtype itself."""
    bytes: int | Sequence[int] | None = None
    """Bytes that a call must move, or a count for each input set. With this or `flops`, it is timed as a kernel."""
    flops: int | Sequence[int] | None = None
    targets: Sequence[Target] = ()
    driver: Callable[[Callable[..., Any]], Callable[..., Any]] | None = None
    """For a step that calls compiled code many times. Given a stand-in for `torch.compile`, returns the step."""
    parts: Mapping[str, Inputs] = field(default_factory=dict)
    """Further calls to time, by the metric in milliseconds that each gives."""
    tokens: int | None = None
    """Tokens that one step generates."""


def workload(builder: _Builder) -> _Builder:
    """Mark a function that returns a `Workload`. It takes no argument, or a `Context`."""
    builder.is_speedtrap_workload = True  # type: ignore[attr-defined]
    return builder


step_listeners: list[Callable[[], None]] = []


def step() -> None:
    """Mark the end of a step in a script of your own. Outside a measurement it does nothing."""
    for listener in step_listeners:
        listener()
