"""Planted faults, cut down for real. One worker serves them all, since starting torch is most of the cost."""

import json
import math
import signal
import subprocess
import threading

import pytest
from conftest import PYTHON_UNDER_TEST, WORKLOADS
from history_files import add_run, outcome

from speedtrap import Status, Store
from speedtrap.core.cell import Cell, Outcome
from speedtrap.core.config import Config
from speedtrap.core.run import Options, Plan, Run
from speedtrap.core.suite import SCRIPT, Entry
from speedtrap.envs.interpreter import Interpreter
from speedtrap.reproduce.reproduction import InNoGraph, NotReproduced, Reducer
from speedtrap.reproduce.script import script_text, scrubbed
from speedtrap.reproduce.symptoms import Symptom
from speedtrap.reproduce.trials import ReductionTrials
from speedtrap.runner.rerun import Rerunner
from speedtrap.runner.resources import Share
from speedtrap.runner.worker_pool import WorkerPool

# By backend: the workload, its mode and status, the operators that must be left, and what the script must hold.
FAULTS = {
    "bad_gradient": ("network", "training", "wrong", 1, ["tanh", "requires_grad_()", "backward"]),
    "bad_strides": ("second_graph", "inference", "wrong", 1, ["tanh", "as_strided((8, 4), (1, 8), 0)"]),
    "bad_when_dynamic": ("second_length", "inference", "wrong", 1, ["tanh", "mark_dynamic"]),
    "forgets_sharing": ("shared_inputs", "inference", "wrong", 2, ["mul_", "as_strided((3, 8), (8, 1), 16)"]),
    "no_copy": ("copies", "inference", "wrong", 1, ["clone", "shares memory"]),
    "bad_value": ("one_value", "inference", "wrong", 1, ["torch.tensor([1234.5, 1.0, 0.0]", "torch.rand"]),
    "raises": ("second_graph", "inference", "compile_error", 1, ["tanh"]),
    "aborts": ("second_graph", "inference", "crash", 1, ["tanh"]),
}
# Forks for each script, with the fault and then without it.
RUN_SCRIPTS = """
import json, os, runpy, sys
import torch._dynamo
endings = {}
for path in sys.argv[1:]:
    for mended in (False, True):
        if not (child := os.fork()):
            os.environ.update({"FAULTS_ARE_MENDED": "1"} if mended else {})
            try:
                runpy.run_path(path, run_name="__main__")
            except Exception as error:
                os._exit(1 if type(error) is AssertionError else 2)
            os._exit(0)
        endings.setdefault(path, []).append(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
print(json.dumps(endings))
"""


def plan_of(workload, backend, mode="inference"):
    cell = Cell("reducible", workload, "planted", mode, "float32", "cpu")
    entries = {"reducible": {workload: Entry(workload, f"{WORKLOADS / 'reducible.py'}:{workload}")}}
    return Plan([cell], "", {"planted": Config("planted", backend=backend)}, entries, Options(threads=1))


@pytest.fixture(scope="module")
def reducer_for(tmp_path_factory):
    python = Interpreter.find(PYTHON_UNDER_TEST)
    workers = WorkerPool(python, Share(0), threading.Event())

    def make(plan, status, deadline=math.inf):
        stored = Outcome(plan.cells[0], Status(status))
        trials = ReductionTrials(Rerunner(plan, python, workers), stored, tmp_path_factory.mktemp("trials"))
        return Reducer(trials, deadline, print), stored

    yield make
    workers.close()


@pytest.fixture(scope="module")
def cut_down(reducer_for, tmp_path_factory):
    """By backend: the last trial, the script, and how that ends with the fault and without."""
    folder, found = tmp_path_factory.mktemp("scripts"), {}
    for backend, (workload, mode, status, *_) in FAULTS.items():
        reducer, stored = reducer_for(plan_of(workload, f"reducible_backends:{backend}", mode), status)
        least = reducer.cut_down(reducer.failing_graph(stored, ""))
        found[backend] = least, script_text(least.cut, least.source, Symptom.of(least.outcome))
        (folder / f"{backend}.py").write_text(found[backend][1])
    command = [PYTHON_UNDER_TEST, "-B", "-c", RUN_SCRIPTS, *(f"{backend}.py" for backend in FAULTS)]
    printed = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, text=True, check=True).stdout
    return {backend: (*found[backend], json.loads(printed.splitlines()[-1])[f"{backend}.py"]) for backend in FAULTS}


@pytest.mark.compiles
@pytest.mark.parametrize("backend", FAULTS)
def test_the_script_is_least_and_fails_until_the_fault_is_mended(cut_down, backend):
    (least, text, endings), (*_, status, operators, held) = cut_down[backend], FAULTS[backend]
    assert least.cut.operators == operators
    assert [part for part in held if part not in text] == []
    assert endings == [{"wrong": 1, "compile_error": 2, "crash": -signal.SIGABRT}[status], 0]
    assert len(least.source.real) == (backend == "bad_value")
    assert "private" not in text
    assert "import speedtrap" not in text


