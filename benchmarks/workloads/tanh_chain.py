"""Six tanh in a row, which Inductor fuses into one kernel. torch 2.7 made it slower on the CPU."""

import torch

import speedtrap


def chain(x):
    for _ in range(6):
        x = torch.tanh(x * 1.5)
    return x


@speedtrap.workload
def tanh_chain():
    return speedtrap.Workload(chain, torch.randn(1 << 20))
