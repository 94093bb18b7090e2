"""Finds the Python objects that a step could change: attributes, containers, closures and the globals that it names."""

from __future__ import annotations

import collections
import contextlib
import functools
import numbers
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from speedtrap.worker.workload import randomness

# A larger one is a vocabulary or a data set, and looking through it at every checked step would take long.
LARGEST_CONTAINER = 10_000
# A module has about fifteen. The search goes outwards, so what it leaves out is furthest from the model.
_MOST_CONTAINERS = 500_000
_PLAIN = (numbers.Number, str, bytes, type(None), torch.dtype, torch.device)
_PACKAGE_FOLDERS = ("/site-packages/", "/dist-packages/")
_WITHOUT_STATE = sys.stdlib_module_names | {"torch", "numpy"}
_MODULE_TABLES = ("_parameters", "_buffers", "_modules")

Entries = dict[Any, Any]


@dataclass
class Container:
    """Anything with entries that can be read and put back."""

    path: str
    read: Callable[[], Entries]
    write: Callable[[Entries], None]
    has_attributes: bool = False
    """Its keys are spelled `.name`, and their order means nothing."""
    start: Entries = field(init=False)

    def __post_init__(self) -> None:
        self.start = self.read()

    def path_of(self, key: Any) -> str:
        if self.has_attributes:
            return f"{self.path}.{key}".lstrip(".")
        if key is ...:
            return self.path
        return f"{self.path}[{key!r}]" if isinstance(key, (*_PLAIN, tuple)) else f"{self.path}[a {type(key).__name__}]"

    def has_changed(self) -> bool:
        now = self.read()
        return len(now) != len(self.start) or any(
            value is not old_value or (key is not old_key and key != old_key)
            for (key, value), (old_key, old_value) in zip(now.items(), self.start.items(), strict=True)
        )


def _mapping(path: str, mapping: dict[Any, Any], has_attributes: bool = False) -> Container:
    # Not through a subclass's own methods, which may forbid a change or count it.
    kind: Any = collections.OrderedDict if isinstance(mapping, collections.OrderedDict) else dict

    def write(entries: Entries) -> None:
        kind.clear(mapping)
        for key, value in entries.items():
            kind.__setitem__(mapping, key, value)

    return Container(path, lambda: dict(kind.items(mapping)), write, has_attributes)


def _collection(path: str, items: Any) -> Container:
    def write(entries: Entries) -> None:
        items.clear()
        (items.update if isinstance(items, set) else items.extend)(entries.values())

    if isinstance(items, set):
        return Container(path, lambda: {item: item for item in items}, write)
    return Container(path, lambda: dict(enumerate(items)), write)


def _array(path: str, array: Any) -> Container:
    first = array.copy()

    def read() -> Entries:
        # The same copy for as long as the values are the same, since entries are compared by identity.
        return {...: first if first.tobytes() == array.tobytes() else array.copy()}

    return Container(path, read, lambda entries: array.__setitem__(..., entries[...]))


def _attributes(path: str, places: Mapping[str, tuple[object, str]]) -> Container:
    """For what has no dictionary that is ours to write to. Each name has an owner, and its attribute there."""

    def read() -> Entries:
        entries = {}
        for name, place in places.items():
            with contextlib.suppress(AttributeError, ValueError):  # Not set yet.
                entries[name] = getattr(*place)
        return entries

    def write(entries: Entries) -> None:
        now = read()
        for name, (owner, attribute) in places.items():
            if name in entries and now.get(name) is not entries[name]:
                setattr(owner, attribute, entries[name])
            elif name in now and name not in entries:
                delattr(owner, attribute)

    return Container(path, read, write, has_attributes=True)


def _is_users(module: Any) -> bool:
    file = vars(module).get("__file__") if isinstance(module, types.ModuleType) else None
    # By name as well as by place, since torch may be a source build.
    if not isinstance(file, str) or module.__name__.partition(".")[0] in (*_WITHOUT_STATE, "speedtrap"):
        return False
    return not any(folder in file for folder in _PACKAGE_FOLDERS)


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


def _may_hold_state(kind: type) -> bool:
    """Not a logger, a lock or a piece of the compiler, which change for reasons of their own."""
    module = str(kind.__module__)
    if issubclass(kind, torch.nn.Module) or kind.__name__.endswith("Namespace") or module.startswith("torch.optim"):
        return True
    return module.partition(".")[0] not in _WITHOUT_STATE


