"""One model many times over, in turn with the diagnostics recorded and without. Each cell has a process of its own."""

import os

import torch
from torch import nn

import speedtrap


class Model(nn.Module):
    """With a graph break, so that every listener has something to hear."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(256, 256), nn.Linear(256, 256)

    def forward(self, x):
        x = self.first(x).relu()
        torch._dynamo.graph_break()
        return self.second(x)


def _stop_recording():
    from speedtrap.worker import measure
    from speedtrap.worker.compiler.diagnostics import Recorder

    for owner, method in (
        (Recorder, "begin_compile"),
        (Recorder, "record_compile"),
        (measure._Measurement, "_profile_kernels"),
    ):
        assert hasattr(owner, method)
        setattr(owner, method, lambda *_: None)


def _add(name, is_recorded):
    def build():
        if not is_recorded:
            _stop_recording()
        return speedtrap.Workload(Model(), torch.randn(64, 256))

    build.__name__ = build.__qualname__ = name
    globals()[name] = speedtrap.workload(build)


for pair in range(int(os.environ.get("PAIRS", "1"))):
    for place in range(2):
        is_recorded = (pair + place) % 2 == 0
        _add(f"pair{pair:03}_{place}_{'with' if is_recorded else 'without'}", is_recorded)
