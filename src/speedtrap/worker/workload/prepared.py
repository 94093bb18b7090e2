"""A workload made ready for one cell: on its device, in its dtype, with its inputs and its optimizer."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import inspect
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from speedtrap.core.cell import Cell
from speedtrap.core.suite import Entry
from speedtrap.core.workload import Context, Inputs, Unavailable
from speedtrap.worker import tensors
from speedtrap.worker.devices import Device
from speedtrap.worker.workload import inputs, loading, randomness
from speedtrap.worker.workload.own_compiles import OwnCompiles
from speedtrap.worker.workload.state import SavedState

SEED = 1337
# Small, so that weights stay finite and ordinary through hundreds of timed steps.
LEARNING_RATE = 1e-4
_LARGEST = 1e4
# Shapes that vary may still agree twice. Dynamo treats a second and a third value each in a way of its own.
_MOST_DRAWS, _MOST_UNLIKE_DRAWS = 9, 3
_SMALL_DRAW_ELEMENTS = 1 << 20
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16, "amp": torch.float32}


@dataclass(frozen=True)
class Case:
    """One checked step."""

    name: str
    inputs: Inputs
    seed: int = SEED
    weight_scale: float = 1.0
    optional: bool = False
    """We made these inputs up, so the workload is not to blame if it rejects them."""
    call: int = 0
    """Its place, from 1, among consecutive calls. They are forward passes, and only the first is restored."""
    is_unbuilt: bool = False
    """It starts from before the model built its tables and caches."""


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


class PreparedWorkload:
    def __init__(self, entry: Entry, cell: Cell, device: Device, batch_size: int | None, compiles: OwnCompiles) -> None:
        self.device, self.compiles = device, compiles
        self.training = cell.mode == "training"
        self.amp = cell.dtype == "amp"
        self.dtype = DTYPES.get(cell.dtype)
        randomness.seed(device, SEED)
        context = Context(device.torch_type, cell.dtype, cell.mode, batch_size or entry.batch_size_on(cell.device))
        self.workload, self._knows_batch_size = loading.build(entry, context)
        self.model = self.workload.model
        self._module = _module_behind(self.model)
        self.tolerance = self.workload.tolerance or entry.tolerance
        self._batch_size_asked = batch_size
        self._place_model()
        self._draw_inputs()
        self.batch_size = self.batch_size_of(self.timed_inputs[0], context.batch_size)
        self._build_lazy_layers()
        torch.set_grad_enabled(self.training)
        named = _plainly_named(self._module.named_parameters())
        buffers = _plainly_named(self._module.named_buffers())
        self.registered = {name for name, _ in (*named, *buffers)}
        """The names of its parameters and buffers."""
        self.parameters = {name: value for name, value in named if self.training and value.requires_grad}
        self.optimizer = self._optimizer(list(self.parameters.values())) if self.parameters else None
        roots = [*named, *buffers, ("", self._module), ("model", self.model)]
        roots += [root for case in (*self.cases, *self.late_cases) for root in inputs.never_copied(case.inputs)]
        self.state = self._built_state = SavedState(roots, copy_everything=self.training, skipped=compiles.backends)
        self._optimizer_state: SavedState | None = None
        shapes = [[tuple(tensor.shape) for tensor in inputs.named(given).values()] for given in self.timed_inputs]
        weight_shapes = sorted(tuple(weight.shape) for _, weight in named if weight.requires_grad)
        identity = (entry.version, entry.arguments, shapes, weight_shapes)
        self.hash = hashlib.sha256(repr(identity).encode()).hexdigest()[:16]

    @property
    def is_kernel(self) -> bool:
        return self.workload.driver is None and (self.workload.bytes, self.workload.flops) != (None, None)

    @property
    def compute_dtype(self) -> torch.dtype | None:
        return self.device.amp_dtype if self.amp else self.dtype

    @property
    def ignores_zero_gradients(self) -> bool:
        """Whether a gradient of zeros does no more than none. Our default optimizer stands for no user's."""
        if self.workload.optimizer == "default":
            return True
        groups = self.optimizer.param_groups if type(self.optimizer) is torch.optim.SGD else []
        return bool(groups) and not any(group["momentum"] or group["weight_decay"] for group in groups)

    def random_fingerprints(self) -> dict[str, bytes]:
        return randomness.fingerprints(self.device, self.state.generators)

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        return torch.autocast(self.device.torch_type, self.device.amp_dtype) if self.amp else contextlib.nullcontext()

    def restore(self, case: Case) -> None:
        self.clear_gradients()
        self.state = (case.is_unbuilt and self._built_state.unbuilt) or self._built_state
        self.state.restore(case.weight_scale)
        if self._optimizer_state:
            self._optimizer_state.restore()
        elif self.optimizer:
            for value in tensors.named_tensors(list(self.optimizer.state.values())).values():
                value.zero_()
        torch.set_grad_enabled(self.training)
        randomness.seed(self.device, case.seed)

    def adopt_what_was_built(self) -> bool:
        """The path that builds them is checked too, after timing. Undoing it would also undo a driver's patches."""
        was_unbuilt, has_built = not self.state.unbuilt, self.state.adopt_what_was_built()
        if was_unbuilt and self.state.unbuilt and not self.workload.driver:
            self.late_cases.append(Case("the very first call", self.cases[0].inputs, is_unbuilt=True))
        return has_built

    def drive(self, compile_: Callable[..., Any]) -> Callable[..., Any]:
        """The step that the workload's driver makes. Its variables become state, and its patches stay."""
        assert self.workload.driver
        self.restore(self.cases[0])
        step = self.workload.driver(compile_)
        self.state.add_root("step", step)
        return step

    def keep_optimizer_state(self) -> None:
        """From now on steps start from its present moments and step count, and not from zeros."""
        if self.optimizer:
            roots = [("state", list(self.optimizer.state.values())), ("groups", self.optimizer.param_groups)]
            self._optimizer_state = SavedState(roots, copy_everything=True, skipped=list(self.parameters.values()))

    def clear_gradients(self) -> None:
        for parameter in self.parameters.values():
            parameter.grad = None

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
        declared = self.workload.inputs
        draw: Callable[[], Any] | None = declared if callable(declared) else None
        given = [draw()] if draw else declared if isinstance(declared, list) else [declared]
        sets = self.timed_inputs = [self.place(one_set) for one_set in given]
        if not sets:
            raise ValueError("the workload's list of inputs is empty")
        for counts in (self.workload.bytes, self.workload.flops):
            if isinstance(counts, Sequence) and len(counts) != len(sets):
                raise ValueError(f"the workload has {len(sets)} input sets, and {len(counts)} counts of bytes or flops")
        cases = [Case(f"input set {index + 1}", one_set, SEED + index) for index, one_set in enumerate(sets)]
        alike, unlike = self._draw_more(draw, sets[0]) if draw else (None, [])
        if len(sets) == 1:
            second = inputs.not_counted(alike or inputs.varied(sets[0]))
            if self.training or not inputs.same_values(sets[0], second):
                cases.append(Case("a second input", second, SEED + 1, optional=not alike))
        if self.training:
            # Other weights too: code that baked in the first ones would otherwise pass.
            cases[1] = dataclasses.replace(cases[1], weight_scale=0.96875)
        self.cases = cases
        self.late_cases = [
            Case(f"draw {number}, with other shapes or scalars", inputs.not_counted(drawn), SEED + number)
            for number, drawn in unlike
        ]
        """Checked after timing, since they make the code dynamic."""

    def _draw_more(self, draw: Callable[[], Any], first: Inputs) -> tuple[Inputs | None, list[tuple[int, Inputs]]]:
        """A draw that the first one's code serves, and by their numbers some that it does not."""
        alike, unlike, signature = None, dict[str, tuple[int, Inputs]](), inputs.signature(first)
        is_small = sum(tensor.numel() for tensor in inputs.named(first).values()) <= _SMALL_DRAW_ELEMENTS
        for number in range(2, _MOST_DRAWS + 1):
            try:
                drawn = self.place(draw())
            except StopIteration:
                break
            if inputs.signature(drawn) != signature:
                unlike.setdefault(inputs.signature(drawn), (number, drawn))
            elif not alike and not inputs.same_values(first, drawn):
                alike = drawn
            if len(unlike) == _MOST_UNLIKE_DRAWS or (number > 2 and not is_small and not unlike):
                break
        return alike, list(unlike.values())

    def batch_size_of(self, example: Inputs, asked: int | None) -> int | None:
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


def _plainly_named(named: Iterable[tuple[str, Tensor]]) -> list[tuple[str, Tensor]]:
    """Without the step through a compiled module's wrapper."""
    return [(name.replace("_orig_mod.", ""), tensor) for name, tensor in named]


def _module_behind(model: Callable[..., Any]) -> torch.nn.Module:
    """What holds the weights: the model itself, or the modules that a method or function refers to."""
    model = inspect.unwrap(model, stop=lambda wrapper: not inspect.isfunction(wrapper))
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
