"""ResNet-18, with a fault planted in Inductor's handling of one of its twenty convolutions."""

import torch
import torchvision
from torch._inductor import config

import speedtrap


def swap_kernel_axes(graph):
    """Of the one convolution from 128 channels to 256 with a 3 by 3 kernel."""
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.convolution.default):
        weight = node.args[1]
        if tuple(weight.meta["val"].shape) == (256, 128, 3, 3):
            with graph.inserting_before(node):
                node.update_arg(1, graph.call_function(torch.ops.aten.permute.default, (weight, [0, 1, 3, 2])))


@speedtrap.workload
def resnet18():
    config.post_grad_custom_pre_pass = swap_kernel_axes
    return speedtrap.Workload(torchvision.models.resnet18(), lambda: torch.randn(2, 3, 224, 224))
