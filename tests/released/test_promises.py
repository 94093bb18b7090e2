"""What the docs of 0.1.0 promise still works. These lists only grow, and the tests use nothing but what they name."""

import dataclasses
import inspect
import json
import shutil
from pathlib import Path

import click
import pytest
from conftest import PYTHON_UNDER_TEST
from repositories import linear

import speedtrap
from speedtrap.cli import main

OPTIONS = Path(__file__).with_name("options-0.1.0.txt")
SAMPLE_STORE = Path(__file__).parents[1] / "stores/format-1"
CELL = "suite workload config mode dtype device"

# Names under `speedtrap`, each with the arguments that it takes, or with its attributes.
ARGUMENTS = {
    "Workload": "model inputs loss optimizer tolerance check options cast reference bytes flops targets driver parts "
    "tokens",
    "Config": "name backend mode fullgraph options environment cuda_graphs dynamic_batch method modes devices "
    "description",
    "Entry": "name builder arguments version batch_size cpu_batch_size batch_size_reason tolerance skips modes dtypes "
    "devices configs imports setup_check",
    "Skip": "reason devices modes dtypes configs",
    "Target": "configs",
    "find_changes": "least_size",
    "compare_results": "base new",
    "Store.series": "workload metric suite config mode dtype device runs",
    "Store.results": "name",
    "Store.read": "name",
}
ATTRIBUTES = {
    "Context": "device dtype mode batch_size",
    "Cell": CELL,
    "Change": "index before after ratio",
    "RunInfo": "name started plan trigger method imported torch_version torch_commit branch commit statuses",
    "Result": "cell status reason metrics machine method workload_hash seconds",
    "Series": "cell machine method workload_hash metric runs statuses values",
    "Comparison": "pairs newly_failing dropped added",
}
DEVICE = (
    "torch_type count select describe synchronize seed random_state time_step time_kernel cache_policy "
    "is_busy_elsewhere peak_memory free_memory is_out_of_memory amp_dtype has_float64 fork_safe"
)
STATUSES = (
    "pass unchecked skipped wrong compile_error not_compiled eager_error nondeterministic crash timeout oom missing"
)
CONFIGS = (
    "default cudagraphs dynamic cpp_wrapper freezing freezing_cudagraphs max_autotune freeze_autotune_cudagraphs "
    "aot_inductor export eager aot_eager"
)
SETTINGS = """
[configs.tuned]
backend = "inductor"
mode = "max-autotune-no-cudagraphs"
fullgraph = true
options = { freezing = true, "cpp.simdlen" = 256 }
environment = { OMP_PROC_BIND = "true" }
cuda_graphs = false
dynamic_batch = false
method = "compile"
modes = ["inference"]
devices = ["cpu"]
description = "Tuned"

[plans.nightly]
suites = ["smoke"]
select = ["gpt|resnet"]
exclude = ["resnet"]
configs = ["default"]
modes = ["inference"]
dtypes = ["amp"]
device = "cpu"
batch_size = 2
threads = 1
workers = 1
timeout = 900
memory_cap_gb = 4
warm_compile = true
no_skip = true
schedule = "0 7 * * 1-6"
time_limit_minutes = 240
shards = 2
runner = ["self-hosted", "gpu"]
owners = ["ada"]
python = "python3"
tag = "ciflow/nightly/*"

[plans.weekly]
extends = "nightly"
extra_configs = ["tuned"]

[plans.cluster]
dashboard_tag = "inference-true-default-true"
slurm = { partition = "gpu", gpus = 1, cpus = 12, memory_gb = 80, options = { account = "compilers" } }

[cycle]
history = "git:speedtrap-history"
update = "true"
build = "true"
confirm_minutes = 30
issue = 42
dashboard = "site"
bisect_minutes = 10

[workflows]
install = "git+https://example.org/team/speedtrap@v1"
pull_request = "nightly"

[report]
least_speedup = 0.95
most_compile_s = 120
least_compression = 0.9
configs = []
"""
MODELS = """
import torch, speedtrap

@speedtrap.workload
def net(context):
    tolerance = speedtrap.Tolerance(1e-3, "a reason")
    return speedtrap.Workload(torch.nn.Linear(4, 4), speedtrap.Inputs(torch.ones(2, 4)), tolerance=tolerance)

@speedtrap.workload
def absent():
    raise speedtrap.Unavailable("why")
"""


