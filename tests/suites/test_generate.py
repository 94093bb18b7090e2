import json
import re
import subprocess
from pathlib import Path

import pytest
from conftest import PYTHON_UNDER_TEST

import speedtrap
from speedtrap.suites.generate.catalog import SUITE

DTYPES = ("bfloat16", "int8")
FULL = ("Llama-2-7b-chat-hf", "Mixtral-8x7B-v0.1")
REDUCED = ("llama_reduced", "mixtral_reduced")

# A small Mixtral, which has every part that Llama has, and backends that each get one thing wrong.
TINY = """
import dataclasses
import operator

import torch
from torch._dynamo import register_backend

import speedtrap
from speedtrap.suites.generate.workloads import generation


@speedtrap.workload
def tiny(context):
    shape = dict(layers=1, width=256, heads=4, kv_heads=2, hidden=128, vocabulary=500, experts=8, active_experts=2)
    return generation(dataclasses.replace(context, dtype="int8"), new_tokens=8, **shape)


def _when_decoding(graph, inputs, target, change):
    # The prompt's graph stays right, so the first token is.
    if any(given.dtype == torch.int64 and given.shape == (1, 1) for given in inputs):
        change([node for node in graph.graph.nodes if node.target == target][-1])
        graph.recompile()
    return graph.forward


@register_backend
def sees_the_future(graph, inputs):
    return _when_decoding(graph, inputs, torch.where, lambda node: node.replace_all_uses_with(node.args[1]))


@register_backend
def forgets_the_cache(graph, inputs):
    return _when_decoding(graph, inputs, operator.setitem, graph.graph.erase_node)


@register_backend
def asks_the_wrong_experts(graph, inputs):
    return _when_decoding(graph, inputs, "topk", lambda node: node.update_kwarg("largest", False))
"""
WRONG_BACKENDS = ("sees_the_future", "forgets_the_cache", "asks_the_wrong_experts")

# Facts about each architecture that need no compile. It runs at its full depth, but narrow.
INSPECT = """
import copy, dataclasses, json, sys
import torch
from speedtrap.core.workload import Context
from speedtrap.suites.generate import decoding
from speedtrap.suites.generate.catalog import Architecture
from speedtrap.suites.generate.model import Transformer
from speedtrap.suites.generate.workloads import build_model

def complaint(first, second):
    try:
        decoding.check(first, second)
    except AssertionError as error:
        return str(error)

torch.manual_seed(0)
torch.set_num_threads(1)
found = []
for arguments, dtype in json.loads(sys.argv[1]):
    del arguments["new_tokens"]
    full = Architecture(**arguments)
    with torch.device("meta"):
        whole = Transformer(full, 8, getattr(torch, dtype))
    narrow = dataclasses.replace(full, width=256, heads=4, kv_heads=4 * full.kv_heads // full.heads, hidden=128)
    model = build_model(Context("cpu", dtype, "inference"), dataclasses.replace(narrow, vocabulary=500), 8)
    prompt = torch.randint(500, (1, 6))
    run = lambda model, prompt=prompt, count=8: decoding.generate(model, model.caches(), prompt, count)
    tokens, logits = eager = run(model)
    precise, damaged = copy.deepcopy(model).float(), copy.deepcopy(model)
    damaged.blocks[-1].attention.to_qkv.weight[:256].neg_()
    at_once = run(precise, torch.cat([prompt, tokens[None, :-1]], dim=1), 1)[1]
    found.append({
        "weights": sum(weight.numel() for weight in whole.parameters()),
        "bytes_per_token": whole.bytes_per_token(),
        "tokens": tokens.tolist(),
        "cached_against_at_once": float(decoding.logit_errors(run(precise)[1][-1:], at_once)),
        "other_rounding": complaint(run(precise), eager),
        "one_wrong_layer": complaint(run(damaged), eager),
        "other_tokens": complaint((tokens.flip(0), logits), eager),
        "nan": complaint((tokens, logits * torch.nan), eager),
    })
print(json.dumps(found))
"""


@pytest.mark.parametrize(("device", "names", "config"), [("cuda", FULL, "cudagraphs"), ("cpu", REDUCED, "default")])
def test_plans_full_sizes_on_cuda_and_reduced_ones_on_the_cpu(cli, device, names, config):
    planned = cli.planned("generate", "--device", device)
    assert [(cell["workload"], cell["dtype"], cell["config"], cell["mode"]) for cell in planned] == [
        (name, dtype, config, "inference") for name in names for dtype in DTYPES
    ]


