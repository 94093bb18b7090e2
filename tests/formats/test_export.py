import csv
import json
import shutil

import pytest
from history_files import NIGHT, NIGHT_FILES, UPSTREAM, Tool, add_run, file_of, needs_upstream, outcome, snapshot, write

from speedtrap.core.cell import Status

SUMMARIES = ("passrate.csv", "geomean.csv", "comp_time.csv", "memory.csv")
FILE_OF_FORMAT = {"jsonl": "a.jsonl", "csv": "a.csv", "parquet": "a.parquet", "v3": "a.json", "runner": "a"}
FIGURES = {"speedup": 1.23456789, "latency_ms": 0.000123456, "compile_s": 3.5, "peak_memory_bytes": 123456789.0}


@pytest.fixture
def tool(tmp_path):
    return Tool(tmp_path / "store")


def summary(folder):
    return {
        (name, row["Compiler"], suite): row[suite]
        for name in SUMMARIES
        if (folder / name).exists()
        for row in csv.DictReader((folder / name).read_text().splitlines())
        for suite in list(row)[2:]
        if row[suite]
    }


def round_trip(tool, tmp_path, output_format):
    if output_format == "parquet":
        pytest.importorskip("pyarrow")
    path, again = tmp_path / "out" / FILE_OF_FORMAT[output_format], Tool(tmp_path / "again")
    tool("export", "--format", output_format, "--out", path)
    again("import", path)
    return again


def test_summaries_follow_upstreams_formulas(tool, tmp_path):
    tool("import", write(tmp_path / NIGHT, NIGHT_FILES))
    tool("export", "--format", "runner", "--out", tmp_path / "out")
    # Of the four timed models, one crashed and one is wrong. The slow one is clipped to 1.
    assert list(summary(tmp_path / "out" / NIGHT).values()) == ["50%, 2/4", "1.41x", "20.00", "1.00x"]
    assert (
        (tmp_path / "out" / NIGHT / "geomean.csv")
        .read_text()
        .startswith(",Compiler,torchbench,huggingface,timm_models\ninductor,inductor,")
    )


def test_models_that_one_compiler_lacks_or_cannot_load_are_dropped(tool, tmp_path):
    other = {
        file_of("performance", "eager"): "dev,name,batch_size,speedup\ncuda,fast,16,1.0\ncuda,dead,0,0.0\n",
        file_of("accuracy", "eager"): "dev,name,batch_size,accuracy\ncuda,fast,4,pass\ncuda,dead,0,eager_fail_to_run\n",
    }
    tool("import", write(tmp_path / NIGHT, NIGHT_FILES | other))
    tool("export", "--format", "runner", "--out", tmp_path / "out")
    assert summary(tmp_path / "out" / NIGHT)["passrate.csv", "inductor", "torchbench"] == "100%, 1/1"


def test_a_night_on_which_every_model_failed(tool, tmp_path):
    rows = "\ncuda,a,0,0.0000\ncuda,b,0,0.0000\n"
    tool("import", write(tmp_path / NIGHT, dict.fromkeys(NIGHT_FILES, rows)))
    tool("export", "--format", "runner", "--out", tmp_path / "out")
    assert list(summary(tmp_path / "out" / NIGHT).values()) == ["0%, 0/2", "0.0x", "0.0", "0.0x"]


def test_an_export_never_overwrites_the_archive(tool, tmp_path):
    tool("import", folder := write(tmp_path / "archive" / NIGHT, NIGHT_FILES))
    before = snapshot(folder)
    assert "another --out" in tool("export", "--format", "runner", "--out", folder.parent, code=2).stderr
    assert snapshot(folder) == before


@pytest.mark.parametrize("output_format", FILE_OF_FORMAT)
def test_imported_runs_come_back_unchanged(tool, tmp_path, output_format):
    gpt_fast = (
        "name,metric,target,actual,dtype,device,arch,is_model\ngemv,memory_bandwidth(GB/s),9,8.5,int8,cuda,G,False\n"
    )
    loose = {"speedup_inductor.csv": NIGHT_FILES[file_of("performance")], "gpt_fast_benchmark.csv": gpt_fast}
    tool("import", write(tmp_path / NIGHT, NIGHT_FILES), "--commit", "abc", "--machine", "A100")
    tool("import", write(tmp_path / "loose", loose))
    assert round_trip(tool, tmp_path, output_format).records() == tool.records()
    tool("import", tmp_path / "out")
    assert Tool(tmp_path / "again").records() == tool.records()


@pytest.mark.parametrize("output_format", FILE_OF_FORMAT)
def test_measured_runs_keep_their_statuses_and_figures(tool, tmp_path, output_format):
    outcomes = [outcome(str(status), status, config="my:backend", **FIGURES) for status in ("pass", "unchecked")]
    outcomes += [outcome(f"={status}", status, config="my:backend") for status in Status if status.failed]
    outcomes += [outcome("#skipped", "skipped", config="my:backend")]
    outcomes += [outcome(each.cell.workload, config="export", graph_breaks=0) for each in outcomes]
    add_run(tool.store, "ours", outcomes)
    before, after = (
        {(each["workload"], each["config"]): each for each in source.records()}
        for source in (tool, round_trip(tool, tmp_path, output_format))
    )
    assert before.keys() == after.keys()
    for key, record in before.items():
        if output_format in ("runner", "v3"):
            assert record.pop("metrics").items() <= after[key]["metrics"].items()
            for name in (
                "reason",
                "batch_size",
                *["workload_hash"] * (output_format == "runner" or key[0] == "#skipped"),
            ):
                record.pop(name, None)
        assert record.items() <= after[key].items()


