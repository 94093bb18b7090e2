"""Notices the compiler at work: a step is steady once it neither compiles nor records a CUDA graph."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from speedtrap.worker.compiler import internals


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


@contextlib.contextmanager
def compiler_activity() -> Iterator[Callable[[], int]]:
    """Gives a count that grows with each compile and each recording."""
    with counting_cuda_graph("capture_end") as recordings:

        def count() -> int:
            try:
                return internals.frames_compiled() + recordings()
            except NotImplementedError:
                return recordings()

        yield count
