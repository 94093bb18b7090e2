"""How evenly shards are balanced on upstream's real compile times, and how long a huge plan takes to divide.

python benchmarks/shards.py ARCHIVE
"""

import itertools
import json
import os
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

from common import timed

from speedtrap import Cell, Entry, Store
from speedtrap.core.config import BUILT_IN_CONFIGS
from speedtrap.core.run import Plan
from speedtrap.plan.durations import encode_durations
from speedtrap.plan.shards import divide

SHARDS = 6
SPEEDTRAP = [sys.executable, "-m", "speedtrap"]


def plan_of(cells: list[Cell]) -> Plan:
    entries: dict[str, dict[str, Entry]] = {cell.suite: {} for cell in cells}
    for cell in cells:
        entries[cell.suite][cell.workload] = Entry(cell.workload, "")
    return Plan(cells, configs={cell.config: BUILT_IN_CONFIGS["default"] for cell in cells}, entries=entries)


def excess(seconds: dict[Cell, float], shards: list[int]) -> float:
    """How far the longest shard is above a bound that no division can beat."""
    totals: dict[int, float] = {}
    workloads: dict[tuple[str, str], float] = {}
    for (cell, taken), shard in zip(seconds.items(), shards, strict=True):
        totals[shard] = totals.get(shard, 0) + taken
        workloads[cell.suite, cell.workload] = workloads.get((cell.suite, cell.workload), 0) + taken
    return max(totals.values()) / max(sum(seconds.values()) / SHARDS, *workloads.values()) - 1


def contiguous(cells: list[Cell]) -> list[int]:
    """Upstream's: each suite's sorted names in equal slices, and the remainder in the last."""
    number = {}
    for suite in {cell.suite for cell in cells}:
        names = sorted({cell.workload for cell in cells if cell.suite == suite})
        size = max(len(names) // SHARDS, 1)
        number |= {(suite, name): min(index // size, SHARDS - 1) for index, name in enumerate(names)}
    return [number[cell.suite, cell.workload] for cell in cells]


def balance(archive: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        timed([*SPEEDTRAP, "import", archive, "--store", folder])
        store = Store(folder)
        nights = [
            {each.cell: each.metrics["compile_s"] for each in store.results(name) if "compile_s" in each.metrics}
            for name in store.names()
        ]
    nights = [night for night in nights if night]
    for suite in ("all", *sorted({cell.suite for cell in nights[-1]})):
        rows: dict[str, list[float]] = {"by its own times": [], "by earlier nights": [], "contiguous": []}
        past = dict(nights[0])
        for whole in nights[1:]:
            if night := {cell: taken for cell, taken in whole.items() if suite in ("all", cell.suite)}:
                plan = plan_of(list(night))
                rows["by its own times"].append(excess(night, divide(plan, SHARDS, night).shards))
                rows["by earlier nights"].append(excess(night, divide(plan, SHARDS, past).shards))
                rows["contiguous"].append(excess(night, contiguous(plan.cells)))
            past |= whole
        for name, each in rows.items():
            print(f"{suite:12} {name:18} median {statistics.median(each):6.1%}, worst {max(each):6.1%} of {len(each)}")


def huge_plan() -> None:
    """Through the command line, with a duration for every cell."""
    names, configs = [f"model_{number}" for number in range(5000)], list(BUILT_IN_CONFIGS)[:10]
    columns = itertools.product(names, configs, ("training", "inference"))
    cells, draw = [Cell("timm_models", *column, "amp", "cuda") for column in columns], random.Random(1)
    past = {cell: draw.lognormvariate(4, 1) for cell in cells}
    start = time.process_time()
    divide(plan_of(cells), SHARDS, past)
    print(f"dividing {len(cells):,} cells: {time.process_time() - start:.2f} s of CPU")
    with tempfile.TemporaryDirectory() as folder:
        (durations := Path(folder, "durations.jsonl")).write_bytes(encode_durations(past))
        table = {"suites": [f"timm_models:{name}" for name in names], "configs": configs, "device": "cuda"}
        table |= {"modes": ["training", "inference"], "dtypes": ["amp"]}
        lines = [f"{key} = {json.dumps(value)}" for key, value in table.items()]
        (settings := Path(folder, "speedtrap.toml")).write_text("\n".join(["[plans.huge]", *lines]))
        run = [*SPEEDTRAP, "run", "--settings", str(settings), "--store", folder, "--plan", "huge", "--dry-run"]
        for extra in ([], ["--shard", f"1/{SHARDS}", "--durations", str(durations)]):
            before = sum(os.times()[2:4])
            seconds, listed = timed([*run, "--format", "json", *extra])
            cost = f"{seconds:.2f} s, {sum(os.times()[2:4]) - before:.2f} s of CPU"
            print(f"run --dry-run {' '.join(extra[:3])}: {len(json.loads(listed)):,} cells listed in {cost}")


if __name__ == "__main__":
    balance(sys.argv[1])
    huge_plan()
