"""What CPU time hides of a compile, seen in real processes that have one core."""

import os
import subprocess
import sys
import time

import pytest

from speedtrap.compare.compile_watch import CompileWatch
from speedtrap.core.cell import Cell, Outcome, Status
from speedtrap.core.diagnostics import Diagnostics
from speedtrap.core.jobs import Stretch

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")

COMPILER = f"{sys.executable} -Sc 'import time\nwhile time.process_time() < 0.3: pass'"


def with_two_cores(script, weight=1, until=None):
    """The outcome of a compile that took 100 s of wall time beside others, and 1 s of CPU time."""
    metrics, core = {"compile_s": 100, "compile_cpu_s": 1}, min(os.sched_getaffinity(0))
    outcome = Outcome(Cell("models", "net", "default", "inference", "float32", "cpu"), Status.PASS, metrics=metrics)
    outcome.diagnostics = Diagnostics(phases_s={"Dynamo": 50})
    with subprocess.Popen(["taskset", "-c", str(core), "sh", "-c", script]) as process:
        watch = CompileWatch(process.pid, cores=2)
        while process.poll() is None:
            time.sleep(0.01)
            watch.look(lambda: process.poll() is not None)
    watch.correct(outcome, [Stretch(0, until or time.perf_counter(), weight)])
    assert outcome.diagnostics.phases_s["Dynamo"] == pytest.approx(metrics["compile_s"] / 2)
    return metrics["compile_s"]


def test_compilers_that_no_longer_run_side_by_side_take_longer_for_the_same_cpu_time():
    assert with_two_cores(f"{COMPILER} & {COMPILER}; wait") < 0.8 < with_two_cores(f"{COMPILER}; {COMPILER}")


def test_parallel_work_after_the_compile_is_no_part_of_it():
    assert with_two_cores(f"{COMPILER} & {COMPILER}; wait", until=time.perf_counter()) == 1


def test_a_wait_counts_unless_it_is_a_steady_step_s():
    assert with_two_cores(f"sleep 1; {COMPILER}") > 1.5
    assert with_two_cores("sleep 0.2", weight=-1) <= 1
