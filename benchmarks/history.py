"""How quick a store stays as it grows: 30,000 series, a run a night.

    python benchmarks/history.py build STORE --nights 333 [--measured]
    python benchmarks/history.py time STORE
    python benchmarks/history.py archive FOLDER
    python benchmarks/history.py edited STORE --nights 400

`build` fills a store with made-up nights: upstream's CSV files, imported, or with --measured our own journals with
their samples. `time` runs each operation in a process of its own, and leaves the store as it found it.
`edited` fills one with 100 cells whose workloads change version every night, and times `findings` on it.
"""

from __future__ import annotations

import argparse
import itertools
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from datetime import date, timedelta
from pathlib import Path

import msgspec

from speedtrap.core.cell import Accuracy, Cell, Outcome, Status
from speedtrap.core.metrics import METRICS as KNOWN_METRICS
from speedtrap.core.run import Plan, Run
from speedtrap.formats.importer import Given, Importer
from speedtrap.store import Store

CONFIGS = ("no_cudagraphs", "with_cudagraphs", "dynamic", "cpp_wrapper", "max_autotune")
COLUMNS = list(itertools.product(("torchbench", "huggingface", "timm_models"), CONFIGS, ("inference", "training")))
MODELS = [f"model_{number}" for number in range(114)]
COUNTERS = (
    "calls_captured,unique_graphs,graph_breaks,unique_graph_breaks,autograd_captures,autograd_compiles,cudagraph_skips"
)
FIGURES = "speedup,abs_latency,compilation_latency,compression_ratio,eager_peak_mem,dynamo_peak_mem"
METRICS = [*list(KNOWN_METRICS)[:7], "graph_breaks", "cudagraph_skips"]
FAILING_SHARE = 0.02
SPEEDTRAP = [sys.executable, "-m", "speedtrap"]


def day(night: int) -> date:
    return date(2025, 1, 1) + timedelta(days=night)


def upstream_night(parent: Path, night: int) -> Path:
    draw = random.Random(night)
    folder = parent / day(night).strftime("day_%j_%d_%m_%y_performance_amp_1")
    folder.mkdir()
    for suite, config, mode in COLUMNS:
        timed, checked = [f"dev,name,batch_size,{FIGURES},{COUNTERS}"], [f"dev,name,batch_size,accuracy,{COUNTERS}"]
        for model in MODELS:
            figures = ",".join(f"{size * draw.gauss(1, 0.02):.6f}" for size in (1.5, 20, 60, 0.9, 4, 4.4))
            failed = draw.random() < FAILING_SHARE
            timed.append(f"cuda,{model},0,0.0000" if failed else f"cuda,{model},32,{figures},400,2,6,5,0,0,0")
            checked.append(f"cuda,{model},4,pass,400,2,6,5,0,0,0")
        for test, lines in (("performance", timed), ("accuracy", checked)):
            (folder / f"inductor_{config}_{suite}_amp_{mode}_cuda_{test}.csv").write_text("\n".join(lines) + "\n")
    return folder


def measured_night(store: Store, night: int, count: int | None = None, version: str = "0123456789abcdef") -> str:
    draw = random.Random(night)
    cells = [Cell(suite, model, config, mode, "amp", "cuda") for suite, config, mode in COLUMNS for model in MODELS]
    cells = cells[:count]
    samples = [round(draw.gauss(20, 0.4), 4) for _ in range(30)]
    outcomes = [
        Outcome(cell, Status.CRASH, "killed by SIGSEGV")
        if draw.random() < FAILING_SHARE
        else Outcome(
            cell,
            Status.PASS,
            metrics={name: draw.gauss(20, 0.4) for name in METRICS},
            samples={"latency_ms": samples, "eager_latency_ms": samples},
            intervals=dict.fromkeys(METRICS[:3], (19.9, 20.1)),
            accuracy=Accuracy("output", 0.01, "eager"),
            evidence={"graphs": 2, "captured_calls": 400, "cache_was_cold": True, "quiet_while_timing": True},
            workload_hash=version,
            seconds={"load": 1.0, "eager": 1.0, "compile": 60.0, "timing": 3.0, "total": 65.0},
        )
        for cell in cells
    ]
    name = day(night).isoformat()
    store.create(Run(name, name, Plan(cells)))
    # A real run appends these over hours, so writing them one by one would time nothing that a user waits for.
    (store.folder(name) / "journal-0.jsonl").write_bytes(msgspec.json.Encoder().encode_lines(outcomes))
    return name


