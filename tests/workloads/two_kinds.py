"""The smallest convolutional and transformer models that each config has something to do with."""

import torch
from torch import nn


class Convolutional(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.AdaptiveAvgPool2d(1))
        self.head = nn.Linear(16, 32)

    def forward(self, images):
        return self.head(self.net(images).flatten(1))

    def get_example_inputs(self):
        return (torch.randn(4, 3, 16, 16),)


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.to_qkv, self.out, self.norm = nn.Linear(32, 96), nn.Linear(32, 32), nn.LayerNorm(32)

    def forward(self, x):
        query, key, value = self.to_qkv(self.norm(x)).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(query, key, value)
        return x + self.out(attended.transpose(1, 2).flatten(2))

    def get_example_inputs(self):
        return (torch.randn(4, 24, 32),)
