"""Shows what glibc's allocator does to a step's time: `page_faults.py SUITE:NAME | FILE.py:NAME [BATCH_SIZE]`.

One process times eager and compiled as glibc comes, and then with freed memory kept, as speedtrap times them.
"""

from __future__ import annotations

import contextlib
import resource
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch

from speedtrap.core.cell import Cell
from speedtrap.plan.selection import Source
from speedtrap.plan.workload_file import WorkloadFile
from speedtrap.suites import BUILT_IN_SUITES
from speedtrap.worker import devices, host
from speedtrap.worker.timing import allocator
from speedtrap.worker.workload.building import BuiltWorkload
from speedtrap.worker.workload.own_compiles import OwnCompiles
from speedtrap.worker.workload.side import Side


def describe(step: Callable[[], object]) -> str:
    times, faults = [], []
    for _ in range(30):
        before, start = resource.getrusage(resource.RUSAGE_SELF).ru_minflt, time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
        faults.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
    return f"{statistics.median(times) * 1e3:7.2f} ms {statistics.median(faults):6.0f} faults"


def main() -> None:
    source, batch_size = Source.parse(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else None
    if source.is_file:
        entry = WorkloadFile(Path(source.place)).entry(source.workload)
    else:
        [entry] = [entry for entry in BUILT_IN_SUITES[source.place].entries if entry.name == source.workload]
    cell = Cell(source.place, source.workload, "default", "inference", "float32", "cpu")
    prepared = BuiltWorkload(entry, cell, devices.find("cpu"), batch_size, OwnCompiles(None))
    eager, compiled = (
        Side.eager(prepared).first_step(),
        Side(prepared, torch.compile(prepared.model), None, is_compiled=True).first_step(),
    )
    compiled()
    for name, setting in (("as it comes", contextlib.nullcontext()), ("memory kept", allocator.keeping_freed_memory())):
        with setting:
            print(f"{name}: eager {describe(eager)}; compiled {describe(compiled)}; {host.resident_memory() >> 20} MiB")


if __name__ == "__main__":
    main()
