"""Writes the lines that make a call's arguments, with their strides and the memory that they share."""

from __future__ import annotations

import base64
import math
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from speedtrap.core.graphs import Cut, InputValues
from speedtrap.worker import memory_sharing
from speedtrap.worker.reproduce.statements import Unwritable

_LONGEST_LITERAL = 256
NOT_EMBEDDED = "REAL_VALUES"


@dataclass
class ArgumentWriter:
    cut: Cut
    real: list[str] = field(default_factory=list)
    """The inputs that were given their real values."""
    not_embedded: list[Tensor] = field(default_factory=list)
    """What the source reads from `NOT_EMBEDDED`."""
    imports: set[str] = field(default_factory=set)

    def lines(self, given: Mapping[str, Any]) -> Iterator[str]:
        tensors = {name: value for name, value in given.items() if isinstance(value, Tensor)}
        for name, value in given.items():
            if name not in tensors:
                if not isinstance(value, int | float):
                    raise Unwritable(f"it is given a {type(value).__name__}")
                yield f"{name} = {value!r}" if math.isfinite(value) else f"{name} = float('{value}')"
        for group in memory_sharing.by_storage(tensors.values()):
            own = {id(tensor) for tensor in group}
            yield from self._sharing({name: tensor for name, tensor in tensors.items() if id(tensor) in own})
        for name, tensor in tensors.items():
            if isinstance(tensor, torch.nn.Parameter) and any("freezing" in line for line in self.cut.graph.settings):
                yield f"{name} = torch.nn.Parameter({name}, {tensor.requires_grad})"
            elif tensor.requires_grad and self.cut.gradients:
                yield f"{name}.requires_grad_()"
            if self.cut.dynamic:
                for dimension in self.cut.graph.dynamic_dimensions[name]:
                    yield f"torch._dynamo.maybe_mark_dynamic({name}, {dimension})"

    def _sharing(self, group: dict[str, Tensor]) -> Iterator[str]:
        """Tensors in one storage. Where one of them is all of it, the others are its views."""
        first = next(iter(group.values())).detach()
        if first.numel() and not memory_sharing.storage_key(first):
            raise Unwritable("it is given a tensor that is sparse, nested, quantized or of a subclass")
        length = first.untyped_storage().nbytes() // first.element_size()
        whole = (
            name
            for name, tensor in group.items()
            if tensor.is_contiguous() and tensor.numel() in (0, length) and not tensor.is_conj()
        )
        base = next(whole, "memory")
        memory = group[base].detach() if base in group else first.as_strided([length], [1], 0)
        memory = memory.conj() if memory.is_conj() else memory
        if base not in group and set(group) & set(self.cut.real):
            memory = _only_what_is_viewed(memory, group.values())
        yield f"{base} = {self._contents(memory, list(group))}"
        for name, tensor in group.items():
            if name != base:
                typed = base if tensor.dtype == memory.dtype else f"{base}.flatten().view({tensor.dtype})"
                view = f"{typed}.as_strided({tuple(tensor.shape)}, {tensor.stride()}, {tensor.storage_offset()})"
                yield f"{name} = {view}{'.conj()' if tensor.is_conj() else ''}"

    def _contents(self, memory: Tensor, names: list[str]) -> str:
        shape = tuple(memory.shape)
        placed = "" if memory.device.type == "cpu" else f".to({memory.device.type!r})"
        if not memory.numel():
            return f"torch.empty({shape}, dtype={memory.dtype}){placed}"
        if self.cut.values is not InputValues.REAL and not set(names) & set(self.cut.real):
            return _random(memory, self.cut.values is InputValues.SCALED) + placed
        self.real += [name for name in names if name not in self.real]
        memory = memory.cpu()
        if not self.cut.embedded:
            self.not_embedded.append(memory)
            return f"{NOT_EMBEDDED}[{len(self.not_embedded) - 1}].clone(){placed}"
        if memory.numel() <= _LONGEST_LITERAL and not memory.is_complex():
            self.imports |= set() if memory.double().isfinite().all() else {"from math import inf, nan"}
            return f"torch.tensor({memory.tolist()}, dtype={memory.dtype}){placed}"
        self.imports |= {"import base64", "import zlib"}
        packed = base64.b85encode(zlib.compress(bytes(memory.flatten().view(torch.uint8).tolist())))
        unpacked = f"bytearray(zlib.decompress(base64.b85decode({packed!r})))"
        return f"torch.frombuffer({unpacked}, dtype={memory.dtype}).reshape({shape}).clone(){placed}"


def _only_what_is_viewed(memory: Tensor, views: Iterable[Tensor]) -> Tensor:
    """Zeros elsewhere: a batch may be a slice of a whole data set."""
    raw = memory.view(torch.uint8)
    viewed = torch.zeros_like(raw)
    for view in views:
        size = view.element_size()
        strides = [*(stride * size for stride in view.stride()), 1]
        viewed.as_strided([*view.shape, size], strides, view.storage_offset() * size).fill_(1)
    return (raw * viewed).view(memory.dtype)


def _random(real: Tensor, scaled: bool) -> str:
    """It keeps what an operator may count on, the sign and the range of indices, to the nearest power of two."""
    shape, dtype = tuple(real.shape), real.dtype
    if dtype == torch.bool:
        return f"torch.rand({shape}).lt(0.5)"
    if real.is_complex():
        return f"torch.randn({shape}, dtype={dtype})"
    least, most = (float(end) for end in real.double().nan_to_num(0, 0, 0).aminmax())
    if not real.is_floating_point():
        end = 1 << min(max(int(most) + 1, 1).bit_length() - 1, 62)
        # Not at first, since the only negative one may be a marker among indices, as -100 is among labels.
        start = -(1 << int(-least).bit_length() - 1) if scaled and least < 0 else int(least > 0 and end > 1)
        return f"torch.randint({start}, {end}, {shape}, dtype={dtype})"
    drawn = f"torch.{'rand' if least >= 0 else 'randn'}({shape})"
    if scaled and (size := max(-least, most)):
        drawn += f".mul({2.0 ** (math.floor(math.log2(size)) - (least < 0))})"
    return drawn if dtype == torch.get_default_dtype() else f"{drawn}.to({dtype})"
