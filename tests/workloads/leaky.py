"""Workloads that give away what is in their variables."""

import json
import os
import pprint

import torch

import speedtrap

SECRETS = {name: os.environ[name] for name in os.environ["LEAKED"].split()}


@speedtrap.workload
def raises():
    pprint.pprint(SECRETS, width=50)
    print(json.dumps(repr(SECRETS)), *SECRETS.values())
    raise RuntimeError(f"cannot log in with {SECRETS!r} or {json.dumps(SECRETS)}")


@speedtrap.workload
def explains():
    # As torch reads them on ROCm, where the first wins over CUDA's own.
    visible = os.environ.get("HIP_VISIBLE_DEVICES", os.environ["CUDA_VISIBLE_DEVICES"])
    tolerance = speedtrap.Tolerance(0.1, f"{SECRETS!r}, and GPUs {visible}")
    return speedtrap.Workload(torch.sin, torch.ones(4), tolerance=tolerance)


@speedtrap.workload
def names_its_output():
    token = SECRETS["GH_PAT"]
    return speedtrap.Workload(lambda x: {token: x * 2}, torch.ones(4))
