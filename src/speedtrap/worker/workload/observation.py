"""All that a caller could notice of one step, as copies that the next step cannot touch."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from speedtrap.worker import internals, memory_sharing, tensors
from speedtrap.worker.workload.state import Changes

GRADIENT = "gradient of "
CHANGED = "new value of "
LOSS = "loss"
OUTPUT = "output"
_CHANGED_INPUT = f"{CHANGED}input["

Values = Mapping[str, "Tensor | str"]


@dataclass
class Observation:
    """Everything is under the name that users see."""

    values: dict[str, Tensor | str] = field(default_factory=dict)
    """Outputs, the loss, gradients, and whatever the step changed."""
    before: dict[str, Tensor | str] = field(default_factory=dict)
    """For what the step changed, the value that it had."""
    attributes: set[str] = field(default_factory=set)
    """The values that are Python state, and no parameter, buffer or input tensor."""
    facts: dict[str, str] = field(default_factory=dict)
    """Types, `requires_grad`, and the modes that the step left torch in."""
    sharing: dict[str, list[str]] = field(default_factory=dict)
    """For outputs and new state, the others that lie in the same memory."""
    layouts: dict[str, str] = field(default_factory=dict)
    overwrote: set[str] = field(default_factory=set)
    """The outputs of the call before that this one changed."""
    generators: dict[str, bytes] = field(default_factory=dict)
    """Those that it drew from, and where it left them."""
    own_compiles: int = 0
    """How many compiled functions of the workload's own its forward pass ran in eager."""
    output: Any = None
    """In its own structure; kept only for a workload's own check."""
    seconds: float = 0.0

    @property
    def changes_inputs(self) -> bool:
        return any(name.startswith(_CHANGED_INPUT) for name in self.values)

    @property
    def changes_state(self) -> bool:
        return any(name.startswith(CHANGED) and not name.startswith(_CHANGED_INPUT) for name in self.values)

    def add_output(self, output: Any) -> dict[str, Tensor]:
        """Returns its tensors."""
        self.values |= tensors.keep_leaves(output, OUTPUT)
        self.facts |= {f"the type of {name}": kind for name, kind in tensors.types_in(output, OUTPUT)}
        live = tensors.named_tensors(output, OUTPUT)
        for name, tensor in live.items():
            self.facts[f"the device of {name}"] = tensor.device.type
            # Without gradients, a view of a weight still says that it requires one, and none would reach it.
            if torch.is_grad_enabled() or internals.base_of(tensor) is None:
                self.facts[f"{name}.requires_grad"] = str(tensor.requires_grad)
            if memory_sharing.storage_key(tensor):
                self.layouts[name] = _layout(tensor)
        return {name: tensor.detach() for name, tensor in live.items()}

    def add_modes(self) -> None:
        self.facts["grad mode after the step"] = "on" if torch.is_grad_enabled() else "off"
        self.facts["the default dtype after the step"] = str(torch.get_default_dtype())

    def add_changes(self, changes: Changes, registered: set[str]) -> dict[str, Tensor]:
        """Returns the tensors among them."""
        for found, kept in ((changes.now, self.values), (changes.before, self.before)):
            kept |= {CHANGED + name: _kept(value) for name, value in found.items()}
        self.attributes |= {CHANGED + name for name in changes.now.keys() - registered}
        return {name: value for name, value in changes.now.items() if isinstance(value, Tensor)}


def _kept(value: Any) -> Tensor | str:
    return value if isinstance(value, str) else tensors.keep_leaf(value)


def _layout(tensor: Tensor) -> str:
    if tensor.is_contiguous():
        return "contiguous"
    if tensor.dim() == 4 and tensor.is_contiguous(memory_format=torch.channels_last):
        return "channels_last"
    # The stride of a dimension of one element is never used.
    strides = [stride if size > 1 else "any" for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
    return f"strided as ({', '.join(map(str, strides))})"


@dataclass
class HeldOutputs:
    """One call's outputs, kept alive through the next as a caller's loop would keep them."""

    live: dict[str, Tensor]
    copies: Values

    def overwritten(self, later: Mapping[str, Tensor]) -> set[str]:
        reused = memory_sharing.sharers(self.live, {f"later {name}": tensor for name, tensor in later.items()})
        return {name for name in self.live if reused[name] or not self._is_intact(name)}

    def _is_intact(self, name: str) -> bool:
        copy = self.copies[name]
        with contextlib.suppress(RuntimeError):  # CUDA graphs refuse access to what they have overwritten.
            return isinstance(copy, Tensor) and tensors.identical(tensors.keep(self.live[name]), copy)
        return False
