"""Tolerances that hold for some of a model's cells, so that its other cells keep the strict default."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from speedtrap.core.workload import Context, Tolerance

LOW_PRECISION = ("amp", "bfloat16", "float16")


@dataclass(frozen=True)
class Allowance:
    """An empty field matches everything."""

    tolerance: Tolerance
    models: tuple[str, ...]
    devices: tuple[str, ...] = ()
    modes: tuple[str, ...] = ()
    dtypes: tuple[str, ...] = ()

    def matches(self, model: str, context: Context) -> bool:
        pairs = ((context.device, self.devices), (context.mode, self.modes), (context.dtype, self.dtypes))
        return model in self.models and all(not allowed or value in allowed for value, allowed in pairs)


def for_mixed_training(value: float, *models: str) -> Allowance:
    reason = "PyTorch's nightly allows this much when it trains the model in mixed precision"
    return Allowance(Tolerance(value, reason), models, modes=("training",), dtypes=LOW_PRECISION)


def tolerance_for(allowances: Iterable[Allowance], model: str, context: Context) -> Tolerance | None:
    return next((allowed.tolerance for allowed in allowances if allowed.matches(model, context)), None)
