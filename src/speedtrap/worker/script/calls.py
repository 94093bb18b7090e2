"""The places where a script compiles, and a few of their calls, kept with all that it takes to make them again."""

from __future__ import annotations

import collections
import dataclasses
import functools
import numbers
import time
import traceback
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from speedtrap.core.diagnostics import short_path
from speedtrap.core.workload import Inputs
from speedtrap.worker import internals, tensors
from speedtrap.worker.phases import describe_error
from speedtrap.worker.workload import inputs
from speedtrap.worker.workload.prepared import module_behind
from speedtrap.worker.workload.state import SavedState

# Beside each call that compiled: a second of the same shapes, and some that its dynamic code served.
_MOST_OTHER_CALLS = 3
# Blocks that share their code are each recorded so often before we stop expecting them to compile.
_MOST_TRIES = 3
# A step's shapes are read at every call, so only so far into a list or a dict.
_MOST_ITEMS_READ = 16
_PLAIN = (numbers.Number, str, bytes, type(None), torch.dtype, torch.device)

Shapes = tuple[tuple[int, ...], ...]


def shapes_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Shapes:
    found: list[tuple[int, ...]] = []
    for value in (*args, *kwargs.values()):
        if isinstance(value, Tensor):
            found.append((value.numel(),) if value.is_nested else value.shape)
        elif isinstance(value, (list, tuple, Mapping)) and len(value) <= _MOST_ITEMS_READ:
            found += shapes_of(tuple(value.values() if isinstance(value, Mapping) else value), {})
        elif hasattr(type(value), "__dataclass_fields__"):
            found += shapes_of((), getattr(value, "__dict__", {}))
    return tuple(found)


def _is_data(value: Any, depth: int = 0) -> bool:
    """Whether a copy serves as well. Compiled code knows a model, a cache or a static buffer by its identity."""
    if isinstance(value, Tensor):
        return not isinstance(value, torch.nn.Parameter) and not internals.has_static_address(value)
    if isinstance(value, _PLAIN) or tensors.is_array(value):
        return True
    if dataclasses.is_dataclass(value) and not isinstance(value, Mapping | torch.nn.Module | type):
        value = [getattr(value, part.name, None) for part in dataclasses.fields(value)]
    if not isinstance(value, list | tuple | Mapping) or depth == tensors.MAX_NESTING:
        return False
    return all(_is_data(item, depth + 1) for item in (value.values() if isinstance(value, Mapping) else value))


def _place_of_caller() -> str:
    """Of `torch.compile`, without the folders of this machine."""
    for frame, line in traceback.walk_stack(None):
        if frame.f_globals.get("__name__", "").partition(".")[0] not in ("torch", "speedtrap", "copy"):
            return f"{short_path(frame.f_code.co_filename)}:{line}"
    return "an unknown place"


class CallSite:
    """One compiled function or module."""

    def __init__(self, function: Callable[..., Any], compiled: Callable[..., Any], arguments: str) -> None:
        self.function, self.compiled, self.arguments = function, compiled, arguments
        owner = getattr(function, "__self__", None) or getattr(function, "__wrapped__", function)
        self.name = f"{getattr(owner, '__qualname__', type(owner).__name__)} (compiled at {_place_of_caller()})"
        self.steps_optimizer = False
        self.groups: dict[Hashable, list[RecordedCall]] = {}
        """The calls that one check can cover: made in the same modes, on the same objects."""
        self.unrecorded = ""
        """Why a call could not be kept."""
        self._recorded: collections.Counter[Hashable] = collections.Counter()
        self._tries_left = _MOST_TRIES

    def wants(self, shapes: Shapes) -> bool:
        return self._tries_left > 0 and self._recorded[shapes, torch.is_grad_enabled()] < 2

    def record(self, args: tuple[Any, ...], kwargs: dict[str, Any], device: str) -> RecordedCall | None:
        self._recorded[shapes_of(args, kwargs), torch.is_grad_enabled()] += 1
        try:
            return RecordedCall(self, args, kwargs, device)
        except Exception as error:
            traceback.print_exc()
            self.unrecorded, self._tries_left = describe_error(error), 0
            return None

    def keeps(self, call: RecordedCall, has_compiled: bool) -> bool:
        group = self.groups.get(call.key, [])
        if has_compiled:
            self._tries_left = _MOST_TRIES
        elif not 0 < len(group) <= _MOST_OTHER_CALLS:
            self._tries_left -= 1
            return False
        self.groups[call.key] = [*group, call]
        return True


@dataclass(frozen=True)
class Modes:
    grad: bool
    inference: bool
    autocast: torch.dtype | None
    training: tuple[bool, ...] = field(repr=False)
    """Of each module."""


class RecordedCall:
    """Made just before the call, if it can be foreseen."""

    def __init__(self, site: CallSite, args: tuple[Any, ...], kwargs: dict[str, Any], device: str) -> None:
        given: dict[int | str, Any] = {**dict(enumerate(args)), **kwargs}  # type: ignore[dict-item]
        self.objects = {place: value for place, value in given.items() if not _is_data(value)}
        """The arguments that are passed again as they are. In `inputs`, None holds their places."""
        data = Inputs(
            *(None if place in self.objects else value for place, value in enumerate(args)),
            **{place: None if place in self.objects else value for place, value in kwargs.items()},
        )
        self.inputs = inputs.not_counted(inputs.converted(data))
        modules = [value for value in self.objects.values() if isinstance(value, torch.nn.Module)]
        self.module = module_behind(functools.partial(site.function, *modules) if modules else site.function)
        autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
        training = tuple(module.training for module in self.module.modules())
        self.modes = Modes(torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast, training)
        self._flagged = list(self.module.modules())
        caches = [
            (f"input[{place!r}]", value)
            for place, value in self.objects.items()
            if not callable(value) and not isinstance(value, torch.optim.Optimizer | torch.nn.Parameter)
        ]
        self._caches = SavedState(caches, copy_everything=True, skipped=self._flagged)
        identities = id(self) if self._caches.nbytes else tuple(map(id, self.objects.values()))
        self.key = self.modes, identities
        self.overwritten_inputs: set[str] = set()
        """Those in the middle of an autograd graph, which may be written to where our copy, a leaf, may not."""
        self._versions = {
            name: (tensor, internals.version_of(tensor))
            for name, tensor in inputs.named(data).items()
            if tensor.grad_fn
        }
        self.output_gradients: dict[str, Tensor] = {}
        """What the script's own backward passed in. An output that it does not use has none."""

    def after(self, output: Any, spent: Callable[[float], None]) -> None:
        """`spent` is told the seconds that we take later, in the script's backward."""
        versions, self._versions = self._versions, {}
        self.overwritten_inputs = {name for name, (x, then) in versions.items() if internals.version_of(x) != then}

        def keep(name: str, gradient: Tensor | None) -> None:
            if gradient is not None and name not in self.output_gradients:
                start = time.perf_counter()
                self.output_gradients[name] = tensors.keep(gradient)
                spent(time.perf_counter() - start)

        for name, tensor in tensors.named_tensors(output).items():
            if tensor.grad_fn:
                tensor.register_hook(functools.partial(keep, name))

    def put_back(self) -> None:
        """The modules' modes, and the caches that it was given. Weights stay as the script has left them."""
        for module, training in zip(self._flagged, self.modes.training, strict=True):
            module.training = training
        self._caches.restore()
