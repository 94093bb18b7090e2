"""Writes an FX graph as lines of Python, under names that say nothing of the user's code."""

from __future__ import annotations

import ast
import inspect
import operator
import re
import sys
import sysconfig
import textwrap
from pathlib import Path
from typing import Any

import torch
from torch import fx

from speedtrap.core.graphs import Graph, Statement
from speedtrap.worker.internals import backend_calls

_PLAIN = (type(None), bool, int, float, str, torch.dtype)
_FX_GLOBALS = {"inf": "from math import inf", "nan": "from math import nan", "device": "from torch import device"}


class Unwritable(Exception):
    """A script cannot name it."""


def import_line(module: str, graph: Graph) -> str:
    """Also notes where a module that is neither torch's nor Python's comes from."""
    top = module.partition(".")[0]
    if top != "torch" and top not in sys.stdlib_module_names:
        if not (file := getattr(sys.modules.get(top), "__file__", None)):
            raise Unwritable(f"the module {module} has no file")
        place = Path(file).parent if Path(file).stem == "__init__" else Path(file).with_suffix("")
        is_installed = place.parent.name in ("site-packages", "dist-packages") or (
            str(place.parent) == sysconfig.get_path("purelib")
        )
        graph.folders[top] = "" if is_installed else str(place.parent)
    return f"import {module}"


def reference(value: Any, graph: Graph, imports: list[str]) -> str:
    """An expression for a plain value, or for anything that a module holds under a name."""
    if isinstance(value, _PLAIN):
        return f"float('{value}')" if repr(value) in ("inf", "-inf", "nan") else repr(value)
    if type(value) is dict:
        return "{" + ", ".join(f"{key!r}: {reference(item, graph, imports)}" for key, item in value.items()) + "}"
    if type(value) in (list, tuple, set):
        items = "".join(f"{reference(item, graph, imports)}, " for item in value)
        return f"{type(value).__name__}([{items.removesuffix(', ')}])"
    if inspect.ismodule(value):
        imports.append(import_line(value.__name__, graph))
        return value.__name__
    home = getattr(value, "__module__", None)
    for module in sorted(sys.modules, key=lambda name: name != home):
        for name, held in list(getattr(sys.modules[module], "__dict__", {}).items()):
            if held is value:
                imports.append(import_line(module, graph))
                return f"{module}.{name}"
    raise Unwritable(f"no module holds {getattr(value, '__qualname__', type(value).__name__)} under a name")


def _statement(node: fx.Node, names: dict[fx.Node, str], graph: Graph) -> Statement:
    """By FX's own printer, on a graph of this node alone."""
    if node.op == "call_module":
        raise Unwritable("it calls a module that Dynamo did not trace into")
    alone = fx.Graph()
    given = {read: alone.placeholder(names[read]) for read in node.all_input_nodes}
    args, kwargs = (fx.node.map_arg(part, given.__getitem__) for part in (node.args, node.kwargs))
    alone.output(alone.create_node(node.op, node.target, args, kwargs, names[node]))  # type: ignore[arg-type]
    printed = alone.python_code("self")
    [function] = [part for part in ast.parse(printed.src).body if isinstance(part, ast.FunctionDef)]
    lines = [line for line in function.body[:-1] if not ast.unparse(line).endswith(" = None")]
    if backend_calls.example(node) is None and not node.users and len(lines) > 1:
        del lines[1:]
    imports: list[str] = []
    used = {part.id for line in lines for part in ast.walk(line) if isinstance(part, ast.Name)}
    for name in sorted(used & printed.globals.keys() - {"torch"}):
        line = _FX_GLOBALS.get(name) or f"{name} = {reference(printed.globals[name], graph, imports)}"
        imports.append(line)
    unpacks = node.target is operator.getitem and not graph.is_tensor(names.get(node.args[0], ""))  # type: ignore[arg-type]
    is_arithmetic = isinstance(backend_calls.example(node), torch.SymInt | torch.SymFloat | torch.SymBool)
    code = "\n".join(map(ast.unparse, lines))
    reads = tuple(names[read] for read in node.all_input_nodes)
    return Statement(names[node], code, reads, tuple(imports), not (unpacks or is_arithmetic))