@pytest.mark.compiles
def test_out_of_time_it_cuts_nothing_and_still_keeps_the_weights_out(reducer_for):
    reducer, stored = reducer_for(plan_of("network", "reducible_backends:bad_gradient", "training"), "wrong", 0)
    least = reducer.cut_down(reducer.failing_graph(stored, ""))
    assert (least.cut.operators, least.source.real) == (6, [])


@pytest.mark.compiles
def test_a_cell_that_passes_now_has_no_script(reducer_for):
    reducer, stored = reducer_for(plan_of("copies", "eager"), "wrong")
    with pytest.raises(NotReproduced, match="wrong in the run, and is pass now"):
        reducer.failing_graph(stored, "")


@pytest.mark.compiles
def test_a_fault_in_python_state_gets_a_script_of_its_own_code(reducer_for, tmp_path):
    reducer, stored = reducer_for(plan := plan_of("python_state", "eager"), "wrong")
    with pytest.raises(InNoGraph) as missed:
        reducer.failing_graph(stored, "")
    if "it came with 2.6" in str(missed.value):
        pytest.skip("this torch has no compiler bisector")
    made = reducer.from_python_code(missed.value, plan, "some torch")
    assert "lies in Dynamo or in Python state" in made.sentences[1]
    assert "# IT HOLDS THE WORKLOAD'S PYTHON CODE" in made.script
    assert [word for word in ("speedtrap", "SECRET_VALUE", "private") if word in made.script] == []
    (mended := tmp_path / "mended.py").write_text(made.script.replace("torch.compiler.is_compiling()", "False"))
    subprocess.run([PYTHON_UNDER_TEST, "-B", mended], check=True)


def add_failed_run(cli, plan):
    store = Store(cli.store)
    store.create(Run("one", "2025-01-01T07:00:00.000000+00:00", plan))
    with store.journal("one") as journal:
        journal.append(Outcome(plan.cells[0], Status.WRONG))


@pytest.mark.compiles
def test_the_command_writes_a_script_and_says_what_it_holds(cli, monkeypatch):
    monkeypatch.setenv("TORCHDYNAMO_PLANTED", "on")
    add_failed_run(cli, plan_of("one_value", "reducible_backends:bad_by_a_variable"))
    (script := cli.folder / "bug.py").write_text("mine")
    command = ("reproduce", "latest", "one_value", "--out", script, "--python", PYTHON_UNDER_TEST)
    assert "--force" in cli(*command, code=2).stderr
    assert script.read_text() == "mine"
    said = cli(*command, "--force").stdout
    for text in (said, script.read_text()):
        assert "Cut down from 2 operators to 1." in text
        assert "IT HOLDS REAL WEIGHTS OR DATA, in getitem_3:" in text
        assert "Beside torch it needs reducible_backends" in text
        assert "IT NAMES PATHS OF THIS MACHINE" in text
        assert "It sets variables of the shell" in text
        assert "The fault is in the backend reducible_backends.bad_by_a_variable" in text or "came with 2.6" in text
    assert "'TORCHDYNAMO_PLANTED': 'on'" in script.read_text()


def test_another_error_of_the_same_class_is_another_fault():
    def failing(message):
        return Outcome(None, Status.COMPILE_ERROR, reason=f"InductorError: RuntimeError: {message}")

    symptom = Symptom.of(failing("Tried to erase Node relu but it still had 2 users in /tmp/a/b.py: {add_3: None}"))
    assert symptom.shows_in(failing("Tried to erase Node relu_4 but it still had 1 users in /tmp/c/d.py: {y: None}"))
    assert not symptom.shows_in(failing("the graph is too small to offload"))


def test_a_script_holds_no_secret(monkeypatch):
    monkeypatch.setenv("ACME_TOKEN", "from-the-shell")
    text = "API_KEY = 'in-the-source'\nCOMPILE = dict(options={'login': 'from-the-shell', 'password': 'in-an-option'})"
    assert scrubbed(text) == (
        "API_KEY = '[API_KEY]'\nCOMPILE = dict(options={'login': '[ACME_TOKEN]', 'password': '[password]'})"
    )


def test_a_cell_that_did_not_fail_so_is_refused(cli):
    add_run(Store(cli.store), "one", [outcome("net"), outcome("slow", "timeout")])
    for workload, said in (("net", "net is pass in one"), ("slow", "slow is timeout"), ("nett", "net")):
        assert said in cli("reproduce", "one", workload, "--out", "bug.py", code=2).stderr


def test_a_scripts_cell_is_refused(cli):
    plan = plan_of("train", "eager")
    plan.entries["reducible"]["train"] = Entry("train", f"{cli.folder}:{SCRIPT}", {"command": ["python", "train.py"]})
    add_failed_run(cli, plan)
    assert "train is a script" in cli("reproduce", "one", "train", "--out", "bug.py", code=2).stderr
