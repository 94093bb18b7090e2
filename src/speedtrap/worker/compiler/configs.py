"""Turns a config into the compiled side."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from speedtrap.core.config import Config
from speedtrap.core.workload import Inputs, Unavailable
from speedtrap.worker import internals
from speedtrap.worker.devices import Device
from speedtrap.worker.workload import inputs
from speedtrap.worker.workload.own_compiles import OwnCompiles
from speedtrap.worker.workload.prepared import PreparedWorkload
from speedtrap.worker.workload.side import Side

AS_WRITTEN = "default"


def uses_cuda_graphs(config: Config, device: Device) -> bool:
    return config.cuda_graphs and device.torch_type == "cuda" and config.method == "compile"


def without_cuda_graphs(mode: str | None) -> str | None:
    return {"reduce-overhead": None, "max-autotune": "max-autotune-no-cudagraphs"}.get(mode or "", mode)


def apply_options(config: Config, device: Device, workloads_own: Mapping[str, Any]) -> str:
    """Returns the options as Inductor then reports them."""
    if not config.uses_inductor:
        return ""
    graphs = {"triton.cudagraphs": True} if uses_cuda_graphs(config, device) else {}
    options = {**workloads_own, **graphs, **config.options}
    internals.set_inductor_options(options)
    return " ".join(f"{name}={internals.inductor_option(name)}" for name in options)


def compile_arguments(config: Config) -> dict[str, Any]:
    arguments: dict[str, Any] = {"fullgraph": config.fullgraph, "mode": config.mode}
    arguments["backend"] = pkgutil.resolve_name(config.backend) if ":" in config.backend else config.backend
    if config.dynamic is not None:
        arguments["dynamic"] = config.dynamic
    if config.options and not config.uses_inductor:
        arguments["options"] = config.options
    return arguments


def own_compiles(config: Config) -> OwnCompiles:
    """Under `default` a workload's own compile arguments stand. Any other config's replace them."""
    # Resolved late, since the workload's file may be what defines the backend.
    return OwnCompiles(None if config.name == AS_WRITTEN else lambda: compile_arguments(config))


def export(config: Config, model: Callable[..., Any], example: Inputs) -> Callable[..., Any]:
    module = model if isinstance(model, torch.nn.Module) else _Function(model)
    program = torch.export.export(module, example.args, example.kwargs, strict=config.method == "export")
    if config.method == "export":
        return program.module()
    try:
        return internals.compile_ahead_of_time(program)
    except NotImplementedError as error:
        if isinstance(error.__cause__, AttributeError) and "aoti_" in str(error):
            raise Unavailable("aot_inductor needs torch 2.6 or newer") from error
        raise


class _Function(torch.nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


def refuse_what_cannot_apply(config: Config, prepared: PreparedWorkload) -> None:
    if prepared.workload.driver and (config.method != "compile" or config.dynamic_batch):
        raise Unavailable(f"{config.name} does not apply to a workload that calls compiled code from its own loop")
    if config.dynamic_batch and prepared.is_kernel:
        raise Unavailable(f"{config.name} does not apply to a kernel, whose shapes are fixed")
    if config.dynamic_batch and (prepared.batch_size or 0) < 2:
        raise Unavailable("torch never treats a batch of 1 as dynamic; give it a larger one, as with --batch-size 2")


def compiled_side(
    config: Config,
    prepared: PreparedWorkload,
    compiles_itself: bool,
    examples: Sequence[Inputs],
    batch_size: int | None,
) -> Side:
    """Exporting happens here, for the shapes of the examples; `torch.compile` does its work during the first steps."""
    if config.method != "compile":
        return Side(prepared, _exported(config, prepared, examples), None, is_compiled=True)
    arguments = compile_arguments(config)
    if prepared.workload.driver:
        # Under any config but `default`, its arguments are replaced like those of every call of the workload's.
        given = {name: value for name, value in arguments.items() if value or name == "dynamic"}
        forward = prepared.drive(functools.partial(torch.compile, **given))
    elif compiles_itself:
        forward = prepared.model
    else:
        shapes = {"dynamic": False} if prepared.is_kernel else {}
        forward = prepared.compiles.compile(prepared.model, **shapes | arguments)
    update = prepared.optimizer.step if prepared.optimizer else None
    # Plain SGD is one addition, which a compiler cannot improve.
    if update and not isinstance(prepared.optimizer, torch.optim.SGD) and not compiles_itself:
        update = prepared.compiles.compile(update, **arguments | {"fullgraph": False})
    if not config.dynamic_batch:
        return Side(prepared, forward, update, is_compiled=True)

    def mark_batch(given: Inputs) -> None:
        for tensor in inputs.named(given).values():
            if (dimension := inputs.batch_dimension(tensor, batch_size or 0)) is not None:
                internals.mark_dynamic(tensor, dimension)

    return Side(prepared, forward, update, is_compiled=True, mark=mark_batch)


def _exported(config: Config, prepared: PreparedWorkload, examples: Sequence[Inputs]) -> Callable[..., Any]:
    """An exported program takes one shape, so input sets of other shapes get their own."""
    first, model = inputs.converted(examples[0]), internals.uncompiled(prepared.model)
    with prepared.autocast():
        _register_output_types(model(*first.args, **first.kwargs))
        distinct = {inputs.signature(example): example for example in examples}
        programs = {key: export(config, model, inputs.converted(example)) for key, example in distinct.items()}
    if len(programs) == 1:
        return programs.popitem()[1]
    return lambda *args, **kwargs: programs[inputs.signature(Inputs(*args, **kwargs))](*args, **kwargs)


def _register_output_types(output: Any) -> None:
    if dataclasses.is_dataclass(output) and not isinstance(output, dict):
        kind = type(output)
        with contextlib.suppress(ValueError):  # Already registered.
            torch.export.register_dataclass(kind, serialized_type_name=f"{kind.__module__}.{kind.__qualname__}")
