"""Healthy models, written in ways that could trip the measuring."""

import functools

import torch
from torch import nn

import speedtrap
from speedtrap import Workload


class Cache:
    def __init__(self):
        self.keys = []


def _append(x, cache):
    cache.keys.append(x.sin())
    assert len(cache.keys) == 1
    return cache.keys[0] + 1


@speedtrap.workload
def fills_an_empty_cache():
    return Workload(_append, lambda: (torch.randn(4), Cache()))


class GrowsATable(nn.Module):
    def __init__(self):
        super().__init__()
        self.length = 2
        self.register_buffer("table", torch.ones(2))

    def forward(self, x):
        if len(x) > self.length:
            self.length, self.table = len(x), torch.arange(len(x)).cos()
        return x * self.table

    def get_example_inputs(self):
        return (torch.randn(8),)


class CarriesState(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden = None

    def forward(self, x):
        self.hidden = (x if self.hidden is None else x + self.hidden).tanh()
        return self.hidden

    def get_example_inputs(self):
        return (torch.randn(8),)


@speedtrap.workload
def sparse_input():
    return Workload(lambda x, graph: x.sin(), (torch.randn(4, 4), torch.eye(4).to_sparse()))


def _scaled(factor):
    return Workload(lambda x: x * factor, torch.randn(3))


from_a_partial = speedtrap.workload(functools.partial(_scaled, 4))
