"""Times every command and public function, on a small input and on one of ten times the usual size.

    python benchmarks/everything.py FOLDER [-k WORD]

FOLDER keeps the two stores between calls; the large one takes 2.5 GB. The usual sizes are a million values, a plan of
10,000 cells, 256 commits, and three workloads to measure.
"""

from __future__ import annotations

import argparse
import json
import os
import random
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import history

import speedtrap
from speedtrap.cli import main as speedtrap_command

MODEL = """
class Model{0}(torch.nn.Linear):
    def __init__(self):
        super().__init__(64, {0} + 1)

    def get_example_inputs(self):
        return (torch.randn(8, 64),)
"""
WRONG = """
import torch

class Wrong(torch.nn.Linear):
    def __init__(self):
        super().__init__(64, 64)

    def forward(self, x):
        for _ in range({0}):
            x = super().forward(x).relu()
        return x + torch.compiler.is_compiling()

    def get_example_inputs(self):
        return (torch.randn(8, 64),)
"""
SCRIPT = """
import torch

model = torch.compile(torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range({0}))))
while True:
    model(torch.randn(8, 64))
"""
LIGHT = "--config eager --device cpu --threads 1"


@dataclass(frozen=True)
class Size:
    name: str
    nights: int
    planned_workloads: int
    commits: int
    measured_workloads: int
    points: int


SIZES = Size("small", 3, 3, 16, 1, 100), Size("large", 333, 10_000, 2560, 30, 1_000_000)


def write_models(path: Path, count: int) -> None:
    path.write_text("import torch\n" + "".join(map(MODEL.format, range(count))))


def write_repository(folder: Path, commits: int) -> None:
    stream = "".join(
        f"commit refs/heads/main\ncommitter a <a@localhost> {number} +0000\ndata 0\n"
        f"M 644 inline figure\ndata 5\n{20 if number > commits // 3 else 10} ms\n"
        for number in range(commits)
    )
    subprocess.run(["git", "init", "-q", folder], check=True)
    subprocess.run(["git", "-C", folder, "fast-import", "--quiet"], input=stream, text=True, check=True)


def commands(store: Path, size: Size, scratch: Path) -> Iterator[str]:
    """In order, since some use what others leave. Those without --store work in a new one."""
    big = f"--store {shlex.quote(str(store))}"
    write_models(scratch / "few.py", size.measured_workloads)
    for name, text in (("wrong.py", WRONG), ("script.py", SCRIPT)):
        (scratch / name).write_text(text.format(size.measured_workloads))
    suites = [f"timm_models:model{number}" for number in range(size.planned_workloads)]
    (scratch / "many.toml").write_text(f"[plans.many]\nsuites = {json.dumps(suites)}")
    write_repository(scratch / "repository", size.commits)
    night = history.upstream_night(scratch, 0).name
    configs = " ".join(f"--config {name}" for name in ("default", "dynamic", "freezing", "cpp_wrapper", "eager"))
    yield from ("--help", "list", "doctor", "init", "workflows", "cycle --dry-run")
    yield f"run --plan many --settings many.toml {configs} --mode inference --mode training --device cpu --dry-run"
    yield f"run few.py {LIGHT}"
    yield "explain latest Model0"
    yield "run wrong.py --config aot_eager --device cpu --threads 1 --name wrong"
    yield "reproduce wrong Wrong --out reproduction.py"
    yield f"run {LIGHT} -- {sys.executable} script.py"
    yield "compare few.py --base config:eager --new config:aot_eager --device cpu --threads 1 --budget 1"
    yield "harness --only path:few.py,class:Model0 --performance --inference --backend eager -d cpu -t 1"
    yield f"bisect --repo repository --good main~{size.commits - 1} --bad main -- cat figure"
    yield f"import {night} --store imported"
    yield from (f"{words} {big}" for words in ("show", "show latest", "show all model_0", "findings", "report"))
    yield f"report --format markdown --out report.md {big}"
    yield f"check --base {history.day(0)} {big}"
    yield "check --expected expected.csv --update --suite torchbench --config dynamic --mode training " + big
    yield from (f"export --format {kind} --run latest --out out.{kind} {big}" for kind in ("jsonl", "csv", "parquet"))
    yield from (f"export --format {kind} --run latest --out out.{kind} {big}" for kind in ("v3", "runner"))
    yield from (f"dashboard --out site {big}", f"store durations {big}", f"store prune --dry-run {big}")
    yield from (f"store push copy {big}", f"store pull copy {big}")