@pytest.fixture(scope="module")
def inspected():
    arguments = {entry.name: entry.arguments for entry in SUITE.entries}
    cells = [(name, dtype) for name in FULL for dtype in DTYPES]
    request = json.dumps([(arguments[name], dtype) for name, dtype in cells])
    code = f"import sys; sys.path.append({str(Path(speedtrap.__file__).parents[1])!r})\n{INSPECT}"
    return dict(zip(cells, json.loads(subprocess.check_output([PYTHON_UNDER_TEST, "-c", code, request])), strict=True))


@pytest.mark.compiles
def test_full_sizes_match_the_real_model_and_upstreams_byte_counts(inspected):
    assert inspected[FULL[0], "bfloat16"]["weights"] == 6_738_415_616
    # Upstream's two targets for a model, GB/s and tokens/s, imply the bytes that it counts for a token.
    implied = {(FULL[0], "bfloat16"): 1253 / 94, (FULL[0], "int8"): 957 / 144, (FULL[1], "int8"): 1130 / 175}
    for cell, gigabytes in implied.items():
        assert inspected[cell]["bytes_per_token"] / 1e9 == pytest.approx(gigabytes, rel=0.01)


@pytest.mark.compiles
def test_decoding_from_the_cache_equals_reading_the_whole_text_at_once(inspected):
    for found in inspected.values():
        assert found["cached_against_at_once"] < 1e-4
        assert len(set(found["tokens"])) == 8


@pytest.mark.compiles
def test_at_full_depth_the_check_allows_rounding_and_nothing_else(inspected):
    for found in inspected.values():
        assert found["other_rounding"] is None
        assert "logits" in found["one_wrong_layer"]
        assert "logits" in found["nan"]
        assert found["other_tokens"].startswith("token 1 is")


@pytest.fixture(scope="module")
def measured(module_cli):
    (module_cli.folder / "tiny.py").write_text(TINY)
    configs = [f"--config={name}" for name in ("default", *WRONG_BACKENDS)]
    # With several threads, operations this small crawl whenever the machine has other work.
    outcomes = module_cli.measure("tiny.py", *configs, "--threads=1", code=1)
    return {config: outcome for (_, config), outcome in outcomes.items()}


@pytest.mark.compiles
def test_compiled_decoding_passes_and_reports_its_rates(measured):
    outcome = measured["default"]
    metrics = outcome["metrics"]
    assert outcome["status"] == "pass"
    assert (outcome["evidence"]["graphs"], outcome["evidence"]["inputs_checked"], metrics["graph_breaks"]) == (2, 2, 0)
    assert metrics["tokens_s"] == pytest.approx(8 / (metrics["latency_ms"] / 1e3), rel=1e-3)
    matrices = 256 * (512 + 256) + 2 * 3 * 256 * 128 + 256 * 500
    scales = 512 + 256 + 2 * (128 + 128 + 256) + 500
    router_and_norms = (8 + 3) * 256
    per_token = matrices + 2 * (scales + router_and_norms)
    assert metrics["bandwidth_gb_s"] * 1e9 == pytest.approx(per_token * metrics["tokens_s"])
    assert {"first_token_ms", "compile_s", "peak_bandwidth_share"} <= set(metrics)


@pytest.mark.compiles
@pytest.mark.parametrize("backend", WRONG_BACKENDS)
def test_a_wrong_backend_is_caught(measured, backend):
    assert measured[backend]["status"] == "wrong"
    assert re.search(r"the logits of token [2-8] are off", measured[backend]["reason"])


def _generate_on_cuda(cli, name, dtype, *arguments):
    [outcome] = cli.measure(f"generate:{name}", "--dtype", dtype, *arguments, device="cuda").values()
    print(outcome["cell"], *(outcome[part] for part in ("metrics", "evidence", "seconds")), sep="\n  ")
    [entry] = [entry for entry in SUITE.entries if entry.name == name]
    assert outcome["status"] == "pass"
    assert outcome["evidence"]["cuda_graph_replays"] >= entry.arguments["new_tokens"] - 1
    assert outcome["metrics"]["cudagraph_skips"] == 0
    assert {"tokens_s", "first_token_ms", "bandwidth_gb_s", "compile_s"} <= set(outcome["metrics"])


@pytest.mark.gpu
def test_reduced_mixtral_replays_cuda_graphs(cli):
    _generate_on_cuda(cli, "mixtral_reduced", "int8", "--config", "cudagraphs")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("llama_reduced", "bfloat16"),
        pytest.param(FULL[0], "bfloat16", marks=pytest.mark.slow),
        pytest.param(FULL[1], "int8", marks=pytest.mark.slow),
    ],
)
def test_replays_cuda_graphs_without_tuning(cli, name, dtype):
    settings = "[configs.untuned]\ncuda_graphs = true\noptions = { coordinate_descent_tuning = false }\n"
    (cli.folder / "speedtrap.toml").write_text(settings)
    _generate_on_cuda(cli, name, dtype, "--config", "untuned")
