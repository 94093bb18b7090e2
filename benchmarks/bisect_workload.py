"""How long it takes to bisect a slowdown of an Inductor workload over 32 commits.

    python benchmarks/bisect_workload.py [--times 1] [--layers 20] [--old FOLDER] [BISECT'S OPTIONS]...

Each commit edits the model's file. From a random one on, the model has 15% more layers. With --old, the `src` folder
of another version of speedtrap searches the same histories, in turn with this one.
"""

from __future__ import annotations

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from common import cpu_seconds, timed

COMMITS, SLOWDOWN = 32, 0.15
MODEL = """# Commit {number}
import torch, speedtrap

@speedtrap.workload
def encoder():
    layer = torch.nn.TransformerEncoderLayer(128, 4, 256, activation=torch.nn.SiLU(), batch_first=True)
    return speedtrap.Workload(torch.nn.Sequential(*[layer] * {layers}), torch.randn(1, 32, 128))
"""


def make_repository(layers: int, culprit: int) -> list[str]:
    git = ["git", "-c", "user.name=benchmark", "-c", "user.email=benchmark@example.invalid"]
    subprocess.run([*git, "init", "--quiet"], check=True)
    for number in range(COMMITS + 1):
        count = round(layers * (1 + SLOWDOWN * (number >= culprit)))
        Path("model.py").write_text(MODEL.format(number=number, layers=count))
        for arguments in (["add", "."], ["commit", "--quiet", "-m", f"Commit {number}"]):
            subprocess.run([*git, *arguments], check=True)
    return subprocess.check_output([*git, "rev-list", "--reverse", "HEAD"], text=True).split()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--times", type=int, default=1)
    parser.add_argument("--layers", type=int, default=20)
    parser.add_argument("--old", type=Path)
    arguments, options = parser.parse_known_args()
    versions = {"this": {}} | ({"old": {"PYTHONPATH": str(arguments.old.absolute())}} if arguments.old else {})
    print("| Version | Right | Builds | Runs | Wall s | CPU s | Load |\n| --- | --- | --: | --: | --: | --: | --: |")
    for seed in range(arguments.times):
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            commits = make_repository(arguments.layers, culprit := random.Random(seed).randint(1, COMMITS))
            command = [sys.executable, "-m", "speedtrap", "bisect", "--workload=model.py:encoder", "--format=json"]
            command += ["--repo=.", "--good", commits[0], "--bad", commits[-1], *options]
            for version, variables in versions.items():
                cpu_start = cpu_seconds()
                seconds, output = timed(command, variables)
                result = json.loads(output)
                print(
                    f"| {version} | {result['culprits'] == [commits[culprit]]} | {result['builds']} "
                    f"| {result['runs']} | {seconds:.0f} | {cpu_seconds() - cpu_start:.0f} "
                    f"| {os.getloadavg()[0]:.1f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
