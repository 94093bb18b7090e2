"""Files that outlive one cell, so that the next config of a workload need not compute them again."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from speedtrap.worker import tensors


class ReferenceCache:
    """With no folder, nothing is kept."""

    def __init__(self, folder: str | None) -> None:
        self._folder = folder

    @property
    def is_kept(self) -> bool:
        return bool(self._folder)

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
            draft = Path(self._folder, f"draft-{os.getpid()}")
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
