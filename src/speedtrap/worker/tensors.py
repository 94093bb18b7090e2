"""Finding, copying and counting the tensors inside whatever a workload takes and returns."""

from __future__ import annotations

import copy
import dataclasses
import gc
import numbers
import sys
from collections import deque
from collections.abc import Callable, ItemsView, Iterator, Mapping, ValuesView
from typing import Any, TypeVar

import torch
from torch import Tensor

from speedtrap.worker import host, internals

MAX_NESTING = 100
ITERATOR = "an iterator"
_T = TypeVar("_T")


def leaves(value: Any, path: str = "", parents: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Each tensor, array, number and string, with the path to it as Python would spell it."""
    if isinstance(value, Tensor | numbers.Number | str | bytes) or is_array(value):
        yield path, value
    elif id(value) not in parents:
        if len(parents) >= MAX_NESTING:
            raise ValueError(f"{path[:40]}... is nested more than {MAX_NESTING} deep")
        for step, child in _children(value):
            yield from leaves(child, path + step, (*parents, id(value)))


def types_in(value: Any, path: str = "", parents: tuple[int, ...] = ()) -> Iterator[tuple[str, str]]:
    """The type of each container and leaf, as far as a caller could depend on it."""
    if isinstance(value, Tensor):
        yield path, "a tensor" if value.layout == torch.strided else f"a tensor of {value.layout}"
    elif isinstance(value, Iterator):
        yield path, ITERATOR
    else:
        # Dynamo gives NumPy's scalars as arrays, by design.
        yield path, "a NumPy value" if is_array(value) else type(value).__name__
        if id(value) not in parents and len(parents) < MAX_NESTING and isinstance(value, Mapping | list | tuple):
            for step, child in _children(value):
                yield from types_in(child, path + step, (*parents, id(value)))


def is_array(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and isinstance(value, numpy.ndarray | numpy.generic)


def _children(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping):
        return ((f"[{key!r}]", child) for key, child in value.items())
    if isinstance(value, list | tuple | deque | ValuesView | ItemsView):
        return ((f"[{index}]", child) for index, child in enumerate(value))
    if callable(value):
        return iter(())
    if dataclasses.is_dataclass(value):
        return ((f".{field.name}", getattr(value, field.name, None)) for field in dataclasses.fields(value))
    # Of other objects, such as a key-value cache, the plain attributes are bookkeeping that a compiler may change.
    slots = (name for kind in type(value).__mro__ for name in getattr(kind, "__slots__", ()) if name[:2] != "__")
    attributes = [*getattr(value, "__dict__", {}).items(), *((name, getattr(value, name, None)) for name in slots)]
    return ((f".{name}", child) for name, child in attributes if not isinstance(child, numbers.Number | str | bytes))


def named_tensors(value: Any, path: str = "") -> dict[str, Tensor]:
    return {name: leaf for name, leaf in leaves(value, path) if isinstance(leaf, Tensor)}


def replace_tensors(value: _T, change: Callable[[Tensor], Tensor]) -> _T:
    """A copy of any structure with each tensor changed. A tensor that appears twice stays one tensor."""
    distinct = {id(tensor): tensor for tensor in named_tensors(value).values()}
    return copy.deepcopy(value, {key: change(tensor) for key, tensor in distinct.items()})


def ours(tensor: Tensor) -> Tensor:
    """Mark a tensor as our bookkeeping, which counts towards neither side's memory."""
    tensor.is_speedtrap_copy = True  # type: ignore[attr-defined]
    return tensor


def keep(tensor: Tensor) -> Tensor:
    """A dense copy on the CPU, safe from the next step: CUDA graphs overwrite what they returned."""
    tensor = tensor.detach()
    if tensor.is_nested:
        tensor = torch.cat([part.flatten() for part in tensor.unbind()])
    elif tensor.is_quantized:
        tensor = tensor.dequantize()
    elif tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    return ours(tensor.to("cpu", copy=True))


def keep_leaves(value: Any, path: str) -> dict[str, Tensor | str]:
    return {name: keep_leaf(leaf) for name, leaf in leaves(value, path)}


def keep_leaf(leaf: Any) -> Tensor | str:
    if isinstance(leaf, Tensor):
        return keep(leaf)
    if isinstance(leaf, str | bytes):
        return repr(leaf)
    try:
        return ours(torch.tensor(leaf.copy() if is_array(leaf) else leaf))
    except (TypeError, ValueError, RuntimeError, OverflowError):
        return repr(leaf)


def identical(first: Tensor, second: Tensor) -> bool:
    """Whether they hold the same values, with NaN equal to itself."""
    if first.layout != torch.strided or first.is_nested:
        first, second = keep(first), keep(second)
    if first.shape != second.shape or first.dtype != second.dtype:
        return False
    second = second.to(first.device)
    return torch.equal(first, second) or bool(((first == second) | (first.isnan() & second.isnan())).all())


def our_bytes(device_type: str) -> int:
    """What our copies hold, for a device whose own count has them in it."""
    marked = (value for value in gc.get_objects() if type(value) is Tensor and hasattr(value, "is_speedtrap_copy"))
    storages = [
        tensor.untyped_storage()
        for tensor in marked
        if tensor.device.type == device_type and tensor.layout == torch.strided and not tensor.is_nested
    ]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def live_bytes(device_type: str) -> int:
    """What the tensors alive in this process hold, apart from our copies and the compiler's stand-ins."""
    sizes: dict[int, int] = {}
    for value in gc.get_objects():
        if type(value) not in (Tensor, torch.nn.Parameter) or value.device.type != device_type:
            continue
        if value.is_mkldnn:
            # MKL asks for megabytes to pack even a small weight in, and touches little of them.
            address, size = internals.packed_memory(value)
            sizes[address] = host.resident_bytes(address, size)
        elif value.layout != torch.strided or value.is_nested:
            # Sparse weights show no storage.
            stored = value.values() if value.is_sparse_csr else value.coalesce().values() if value.is_sparse else value
            sizes[id(value)] = stored.numel() * stored.element_size()
        elif not hasattr(value, "is_speedtrap_copy"):
            try:
                sizes[value.untyped_storage().data_ptr()] = value.untyped_storage().nbytes()
            except RuntimeError:
                continue  # Left over from tracing, with no memory behind it.
    sizes.pop(0, None)
    return sum(sizes.values())
