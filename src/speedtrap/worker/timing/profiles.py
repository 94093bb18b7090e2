"""Profiles, for understanding one cell."""

from __future__ import annotations

import collections
import re
from pathlib import Path
from typing import Any

import torch

from speedtrap.worker import internals
from speedtrap.worker.devices import Device, Step
from speedtrap.worker.stepping import where_steps_run

_PROFILE_S = 0.1
_MOST_PROFILED_STEPS = 10
_COMPILED = ("Torch-Compiled Region", "CompiledFunctionBackward")
# Regions whose own time is Python's, and whose names differ from one torch to the next.
_AROUND_KERNELS = ("Torch-Compiled Region", "TorchDynamo", "CompiledFunction", "## Call", "Pregraph", "AOTDispatcher")


def write_trace(name: str, step: Step, device: Device, folder: Path) -> None:
    """A Chrome trace, and the same as a table of the operations that took longest."""
    folder.mkdir(parents=True, exist_ok=True)
    with where_steps_run(torch.profiler.profile(record_shapes=True)) as profile:
        step()
        device.synchronize()
    profile.export_chrome_trace(str(folder / f"{name}.trace.json"))
    order = "self_cpu_time_total" if device.torch_type == "cpu" else "self_device_time_total"
    (folder / f"{name}.txt").write_text(profile.key_averages().table(sort_by=order, row_limit=30))


def compiled_share(step: Step, device: Device) -> float:
    """How much of the step's wall time lies in compiled calls and their backward."""
    with where_steps_run(torch.profiler.profile()) as profile:
        seconds = device.time_step(step)

    def is_compiled(event: Any) -> bool:
        return event is not None and (event.name.startswith(_COMPILED) or is_compiled(event.cpu_parent))

    outermost = [event for event in profile.events() if is_compiled(event) and not is_compiled(event.cpu_parent)]
    microseconds = sum(max(event.cpu_time_total, event.device_time_total) for event in outermost)
    return float(min(microseconds / 1e6 / seconds, 1))


def kernel_shares(step: Step, device: Device, most_steps: int = _MOST_PROFILED_STEPS) -> dict[str, float]:
    """Each kernel's or operation's own share of the step's wall time."""
    seconds = 0.0
    with internals.naming_cpu_kernels(), where_steps_run(torch.profiler.profile()) as profile:
        for _ in range(most_steps):
            if (seconds := seconds + device.time_step(step)) > _PROFILE_S:
                break
    on_cpu = device.torch_type == "cpu"
    shares: collections.defaultdict[str, float] = collections.defaultdict(float)
    for event in profile.key_averages():
        # An operation also carries the time of the kernels that it launched, which would count them twice.
        if (event.device_type.name == "CPU") == on_cpu and not event.key.startswith(_AROUND_KERNELS):
            microseconds = event.self_cpu_time_total if on_cpu else event.self_device_time_total
            # Inductor numbers its kernels in order, so one new kernel would rename all that follow.
            shares[re.sub(r"(_fused\w*?)_\d+$", r"\1", event.key)] += microseconds / 1e6 / seconds
    return dict(shares)
