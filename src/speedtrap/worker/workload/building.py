"""A suite's or a file's workload, built for one cell: on its device, in its dtype, with inputs and an optimizer."""

from __future__ import annotations

import dataclasses
import hashlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from speedtrap.core.cell import Cell
from speedtrap.core.suite import Entry
from speedtrap.core.workload import Context, Inputs, Unavailable
from speedtrap.worker.devices import Device
from speedtrap.worker.workload import inputs, loading, randomness
from speedtrap.worker.workload.own_compiles import OwnCompiles
from speedtrap.worker.workload.prepared import SEED, Case, PreparedWorkload, module_behind, plainly_named

# Small, so that weights stay finite and ordinary through hundreds of timed steps.
LEARNING_RATE = 1e-4
# Shapes that vary may still agree twice. Large draws that do are taken for constant, as more would be slow.
_MOST_DRAWS, _SMALL_DRAW_ELEMENTS = 8, 1 << 20
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16, "amp": torch.float32}


class BuiltWorkload(PreparedWorkload):
    def __init__(self, entry: Entry, cell: Cell, device: Device, batch_size: int | None, compiles: OwnCompiles) -> None:
        randomness.seed(device, SEED)
        context = Context(device.torch_type, cell.dtype, cell.mode, batch_size or entry.batch_size_on(cell.device))
        workload, knows_batch_size = loading.build(entry, context)
        training = cell.mode == "training"
        super().__init__(workload, module_behind(workload.model), device, compiles, training, entry.tolerance)
        self.dtype, self.amp_dtype = DTYPES.get(cell.dtype), device.amp_dtype if cell.dtype == "amp" else None
        self._knows_batch_size, self._batch_size_asked = knows_batch_size, batch_size
        self._place_model()
        self._draw_inputs()
        self.batch_size = self.batch_size_of(self.timed_inputs[0], context.batch_size)
        self._build_lazy_layers()
        torch.set_grad_enabled(training)
        weights = {name: value for name, value in plainly_named(self._module.named_parameters()) if value.requires_grad}
        if training and weights:
            self.parameters, self.optimizer = weights, self._optimizer(list(weights.values()))
        self._take_state([("model", self.model)], copy_everything=training)
        shapes = [[tuple(tensor.shape) for tensor in inputs.named(given).values()] for given in self.timed_inputs]
        identity = (entry.version, entry.arguments, shapes, sorted(tuple(weight.shape) for weight in weights.values()))
        self.hash = hashlib.sha256(repr(identity).encode()).hexdigest()[:16]

    def place(self, declared: Any) -> Inputs:
        given, asked = inputs.as_inputs(declared), self._batch_size_asked
        if asked and (own := self.batch_size_of(given, asked)) != asked:
            if not own or self.is_kernel or self.workload.driver:
                raise Unavailable("--batch-size does not apply to it")
            given = inputs.resized(given, own, asked)
        inputs.keep_sharing_with(given, self._module)
        if not self.workload.cast:
            return inputs.keep_static_addresses(given)
        inputs.not_counted(inputs.as_inputs(declared))
        return inputs.keep_static_addresses(inputs.converted(given, self.device.torch_type, self.dtype))

    def _draw_inputs(self) -> None:
        declared, alike = self.workload.inputs, None
        if callable(declared):
            sets, alike = self._draws(declared)
        else:
            sets = [self.place(one_set) for one_set in (declared if isinstance(declared, list) else [declared])]
        if not sets:
            raise ValueError("the workload's list of inputs is empty")
        for counts in (self.workload.bytes, self.workload.flops):
            if isinstance(counts, Sequence) and len(counts) != len(sets):
                raise ValueError(f"the workload has {len(sets)} input sets, and {len(counts)} counts of bytes or flops")
        cases = [Case(f"input set {index + 1}", one_set, SEED + index) for index, one_set in enumerate(sets)]
        if len(sets) == 1:
            second = inputs.not_counted(alike or inputs.varied(sets[0]))
            if self.training or not inputs.same_values(sets[0], second):
                cases.append(Case("a second input", second, SEED + 1, optional=not alike))
        if self.training:
            # Other weights too: code that baked in the first ones would otherwise pass.
            cases[1] = dataclasses.replace(cases[1], weight_scale=0.96875)
        self.timed_inputs, self.cases = sets, cases

    def _draws(self, draw: Callable[[], Any]) -> tuple[list[Inputs], Inputs | None]:
        """All of them if their shapes or scalars vary. Else the first, and one with other values."""
        draws = [first := self.place(draw())]
        is_small = sum(tensor.numel() for tensor in inputs.named(first).values()) <= _SMALL_DRAW_ELEMENTS
        varies = False
        while len(draws) < (_MOST_DRAWS if is_small or varies else 3):
            try:
                draws.append(self.place(draw()))
            except StopIteration:
                break
            varies |= inputs.signature(draws[-1]) != inputs.signature(first)
        if varies:
            return draws, None
        return [first], next((other for other in draws if not inputs.same_values(first, other)), None)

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

    def _build_lazy_layers(self) -> None:
        if any(map(torch.nn.parameter.is_lazy, itertools.chain(self._module.parameters(), self._module.buffers()))):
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
