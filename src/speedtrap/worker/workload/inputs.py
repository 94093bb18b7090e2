"""A workload's input sets: as declared, copied for a step, varied for the check, or resized."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from speedtrap.core.workload import Inputs
from speedtrap.worker import internals, memory_sharing, tensors

_OF_THE_MODEL = "is_speedtrap_model_state"


def as_inputs(value: Any) -> Inputs:
    if isinstance(value, Inputs):
        return value
    if isinstance(value, Mapping):
        return Inputs(**value)
    return Inputs(*value) if isinstance(value, tuple | list) else Inputs(value)


def named(inputs: Inputs) -> dict[str, Tensor]:
    return tensors.named_tensors(inputs.args, "input") | tensors.named_tensors(inputs.kwargs, "input")


def keep_sharing_with(inputs: Inputs, model: torch.nn.Module) -> None:
    """An input that lies in the model's own memory is never copied apart from it."""
    storages = set(map(memory_sharing.storage_key, [*model.parameters(), *model.buffers()])) - {None}
    for tensor in named(inputs).values():
        if memory_sharing.storage_key(tensor) in storages:
            setattr(tensor, _OF_THE_MODEL, True)


def keep_static_addresses(inputs: Inputs) -> Inputs:
    """An input that is marked as staying in one place is restored there, as the model's buffers are."""
    for tensor in filter(internals.has_static_address, named(inputs).values()):
        setattr(tensor, _OF_THE_MODEL, True)
    return inputs


def never_copied(inputs: Inputs) -> list[tuple[str, Tensor]]:
    return [(name, tensor) for name, tensor in named(inputs).items() if _is_the_models(tensor)]


def _is_the_models(tensor: Tensor, dtype: torch.dtype | None = None) -> bool:
    return hasattr(tensor, _OF_THE_MODEL) and (dtype in (None, tensor.dtype) or not tensor.is_floating_point())


def not_counted(inputs: Inputs) -> Inputs:
    """Only the timed inputs count as memory, and only once."""
    for tensor in named(inputs).values():
        if not _is_the_models(tensor):
            tensors.ours(tensor)
    return inputs


def _like(original: Tensor, values: Tensor) -> Tensor:
    """With the original's type, `requires_grad`, and marks such as those of `mark_dynamic`."""
    if type(original) is torch.nn.Parameter:
        values = torch.nn.Parameter(values, original.requires_grad)
    if type(original) in (Tensor, torch.nn.Parameter):
        marks = {name: mark for name, mark in vars(original).items() if not name.startswith("is_speedtrap")}
        vars(values).update({name: copy.copy(mark) for name, mark in marks.items()})
    return values.requires_grad_(original.requires_grad)


def converted(inputs: Inputs, device: str | None = None, dtype: torch.dtype | None = None) -> Inputs:
    """A copy in memory of its own, with the same strides, and with the same inputs sharing memory."""
    originals = {id(tensor): tensor for tensor in named(inputs).values() if not _is_the_models(tensor, dtype)}
    made = {
        key: _like(originals[key], values)
        for key, values in memory_sharing.copies(originals.values(), device, dtype).items()
    }
    for key, original in originals.items():
        base, view = made.get(id(internals.base_of(original))), made[key]
        if base is not None and base.dtype == view.dtype and memory_sharing.storage_key(view) and not view.is_conj():
            # Autograd and the compiler both treat a view of another input differently from a mere neighbour.
            with torch.set_grad_enabled(original.requires_grad):
                made[key] = _like(original, base.as_strided(view.shape, view.stride(), view.storage_offset()))
    return tensors.replace_tensors(inputs, lambda tensor: made.get(id(tensor), tensor))


def signature(inputs: Inputs) -> str:
    """Equal for two input sets if code compiled for the one serves the other."""

    def described(leaf: Any) -> object:
        if not isinstance(leaf, Tensor):
            return (leaf.shape, leaf.dtype) if getattr(leaf, "ndim", 0) else leaf
        strides = leaf.stride() if memory_sharing.storage_key(leaf) else None
        return tuple(leaf.shape), strides, leaf.dtype, leaf.requires_grad

    return repr([(name, described(leaf)) for name, leaf in tensors.leaves((inputs.args, inputs.kwargs))])


def text_of(shapes: Iterable[Sequence[int]]) -> str:
    return ", ".join(dict.fromkeys("x".join(map(str, shape)) for shape in shapes if shape))[:100]


def shapes_text(inputs: Inputs) -> str:
    return text_of(tensor.shape for tensor in named(inputs).values() if not tensor.is_nested)


def same_values(first: Inputs, second: Inputs) -> bool:
    return all(map(tensors.identical, named(first).values(), named(second).values()))


def varied(inputs: Inputs) -> Inputs:
    """Other values that keep what a model may count on: sign, range, symmetry, and the set of indices."""
    other = converted(inputs)
    for group in memory_sharing.by_storage(tensor for tensor in named(other).values() if not _is_the_models(tensor)):
        value = group[0].detach()
        if any(tensor.dtype != value.dtype for tensor in group):
            continue
        if value.is_floating_point() or value.is_complex():
            if memory_sharing.storage_key(value):
                # The whole storage at once, since its tensors may overlap each other and themselves.
                value = value.as_strided([value.untyped_storage().nbytes() // value.element_size()], [1], 0)
            value.mul_(0.75)
        # One-dimensional integers are often offsets or lengths, whose order matters.
        elif len(group) == 1 and value.dim() > 1 and memory_sharing.storage_key(value) and 0 not in value.stride():
            value.copy_(value.roll(1, -1))
    return other


def batch_dimension(tensor: Tensor, batch_size: int) -> int | None:
    return next((index for index, size in enumerate(tensor.shape) if size == batch_size), None)


def resized(inputs: Inputs, batch_size: int, new_size: int) -> Inputs:
    """The batch cut short, or with its samples repeated. Each tensor keeps the order of its dimensions in memory."""

    def resize(tensor: Tensor) -> Tensor:
        if (dimension := batch_dimension(tensor, batch_size)) is None or _is_the_models(tensor):
            return tensor
        value = torch.cat([tensor.detach()] * -(-new_size // batch_size), dimension).narrow(dimension, 0, new_size)
        if not memory_sharing.storage_key(tensor) or 0 in tensor.stride():
            return _like(tensor, value.clone())
        laid_out = torch.empty_permuted(value.shape, tensor.dim_order(), dtype=value.dtype, device=value.device)
        return _like(tensor, laid_out.copy_(value))

    return tensors.replace_tensors(inputs, resize)
