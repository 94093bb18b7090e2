"""Turns a config into the compiled side."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import pkgutil
from collections.abc import Callable, Mapping
from typing import Any

import torch

from speedtrap.core.config import Config
from speedtrap.core.workload import Inputs, Unavailable
from speedtrap.worker.compiler import internals
from speedtrap.worker.devices import Device
from speedtrap.worker.workload import inputs
from speedtrap.worker.workload.prepared import Subject
from speedtrap.worker.workload.side import Side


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


def compile_function(config: Config, function: Callable[..., Any], **overrides: Any) -> Callable[..., Any]:
    settings: dict[str, Any] = {"fullgraph": config.fullgraph, "mode": config.mode}
    settings["backend"] = pkgutil.resolve_name(config.backend) if ":" in config.backend else config.backend
    if config.options and not config.uses_inductor:
        settings["options"] = config.options
    compiled: Callable[..., Any] = torch.compile(function, **settings | overrides)
    return compiled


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


def refuse_what_cannot_apply(config: Config, subject: Subject) -> None:
    if subject.workload.driver and (config.method != "compile" or config.dynamic_batch):
        raise Unavailable(f"{config.name} does not apply to a workload that calls compiled code from its own loop")
    if config.dynamic_batch and subject.is_kernel:
        raise Unavailable(f"{config.name} does not apply to a kernel, whose shapes are fixed")
    if config.dynamic_batch and (subject.batch_size or 0) < 2:
        raise Unavailable("torch never treats a batch of 1 as dynamic; give it a larger one, as with --batch-size 2")


def compiled_side(config: Config, subject: Subject) -> Side:
    """Exporting happens here; `torch.compile` does its work during the first steps."""
    if config.method != "compile":
        return Side(subject, _exported(config, subject), None)
    compiler = functools.partial(compile_function, config)
    if subject.workload.driver:
        forward = subject.workload.driver(compiler)
    else:
        forward = compiler(subject.model, **({"dynamic": False} if subject.is_kernel else {}))
    update = subject.optimizer.step if subject.optimizer else None
    # Plain SGD is one addition, which a compiler cannot improve.
    if update and not isinstance(subject.optimizer, torch.optim.SGD):
        update = compiler(update, fullgraph=False)
    if not config.dynamic_batch:
        return Side(subject, forward, update)

    def mark_batch(given: Inputs) -> None:
        for tensor in inputs.named(given).values():
            if (dimension := inputs.batch_dimension(tensor, subject.batch_size or 0)) is not None:
                internals.mark_dynamic(tensor, dimension)

    return Side(subject, forward, update, mark_batch)


def _exported(config: Config, subject: Subject) -> Callable[..., Any]:
    """An exported program takes one shape, so input sets of other shapes get their own."""
    first = inputs.converted(subject.timed_inputs[0])
    with subject.autocast():
        _register_output_types(subject.model(*first.args, **first.kwargs))
        examples = {inputs.shapes(example): example for example in subject.timed_inputs}
        programs = {key: export(config, subject.model, inputs.converted(example)) for key, example in examples.items()}
    if len(programs) == 1:
        return programs.popitem()[1]
    return lambda *args, **kwargs: programs[inputs.shapes(Inputs(*args, **kwargs))](*args, **kwargs)


def _register_output_types(output: Any) -> None:
    if dataclasses.is_dataclass(output) and not isinstance(output, dict):
        kind = type(output)
        with contextlib.suppress(ValueError):  # Already registered.
            torch.export.register_dataclass(kind, serialized_type_name=f"{kind.__module__}.{kind.__qualname__}")
