"""Recognises a result that differs because the compiler skipped a cast to fewer bits."""

from __future__ import annotations

import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from speedtrap.worker.accuracy.checker import Doubt
from speedtrap.worker.workload.side import Side

ADVICE = (
    "The compiled code skips a cast to lower precision. Inductor does so by design; "
    "its option emulate_precision_casts = true keeps such casts"
)
_CASTS = {"to", "type", "type_as", "half", "bfloat16"}


class _WithoutNarrowing(TorchFunctionMode):
    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        if getattr(function, "__name__", "") not in _CASTS or not isinstance(result, Tensor):
            return result
        narrows = result.is_floating_point() and args[0].is_floating_point() and result.itemsize < args[0].itemsize
        return args[0].to(result.device) if narrows else result


def was_dropped(eager: Side, doubt: Doubt) -> bool:
    """Whether eager without its narrowing casts comes much nearer to the compiled value."""
    actual, expected = doubt.actual, doubt.eager
    if (
        doubt.case.call > 1
        or doubt.agreement.final
        or not (isinstance(actual, Tensor) and isinstance(expected, Tensor))
    ):
        return False

    def forward(*args: Any, **kwargs: Any) -> Any:
        with _WithoutNarrowing():
            return eager.forward(*args, **kwargs)

    try:
        uncast = Side(eager.prepared, forward, None).observe(doubt.case).values.get(doubt.agreement.name)
    except Exception:
        # Some operator needed the cast, so that one was not dropped.
        traceback.print_exc()
        return False
    if not isinstance(uncast, Tensor) or uncast.shape != actual.shape:
        return False
    if not actual.is_floating_point():
        return torch.equal(actual, uncast)
    near, far = ((actual.double() - other.to(actual.dtype)).abs().nan_to_num().sum() for other in (uncast, expected))
    return bool(near < far / 2)
