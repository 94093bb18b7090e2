"""Keeps each graph that reaches a backend, with the inputs of its calls. It is on disk before a compile can crash."""

from __future__ import annotations

import itertools
import pickle
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from speedtrap.core.graphs import MOST_CALLS, Graph
from speedtrap.core.jobs import PICKLE_PROTOCOL
from speedtrap.core.workload import Inputs
from speedtrap.worker import devices, internals
from speedtrap.worker.internals import backend_calls
from speedtrap.worker.phases import describe_error
from speedtrap.worker.reproduce import statements
from speedtrap.worker.workload import inputs


def _settings() -> dict[str, Any]:
    """By the line that would set each, with `{}` for the value."""
    found = {
        "torch.set_num_threads({})": torch.get_num_threads(),
        "torch.set_default_dtype({})": torch.get_default_dtype(),
        "torch.use_deterministic_algorithms({})": torch.are_deterministic_algorithms_enabled(),
    }
    try:
        found["torch.set_float32_matmul_precision({})"] = torch.get_float32_matmul_precision()
    except RuntimeError:
        traceback.print_exc()
    for name, value in internals.compiler_defaults().items():
        part, _, option = name.partition(".")
        found[f"torch._{part}.config.{option} = {{}}"] = value
    return found


def record_graphs(folder: str, device: str) -> None:
    defaults, numbers = _settings(), itertools.count()

    def around(
        module: torch.fx.GraphModule,
        examples: Sequence[Any],
        backend: Any,
        compile_: Callable[[], backend_calls.Compiled],
    ) -> backend_calls.Compiled:
        recorder = _Recorder(Path(folder, f"{next(numbers):06}.graph"), module)
        recorder.describe(backend, defaults, devices.find(device).torch_type)
        recorder.add_call([backend_calls.concrete(value) for value in examples])
        compiled, calls = compile_(), itertools.count()

        def run(*arguments: Any) -> Any:
            if next(calls):
                recorder.add_call(arguments)
            return compiled(*arguments)

        return run

    backend_calls.around_backends(around)


class _Recorder:
    def __init__(self, path: Path, module: torch.fx.GraphModule) -> None:
        self._path, self._module, self._graph = path, module, Graph()
        self._constants: dict[str, Any] = {}
        self._signatures: set[str] = set()

    def describe(self, backend: Any, defaults: dict[str, Any], device: str) -> None:
        graph = self._graph
        graph.grad_enabled, graph.autocast = torch.is_grad_enabled(), torch.is_autocast_enabled(device)
        try:
            self._constants = statements.describe(self._module, graph)
            self._describe_backend(backend_calls.compile_arguments(backend))
            for line, value in _settings().items():
                if value is not defaults.get(line) and value != defaults.get(line):
                    graph.settings.append(line.format(statements.reference(value, graph, graph.imports)))
        except Exception as error:
            self._give_up(error)

    def _describe_backend(self, arguments: dict[str, Any]) -> None:
        graph, backend = self._graph, arguments["backend"]
        graph.backend = backend if isinstance(backend, str) else backend_calls.registered_name(backend)
        if graph.backend:
            arguments["backend"] = graph.backend
            if not (home := getattr(backend, "__module__", "torch")).startswith("torch"):
                graph.imports.append(statements.import_line(home, graph))
        graph.compile_arguments = {
            name: statements.reference(value, graph, graph.imports) for name, value in arguments.items()
        }
        graph.backend = graph.backend or graph.compile_arguments["backend"]

    def _give_up(self, error: Exception) -> None:
        traceback.print_exc()
        self._graph.unwritable = str(error) if isinstance(error, statements.Unwritable) else describe_error(error)

    def add_call(self, arguments: Sequence[Any]) -> None:
        graph = self._graph
        try:
            if not graph.unwritable and len(graph.calls) < MOST_CALLS:
                self._save_call([*arguments, *self._constants.values()])
        except Exception as error:
            self._give_up(error)
        self._path.write_bytes(pickle.dumps(graph, PICKLE_PROTOCOL))

    def _save_call(self, arguments: list[Any]) -> None:
        """The first two, and then those with other shapes or numbers."""
        graph, values = self._graph, {}
        for name, value in zip(graph.inputs, arguments, strict=True):
            values[name] = value.item() if isinstance(value, torch.Tensor) and not graph.is_tensor(name) else value
        signature = inputs.signature(Inputs(**values))
        if len(graph.calls) < 2 or signature not in self._signatures:
            self._signatures.add(signature)
            torch.save(values, path := self._path.with_suffix(f".call{len(graph.calls)}"))
            graph.calls.append(str(path))
