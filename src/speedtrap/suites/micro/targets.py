"""The targets of PyTorch's benchmarks/gpt_fast, which were set on an A100 with 40 GB and say nothing of any other."""

from __future__ import annotations

from speedtrap.core.workload import Target

# Both boards have the same memory. "A100" alone would also match the 80 GB ones, whose memory is faster.
_A100_40GB = ("A100-SXM4-40GB", "A100-PCIE-40GB")


def on_a100(**least: float) -> list[Target]:
    return [Target(device, metric, value) for device in _A100_40GB for metric, value in least.items()]
