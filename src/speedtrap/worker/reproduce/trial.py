"""Makes a workload of a cut, so that it is judged by the same rules as the cell that it came from."""

from __future__ import annotations

import contextlib
import importlib
import pickle
import sys
import textwrap
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from speedtrap.core.graphs import Cut, CutSource, Graph, Statement
from speedtrap.core.jobs import PICKLE_PROTOCOL
from speedtrap.core.workload import Context, Inputs, Tolerance, Workload
from speedtrap.worker import devices, memory_sharing, tensors
from speedtrap.worker.accuracy.rules import Tolerances
from speedtrap.worker.reproduce.arguments import NOT_EMBEDDED, ArgumentWriter
from speedtrap.worker.reproduce.statements import function_text
from speedtrap.worker.workload import loading
from speedtrap.worker.workload.building import DTYPES
from speedtrap.worker.workload.observation import GRADIENT, OUTPUT

_LOSS = '''def loss(outputs):
    """Each element has a weight of its own, so that a gradient in the wrong place shows."""
    total = torch.zeros((), requires_grad=True)
    for value in outputs:
        if torch.is_tensor(value) and value.requires_grad and value.numel():
            weights = torch.arange(value.numel(), device=value.device).cos().reshape(value.shape)
            total = total + (value * weights).real.mean()
    return total'''


def _imports(graph: Graph, statements: list[Statement]) -> list[str]:
    return [*graph.imports, *(line for statement in statements for line in statement.imports)]


def _replay(cut: Cut, path: str) -> tuple[dict[str, Any], Tensor]:
    """Runs the whole graph in eager. Returns the cut's inputs as it finds them, and its least precise tensor."""
    graph, kept = cut.graph, set(cut.kept)
    values: dict[str, Any] = {"torch": torch, **torch.load(path, weights_only=False)}
    exec("\n".join(_imports(graph, graph.statements)), values)
    # A storage is copied once, before the cut first reads it, since later statements may write to it.
    storages: dict[object, torch.UntypedStorage] = {}
    found: dict[str, Any] = {}
    wanted = set(cut.inputs)

    def as_it_is_now(value: Any) -> Any:
        if not isinstance(value, Tensor) or not (key := memory_sharing.storage_key(value)):
            return value
        if key not in storages:
            storages[key] = value.untyped_storage().clone()
        copy = value.new_empty(0).set_(storages[key], value.storage_offset(), value.shape, value.stride())
        if isinstance(value, torch.nn.Parameter):
            return torch.nn.Parameter(copy, value.requires_grad)
        return (copy.conj() if value.is_conj() else copy).requires_grad_(value.requires_grad)

    # Saving made a leaf of each, and a leaf that requires a gradient may not be written to.
    for name in graph.inputs:
        if isinstance(value := values[name], Tensor) and value.requires_grad and graph.grad_enabled:
            values[name] = value if isinstance(value, torch.nn.Parameter) else _not_a_leaf(value)
    with torch.set_grad_enabled(graph.grad_enabled):
        for statement in graph.statements:
            if statement.name in kept:
                found |= {name: as_it_is_now(values[name]) for name in wanted.intersection(statement.reads)}
                wanted.difference_update(statement.reads)
            exec(statement.functions + statement.code, values)
            if statement.name == cut.kept[-1]:
                break
    for name, value in found.items():
        if isinstance(value, Tensor) and value.requires_grad and not tensors.identical(value, values[name]):
            found[name] = value.detach()
    dtypes = {values[name].dtype for name in (*cut.inputs, *cut.kept) if graph.is_tensor(name)}
    real = [dtype for dtype in dtypes if dtype.is_floating_point]
    coarsest = max(real, key=lambda dtype: torch.finfo(dtype).eps, default=torch.float32)
    return {name: found[name] for name in cut.inputs}, torch.zeros(1, dtype=coarsest)


class _Alias(torch.autograd.Function):
    @staticmethod
    def forward(_: Any, __: Tensor, holder: list[Tensor]) -> Tensor:
        return holder[0].detach()


def _not_a_leaf(value: Tensor) -> Tensor:
    """In the same memory."""
    with torch.enable_grad():
        result: Tensor = _Alias.apply(value, [value])
        return result


