"""A model's weights and buffers, saved so that every checked step starts from the same ones."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from speedtrap.worker.workload import tensors

# For inference a larger model keeps no copy of its parameters, which a step only reads, nor of buffers so large that
# they can only be weights. A second copy might not fit.
_LARGE_MODEL_BYTES = 2 << 30
_LARGE_BUFFER_BYTES = 32 << 20


@dataclass
class _Slot:
    owner: torch.nn.Module
    attribute: str
    tensor: Tensor
    saved: Tensor | None
    compared: bool = True

    @property
    def current(self) -> Any:
        return getattr(self.owner, self.attribute, None)


def _slots(model: torch.nn.Module) -> Iterator[tuple[str, _Slot]]:
    for prefix, module in model.named_modules():
        held = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False), *vars(module).items()]
        for attribute, value in held:
            # What has a grad_fn is derived from other weights, and rebuilt by each step.
            if isinstance(value, Tensor) and value.layout == torch.strided and value.grad_fn is None:
                yield f"{prefix}.{attribute}".lstrip("."), _Slot(module, attribute, value, None)


class State:
    def __init__(self, model: torch.nn.Module, training: bool) -> None:
        self._model = model
        self._slots = dict(_slots(model))
        self._weight_scale = 1.0
        self.nbytes = sum(slot.tensor.nbytes for _, slot in self._distinct.values())
        keep_all = training or self.nbytes <= _LARGE_MODEL_BYTES
        for _, slot in self._distinct.values():
            is_weight = isinstance(slot.tensor, torch.nn.Parameter) or slot.tensor.nbytes > _LARGE_BUFFER_BYTES
            if keep_all or not is_weight:
                slot.saved = tensors.keep(slot.tensor)

    @property
    def _distinct(self) -> dict[int, tuple[str, _Slot]]:
        """A tied weight once, under its first name."""
        return {id(slot.tensor): (name, slot) for name, slot in reversed(self._slots.items())}

    def adopt_new_tensors(self) -> bool:
        """Take in those that have appeared or changed shape. Undoing that would leave the model's own notes wrong."""
        new = {
            name: slot
            for name, slot in _slots(self._model)
            if name not in self._slots or self._slots[name].tensor.shape != slot.tensor.shape
        }
        for slot in new.values():
            # A copy, as it may be an input or an output. Not compared, as exporting drops what a model only jots down.
            slot.tensor, slot.saved, slot.compared = slot.tensor.detach().clone(), tensors.keep(slot.tensor), False
        self._slots |= new
        return bool(new)

    def shapes(self) -> list[tuple[int, ...]]:
        return sorted(tuple(slot.tensor.shape) for _, slot in self._distinct.values() if slot.tensor.requires_grad)

    def _start_of(self, slot: _Slot) -> Tensor | None:
        scaled = slot.saved is not None and self._weight_scale != 1 and slot.tensor.requires_grad
        return slot.saved * self._weight_scale if scaled and slot.saved is not None else slot.saved

    def restore(self, weight_scale: float = 1.0) -> None:
        """In place, because compiled code and CUDA graphs hold on to the tensors' addresses."""
        self._weight_scale = weight_scale
        with torch.no_grad():
            for slot in self._slots.values():
                if slot.current is not slot.tensor:
                    setattr(slot.owner, slot.attribute, slot.tensor)
                start = self._start_of(slot)
                # Comparing first spares the weights that an expanded or inference tensor cannot be written to.
                if start is not None and not tensors.identical(slot.tensor, start.to(slot.tensor.dtype)):
                    slot.tensor.copy_(start)

    def changed(self) -> dict[str, Tensor]:
        """Whatever differs from what `restore` left."""
        found = {}
        for name, slot in self._distinct.values():
            start, current = self._start_of(slot), slot.current
            if start is None or not slot.compared or not isinstance(current, Tensor):
                continue
            if not tensors.identical(current, start.to(current.dtype)):
                found[name] = current
        return found

    def start_of(self, name: str) -> Tensor | None:
        return self._start_of(self._slots[name]) if name in self._slots else None

    @contextlib.contextmanager
    def in_float64(self) -> Iterator[None]:
        """Converts in place, since many models cannot be deep-copied."""
        floating = [slot.tensor for _, slot in self._distinct.values() if slot.tensor.is_floating_point()]
        originals = [tensor.data for tensor in floating]
        default = torch.get_default_dtype()
        try:
            torch.set_default_dtype(torch.float64)
            for tensor in floating:
                tensor.data = tensor.data.double()
            yield
        finally:
            torch.set_default_dtype(default)
            for tensor, original in zip(floating, originals, strict=True):
                tensor.grad = None
                tensor.data = original
