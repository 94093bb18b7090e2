"""Counts how often CUDA graphs are recorded and replayed."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch


@contextlib.contextmanager
def counting_cuda_graph(method: str) -> Iterator[Callable[[], int]]:
    """Counts the calls of one of `torch.cuda.CUDAGraph`'s methods."""
    original, calls = getattr(torch.cuda.CUDAGraph, method), 0

    def counted(*args: Any, **kwargs: Any) -> Any:
        nonlocal calls
        calls += 1
        return original(*args, **kwargs)

    setattr(torch.cuda.CUDAGraph, method, counted)
    try:
        yield lambda: calls
    finally:
        setattr(torch.cuda.CUDAGraph, method, original)
