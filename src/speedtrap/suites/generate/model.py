"""Llama (Touvron et al., 2023) and Mixtral (Jiang et al., 2024) for one sequence, with a static key-value cache.

T is the tokens given at once, S the cache's length, D the width and A the active experts. Weights start empty.
"""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional

from speedtrap.suites.generate.catalog import Architecture

ACTIVATIONS = torch.bfloat16


def _empty(*shape: int, dtype: torch.dtype = ACTIVATIONS) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, dtype=dtype), requires_grad=False)


class Linear(nn.Module):
    """In int8, only the weights are: they are cast up, and each output has a scale. With `experts`, a stack of them."""

    def __init__(self, inputs: int, outputs: int, dtype: torch.dtype, experts: int = 0) -> None:
        super().__init__()
        rows = (experts, outputs) if experts else (outputs,)
        self.weight = _empty(*rows, inputs, dtype=dtype)
        self.scale = None if dtype.is_floating_point else _empty(*rows)

    def forward(self, x: Tensor, chosen: Tensor | None = None) -> Tensor:
        if chosen is None:
            y = functional.linear(x, self.weight.to(x.dtype))
            return y if self.scale is None else y * self.scale
        y = torch.einsum("btai,btaoi->btao", x, self.weight[chosen].to(x.dtype))
        return y if self.scale is None else y * self.scale[chosen]


class RmsNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gain = _empty(width)

    def forward(self, x: Tensor) -> Tensor:
        wide = x.float()
        return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-5)).to(x.dtype) * self.gain


def _rotate(x: Tensor, turns: Tensor) -> Tensor:
    first, second = x.float().chunk(2, dim=-1)
    cos, sin = turns.unbind(1)
    return torch.cat([first * cos - second * sin, first * sin + second * cos], dim=-1).to(x.dtype)


class CachedAttention(nn.Module):
    keys: Tensor
    values: Tensor

    def __init__(self, shape: Architecture, length: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.head_counts, self.head_width = [shape.heads, shape.kv_heads, shape.kv_heads], shape.head_width
        self.to_qkv = Linear(shape.width, sum(self.head_counts) * shape.head_width, dtype)
        self.out = Linear(shape.width, shape.width, dtype)
        # Buffers, because CUDA graphs take their addresses to be fixed, and refuse to write to any other input.
        for name in ("keys", "values"):
            self.register_buffer(name, torch.zeros(1, shape.kv_heads, length, shape.head_width, dtype=ACTIVATIONS))

    def forward(self, x: Tensor, positions: Tensor, turns: Tensor, visible: Tensor) -> Tensor:
        heads = self.to_qkv(x).unflatten(-1, (-1, self.head_width)).transpose(1, 2)  # [1, heads, T, head width]
        query, key, value = heads.split(self.head_counts, dim=1)
        self.keys[:, :, positions] = _rotate(key, turns)
        self.values[:, :, positions] = value
        # Written out, since for one token Inductor's own code beats a fused kernel. The query heads that share a key
        # head become rows of one product, which spares a copy of the cache.
        grouped = _rotate(query, turns).reshape(1, key.shape[1], -1, self.head_width)
        scores = (grouped @ self.keys.mT).unflatten(2, (-1, x.shape[1])).float()  # [1, key heads, group, T, S]
        shares = torch.where(visible, scores * self.head_width**-0.5, -torch.inf).softmax(dim=-1)
        attended = (shares.to(x.dtype).flatten(2, 3) @ self.values).reshape(query.shape)
        return self.out.forward(attended.transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self, shape: Architecture, dtype: torch.dtype) -> None:
        super().__init__()
        self.gate = Linear(shape.width, shape.hidden, dtype, shape.experts)
        self.up = Linear(shape.width, shape.hidden, dtype, shape.experts)
        self.out = Linear(shape.hidden, shape.width, dtype, shape.experts)

    def forward(self, x: Tensor, chosen: Tensor | None = None) -> Tensor:
        return self.out.forward(functional.silu(self.gate(x, chosen)) * self.up(x, chosen), chosen)


class Mixture(nn.Module):
    def __init__(self, shape: Architecture, dtype: torch.dtype) -> None:
        super().__init__()
        self.active = shape.active_experts
        self.router = _empty(shape.experts, shape.width)
        self.experts = FeedForward(shape, dtype)

    def forward(self, x: Tensor) -> Tensor:
        scores, chosen = functional.linear(x, self.router).topk(self.active)  # [1, T, A]
        answers = self.experts.forward(x.unsqueeze(2).expand(-1, -1, self.active, -1), chosen)  # [1, T, A, D]
        return torch.sum(answers * scores.softmax(dim=-1).unsqueeze(-1), dim=2)


class Layer(nn.Module):
    def __init__(self, shape: Architecture, length: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.attention_norm, self.feed_forward_norm = RmsNorm(shape.width), RmsNorm(shape.width)
        self.attention = CachedAttention(shape, length, dtype)
        self.feed_forward = Mixture(shape, dtype) if shape.experts else FeedForward(shape, dtype)

    def forward(self, x: Tensor, positions: Tensor, turns: Tensor, visible: Tensor) -> Tensor:
        x = x + self.attention.forward(self.attention_norm(x), positions, turns, visible)
        return x + self.feed_forward.forward(self.feed_forward_norm(x))


class Transformer(nn.Module):
    turns: Tensor

    def __init__(self, shape: Architecture, length: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.shape, self.length = shape, length
        self.embedding = _empty(shape.vocabulary, shape.width)
        self.blocks = nn.ModuleList(Layer(shape, length, dtype) for _ in range(shape.layers))
        self.norm = RmsNorm(shape.width)
        self.head = Linear(shape.width, shape.vocabulary, dtype)
        frequencies = shape.rotary_base ** (-torch.arange(0, shape.head_width, 2) / shape.head_width)
        angles = torch.arange(length).unsqueeze(1) * frequencies
        self.register_buffer("turns", torch.stack([angles.cos(), angles.sin()], dim=1))  # [S, 2, head width / 2]

    def forward(self, tokens: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Adds the tokens, [1, T], to the cache. Returns the likeliest next token, [1, 1], and its step's logits."""
        x = functional.embedding(tokens, self.embedding)  # [1, T, D]
        turns = self.turns[positions]
        visible = torch.arange(self.length, device=positions.device) <= positions.unsqueeze(1)  # [T, S]
        for block in self.blocks:
            x = block(x, positions, turns, visible)
        logits = self.head(self.norm(x[:, -1:]))
        return logits.argmax(dim=-1), logits

    def caches(self) -> list[Tensor]:
        return [
            cache for part in self.modules() if isinstance(part, CachedAttention) for cache in (part.keys, part.values)
        ]

    def bytes_per_token(self) -> int:
        """The weights that one token reads: not the embedding, the cache or the idle experts."""
        experts = sum(weight.nbytes for name, weight in self.named_parameters() if ".experts." in name)
        idle = experts - experts * self.shape.active_experts // max(self.shape.experts, 1)
        return sum(weight.nbytes for weight in self.parameters()) - self.embedding.nbytes - idle
