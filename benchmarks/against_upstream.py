"""Times speedtrap and PyTorch's harness on the same cells, one after the other, on the CPU in float32.

    python benchmarks/against_upstream.py HARNESS SOURCE... [--config C]... [--mode training] [--batch-size N]

HARNESS is the folder that holds upstream's timm_models.py. A SOURCE is FILE.py[:CLASS], for classes with
get_example_inputs(), or SUITE:NAME. Both tools start with empty compile caches, and with the toolchain warmed by
one small model.
"""

from __future__ import annotations

import argparse
import collections
import csv
import sys
import tempfile
from pathlib import Path
from typing import Any

from common import speedtrap_run, timed

from speedtrap.plan.selection import Source
from speedtrap.plan.workload_file import WorkloadFile

FLAGS_OF_CONFIG = {
    "default": [],
    "freezing": ["--freezing"],
    "dynamic": ["--dynamic-shapes", "--dynamic-batch-only"],
}
TESTS = (["--accuracy", "--no-translation-validation"], ["--performance", "--cold-start-latency"])
WARM_UP = Path(__file__).absolute().parent / "workloads/warm_up.py"

# On the CPU upstream's training step is the mean of the output, backward, and no optimizer.
UPSTREAMS_STEP = """
import runpy, speedtrap
{imports}

@speedtrap.workload
def {name}():
    model = runpy.run_path({path!r})[{name!r}]()
    return speedtrap.Workload(model, model.get_example_inputs, loss=lambda output: output.mean(), optimizer=None)
"""

# The harness would download pretrained weights, so it is given the very model that our suite builds.
SUITE_MODEL = """
import torch
from speedtrap import Context
from speedtrap.suites import BUILT_IN_SUITES
from speedtrap.worker.workload import inputs, loading

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        [entry] = [entry for entry in BUILT_IN_SUITES[{suite!r}].entries if entry.name == {name!r}]
        workload, _ = loading.build(entry, Context("cpu", "float32", "inference", {batch_size}))
        self.net = workload.model.eval()
        drawn = inputs.as_inputs(workload.inputs() if callable(workload.inputs) else workload.inputs)
        self.keys, self.example = list(drawn.kwargs), (*drawn.args, *drawn.kwargs.values())

    def forward(self, *values):
        return self.net(**dict(zip(self.keys, values))) if self.keys else self.net(*values)

    def get_example_inputs(self):
        return self.example
"""


def run_upstream(harness: Path, model: str, flags: list[str], scratch: Path) -> tuple[float, dict[str, str]]:
    output = scratch / "result.csv"
    output.unlink(missing_ok=True)
    command = [sys.executable, str(harness / "timm_models.py"), "--float32", "-dcpu", "--backend", "inductor"]
    command += ["--disable-cudagraphs", "--only", model, "--output", str(output), *flags]
    seconds, _ = timed(command, {"TMPDIR": str(scratch)})
    if not output.exists():
        sys.exit(f"The harness wrote no result. Run it alone to see why: {' '.join(command)}")
    return seconds, next(csv.DictReader(output.read_text().splitlines()))


def both_spellings(arguments: argparse.Namespace, scratch: Path) -> dict[str, tuple[str, str]]:
    """For each workload, how speedtrap and how the harness is told of it."""
    found = {}
    for number, source in enumerate(map(Source.parse, arguments.sources)):
        if not source.is_file:
            wrapper = scratch / f"model_{number}.py"
            wrapper.write_text(
                SUITE_MODEL.format(suite=source.place, name=source.workload, batch_size=arguments.batch_size)
            )
            found[source.workload] = str(source), f"path:{wrapper},class:Model"
            continue
        file = WorkloadFile(Path(source.place))
        for name in [source.workload] if source.workload else file.apparent_names():
            ours = file.path
            if arguments.mode == "training":
                ours = scratch / f"train_{number}.py"
                imports = "\n".join(f"import {module}" for module in file.slow_imports or ())
                with ours.open("a") as wrapper_file:
                    wrapper_file.write(UPSTREAMS_STEP.format(imports=imports, path=str(file.path), name=name))
            found[name] = f"{ours}:{name}", f"path:{file.path},class:{name}"
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("harness", type=Path)
    parser.add_argument("sources", nargs="+")
    parser.add_argument("--config", action="append", choices=FLAGS_OF_CONFIG)
    parser.add_argument("--mode", default="inference", choices=["inference", "training"])
    parser.add_argument("--batch-size", type=int)
    arguments = parser.parse_args()
    batch = [f"--batch-size={arguments.batch_size}"] if arguments.batch_size else []
    if not batch and not all(Source.parse(text).is_file for text in arguments.sources):
        parser.error("a suite's models need --batch-size, so that both tools use the same")

    with tempfile.TemporaryDirectory() as folder:
        scratch, mode = Path(folder), arguments.mode
        variables = {"TMPDIR": folder, "XDG_CACHE_HOME": folder}
        run_upstream(arguments.harness, f"path:{WARM_UP},class:WarmUp", [*TESTS[0], f"--{mode}"], scratch)
        speedtrap_run(WARM_UP, "--device=cpu", f"--mode={mode}", variables=variables)

        workloads = both_spellings(arguments, scratch)
        options = [*(f"--config={config}" for config in arguments.config or ["default"]), *batch, f"--mode={mode}"]
        sources = [ours for ours, _ in workloads.values()]
        our_wall, outcomes = speedtrap_run(*sources, *options, "--device=cpu", variables=variables)

        their_wall = their_compile = 0.0
        print(f"{'cell':46}{'speedtrap':>30}{'upstream':>30}", flush=True)
        for outcome in outcomes:
            name, config, metrics = outcome["cell"]["workload"], outcome["cell"]["config"], outcome["metrics"]
            flags = [f"--{mode}", *batch, *FLAGS_OF_CONFIG[config]]
            (check_s, check), (timing_s, timing) = (
                run_upstream(arguments.harness, workloads[name][1], [*test, *flags], scratch) for test in TESTS
            )
            their_wall += check_s + timing_s
            their_compile += sum(float(row.get("compilation_latency", 0)) for row in (check, timing))
            ours = f"{outcome['status']} {metrics.get('speedup', 0):.2f}x {outcome['seconds'].get('total', 0):6.1f} s"
            theirs = f"{check.get('accuracy')} {float(timing.get('speedup', 0)):.2f}x {check_s + timing_s:6.1f} s"
            print(f"{f'{name} {config}':46}{ours:>30}{theirs:>30}", flush=True)

    print(f"wall time: {our_wall:.1f} s against {their_wall:.1f} s, ratio {our_wall / their_wall:.3f}")
    print(f"the harness's compiles: {their_compile:.1f} s")
    print("speedtrap's wall time:", ", ".join(f"{part} {seconds:.1f}" for part, seconds in parts(our_wall, outcomes)))


def parts(wall_s: float, outcomes: list[Any]) -> list[tuple[str, float]]:
    """Each cell's share of the machine, beyond what it had alone, is divided among its other phases by their length."""
    found: collections.Counter[str] = collections.Counter()
    for outcome in outcomes:
        phases = {phase: seconds for phase, seconds in outcome["seconds"].items() if phase not in ("total", "machine")}
        alone = {phase: phases.pop(phase, 0) for phase in ("timing", "memory", "explain")}
        share = (outcome["seconds"].get("machine", 0) - sum(alone.values())) / (sum(phases.values()) or 1)
        found.update(alone | {phase: seconds * share for phase, seconds in phases.items()})
    found["start-up"] = wall_s - sum(found.values())
    return found.most_common()


if __name__ == "__main__":
    main()
