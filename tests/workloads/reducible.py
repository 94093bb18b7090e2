"""Workloads around one `tanh` or one view, for the faulty backends of `reducible_backends`."""

import torch
from torch import nn

import speedtrap

SECRET_VALUE = 1234.5


@speedtrap.workload
def network():
    layers = [nn.Linear(8, 8), nn.ReLU(inplace=True), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 4), nn.LayerNorm(4)]
    return speedtrap.Workload(nn.Sequential(*layers), lambda: torch.randn(4, 8))


@speedtrap.workload
def second_graph():
    def private_function(private_name):
        private_name = private_name.cos() * 2
        if private_name.sum() > -1000:
            return private_name.t().tanh().exp()
        return private_name

    return speedtrap.Workload(private_function, lambda: torch.randn(4, 8))


@speedtrap.workload
def second_length():
    return speedtrap.Workload(lambda x: (x / x.shape[1]).tanh() + 1, [torch.randn(2, 5), torch.randn(2, 7)])


@speedtrap.workload
def shared_inputs():
    def decay(buffer, tail):
        buffer.mul_(0.5)
        return tail.sin() + 1

    buffer = torch.randn(5, 8)
    return speedtrap.Workload(decay, (buffer, buffer[2:]))


@speedtrap.workload
def copies():
    return speedtrap.Workload(lambda x: (x.clone(), x.sin()), torch.randn(4))


@speedtrap.workload
def one_value():
    data_set = torch.tensor([SECRET_VALUE, 1, 777])
    return speedtrap.Workload(lambda x, y: torch.add(x[:2], y), (data_set, torch.randn(2)))


@speedtrap.workload
def python_state():
    counts = {"calls": 0}

    def counted(x):
        if not torch.compiler.is_compiling():
            counts["calls"] += 1
        return x + 1

    return speedtrap.Workload(counted, torch.randn(4))