def _names(module: fx.GraphModule, prefix: str) -> dict[fx.Node, str]:
    def stem(node: fx.Node) -> str:
        if node.op in ("placeholder", "get_attr"):
            return "x"
        name = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "value")
        return re.sub(r"\W", "_", name.partition(".")[0]).strip("_") or "value"

    return {node: f"{prefix}{stem(node)}_{number}" for number, node in enumerate(module.graph.nodes, 1)}


def _attribute(module: fx.GraphModule, node: fx.Node) -> Any:
    return operator.attrgetter(str(node.target))(module)


def _subgraph(name: str, module: fx.GraphModule, graph: Graph) -> Statement:
    names = _names(module, f"{name}_")
    parts: list[Statement] = []
    for node in module.graph.nodes:
        if node.op == "get_attr" and isinstance(inner := _attribute(module, node), fx.GraphModule):
            parts.append(_subgraph(names[node], inner, graph))
        elif node.op == "get_attr":
            raise Unwritable("a subgraph holds a constant of its own")
        elif node.op == "output":
            result = repr(fx.node.map_arg(node.args[0], names.__getitem__))
            parts.append(Statement("", "return " + result.replace("'", ""), ()))
        elif node.op != "placeholder":
            parts.append(_statement(node, names, graph))
    arguments = ", ".join(names[node] for node in module.graph.nodes if node.op == "placeholder")
    functions = "".join(part.functions for part in parts) + function_text(name, arguments, parts) + "\n\n\n"
    return Statement(name, "", (), tuple(line for part in parts for line in part.imports), False, functions)


def function_text(name: str, arguments: str, statements: list[Statement]) -> str:
    body = "\n".join(statement.code for statement in statements if statement.code)
    return f"def {name}({arguments}):\n{textwrap.indent(body, '    ')}"


def describe(module: fx.GraphModule, graph: Graph) -> dict[str, Any]:
    """Fills in the graph's inputs, statements and outputs. Returns the inputs that no call passes, by name."""
    names, nodes = _names(module, ""), list(module.graph.nodes)
    constants = {names[node]: _attribute(module, node) for node in nodes if node.op == "get_attr"}
    sizes: dict[str, tuple[str, int]] = {}
    for node in nodes:
        value = constants.get(names[node], backend_calls.example(node))
        if isinstance(value, torch.Tensor) and not backend_calls.is_python_number(node):
            varying = [index for index, size in enumerate(value.shape) if isinstance(size, torch.SymInt)]
            graph.dynamic_dimensions[names[node]] = tuple(varying)
            if node.op == "placeholder":
                sizes = {str(value.shape[index]): (names[node], index) for index in varying} | sizes
    for node in nodes:
        name, value = names[node], backend_calls.example(node)
        if node.op == "output":
            graph.outputs = [names[read] for read in node.all_input_nodes]
        elif isinstance(constants.get(name), fx.GraphModule):
            graph.statements.append(_subgraph(name, constants.pop(name), graph))
        elif node.op == "placeholder" and isinstance(value, torch.SymInt) and str(value) in sizes:
            # Read from its tensor again, or the compiler would not know that the two are one.
            graph.inputs.append(f"given_{name}")
            tensor, index = sizes[str(value)]
            graph.statements.append(Statement(name, f"{name} = {tensor}.size({index})", (tensor,), is_operator=False))
        elif node.op == "placeholder":
            graph.inputs.append(name)
        elif node.target == "item" and backend_calls.is_python_number(number := node.all_input_nodes[0]):
            graph.statements.append(Statement(name, f"{name} = {names[number]}", (names[number],), is_operator=False))
        elif node.op != "get_attr":
            graph.statements.append(_statement(node, names, graph))
    graph.inputs += constants
    return constants
