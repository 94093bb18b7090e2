"""The smoke suite's models. B is the batch size, T the tokens and D the width."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional

from speedtrap.core.workload import Context, Workload

_CLASSES = 10


def _feed_forward(width: int, hidden: int) -> nn.Module:
    return nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width))


def _image_classifier(model: nn.Module, context: Context) -> Workload:
    return Workload(model, lambda: torch.randn(context.batch_size or 1, 3, 32, 32))


class MlpMixer(nn.Module):
    """One block of Tolstikhin et al. (2021), on 32 × 32 images."""

    def __init__(self, width: int = 128, patch: int = 4) -> None:
        super().__init__()
        self.embed = nn.Conv2d(3, width, patch, stride=patch)
        self.token_norm = nn.LayerNorm(width)
        self.mix_tokens = _feed_forward((32 // patch) ** 2, width)
        self.mix_channels = nn.Sequential(nn.LayerNorm(width), _feed_forward(width, 4 * width))
        self.head = nn.Linear(width, _CLASSES)

    def forward(self, images: Tensor) -> Tensor:
        x = self.embed(images).flatten(2).mT  # [B, T, D]
        x = x + self.mix_tokens(self.token_norm(x).mT).mT
        x = x + self.mix_channels(x)
        logits: Tensor = self.head(x.mean(dim=1))
        return logits


def _convolution(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs))


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.first = _convolution(inputs, outputs, 3, stride)
        self.second = _convolution(outputs, outputs, 3)
        self.shortcut = _convolution(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return functional.relu(self.second(functional.relu(self.first(x))) + self.shortcut(x))


class Gpt(nn.Module):
    """One decoder block in the manner of GPT-2."""

    def __init__(self, vocabulary: int, length: int, width: int = 192, heads: int = 6) -> None:
        super().__init__()
        self.heads = heads
        self.embed = nn.Embedding(vocabulary, width)
        self.positions = nn.Parameter(torch.randn(length, width) * 0.02)
        self.to_qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.project = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(nn.LayerNorm(width), _feed_forward(width, 4 * width))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, vocabulary, bias=False))

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embed(tokens) + self.positions  # [B, T, D]
        query, key, value = self.to_qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.project(attended.transpose(1, 2).flatten(2))
        logits: Tensor = self.head(x + self.feed_forward(x))
        return logits


def mlp_mixer(context: Context) -> Workload:
    return _image_classifier(MlpMixer(), context)


def resnet8(context: Context) -> Workload:
    """The smallest CIFAR-10 network of He et al. (2016)."""
    stem = [_convolution(3, 16, 3), nn.ReLU()]
    stages = [Residual(16, 16), Residual(16, 32), Residual(32, 64)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, _CLASSES)]
    return _image_classifier(nn.Sequential(*stem, *stages, *head), context)


def gpt(context: Context) -> Workload:
    vocabulary, length = 1024, 128
    return Workload(Gpt(vocabulary, length), lambda: torch.randint(vocabulary, (context.batch_size or 1, length)))
