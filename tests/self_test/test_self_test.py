"""`doctor --self-test` on devices that are sound, and on one that is not."""

import re
import runpy
from pathlib import Path

import pytest
from conftest import PYTHON_UNDER_TEST
from history_files import outcome, write

from speedtrap.compare.results import CellPairs, ProcessPair, Sample
from speedtrap.compare.sequential import SequentialTest
from speedtrap.core.cell import Accuracy
from speedtrap.self_test import readings

ROOT = Path(__file__).parents[2]
PLANTED = ("right result", "wrong gradient", "wrong output", "allocation", "out of memory", "timer", "graph replay")
PAIRED = ("10% slowdown", "no change")
# As on a GPU, a product returns before its time has passed, and reading a value waits for all that is queued.
QUEUEING_DEVICE = """
import time

import speedtrap
import torch

kernels = torch.library.Library("aten", "IMPL")
busy_until = 0.0


def queue_product(left, right):
    global busy_until
    busy_until = max(busy_until, time.perf_counter()) + 0.005
    return torch.mm(left, right, out=left.new_empty(len(left), right.shape[1]))


def wait():
    time.sleep(max(busy_until - time.perf_counter(), 0))


kernels.impl("mm", queue_product, "CPU")
kernels.impl("_local_scalar_dense", lambda tensor: wait() or tensor.reshape(()).tolist(), "CPU")


class Hasty(speedtrap.Device):
    torch_type = "cpu"
    fork_safe = True

    def synchronize(self):
        pass


class Patient(Hasty):
    def synchronize(self):
        wait()
"""


def self_test(cli, device, code=0, env=None):
    """The mark of each check, and all that was printed."""
    said = cli("doctor", "--self-test", "--device", device, "--python", PYTHON_UNDER_TEST, code=code, env=env).stdout
    assert not cli.store.exists()
    return {subject: re.search(rf"^(..)  {subject}", said, re.MULTILINE)[1] for subject in PLANTED + PAIRED}, said


def all_ok(**others):
    return dict.fromkeys(PLANTED + PAIRED, "ok") | {name.replace("_", " "): mark for name, mark in others.items()}


@pytest.fixture
def queueing(tmp_path):
    entry_points = "[speedtrap.devices]\nhasty = queueing:Hasty\npatient = queueing:Patient\n"
    files = {
        "queueing.py": QUEUEING_DEVICE,
        "queueing-1.dist-info/METADATA": "Name: queueing\nVersion: 1\n",
        "queueing-1.dist-info/entry_points.txt": entry_points,
    }
    return {"PYTHONPATH": str(write(tmp_path / "site", files))}


@pytest.mark.compiles
def test_it_passes_on_the_cpu(cli):
    assert self_test(cli, "cpu")[0] == all_ok(graph_replay="--")


@pytest.mark.compiles
def test_it_passes_on_the_example_plug_in(cli, example_plugin):
    marks, said = self_test(cli, "abacus", env=example_plugin)
    assert marks == all_ok(graph_replay="--", allocation="--")
    assert "Abacus 3000" in said


@pytest.mark.compiles
def test_it_fails_on_a_device_that_does_not_synchronise(cli, queueing):
    marks, said = self_test(cli, "hasty", code=1, env=queueing)
    assert marks == all_ok(graph_replay="--", allocation="--", timer="NO") | dict.fromkeys(PAIRED, "--")
    assert "synchronize()" in said


@pytest.mark.compiles
@pytest.mark.long
def test_it_passes_on_the_same_device_once_that_synchronises(cli, queueing):
    assert self_test(cli, "patient", env=queueing)[0] == all_ok(graph_replay="--", allocation="--")


@pytest.mark.compiles
@pytest.mark.gpu
def test_it_passes_on_cuda(cli):
    assert self_test(cli, "cuda")[0] == all_ok()


def test_a_misread_figure_fails():
    blames_the_output = outcome("chain", "wrong")
    blames_the_output.accuracy = Accuracy("output", 5, "eager")
    answers = [
        readings.wrong_gradient(blames_the_output),
        readings.wrong_output(outcome("chain", "wrong")),
        readings.allocation(outcome("chain", peak_memory_bytes=1e6, eager_peak_memory_bytes=1e6)),
        readings.allocation(outcome("chain", peak_memory_bytes=129e6, eager_peak_memory_bytes=1e6)),
        readings.timer(outcome("chain", latency_ms=5, eager_latency_ms=10)),
        readings.graph_replay(outcome("chain")),
    ]
    assert [passed for passed, _ in answers] == [False] * len(answers)


@pytest.mark.parametrize(
    ("ratios", "planted", "passed"),
    [
        ([1.1] * 8, 1.1, True),
        ([1.0] * 8, 1.0, True),
        ([1.0] * 8, 1.1, False),
        ([1.3] * 8, 1.1, False),
        ([1.1] * 8, 1.0, False),
        ([0.8, 1.25] * 4, 1.0, False),
    ],
)
def test_a_comparison_must_give_the_planted_verdict_and_size(ratios, planted, passed):
    sample = Sample(outcome("chain", latency_ms=1))
    pairs = [ProcessPair({"base": sample, "new": sample}, {"latency_ms": ratio}, 1) for ratio in ratios]
    match = CellPairs(dict.fromkeys(("base", "new"), sample.outcome.cell), pairs)
    assert readings.paired(match.result(SequentialTest(0.05, 2)), planted)[0] is passed


@pytest.mark.slow
def test_each_run_of_the_gpu_checks_plans_one_cell_and_all_steps_fit_in_ten_minutes(cli):
    steps = runpy.run_path(str(ROOT / "benchmarks/gpu_checks.py"))["steps"](on_cpu=False)
    assert sum(step.seconds for step in steps) < 600
    runs = [step.arguments.split()[1:] for step in steps if step.arguments.startswith("run ")]
    assert [len(cli.planned(*arguments, "--device", "cuda")) for arguments in runs] == [1, 1, 1]
