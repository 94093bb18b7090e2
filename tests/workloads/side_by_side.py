"""Workloads and a device that note what ran when, and on which cores."""

import json
import os
import threading
import time
from pathlib import Path

import torch
from torch._inductor.runtime.benchmarking import benchmarker

import speedtrap

EXTRA_S = 0


def note(what, start=None):
    now = time.perf_counter()
    with Path("notes").open("a") as notes:
        print(json.dumps([what, os.getpid(), start or now, now, sorted(os.sched_getaffinity(0))]), file=notes)


def kernel(what):
    start = time.perf_counter()
    time.sleep(0.002 + EXTRA_S)
    note(what, start)


def backend(graph, _):
    """It goes on only once another cell is compiling too."""
    Path(f"compiling-{os.getpid()}").touch()
    note("compile")
    while len(list(Path().glob("compiling-*"))) < 2:
        time.sleep(0.01)
    benchmarker.benchmark_cpu(lambda: kernel("autotuning"), warmup=5, rep=20)
    note("compile")
    return graph.forward


def slows_eager(graph, _):
    """For its whole process, in a way that no setting shows."""
    global EXTRA_S
    EXTRA_S = 0.05
    return graph.forward


def keeps_running():
    while True:
        note("alive")
        time.sleep(0.005)


@torch.library.custom_op("notes::copy", mutates_args=())
def copy(x: torch.Tensor) -> torch.Tensor:
    kernel("step")
    return x.clone()


copy.register_fake(torch.empty_like)


def noting(step=lambda x: copy(x) + 1):
    threading.Thread(target=keeps_running, daemon=True).start()
    return speedtrap.Workload(step, torch.ones(3))


@speedtrap.workload
def first():
    return noting()


@speedtrap.workload
def second():
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    return noting()


@speedtrap.workload
def wants_a_port():
    is_first_try = not Path("tried").exists()
    Path("tried").touch()
    if is_first_try:
        raise OSError("another has the port")
    note("tried again")
    return noting()


class Shared(speedtrap.Device):
    torch_type = "cpu"
    fork_safe = is_shareable = True

    def synchronize(self):
        pass

    def time_step(self, step):
        start = time.perf_counter()
        seconds = super().time_step(step)
        note("timing", start)
        return seconds
