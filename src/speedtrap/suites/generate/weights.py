"""Random weights with no near-ties, so that rounding changes neither a token nor the choice of an expert.

With wholly random weights the two best logits are often a rounding apart, and a right compile would take another path
from there. So each choice is given a clear winner:

- The head's row for token t + 1 is the embedding of token t. About half of the residual stream is still that
  embedding, so this logit is about √(width / 2), where the others are about 1.
- Routers read the first channels, where the embedding ranks the experts in wide steps and no layer writes.

All else is random, and shows in the logits.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from speedtrap.suites.generate.model import Linear, Mixture, RmsNorm, Transformer

_LARGEST = 127
# Of integers drawn evenly from -127 to 127.
_DEVIATION = 73.6
# Gives attention scores a deviation of 2. Flatter attention would average away a wrong position or a lost key.
_QKV_GAIN = math.sqrt(2)


def _integers(like: Tensor) -> Tensor:
    return torch.randint(-_LARGEST, _LARGEST + 1, like.shape, dtype=torch.int8, device=like.device)


def _fill(linear: Linear, integers: Tensor, gain: float = 1.0, silent_outputs: int = 0) -> None:
    """So that inputs of size 1 give outputs of about the size `gain`."""
    scale = torch.empty(integers.shape[:-1], device=integers.device).uniform_(0.8, 1.2)
    scale *= gain / _DEVIATION / math.sqrt(integers.shape[-1])
    scale[..., :silent_outputs] = 0
    linear.weight.copy_(integers)
    if linear.scale is None:
        linear.weight.mul_(scale.unsqueeze(-1))
    else:
        linear.scale.copy_(scale)


def draw(model: Transformer) -> None:
    shape, device = model.shape, model.embedding.device
    embedding = _integers(model.embedding)
    ranks = torch.rand(shape.vocabulary, shape.experts, device=device).argsort(dim=1)
    embedding[:, : shape.experts] = torch.linspace(-_LARGEST, _LARGEST, shape.experts, device=device)[ranks]
    model.embedding.copy_(embedding).div_(_DEVIATION)
    _fill(model.head, embedding.roll(1, dims=0))
    for name, part in model.named_modules():
        if isinstance(part, RmsNorm):
            part.gain.uniform_(0.9, 1.1)
        elif isinstance(part, Mixture):
            part.router.copy_(torch.eye(shape.experts, shape.width)[torch.randperm(shape.experts)])
        elif isinstance(part, Linear) and name.endswith(".out"):
            # At any depth, all the layers together add about as much as the embedding holds.
            _fill(part, _integers(part.weight), shape.layers**-0.5, silent_outputs=shape.experts)
        elif isinstance(part, Linear) and part is not model.head:
            _fill(part, _integers(part.weight), _QKV_GAIN if name.endswith(".to_qkv") else 1.0)