def lacking(names, present):
    return [name for name in names.split() if name not in present]


def offered(command=main, name="speedtrap"):
    """As the lines of the list: a command, a spelling of an option, each choice, and `...` if it is repeatable."""
    yield name
    for option in (param for param in command.params if isinstance(param, click.Option)):
        values = [""] if option.is_flag else [f" {choice}" for choice in getattr(option.type, "choices", ["VALUE"])]
        for spelling in (*option.opts, *option.secondary_opts):
            yield from (f"{name} {spelling}{value}{'...' if option.multiple else ''}" for value in values)
    for inner in command.list_commands(None) if isinstance(command, click.Group) else ():
        yield from offered(command.get_command(None, inner), f"{name} {inner}")


def test_commands_and_options():
    assert set(OPTIONS.read_text().splitlines()) - set(offered()) == set()


def test_settings_configs_suites_and_statuses(cli):
    (cli.folder / "speedtrap.toml").write_text(SETTINGS)
    cells = cli.planned("--plan", "weekly")
    assert [(cell["workload"], cell["config"]) for cell in cells] == [("gpt", "default"), ("gpt", "tuned")]
    assert lacking(f"run {CELL}", cells[0]) == []
    listed = cli("list").stdout.split()
    assert lacking(f"{CONFIGS} smoke timm_models huggingface torchbench micro generate", listed) == []
    assert lacking(STATUSES, [status.value for status in speedtrap.Status]) == []


def test_environment_variables():
    source = "".join(path.read_text() for path in Path(speedtrap.__file__).parent.rglob("*.py"))
    ours = "SPEEDTRAP_STORE SPEEDTRAP_CACHE_GB SPEEDTRAP_TURNS_DIR SPEEDTRAP_JOB_STARTED TORCHBENCH_DIR"
    assert lacking(f"{ours} GITHUB_TOKEN GH_TOKEN GITHUB_REPOSITORY GITHUB_API_URL", source) == []


@pytest.mark.parametrize("path", ARGUMENTS)
def test_python_arguments(path):
    owner, _, method = path.partition(".")
    called = getattr(getattr(speedtrap, owner), method) if method else getattr(speedtrap, owner)
    assert lacking(ARGUMENTS[path], inspect.signature(called).parameters) == []


@pytest.mark.parametrize("name", ATTRIBUTES)
def test_python_attributes(name):
    kind = getattr(speedtrap, name)
    fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    assert lacking(ATTRIBUTES[name], [*fields, *dir(kind)]) == []


@pytest.mark.slow
def test_python_names_for_plug_ins():
    assert lacking(DEVICE, [*dir(speedtrap.Device), *inspect.get_annotations(speedtrap.Device)]) == []
    assert speedtrap.Suite and issubclass(speedtrap.UserError, Exception)


@pytest.fixture
def history(cli):
    """Four imported nights. In the last, one model is three times slower."""
    for day in (1, 2, 3, 4):
        (night := cli.folder / f"archive/day_00{day}_0{day}_01_24_performance_amp_1").mkdir(parents=True)
        latency = 30 if day == 4 else 10
        rows = f"dev,name,batch_size,speedup,abs_latency,odd\ncuda,resnet50,8,{30 / latency},{latency},a"
        (night / "inductor_torchbench_amp_training_cuda_performance.csv").write_text(rows)
    cli("import", "archive")
    return speedtrap.Store(cli.store)


def test_reading_a_store_from_python(history, tmp_path):
    from speedtrap.dashboard.export import export_site

    [series] = history.series("resnet50", "latency_ms", config="cudagraphs")
    assert series.values == [10, 10, 10, 30]
    base, new = history.runs()[-2:]
    [pair] = speedtrap.compare_results(history.results(base.name), history.results(new.name)).pairs
    latency = pair.differences["latency_ms"]
    assert (latency.base, latency.new, latency.ratio, latency.worse) == (10, 30, 3, True)
    assert pair.base.cell == pair.new.cell and not pair.unlike
    assert [change.index for change in speedtrap.find_changes([10] * 5 + [12] * 5)] == [5]
    export_site(history, tmp_path / "site")
    assert (tmp_path / "site/index.html").exists()


