"""A workload's input sets: as declared, drawn again for the check, or resized."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from speedtrap.core.workload import Inputs
from speedtrap.worker.workload import tensors


def as_inputs(value: Any) -> Inputs:
    if isinstance(value, Inputs):
        return value
    if isinstance(value, Mapping):
        return Inputs(**value)
    return Inputs(*value) if isinstance(value, tuple | list) else Inputs(value)


def named(inputs: Inputs) -> dict[str, Tensor]:
    return tensors.named_tensors(inputs.args, "input") | tensors.named_tensors(inputs.kwargs, "input")


def converted(inputs: Inputs, device: str | None = None, dtype: torch.dtype | None = None) -> Inputs:
    """A copy that shares no memory with the original. Only floating-point tensors change their dtype."""

    def convert(tensor: Tensor) -> Tensor:
        copy = tensor.detach().to(device=device, dtype=dtype if tensor.is_floating_point() else None, copy=True)
        return copy.requires_grad_(tensor.requires_grad)

    return tensors.replace_tensors(inputs, convert)


def shapes(inputs: Inputs) -> str:
    """Equal for two input sets if code compiled for the one serves the other."""
    found = tensors.leaves((inputs.args, inputs.kwargs))
    return repr([(name, tuple(leaf.shape) if hasattr(leaf, "shape") else leaf) for name, leaf in found])


def same_values(first: Inputs, second: Inputs) -> bool:
    return all(map(tensors.identical, named(first).values(), named(second).values()))


def varied(inputs: Inputs) -> Inputs:
    """Other values that keep what a model may count on: sign, range, symmetry, and the set of indices."""

    def vary(tensor: Tensor) -> Tensor:
        value = tensor.detach()
        if value.is_floating_point() or value.is_complex():
            return (value * 0.75).requires_grad_(tensor.requires_grad)
        # One-dimensional integers are often offsets or lengths, whose order matters.
        return value.clone().copy_(value.roll(1, -1)) if value.dim() > 1 else value.clone()

    return tensors.replace_tensors(inputs, vary)


def batch_dimension(tensor: Tensor, batch_size: int) -> int | None:
    return next((index for index, size in enumerate(tensor.shape) if size == batch_size), None)


def resized(inputs: Inputs, batch_size: int, new_size: int) -> Inputs:
    """The batch cut short, or with its samples repeated."""

    def resize(tensor: Tensor) -> Tensor:
        value = tensor.detach()
        if (dimension := batch_dimension(value, batch_size)) is not None:
            value = torch.cat([value] * -(-new_size // batch_size), dimension).narrow(dimension, 0, new_size)
        return value.clone().requires_grad_(tensor.requires_grad)

    return tensors.replace_tensors(inputs, resize)