def build(path: Path, nights: int, measured: bool) -> None:
    store = Store(path)
    for night in range(len(store.fingerprints()), nights):
        if measured:
            measured_night(store, night)
        else:
            with tempfile.TemporaryDirectory() as scratch:
                Importer(store, Given()).run([upstream_night(Path(scratch), night)])


def report_process(label: str, command: list[str | Path]) -> None:
    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command} failed")
    wall, cpu = time.perf_counter() - start, usage.ru_utime + usage.ru_stime
    print(f"{label:34}{wall:8.2f} s  (CPU {cpu:.2f}) {usage.ru_maxrss / 1000:.0f} MB", flush=True)


def report_query(label: str, path: Path, ask: Callable[[Store, int], object]) -> None:
    times, cpu_start = [], time.process_time()
    for number in range(20):
        start = time.perf_counter()
        ask(Store(path), number)
        times.append(1000 * (time.perf_counter() - start))
    cpu = 1000 * (time.process_time() - cpu_start) / len(times)
    print(f"{label:34}{statistics.median(times):8.1f} ms (CPU {cpu:.1f}; slowest {max(times):.1f})", flush=True)


def time_store(path: Path) -> None:
    store, command = Store(path), [*SPEEDTRAP, "--store", path]
    (path / "index.sqlite").unlink(missing_ok=True)
    report_process("rebuild the index", [*command, "show"])
    runs = store.runs()
    count = "sum(len(s.values) - s.values.count(None) for s in speedtrap.Store(sys.argv[1]).series())"
    scan = f"import speedtrap, sys; print(f'{{{count}:,}} values', file=sys.stderr)"
    report_process("read every series", [sys.executable, "-c", scan, path])
    report_process("speedtrap findings", [*command, "findings"])
    report_process("speedtrap show all WORKLOAD", [*command, "show", "all", MODELS[0], "--config", "dynamic"])
    with tempfile.TemporaryDirectory() as scratch:
        if runs[0].imported:
            name = (folder := upstream_night(Path(scratch), len(runs))).name
            report_process("add a night (import and index)", [*command, "import", folder])
        else:
            name = measured_night(store, len(runs))
            report_process("add a night (index)", [*command, "show"])
    for top in ("runs", "originals"):
        shutil.rmtree(path / top / name, ignore_errors=True)
    store.runs()
    column = {"suite": "torchbench", "config": "dynamic", "mode": "training"}
    report_query("one series", path, lambda store, n: next(store.series(MODELS[n], "speedup", **column)))
    report_query("one run", path, lambda store, n: store.results(runs[n * 17 % len(runs)].name))
    files = sum(each.stat().st_size for each in path.rglob("*") if each.is_file())
    index = (path / "index.sqlite").stat().st_size
    print(f"{len(runs)} runs; files {(files - index) / 1e6:.0f} MB, index {index / 1e6:.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["build", "time", "archive", "edited"])
    parser.add_argument("path", type=Path)
    parser.add_argument("--nights", type=int, default=333)
    parser.add_argument("--measured", action="store_true")
    given = parser.parse_args()
    if given.action == "build":
        build(given.path, given.nights, given.measured)
    elif given.action == "time":
        time_store(given.path)
    elif given.action == "edited":
        for night in range(len((store := Store(given.path)).fingerprints()), given.nights):
            measured_night(store, night, 100, f"{night:016x}")
        for label in ("index and findings", "findings"):
            report_process(label, [*SPEEDTRAP, "--store", given.path, "findings"])
    else:
        for _ in range(3):
            with tempfile.TemporaryDirectory() as store:
                report_process("import into an empty store", [*SPEEDTRAP, "--store", store, "import", given.path])


if __name__ == "__main__":
    main()