def _preamble(cut: Cut, more_imports: set[str]) -> tuple[str, list[str]]:
    """The imports and settings, and the modules among them that do not come with torch or Python."""
    graph = cut.graph
    lines = list(dict.fromkeys([*sorted(more_imports), *_imports(graph, cut.statements)]))
    needs = {top: folder for top, folder in graph.folders.items() if any(_imports_from(line, top) for line in lines)}
    # A graph from the cache would go on failing after the compiler was mended.
    uncached = graph.backend == "inductor" and not cut.cached
    settings = ["torch._inductor.config.fx_graph_cache = False"] if uncached else []
    settings += graph.settings
    configs = {f"import {line.partition('.config.')[0]}.config" for line in settings if ".config." in line}
    paths = [f"sys.path.insert(0, {folder!r})" for folder in dict.fromkeys(needs.values()) if folder]
    parts = [["import sys"] if paths else [], ["import torch", *sorted(configs)], paths, dict.fromkeys(lines), settings]
    return "\n\n".join("\n".join(part) for part in parts if part), sorted(needs)


def _imports_from(line: str, top: str) -> bool:
    return line.startswith("import ") and line.removeprefix("import ").partition(".")[0] == top


def _tuple(names: list[str]) -> str:
    return f"({names[0]},)" if len(names) == 1 else f"({', '.join(names)})"


def _definitions(cut: Cut, calls: list[dict[str, Any]], writer: ArgumentWriter) -> list[str]:
    statements = [*cut.statements, Statement("", f"return {_tuple(cut.outputs)}", ())]
    subgraphs = "".join(statement.functions for statement in statements)
    parts = [subgraphs + function_text("function", ", ".join(cut.inputs), statements)]
    for number, given in enumerate(calls, 1):
        lines = [f"torch.manual_seed({100 * cut.seed + number})", *writer.lines(given), f"return {_tuple(cut.inputs)}"]
        parts.append(f"def inputs_{number}():\n" + textwrap.indent("\n".join(lines), "    "))
    arguments = dict(cut.graph.compile_arguments)
    if cut.dynamic and not all(map(cut.graph.is_tensor, cut.inputs)):
        arguments["dynamic"] = "True"
    compile_line = f"COMPILE = dict({', '.join(f'{name}={value}' for name, value in arguments.items())})"
    calls_line = f"CALLS = [{', '.join(f'inputs_{number + 1}' for number in range(len(calls)))}]"
    return [*parts, *([_LOSS] if cut.gradients else []), f"{compile_line}\n{calls_line}"]


def build(
    context: Context, *, folder: str, device: str, tolerance: float | None, absent_gradients_matter: bool
) -> Workload:
    """Reads the folder's `cut`, and leaves its `source` there."""
    cut: Cut = pickle.loads(Path(folder, "cut").read_bytes())
    sys.path[:0] = filter(None, cut.graph.folders.values())
    if cut.workload_file:
        sys.path.insert(0, str(Path(cut.workload_file).parent))
        importlib.import_module(Path(cut.workload_file).stem)
    own_device = devices.find(device)
    amp_dtype = own_device.amp_dtype if context.dtype == "amp" else None
    generators = own_device.random_state()
    with torch.autocast(context.device, amp_dtype) if amp_dtype else contextlib.nullcontext():
        replays = [_replay(cut, cut.graph.calls[number]) for number in cut.calls]
    writer = ArgumentWriter(cut)
    definitions = _definitions(cut, [given for given, _ in replays], writer)
    preamble, needs = _preamble(cut, writer.imports)
    rules = Tolerances({}, amp_dtype or DTYPES.get(context.dtype), tolerance, "cpu", own_device.rounds_float32())
    source = CutSource(
        "\n\n\n".join([preamble, *definitions]) + "\n",
        writer.real,
        needs,
        tolerance=rules.rounding_share(OUTPUT, replays[0][1]),
        gradient_tolerance=rules.rounding_share(GRADIENT, replays[0][1]),
        autocast=f"{context.device!r}, {amp_dtype}" if amp_dtype else "",
        draws_random_numbers=not all(map(torch.equal, generators, own_device.random_state())),
    )
    Path(folder, "source").write_bytes(pickle.dumps(source, PICKLE_PROTOCOL))
    (path := Path(folder, "speedtrap_cut.py")).write_text(source.text, "utf-8")
    script = loading.import_file(path)
    setattr(script, NOT_EMBEDDED, writer.not_embedded)
    calls = [Inputs(*make()) for make in script.CALLS]
    return Workload(
        script.function,
        # From a single set the check would derive a second one, which the script does not have.
        calls if len(calls) > 1 else calls * 2,
        loss=getattr(script, "loss", None),
        optimizer=None if absent_gradients_matter else "default",
        tolerance=Tolerance(tolerance, "the workload's") if tolerance else None,
        cast=False,
        driver=lambda compile_: compile_(script.function, **{"mode": None, **script.COMPILE}),
    )
