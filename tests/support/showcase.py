"""A made-up store with one of everything that the dashboard shows: `python tests/showcase.py DIR` writes it."""

import hashlib
import itertools
import random
import sys
from datetime import datetime, timedelta, timezone
from pathlib import Path

import msgspec

from speedtrap.core import diagnostics as recorded
from speedtrap.core.cell import LATENCY_AT, Accuracy, Cell, Outcome, Status
from speedtrap.core.environment import Environment, Machine, Project
from speedtrap.core.run import Plan, Run
from speedtrap.store import Store

SUITES = {
    "huggingface": [
        "BertForMaskedLM",
        "DistilGPT2",
        "T5Small",
        "AlbertForMaskedLM",
        "OPTForCausalLM",
        "XGLMForCausalLM",
    ],
    "timm_models": ["convnext_base", "deit_base", "mobilenetv3_large", "nfnet_l0", "swin_base", "vit_base"],
    "torchbench": ["alexnet", "dcgan", "demucs", "dlrm", "resnet18", "resnet50", "vgg16", "yolov3"],
}
# Latency and compile time, as multiples of the default config's.
CONFIGS = {"default": (1, 1), "cudagraphs": (0.84, 1.1), "max_autotune": (0.76, 4)}
KERNELS = {"layer_norm": (1010, 950), "gemv": (930, 990), "gather_gemv": (1190, 1060)}
PEAK_GB_S = 1400
NIGHTS = 56
UPGRADE, COLLAPSE, RECOVERY, SLOWDOWN, BREAKAGE = 14, 24, 28, 46, 52
"""The nights on which triton changes, cudagraphs collapses and recovers, huggingface slows, and yolov3 breaks."""
HOME = "/home/someone/bench"
REASON = f'RuntimeError: illegal memory access in "{HOME}/models/yolo.py"'
DIAGNOSED = ("T5Small", "dlrm")
GUARD = "tensor 'tokens' size mismatch at index 1. expected 128, actual 256"


def cells_of(configs):
    models = [(suite, name) for suite, names in SUITES.items() for name in names]
    return [Cell(*model, config, "training", "amp", "cuda") for model, config in itertools.product(models, configs)]


def diagnosed(outcome, night):
    """The slowdown of huggingface comes with another kernel, and dlrm takes several shapes."""
    is_padded = outcome.cell.suite == "huggingface" and night >= SLOWDOWN
    latency, compile_s = outcome.metrics["latency_ms"], outcome.metrics["compile_s"]
    source = f"def triton_fused_mm(a, b):\n    a = tl.load(a{', mask=padding' * is_padded})\n    return tl.dot(a, b)"
    place, product = recorded.Place("models/common.py", 41, "forward"), 0.58 if is_padded else 0.5
    outcome.code_hash = "padded" if is_padded else "plain"
    outcome.diagnostics = recorded.Diagnostics(
        [recorded.GraphBreak(place, "Unsupported Tensor.item() call")],
        [recorded.Recompile(place, GUARD)],
        {recorded.INDUCTOR: compile_s / 2, recorded.DYNAMO: compile_s / 3, recorded.AOT_AUTOGRAD: compile_s / 6},
        kernels_ms={"triton_fused_mm": product * latency, "triton_fused_softmax": (0.9 - product) * latency},
        eager_kernels_ms={"aten::mm": 0.7 * latency, "aten::softmax": 0.45 * latency},
        packed_code=recorded.pack_code({"triton_fused_mm": recorded.KernelCode(outcome.code_hash, 1, source)}),
    )
    if outcome.cell.workload == "dlrm":
        outcome.evidence |= {f"{LATENCY_AT}[{batch}, 13]": latency * batch / 48 for batch in (32, 64)}
    return outcome


