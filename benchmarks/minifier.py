"""Runs torch's own minifier on one workload, as its documentation says to for a wrong result.

python benchmarks/minifier.py FILE.py NAME [--mode training] [--after aot|dynamo] [--timeout SECONDS]
"""

from __future__ import annotations

import argparse
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

CALLS = """
import runpy, sys, torch
sys.path.insert(0, sys.argv[1].rpartition("/")[0])
made, training = runpy.run_path(sys.argv[1])[sys.argv[2]](), sys.argv[3] == "training"
is_module = isinstance(made, torch.nn.Module)
model, inputs = (made, made.get_example_inputs) if is_module else (made.model, made.inputs)
if isinstance(model, torch.nn.Module):
    model.train(training)
step = made.driver(torch.compile) if getattr(made, "driver", None) else torch.compile(model)
sets = [inputs() for _ in range(4)] if callable(inputs) else inputs if isinstance(inputs, list) else [inputs] * 2
with torch.set_grad_enabled(training):
    for given in sets:
        output = step(*given) if isinstance(given, tuple) else step(given)
        if training:
            output.square().mean().backward()
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("name")
    parser.add_argument("--mode", default="inference")
    parser.add_argument("--after", default="aot")
    parser.add_argument("--timeout", type=float, default=300)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:

        def run(*words: str | Path, **variables: str) -> str:
            """Its last line."""
            command = ["timeout", str(arguments.timeout), sys.executable, *words]
            ended = subprocess.run(command, cwd=folder, env=os.environ | variables, capture_output=True, text=True)
            lines = [line for line in ended.stderr.splitlines() if re.match(r"[\w.]+(Error|Failed)\b", line)]
            return "out of time" if ended.returncode == 124 else "".join(lines[-1:])[:150] or f"exit {ended.returncode}"

        asked = {"TORCHDYNAMO_REPRO_AFTER": arguments.after, "TORCHDYNAMO_REPRO_LEVEL": "4"}
        said = run("-c", CALLS, arguments.file.resolve(), arguments.name, arguments.mode, **asked)
        if not (launchers := list(Path(folder).rglob("minifier_launcher.py"))):
            print(f"{arguments.name}: no launcher written ({said})")
            return
        said = run(launchers[0])
        if not (script := Path(folder, "repro.py")).exists():
            print(f"{arguments.name}: the launcher wrote no script ({said})")
            return
        print(f"{arguments.name}: a script of {script.read_text().count(' = torch.ops.')} operators ({run(script)})")


if __name__ == "__main__":
    main()
