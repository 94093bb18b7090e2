"""Switches that take the luck out of torch's kernels, as PyTorch's harness sets them for its accuracy runs."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch

from speedtrap.worker import internals


@contextlib.contextmanager
def deterministic() -> Iterator[None]:
    """An operator with no deterministic kernel runs as it is. The harness keeps a list of such models instead."""
    cudnn = torch.backends.cudnn
    was_on = torch.are_deterministic_algorithms_enabled()
    only_warned = torch.is_deterministic_algorithms_warn_only_enabled()
    flags = cudnn.deterministic, cudnn.benchmark
    # torch's switch also overwrites Inductor's option, which the config may have set.
    with internals.inductor_options({"deterministic": True}):
        torch.use_deterministic_algorithms(True, warn_only=True)
        cudnn.deterministic, cudnn.benchmark = True, False
        try:
            yield
        finally:
            torch.use_deterministic_algorithms(was_on, warn_only=only_warned)
            cudnn.deterministic, cudnn.benchmark = flags


def turn_off_tf32() -> None:
    """For good: torch has two sets of switches for it, and refuses to say how they stand once both were used."""
    torch.set_float32_matmul_precision("highest")
    torch.backends.cudnn.allow_tf32 = False
