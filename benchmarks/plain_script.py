"""What a careful person would write without speedtrap: `plain_script.py FILE.py CLASS`. Prints JSON."""

import json
import runpy
import statistics
import sys
import time

import torch


def seconds(function, inputs):
    start = time.perf_counter()
    function(*inputs)
    return time.perf_counter() - start


def median_seconds(function, inputs):
    end = time.perf_counter() + 1.5
    times = [seconds(function, inputs) for _ in range(10)]
    while time.perf_counter() < end:
        times.append(seconds(function, inputs))
    return statistics.median(times)


torch.set_grad_enabled(False)
torch.compile(lambda x: x.cos() + 1)(torch.ones(64))
model = runpy.run_path(sys.argv[1])[sys.argv[2]]().eval()
inputs = model.get_example_inputs()
eager = median_seconds(model, inputs)
compiled = torch.compile(model)
first = seconds(compiled, inputs)
steady = median_seconds(compiled, inputs)
print(json.dumps({"latency_ms": steady * 1e3, "eager_latency_ms": eager * 1e3, "compile_s": first - steady}))
