"""The random number generators of torch, NumPy and Python: the global ones, and those that a model owns."""

from __future__ import annotations

import hashlib
import pickle
import random
import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from speedtrap.worker.devices import Device

TORCH, NUMPY, PYTHON = "torch's generator", "NumPy's generator", "Python's generator"


def seed(device: Device, value: int) -> None:
    device.seed(value)
    random.seed(value)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(value)


def is_generator(value: Any) -> bool:
    module = sys.modules.get("numpy.random")
    of_numpy = (module.Generator, module.RandomState) if module else ()
    kinds = (torch.Generator, random.Random, *of_numpy)
    return issubclass(type(value), kinds) and not isinstance(value, random.SystemRandom)


def state_of(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    return generator.bit_generator.state if hasattr(generator, "bit_generator") else generator.get_state()


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif hasattr(generator, "bit_generator"):
        generator.bit_generator.state = state
    else:
        generator.set_state(state)


def fingerprints(device: Device, owned: Iterable[tuple[str, Any]]) -> dict[str, bytes]:
    """By generator, something that changes whenever it is drawn from."""
    states: dict[str, list[Any]] = {TORCH: device.random_state(), PYTHON: [random.getstate()]}
    if numpy := sys.modules.get("numpy"):
        states[NUMPY] = [numpy.random.get_state()]
    for name, generator in owned:
        states.setdefault(name, []).append(state_of(generator))
    return {
        name: hashlib.sha256(
            pickle.dumps([part.tolist() if isinstance(part, Tensor) else part for part in parts])
        ).digest()
        for name, parts in states.items()
    }
