"""Profiles, for understanding one cell."""

from __future__ import annotations

import collections
import re
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch

from speedtrap.core.diagnostics import kernel_name
from speedtrap.worker import internals
from speedtrap.worker.devices import Device, Step
from speedtrap.worker.stepping import where_steps_run

_PROFILE_S = 0.02
_MOST_PROFILED_STEPS = 4
_COMPILED = ("Torch-Compiled Region", "CompiledFunctionBackward")
# The profiler's and autograd's own regions are named like operators, and lie around them.
_CPU_KERNEL = re.compile(r"cpp_|(?!(?:autograd|torch|profiler)::)\w+::")


def write_trace(name: str, step: Step, device: Device, folder: Path) -> None:
    """A Chrome trace, and the same as a table of the operations that took longest."""
    folder.mkdir(parents=True, exist_ok=True)
    with where_steps_run(torch.profiler.profile(record_shapes=True)) as profile:
        step()
        device.synchronize()
    profile.export_chrome_trace(str(folder / f"{name}.trace.json"))
    order = "self_cpu_time_total" if device.torch_type == "cpu" else "self_device_time_total"
    (folder / f"{name}.txt").write_text(profile.key_averages().table(sort_by=order, row_limit=30))


class StepProfile(NamedTuple):
    kernels_s: dict[str, float]
    """Empty on a device that the profiler cannot see."""
    seconds: float
    compiled_regions: int


def _kernel_seconds(events: list[internals.ProfiledEvent], device: Device) -> dict[str, float]:
    """On the CPU an operator counts as a kernel, with all that it calls."""
    seconds: collections.defaultdict[str, float] = collections.defaultdict(float)
    on_cpu = device.torch_type == "cpu"
    busy_until: dict[int, int] = {}
    for event in sorted(events, key=lambda event: (event.start_ns, -event.duration_ns)):
        if on_cpu and (not _CPU_KERNEL.match(event.name) or event.start_ns < busy_until.get(event.thread, 0)):
            continue
        if event.on_cpu == on_cpu:
            busy_until[event.thread] = event.start_ns + event.duration_ns
            seconds[event.name] += event.duration_ns / 1e9
    by_name: collections.defaultdict[str, float] = collections.defaultdict(float)
    for name, taken in seconds.items():
        by_name[kernel_name(name)] += taken
    return dict(by_name)


def _summary(events: list[internals.ProfiledEvent], seconds: float, device: Device) -> StepProfile:
    regions = sum(event.on_cpu and event.name.startswith(_COMPILED[0]) for event in events)
    return StepProfile(_kernel_seconds(events, device), seconds, regions)


def profile_step(step: Step, device: Device) -> StepProfile:
    seconds: list[float] = []
    with internals.naming_cpu_kernels():
        events = internals.profile(lambda: seconds.append(device.time_step(step)), device.torch_type)
    return _summary(events, seconds[0], device)


def fastest_profile(step: Step, device: Device, most_steps: int | None = None) -> StepProfile:
    """Of a few steps if they are short: a first one is cold, and other work can only slow one."""
    # An accelerator times its own kernels, whatever the host is doing, and its profiler is slow to start.
    most_steps = most_steps or (_MOST_PROFILED_STEPS if device.torch_type == "cpu" else 1)
    # A step that had to wait for a core has not used up the time for the next.
    starts = {clock: clock() for clock in (time.perf_counter, time.process_time)}
    taken = [profile_step(step, device)]
    while len(taken) < most_steps and min(clock() - start for clock, start in starts.items()) < _PROFILE_S:
        taken.append(profile_step(step, device))
    return min(taken, key=lambda profile: profile.seconds)


def compiled_share(step: Step, device: Device) -> tuple[float, StepProfile]:
    """How much of the step's wall time lies in compiled calls and their backward; and the same step's kernels."""
    with internals.naming_cpu_kernels(), where_steps_run(torch.profiler.profile()) as profile:
        seconds = device.time_step(step)

    def is_compiled(event: Any) -> bool:
        return event is not None and (event.name.startswith(_COMPILED) or is_compiled(event.cpu_parent))

    outermost = [event for event in profile.events() if is_compiled(event) and not is_compiled(event.cpu_parent)]
    microseconds = sum(max(event.cpu_time_total, event.device_time_total) for event in outermost)
    return float(min(microseconds / 1e6 / seconds, 1)), _summary(internals.events_of(profile), seconds, device)


def kernel_shares(step: Step, device: Device, most_steps: int = _MOST_PROFILED_STEPS) -> dict[str, float]:
    """Each kernel's share of the step's wall time."""
    profile = fastest_profile(step, device, most_steps)
    return {name: seconds / profile.seconds for name, seconds in profile.kernels_s.items()}
