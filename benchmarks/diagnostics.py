"""What recording the diagnostics costs: in a cell's figures, in a run's wall time, and in the store.

Usage: python benchmarks/diagnostics.py figures PAIRS [ARGUMENTS OF speedtrap run]
       python benchmarks/diagnostics.py store SOURCE [ARGUMENTS OF speedtrap run]

SOURCE is the `src` folder of 0.1.0, which recorded none.
"""

from __future__ import annotations

import collections
import itertools
import json
import math
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

from common import speedtrap_run, timed

from speedtrap.compare.sequential import critical_t

CELLS, CONFIGS = 3000, 15


def figures(pairs: str, *arguments: str) -> None:
    workloads = Path(__file__).parent / "workloads/recording.py"
    _, outcomes = speedtrap_run(workloads, *arguments, variables={"PAIRS": pairs})
    sides = collections.defaultdict(list)
    for outcome in sorted(outcomes, key=lambda outcome: outcome["cell"]["workload"]):
        side = outcome["cell"]["workload"].rpartition("_")[2]
        if outcome["status"] != "pass" or bool(outcome["code_hash"]) != (side == "with"):
            sys.exit(f"{outcome['cell']['workload']} did not run as it should: {outcome['reason']}")
        sides[side].append(outcome["metrics"])
    for metric in ("latency_ms", "speedup", "compile_s"):
        logs = [
            math.log(one[metric] / other[metric]) for one, other in zip(sides["with"], sides["without"], strict=True)
        ]
        mean, margin = (
            statistics.fmean(logs),
            critical_t(0.05, len(logs) - 1) * statistics.stdev(logs) / len(logs) ** 0.5,
        )
        change, low, high = (f"{math.expm1(mean + offset):+.1%}" for offset in (0, -margin, margin))
        level = statistics.median(one[metric] for one in sides["without"])
        print(f"{metric}: {change} with recording ({low} to {high}), of {level:.3g}")


def fill_the_night(run: Path) -> list[dict]:
    """Repeats the measured cells under other names, with their logs. Returns them."""
    file = json.loads((run / "plan.json").read_text())
    plan, [journal] = file["run"]["plan"], run.glob("journal-*")
    measured = list(map(json.loads, journal.read_text().splitlines()))
    with journal.open("a") as lines:
        for number, outcome in zip(range(len(measured), CELLS), itertools.cycle(measured), strict=False):
            own, (copy, config) = outcome["cell"], divmod(number // len(measured), CONFIGS)
            cell = own | {"workload": f"{own['workload']}{copy}", "config": f"config{config}"}
            entries = plan["entries"][cell["suite"]]
            entries[cell["workload"]] = entries[own["workload"]] | {"name": cell["workload"]}
            plan["configs"][cell["config"]] = plan["configs"][own["config"]] | {"name": cell["config"]}
            plan["cells"].append(cell)
            if log := outcome["log"]:
                log = str(Path(log).with_stem(f"{Path(log).stem}{number}"))
                shutil.copy(run / outcome["log"], run / log)
            print(json.dumps(outcome | {"cell": cell, "log": log}, separators=(",", ":")), file=lines)
    (run / "plan.json").write_text(json.dumps(file, separators=(",", ":")))
    return measured


def night(arguments: tuple[str, ...], variables: dict[str, str]) -> int:
    with tempfile.TemporaryDirectory() as store:
        speedtrap = [sys.executable, "-m", "speedtrap", "--store", store]
        wall, _ = timed([*speedtrap, "run", "--name", "night", *arguments], variables)
        measured = fill_the_night(Path(store, "runs/night"))
        if failed := [outcome["reason"] for outcome in measured if outcome["status"] != "pass"]:
            sys.exit(failed[0])
        timed([*speedtrap, "findings"], variables)
        sizes = collections.Counter()
        for file in filter(Path.is_file, Path(store).rglob("*")):
            parts = file.relative_to(store).parts
            sizes[parts[2].partition("-")[0] if parts[0] == "runs" else "index"] += file.stat().st_size
    recording = sum(outcome["seconds"].get("explain", 0) for outcome in measured)
    print(f"{sizes.total() / 1e6:.2f} MB:", *(f"{part} {size / 1e6:.2f}" for part, size in sizes.most_common(4)))
    print(f"Recording took {recording:.2f} s of the run's {wall:.0f} s, {recording / wall:.2%}")
    return sizes.total()


def store(source: str, *arguments: str) -> None:
    before = night(arguments, {"PYTHONPATH": source})
    print(f"A night of {CELLS} cells takes {night(arguments, {}) / before:.2f} times the room")


if __name__ == "__main__":
    {"figures": figures, "store": store}[sys.argv[1]](*sys.argv[2:])
