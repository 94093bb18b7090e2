"""Faults planted inside Inductor itself, for the compiler bisector to find."""

import os

import torch
from torch._inductor import config

import speedtrap


def _add_becomes_subtract(graph):
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.add.Tensor):
        node.target = torch.ops.aten.sub.Tensor


def _sum_of_two():
    return speedtrap.Workload(lambda x, y: x + y, (torch.randn(64), torch.randn(64)))


@speedtrap.workload
def miscompiled():
    config.post_grad_custom_post_pass = _add_becomes_subtract
    return _sum_of_two()


@speedtrap.workload
def crashing():
    config.joint_custom_pre_pass = lambda graph: os.abort()
    return _sum_of_two()


@speedtrap.workload
def sound():
    return _sum_of_two()
