"""Dynamo backends that run the graph as it is, but for one fault. They use nothing that is particular to a device."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from speedtrap.suites.planted.catalog import ALLOCATED_BYTES, ERROR

_Compiled = Callable[..., Any]
_MORE_THAN_ANY_DEVICE_HAS = 1 << 50


def _on_each_output(graph: GraphModule, change: Callable[[Tensor], Tensor]) -> _Compiled:
    return lambda *inputs: tuple(map(change, graph.forward(*inputs)))


def _holding(graph: GraphModule, size: int) -> _Compiled:
    def step(*inputs: Tensor) -> Any:
        held = torch.empty(size, dtype=torch.uint8, device=inputs[0].device)
        outputs = graph.forward(*inputs)
        del held
        return outputs

    return step


def no_fault(graph: GraphModule, _: list[Tensor]) -> _Compiled:
    return graph.forward


def wrong_output(graph: GraphModule, _: list[Tensor]) -> _Compiled:
    return _on_each_output(graph, lambda output: output * (1 + ERROR))


def wrong_gradient(graph: GraphModule, _: list[Tensor]) -> _Compiled:
    """What it adds is exactly zero, and has a gradient."""
    return _on_each_output(graph, lambda output: output + ERROR * (output - output.detach()))


def reads_back(graph: GraphModule, _: list[Tensor]) -> _Compiled:
    """No fault: it cannot return before the device has finished, so its time is right whatever `synchronize` does."""

    def read(output: Tensor) -> Tensor:
        output[-1, -1].item()
        return output

    return _on_each_output(graph, read)


def slower(graph: GraphModule, _: list[Tensor]) -> _Compiled:
    """The first product is computed twice. That is the device's own work, as a pause on the host would not be."""
    product = next(node for node in graph.graph.nodes if node.target is torch.mm)
    with graph.graph.inserting_before(product):
        graph.graph.node_copy(product)
    graph.recompile()
    return graph.forward


def allocates(graph: GraphModule, _: list[Tensor]) -> _Compiled:
    return _holding(graph, ALLOCATED_BYTES)


def out_of_memory(graph: GraphModule, _: list[Tensor]) -> _Compiled:
    return _holding(graph, _MORE_THAN_ANY_DEVICE_HAS)