def model_outcome(cell, night, draw, slower=1):
    if cell.workload == "yolov3" and night >= BREAKAGE:
        return Outcome(cell, Status.CRASH, REASON, log="logs/cell.log")
    own = random.Random(cell.workload)
    eager, speedup, compile_s, memory = (
        own.uniform(15, 90),
        own.uniform(1.2, 1.7),
        own.uniform(25, 70),
        own.uniform(2, 9),
    )
    if cell.config == "cudagraphs" and cell.suite == "torchbench" and COLLAPSE <= night < RECOVERY:
        slower *= 2.4
    if cell.suite == "huggingface" and night >= SLOWDOWN:
        slower *= 1.18
    latency = (
        eager / speedup * CONFIGS[cell.config][0] * slower * (0.93 if night >= UPGRADE else 1) * draw.gauss(1, 0.012)
    )
    eager *= draw.gauss(1, 0.008)
    metrics = {
        "speedup": eager / latency,
        "latency_ms": latency,
        "eager_latency_ms": eager,
        "compile_s": compile_s * CONFIGS[cell.config][1] * draw.gauss(1, 0.03),
        "peak_memory_bytes": round(memory * 0.9e9),
        "eager_peak_memory_bytes": round(memory * 1e9),
        "compression_ratio": 1 / 0.9,
        "graph_breaks": 2,
    }
    timed = ("latency_ms", "eager_latency_ms")
    outcome = Outcome(
        cell,
        Status.PASS,
        metrics=metrics,
        samples={name: [metrics[name] * draw.gauss(1, 0.015) for _ in range(20)] for name in timed},
        intervals={name: (metrics[name] * 0.995, metrics[name] * 1.005) for name in timed},
        accuracy=Accuracy("loss", 0.04, "float64"),
        graph_break_reasons={f"Tensor.item() at {HOME}/models/common.py:41": 2},
        evidence={"graphs": 3, "cache_was_cold": True, "quiet_while_timing": True, "host": "bench-host"},
        workload_hash="1",
        batch_size=32,
        log="logs/cell.log",
    )
    return diagnosed(outcome, night) if cell.workload in DIAGNOSED else outcome


def kernel_outcome(name, draw):
    usual, target = KERNELS[name]
    rate = usual * draw.gauss(1, 0.006)
    return Outcome(
        Cell("micro", name, "default", "inference", "bfloat16", "cuda"),
        Status.PASS,
        metrics={"bandwidth_gb_s": rate, "peak_bandwidth_share": rate / PEAK_GB_S},
        targets={"bandwidth_gb_s": target},
    )


def commit_of(night):
    return hashlib.sha1(str(night).encode()).hexdigest()


def add_run(store, name, started, outcomes, plan="nightly", schedule="", **facts):
    cells = [outcome.cell for outcome in outcomes]
    store.create(Run(name, started, Plan(cells, plan, schedule=schedule), **facts))
    (store.folder(name) / "journal-0.jsonl").write_bytes(msgspec.json.Encoder().encode_lines(outcomes))
    (store.folder(name) / "logs").mkdir()
    (store.folder(name) / "logs/cell.log").write_text(f"Loading weights from {HOME}/weights\nCompiled 3 graphs\n")


def add_night(store, night, start):
    draw, day = random.Random(night), start + timedelta(days=night)
    environment = Environment(
        Machine(host="bench-host", accelerator="NVIDIA A100"),
        python=f"{HOME}/venv/bin/python",
        torch_version="2.9.1",
        packages={"torch": "2.9.1", "triton": "3.5.1" if night >= UPGRADE else "3.5.0"},
    )
    main = Project("main", commit_of(night), default_branch="main")

    def add(prefix, hour, outcomes, **facts):
        started = day.replace(hour=hour).isoformat(timespec="seconds")
        facts = {"environment": environment, "project": main, "trigger": "schedule", **facts}
        add_run(store, f"{prefix}-{night:02}", started, outcomes, **facts)

    def measured(*configs, slower=1):
        return [model_outcome(cell, night, draw, slower) for cell in cells_of(configs)]

    if night % 7 == 3:
        add("weekly", 1, measured("max_autotune"), plan="weekly", schedule=f"0 1 * * {day.isoweekday() % 7}")
    kernels = [kernel_outcome(name, draw) for name in KERNELS]
    add("nightly", 7, measured("default", "cudagraphs") + kernels, schedule="0 7 * * *")
    if night == 36:
        add("manual", 15, measured("default", slower=1.06), plan="", trigger="manual")
    if night == 40:
        branch = Project("fuse-norms", commit_of(-1), default_branch="main", merge_base=main.commit)
        add("branch", 15, measured("default", slower=0.8), plan="", trigger="pull_request", project=branch)


def first_day():
    """So that the last night was this morning's, or yesterday's."""
    now = datetime.now(timezone.utc) - timedelta(hours=7)
    return now.replace(minute=0, second=0) - timedelta(days=NIGHTS - 1)


def build(path):
    store = Store(path)
    for night in range(NIGHTS):
        add_night(store, night, first_day())
    return store


if __name__ == "__main__":
    build(Path(sys.argv[1]))
