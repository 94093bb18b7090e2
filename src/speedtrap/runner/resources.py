"""Shares this machine's cores, devices and memory among workers, and says how much time they have."""

from __future__ import annotations

import contextlib
import itertools
import os
import random
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from speedtrap.core.config import Config
from speedtrap.core.errors import UserError
from speedtrap.core.jobs import Description

# The rest is for the system, and for how far a cell gets past its cap before it is seen.
_USABLE_SHARE = 0.9
_OWN_CGROUPS, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
JOB_STARTED = "SPEEDTRAP_JOB_STARTED"
"""In seconds since 1970. A job that sets it has its build and its wait for the device counted too."""
_MARGIN_SHARE = 0.05
_MOST_MARGIN_S = 600
# Moving a cell from core to core would undo what these ask for.
_BINDING_VARIABLES = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")
_UNBOUND = ("", "false", "none", "disabled")


@dataclass(frozen=True)
class Share:
    device_index: int = 0
    cores: tuple[int, ...] = ()
    """Empty for all of them."""
    threads: int | None = None


def physical_cores() -> list[list[int]]:
    """The logical processors that we may use, grouped by the core that they share, in the order of their sockets."""
    cores: dict[tuple[int, int], list[int]] = {}
    for processor in sorted(os.sched_getaffinity(0)):
        topology = Path(f"/sys/devices/system/cpu/cpu{processor}/topology")
        key = (0, processor)
        with contextlib.suppress(OSError):
            key = (int((topology / "physical_package_id").read_text()), int((topology / "core_id").read_text()))
        cores.setdefault(key, []).append(processor)
    return [cores[key] for key in sorted(cores)]


def divide(device: str, device_count: int, indices: list[int], workers: int | None) -> list[Share]:
    """Equal shares, so that a cell measures the same whichever worker takes it."""
    workers = workers or len(indices) or 1
    if device == "cpu" and indices:
        raise UserError("cpu takes no numbers. Use --workers to divide its cores, or taskset to choose them.")
    indices = [0] * workers if device == "cpu" else indices or list(range(workers))
    if workers > len(indices) or max(indices) >= device_count:
        raise UserError(f"each worker needs a {device} device of its own, and this machine has {device_count}.")
    if workers == 1:
        return [Share(indices[0])]
    if not hasattr(os, "sched_getaffinity"):
        raise UserError("several workers need Linux, where each can be given its own cores.")
    cores = physical_cores()
    if not (size := len(cores) // workers):
        raise UserError(f"{workers} workers need a core each, and this machine has {len(cores)}.")
    return [
        Share(index, tuple(processor for core in cores[n * size : (n + 1) * size] for processor in core), size)
        for n, index in enumerate(indices[:workers])
    ]


def binds_threads(variables: Mapping[str, str]) -> bool:
    return any(variables.get(name, "").lower() not in _UNBOUND for name in _BINDING_VARIABLES)


def why_compiles_need_all_cores(description: Description, configs: Iterable[Config] = ()) -> str:
    """Empty if they do not."""
    variables = [description.environment.variables, *(config.environment for config in configs)]
    if any(map(binds_threads, variables)):
        return "OpenMP is told which cores to use"
    return "" if description.is_shareable else f"{description.device} is not shareable here"


def core_count(share: Share) -> int:
    return len(_cores_of(share)) if hasattr(os, "sched_getaffinity") else 1


def usual_compile_cores(share: Share) -> int:
    """Few, since most of a compile is one thread's work; and the same whatever the plan, as compile time must be."""
    count = core_count(share)
    return 1 if count < 4 else 2 if count < 32 else 4


def _cores_of(share: Share) -> list[list[int]]:
    return [core for core in physical_cores() if not share.cores or core[0] in share.cores]


def compile_slots(share: Share | None = None, size: int | None = None) -> list[tuple[int, ...]]:
    """The logical processors of each compile that can run at once, with `size` cores each. None off Linux."""
    if not hasattr(os, "sched_getaffinity"):
        return []
    cores = _cores_of(share := share or Share())
    size = min(size or usual_compile_cores(share), len(cores))
    return [tuple(itertools.chain(*cores[first : first + size])) for first in range(0, len(cores) - size + 1, size)]


def idlest(slots: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
    """Since this thread last asked. A compile cannot move away from other work that has settled on its cores."""
    busy = dict(enumerate(psutil.cpu_percent(percpu=True)))
    return min(slots, key=lambda slot: (sum(busy.get(processor, 0) for processor in slot), random.random()))


def _memory_limit_files() -> Iterator[Path]:
    """Of our control group and those above it. Version 1 has a line and a tree for each controller."""
    for line in _OWN_CGROUPS.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        group = Path(path.lstrip("/"))
        # In a container the tree may start at our own group, so the top is tried too.
        for folder in (group, *group.parents):
            if not controllers:
                yield _CGROUPS / folder / "memory.max"
            elif "memory" in controllers.split(","):
                yield _CGROUPS / controllers / folder / "memory.limit_in_bytes"


def usable_memory() -> int:
    """In a container or a batch job, its limit counts and not the machine's."""
    limits = [psutil.virtual_memory().available]
    for path in _memory_limit_files() if _OWN_CGROUPS.exists() else ():
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(path.read_text()))
    return int(_USABLE_SHARE * min(limits))


def seconds_left(limit_minutes: float, spent_s: float) -> float:
    """Until a run must stop, so that its results are saved before its job is killed."""
    if (job_started := os.environ.get(JOB_STARTED, "")).isdecimal():
        spent_s = time.time() - int(job_started)
    limit_s = limit_minutes * 60
    return max(limit_s - min(limit_s * _MARGIN_SHARE, _MOST_MARGIN_S) - spent_s, 0)
