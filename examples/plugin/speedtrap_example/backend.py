"""A Dynamo backend: from a captured graph to something to call."""

from collections.abc import Callable
from typing import Any

import torch


def compile_graph(
    graph: torch.fx.GraphModule, example_inputs: list[Any], options: dict[str, Any]
) -> Callable[..., Any]:
    if options["drop_dead_code"]:
        graph.graph.eliminate_dead_code()
        graph.recompile()
    return graph.forward
