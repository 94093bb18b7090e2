"""A step of equal matrix products and nothing else, so that one more product is a known share of its time."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from speedtrap.core.workload import Context, Workload
from speedtrap.suites.planted.catalog import PRODUCTS

# A product must take far longer than its launch: about half a millisecond, on one core or on a recent GPU.
_CPU_WIDTH, _ACCELERATOR_WIDTH = 256, 2048


class LayerChain(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(width, width) * width**-0.5)

    def forward(self, x: Tensor) -> Tensor:
        for _ in range(PRODUCTS):
            x = torch.mm(x, self.weight)
        return x


def chain(context: Context) -> Workload:
    width = _CPU_WIDTH if context.device == "cpu" else _ACCELERATOR_WIDTH
    return Workload(LayerChain(width), lambda: torch.randn(width, width), optimizer=None)
