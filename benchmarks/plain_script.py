"""The latency that a careful person would measure without speedtrap: `plain_script.py FILE.py CLASS`. Prints JSON."""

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


torch.set_grad_enabled(False)
model = runpy.run_path(sys.argv[1])[sys.argv[2]]().eval()
compiled, inputs = torch.compile(model), model.get_example_inputs()
compiled(*inputs)
end = time.perf_counter() + 1
times = [seconds(compiled, inputs) for _ in range(10)]
while time.perf_counter() < end:
    times.append(seconds(compiled, inputs))
print(json.dumps({"latency_ms": statistics.median(times) * 1e3}))
