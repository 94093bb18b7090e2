"""Imports users' files and suites' builders, and gives back a `Workload` from either form."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import inspect
import pkgutil
import sys
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from speedtrap.core.suite import Entry
from speedtrap.core.workload import Context, Workload


@functools.cache
def import_file(path: Path) -> ModuleType:
    """As `python FILE` would, it can import its neighbours; it can also import from the current folder."""
    sys.path.insert(0, str(path.parent))
    sys.path.append(str(Path.cwd()))
    # Dynamo imports a function's module by name, so the name must not be another module's.
    name = path.stem if path.stem.isidentifier() and path.stem not in sys.modules else "speedtrap_workload_file"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _is_module_class(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, torch.nn.Module) and hasattr(value, "get_example_inputs")


def _is_builder(value: Any) -> bool:
    return callable(value) and inspect.getattr_static(value, "is_speedtrap_workload", None) is True


def _only_serves_as_base(value: Any, others: Iterable[Any]) -> bool:
    """Whether a class is there to be subclassed, and cannot run by itself."""
    if not any(other is not value and isinstance(other, type) and issubclass(other, value) for other in others):
        return False
    try:
        if value.__init__ is not torch.nn.Module.__init__:
            inspect.signature(value).bind()
    except TypeError:
        return True
    return value.forward is torch.nn.Module.forward


def workload_names(path: Path) -> list[str]:
    module = import_file(path)
    public = {name: value for name, value in vars(module).items() if not name.startswith("_")}
    return [
        name
        for name, value in public.items()
        if _is_builder(value)
        or (
            _is_module_class(value)
            and not inspect.isabstract(value)
            and not _only_serves_as_base(value, public.values())
        )
    ]


def backend_names(paths: Iterable[str]) -> list[str]:
    for path in paths:
        with contextlib.suppress(Exception):  # Its cells will report it.
            import_file(Path(path))
    return list(torch.compiler.list_backends(exclude_tags=()))


def build(entry: Entry, context: Context) -> tuple[Workload, bool]:
    """The workload, and whether its builder was given the context."""
    source, _, name = entry.builder.rpartition(":")
    if Path(source).is_absolute():
        module = import_file(Path(source))
        if not hasattr(module, name):
            raise LookupError(f"{source} defines no workload {name!r}")
        builder = getattr(module, name)
    else:
        builder = pkgutil.resolve_name(entry.builder)
    if _is_module_class(builder):
        model = builder()
        return Workload(model, functools.partial(_example_inputs, model)), False
    takes_context = any(each.kind is not each.KEYWORD_ONLY for each in inspect.signature(builder).parameters.values())
    built = builder(context, **entry.arguments) if takes_context else builder(**entry.arguments)
    if not isinstance(built, Workload):
        raise TypeError(f"{name} must return a speedtrap.Workload, and returned {type(built).__name__}")
    return built, takes_context


def _example_inputs(model: Any) -> Any:
    # In this form a list is one call's arguments, not several input sets.
    inputs = model.get_example_inputs()
    return tuple(inputs) if isinstance(inputs, list) else inputs
