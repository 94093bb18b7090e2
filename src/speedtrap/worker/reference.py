"""What eager and float64 give. Computed by a workload's first cell, and read by those of its other configs."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from speedtrap.worker import inputs, tensors
from speedtrap.worker.side import Observation, Side
from speedtrap.worker.subject import Case, Subject


@dataclasses.dataclass
class EagerFacts:
    observations: dict[str, Observation]
    """By the case's name."""
    peak_memory: int | str
    """Bytes, or why they were not measured."""


class Shelf:
    """Files that outlive one cell. With no folder, nothing is kept."""

    def __init__(self, folder: str | None) -> None:
        self._folder = folder

    def load(self, name: str) -> Any:
        if not self._folder or not (path := Path(self._folder, name)).exists():
            return None
        # Our own file, in a private folder. Mapped, so that it costs memory only while it is read.
        value = torch.load(path, mmap=True, weights_only=False)
        for tensor in tensors.named_tensors(value).values():
            tensors.ours(tensor)
        return value

    def save(self, name: str, value: Any) -> None:
        if self._folder:
            draft = Path(self._folder, "draft")
            try:
                torch.save(value, draft)
            except (OSError, RuntimeError):
                # With the disk full, the next cell computes its own.
                draft.unlink(missing_ok=True)
            else:
                draft.replace(Path(self._folder, name))

    def get(self, name: str, compute: Callable[[], Any]) -> Any:
        if (value := self.load(name)) is None:
            self.save(name, value := compute())
        return value


def in_float64(subject: Subject, case: Case) -> dict[str, Tensor | str]:
    if subject.workload.reference and not subject.training:
        subject.restore(case)
        given = inputs.converted(case.inputs)
        output = subject.workload.reference(*given.args, **given.kwargs)
        return {name: tensors.keep_leaf(leaf) for name, leaf in tensors.leaves(output, "output")}
    exact = dataclasses.replace(case, inputs=inputs.converted(case.inputs, dtype=torch.float64))
    amp, subject.amp = subject.amp, False
    try:
        subject.clear_gradients()
        with subject.state.in_float64():
            return Side(subject, Side.eager(subject).forward, None).observe(exact).values
    finally:
        subject.amp = amp
