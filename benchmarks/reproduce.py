"""Runs `speedtrap reproduce` on real miscompiles, and on a fault planted in ResNet-18.

    python benchmarks/reproduce.py [--part ten|rest|resnet] [--also FILE.py] [-k REGEX] [--out DIR]

`ten` is a seeded draw from the workloads that `run` calls wrong, and `rest` is the others.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import random
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from common import timed

WORKLOADS = Path(__file__).with_name("workloads")


def with_cpu_seconds(command: list[str]) -> tuple[str, float, float]:
    """Standard output, wall seconds, and the CPU seconds of the whole process tree, sampled twice a second."""
    start, most = time.perf_counter(), 0.0
    with tempfile.TemporaryFile("w+") as output:
        process = psutil.Popen(command, stdout=output, stderr=subprocess.DEVNULL)
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                tree = [process, *process.children(recursive=True)]
                most = max(most, sum(sum(member.cpu_times()[:4]) for member in tree))
            time.sleep(0.5)
        output.seek(0)
        return output.read(), time.perf_counter() - start, most


def wrong_cells(speedtrap: list[str], runs: dict[str, list[str]]) -> list[tuple[str, str]]:
    """Each as its workload and its run. A run that the store has already is not measured again."""
    stored, found = timed([*speedtrap, "show", "--format", "json"])[1] if Path(speedtrap[-1]).exists() else "", []
    for name, arguments in runs.items():
        if f'"{name}"' not in stored:
            timed([*speedtrap, "run", *arguments, "--device", "cpu", "--name", name])
        outcomes = json.loads(timed([*speedtrap, "show", name, "--format", "json"])[1])["outcomes"]
        found += [(outcome["cell"]["workload"], name) for outcome in outcomes if outcome["status"] == "wrong"]
    return sorted(found)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--part", choices=["ten", "rest", "resnet"], default="ten")
    parser.add_argument("--also", action="append", default=[], help="more workloads, for inference")
    parser.add_argument("--out", type=Path, default=Path("reproductions"), help="for the store and the scripts")
    parser.add_argument("-k", "--select", default="", help="of that part, only the workloads whose name matches")
    arguments = parser.parse_args()
    speedtrap = [sys.executable, "-m", "speedtrap", "--store", str(arguments.out / "store")]
    if arguments.part == "resnet":
        cells = wrong_cells(speedtrap, {"resnet": [str(WORKLOADS / "planted_resnet.py")]})
    else:
        runs = {
            "inference": [str(WORKLOADS / "miscompiles.py"), *arguments.also],
            "training": [str(WORKLOADS / "miscompiles_training.py"), "--mode", "training"],
        }
        every = wrong_cells(speedtrap, runs)
        ten = random.Random(0).sample(every, 10)
        cells = [cell for cell in every if (cell in ten) == (arguments.part == "ten")]
    cells = [cell for cell in cells if re.search(arguments.select, cell[0])]
    written = 0
    for workload, run in cells:
        script = arguments.out / f"{workload}.py"
        said, wall_s, cpu_s = with_cpu_seconds(
            [*speedtrap, "reproduce", run, workload, "--out", str(script), "--force"]
        )
        written += said.startswith("Wrote")
        result = " ".join(re.findall(r"^(?:The fault |No graph|Cut down|IT HOLDS|No script).*", said, re.MULTILINE))
        print(f"{workload}: {wall_s:.0f} s, {cpu_s:.0f} CPU s. {result}", flush=True)
    print(f"{written} of {len(cells)} reproduced")


if __name__ == "__main__":
    main()
