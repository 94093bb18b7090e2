"""Holds the micro suite's figures against plain timing loops and counts by hand, on the CPU.

    python benchmarks/micro_truth.py [KERNEL]...

The plain side shares no code with the suite. `half` names the last check, in which a kernel does its work twice and
must score half. Exits 1 if a figure is more than 10% off twice. Run it on an idle machine. The runs are kept
only if SPEEDTRAP_STORE is set.
"""

import functools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time

import torch
from torch.nn import functional

import speedtrap

ALLOWED = 0.10
# The two sides are timed half a minute apart, and a virtual machine's speed can shift by more than is allowed.
# A wrong count or timer is off every time. Each attempt is printed.
ATTEMPTS = 2
WIDTHS = (1024, 4096, 8192, 16384)
BF16 = torch.bfloat16


def _vector(width):
    return torch.randn(width, dtype=BF16)


def _matrix(*shape, dtype=BF16):
    # The values do not change the time, and drawing gigabytes of them would take longer than the rest.
    return torch.ones(shape, dtype=dtype)


# Each gives, for every size, a function, its arguments and its work in the metric's unit.
def mlp_layer_norm_gelu(dtype):
    def mlp(x, *layers):
        for matrix, bias, gain, shift in layers:
            x = functional.layer_norm(functional.linear(x, matrix, bias), gain.shape, gain, shift)
        return x

    def layer(inputs, outputs):
        return _matrix(outputs, inputs), _vector(outputs), _vector(outputs), _vector(outputs)

    for width in WIDTHS:
        yield mlp, (_vector(width), layer(width, 14336), layer(14336, width)), 2 * width * 14336 + 2 * 14336 * width


def layer_norm(dtype):
    for width in WIDTHS:
        x = _vector(width).repeat(4096, 1)
        yield functional.layer_norm, (x, (width,), torch.randn(width), torch.randn(width)), 2 * x.nbytes / 1e9


def gather_gemv(dtype):
    for width in WIDTHS:
        stack = _matrix(8, width, width, dtype=dtype)
        arguments = (stack, torch.tensor([3, 5]), _vector(width))
        yield (lambda stack, chosen, x: stack[chosen].to(BF16) @ x), arguments, 2 * stack[0].nbytes / 1e9


def gemv(dtype):
    for width in WIDTHS:
        matrix = _matrix(width, width, dtype=dtype)
        yield (lambda matrix, x: matrix.to(BF16) @ x), (matrix, _vector(width)), matrix.nbytes / 1e9


def attention(dtype):
    for length in (512, 1024, 2048, 4096):
        arguments = tuple(torch.randn(3, 1, 16, length, 128, dtype=BF16))
        products = 16 * (2 * length * 128 * length + 2 * length * length * 128)
        yield functional.scaled_dot_product_attention, arguments, products


PLAIN = {
    mlp_layer_norm_gelu: "flop_s",
    layer_norm: "bandwidth_gb_s",
    gather_gemv: "bandwidth_gb_s",
    gemv: "bandwidth_gb_s",
    attention: "flop_s",
}


def _repeated_gemv(times):
    """Only one product is declared. They form a chain, or the compiler would share one loop between them."""
    matrices = [_matrix(16384, 16384) for _ in range(times)]

    def chain(x):
        for matrix in matrices:
            x = matrix @ x
        return x

    return speedtrap.Workload(chain, _vector(16384), bytes=matrices[0].nbytes)


@speedtrap.workload
def once():
    return _repeated_gemv(1)


@speedtrap.workload
def twice():
    return _repeated_gemv(2)


def seconds_a_call(function, arguments):
    """The middle one of five loops, each of at least 0.2 s."""
    function(*arguments)
    loops = []
    for _ in range(5):
        calls, start = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < 0.2:
            function(*arguments)
            calls += 1
        loops.append(elapsed / calls)
    return statistics.median(loops)


def plain_rate(kernel, dtype):
    torch.compiler.reset()
    return statistics.fmean(
        work / seconds_a_call(torch.compile(function, dynamic=False), arguments)
        for function, arguments, work in kernel(getattr(torch, dtype))
    )


def speedtrap_run(*arguments):
    with tempfile.TemporaryDirectory() as store:
        command = [sys.executable, "-m", "speedtrap", "run", *arguments, "--device=cpu", "--format=json"]
        return json.loads(subprocess.check_output(command, env={"SPEEDTRAP_STORE": store, **os.environ}))


def agrees(label, figure, expected):
    difference = figure / expected - 1
    print(f"{label:<46}{figure:>11.4g}{expected:>11.4g}{difference:>+9.1%}", flush=True)
    return abs(difference) <= ALLOWED


def matches_plain_loop(kernel):
    metric = PLAIN[kernel]
    results = [
        agrees(
            f"{cell['workload']} {cell['dtype']} {metric}", cell["metrics"][metric], plain_rate(kernel, cell["dtype"])
        )
        for cell in speedtrap_run(f"micro:{kernel.__name__}")
    ]
    return all(results)


def scores_half():
    scores = {
        cell["workload"]: cell["metrics"]["bandwidth_gb_s"] for cell in speedtrap_run(__file__, "--dtype=bfloat16")
    }
    return agrees("twice the work, against half of once", scores["twice"], scores["once"] / 2)


def main(names):
    checks = {kernel.__name__: functools.partial(matches_plain_loop, kernel) for kernel in PLAIN} | {
        "half": scores_half
    }
    if set(names) - set(checks):
        sys.exit(f"Choose from {', '.join(checks)}.")
    print(f"{'':<46}{'speedtrap':>11}{'expected':>11}{'off by':>9}")
    failed = [name for name in names or checks if not any(checks[name]() for _ in range(ATTEMPTS))]
    if failed:
        sys.exit(f"More than {ALLOWED:.0%} off each time: {', '.join(failed)}.")


if __name__ == "__main__":
    main(sys.argv[1:])
