"""The private torch APIs that recording a graph needs. tests/reproduce holds them against the supported versions."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from typing import Any

import torch

Compiled = Callable[..., Any]
Around = Callable[[torch.fx.GraphModule, Sequence[Any], Any, Callable[[], Compiled]], Compiled]


def around_backends(around: Around) -> None:
    """It is given each graph, its first inputs and its backend, and a function that compiles it."""
    output_graph = importlib.import_module("torch._dynamo.output_graph").OutputGraph
    call_backend = output_graph.call_user_compiler

    def intercepted(self: Any, module: torch.fx.GraphModule, *rest: Any) -> Compiled:
        examples = rest[0] if rest else self.example_inputs()
        return around(module, examples, self.compiler_fn, lambda: call_backend(self, module, *rest))

    output_graph.call_user_compiler = intercepted


def compile_arguments(backend: Any) -> dict[str, Any]:
    """What `torch.compile` must be given to use this backend again."""
    while not hasattr(type(backend), "reset") and (
        inner := getattr(backend, "_torchdynamo_orig_backend", getattr(backend, "_torchdynamo_orig_callable", None))
    ):
        backend = inner
    if isinstance(backend, torch._TorchCompileInductorWrapper):
        return {"backend": "inductor"} | ({"options": backend.config} if backend.config else {})
    if isinstance(backend, torch._TorchCompileWrapper):
        return {"backend": backend.compiler_fn, **backend.kwargs}
    return {"backend": backend}


def registered_name(backend: object) -> str:
    registered = importlib.import_module("torch._dynamo.backends.registry")._COMPILER_FNS
    return next((str(name) for name, function in registered.items() if function is backend), "")


def example(node: torch.fx.Node) -> Any:
    """A stand-in for its value, with symbols for the sizes that may vary."""
    return node.meta.get("example_value", getattr(node.meta.get("grapharg"), "example", None))


def is_python_number(node: torch.fx.Node) -> bool:
    """Dynamo passes a float that may vary as a tensor."""
    return bool(getattr(node.meta.get("grapharg"), "pass_arg_as_tensor", False))


def concrete(value: Any) -> Any:
    """Without adding a guard, as `int` would."""
    return value.node.hint if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool) else value
