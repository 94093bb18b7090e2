"""The conditions of PyTorch's benchmarks/gpt_fast: how it tunes, and where its targets hold."""

from __future__ import annotations

from speedtrap.core.workload import Context, Target

# Both boards have the same memory. "A100" alone would also match the 80 GB ones, whose memory is faster.
_A100_40GB = ("A100-SXM4-40GB", "A100-PCIE-40GB")


def on_a100(config: str, **least: float) -> list[Target]:
    return [Target(device, metric, value, (config,)) for device in _A100_40GB for metric, value in least.items()]


def tuning(context: Context) -> dict[str, bool]:
    """The targets assume it. On a GPU it also turns a one-row product into a reduction, which int8's cast can join."""
    return {"coordinate_descent_tuning": True} if context.device == "cuda" else {}
