"""Profiler traces, for understanding one cell."""

from __future__ import annotations

from pathlib import Path

import torch

from speedtrap.worker.devices import Device, Step


def write_trace(name: str, step: Step, device: Device, folder: Path) -> None:
    """A Chrome trace, and the same as a table of the operations that took longest."""
    folder.mkdir(parents=True, exist_ok=True)
    with torch.profiler.profile(record_shapes=True) as profile:
        step()
        device.synchronize()
    profile.export_chrome_trace(str(folder / f"{name}.trace.json"))
    order = "self_cpu_time_total" if device.torch_type == "cpu" else "self_device_time_total"
    (folder / f"{name}.txt").write_text(profile.key_averages().table(sort_by=order, row_limit=30))
