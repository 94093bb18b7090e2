"""A workload that is ready to take steps: its cases, and the state that each starts from."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from speedtrap.core.workload import Inputs, Tolerance, Unavailable, Workload
from speedtrap.worker import tensors
from speedtrap.worker.devices import Device
from speedtrap.worker.workload import inputs, randomness
from speedtrap.worker.workload.own_compiles import OwnCompiles
from speedtrap.worker.workload.state import SavedState

SEED = 1337
_LARGEST = 1e4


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
    """A subclass chooses the cases, the parameters and the optimizer, and then calls `_take_state`."""

    def __init__(
        self,
        workload: Workload,
        module: torch.nn.Module,
        device: Device,
        compiles: OwnCompiles,
        training: bool,
        tolerance: Tolerance | None,
    ) -> None:
        self.workload, self.model, self._module = workload, workload.model, module
        self.device, self.compiles, self.tolerance = device, compiles, workload.tolerance or tolerance
        self.training = self.grad_enabled = training
        self.dtype: torch.dtype | None = None
        self.amp_dtype: torch.dtype | None = None
        """Autocast's, if steps are taken under it."""
        self.timed_inputs: list[Inputs] = []
        self.cases: list[Case] = []
        self.late_cases: list[Case] = []
        """Checked after timing, since they need other code."""
        self.batch_size: int | None = None
        self.parameters: dict[str, Tensor] = {}
        """Those whose gradients are compared."""
        self.optimizer: Any = None
        self._knows_batch_size = False
        self._optimizer_state: SavedState | None = None

    def _take_state(self, roots: list[tuple[str, Any]], copy_everything: bool) -> None:
        named = [*plainly_named(self._module.named_parameters()), *plainly_named(self._module.named_buffers())]
        self.registered = {name for name, _ in named}
        """The names of its parameters and buffers."""
        given = [root for case in self.cases for root in inputs.never_copied(case.inputs)]
        roots = [*named, ("", self._module), *roots, *given]
        self.state = self._built_state = SavedState(roots, copy_everything, skipped=self.compiles.backends)

    def place(self, declared: Any) -> Inputs:
        """On the device, and in the dtype."""
        return inputs.as_inputs(declared)

    @property
    def is_kernel(self) -> bool:
        return self.workload.driver is None and (self.workload.bytes, self.workload.flops) != (None, None)

    @property
    def compute_dtype(self) -> torch.dtype | None:
        return self.amp_dtype or self.dtype

    @property
    def ignores_zero_gradients(self) -> bool:
        """Whether a gradient of zeros does no more than none. Our default optimizer stands for no user's."""
        return self.workload.optimizer == "default" or is_plain_sgd(self.optimizer)

    def random_fingerprints(self) -> dict[str, bytes]:
        return randomness.fingerprints(self.device, self.state.generators)

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        return torch.autocast(self.device.torch_type, self.amp_dtype) if self.amp_dtype else contextlib.nullcontext()

    def loss(self, output: Any) -> Any:
        with self.autocast():
            return (self.workload.loss or default_loss)(output)

    def loss_terms(self, output: Any) -> list[Tensor]:
        """What the gradients are the slope of: the sum of all their elements."""
        return [self.loss(output)]

    def restore(self, case: Case) -> None:
        self.clear_gradients()
        self.state = (case.is_unbuilt and self._built_state.unbuilt) or self._built_state
        self.state.restore(case.weight_scale)
        if self._optimizer_state:
            self._optimizer_state.restore()
        elif self.optimizer:
            for value in tensors.named_tensors(list(self.optimizer.state.values())).values():
                value.zero_()
        torch.set_grad_enabled(self.grad_enabled)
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

    def batch_size_of(self, example: Inputs, asked: int | None) -> int | None:
        """The size asked for if the inputs have it, else the first tensor's first dimension."""
        shapes = [tensor.shape for tensor in inputs.named(example).values() if tensor.dim()]
        # A builder that was told the size may have put it second, as sequence-first models have it.
        if asked and any(asked in shape[: 2 if self._knows_batch_size and len(shape) < 4 else 1] for shape in shapes):
            return asked
        return shapes[0][0] if shapes else None


def is_plain_sgd(optimizer: Any) -> bool:
    groups = optimizer.param_groups if type(optimizer) is torch.optim.SGD else []
    return bool(groups) and not any(group["momentum"] or group["weight_decay"] for group in groups)


def plainly_named(named: Iterable[tuple[str, Tensor]]) -> list[tuple[str, Tensor]]:
    """Without the step through a compiled module's wrapper."""
    return [(name.replace("_orig_mod.", ""), tensor) for name, tensor in named]


def module_behind(model: Callable[..., Any]) -> torch.nn.Module:
    """What holds the weights: the model itself, or the modules that a method or function refers to."""
    model = inspect.unwrap(model, stop=lambda wrapper: not inspect.isfunction(wrapper))
    owner = getattr(model, "__self__", model)
    if isinstance(owner, torch.nn.Module):
        return owner
    seen: dict[str, Any] = {}
    if isinstance(model, functools.partial):
        seen = {"function": module_behind(model.func), **model.keywords}
        seen |= {f"argument_{index}": value for index, value in enumerate(model.args)}
    elif inspect.isfunction(model):
        variables = inspect.getclosurevars(model)
        seen = {**variables.globals, **variables.nonlocals}
    # Bracketed, so that no name can clash with one of ModuleDict's own.
    return torch.nn.ModuleDict(
        {f"<{name}>": value for name, value in seen.items() if isinstance(value, torch.nn.Module)}
    )
