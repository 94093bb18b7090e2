"""Real comparisons, with processes that take turns."""

import itertools
import json
import subprocess

import pytest
from conftest import PYTHON_UNDER_TEST, WORKLOADS

pytestmark = pytest.mark.compiles

MODELS = """
import os, pathlib, torch, speedtrap
from shop import sizes

def _workload(function):
    return speedtrap.Workload(function, torch.randn(256, 256))

@speedtrap.workload
def slowed():
    def multiply(x):
        for _ in range(sizes.PRODUCTS):
            y = x @ x
        return y + 1
    return _workload(multiply)

@speedtrap.workload
def dies_in_its_turn():
    calls = []
    @torch.compiler.disable
    def count():
        calls.append(None)
        if sizes.DIES and len(calls) > 20:
            os.abort()
    def function(x):
        count()
        return x + 1
    return _workload(function)

@speedtrap.workload
def {only_here}():
    return _workload(torch.nn.Tanh())
"""
TOO_LARGE_FOR_TWO = """
import fcntl, torch, speedtrap

@speedtrap.workload
def large():
    global memory
    memory = open("memory", "w")
    try:
        fcntl.flock(memory, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise torch.OutOfMemoryError("the other side has it") from None
    return speedtrap.Workload(torch.nn.Tanh(), torch.randn(8))
"""


def compare(cli, *arguments, code, env=None):
    options = ["--device=cpu", "--threads=1", "--python", PYTHON_UNDER_TEST, "--format=json"]
    record = json.loads(cli("compare", *arguments, *options, code=code, env=env).stdout)
    return record, {cell["workload"]: cell for cell in record["cells"]}


def git(folder, *arguments):
    command = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", *arguments]
    return subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stdout


@pytest.fixture(scope="module")
def against_head(module_cli):
    """The working tree against its commit. The project's package is on the path, as an editable install puts it."""
    folder = module_cli.folder
    (folder / "src/shop").mkdir(parents=True)
    (folder / "src/shop/sizes.py").write_text("PRODUCTS, DIES = 1, False")
    (folder / "models.py").write_text(MODELS.format(only_here="removed"))
    for arguments in (["init"], ["add", "."], ["commit", "-m", "first"]):
        git(folder, *arguments)
    (folder / "src/shop/sizes.py").write_text("PRODUCTS, DIES = 30, True")
    (folder / "models.py").write_text(MODELS.format(only_here="added"))
    # So wide a tolerance settles every other figure in the fewest pairs, however busy the machine is.
    options = ["--base=git:HEAD", "--config=eager", "--tolerance=400", "--budget=200"]
    return compare(module_cli, "models.py", *options, code=1, env={"PYTHONPATH": str(folder / "src")})


def test_a_slowdown_in_the_projects_package_is_found_and_its_kernel_named(against_head):
    record, cells = against_head
    latency = cells["slowed"]["metrics"]["latency_ms"]
    assert record["regression"] and latency["verdict"] == "worse"
    assert 1 < latency["interval"][0] < latency["ratio"] < latency["interval"][1]
    assert cells["slowed"]["kernels"][0]["name"] == "aten::matmul"
    assert cells["slowed"]["metrics"]["peak_memory_bytes"]["verdict"] == "same"


def test_a_process_that_dies_while_timed_is_broken_after_a_second_try(against_head):
    cell = against_head[1]["dies_in_its_turn"]
    assert (cell["verdict"], cell["base"]["status"], cell["new"]["status"]) == ("broken", "pass", "crash")
    assert "in the timing phase" in cell["reason"]


def test_workloads_that_one_side_lacks_are_not_passed_over(against_head):
    _, cells = against_head
    assert (cells["removed"]["verdict"], cells["removed"]["regression"]) == ("broken", True)
    assert (cells["added"]["verdict"], cells["added"]["new"]["status"]) == ("inconclusive", "pass")


def test_no_bisection_is_offered_for_changes_that_are_not_committed(against_head):
    assert against_head[0]["next_command"] is None


def test_the_users_checkout_is_left_as_it_was(module_cli, against_head):
    assert git(module_cli.folder, "status", "--porcelain").split() == ["M", "models.py", "M", "src/shop/sizes.py"]


