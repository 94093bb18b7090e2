"""Which tensors share memory, and copies of tensors that keep their strides and what they share."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

# A slice of a data set is copied without all that lies before it, from a place that keeps its alignment.
_LARGEST_OFFSET_BYTES = 1 << 20
_ALIGNMENT_BYTES = 512


def storage_key(tensor: Tensor) -> tuple[torch.device, int] | None:
    """Equal for tensors in one storage. None where there is no plain memory to look at."""
    is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    if not is_plain or tensor.is_nested or tensor.is_quantized or tensor.is_neg() or not tensor.numel():
        return None
    try:
        address = tensor.untyped_storage().data_ptr()
    except RuntimeError:
        return None  # Left over from tracing, or freed by a CUDA graph.
    return (tensor.device, address) if address else None


def _extent(tensor: Tensor) -> tuple[int, int]:
    """From its first byte in the storage to beyond its last."""
    start = int(tensor.storage_offset())
    last = start + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return start * tensor.element_size(), (last + 1) * tensor.element_size()


def overlap(first: Tensor, second: Tensor) -> bool:
    """Whether a write to one could show in the other. Two chunks of one tensor do not overlap."""
    if not (key := storage_key(first)) or key != storage_key(second):
        return False
    (first_start, first_end), (second_start, second_end) = _extent(first), _extent(second)
    if first_end <= second_start or second_end <= first_start:
        return False
    size = first.element_size()
    if first_start == second_start or size != second.element_size():
        return True
    start = min(first_start, second_start)
    marks = torch.zeros((max(first_end, second_end) - start) // size, dtype=torch.bool, device="cpu")
    marks.as_strided(first.shape, first.stride(), (first_start - start) // size).fill_(True)
    return bool(marks.as_strided(second.shape, second.stride(), (second_start - start) // size).any())


def sharers(wanted: Mapping[str, Tensor], among: Mapping[str, Tensor]) -> dict[str, list[str]]:
    """For each wanted tensor, the names of the others that it overlaps."""
    by_storage: dict[object, list[str]] = {}
    for name, tensor in among.items():
        by_storage.setdefault(storage_key(tensor), []).append(name)
    return {
        name: sorted(
            other
            for other in by_storage.get(storage_key(tensor) or "none", ())
            if other != name and overlap(tensor, among[other])
        )
        for name, tensor in wanted.items()
    }


def by_storage(tensors: Iterable[Tensor]) -> list[list[Tensor]]:
    groups: dict[object, dict[int, Tensor]] = {}
    for tensor in tensors:
        groups.setdefault(storage_key(tensor) or id(tensor), {})[id(tensor)] = tensor
    return [list(group.values()) for group in groups.values()]


def copies(tensors: Iterable[Tensor], device: str | None = None, dtype: torch.dtype | None = None) -> dict[int, Tensor]:
    """Detached copies, by the id of the original. Only floating-point tensors change their dtype."""
    made: dict[int, Tensor] = {}
    for group in by_storage(tensors):
        cast = [tensor for tensor in group if tensor.is_floating_point() and dtype not in (None, tensor.dtype)]
        for own_dtype in {tensor.dtype for tensor in cast}:
            made |= _copy_together([tensor for tensor in cast if tensor.dtype == own_dtype], device, dtype)
        if rest := [tensor for tensor in group if id(tensor) not in made]:
            made |= _copy_together(rest, device, None)
    return made


def _copy_together(group: Sequence[Tensor], device: str | None, dtype: torch.dtype | None) -> dict[int, Tensor]:
    first = group[0].detach()
    fills_its_storage = storage_key(first) and first.is_contiguous() and not first.storage_offset()
    if not storage_key(first) or (len(group) == 1 and fills_its_storage and not first.is_conj()):
        return {id(group[0]): first.to(device=device, dtype=dtype, copy=True)}
    starts, ends = zip(*map(_extent, group), strict=True)
    start = min(starts) // _ALIGNMENT_BYTES * _ALIGNMENT_BYTES if min(starts) > _LARGEST_OFFSET_BYTES else 0
    memory = torch.empty(0, dtype=torch.uint8, device=first.device).set_(first.untyped_storage())[start : max(ends)]
    memory = (memory.view(first.dtype) if dtype else memory).to(device=device, dtype=dtype, copy=True)
    made = {}
    for tensor in group:
        copy = torch.empty(0, dtype=dtype or tensor.dtype, device=memory.device)
        offset = int(tensor.storage_offset()) - start // tensor.element_size()
        copy.set_(memory.untyped_storage(), offset, tensor.shape, tensor.stride())
        # Conjugation is a flag, and not in the memory.
        made[id(tensor)] = copy.conj() if tensor.is_conj() else copy
    return made
