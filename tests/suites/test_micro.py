import json
import subprocess
import sys

import pytest
from conftest import PYTHON_UNDER_TEST

from speedtrap.store import Store
from speedtrap.suites.common.building import on_a100
from speedtrap.suites.micro.catalog import SUITE

CELLS = {
    ("mlp_layer_norm_gelu", "bfloat16"),
    ("layer_norm", "bfloat16"),
    ("gather_gemv", "int8"),
    ("gather_gemv", "bfloat16"),
    ("gemv", "int8"),
    ("gemv", "bfloat16"),
    ("attention", "bfloat16"),
}
RATES = {"bandwidth_gb_s": "peak_bandwidth_share", "flop_s": "peak_flop_share"}

# The suite's own builders at small sizes, with faults and targets added to some.
KERNELS = """
import dataclasses

import torch

import speedtrap
from speedtrap.suites.micro import workloads
from speedtrap.worker.devices import Cpu


def _in(context, dtype):
    return dataclasses.replace(context, dtype=dtype)


def _gemv(context, **changes):
    return dataclasses.replace(workloads.gemv(_in(context, "int8"), [64]), **changes)


@speedtrap.workload
def raises(context):
    return _gemv(context, model=lambda x: x @ torch.ones(3))


@speedtrap.workload
def miscompiled(context):
    workload = _gemv(context)
    kernel = workload.model
    workload.model = lambda x: kernel(x) * (1.1 if torch.compiler.is_compiling() else 1.0)
    return workload


@speedtrap.workload
def two_sizes(context):
    workload = workloads.gather_gemv(_in(context, "int8"), [128, 512], 8, [3, 5])
    workload.targets = [
        speedtrap.Target("some other device", "bandwidth_gb_s", 1e9),
        speedtrap.Target(Cpu().describe(), "bandwidth_gb_s", 1e9, configs=("max_autotune",)),
    ]
    return workload


@speedtrap.workload
def misses_its_target(context):
    return _gemv(context, targets=[speedtrap.Target(Cpu().describe(), "bandwidth_gb_s", 1e9)])


@speedtrap.workload
def attention(context):
    return workloads.attention(context, [64], 2, 32)
"""

# For each builder: its counts, and how far eager is from its float64 reference and that from a plain float64 copy.
INSPECT = """
import copy, json, sys
import torch
from torch.utils.flop_counter import FlopCounterMode
from speedtrap.core.workload import Context
from speedtrap.suites.micro import operands, workloads

# Several chunks and several periods, neither of them a whole number of times.
operands._CHUNK_ELEMENTS, operands._PERIOD = 700, 1009
found = []
for name, dtype, arguments in json.loads(sys.argv[1]):
    workload = getattr(workloads, name)(Context("cpu", dtype, "inference"), **arguments)
    given = workload.inputs[-1] if isinstance(workload.inputs[-1], tuple) else (workload.inputs[-1],)
    with FlopCounterMode(display=False) as counter:
        eager = workload.model(*given)
    plain = copy.deepcopy(workload.model).double()(*(x.double() if x.is_floating_point() else x for x in given))
    found.append({
        "bytes": workload.bytes,
        "flops": workload.flops,
        "counted_flops": counter.get_total_flops(),
        "weight_dtypes": sorted({str(weight.dtype) for weight in workload.model.parameters()}),
        "reference_error": float((workload.reference(*given) - plain).norm() / plain.norm()),
        "eager_error": float((eager - plain).norm() / plain.norm()),
        "targets": sorted({target.value for target in workload.targets}),
    })
print(json.dumps(found))
"""
SMALL = {
    "mlp_layer_norm_gelu": {"widths": [16, 48], "hidden": 100},
    "layer_norm": {"widths": [16, 48], "rows": 100},
    "gather_gemv": {"widths": [16, 48], "experts": 8, "chosen": [3, 5]},
    "gemv": {"widths": [16, 48]},
    "attention": {"lengths": [16, 48], "heads": 3, "head_width": 8},
}


def test_plans_upstreams_kernels_in_upstreams_dtypes(cli):
    for device in ("cpu", "cuda"):
        planned = cli.planned("micro", "--device", device)
        assert sorted((cell["workload"], cell["dtype"]) for cell in planned) == sorted(CELLS)
        assert {(cell["mode"], cell["config"]) for cell in planned} == {("inference", "default")}


def test_has_upstreams_shapes():
    widths = [1024, 4096, 8192, 16384]
    assert {entry.name: entry.arguments for entry in SUITE.entries if entry.name != "attention"} == {
        "mlp_layer_norm_gelu": {"widths": widths, "hidden": 14336},
        "layer_norm": {"widths": widths, "rows": 4096},
        "gather_gemv": {"widths": widths, "experts": 8, "chosen": [3, 5]},
        "gemv": {"widths": widths},
    }


