"""Each holds a known number of bytes, briefly."""

import numpy
import torch

import speedtrap

BYTES = 200_000_000


@torch.compiler.disable
def _in_torch(x):
    return torch.ones(BYTES // 4, dtype=torch.float32, device=x.device)[:: 1 << 20].sum()


@torch.compiler.disable
def _in_numpy(x):
    return float(numpy.ones(BYTES // 8)[:: 1 << 20].sum())


@speedtrap.workload
def torch_allocation():
    return speedtrap.Workload(lambda x: x.sin() + _in_torch(x), torch.randn(8))


@speedtrap.workload
def numpy_allocation():
    return speedtrap.Workload(lambda x: x.sin() + _in_numpy(x), torch.randn(8))


@speedtrap.workload
def fused_away():
    """Eager makes the whole product; the compiler needs none of it."""
    return speedtrap.Workload(lambda a, b: (a[:, None] * b).amax(1), (torch.randn(5000), torch.randn(10_000)))


@speedtrap.workload
def weights():
    return speedtrap.Workload(torch.nn.Embedding(BYTES // 400, 100), torch.arange(4))
