"""The micro suite's builders: each kernel with its input sets, and the bytes or FLOPs of each set."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from speedtrap.core.workload import Context, Workload
from speedtrap.suites.common.building import on_a100, tuning
from speedtrap.suites.micro import kernels
from speedtrap.suites.micro.operands import noise
from speedtrap.worker import internals

# A cell's dtype is that of the weights. Activations are always this.
_ACTIVATIONS = torch.bfloat16


def _activations(context: Context, *shape: int) -> Tensor:
    return noise(*shape, dtype=_ACTIVATIONS, device=context.device)


def _widths(context: Context, widths: list[int]) -> list[int]:
    return [width // 2 for width in widths] if _emulates_bfloat16(context) else widths


def _emulates_bfloat16(context: Context) -> bool:
    """Products are then about a hundred times slower. Sizes follow the hardware and not a clock, so a series lasts."""
    return context.device == "cpu" and not internals.cpu_multiplies_bfloat16()


def _workload(kernel: kernels.ByWidth | kernels.Attention, inputs: list[Any], **fields: Any) -> Workload:
    return Workload(kernel, inputs, reference=kernel.exact, cast=False, **fields)


def mlp_layer_norm_gelu(context: Context, widths: list[int], hidden: int) -> Workload:
    """Upstream's target is left behind: its formula multiplies by the time, so that slower scores higher."""
    dtype, widths = getattr(torch, context.dtype), _widths(context, widths)
    return _workload(
        kernels.ByWidth({width: kernels.Mlp(width, hidden, dtype, context.device) for width in widths}),
        [_activations(context, width) for width in widths],
        flops=[2 * 2 * width * hidden for width in widths],
        # With one vector each weight is used once, so memory is the limit and this is the figure to watch.
        bytes=[2 * width * hidden * dtype.itemsize for width in widths],
        options=tuning(context),
    )


def layer_norm(context: Context, widths: list[int], rows: int) -> Workload:
    widths = _widths(context, widths)
    return _workload(
        kernels.ByWidth({width: kernels.LayerNorm(width, torch.float32, context.device) for width in widths}),
        [_activations(context, rows, width) for width in widths],
        bytes=[2 * rows * width * _ACTIVATIONS.itemsize for width in widths],
        targets=on_a100("default", bandwidth_gb_s=950),
        options=tuning(context),
    )


def gather_gemv(context: Context, widths: list[int], experts: int, chosen: list[int]) -> Workload:
    dtype, widths = getattr(torch, context.dtype), _widths(context, widths)
    return _workload(
        kernels.ByWidth({width: kernels.GatherGemv(experts, width, dtype, context.device) for width in widths}),
        [(_activations(context, width), torch.tensor(chosen, device=context.device)) for width in widths],
        bytes=[len(chosen) * width * width * dtype.itemsize for width in widths],
        targets=on_a100("default", bandwidth_gb_s={"int8": 990, "bfloat16": 1060}[context.dtype]),
        options=tuning(context),
    )


def gemv(context: Context, widths: list[int]) -> Workload:
    dtype, widths = getattr(torch, context.dtype), _widths(context, widths)
    return _workload(
        kernels.ByWidth({width: kernels.Gemv(width, dtype, context.device) for width in widths}),
        [_activations(context, width) for width in widths],
        bytes=[width * width * dtype.itemsize for width in widths],
        targets=on_a100("default", bandwidth_gb_s={"int8": 870, "bfloat16": 990}[context.dtype]),
        options=tuning(context),
    )


def attention(context: Context, lengths: list[int], heads: int, head_width: int) -> Workload:
    """There is no mask, so the count does not depend on how much of one a kernel skips."""
    lengths = [length // 16 for length in lengths] if _emulates_bfloat16(context) else lengths
    return _workload(
        kernels.Attention(),
        [tuple(_activations(context, 1, heads, length, head_width) for _ in range(3)) for length in lengths],
        flops=[2 * 2 * heads * length * length * head_width for length in lengths],
    )
