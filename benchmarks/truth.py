"""Holds speedtrap's figures against a plain script's, over alternating runs.

    python benchmarks/truth.py FILE.py CLASS CLASS... [--rounds N]

The classes run in the order given and then reversed, so the outer ones are measured both first and last.
"""

from __future__ import annotations

import argparse
import collections
import json
import statistics
import sys
import tempfile
from pathlib import Path

from common import speedtrap_run, timed

METRICS = ("latency_ms", "eager_latency_ms", "compile_s")
# Left to itself, glibc makes the script's times depend on what it happened to free before; see page_faults.py.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("classes", nargs="+")
    parser.add_argument("--rounds", type=int, default=6)
    arguments = parser.parse_args()
    taken = collections.defaultdict(list)
    for number in range(arguments.rounds):
        order = arguments.classes[:: -1 if number % 2 else 1]
        _, outcomes = speedtrap_run(*(f"{arguments.file}:{name}" for name in order), "--device", "cpu")
        for name, outcome in zip(order, outcomes, strict=True):
            place = "first" if name == order[0] else "last" if name == order[-1] else "middle"
            taken[name, place].append(outcome["metrics"])
            with tempfile.TemporaryDirectory() as cache:
                script = [sys.executable, str(Path(__file__).with_name("plain_script.py")), str(arguments.file), name]
                variables = KEEP_FREED_MEMORY | {"TORCHINDUCTOR_CACHE_DIR": cache}
                taken[name, "plain"].append(json.loads(timed(script, variables)[1]))
    print(f"{'speedtrap ÷ plain script':30}", *(f"{metric:>34}" for metric in METRICS))
    for (name, place), runs in sorted(taken.items()):
        cells = []
        for metric in METRICS:
            values = [run[metric] for run in runs]
            ratio = statistics.median(values) / statistics.median(run[metric] for run in taken[name, "plain"])
            cells.append(f"{ratio:.3f} ({min(values):.3g} to {max(values):.3g})")
        print(f"{f'{name} {place}':30}", *(f"{cell:>34}" for cell in cells))
    _, outcomes = speedtrap_run(*(f"{arguments.file}:{name}" for name in order), "--device", "cpu", "--config", "eager")
    print(
        "backend eager:",
        ", ".join(f"{each['cell']['workload']} {each['metrics']['speedup']:.3f}x" for each in outcomes),
    )


if __name__ == "__main__":
    main()
