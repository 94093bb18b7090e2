"""What the tests of history share: a quick command line, and small result files of our own."""

import json

import pytest
from click.testing import CliRunner
from conftest import SHARED

from speedtrap.cli import main
from speedtrap.core.cell import Cell, Outcome, Status
from speedtrap.core.environment import Environment, Machine
from speedtrap.core.run import Plan, Run
from speedtrap.store import Store

UPSTREAM = SHARED / "data" / "upstream"
needs_upstream = pytest.mark.skipif(not UPSTREAM.is_dir(), reason="needs upstream's real files")

NIGHT = "day_045_14_02_24_performance_amp_7"
PERFORMANCE = """\
dev,name,batch_size,speedup,abs_latency,compilation_latency,compression_ratio,eager_peak_mem,dynamo_peak_mem,\
calls_captured,unique_graphs,graph_breaks,unique_graph_breaks
cuda,fast,16,2.000000,10.500000,30.250000,1.250000,2.500000,2.000000,40,2,6,5
cuda,slow,8,0.500000,80.000000,9.750000,0.750000,3.000000,4.000000,12,1,0,0
cuda,off,4,1.500000,20.000000,50.000000,1.000000,1.000000,1.000000,9,1,7,5
cuda,dead,0,0.0000
"""
ACCURACY = """\
dev,name,batch_size,accuracy,calls_captured,unique_graphs,graph_breaks,unique_graph_breaks
cuda,fast,4,pass,40,2,5,4
cuda,slow,4,pass_due_to_skip,0,0,0,0
cuda,off,4,fail_accuracy,9,1,6,4
cuda,dead,0,0.0000
cuda,untimed,4,pass,3,1,5,4
"""


def file_of(test, compiler="inductor", device="cuda"):
    return f"{compiler}_torchbench_amp_training_{device}_{test}.csv"


NIGHT_FILES = {file_of("performance"): PERFORMANCE, file_of("accuracy"): ACCURACY}


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def snapshot(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


class Tool:
    """The real command line on one store, without starting a process."""

    def __init__(self, path):
        self.path, self.store = path, Store(path, may_be_absent=True)

    def __call__(self, *arguments, code=0):
        result = CliRunner().invoke(main, ["--store", str(self.path), *map(str, arguments)], catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result

    def records(self, *arguments):
        return [json.loads(line) for line in self("export", *arguments).stdout.splitlines()]

    def cells(self):
        """For a store in which each workload comes once."""
        records = self.records()
        assert len({record["workload"] for record in records}) == len(records)
        return {record["workload"]: record for record in records}

    def statuses(self):
        return {name: record["status"] for name, record in self.cells().items()}


def outcome(workload, status="pass", mode="inference", config="default", dtype="float32", version="v1", **metrics):
    cell = Cell("my_models", workload, config, mode, dtype, "cpu")
    return Outcome(cell, Status(status), metrics=metrics, workload_hash=version, batch_size=4)


def plan_run(store, name, cells, started="2025-01-01T07:00:00.000000+00:00", cpu="some CPU"):
    store.create(Run(name, started, Plan(list(cells)), Environment(Machine(cpu=cpu), torch_commit="c0ffee" * 6)))


def add_run(store, name, outcomes, **facts):
    plan_run(store, name, (each.cell for each in outcomes), **facts)
    with store.journal(name) as journal:
        for each in outcomes:
            if each.status is not Status.MISSING:
                journal.append(each)
