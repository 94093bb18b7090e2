"""Backends with one planted fault each, and a small network to plant them in."""

import torch
from torch import nn
from torch._dynamo import register_backend
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func

import speedtrap


def _unchanged(graph, _):
    return make_boxed_func(graph.forward)


def _first_gradient_too_large(graph, _):
    def backward(*arguments):
        gradients = list(graph(*arguments))
        gradients[0] = gradients[0] * 1.1
        return gradients

    return make_boxed_func(backward)


register_backend(aot_autograd(fw_compiler=_unchanged, bw_compiler=_first_gradient_too_large), name="bad_backward")


@register_backend
def remembers_its_first_answer(graph, _):
    answers = []

    def run(*arguments):
        answers[:] = answers or [graph(*arguments)]
        return answers[0]

    return run


@register_backend
def goes_wrong_later(graph, _):
    calls = []

    def run(*arguments):
        calls.append(None)
        return [output + (len(calls) > 5) for output in graph(*arguments)]

    return run


@register_backend
def skips_the_optimizer(graph, _):
    if any("addcdiv" in str(node.target) for node in graph.graph.nodes):
        return lambda *arguments: ()
    return graph.forward


@speedtrap.workload
def network():
    # It ends in a normalisation, under which a plain mean as the loss would leave every gradient zero.
    model = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32), nn.LayerNorm(32))
    return speedtrap.Workload(model, torch.ones(16, 32).cumsum(0).sin(), optimizer=torch.optim.Adam)


@speedtrap.workload
def dropout():
    return speedtrap.Workload(nn.Sequential(nn.Linear(32, 32), nn.Dropout(0.5)), lambda: torch.randn(16, 32))


@speedtrap.workload
def method():
    return speedtrap.Workload(nn.Sequential(nn.Linear(8, 8), nn.Tanh()).forward, torch.randn(4, 8))


@speedtrap.workload
def masked_closure():
    linear = nn.Linear(8, 8)
    return speedtrap.Workload(lambda x: linear(x).masked_fill(x > 1, -torch.inf).log_softmax(-1), torch.randn(16, 8))
