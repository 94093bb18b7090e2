"""Tiny workloads that note when and where they are built, and wait while a file `hold-NAME` exists."""

import os
import time
from pathlib import Path

import torch

import speedtrap


def _gated(name):
    with Path("built").open("a") as log:
        print(name, os.environ.get("SPEEDTRAP_SCRATCH_DIR"), os.environ.get("SLURM_JOB_ID"), file=log)
    while Path(f"hold-{name}").exists():
        time.sleep(0.05)
    return speedtrap.Workload(lambda x: x + 1, torch.ones(3))


@speedtrap.workload
def a():
    return _gated("a")


@speedtrap.workload
def b():
    return _gated("b")


@speedtrap.workload
def c():
    return _gated("c")


@speedtrap.workload
def d():
    return _gated("d")
