"""What the builders of several suites share."""

from __future__ import annotations

import contextlib
import importlib
import sys
from collections.abc import Callable, Iterator
from typing import Any, Literal

import torch
from torch import nn

from speedtrap.core.workload import Context, Target, Unavailable
from speedtrap.worker.workload.building import DTYPES, LEARNING_RATE

_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout)
# Both boards have the same memory. "A100" alone would also match the 80 GB ones, whose memory is faster.
_A100_40GB = ("A100-SXM4-40GB", "A100-PCIE-40GB")


def require_library(name: str, suite: str) -> None:
    try:
        importlib.import_module(name)
    except Exception as error:
        raise Unavailable(
            f"the suite {suite} needs {name}, which does not import in {sys.executable} ({error}). "
            f"Install it there with `pip install {name}`, or pass --python for an environment that has it."
        ) from error


@contextlib.contextmanager
def made_on(device: str, dtype: str = "float32") -> Iterator[None]:
    """New tensors start where they will run, so that a large model never has a second copy."""
    default = torch.get_default_dtype()
    torch.set_default_dtype(DTYPES.get(dtype, torch.float32))
    try:
        with contextlib.nullcontext() if device == "cpu" else torch.device(device):
            yield
    finally:
        torch.set_default_dtype(default)


def zero_drop_rates(holder: object) -> None:
    """For a module or a configuration: `attention_dropout`, `resid_pdrop`, `layerdrop`, `drop_prob` and the like."""
    for name, value in list(vars(holder).items()):
        if "drop" in name and isinstance(value, float) and 0 < value < 1:
            setattr(holder, name, 0.0)


def turn_off_dropout(model: nn.Module) -> None:
    """Inductor draws other random numbers than eager, so dropout would cost a second compile for the check."""
    for module in model.modules():
        zero_drop_rates(module)
        if isinstance(module, _DROPOUTS):
            module.p = 0.0


def optimizer(context: Context, sgd: bool) -> Callable[[list[Any]], Any] | Literal["default"]:
    """PyTorch's nightly trains some models with SGD, and a step with Adam would not be comparable with its."""
    if not sgd or context.device == "cpu":
        return "default"
    return lambda parameters: torch.optim.SGD(parameters, lr=LEARNING_RATE)


def on_a100(config: str, **least: float) -> list[Target]:
    """The targets of PyTorch's benchmarks/gpt_fast hold for one GPU."""
    return [Target(device, metric, value, (config,)) for device in _A100_40GB for metric, value in least.items()]


def tuning(context: Context) -> dict[str, bool]:
    """The targets assume it. On a GPU it also turns a one-row product into a reduction, which int8's cast can join."""
    return {"coordinate_descent_tuning": True} if context.device == "cuda" else {}
