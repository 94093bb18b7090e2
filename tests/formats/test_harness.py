import csv
import re

import pytest
from conftest import PYTHON_UNDER_TEST
from history_files import Tool, outcome

from speedtrap.cli.measure import harness
from speedtrap.core.errors import UserError
from speedtrap.formats.upstream import harness_flags
from speedtrap.formats.upstream.harness_output import Output

MODELS = """
import torch

class Good(torch.nn.Linear):
    def __init__(self):
        super().__init__(8, 8)

    def get_example_inputs(self):
        return (torch.randn(4, 8),)

class Broken(Good):
    def forward(self, x):
        raise RuntimeError("no")
"""


def plan_of(line, suite="smoke"):
    """Planning for a named device starts no torch."""
    flags = harness.command.make_context("harness", line.split()).params
    with harness_flags.session_for(suite, flags, flags["devices"][0], None) as session:
        return harness_flags.plan_for(session, flags)


@pytest.mark.parametrize(
    ("flags", "column"),
    [
        (
            "--float32 -dcuda --output=F --training --inductor --no-skip --dashboard --cold_start_latency",
            "cudagraphs training float32",
        ),
        (
            "--inference --bfloat16 --backend inductor --disable-cudagraphs --device cuda --no-translation-validation",
            "default inference bfloat16",
        ),
        ("--training --amp --inductor --dynamic-shapes --dynamic-batch-only -d cuda", "dynamic training amp"),
        ("--inference --inductor --freezing -dcuda", "freezing_cudagraphs inference float32"),
        ("--inference --inductor --freezing -dcpu", "freezing inference float32"),
        ("--inference --inductor -dcpu -n50", "default inference float32"),
        ("--inference --inductor -c max_autotune=True -dcuda", "max_autotune inference float32"),
        ("--inference --export-aot-inductor --disable-cudagraphs -dcuda", "aot_inductor inference float32"),
        ("--training --backend=aot_eager -dcuda", "aot_eager training float32"),
        (
            "--inference --inductor --inductor-compile-mode max-autotune --nopython -dcpu",
            "inductor+max-autotune+fullgraph inference float32",
        ),
    ],
)
def test_flags_become_our_configs(flags, column):
    assert {f"{cell.config} {cell.mode} {cell.dtype}" for cell in plan_of(f"--performance {flags}").cells} == {column}


def test_the_cis_variables_choose_their_config(monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CPP_WRAPPER", "1")
    assert list(plan_of("--performance --inference --backend inductor --disable-cudagraphs -dcuda").configs) == [
        "cpp_wrapper"
    ]


def test_partitions_are_contiguous_and_cover_each_model_once():
    def names(more):
        plan = plan_of(f"--accuracy --inference --inductor -dcuda {more}", "benchmarks/dynamo/timm_models.py")
        return sorted(cell.workload for cell in plan.cells)

    everything = names("")
    slices = [names(f"--total-partitions 4 --partition-id {index}") for index in range(4)]
    assert [name for each in slices for name in each] == everything
    assert [len(each) for each in slices[:3]] == [len(everything) // 4] * 3
    assert names(f"--exclude-exact {everything[0]} --exclude-exact {everything[1][:-1]}") == everything[1:]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--inference --inductor", "exactly one of --performance, --accuracy"),
        ("--accuracy --inductor", "exactly one of --training, --inference"),
        ("--accuracy --inference", "exactly one of --inductor, --backend"),
        ("--accuracy --inference --inductor --amp --float16", "at most one of --float32"),
        ("--accuracy --inference --inductor --ddp", "No such option"),
        ("--accuracy --inference --inductor --dynamic-shapes", "Add --dynamic-batch-only"),
        ("--accuracy --training --inductor --freezing", "Use --inference"),
        ("--accuracy --inference --inductor --iterations 9", "Leave --iterations out"),
        ("--accuracy --inference --inductor --amp --amp-dtype float16", "uses bfloat16"),
        ("--accuracy --inference --inductor --total-partitions 2 --partition-id 2", "counts from 0"),
        ("--accuracy --inference --inductor --only path:a.py", "path:FILE.py,class:CLASS"),
        ("--accuracy --inference --inductor --only nothing", "unknown workload"),
    ],
)
def test_what_cannot_be_honoured_is_refused(tmp_path, flags, message):
    assert (
        message
        in Tool(tmp_path / "store")(
            "harness", "smoke", "-dcpu", "--output", tmp_path / "a.csv", *flags.split(), code=2
        ).stderr
    )
    assert not list(tmp_path.iterdir())


def test_only_appends_and_a_whole_suite_replaces(tmp_path):
    def names(append, *outcomes):
        Output(path, "performance", append, None, False).write(outcomes)
        return [(row["name"], row["speedup"]) for row in csv.DictReader(path.read_text().splitlines())]

    path = tmp_path / "out.csv"
    path.write_text("\ncpu,old,0,0.0000\n")
    assert names(True, outcome("a", speedup=1.23456789)) == [("old", "0.000000"), ("a", "1.234568")]
    assert names(False, outcome("b", "timeout"), outcome("c", "skipped")) == [("b", "0.000000")]
    with pytest.raises(UserError, match="it holds performance rows"):
        Output(path, "accuracy", True, None, False)


@pytest.mark.compiles
def test_a_script_gets_its_csv_and_its_last_line(cli):
    (cli.folder / "models.py").write_text(MODELS)

    def last_line(flags, model, code=0):
        only = f"path:models.py,class:{model}"
        printed = cli("harness", *flags.split(), "-dcpu", "--only", only, "--python", PYTHON_UNDER_TEST, code=code)
        return printed.stdout.splitlines()[-1]

    speedup = last_line(
        "--performance --float32 --training --backend aot_eager --output=out/p.csv --cold_start_latency -n 250", "Good"
    )
    assert re.fullmatch(r"\d+\.\d{3}x", speedup)
    (row,) = csv.DictReader((cli.folder / "out/p.csv").read_text().splitlines())
    assert (row["dev"], row["name"], row["batch_size"], row["graph_breaks"]) == ("cpu", "Good", "4", "0")
    assert float(row["speedup"]) == pytest.approx(float(speedup[:-1]), abs=0.001)
    assert len(cli.outcomes()["Good", "aot_eager"]["samples"]["latency_ms"]) >= 250
    assert last_line("--accuracy --inference --backend eager", "Broken", code=1) == "eager_fail_to_run"
    assert "cpu,Broken,4,eager_fail_to_run" in (cli.folder / "accuracy_eager.csv").read_text()
