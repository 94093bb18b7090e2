"""A workload's own calls to `torch.compile`: they run in eager unless the compiled side is taking a step."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from speedtrap.worker import internals


class OwnCompiles:
    """Off is the usual state, so that building, references, losses and checks are all eager without asking."""

    def __init__(self, settings: Callable[[], dict[str, Any]] | None) -> None:
        """`settings` gives the arguments that replace the workload's. With None, its own stand."""
        self._settings = settings
        self._is_our_call = False
        self.backends: list[object] = []
        """Those that the workload named. What they remember is not the model's state."""
        self.last_arguments = ""
        self.operator_captures = 0
        """Calls of `torch.cond`, `flex_attention` and the like, which use Dynamo even in eager."""
        self._switch = internals.CompileSwitch()
        self._switch.turn(on=False)
        internals.intercept_compiles(self._intercept)

    @property
    def eager_calls(self) -> int:
        """How often a compiled function or module was called, and ran in eager."""
        return self._switch.refusals

    def turn(self, on: bool) -> None:
        self._switch.turn(on)

    @contextlib.contextmanager
    def switched_on(self) -> Iterator[None]:
        was_on = self._switch.turn(on=True)
        try:
            yield
        finally:
            self._switch.turn(on=was_on)

    def compile(self, function: Callable[..., Any], **settings: Any) -> Callable[..., Any]:
        """`torch.compile`, with arguments that nothing replaces."""
        self._is_our_call = True
        try:
            compiled: Callable[..., Any] = torch.compile(function, **settings)
            return compiled
        finally:
            self._is_our_call = False

    def _intercept(self, call: internals.CompileCall) -> Any:
        if call.is_operators:
            self.operator_captures += 1
            return call.proceed()
        if self._settings and not self._is_our_call and not call.is_disabled:
            # Which shapes vary is a fact about the workload, so `dynamic` stays unless the config has its own.
            return functools.partial(self.compile, **{"dynamic": call.dynamic, **self._settings()})
        self.backends.append(call.backend)
        self.last_arguments = call.arguments
        return self._switch.attach(call.proceed())
