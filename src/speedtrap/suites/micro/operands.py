"""Makes operands of several gigabytes quickly, and multiplies by them in float64 without a float64 copy."""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn

# A prime, so that no two rows of fewer than this many start at the same place in the pattern.
_PERIOD = 1_048_573
_CHUNK_ELEMENTS = 1 << 20


def noise(*shape: int, dtype: torch.dtype, device: str, deviation: float = 1.0) -> Tensor:
    """One random pattern, repeated: a CPU copies numbers many times faster than it draws them."""
    count = math.prod(shape)
    period = min(count, _PERIOD)
    if dtype.is_floating_point:
        pattern = (torch.randn(period, device=device) * deviation).to(dtype)
    else:
        pattern = torch.randint(-127, 128, (period,), dtype=dtype, device=device)
    flat = torch.empty(count, dtype=dtype, device=device)
    whole = count - count % period
    flat[:whole].view(-1, period).copy_(pattern)
    flat[whole:] = pattern[: count - whole]
    return flat.view(shape)


def weight(values: Tensor) -> nn.Parameter:
    """Held by the module, because inputs are copied for each side and for each check."""
    return nn.Parameter(values, requires_grad=False)


def rows_at_once(matrix: Tensor) -> int:
    return max(1, _CHUNK_ELEMENTS // matrix.shape[-1])


def exact_product(matrix: Tensor, vector: Tensor) -> Tensor:
    vector = vector.double()
    product = vector.new_empty(len(matrix))
    step = rows_at_once(matrix)
    for rows, part in zip(matrix.split(step), product.split(step), strict=True):
        torch.mv(rows.double(), vector, out=part)
    return product
