"""What is found out from one untimed step of a script, by the same code as from a workload's."""

from __future__ import annotations

import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from speedtrap.core.jobs import Measure
from speedtrap.worker.compiler.evidence import profile_eager
from speedtrap.worker.devices import Device, Step
from speedtrap.worker.phases import describe_error
from speedtrap.worker.script.messages import Probe, TakeStep
from speedtrap.worker.stepping import AroundAStep
from speedtrap.worker.timing import profiles
from speedtrap.worker.workload.own_compiles import OwnCompiles


def start(order: TakeStep, job: Measure, device: Device, compiles: OwnCompiles) -> AroundAStep:
    side = "compiled" if order.compiled else "eager"
    work: dict[Probe | None, Callable[[Step], Any]] = {
        Probe.MEMORY: device.peak_memory,
        Probe.COMPILED_GRAPHS: lambda step: profile_eager(step, device, compiles),
        Probe.COMPILED_SHARE: lambda step: profiles.compiled_share(step, device),
        Probe.KERNELS: lambda step: profiles.kernel_shares(step, device, most_steps=1),
        Probe.TRACE: lambda step: profiles.write_trace(side, step, device, Path(job.explain_dir)),
    }
    # Which device is the current one is each thread's own matter.
    index = torch.cuda.current_device() if device.torch_type == "cuda" else job.device_index

    def on_the_scripts_device(step: Step) -> Any:
        device.select(index)
        return work[order.probe](step)

    return AroundAStep(on_the_scripts_device)


def result(probe: AroundAStep) -> Any:
    """Text says why there is none, as when the script runs a profiler of its own."""
    try:
        return probe.finish()
    except NotImplementedError as error:
        return str(error)
    except Exception as error:
        traceback.print_exc()
        return describe_error(error)
