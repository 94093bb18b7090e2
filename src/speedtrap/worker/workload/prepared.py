"""A workload made ready for one cell: on its device, in its dtype, with its inputs and its optimizer."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import inspect
import itertools
import random
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from speedtrap.core.cell import Cell
from speedtrap.core.suite import Entry
from speedtrap.core.workload import Context, Inputs, Unavailable
from speedtrap.worker.devices import Device
from speedtrap.worker.workload import inputs, loading, tensors
from speedtrap.worker.workload.state import State

SEED = 1337
# Small, so that weights stay finite and ordinary through hundreds of timed steps.
LEARNING_RATE = 1e-4
_LARGEST = 1e4
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16, "amp": torch.float32}


@dataclass(frozen=True)
class Case:
    """One checked step."""

    name: str
    inputs: Inputs
    weight_scale: float = 1.0
    optional: bool = False
    """We made these inputs up, so the workload is not to blame if it rejects them."""


def default_loss(output: Any) -> Tensor:
    """The output's own loss, or its mean squared distance from a fixed ramp.

    A plain mean would not do: after a final normalisation it is constant, and no gradient would be checked.
    """
    own = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    if isinstance(own, Tensor):
        return own.mean()
    terms = []
    for tensor in tensors.named_tensors(output).values():
        if tensor.requires_grad and tensor.numel():
            # Masked logits are infinite, and would turn every gradient into NaN.
            real = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).clamp(-_LARGEST, _LARGEST)
            terms.append((real - _ramp(real.shape[-1], real.device)).square().mean() if real.dim() else real)
    if not terms:
        raise Unavailable("no output depends on a parameter, so there is nothing to train")
    return functools.reduce(torch.add, terms)


@functools.cache
def _ramp(length: int, device: torch.device) -> Tensor:
    return torch.linspace(-1, 1, length, dtype=torch.float32, device=device)


class Subject:
    def __init__(self, entry: Entry, cell: Cell, device: Device, batch_size: int | None) -> None:
        self.device = device
        self.training = cell.mode == "training"
        self.amp = cell.dtype == "amp"
        self.dtype = DTYPES.get(cell.dtype)
        self.seed(SEED)
        context = Context(device.torch_type, cell.dtype, cell.mode, batch_size or entry.batch_size_on(cell.device))
        self.workload, self._knows_batch_size = loading.build(entry, context)
        self.model = self.workload.model
        self._module = _module_behind(self.model)
        self.tolerance = self.workload.tolerance or entry.tolerance
        self._batch_size_asked = batch_size
        self.timed_inputs, self.cases = self._draw_inputs()
        self.batch_size = self._batch_size_of(self.timed_inputs[0], context.batch_size)
        self._place_model()
        torch.set_grad_enabled(self.training)
        named = self._module.named_parameters()
        self.parameters = {name: value for name, value in named if self.training and value.requires_grad}
        self.optimizer = self._optimizer(list(self.parameters.values())) if self.parameters else None
        self.state = State(self._module, self.training)
        shapes = [[tuple(tensor.shape) for tensor in inputs.named(each).values()] for each in self.timed_inputs]
        identity = (entry.version, entry.arguments, shapes, self.state.shapes())
        self.hash = hashlib.sha256(repr(identity).encode()).hexdigest()[:16]

    @property
    def is_kernel(self) -> bool:
        return self.workload.driver is None and (self.workload.bytes, self.workload.flops) != (None, None)

    @property
    def compute_dtype(self) -> torch.dtype | None:
        return self.device.amp_dtype if self.amp else self.dtype

    def seed(self, seed: int) -> None:
        self.device.seed(seed)
        random.seed(seed)
        if numpy := sys.modules.get("numpy"):
            numpy.random.seed(seed)

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        return torch.autocast(self.device.torch_type, self.device.amp_dtype) if self.amp else contextlib.nullcontext()

    def restore(self, case: Case) -> None:
        self.clear_gradients()
        self.state.restore(case.weight_scale)
        if self.optimizer:
            for value in tensors.named_tensors(list(self.optimizer.state.values())).values():
                value.zero_()
        self.seed(SEED)

    def clear_gradients(self) -> None:
        for parameter in self.parameters.values():
            parameter.grad = None

    def place(self, declared: Any) -> Inputs:
        given, asked = inputs.as_inputs(declared), self._batch_size_asked
        if asked and (own := self._batch_size_of(given, asked)) != asked:
            if not own or self.is_kernel or self.workload.driver:
                raise Unavailable("--batch-size does not apply to it")
            given = inputs.resized(given, own, asked)
        if not self.workload.cast:
            return given
        for original in inputs.named(inputs.as_inputs(declared)).values():
            tensors.ours(original)
        return inputs.converted(given, self.device.torch_type, self.dtype)

    def _draw_inputs(self) -> tuple[list[Inputs], list[Case]]:
        declared = self.workload.inputs
        draw: Callable[[], Any] | None = declared if callable(declared) else None
        sets = [
            self.place(each) for each in ([draw()] if draw else declared if isinstance(declared, list) else [declared])
        ]
        if not sets:
            raise ValueError("the workload's list of inputs is empty")
        for counts in (self.workload.bytes, self.workload.flops):
            if isinstance(counts, Sequence) and len(counts) != len(sets):
                raise ValueError(f"the workload has {len(sets)} input sets, and {len(counts)} counts of bytes or flops")
        cases = [Case(f"input set {number}", each) for number, each in enumerate(sets, 1)]
        if len(sets) == 1:
            second = self.place(draw()) if draw else sets[0]
            # Another shape would make the timed code dynamic, which is not what was asked for.
            drawn = inputs.shapes(sets[0]) == inputs.shapes(second) and not inputs.same_values(sets[0], second)
            cases.append(Case("a second input", second if drawn else inputs.varied(sets[0]), optional=not drawn))
            for tensor in inputs.named(cases[1].inputs).values():
                tensors.ours(tensor)
            if not self.training and inputs.same_values(sets[0], cases[1].inputs):
                return sets, cases[:1]
        if self.training:
            # Other weights too: code that baked in the first ones would otherwise pass.
            cases[1] = Case(cases[1].name, cases[1].inputs, 0.96875, cases[1].optional)
        return sets, cases

    def _batch_size_of(self, example: Inputs, asked: int | None) -> int | None:
        """The size asked for if the inputs have it, else the first tensor's first dimension."""
        shapes = [tensor.shape for tensor in inputs.named(example).values() if tensor.dim()]
        # A builder that was told the size may have put it second, as sequence-first models have it.
        if asked and any(asked in shape[: 2 if self._knows_batch_size and len(shape) < 4 else 1] for shape in shapes):
            return asked
        return shapes[0][0] if shapes else None

    def _place_model(self) -> None:
        module = self._module
        if not self.training:
            module.eval()
        if self.workload.cast:
            module.to(self.device.torch_type)
            # Module.to(dtype) would also turn complex buffers, such as rotary tables, into real ones.
            casts = {torch.float32: module.float, torch.bfloat16: module.bfloat16, torch.half: module.half}
            if self.dtype:
                casts[self.dtype]()
        if any(map(torch.nn.parameter.is_lazy, itertools.chain(module.parameters(), module.buffers()))):
            first = inputs.converted(self.timed_inputs[0])
            with torch.no_grad(), self.autocast():
                self.model(*first.args, **first.kwargs)

    def _optimizer(self, parameters: list[Any]) -> Any:
        make = self.workload.optimizer
        if not isinstance(make, str):
            return make(parameters) if make else None
        # Adam's epsilon is zero in float16, and on the CPU compiling Adam takes longer than most models.
        if self.device.torch_type == "cuda" and self.dtype != torch.float16:
            return torch.optim.Adam(parameters, lr=LEARNING_RATE, capturable=True, foreach=True)
        return torch.optim.SGD(parameters, lr=LEARNING_RATE)


def _module_behind(model: Callable[..., Any]) -> torch.nn.Module:
    """What holds the weights: the model itself, or the modules that a method or function refers to."""
    owner = getattr(model, "__self__", model)
    if isinstance(owner, torch.nn.Module):
        return owner
    seen: dict[str, Any] = {}
    if isinstance(model, functools.partial):
        seen = {"function": _module_behind(model.func), **model.keywords}
        seen |= {f"argument_{index}": value for index, value in enumerate(model.args)}
    elif inspect.isfunction(model):
        variables = inspect.getclosurevars(model)
        seen = {**variables.globals, **variables.nonlocals}
    # Bracketed, so that no name can clash with one of ModuleDict's own.
    return torch.nn.ModuleDict(
        {f"<{name}>": value for name, value in seen.items() if isinstance(value, torch.nn.Module)}
    )
