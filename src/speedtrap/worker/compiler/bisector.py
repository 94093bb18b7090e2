"""Drives torch's compiler bisector over one failing cell."""

from __future__ import annotations

import dataclasses
import math
import pickle
import signal
from collections.abc import Callable
from pathlib import Path

from speedtrap.core.cell import STATUSES, Status
from speedtrap.core.jobs import CompilerFault, Measure, Progress
from speedtrap.worker import internals

InChild = Callable[[Callable[[], int]], int]
Measurer = Callable[[Measure, Callable[[Progress], None]], None]

# Above the codes with which a workload is likely to exit by itself.
_FIRST_CODE = 100
_NOT_THE_COMPILERS = (Status.EAGER_ERROR, Status.NONDETERMINISTIC, Status.SKIPPED)


def _check(job: Measure, measure: Measurer, pass_names: Path) -> int:
    signal.alarm(math.ceil(job.options.timeout_s))
    reports: list[Progress] = []
    # A cached graph would skip the passes under test. Built kernels are keyed by their source, and can stay.
    with internals.graph_caches_off():
        measure(job, reports.append)
    pass_names.write_bytes(pickle.dumps(internals.bisector_pass_names()))
    outcome = reports[-1].outcome
    print(f"speedtrap: {outcome.status} {outcome.reason}".strip())
    return _FIRST_CODE + STATUSES.index(outcome.status)


def find_fault(job: Measure, measure: Measurer, in_child: InChild) -> CompilerFault:
    """Each trial is a process of its own, so a crash or a hang is only one more answer."""
    job = dataclasses.replace(job, timed=False)
    # Older releases keep the search's state in the compile cache, where each trial must find it.
    internals.use_cache(job.cache_dir)

    def trial() -> Status:
        pass_names = Path(job.temporary_dir, "pass-names")
        pass_names.write_bytes(pickle.dumps({}))
        code = in_child(lambda: _check(job, measure, pass_names))
        internals.bisector_pass_names().update(pickle.loads(pass_names.read_bytes()))
        if 0 <= code - _FIRST_CODE < len(STATUSES):
            return STATUSES[code - _FIRST_CODE]
        return Status.TIMEOUT if code == -signal.SIGALRM else Status.CRASH

    fault = trial()
    if fault in _NOT_THE_COMPILERS:
        return CompilerFault(reason=f"the cell is {fault}, which is not the compiler's doing")
    if not fault.failed:
        return CompilerFault(reason="the cell passes its checks here")

    def is_good(part_is_off: bool) -> bool:
        # A simpler backend that fails in another way has a fault of its own, and is not to blame for this one.
        return not trial().failed if part_is_off else trial() is not fault

    try:
        found = internals.bisect_compiler(is_good)
    except (NotImplementedError, RuntimeError) as error:
        return CompilerFault(reason=f"torch's compiler bisector gave no answer: {error}")
    if job.config.backend != "inductor" and (not found or found.backend == "inductor"):
        return CompilerFault(job.config.backend)
    return found or CompilerFault(reason="the failure did not come again under torch's compiler bisector")
