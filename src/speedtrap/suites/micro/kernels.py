"""The kernels. Each has `forward`, which is timed, and `exact`, the same work in float64 a piece at a time."""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional

from speedtrap.suites.micro.operands import exact_product, noise, rows_at_once, weight


class ByWidth(nn.Module):
    """A kernel for each width, so that one cell holds them all. The choice is made when compiling."""

    def __init__(self, kernels: Mapping[int, nn.Module]) -> None:
        super().__init__()
        self.widths = tuple(kernels)
        self.kernels = nn.ModuleList(kernels.values())

    def forward(self, x: Tensor, *others: Tensor) -> Tensor:
        output: Tensor = self.kernels[self.widths.index(x.shape[-1])](x, *others)
        return output

    def exact(self, x: Tensor, *others: Tensor) -> Tensor:
        output: Tensor = self.kernels[self.widths.index(x.shape[-1])].exact(x, *others)  # type: ignore[operator]
        return output


class LayerNorm(nn.Module):
    def __init__(self, width: int, dtype: torch.dtype, device: str) -> None:
        super().__init__()
        # Not the usual ones and zeros, with which code that ignored them would pass.
        self.gain = weight(1 + noise(width, dtype=dtype, device=device, deviation=0.25))
        self.bias = weight(noise(width, dtype=dtype, device=device, deviation=0.25))

    def forward(self, x: Tensor) -> Tensor:
        # Eager on CUDA refuses weights of another dtype than the input's. Compiled, the casts join the one kernel.
        return functional.layer_norm(x, x.shape[-1:], self.gain.to(x.dtype), self.bias.to(x.dtype))

    def exact(self, x: Tensor) -> Tensor:
        # The output is as large as the input, so it is kept in float32: still 16 bits finer than what it judges.
        output = torch.empty_like(x, dtype=torch.float32)
        step = rows_at_once(x)
        for rows, part in zip(x.split(step), output.split(step), strict=True):
            part.copy_(self(rows.double()))
        return output


class _NormedLinear(nn.Module):
    def __init__(self, inputs: int, outputs: int, dtype: torch.dtype, device: str) -> None:
        super().__init__()
        self.matrix = weight(noise(outputs, inputs, dtype=dtype, device=device, deviation=inputs**-0.5))
        self.bias = weight(noise(outputs, dtype=dtype, device=device, deviation=0.25))
        self.norm = LayerNorm(outputs, dtype, device)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm.forward(functional.linear(x, self.matrix, self.bias))

    def exact(self, x: Tensor) -> Tensor:
        return self.norm.forward(exact_product(self.matrix, x) + self.bias)


class Mlp(nn.Module):
    """It has no GELU, because upstream's has none, whatever its name says."""

    def __init__(self, width: int, hidden: int, dtype: torch.dtype, device: str) -> None:
        super().__init__()
        self.up = _NormedLinear(width, hidden, dtype, device)
        self.down = _NormedLinear(hidden, width, dtype, device)

    def forward(self, x: Tensor) -> Tensor:
        return self.down.forward(self.up(x))

    def exact(self, x: Tensor) -> Tensor:
        return self.down.exact(self.up.exact(x))


class Gemv(nn.Module):
    def __init__(self, width: int, dtype: torch.dtype, device: str) -> None:
        super().__init__()
        self.matrix = weight(noise(width, width, dtype=dtype, device=device))

    def forward(self, x: Tensor) -> Tensor:
        return self.matrix.to(x.dtype) @ x

    def exact(self, x: Tensor) -> Tensor:
        return exact_product(self.matrix, x)


class GatherGemv(nn.Module):
    def __init__(self, experts: int, width: int, dtype: torch.dtype, device: str) -> None:
        super().__init__()
        self.matrices = weight(noise(experts, width, width, dtype=dtype, device=device))

    def forward(self, x: Tensor, chosen: Tensor) -> Tensor:
        return self.matrices[chosen].to(x.dtype) @ x

    def exact(self, x: Tensor, chosen: Tensor) -> Tensor:
        return torch.stack([exact_product(self.matrices[index], x) for index in chosen.tolist()])


class Attention(nn.Module):
    """Written out, so that the figure falls if the compiler stops turning it into one fused kernel."""

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        scores = query @ key.transpose(-2, -1) / math.sqrt(query.shape[-1])
        return scores.softmax(dim=-1) @ value

    def exact(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        heads = []
        for queries, keys, values in zip(query[0], key[0], value[0], strict=True):
            keys, values = keys.double(), values.double()
            heads += [self(rows.double(), keys, values) for rows in queries.split(rows_at_once(keys.mT))]
        return torch.cat(heads).view(query.shape)
