"""The private torch APIs, in the environment under test: first as they are, then with one moved."""

import pytest

pytestmark = pytest.mark.compiles

WORKLOADS = """
import speedtrap, torch
from speedtrap.worker import internals

def model(x):
    x = x.sin()
    torch._dynamo.graph_break()
    return x.cos()

@speedtrap.workload
def as_it_is():
    assert internals.compiler_defaults()["inductor.triton.cudagraphs"] is False
    return speedtrap.Workload(model, torch.ones(1000))

@speedtrap.workload
def branches():
    return speedtrap.Workload(lambda x: x.sin() if x.abs().sum() > 0 else x.cos(), torch.ones(1000))

def loop(x):
    for _ in range(2):
        x = twice(x)
        torch._dynamo.graph_break()
    return x

def branch_in_a_loop(x):
    for _ in range(2):
        if twice(x).sum() > 0:
            x = x + 1
    return x

def calls_a_break(x):
    for _ in range(2):
        x = model(x)
    return x

def twice(x):
    return 2 * x

@speedtrap.workload
def breaks_in_a_loop():
    return speedtrap.Workload(loop, torch.ones(1000))

@speedtrap.workload
def branches_in_a_loop():
    return speedtrap.Workload(branch_in_a_loop, torch.ones(1000))

@speedtrap.workload
def calls_a_break_in_a_loop():
    return speedtrap.Workload(calls_a_break, torch.ones(1000))

@speedtrap.workload
def counters_moved():
    import importlib, types
    moved = lambda name: importlib.import_module("torch._dynamo.elsewhere" if name == "torch._dynamo.utils" else name)
    internals.access.importlib = types.SimpleNamespace(import_module=moved)
    return speedtrap.Workload(model, torch.ones(1000))

@speedtrap.workload
def profiler_moved():
    torch._C._autograd._KinetoEvent.nbytes = property(lambda event: event.renamed)
    return speedtrap.Workload(model, torch.ones(1000))
"""


@pytest.fixture(scope="module")
def outcomes(module_cli):
    (module_cli.folder / "moves.py").write_text(WORKLOADS)
    return {name: outcome for (name, _), outcome in module_cli.measure("moves.py", "--config", "eager").items()}


def test_every_metric_is_read_from_this_torch(outcomes):
    outcome = outcomes["as_it_is"]
    assert outcome["not_measured"] == outcome["diagnostics"]["not_measured"] == {}
    assert outcome["diagnostics"]["phases_s"]["Dynamo"] > 0
    assert {"aten::sin", "aten::cos"} == set(outcome["diagnostics"]["kernels_ms"])
    [found] = outcome["diagnostics"]["graph_breaks"]
    assert found["place"] == {"file": "moves.py", "line": 7, "function": "model"}
    assert (outcome["evidence"]["graphs"], outcome["evidence"]["captured_calls"]) == (2, 2)
    assert outcome["metrics"]["graph_breaks"] == 1
    assert 12_000 <= outcome["metrics"]["eager_peak_memory_bytes"] < 13_000


def test_a_branch_on_data_is_a_graph_break(outcomes):
    assert outcomes["branches"]["graph_break_reasons"] == {"Data-dependent branching": 1}
    [found] = outcomes["branches"]["diagnostics"]["graph_breaks"]
    assert (found["place"]["line"], found["reason"].partition(":")[0]) == (17, "Data-dependent branching")


@pytest.mark.parametrize(
    ("name", "function"),
    [("breaks_in_a_loop", "loop"), ("branches_in_a_loop", "branch_in_a_loop"), ("calls_a_break_in_a_loop", "model")],
)
def test_a_break_in_a_loop_is_counted_once_and_placed(outcomes, name, function):
    [found] = outcomes[name]["diagnostics"]["graph_breaks"]
    assert (found["place"]["function"], outcomes[name]["metrics"]["graph_breaks"]) == (function, 1)
    assert found["skips_function"] or function == "model"


def test_what_cannot_be_recorded_reads_not_measured(outcomes, module_cli):
    assert "compile phases not measured: torch" in module_cli("explain", "latest", "counters_moved").stdout


@pytest.mark.parametrize(
    ("name", "lost"), [("counters_moved", "graph_breaks"), ("profiler_moved", "peak_memory_bytes")]
)
def test_an_api_that_moved_costs_one_metric_and_not_the_cell(outcomes, name, lost):
    outcome = outcomes[name]
    assert outcome["status"] == "pass"
    assert "speedup" in outcome["metrics"]
    assert lost not in outcome["metrics"]
    assert "moved a private API" in outcome["not_measured"][lost]