def test_json_of_findings_and_imports(cli, history):
    [finding] = json.loads(cli("findings", "--format", "json").stdout)
    keys = "id state first_run base_run resolved_run title serious workloads configs notes decisions regressions"
    assert lacking(keys, finding) == []
    assert lacking("cell metric before after", finding["regressions"][0]) == []
    assert finding["id"] == "385677d0"
    assert json.loads(cli("show", "latest", "--format", "json").stdout)["outcomes"][0]["rows"]
    assert json.loads(cli("export", "--format", "v3").stdout.splitlines()[0])["benchmark"]["extra_info"]["output"]

    cli("findings", "accept", finding["id"], "--note", "why")
    [decision] = (json.loads(path.read_text())["decision"] for path in cli.store.glob("decisions/*.json"))
    assert lacking("kind finding run note cells aspect latest_run time", decision) == []
    [part] = json.loads(next(cli.store.glob("runs/*/import-*.json")).read_text())["parts"]
    assert lacking("source facts sheets", part) == []
    assert lacking("column test readings", part["sheets"][0]) == []
    assert lacking("workload metrics batch_size row", part["sheets"][0]["readings"][0]) == []


def test_json_of_an_export(cli):
    shutil.copytree(SAMPLE_STORE, cli.store)
    keys = {key for line in cli("export", "--format", "jsonl").stdout.splitlines() for key in json.loads(line)}
    known = "reason started commit machine method workload_hash batch_size"
    assert lacking(f"run {CELL} status metrics {known}", keys) == []


def test_json_of_a_bisection(cli):
    commits = linear(cli.folder / "repo", ["echo 10 ms", "echo 20 ms"])
    ends = ("--repo", "repo", "--good", commits[0], "--bad", commits[1])
    private = {"XDG_CACHE_HOME": str(cli.folder / "cache")}
    result = json.loads(cli("bisect", *ends, "--format", "json", "--", "sh", "run", env=private).stdout)
    assert (result["verdict"], result["culprits"]) == ("found", commits[1:])
    assert lacking("builds runs message changes", result) == []
    assert lacking("ratio interval", result["changes"][0]) == []
    assert lacking("summary.md result.json", [path.name for path in cli.store.glob("bisect/*/*")]) == []


@pytest.mark.compiles
def test_json_of_a_run_and_a_comparison(cli):
    (cli.folder / "models.py").write_text(MODELS)
    outcomes = cli.measure("models.py", "--config", "eager")
    assert outcomes["absent", "eager"]["status"] == "skipped"
    outcome = outcomes["net", "eager"]
    keys = "cell status reason metrics samples intervals not_measured targets accuracy graph_break_reasons evidence"
    assert lacking(f"{keys} notes workload_hash batch_size seconds log", outcome) == []
    metrics = "speedup latency_ms eager_latency_ms compile_s peak_memory_bytes eager_peak_memory_bytes graph_breaks"
    assert lacking(metrics, outcome["metrics"]) == []
    evidence = "graphs captured_calls cache_was_cold recompiles_while_timing quiet_while_timing quiet_while_compiling"
    assert lacking(evidence, outcome["evidence"]) == []

    run = json.loads(next(cli.store.glob("runs/*/plan.json")).read_text())["run"]
    assert lacking("name started trigger method project environment plan", run) == []
    assert lacking("branch commit dirty default_branch merge_base", run["project"]) == []
    assert lacking("machine torch_version torch_commit packages toolchain threads variables", run["environment"]) == []
    assert lacking("name cells configs entries options schedule owners shard_count shards", run["plan"]) == []

    sides = ("--base=config:eager", "--new=config:eager", "--device=cpu", "--python", PYTHON_UNDER_TEST)
    compared = json.loads(cli("compare", "models.py:net", *sides, "--budget=0.1", "--format=json").stdout)
    assert lacking("regression base new packages compiler_defaults next_command cells", compared) == []
    [cell] = compared["cells"]
    assert lacking("verdict reason kernels graph_breaks notes metrics", cell) == []
    assert cell["base"]["status"] == cell["new"]["status"] == "pass"
    assert lacking("verdict base new ratio interval ratios", cell["metrics"]["latency_ms"]) == []
