"""How often `speedtrap compare` reports a change that is not there, and finds a slowdown of 10% that is.

    python benchmarks/compare_rates.py [--times 30] [--only itself|planted] [--compile-time] [COMPARE'S OPTIONS]...

It makes a git repository whose model has ten equal layers in one commit and eleven in the next, and compares the
first with itself and with the second, in turn. With --compile-time only that is judged, and the second commit has the
same ten layers but makes each compile do a tenth more work.
"""

from __future__ import annotations

import argparse
import collections
import json
import os
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import timed

MODEL = """
import torch, speedtrap

@speedtrap.workload
def layers():
    layer = torch.nn.Linear(256, 256)
    return speedtrap.Workload(torch.nn.Sequential(*[layer] * {layers}), torch.randn(256, 256))
"""
TO_COMPILE = """
import os, time, torch, speedtrap
from torch._dynamo import convert_frame

def cpu_seconds():
    return time.process_time() + sum(os.times()[2:4])

def slower(*arguments, compile_frame=convert_frame._compile, **options):
    start = cpu_seconds()
    compiled = compile_frame(*arguments, **options)
    end = start + (cpu_seconds() - start) * {layers} / 10
    while cpu_seconds() < end:
        sum(range(10000))
    return compiled

convert_frame._compile = slower

@speedtrap.workload
def layers():
    parts = [part for _ in range(10) for part in (torch.nn.Linear(64, 64), torch.nn.GELU())]
    return speedtrap.Workload(torch.nn.Sequential(*parts), torch.randn(64, 64))
"""
# Each is held against the tag `ten`.
NEW_SIDES = {"itself": "git:ten", "planted": "git:eleven"}


def make_repository(model: str) -> None:
    git = ["git", "-c", "user.name=benchmark", "-c", "user.email=benchmark@example.invalid"]
    subprocess.run([*git, "init", "--quiet"], check=True)
    for tag, layers in (("ten", 10), ("eleven", 11)):
        Path("model.py").write_text(model.format(layers=layers))
        for arguments in (["add", "."], ["commit", "--quiet", "-m", tag], ["tag", tag]):
            subprocess.run([*git, *arguments], check=True)


def until_latency_is_judged(command: list[str]) -> tuple[float, str]:
    """A verdict is final, so the rest of the budget, which would go to compile time, need not be waited for."""
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        if any(re.search(r"latency \S+ \(", line) for line in process.stderr):
            process.send_signal(signal.SIGINT)
        output = process.stdout.read()
    return time.perf_counter() - start, output


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--times", type=int, default=30)
    parser.add_argument("--only", choices=NEW_SIDES)
    parser.add_argument("--compile-time", action="store_true")
    arguments, options = parser.parse_known_args()
    if arguments.compile_time:
        options += ["--metric=compile_s", "--metric=compile_cpu_s"]
    command = [sys.executable, "-m", "speedtrap", "compare", "model.py", "--base=git:ten", "--format=json", *options]
    taken = collections.defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        make_repository(TO_COMPILE if arguments.compile_time else MODEL)
        for _ in range(arguments.times):
            for name in [arguments.only] if arguments.only else NEW_SIDES:
                run = until_latency_is_judged if name == "planted" and not arguments.compile_time else timed
                seconds, output = run([*command, f"--new={NEW_SIDES[name]}"])
                [cell] = json.loads(output)["cells"]
                taken[name].append(cell | {"seconds": seconds})
                print(
                    json.dumps({"kind": name, "seconds": seconds, "load": os.getloadavg()[0], **cell}), file=sys.stderr
                )
    for name, cells in taken.items():
        changed = sum(any(m["verdict"] in ("better", "worse") for m in cell["metrics"].values()) for cell in cells)
        print(f"{name}: {changed} of {len(cells)} report a change; {sum(c['regression'] for c in cells)} a regression")
        took = sorted(cell["seconds"] for cell in cells)
        print(f"  {statistics.median(took):.0f} s in the median, {took[-1]:.0f} s at most")
        for metric in cells[0]["metrics"]:
            figures = [cell["metrics"][metric] for cell in cells]
            ratios, pairs = [each["ratio"] for each in figures], [len(each["ratios"]) for each in figures]
            verdicts = dict(collections.Counter(each["verdict"] for each in figures))
            print(
                f"  {metric}: {verdicts}, {min(ratios):.3f} to {max(ratios):.3f}, {statistics.fmean(pairs):.1f} pairs"
            )


if __name__ == "__main__":
    main()
