"""Holds a cell's figures in a full plan against the same cell alone, and against a plain script, in alternating rounds.

    python benchmarks/truth.py FILE.py CLASS CLASS... [--rounds N]

The plan is all the classes under `default` and `freezing`, in each of the four orders in turn.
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

# Left to itself, glibc makes the script's times depend on what it happened to free before; see page_faults.py.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}
RATIOS = (("latency_ms", "alone"), ("compile_cpu_s", "alone"), ("compile_s", "alone"), ("latency_ms", "plain"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("classes", nargs="+")
    parser.add_argument("--rounds", type=int, default=20)
    arguments = parser.parse_args()
    taken = collections.defaultdict(list)
    # The script is asked only for its latency, so it may keep its compiles.
    with tempfile.TemporaryDirectory() as cache:
        for number in range(arguments.rounds):
            order = arguments.classes[:: -1 if number % 2 else 1]
            sources = [f"{arguments.file}:{name}" for name in order]
            configs = ["--config=default", "--config=freezing"][:: -1 if number // 2 % 2 else 1]
            _, outcomes = speedtrap_run(*sources, "--device=cpu", *configs)
            by_default = [outcome for outcome in outcomes if outcome["cell"]["config"] == "default"]
            for name, source, outcome in zip(order, sources, by_default, strict=True):
                taken[name, "plan"].append(outcome["metrics"])
                taken[name, "alone"].append(speedtrap_run(source, "--device=cpu")[1][0]["metrics"])
                script = [sys.executable, str(Path(__file__).with_name("plain_script.py")), str(arguments.file), name]
                variables = KEEP_FREED_MEMORY | {"TORCHINDUCTOR_CACHE_DIR": cache}
                taken[name, "plain"].append(json.loads(timed(script, variables)[1]))
    print("In the plan, over the other: the median of the rounds' ratios, and their quartiles")
    for name in arguments.classes:
        for metric, other in RATIOS:
            rounds = zip(taken[name, "plan"], taken[name, other], strict=True)
            low, middle, high = statistics.quantiles([ours[metric] / theirs[metric] for ours, theirs in rounds])
            print(f"{name:20}{metric:16}{other:8}{middle:.3f} ({low:.3f} to {high:.3f})")


if __name__ == "__main__":
    main()
