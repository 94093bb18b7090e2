"""Workloads that compile themselves with a backend that has one fault. Any other config makes them sound."""

import itertools
import random

import numpy
import torch
from torch import nn

import speedtrap
from speedtrap import Workload


def changing(change):
    """A backend that passes the graph's outputs and inputs through `change`."""
    return lambda graph, _: lambda *inputs: change(list(graph(*inputs)), inputs)


def adding_one_if(condition):
    return changing(lambda outputs, inputs: [output + bool(condition(inputs)) for output in outputs])


adds_one = adding_one_if(lambda _: True)


def tensors_of(inputs):
    return [value for value in inputs if isinstance(value, torch.Tensor)]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)

    def forward(self, x):
        return self.linear(x).tanh()


def batch():
    return torch.randn(4, 8)


def planted(function, backend, inputs=batch, **fields):
    return Workload(torch.compile(function, backend=backend), inputs, **fields)


@speedtrap.workload
def compiled_module():
    return Workload(torch.compile(Block(), backend=adds_one, fullgraph=True), batch)


@speedtrap.workload
def compiled_blocks():
    model = nn.Sequential(Block(), Block())
    for block in model:
        block.compile(backend=adds_one)
    return Workload(model, batch)


@torch.compile(backend=adds_one)
def _decorated(x):
    return x.sin()


@speedtrap.workload
def decorated_function():
    return Workload(lambda x: _decorated(x) * 2, batch)


class CompilesOnFirstUse(Block):
    fast = None

    def forward(self, x):
        self.fast = self.fast or torch.compile(super().forward, backend=adds_one)
        return self.fast(x)

    def get_example_inputs(self):
        return (batch(),)


@speedtrap.workload
def patched_by_its_driver():
    model = nn.Sequential(Block(), Block())

    def driver(compile):
        for block in model:
            block.forward = compile(block.forward, backend=adds_one)
        return model

    return Workload(model, batch, driver=driver)


@speedtrap.workload
def sliced_input():
    backend = adding_one_if(lambda inputs: (inputs[0].stride(), inputs[0].storage_offset()) == ((16, 2), 1))
    return planted(lambda x: x.sin(), backend, lambda: torch.randn(4, 16)[:, 1::2])


@speedtrap.workload
def expanded_input():
    backend = adding_one_if(lambda inputs: inputs[0].stride(0) == 0)
    return planted(lambda x: x.sin(), backend, torch.randn(8).expand(4, 8))


@speedtrap.workload
def inputs_share_memory():
    def inputs():
        whole = batch()
        return whole, whole[2:]

    def copies_its_inputs_apart(graph, _):
        def run(whole, tail):
            return graph(whole, tail.clone())

        return run

    return planted(lambda whole, tail: whole.mul_(2).sum() + tail, copies_its_inputs_apart, inputs)


@speedtrap.workload
def input_is_a_buffer():
    model = nn.BatchNorm1d(8)
    backend = adding_one_if(lambda inputs: any(value is model.running_var for value in inputs))
    return planted(lambda x, scale: x * scale + len(model.weight), backend, lambda: (batch(), model.running_var))


@speedtrap.workload
def another_length():
    lengths = itertools.cycle([4, 4, 4, 6])
    backend = adding_one_if(lambda inputs: len(tensors_of(inputs)[0]) == 6)
    return planted(lambda x: x.sin(), backend, lambda: torch.randn(next(lengths), 8))


@speedtrap.workload
def another_scalar():
    powers = itertools.count(2)
    backend = changing(lambda outputs, _: [output.clamp(max=8) for output in outputs])
    return planted(lambda x, power: x**power, backend, lambda: (torch.full((3,), 2.0), next(powers)))


@speedtrap.workload
def returns_its_input():
    return planted(lambda x: x / 1.0, changing(lambda _, inputs: [inputs[0]]))


@speedtrap.workload
def copies_a_view():
    return planted(lambda x: x[1:], changing(lambda outputs, _: [outputs[0].clone()]))


@speedtrap.workload
def merges_two_outputs():
    return planted(lambda x: (x.sin(), x.sin()), changing(lambda outputs, _: [outputs[0]] * 2))


@speedtrap.workload
def returns_its_weight():
    model = nn.Linear(8, 8)
    return planted(lambda x: model.bias.clone(), changing(lambda _, inputs: [inputs[0].detach()]))


@speedtrap.workload
def reuses_its_output():
    buffer = batch()
    return planted(lambda x: x.sin(), changing(lambda outputs, _: [buffer.copy_(outputs[0])]))


@speedtrap.workload
def output_requires_grad():
    return planted(lambda x: x.sin(), changing(lambda outputs, _: [outputs[0].requires_grad_()]))


class _Counts(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x):
        return x * self.total.add_(1)


@speedtrap.workload
def wrong_on_the_next_call():
    return planted(_Counts(), changing(lambda outputs, inputs: [outputs[0] + (min(inputs, key=torch.numel) == 3)]))


def drawing_from_one_seed(graph, _):
    def run(*inputs):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(1337)
            return graph(*inputs)

    return run


@speedtrap.workload
def frozen_noise():
    return planted(lambda x: x + torch.rand_like(x), drawing_from_one_seed, batch())


@speedtrap.workload
def numpy_noise_and_an_offset():
    return planted(lambda x: x + torch.from_numpy(numpy.random.normal(size=(4, 8))).float(), adds_one)


class _OwnsGenerators(nn.Module):
    def __init__(self):
        super().__init__()
        self.of_torch, self.of_numpy = torch.Generator().manual_seed(1), numpy.random.default_rng()
        self.of_python = random.Random()

    @torch.compiler.disable
    def noise(self):
        return torch.rand(8, generator=self.of_torch) + self.of_numpy.random() + self.of_python.random()

    def forward(self, x):
        return (x + self.noise()).sin()


@speedtrap.workload
def owns_generators():
    return planted(_OwnsGenerators(), adds_one)


class _BuildsATable(nn.Module):
    table = None

    def forward(self, x):
        if self.table is None:
            self.table = torch.arange(8.0).cos()
        return x * self.table


@speedtrap.workload
def wrong_while_building():
    return planted(_BuildsATable(), adding_one_if(lambda inputs: len(inputs) == 1))


@speedtrap.workload
def mostly_masked():
    mask = torch.full((8,), -1e9).index_fill(0, torch.tensor([0]), 0)
    return planted(lambda x: x + mask, changing(lambda outputs, _: [outputs[0] + 0.5]))


@speedtrap.workload
def drops_a_small_update():
    steps = torch.full((2,), 1e5)
    backend = lambda graph, _: lambda *inputs: graph(*(value.clone() for value in inputs))  # noqa: E731
    return planted(lambda x: x + steps.add_(1)[0] * 0, backend)


@speedtrap.workload
def returns_a_view_of_a_dict():
    compiled = torch.compile(torch.sin, backend=adds_one)
    return Workload(lambda x: (x * 2, {"a": compiled(x)}.values()), batch)
