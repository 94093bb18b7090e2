"""The checks that matter most on a GPU, within ten minutes. Exits 1 unless all of them pass.

python benchmarks/gpu_checks.py [--device cuda:1] [--logs DIR]
python benchmarks/gpu_checks.py --device cpu    # the same steps, at small sizes
"""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from speedtrap.core.metrics import describe


class Step(NamedTuple):
    name: str
    seconds: int
    """Its share of the ten minutes. What a step leaves, the next one gets."""
    arguments: str
    read: Callable[[str], str]
    """From its output to its figures. Raises `KeyError` if one is missing."""


def figures(*metrics: str) -> Callable[[str], str]:
    def read(output: str) -> str:
        (cell,) = json.loads(output)
        if cell["status"] != "pass":
            raise KeyError(f"pass, but {cell['status']}: {cell.get('reason')}")
        return ", ".join(f"{describe(name).label} {describe(name).format(cell['metrics'][name])}" for name in metrics)

    return read


def compared(output: str) -> str:
    (cell,) = json.loads(output)["cells"]
    latency = cell["metrics"]["latency_ms"]
    return f"latency {latency['ratio'] - 1:+.1%} in {len(latency['ratios'])} pairs, {latency['verdict']}"


def steps(on_cpu: bool) -> list[Step]:
    model, graphs = ("smoke:gpt", "default") if on_cpu else ("huggingface:DistillGPT2", "cudagraphs")
    return [
        Step("self-test", 220, "doctor --self-test", lambda output: output.splitlines()[-1]),
        Step(
            "training",
            120,
            f"run {model} --mode training --dtype amp --config {graphs} --format json",
            figures("speedup", "latency_ms", "compile_s", "peak_memory_bytes"),
        ),
        Step(
            "micro",
            70,
            "run micro:gemv --dtype int8 --format json",
            figures("speedup", "bandwidth_gb_s", "peak_bandwidth_share"),
        ),
        Step(
            "generate",
            80,
            f"run generate:llama_reduced --dtype int8 --config {graphs} --format json",
            figures("speedup", "tokens_s", "first_token_ms"),
        ),
        # The same on both sides, so that a regression is a false alarm.
        Step(
            "compare",
            105,
            f"compare smoke:mlp_mixer --new config:{graphs} --config {graphs} --budget 60 --format json",
            compared,
        ),
    ]


def attempt(step: Step, device: str, logs: Path, deadline: float) -> tuple[bool, str]:
    command = [sys.executable, "-m", "speedtrap", *step.arguments.split(), "--device", device, "--store", "store"]
    output, errors = logs / f"{step.name}.out", logs / f"{step.name}.log"
    with output.open("w") as out, errors.open("w") as err:
        try:
            # Its workers end with it, even if it is killed.
            ended = subprocess.run(command, cwd=logs, stdout=out, stderr=err, timeout=deadline - time.monotonic())
        except subprocess.TimeoutExpired:
            return False, f"out of time; see {errors}"
    if ended.returncode:
        return False, f"exit code {ended.returncode}; see {output} and {errors}"
    try:
        return True, step.read(output.read_text())
    except KeyError as error:
        return False, f"no {error.args[0]}; see {output}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--logs", type=Path, help="for each step's output, and the store")
    options = parser.parse_args()
    logs = options.logs or Path(tempfile.mkdtemp(prefix="speedtrap-gpu-checks-"))
    logs.mkdir(parents=True, exist_ok=True)
    deadline, failed = time.monotonic(), False
    for step in steps(options.device == "cpu"):
        start, deadline = time.monotonic(), deadline + step.seconds
        passed, detail = attempt(step, options.device, logs, deadline)
        print(f"{'ok' if passed else 'NO'}  {step.name:<10} {time.monotonic() - start:4.0f} s  {detail}", flush=True)
        failed |= not passed
    print(f"Logs: {logs}")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