def test_v3_is_what_the_dashboard_needs(tool, tmp_path):
    tool("import", write(tmp_path / NIGHT, NIGHT_FILES), "--commit", "abc")
    records = [record for record in tool.records("--format", "v3") if record["model"]["name"] == "fast"]
    by_name = {record["metric"]["name"]: record for record in records}
    speedup = by_name["speedup"]
    assert speedup["metric"]["benchmark_values"] == [2]
    assert by_name["accuracy"]["metric"] == {"name": "accuracy", "extra_info": {"benchmark_values": ["pass"]}}
    assert [speedup[key] for key in ("schema_version", "timestamp", "head_sha")] == ["v3", 1707868800, "abc"]
    assert speedup["model"] == {"name": "fast", "backend": "inductor", "type": "OSS model", "origins": ["torchbench"]}
    info = speedup["benchmark"].pop("extra_info")
    assert speedup["benchmark"] == {"name": "TorchInductor", "mode": "training", "dtype": "amp"}
    assert info["output"] == "test/test-reports/inductor_with_cudagraphs_torchbench_amp_training_cuda_performance.csv"
    assert all(isinstance(value, str) for value in info.values())


def test_another_benchmarks_v3_keeps_its_description(tool, tmp_path):
    record = {
        "benchmark": {"name": "counts", "extra_info": {"is_dynamic": False, "device": "cpu"}},
        "model": {"name": "loop", "type": "add", "backend": "eager"},
        "metric": {"name": "Instructions", "benchmark_values": [40859830085], "target_value": 7},
    }
    tool("import", write(tmp_path / "in", {"a.json": json.dumps(record)}))
    (written,) = tool.records("--format", "v3")
    assert (written["model"], written["metric"]) == (record["model"], record["metric"])
    assert written["benchmark"]["extra_info"]["is_dynamic"] == "false"
    assert "fit none" in tool("export", "--format", "runner", "--out", tmp_path / "out").stderr


def test_a_formula_stays_text_in_every_csv(tool, tmp_path):
    add_run(tool.store, "ours", [outcome("=SUM(A1)", speedup=1.5)])
    tool("export", "--format", "runner", "--out", tmp_path / "out")
    texts = [tool("export", "--format", "csv").stdout, *(path.read_text() for path in tmp_path.glob("out/*/inductor*"))]
    assert [",'=SUM(A1)," in text for text in texts] == [True] * 3


@needs_upstream
@pytest.mark.slow
def test_the_624_known_summary_cells(tool, tmp_path):
    archive = UPSTREAM / "runner-archive-2023-a100-amp"
    shutil.copytree(archive, tmp_path / "raw", ignore=shutil.ignore_patterns(*SUMMARIES))
    tool("import", tmp_path / "raw")
    tool("export", "--format", "runner", "--out", tmp_path / "out")
    cells = 0
    for folder in archive.glob("day_*"):
        ours = summary(tmp_path / "out" / folder.name)
        assert ours.items() <= summary(folder).items()
        cells += len(ours)
    assert cells == 624


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    tool = Tool(tmp_path_factory.mktemp("real"))
    tool("import", UPSTREAM)
    return tool, tool.records()


@needs_upstream
@pytest.mark.slow
@pytest.mark.parametrize("output_format", FILE_OF_FORMAT)
def test_all_real_files_come_back_unchanged(real, tmp_path, output_format):
    tool, records = real
    held = [each for each in records if output_format != "runner" or each["run"] != "test-infra-v3"]
    assert round_trip(tool, tmp_path, output_format).records() == held


@pytest.mark.parametrize("output_format", ["runner", "v3"])
def test_models_missing_from_a_file_without_rows_stay_missing(tool, tmp_path, output_format):
    timed, checked = "dev,name,batch_size,speedup\n", "dev,name,batch_size,accuracy\n"
    files = {
        file_of("performance"): timed + "cuda,a,4,1.5\n",
        file_of("accuracy"): checked,
        file_of("performance", "aot_eager"): timed,
        file_of("accuracy", "aot_eager"): checked + "cuda,a,4,pass\n",
        file_of("performance", "eager"): timed,
    }
    tool("import", write(tmp_path / NIGHT, files))
    tool("export", "--format", output_format, "--out", f"{tmp_path}/out/")
    again = Tool(tmp_path / "again")
    again("import", tmp_path / "out")
    assert [each["status"] for each in again.records()] == ["missing"] * 3
    assert [each["metrics"] for each in again.records()] == [each["metrics"] for each in tool.records()]