class Reachable:
    """All that the roots lead to. Each object is named by the shortest path from the first root that has it."""

    def __init__(self, roots: Iterable[tuple[str, object]], skipped: Iterable[object] = ()) -> None:
        self.containers: list[Container] = []
        self.tensors: list[tuple[str, Tensor]] = []
        self.generators: list[tuple[str, Any]] = []
        self.paths = dict.fromkeys(map(id, skipped), "a backend")
        """By the object's id."""
        self.function_count = 0
        self._globals: set[tuple[int, str]] = set()
        for root in roots:
            waiting = collections.deque([root])
            while waiting and len(self.containers) < _MOST_CONTAINERS:
                path, value = waiting.popleft()
                if not isinstance(value, _PLAIN) and id(value) not in self.paths:
                    self.paths[id(value)] = path
                    waiting.extend(self._enter(path, value))

    def _add(self, container: Container) -> Iterator[tuple[str, object]]:
        self.containers.append(container)
        entries = container.start.items()
        return ((container.path_of(key), value) for key, value in entries if not isinstance(value, _PLAIN))

    def _enter(self, path: str, value: Any) -> Iterator[tuple[str, object]]:
        kind, numpy = type(value), sys.modules.get("numpy")
        if issubclass(kind, Tensor):
            self.tensors.append((path, value))
        elif numpy and kind is numpy.ndarray:
            if value.flags.writeable and value.size <= LARGEST_CONTAINER:
                self.containers.append(_array(path, value))
        elif randomness.is_generator(value):
            self.generators.append((path, value))
        elif issubclass(kind, dict | list | tuple | set | collections.deque):
            if len(value) <= LARGEST_CONTAINER:
                yield from self._enter_container(path, value)
        elif kind is types.FunctionType:
            yield from self._enter_function(value)
        elif kind is types.MethodType:
            yield from ((path, value.__self__), (path, value.__func__))
        elif kind is types.BuiltinMethodType and not isinstance(value.__self__, types.ModuleType):
            yield path, value.__self__
        elif kind is functools.partial:
            yield from ((path, value.func), (f"{path}.args", value.args), (f"{path}.keywords", value.keywords))
        elif issubclass(kind, type):
            yield from self._enter_class(value)
        elif _may_hold_state(kind):
            yield from self._enter_object(path, value)

    def _enter_container(self, path: str, value: Any) -> Iterator[tuple[str, object]]:
        if isinstance(value, tuple):
            return ((f"{path}[{index}]", item) for index, item in enumerate(value))
        return self._add(_mapping(path, value) if isinstance(value, dict) else _collection(path, value))

    def _enter_object(self, path: str, value: Any) -> Iterator[tuple[str, object]]:
        own = getattr(value, "__dict__", None)
        if isinstance(own, dict):
            for name in _MODULE_TABLES if isinstance(value, torch.nn.Module) else ():
                if isinstance(own.get(name), dict):
                    self.paths[id(own[name])] = path
                    yield from self._add(_mapping(path, own[name], has_attributes=True))
            yield from self._add(_mapping(path, own, has_attributes=True))
        elif slots := [name for kind in type(value).__mro__ for name in getattr(kind, "__slots__", ())]:
            yield from self._add(_attributes(path, {name: (value, name) for name in slots}))
        yield type(value).__name__, type(value)

    def _enter_class(self, kind: type) -> Iterator[tuple[str, object]]:
        if not _is_users(sys.modules.get(kind.__module__)):
            return
        places: dict[str, tuple[object, str]] = {}
        for name, member in vars(kind).items():
            if isinstance(function := getattr(member, "__func__", member), types.FunctionType):
                yield name, function
            # A descriptor gives a new object each time, which would look like a change.
            elif not name.startswith(("__", "_abc_")) and not hasattr(type(member), "__get__"):
                places[name] = kind, name
        yield from self._add(_attributes(kind.__name__, places))
        yield from ((base.__name__, base) for base in kind.__bases__)

    def _enter_function(self, function: types.FunctionType) -> Iterator[tuple[str, object]]:
        self.function_count += 1
        code = function.__code__
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        yield from self._add(_attributes("", {name: (cell, "cell_contents") for name, cell in cells}))
        if _is_users(module := sys.modules.get(function.__globals__.get("__name__", ""))):
            yield f"{function.__name__}.defaults", function.__defaults__
            yield from self._enter_globals("", module, list(_names_in(code)))

    def _enter_globals(self, path: str, module: Any, names: list[str]) -> Iterator[tuple[str, object]]:
        """Only those that the code names: the rest of its file is other workloads' business."""
        new = [name for name in names if name in vars(module) and (id(module), name) not in self._globals]
        modules = [name for name in new if isinstance(vars(module)[name], types.ModuleType)]
        self._globals |= {(id(module), name) for name in new if name not in modules}
        yield from self._add(_attributes(path, {name: (module, name) for name in new if name not in modules}))
        for name in modules:
            if _is_users(inner := vars(module)[name]):
                yield from self._enter_globals(name, inner, [other for other in names if other != name])
