from typing import Any

from speedtrap.core.suite import Entry, Suite

# The widths of PyTorch's benchmarks/gpt_fast.
_WIDTHS = [1024, 4096, 8192, 16384]


def _kernel(name: str, *dtypes: str, **shape: Any) -> Entry:
    return Entry(name, f"speedtrap.suites.micro.workloads:{name}", shape, modes=("inference",), dtypes=dtypes)


SUITE = Suite(
    "micro",
    "single kernels, in GB/s or FLOP/s and as a share of the device's peak",
    [
        _kernel("mlp_layer_norm_gelu", "bfloat16", widths=_WIDTHS, hidden=14336),
        _kernel("layer_norm", "bfloat16", widths=_WIDTHS, rows=4096),
        _kernel("gather_gemv", "int8", "bfloat16", widths=_WIDTHS, experts=8, chosen=[3, 5]),
        _kernel("gemv", "int8", "bfloat16", widths=_WIDTHS),
        _kernel("attention", "bfloat16", lengths=[512, 1024, 2048, 4096], heads=16, head_width=128),
    ],
)