def functions(path: Path, size: Size) -> dict[str, Callable[[], object]]:
    store, draw = speedtrap.Store(path), random.Random(0)
    series = [draw.gauss(10 + point // 40 % 2, 0.1) for point in range(size.points)]
    base, new = (store.results(run.name) for run in store.runs()[-2:])
    return {
        "find_changes": lambda: speedtrap.find_changes(series),
        "compare_results": lambda: [pair.differences for pair in speedtrap.compare_results(base, new).pairs],
        "Store.runs": store.runs,
        "Store.results": store.results,
        "Store.read": store.read,
        "Store.series, one workload": lambda: list(store.series("model_0")),
        "Store.series, all": lambda: sum(1 for _ in store.series()),
    }


def time_command(words: str, scratch: Path) -> str:
    start = time.perf_counter()
    variables = os.environ | {"SPEEDTRAP_STORE": ""}
    with tempfile.TemporaryFile() as errors:
        command = [*history.SPEEDTRAP, *shlex.split(words)]
        process = subprocess.Popen(command, cwd=scratch, env=variables, stdout=subprocess.DEVNULL, stderr=errors)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        errors.seek(0)
        if os.waitstatus_to_exitcode(status) not in (0, 1) or b"Traceback" in errors.read():
            errors.seek(0)
            sys.exit(f"speedtrap {words}\n{errors.read().decode()}")
    return f"{seconds:.2f} s, {usage.ru_maxrss / 1000:.0f} MB"


def label(words: str) -> str:
    """The command and what tells it from its like."""
    parts = shlex.split(words)
    telling = ("wrong.py", "script.py", "--format", "--base", "--expected", "--dry-run")
    telling += ("latest", "all", "push", "pull", "prune", "durations")
    shown = [parts[at + 1] if word == "--format" else word for at, word in enumerate(parts) if word in telling]
    return " ".join([parts[0], *shown[:1]])


def measure(folder: Path, size: Size, keyword: str) -> Iterator[tuple[str, str]]:
    history.build(store := folder.absolute() / size.name, size.nights, measured=True)
    speedtrap.Store(store).runs()
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        listed = list(commands(store, size, Path(scratch)))
        if left_out := set(speedtrap_command.list_commands(None)) - {words.split()[0] for words in listed}:
            sys.exit(f"Not timed: {left_out}")
        yield from ((label(words), time_command(words, Path(scratch))) for words in listed if keyword in label(words))
    # In a process of their own, so that its memory is not counted against the next commands.
    arguments = [sys.executable, __file__, folder, "-k", keyword, "--functions", size.name]
    yield from json.loads(subprocess.run(arguments, check=True, stdout=subprocess.PIPE).stdout).items()


def time_functions(folder: Path, size: Size, keyword: str) -> dict[str, str]:
    timed = {}
    for name, function in functions(folder / size.name, size).items():
        if keyword in name:
            start = time.perf_counter()
            function()
            timed[name] = f"{1000 * (time.perf_counter() - start):,.1f} ms"
    return timed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("-k", dest="keyword", default="", help="only what has this in its name")
    parser.add_argument("--functions", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.functions:
        (size,) = (each for each in SIZES if each.name == given.functions)
        print(json.dumps(time_functions(given.folder, size, given.keyword)))
        return
    given.folder.mkdir(parents=True, exist_ok=True)
    small = dict(measure(given.folder, SIZES[0], given.keyword))
    print("| | Small | Ten times the usual |\n| --- | --: | --: |")
    for name, figure in measure(given.folder, SIZES[1], given.keyword):
        print(f"| `{name}` | {small[name]} | {figure} |", flush=True)


if __name__ == "__main__":
    main()
