"""Steps whose Python side effects differ when they are compiled, and sound ones that could be taken for such."""

import collections
import logging
import random
import time

import numpy
import torch
from torch import nn
from torch.compiler import is_compiling

import speedtrap
from speedtrap import Workload

CALLS = 0


def _count(x):
    global CALLS
    CALLS += 0 if is_compiling() else 1
    return x.sin()


@speedtrap.workload
def loses_a_global():
    return Workload(_count, torch.randn(4))


@speedtrap.workload
def loses_a_closure():
    history = []

    def step(x):
        history[:] = [x.sum() * (2 if is_compiling() else 1)]
        return x.sin()

    return Workload(step, torch.randn(4))


class _Module(nn.Module):
    def get_example_inputs(self):
        return (torch.randn(4),)


class LosesAnOrder(_Module):
    def __init__(self):
        super().__init__()
        self.recent = collections.OrderedDict(a=1, b=2)

    def forward(self, x):
        if not is_compiling():
            self.recent.move_to_end("a")
        return x.sin()


@speedtrap.workload
def loses_a_change_to_its_input():
    def step(x, seen):
        seen["calls"] += 0 if is_compiling() else 1
        return x.sin()

    return Workload(step, (torch.randn(4), {"calls": 0}))


@speedtrap.workload
def returns_a_list_for_a_tuple():
    return Workload(lambda x: [x.sin()] if is_compiling() else (x.sin(),), torch.randn(4))


@speedtrap.workload
def leaves_grad_mode_on():
    def step(x):
        torch.set_grad_enabled(is_compiling())
        return x.sin()

    return Workload(step, torch.randn(4))


@speedtrap.workload
def frozen_shuffle():
    @torch.compiler.assume_constant_result
    def order():
        return tuple(random.sample(range(6), 6))

    return Workload(lambda x: x[list(order())], torch.randn(6))


class Alternates(_Module):
    flipped = False

    def forward(self, x):
        self.flipped = not self.flipped
        return x.sin() if self.flipped else x.cos()


class NotesTheTime(_Module):
    log = logging.getLogger("model")

    @torch.compiler.disable
    def note(self):
        self.log.debug("called")
        self.last_call = time.perf_counter_ns() % 10**6

    def forward(self, x):
        self.note()
        return x.sin()


@speedtrap.workload
def keeps_state_in_a_closure():
    total, counts = torch.zeros(4), numpy.zeros(2)

    @torch.compiler.disable
    def count():
        counts[0] += 1
        return float(counts[0])

    return Workload(lambda x: total.add_(x * count()).sin(), torch.randn(4))


@speedtrap.workload
def pythons_random():
    return Workload(lambda x: x * random.randint(1, 1000), torch.randn(4))


@speedtrap.workload
def returns_chunks_and_a_weights_view():
    model = nn.Linear(6, 6)
    return Workload(lambda x: (*model(x).chunk(3, -1), model.weight.t(), x), torch.randn(4, 6))


@speedtrap.workload
def uses_cond():
    return Workload(lambda x: torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x,)), torch.randn(4))