def test_inductors_cpu_kernel_is_named_and_a_spent_budget_is_inconclusive(cli, github):
    (cli.folder / "models.py").write_text(MODELS.format(only_here="tanh").replace("from shop import sizes", ""))
    _, cells = compare(
        cli, "models.py:tanh", "--base=config:eager", "--budget=0.1", "--comment=7", code=0, env=github.env
    )
    [comment] = github.comments[7]
    assert "Undecided: " in comment["body"]
    [cell] = cells.values()
    assert (cell["base"]["config"], cell["new"]["config"], cell["verdict"]) == ("eager", "default", "inconclusive")
    kernels = {kernel["name"]: kernel for kernel in cell["kernels"]}
    assert kernels["cpp_fused_tanh"]["new_ms"] > kernels["cpp_fused_tanh"]["base_ms"] == 0
    assert kernels["aten::tanh"]["base_ms"] > kernels["aten::tanh"]["new_ms"] == 0
    assert (cell["base"]["code_hash"], len(cell["new"]["code_hash"])) == (None, 16)


def test_sides_that_do_not_fit_in_memory_together_are_not_called_broken(cli):
    (cli.folder / "models.py").write_text(TOO_LARGE_FOR_TWO)
    sides = ("--base=config:eager", "--new=config:eager")
    record, cells = compare(cli, "models.py", *sides, "--budget=0.1", "--strict", code=1)
    assert (record["regression"], record["undecided"]) == (False, True)
    assert "latency_ms" in cells["large"]["metrics"]
    assert "do not fit in memory together" in cells["large"]["notes"][0]


EXCLUSIVE = """
import fcntl, time, speedtrap

class Exclusive(speedtrap.Device):
    torch_type, fork_safe = "cpu", True

    def select(self, index):
        global context
        context = open("context", "w")
        try:
            fcntl.flock(context, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise RuntimeError("CUDA error: CUDA-capable device(s) is/are busy or unavailable") from None
        time.sleep(0.5)
"""


def test_a_device_that_admits_one_process_is_taken_in_turns(cli):
    (info := cli.folder / "site/exclusive-1.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: exclusive\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[speedtrap.devices]\nexclusive = exclusive:Exclusive\n")
    (info.parent / "exclusive.py").write_text(EXCLUSIVE)
    (cli.folder / "models.py").write_text(MODELS.format(only_here="tanh").replace("from shop import sizes", ""))
    options = ["--base=config:eager", "--new=config:eager", "--device=exclusive", "--budget=0.1", "--format=json"]
    shown = cli(
        "compare", "models.py:tanh", *options, "--python", PYTHON_UNDER_TEST, env={"PYTHONPATH": str(info.parent)}
    )
    [cell] = json.loads(shown.stdout)["cells"]
    assert (cell["base"]["status"], cell["new"]["status"]) == ("pass", "pass")
    assert "latency_ms" in cell["metrics"]
    assert "admits one process" in cell["notes"][0]


WAITS = """
import side_by_side, speedtrap, time

def waits(graph, inputs):
    compiled = side_by_side.backend(graph, inputs)
    time.sleep(2)
    return compiled

@speedtrap.workload
def noted():
    return side_by_side.first()
"""


def test_sides_compile_at_once_on_one_core_take_turns_on_the_device_and_a_wait_counts(cli):
    (info := cli.folder / "site/shared-1.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: shared\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[speedtrap.devices]\nshared = side_by_side:Shared\n")
    (info.parent / "side_by_side.py").write_text((WORKLOADS / "side_by_side.py").read_text())
    (info.parent / "waiting.py").write_text(WAITS)
    sides = ["--base=config:side_by_side:backend", "--new=config:waiting:waits", "--device=shared", "--budget=0.1"]
    options = ["--metric=compile_s", "--metric=compile_cpu_s", "--timeout=100", "--python", PYTHON_UNDER_TEST]
    shown = cli("compare", "site/waiting.py", *sides, *options, "--format=json", env={"PYTHONPATH": str(info.parent)})
    figures = json.loads(shown.stdout)["cells"][0]["metrics"]
    assert figures.keys() == {"compile_s", "compile_cpu_s"}
    assert figures["compile_s"]["new"] > figures["compile_cpu_s"]["new"] / 2 + 1
    notes = [json.loads(line) for line in (cli.folder / "notes").read_text().splitlines()]
    compiles = [(pid, tuple(cores)) for what, pid, _, _, cores in notes if what == "compile"]
    assert list(map(len, map(set, zip(*compiles, strict=True)))) == [2, 1]
    kernels = sorted((start, end) for what, _, start, end, _ in notes if what in ("step", "autotuning"))
    assert all(end <= start for (_, end), (start, _) in itertools.pairwise(kernels))


def test_a_cell_that_one_side_must_skip_is_still_measured_on_the_other(cli):
    (cli.folder / "models.py").write_text(MODELS.format(only_here="tanh").replace("from shop import sizes", ""))
    sides = ("--base=config:cudagraphs", "--new=config:eager")
    cell = compare(cli, "models.py:tanh", *sides, code=0)[1]["tanh"]
    assert (cell["verdict"], cell["base"]["status"], cell["new"]["status"]) == ("inconclusive", "skipped", "pass")
