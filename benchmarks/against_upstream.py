"""Times speedtrap and PyTorch's harness on the same cells, one after the other.

    python benchmarks/against_upstream.py HARNESS FILE.py [--config C]... [--mode training] [--only CLASS]...

HARNESS is the folder that holds upstream's timm_models.py. FILE.py has classes with get_example_inputs().
Both start with empty compile caches, and with the toolchain warmed by one small model.
"""

from __future__ import annotations

import argparse
import collections
import csv
import sys
import tempfile
from pathlib import Path

from common import speedtrap_run, timed

FLAGS_OF_CONFIG = {
    "default": [],
    "freezing": ["--freezing"],
    "dynamic": ["--dynamic-shapes", "--dynamic-batch-only"],
}
TESTS = (["--accuracy", "--no-translation-validation"], ["--performance", "--cold-start-latency"])
WARM_UP = Path(__file__).parent / "workloads/warm_up.py"

# On the CPU upstream's training step is the mean of the output, backward, and no optimizer.
SAME_STEP = """
import runpy
import speedtrap
{imports}

def _as_upstream_trains(kind):
    @speedtrap.workload
    def build():
        model = kind()
        return speedtrap.Workload(model, model.get_example_inputs, loss=lambda output: output.mean(), optimizer=None)
    return build

globals().update((name, _as_upstream_trains(kind)) for name, kind in runpy.run_path({path!r}).items() if name in {names!r})
"""


def run_upstream(harness: Path, file: Path, name: str, flags: list[str], scratch: Path) -> tuple[float, dict[str, str]]:
    output = scratch / "result.csv"
    output.unlink(missing_ok=True)
    command = [sys.executable, str(harness / "timm_models.py"), "--float32", "-dcpu", "--backend", "inductor"]
    command += ["--disable-cudagraphs", "--only", f"path:{file},class:{name}", "--output", str(output), *flags]
    seconds, _ = timed(command, {"TMPDIR": str(scratch)})
    return seconds, next(csv.DictReader(output.read_text().splitlines())) if output.exists() else {}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("harness", type=Path)
    parser.add_argument("file", type=lambda text: Path(text).absolute())
    parser.add_argument("--config", action="append", choices=FLAGS_OF_CONFIG)
    parser.add_argument("--mode", default="inference", choices=["inference", "training"])
    parser.add_argument("--only", action="append", default=[])
    arguments = parser.parse_args()
    file, mode = arguments.file, arguments.mode

    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        variables = {"TMPDIR": folder, "XDG_CACHE_HOME": folder}
        run_upstream(arguments.harness, WARM_UP.absolute(), "WarmUp", [*TESTS[0], f"--{mode}"], scratch)
        speedtrap_run(WARM_UP, "--device", "cpu", "--mode", mode, variables=variables)

        ours = file
        if mode == "training":
            if not arguments.only:
                parser.error("training needs the classes named with --only")
            imports = "\n".join(f"import {name}" for name in ("timm", "transformers") if name in file.read_text())
            ours = scratch / file.name
            ours.write_text(SAME_STEP.format(imports=imports, path=str(file), names=arguments.only))
        sources = [f"{ours}:{name}" for name in arguments.only] or [ours]
        configs = [f"--config={config}" for config in arguments.config or ["default"]]
        our_wall, outcomes = speedtrap_run(*sources, *configs, "--device", "cpu", "--mode", mode, variables=variables)

        their_wall = their_compile = 0.0
        print(f"{'cell':44}{'speedtrap':>32}{'upstream':>32}", flush=True)
        for outcome in outcomes:
            name, config, metrics = outcome["cell"]["workload"], outcome["cell"]["config"], outcome["metrics"]
            (check_s, check), (timing_s, timing) = (
                run_upstream(arguments.harness, file, name, [*test, f"--{mode}", *FLAGS_OF_CONFIG[config]], scratch)
                for test in TESTS
            )
            their_wall += check_s + timing_s
            their_compile += sum(float(row.get("compilation_latency", 0)) for row in (check, timing))
            our_cell = (
                f"{outcome['status']} {metrics.get('speedup', 0):.2f}x {outcome['seconds'].get('total', 0):6.1f} s"
            )
            their_cell = f"{check.get('accuracy')} {float(timing.get('speedup', 0)):.2f}x {check_s + timing_s:6.1f} s"
            print(f"{f'{name} {config}':44}{our_cell:>32}{their_cell:>32}", flush=True)

    our_compile = sum(outcome["metrics"].get("compile_s", 0) for outcome in outcomes)
    for title, mine, theirs in (
        ("wall time", our_wall, their_wall),
        ("outside compilation", our_wall - our_compile, their_wall - their_compile),
    ):
        print(f"{title}: {mine:.1f} s against {theirs:.1f} s, ratio {mine / theirs:.3f}")
    phases: collections.Counter[str] = collections.Counter()
    for outcome in outcomes:
        phases.update(outcome["seconds"])
    phases["start-up"] = our_wall - phases.pop("total")
    print("speedtrap's seconds:", ", ".join(f"{phase} {seconds:.1f}" for phase, seconds in phases.most_common()))


if __name__ == "__main__":
    main()
