"""The most that this device was seen to deliver, measured once a run."""

from __future__ import annotations

from pathlib import Path

import torch

from speedtrap.worker import internals
from speedtrap.worker.devices import Device, Step
from speedtrap.worker.timing.sampling import interleave

# Well past the largest last-level caches.
_STREAM_BYTES = 1 << 30
# A product that takes this long is past the sizes where starting it matters.
_LONG_ENOUGH_S = 0.02


def _seconds(device: Device, *steps: Step) -> list[float]:
    """The best sample of each: other work can only slow one, and a peak set too low would inflate every share."""
    timers = [lambda step=step: device.time_kernel(step) for step in steps]
    return [min(samples) for samples in interleave(timers)]


def _bandwidth_gb_s(device: Device) -> float:
    """The better of reading alone and copying, with a copy's reads and writes both counted."""
    source = torch.rand(_STREAM_BYTES // 4, device=device.torch_type)
    target = source.clone()
    read, copy = _seconds(device, source.sum, lambda: target.copy_(source))
    return max(_STREAM_BYTES / read, 2 * _STREAM_BYTES / copy) / 1e9


def _flop_s(device: Device, dtype: torch.dtype) -> float:
    """The best square matrix product, on random data: zeros run faster than real work can."""
    best = 0.0
    for size in (512, 1024, 2048, 4096, 8192):
        matrix = torch.randn(size, size, device=device.torch_type, dtype=dtype)
        [seconds] = _seconds(device, lambda matrix=matrix: matrix @ matrix)  # type: ignore[misc]
        best = max(best, 2 * size**3 / seconds)
        if seconds > _LONG_ENOUGH_S:
            break
    return best


def peak(metric: str, device: Device, dtype: torch.dtype | None, folder: str) -> float:
    # Weight-only integer kernels do their arithmetic in bfloat16.
    dtype = dtype or torch.bfloat16
    if dtype == torch.bfloat16 and device.name == "cpu" and not internals.cpu_multiplies_bfloat16():
        # Fast kernels widen their numbers there, and torch's own product is no peak.
        dtype = torch.float32
    arithmetic = metric == "flop_s"
    path = Path(folder, f"peak-{dtype if arithmetic else 'bandwidth'}")
    if not path.exists():
        path.write_text(repr(_flop_s(device, dtype) if arithmetic else _bandwidth_gb_s(device)))
    return float(path.read_text())
