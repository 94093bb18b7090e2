"""A script of the workload's own Python code, for a fault that comes before any graph is compiled."""

from __future__ import annotations

import ast
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from speedtrap.core.cell import Cell
from speedtrap.reproduce.script import FUTURE

SIMPLE_BACKENDS = ("eager", "aot_eager")
"""They run eager's own kernels, so such a script need not tell a fault from rounding."""

_STAND_INS = {
    "Workload": "def Workload(model, inputs, loss=None, *, driver=None, **_):\n    return model, inputs, loss, driver",
    "Inputs": "def Inputs(*args, **kwargs):\n    return types.SimpleNamespace(args=args, kwargs=kwargs)",
    "Tolerance": "def Tolerance(*_, **__):\n    pass",
    "Context": "Context = types.SimpleNamespace",
}
_CHECK = '''def leaves(value, path, seen):
    """The tensors and plain values that can be reached from it."""
    if torch.is_tensor(value):
        yield path, value.detach().clone()
        if value.is_leaf and value.grad is not None:
            yield f"{{path}}.grad", value.grad.clone()
    elif isinstance(value, (int, float, str, type(None))):
        yield path, repr(value)
    elif id(value) not in seen and not isinstance(value, types.ModuleType):
        seen[id(value)] = value
        if isinstance(value, dict):
            children = {{key: child for key, child in value.items() if isinstance(key, (int, str))}}
            yield f"the keys of {{path}}", repr(list(children))
        elif isinstance(value, (list, tuple)):
            children = dict(enumerate(value))
        elif inspect.isfunction(value):
            children = inspect.getclosurevars(value).nonlocals
        elif isinstance(value, type) and value.__module__ != __name__:
            children = {{}}
        else:
            own, attributes = ("_parameters", "_buffers", "_modules"), getattr(value, "__dict__", {{}})
            children = {{key: child for key, child in attributes.items() if key[0] != "_" or key in own}}
        for key, child in children.items():
            yield from leaves(child, f"{{path}}[{{key!r}}]", seen)


def observe(compile):
    """All that eight calls return and change, in a workload built anew."""
    torch.manual_seed(0)
    random.seed(0)
    {build}
    if isinstance(model, torch.nn.Module):
        model.train({training})
    step, found = driver(compile) if driver else compile(model), {{}}
    sets = [inputs() for _ in range(8)] if callable(inputs) else inputs if isinstance(inputs, list) else [inputs]
    for number, given in enumerate((sets * 8)[:8], 1):
        args = given if isinstance(given, (tuple, list)) else () if isinstance(given, dict) else (given,)
        args = getattr(given, "args", args)
        kwargs = given if isinstance(given, dict) else getattr(given, "kwargs", {{}})
        with torch.set_grad_enabled({training}):
            output = step(*args, **kwargs){backward}
        for name, value in dict(output=output, inputs=(args, kwargs), model=model).items():
            found.update(leaves(value, f"call {{number}}: {{name}}", {{}}))
    return found


def check(actual, expected):
    for name, value in expected.items():
        other = actual.get(name, "absent")
        if torch.is_tensor(value) and torch.is_tensor(other):
            torch.testing.assert_close(other, value, equal_nan=True, msg=lambda text: f"{{name}}: {{text}}")
        else:
            assert type(other) is type(value) and other == value, f"{{name}} is {{other}}, and {{value}} in eager"


def uncompiled(function=None, **_):
    return function or uncompiled


if __name__ == "__main__":
    try:
        check(observe(uncompiled), expected := observe(uncompiled))
    except Exception:
        traceback.print_exc()
        print("Eager fails, or two runs of it differ, so nothing can be told.")
        raise SystemExit(2)
    check(observe(functools.partial(torch.compile, {arguments})), expected)
    print("Compiled and eager agree.")
'''
_BACKWARD = """
            outputs = [value for value in torch.utils._pytree.tree_leaves(output) if getattr(value, "requires_grad", 0)]
            (loss(output) if loss else sum(value.sin().mean() for value in outputs)).backward()"""


@dataclass(frozen=True)
class PythonScript:
    text: str
    needs: list[str]
    """The modules that it imports beside torch's and Python's."""


class _WithoutSpeedtrap(ast.NodeTransformer):
    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        is_ours = isinstance(node.value, ast.Name) and node.value.id == "speedtrap"
        return ast.Name(node.attr, node.ctx) if is_ours else self.generic_visit(node)

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        self.generic_visit(node)
        node.decorator_list = [mark for mark in node.decorator_list if ast.unparse(mark) != "workload"]
        return node


def _names(node: ast.AST) -> set[str]:
    return {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}


def _defines(node: ast.stmt) -> set[str]:
    """A statement such as `table.update(...)` counts for what it names, since it may change that."""
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return {node.name}
    if isinstance(node, ast.Import | ast.ImportFrom):
        return {(alias.asname or alias.name).partition(".")[0] for alias in node.names}
    if isinstance(node, ast.Assign):
        return set().union(*map(_names, node.targets))
    return set() if "__name__" in _names(node) else _names(node)


def _modules(node: ast.AST) -> set[str]:
    if isinstance(node, ast.ImportFrom):
        return {(node.module or "").partition(".")[0]}
    return {alias.name.partition(".")[0] for alias in node.names} if isinstance(node, ast.Import) else set()


def python_script(file: Path, name: str, cell: Cell, arguments: Mapping[str, object]) -> PythonScript | None:
    """Of the definitions that the workload uses. None if the file does not define it, or it is cast or moved."""
    tree = _WithoutSpeedtrap().visit(ast.parse(file.read_bytes()))
    body = [node for node in tree.body if not _modules(node) & {"speedtrap", "__future__"}]
    builders = [node for node in body if isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name == name]
    if not builders or (cell.device, cell.dtype) != ("cpu", "float32"):
        return None
    used, kept = {name}, list[ast.stmt]()
    while len(more := [node for node in body if _defines(node) & used]) > len(kept):
        kept, used = more, used.union(*map(_names, more))
    build = f"model = {name}()\n    inputs, loss, driver = model.get_example_inputs, None, None"
    if isinstance(builder := builders[-1], ast.FunctionDef):
        context = f"types.SimpleNamespace(device='cpu', dtype='float32', mode={cell.mode!r}, batch_size=None)"
        build = f"model, inputs, loss, driver = {name}({context if builder.args.args else ''})"
    training = cell.mode == "training"
    check = _CHECK.format(
        build=build,
        training=training,
        backward=_BACKWARD if training else "",
        arguments=", ".join(f"{key}={value!r}" for key, value in arguments.items()),
    )
    imports = [f"import {module}" for module in ("functools", "inspect", "random", "traceback", "types", "torch")]
    imports += [ast.unparse(node) for node in kept if _modules(node)]
    parts = ["\n".join(dict.fromkeys(imports)), *(text for stood_for, text in _STAND_INS.items() if stood_for in used)]
    parts += [ast.unparse(node) for node in kept if not _modules(node)]
    modules = {module for node in kept for part in ast.walk(node) for module in _modules(part)}
    future = FUTURE if any("__future__" in _modules(node) for node in tree.body) else ""
    return PythonScript(future + "\n\n\n".join([*parts, check]), sorted(modules - {"torch", *sys.stdlib_module_names}))