def test_the_catalogs_import_no_torch():
    code = (
        "import sys, speedtrap.suites.micro.catalog, speedtrap.suites.generate.catalog; print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


@pytest.mark.parametrize(
    ("device", "applies"),
    [
        ("NVIDIA A100-SXM4-40GB", True),
        ("NVIDIA A100-PCIE-40GB", True),
        ("NVIDIA A100-SXM4-80GB", False),
        ("NVIDIA A100 80GB PCIe", False),
        ("NVIDIA H100 80GB HBM3", False),
    ],
)
def test_upstreams_targets_name_only_the_a100_with_40_gb(device, applies):
    assert any(target.device in device for target in on_a100("default", bandwidth_gb_s=1)) == applies


@pytest.fixture(scope="module")
def inspected():
    cells = sorted(CELLS)
    request = json.dumps([(name, dtype, SMALL[name]) for name, dtype in cells])
    source = sys.modules["speedtrap"].__path__[0] + "/.."
    code = f"import sys; sys.path.append({source!r})\n{INSPECT}"
    return dict(zip(cells, json.loads(subprocess.check_output([PYTHON_UNDER_TEST, "-c", code, request])), strict=True))


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("name", "dtype", "bytes_", "flops", "weights", "targets"),
    [
        ("mlp_layer_norm_gelu", "bfloat16", [6400, 19200], [6400, 19200], ["torch.bfloat16"], []),
        ("layer_norm", "bfloat16", [6400, 19200], None, ["torch.float32"], [950]),
        ("gather_gemv", "int8", [512, 4608], None, ["torch.int8"], [990]),
        ("gather_gemv", "bfloat16", [1024, 9216], None, ["torch.bfloat16"], [1060]),
        ("gemv", "int8", [256, 2304], None, ["torch.int8"], [870]),
        ("gemv", "bfloat16", [512, 4608], None, ["torch.bfloat16"], [990]),
        ("attention", "bfloat16", None, [24576, 221184], [], []),
    ],
)
def test_counts_and_references_are_right(inspected, name, dtype, bytes_, flops, weights, targets):
    found = inspected[name, dtype]
    assert [found[key] for key in ("bytes", "flops", "weight_dtypes", "targets")] == [bytes_, flops, weights, targets]
    if flops:
        assert found["counted_flops"] == flops[-1]
    assert found["reference_error"] < 1e-6
    assert found["eager_error"] < 0.02


@pytest.fixture(scope="module")
def measured(module_cli):
    (module_cli.folder / "kernels.py").write_text(KERNELS)
    outcomes = module_cli.measure("kernels.py", "--dtype", "bfloat16", "--name", "kernels", "--threads=1", code=1)
    return {name: outcome for (name, _), outcome in outcomes.items()}


@pytest.mark.compiles
def test_broken_kernels_leave_the_others_reporting(measured):
    assert {name: outcome["status"] for name, outcome in measured.items()} == {
        "raises": "eager_error",
        "miscompiled": "wrong",
        "two_sizes": "pass",
        "misses_its_target": "pass",
        "attention": "pass",
    }
    assert measured["miscompiled"]["accuracy"]["rule"] == "float64"
    assert "bandwidth_gb_s" not in measured["raises"].get("metrics", {})
    assert measured["two_sizes"]["metrics"]["bandwidth_gb_s"] > 0


@pytest.mark.compiles
def test_a_rate_is_the_work_over_the_time_and_a_share_of_the_peak(measured):
    for name, rate, work in (("misses_its_target", "bandwidth_gb_s", 64 * 64 / 1e9), ("attention", "flop_s", 1 << 20)):
        metrics, evidence = measured[name]["metrics"], measured[name]["evidence"]
        assert metrics[rate] == pytest.approx(work / (metrics["latency_ms"] / 1e3), rel=1e-3)
        assert metrics[RATES[rate]] == pytest.approx(metrics[rate] / evidence[f"peak {rate}"], rel=1e-3)
        assert evidence["cache"] == "warm"


@pytest.mark.compiles
def test_each_size_has_its_own_graph_and_the_rate_is_their_mean(measured):
    outcome = measured["two_sizes"]
    small, large = map(float, outcome["evidence"]["bandwidth_gb_s by input set"].split(","))
    assert outcome["metrics"]["bandwidth_gb_s"] == pytest.approx((small + large) / 2, rel=1e-3)
    assert outcome["evidence"]["graphs"] == 2


@pytest.mark.compiles
def test_a_target_is_enforced_only_on_its_device(measured, module_cli):
    outcomes = {outcome.cell.workload: outcome for outcome in Store(module_cli.store).read("kernels").outcomes}
    here, elsewhere = outcomes["misses_its_target"], outcomes["two_sizes"]
    assert (here.missed_targets, here.failed) == (["bandwidth_gb_s"], True)
    assert (elsewhere.targets, elsewhere.failed) == ({}, False)


@pytest.mark.gpu
def test_the_whole_suite_on_cuda(cli):
    # Tuning is most of the suite's time on a GPU, so only the test below pays for it.
    (cli.folder / "speedtrap.toml").write_text("[configs.untuned]\noptions = { coordinate_descent_tuning = false }\n")
    cli.measure("micro", "--config", "untuned", device="cuda")
    outcomes = json.loads(cli("show", "latest", "--format", "json").stdout)["outcomes"]
    for outcome in outcomes:
        print(outcome["cell"], *(outcome[part] for part in ("metrics", "evidence", "seconds")), sep="\n  ")
    assert {(outcome["cell"]["workload"], outcome["cell"]["dtype"]) for outcome in outcomes} == CELLS
    for outcome in outcomes:
        metrics, evidence = outcome["metrics"], outcome["evidence"]
        assert (outcome["status"], evidence["cache"], evidence["graphs"]) == ("pass", "L2 flushed", 4)
        share = "peak_flop_share" if outcome["cell"]["workload"] == "attention" else "peak_bandwidth_share"
        # Far above the peak, the timer missed the kernel or the cache was not emptied.
        assert 0 < metrics[share] < 1.1


@pytest.mark.gpu
def test_kernels_are_tuned_on_cuda_as_upstreams_are(cli):
    [outcome] = cli.measure("micro:gemv", "--dtype", "int8", device="cuda").values()
    print(*(outcome[part] for part in ("metrics", "evidence", "seconds")), sep="\n")
    assert outcome["status"] == "pass"
    assert "coordinate_descent_tuning=True" in outcome["evidence"]["inductor_options"]
