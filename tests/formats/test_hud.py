"""The v3 export, read by the rules of PyTorch's dashboard (pytorch/test-infra at 61a7757), stated here in Python.

They are those of its uploader, its table of TorchInductor results, its compiler page and its gpt-fast page.
"""

import collections
import dataclasses
import json
import re

import pytest
from history_files import Tool, add_run, outcome

from speedtrap.core.config import BUILT_IN_CONFIGS

# The uploader describes its own machine in each record that describes none. Merging needs no GPU.
UPLOADER = {"runners": [{"name": "cpu", "type": "x86_64"}]}
TIMED = {"speedup", "compilation_latency", "compression_ratio", "abs_latency", "dynamo_peak_mem", "eager_peak_mem"}
SHOWN_AS = {
    "inductor_no_cudagraphs": "default",
    "inductor_with_cudagraphs": "cudagraphs",
    "inductor_dynamic": "cudagraphs_dynamic",
    "inductor_cpp_wrapper": "cpp_wrapper",
    "inductor_aot_inductor": "aot_inductor",
    "inductor_with_cudagraphs_freezing": "cudagraphs_freezing",
    "inductor_export": "export",
}
FIGURES = {"speedup": 1.5, "latency_ms": 2.0, "compile_s": 3.0}


@pytest.fixture
def tool(tmp_path):
    return Tool(tmp_path / "store")


def cell(workload, status="pass", metrics=FIGURES, **fields):
    made = outcome(workload, status, **(metrics if status in ("pass", "wrong") else {}))
    return dataclasses.replace(made, cell=dataclasses.replace(made.cell, **{"device": "cuda", **fields}))


def uploaded(tool, benchmark):
    return [UPLOADER | record for record in tool.records("--format", "v3") if record["benchmark"]["name"] == benchmark]


def config_of(record):
    """What stands between the last folder of `output` and the cell's own fields. With no folder there is none."""
    benchmark, device = record["benchmark"], record["runners"][0]["name"]
    dtype = "notset" if (benchmark["dtype"], device) == ("float32", "mps") else benchmark["dtype"]
    fields = f"_{record['model']['origins'][0]}_{dtype}_{benchmark['mode']}_{device}_"
    *folders, name = re.split(r"[/\\]", benchmark["extra_info"]["output"].partition(fields)[0])
    return SHOWN_AS.get(name, name) if folders else None


def compiler_page(tool):
    """By config, then model."""
    page = collections.defaultdict(lambda: collections.defaultdict(dict))
    for record in uploaded(tool, "TorchInductor"):
        metric = record["metric"]
        if metric["name"] == "accuracy":
            page[config_of(record)][record["model"]["name"]]["accuracy"] = metric["extra_info"]["benchmark_values"][0]
        elif metric["name"] in TIMED and "_accuracy" not in record["benchmark"]["extra_info"]["output"]:
            page[config_of(record)][record["model"]["name"]][metric["name"]] = metric["benchmark_values"][0]
    return page


@pytest.mark.parametrize(
    "fields",
    [{}, {"device": "cpu"}, {"device": "mps", "dtype": "float32"}, {"suite": "my models.v2"}],
    ids=str,
)
def test_each_config_keeps_a_column_of_its_own(tool, fields):
    configs = [*BUILT_IN_CONFIGS, "my:backend", "my-backend", "a/b", "c/b", "high_accuracy"]
    add_run(tool.store, "ours", [cell("a", config=config, **fields) for config in configs])
    page = compiler_page(tool)
    assert len(page) == len(configs)
    assert set(SHOWN_AS.values()) <= page.keys()
    row = {"accuracy": "pass", "speedup": 1.5, "abs_latency": 2.0, "compilation_latency": 3.0}
    assert list(page.values()) == [{"a": row}] * len(configs)


@pytest.mark.parametrize(("machine", "device"), [("NVIDIA H100 80GB HBM3", "cuda"), ("AMD Instinct MI325X", "rocm")])
def test_the_device_is_the_one_measured_and_not_the_uploaders(tool, tmp_path, machine, device):
    path = tmp_path / "inductor_no_cudagraphs_torchbench_amp_training_cuda_accuracy.csv"
    path.write_text("dev,name,batch_size,accuracy\ncuda,a,4,pass\n")
    tool("import", path, "--machine", machine)
    (record,) = uploaded(tool, "TorchInductor")
    assert (record["runners"], config_of(record)) == ([{"name": device, "type": machine}], "default")


def test_a_skipped_model_does_not_lower_the_pass_rate(tool):
    statuses = ("pass", "crash", "missing", "skipped")
    add_run(tool.store, "ours", [cell(status, status, config="default") for status in statuses])
    # Its pass rate is over every model that has a record.
    assert compiler_page(tool)["default"].keys() == {"pass", "crash", "missing"}


def test_what_is_unknown_is_absent(tool):
    add_run(tool.store, "ours", [dataclasses.replace(cell("a"), batch_size=None)])
    assert "None" not in json.dumps(tool.records("--format", "v3"))


def test_kernels_and_generation_reach_the_gpt_fast_page(tool, tmp_path):
    kernel = FIGURES | {"bandwidth_gb_s": 900.0, "peak_flop_share": 0.25}
    outcomes = [
        cell("gemv", metrics=kernel, suite="micro", dtype="int8", mode="inference"),
        cell("layer_norm", "wrong", kernel, suite="micro"),
        cell("Llama-2-7b-chat-hf", metrics=FIGURES | {"tokens_s": 100.0}, suite="generate", mode="inference"),
        cell("resnet50"),
    ]
    outcomes[0].targets["bandwidth_gb_s"] = 870
    add_run(tool.store, "ours", outcomes)

    def gpt_fast_page(source):
        records = uploaded(source, "PyTorch gpt-fast benchmark")
        assert {(record["benchmark"]["mode"], *record["model"]["origins"]) for record in records} == {
            ("inference", "pytorch")
        }
        return {
            (record["model"]["name"], record["model"]["type"], record["metric"]["name"]): (
                *record["metric"]["benchmark_values"],
                record["metric"].get("target_value"),
            )
            for record in records
        }

    # That page knows nothing of accuracy, so a wrong kernel's figures stay off it.
    assert gpt_fast_page(tool) == {
        ("gemv", "micro-benchmark", "memory_bandwidth(GB/s)"): (900, 870),
        ("gemv", "micro-benchmark", "flops_utilization"): (0.25, None),
        ("gemv", "micro-benchmark", "compilation_time(s)"): (3, None),
        ("Llama-2-7b-chat-hf", "OSS model", "token_per_sec"): (100, None),
        ("Llama-2-7b-chat-hf", "OSS model", "compilation_time(s)"): (3, None),
    }
    tool("export", "--format", "v3", "--out", tmp_path / "out.json")
    (again := Tool(tmp_path / "again"))("import", tmp_path / "out.json")
    assert gpt_fast_page(again) == gpt_fast_page(tool)
    assert len(again.records()) == len(outcomes)
