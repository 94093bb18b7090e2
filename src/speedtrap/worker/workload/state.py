"""A workload's weights, buffers and Python state, saved so that a checked step can start from the same ones."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from speedtrap.worker import memory_sharing, tensors
from speedtrap.worker.workload import randomness
from speedtrap.worker.workload.python_state import Container, Reachable

# For inference a larger model keeps no copy of its parameters, which a step only reads, nor of buffers so large that
# they can only be weights. A second copy might not fit.
_LARGE_MODEL_BYTES = 2 << 30
_LARGE_BUFFER_BYTES = 32 << 20
# The compiler leaves notes of its own on modules.
_COMPILERS_NOTES = ("dynamo", "_is_torch_compile")


@dataclass
class Changes:
    """What a step changed, by the path to it. The tensors in `now` are the live ones."""

    now: dict[str, Any] = field(default_factory=dict)
    before: dict[str, Any] = field(default_factory=dict)

    def add_entries(self, reachable: Reachable) -> None:
        """Those that were set, added or removed."""
        for container in filter(Container.has_changed, reachable.containers):
            now, start = container.read(), container.start
            for key in {**start, **now}:
                path = container.path_of(key)
                is_same = key in now and key in start and now[key] is start[key]
                if not is_same and not any(note in str(key) for note in _COMPILERS_NOTES):
                    self.now |= _described(now[key], path, reachable) if key in now else {path: "removed"}
                    self.before = (_described(start[key], path, reachable) if key in start else {}) | self.before
            kept = [[key for key in keys if key in now and key in start] for keys in (now, start)]
            if not container.has_attributes and kept[0] != kept[1]:
                order, old_order = (", ".join(str(key) for key in keys) for keys in kept)
                self.now[f"{container.path}.keys()"], self.before[f"{container.path}.keys()"] = order, old_order


def _described(value: Any, path: str, reachable: Reachable) -> dict[str, Any]:
    is_known = id(value) in reachable.paths and not isinstance(value, Tensor | list | tuple | dict | set)
    if not is_known and (found := dict(tensors.leaves(value, path))):
        return found
    if callable(value) and not isinstance(value, torch.nn.Module):
        return {path: "a function"}
    return {path: reachable.paths[id(value)] if is_known else "None" if value is None else type(value).__name__}


@dataclass
class _Saved:
    name: str
    tensor: Tensor
    copy: Tensor | None


class SavedState:
    def __init__(
        self, roots: Iterable[tuple[str, object]], copy_everything: bool, skipped: Iterable[object] = ()
    ) -> None:
        self._roots, self._skipped = list(roots), skipped
        self._copy_everything = copy_everything
        self._saved: dict[int, _Saved] = {}
        self._weight_scale = 1.0
        self.unbuilt: SavedState | None = None
        """As it was before a first step built tensors of its own, if one did."""
        self._scan()

    def _scan(self) -> None:
        """Python objects are taken as they are now. A tensor that was known keeps its first values."""
        self._reachable = Reachable(self._roots, self._skipped)
        # What has a grad_fn is derived from other weights, and rebuilt by each step.
        found = [
            (name, tensor)
            for name, tensor in self._reachable.tensors
            if tensor.layout == torch.strided and not tensor.is_nested and not tensor.is_meta and not tensor.grad_fn
        ]
        self.nbytes = sum(tensor.nbytes for _, tensor in found)
        known, self._saved = self._saved, {}
        for name, tensor in found:
            saved = known.get(id(tensor))
            if not saved or (saved.copy is not None and saved.copy.shape != tensor.shape):
                is_weight = isinstance(tensor, torch.nn.Parameter) or tensor.nbytes > _LARGE_BUFFER_BYTES
                is_copied = self._copy_everything or self.nbytes <= _LARGE_MODEL_BYTES or not is_weight
                saved = _Saved(name, tensor, tensors.keep(tensor) if is_copied else None)
            self._saved[id(tensor)] = saved
        self._generator_states = [randomness.state_of(generator) for _, generator in self.generators]

    @property
    def generators(self) -> list[tuple[str, Any]]:
        return self._reachable.generators

    def named_tensors(self) -> dict[str, Tensor]:
        return {saved.name: saved.tensor for saved in self._saved.values()}

    def add_root(self, name: str, root: object) -> None:
        """Call it on a restored state. What has been patched into the model since then stays."""
        self._roots.append((name, root))
        self._scan()

    def adopt_what_was_built(self) -> bool:
        """A first step may build tables, caches and hooks. If it did, later steps start from what it left."""
        before, after = self._reachable, Reachable(self._roots, self._skipped)
        shapes = {name: tensor.shape for name, tensor in before.tensors}
        has_new_tensors = any(shapes.get(name) != tensor.shape for name, tensor in after.tensors)
        if has_new_tensors:
            self.unbuilt = copy.copy(self)
        if has_new_tensors or after.function_count > before.function_count:
            self._scan()
            return True
        return False

    def _start_of(self, saved: _Saved) -> Tensor | None:
        if saved.copy is None or self._weight_scale == 1 or not saved.tensor.requires_grad:
            return saved.copy
        return saved.copy * self._weight_scale

    def _changed_tensors(self) -> Iterator[tuple[_Saved, Tensor]]:
        for saved in self._saved.values():
            start = self._start_of(saved)
            if start is not None and not tensors.identical(saved.tensor, start.to(saved.tensor.dtype)):
                yield saved, start

    def restore(self, weight_scale: float = 1.0, generators: bool = True) -> None:
        """In place, because compiled code and CUDA graphs hold on to the tensors' addresses."""
        self._weight_scale = weight_scale
        for container in filter(Container.has_changed, self._reachable.containers):
            container.write(container.start)
        for saved, start in self._changed_tensors():
            with torch.inference_mode() if saved.tensor.is_inference() else torch.no_grad():
                if saved.tensor.shape != start.shape:
                    saved.tensor.data = start.to(saved.tensor, copy=True)
                # An expanded tensor cannot be written to, so it has changed through another.
                elif 0 not in saved.tensor.stride():
                    saved.tensor.copy_(start)
        for (_, generator), state in zip(self.generators, self._generator_states, strict=True):
            if generators:
                randomness.set_state(generator, state)

    def changes(self) -> Changes:
        """Whatever differs from what `restore` left."""
        changes = Changes()
        for saved, start in self._changed_tensors():
            changes.now[saved.name], changes.before[saved.name] = saved.tensor, start
        changes.add_entries(self._reachable)
        return changes

    @contextlib.contextmanager
    def in_float64(self) -> Iterator[None]:
        """Converts in place, since many models cannot be deep-copied."""
        floating = [saved.tensor for saved in self._saved.values() if saved.tensor.is_floating_point()]
        originals = [tensor.data for tensor in floating]
        default = torch.get_default_dtype()
        try:
            torch.set_default_dtype(torch.float64)
            wide = memory_sharing.copies(floating, dtype=torch.float64)
            for tensor in floating:
                tensor.data = wide[id(tensor)]
            yield
        finally:
            torch.set_default_dtype(default)
            for tensor, original in zip(floating, originals, strict=True):
                tensor.grad = None
                tensor.data = original
