"""Stands between a user's code and its calls of the compiler, backward and the optimizer."""

from __future__ import annotations

import functools
import inspect
import re
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from speedtrap.core.secrets import without_secrets
from speedtrap.worker.internals.access import may_move, never_compiled, torch_module


@dataclass(frozen=True)
class CompileCall:
    """One call of `torch.compile`, before it is given its function."""

    proceed: Callable[[], Any]
    """Gives the decorator that it would have made."""
    backend: object
    arguments: str
    """In words that are the same in every process."""
    dynamic: bool | None
    is_disabled: bool
    is_operators: bool
    """It comes from one of torch's higher-order operators, which need Dynamo to run at all."""


def _compile_arguments(backend: Any, options: dict[str, Any]) -> str:
    name = getattr(backend, "compiler_name", None) or getattr(backend, "__name__", backend)
    # Inductor's wrapper holds its mode as options.
    given = {"backend": name, "fullgraph": options.get("nopython") or None, "dynamic": options.get("dynamic")}
    given |= {**getattr(backend, "config", {}), **getattr(backend, "kwargs", {})}
    text = " ".join(f"{key}={value}" for key, value in given.items() if value is not None)
    return re.sub(r" at 0x[0-9a-f]+", "", without_secrets(text))[:300]


@may_move
def intercept_compiles(intercept: Callable[[CompileCall], Any]) -> None:
    """Below `torch.compile`, so that decorators, `Module.compile` and names imported earlier all come through."""
    dynamo = torch_module("_dynamo")
    optimize = dynamo.optimize

    def intercepted(backend: Any = "inductor", **options: Any) -> Any:
        callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe(1)))
        caller = next((name for name in callers if name != "torch"), "")
        return intercept(
            CompileCall(
                lambda: optimize(backend, **options),
                getattr(backend, "compiler_fn", backend),
                _compile_arguments(backend, options),
                options.get("dynamic"),
                bool(options.get("disable")),
                caller.startswith(("torch._higher_order_ops", "torch.nn.attention")) and options.get("nopython", False),
            )
        )

    dynamo.optimize = intercepted


class CompileSwitch:
    """Makes chosen compiled functions run in eager. torch's own stance would switch off its operators too."""

    @may_move
    def __init__(self) -> None:
        self._frames = torch_module("_dynamo.eval_frame")
        self.refusals = 0
        name = "_callback_from_stance" if hasattr(self._frames, "_callback_from_stance") else "_maybe_set_eval_frame"
        install = getattr(self._frames, name)

        def gate(callback: Any) -> Any:
            is_attached = hasattr(callback, "is_speedtrap_switched")
            self.refusals += is_attached
            return install(None if is_attached else callback)

        # Without the second, fullgraph=True raises because nothing was compiled.
        off = {name: gate, "set_fullgraph_compiled_frame_count": lambda _: 0}
        self._off = {name: function for name, function in off.items() if hasattr(self._frames, name)}
        self._on = {name: getattr(self._frames, name) for name in self._off}
        self._is_on = True

    def attach(self, decorator: Any) -> Any:
        if callback := getattr(decorator, "callback", None):
            callback.is_speedtrap_switched = True
        return decorator

    def turn(self, on: bool) -> bool:
        """Returns whether it was on. While it is, nothing of ours is in a compiled call's way."""
        was_on, self._is_on = self._is_on, on
        vars(self._frames).update(self._on if on else self._off)
        return was_on


Wrap = Callable[[Callable[..., Any], Callable[..., Any]], Callable[..., Any]]


@may_move
def wrap_compiled_functions(wrap: Wrap) -> None:
    """`wrap` gets each function that `CompileSwitch` switches, as it was and as it is compiled."""
    context = torch_module("_dynamo.eval_frame")._TorchDynamoContext
    decorate = context.__call__

    def decorate_and_wrap(self: Any, function: Any) -> Any:
        compiled = decorate(self, function)
        # A module comes here again, with its forward.
        if not inspect.isfunction(compiled) or not hasattr(self.callback, "is_speedtrap_switched"):
            return compiled
        original = torch_module("_dynamo.eval_frame").innermost_fn(function)
        # With the attributes by which Dynamo sees through its own wrappers.
        wrapper: Any = functools.wraps(compiled)(never_compiled(wrap(original, compiled)))
        wrapper._torchdynamo_wrapper_id = id(wrapper)
        return wrapper

    context.__call__ = decorate_and_wrap


@may_move
def wrap_backward(wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    autograd = torch_module("autograd")
    autograd._engine_run_backward = never_compiled(wrap(autograd._engine_run_backward))


def is_in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def has_made_an_optimizer() -> bool:
    """The first of each class marks that class's `step`."""
    kinds = [torch.optim.Optimizer]
    for kind in kinds:
        kinds += kind.__subclasses__()
    return any(hasattr(kind.step, "hooked") for kind in kinds)


def comes_from_the_compiler(error: BaseException) -> bool:
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__))
    is_raised_in_it = any("/torch/_inductor/" in file or "/_aot_autograd/" in file for file in files)
    return is_raised_in_it or type(error).__module__.startswith(("torch._dynamo", "torch._inductor"))


def uncompiled(model: Callable[..., Any]) -> Callable[..., Any]:
    """The module inside a compiled one."""
    return getattr(model, "_orig_mod", model)
