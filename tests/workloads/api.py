"""Workloads that use each part of the documented API."""

import dataclasses

import numpy
import torch
from torch import nn

import speedtrap
from speedtrap import Inputs, Tolerance, Workload


@dataclasses.dataclass
class Result:
    scores: torch.Tensor
    extras: dict


class Masked(nn.Linear):
    def forward(self, x, *, mask, scale=1.0):
        scores = super().forward(x) * mask * scale
        return Result(scores, {"best": scores.argmax(-1), "label": "text", "nothing": None})


def slightly_off(x):
    return x.sin() * (1.003 if torch.compiler.is_compiling() else 1.0)


@speedtrap.workload
def keywords():
    return Workload(Masked(8, 8), lambda: Inputs(torch.randn(4, 8), mask=torch.rand(4, 8) > 0.5, scale=2.0))


@speedtrap.workload
def wrong_on_third_set():
    def model(x):
        return x + (len(x) == 7 and torch.compiler.is_compiling())

    return Workload(model, [torch.randn(3), torch.randn(5), torch.randn(7)])


@speedtrap.workload
def strict():
    return Workload(slightly_off, torch.randn(100))


@speedtrap.workload
def tolerant():
    return Workload(slightly_off, torch.randn(100), tolerance=Tolerance(0.01, "approximate on purpose"))


@speedtrap.workload
def own_check_passes():
    return Workload(slightly_off, torch.randn(100), check=lambda compiled, eager: compiled.argmax() == eager.argmax())


@speedtrap.workload
def own_check_fails():
    return Workload(slightly_off, torch.randn(100), check=torch.testing.assert_close)


@speedtrap.workload
def unavailable(context):
    raise speedtrap.Unavailable(f"needs more than a {context.device}")


@speedtrap.workload
def unseeded_weights():
    model = nn.Linear(8, 8)
    model.weight.data = torch.from_numpy(numpy.random.default_rng().normal(size=(8, 8)))
    return Workload(model, torch.randn(4, 8))


@speedtrap.workload
def lazy():
    return Workload(nn.Sequential(nn.LazyLinear(8), nn.Tanh()), torch.randn(4, 8))
