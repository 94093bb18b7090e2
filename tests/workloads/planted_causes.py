"""Workloads that each change in one way once a file `planted` lies beside this one.

Most are a matrix product, which needs no C++ compiler and so compiles in a fraction of a second.
"""

import os
import subprocess
import sys
import time
from pathlib import Path

import torch
from torch._dynamo.output_graph import OutputGraph
from torch._inductor import config, lowering
from torch._inductor.fx_passes import post_grad

import speedtrap

PLANTED = Path(__file__).with_name("planted").exists()
aten = torch.ops.aten


def _product(function=lambda x: x @ x, size=8):
    return speedtrap.Workload(function, torch.randn(size, size))


def _elementwise(function):
    return speedtrap.Workload(function, torch.randn(1 << 18))


def _slow_down(owner, name):
    function = getattr(owner, name)

    def slow(*arguments, **options):
        time.sleep(3)
        return function(*arguments, **options)

    setattr(owner, name, slow if PLANTED else function)


def _logs(x):
    x = x @ x
    if PLANTED:
        print(end="")  # The private break.
    return x @ x


@speedtrap.workload
def graph_break():
    return _product(_logs)


def _labelled(x, label):
    if PLANTED and label == "private label":  # The private guard.
        return x @ x.T
    return x @ x


@speedtrap.workload
def guard():
    labels = ("private label", "another")
    return speedtrap.Workload(_labelled, [speedtrap.Inputs(torch.randn(8, 8), label) for label in labels])


@speedtrap.workload
def slow_lowering():
    relu, exp, log = (lowering.lowerings[op.default] for op in (aten.relu, aten.exp, aten.log))
    if PLANTED:
        lowering.lowerings[aten.relu.default] = lambda x: relu(log(exp(log(exp(log(exp(x)))))))
    return _elementwise(torch.relu)


@speedtrap.workload
def lost_fusion():
    if PLANTED:
        lowering.lowerings[aten.add.Tensor] = lowering.fallback_handler(aten.add.Tensor, add_to_fallback_set=False)
    return _elementwise(lambda x: (x * 2 + x).relu())


@speedtrap.workload
def flipped_default():
    if PLANTED:
        config.cpp.simdlen = 1
    return _elementwise(torch.tanh)


@speedtrap.workload
def slow_dynamo_pass():
    _slow_down(OutputGraph, "remove_unused_graphargs")
    return _product()


@speedtrap.workload
def slow_inductor_pass():
    _slow_down(post_grad, "reorder_for_locality")
    return _product()


@torch.library.custom_op("planted::library", mutates_args=())
def _library(x: torch.Tensor) -> torch.Tensor:
    time.sleep(0.02 if PLANTED else 0.002)
    return x.clone()


_library.register_fake(torch.empty_like)


@speedtrap.workload
def slow_library():
    return _product(lambda x: _library(x @ x))


@speedtrap.workload
def bypassed_cache():
    if PLANTED:
        config.post_grad_custom_post_pass = lambda graph: None
    return _product()


@speedtrap.workload
def busy_machine():
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    spin = "import time; end = time.time() + 60\nwhile time.time() < end: pass"
    for _ in range(4 * PLANTED):
        subprocess.Popen([sys.executable, "-c", spin], start_new_session=True)
    return _product(size=768)
