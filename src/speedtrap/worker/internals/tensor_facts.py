"""What a tensor does not tell in public."""

from __future__ import annotations

import torch

from speedtrap.worker.internals.access import may_move, torch_module


def version_of(tensor: torch.Tensor) -> int:
    """Grows with each write."""
    return tensor._version


def has_static_address(tensor: torch.Tensor) -> bool:
    return bool(getattr(tensor, "_dynamo_static_input_type", None))


def base_of(view: torch.Tensor) -> torch.Tensor | None:
    return getattr(view, "_base", None)


@may_move
def packed_memory(tensor: torch.Tensor) -> tuple[int, int]:
    """The address and the size of a oneDNN tensor's buffer."""
    return torch.ops.mkldnn.data_ptr(tensor), torch.ops.mkldnn._nbytes(tensor)


@may_move
def mark_dynamic(tensor: torch.Tensor, dimension: int) -> None:
    torch_module("_dynamo").maybe_mark_dynamic(tensor, dimension)


def cpu_multiplies_bfloat16() -> bool:
    """Whether oneDNN takes such products here. Otherwise torch's own loops do, a number at a time."""
    try:
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    except (AttributeError, RuntimeError):
        return False
