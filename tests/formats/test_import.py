import io
import itertools
import json
import tarfile
import zipfile

import pytest
from history_files import (
    ACCURACY,
    NIGHT,
    NIGHT_FILES,
    PERFORMANCE,
    UPSTREAM,
    Tool,
    add_run,
    file_of,
    needs_upstream,
    outcome,
    snapshot,
    write,
)

HEADER, FAST, SLOW, OFF, DEAD = PERFORMANCE.splitlines(keepends=True)


@pytest.fixture
def tool(tmp_path):
    return Tool(tmp_path / "store")


def zipped(files, method=zipfile.ZIP_DEFLATED):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", method) as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return content.getvalue()


def test_a_night_becomes_a_run_with_statuses_in_place_of_zeros(tool, tmp_path):
    tool("import", write(tmp_path / NIGHT, NIGHT_FILES))
    assert tool.statuses() == {
        "fast": "pass",
        "slow": "unchecked",
        "off": "wrong",
        "dead": "crash",
        "untimed": "missing",
    }
    fast = tool.cells()["fast"]
    assert [fast[key] for key in ("run", "started", "suite", "config", "mode", "dtype", "device", "method")] == [
        *(NIGHT, "2024-02-14", "torchbench", "cudagraphs", "training", "amp", "cuda", "upstream")
    ]
    assert fast["metrics"] == {
        "speedup": 2,
        "latency_ms": 10.5,
        "eager_latency_ms": 21,
        "compile_s": 30.25,
        "compression_ratio": 1.25,
        "eager_peak_memory_bytes": 2.5e9,
        "peak_memory_bytes": 2e9,
        "graph_breaks": 6,
    }
    assert tool.cells()["dead"]["metrics"] == {}


def test_a_model_that_only_another_config_has_is_missing(tool, tmp_path):
    files = {file_of("performance"): HEADER + FAST + SLOW, file_of("performance", "aot_eager"): HEADER + FAST}
    tool("import", write(tmp_path / NIGHT, files))
    assert [(each["workload"], each["config"]) for each in tool.records() if each["status"] == "missing"] == [
        ("slow", "aot_eager")
    ]


def test_eras_are_one_series(tool, tmp_path):
    files = {
        "day_238_08_26_22_performance_amp_1/inductor_cudagraphs_torchbench_amp_training_cuda.csv": (
            "dev,name,batch_size,speedup\ncuda,fast,16,1.5000\n"
        ),
        f"{NIGHT}/{file_of('performance')}": HEADER + FAST,
        f"{NIGHT}/{file_of('performance', 'cudagraphs')}": HEADER + FAST,
    }
    tool("import", write(tmp_path / "archive", files))
    newest = "dev,name,batch_size,speedup,unique_graphs,fallbacks_to_eager,graph_breaks\ncuda,fast,16,2.5,1,9,3\n"
    tool(
        "import",
        write(tmp_path / "ci", {file_of("performance", "inductor_with_cudagraphs"): newest}),
        "--date",
        "2026-09-01",
    )
    (series,) = tool.store.series("fast", "speedup", config="cudagraphs")
    assert series.values == [1.5, 2, 2.5]
    assert [run.started for run in series.runs] == ["2022-08-26", "2024-02-14", "2026-09-01"]
    assert next(tool.store.series("fast", "graph_breaks", config="cudagraphs")).values == [None, 6, 3]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("inductor_no_cudagraphs_timm_models_float32_inference_cuda", "timm_models default inference float32 cuda"),
        (
            "inductor_with_cudagraphs_freezing_huggingface_bfloat16_inference_cuda_h100",
            "huggingface freezing_cudagraphs inference bfloat16 cuda h100",
        ),
        (
            "inductor_aot_inductor_torchbench_amp_inference_cpu_x86_zen",
            "torchbench aot_inductor inference amp cpu x86_zen",
        ),
        ("inductor_max_autotune_torchbench_amp_training_rocm", "torchbench max_autotune training amp cuda rocm"),
        ("inductor_torchbench_float32_inference_cpu", "torchbench default inference float32 cpu"),
        (
            "ts_nvfuser_cudagraphs_torchbench_notset_training_mps",
            "torchbench ts_nvfuser_cudagraphs training float32 mps",
        ),
    ],
)
def test_file_names(tool, tmp_path, name, expected):
    row = FAST.replace("cuda", expected.split()[4])
    tool("import", write(tmp_path / "in", {f"{name}_performance.csv": HEADER + row}))
    (record,) = tool.records()
    assert [
        record[key] for key in ("suite", "config", "mode", "dtype", "device", "machine") if key in record
    ] == expected.split()


def test_what_is_not_said_is_unknown_or_comes_from_an_option(tool, tmp_path):
    path = write(tmp_path, {"speedup_inductor.csv": HEADER + FAST}) / "speedup_inductor.csv"
    assert "--suite, --mode, --dtype, --date" in tool("import", path).stdout
    (record,) = tool.records()
    assert (record["suite"], record["dtype"], record["config"]) == ("unknown", "unknown", "inductor")
    assert not record.keys() & {"started", "commit", "machine"}
    options = "--suite timm_models --dtype amp --config default --date 2024/03/01 --commit abc --machine A100 --name x"
    tool("import", path, *options.split())
    (record,) = tool.records("--run", "x")
    assert [record[key] for key in ("suite", "dtype", "config", "started", "commit", "machine", "mode")] == [
        *("timm_models", "amp", "default", "2024-03-01", "abc", "A100", "unknown")
    ]
    assert "2024-03-30" in tool("import", path, "--date", "01/02/2024", code=2).stderr


def test_repeated_rows_are_repeats(tool, tmp_path):
    rows = [FAST.replace("2.000000", value, 1) for value in ("1.0", "9.0", "2.0")]
    tool(
        "import",
        write(tmp_path / NIGHT, {file_of("performance"): HEADER + "".join(rows) + OFF + "cuda,off,0,0.0000\n"}),
    )
    fast, off = tool.store.read().outcomes
    assert (fast.metrics["speedup"], fast.samples["speedup"]) == (2, [1, 9, 2])
    assert (off.status, off.notes) == ("crash", ["1 of 2 repeats failed"])


def test_rows_at_another_batch_size_or_tag_are_not_repeats(tool, tmp_path):
    sizes = "dev,name,batch_size,speedup\ncuda,a,8,1.0\ncuda,a,16,3.0\n"
    tags = "dev,name,batch_size,tag,speedup\ncuda,b,8,old,1.0\ncuda,b,8,new,3.0\n"
    tool("import", write(tmp_path / "in", {"sizes.csv": sizes, "tags.csv": tags}))
    found = {(each["workload"], each["config"]): each["metrics"]["speedup"] for each in tool.records()}
    assert found == {("a", "unknown"): 3, ("b", "unknown@old"): 1, ("b", "unknown@new"): 3}


def test_a_file_that_grew_does_not_double_its_first_rows(tool, tmp_path):
    for text in (HEADER + FAST, HEADER + FAST + FAST.replace("2.000000", "3.0", 1)):
        tool("import", write(tmp_path / NIGHT, {file_of("performance"): text}))
    assert tool.store.read().outcomes[0].samples["speedup"] == [2, 3]


@pytest.mark.parametrize(
    ("test", "text", "statuses"),
    [
        ("performance", "\n" + DEAD + FAST, {"dead": "crash", "fast": "unchecked"}),
        ("performance", "\n" + DEAD + "cuda,fast,0,0.0000\n", {"dead": "crash", "fast": "crash"}),
        ("performance", "cuda,dead,0,0.000000,0.000000,0,0,0,0,0,0,0,0,0,0,0\n", {"dead": "crash"}),
        (
            "accuracy",
            "\ncuda,dead,0,0.0000\ncuda,fast,4,pass,4,1,0,0\ncuda,x,0,OOM\n",
            {"dead": "crash", "fast": "pass", "x": "oom"},
        ),
    ],
)
def test_headerless_files(tool, tmp_path, test, text, statuses):
    tool("import", write(tmp_path / NIGHT, {file_of(test): text}))
    assert tool.statuses() == statuses


@pytest.mark.parametrize(
    ("suffix", "metrics"), [("", {"speedup"}), ("_performance", {"speedup", "compile_s", "compression_ratio"})]
)
def test_six_headerless_columns_are_told_by_the_name(tool, tmp_path, suffix, metrics):
    tool(
        "import",
        write(tmp_path / NIGHT, {f"inductor_torchbench_amp_training_cuda{suffix}.csv": "\ncuda,a,4,1.5,70.0,8.5\n"}),
    )
    assert tool.cells()["a"]["metrics"].keys() == metrics


def test_shards_merge_in_any_order_and_twice_changes_nothing(tmp_path):
    shards = {
        f"test-reports-test-inductor_torchbench_perf-{number}-3-linux.a100_9{number}.zip": zipped(
            {f"test/test-reports/{file_of('performance', 'inductor_dynamic')}": HEADER + row, "test/log.txt": "hello"}
        )
        for number, row in enumerate((FAST, SLOW, DEAD), 1)
    }
    folder, seen = write(tmp_path / "monday", shards), []
    for number, order in enumerate(itertools.permutations(shards)):
        tool = Tool(tmp_path / f"store{number}")
        for name in order:
            tool("import", folder / name)
        seen.append(tool.records())
    before = snapshot(tool.path)
    assert "Already here: monday" in tool("import", folder).stdout
    assert snapshot(tool.path) == before
    assert all(records == seen[0] for records in seen)
    assert [(record["run"], record["workload"]) for record in seen[0]] == [
        ("monday", n) for n in ("dead", "fast", "slow")
    ]


def test_another_night_in_the_same_folder_is_not_taken_for_repeats(tool, tmp_path):
    folder = write(tmp_path / "results", NIGHT_FILES)
    tool("import", folder)
    write(folder, {file_of("performance"): PERFORMANCE.replace("2.000000", "0.1", 1)})
    assert "--date" in tool("import", folder, code=2).stderr
    tool("import", folder, "--date", "2024-05-02")
    assert next(tool.store.series("fast", "speedup")).values == [2, 0.1]


def test_two_machines_are_never_one_run(tool, tmp_path):
    folder = write(
        tmp_path / "ci", {file_of("performance", device=tag): HEADER + FAST for tag in ("cuda_h100", "cuda_a10g")}
    )
    assert "disagree on the machine" in tool("import", folder, "--name", "both", code=2).stderr
    tool("import", folder)
    assert tool.store.names() == ["ci-a10g", "ci-h100"]


def test_a_measured_run_is_never_imported_into(tool, tmp_path):
    add_run(tool.store, NIGHT, [outcome("ours")])
    assert "a measured run has that name" in tool("import", write(tmp_path / NIGHT, NIGHT_FILES), code=2).stderr
    assert tool.statuses() == {"ours": "pass"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEADER + FAST + SLOW.replace("80.000000", "8o.0"), "line 3: abs_latency is '8o.0'"),
        (HEADER + FAST + "cuda,slow,8,0.5", "line 3: the file ends in the middle"),
        (HEADER + FAST.replace("10.500000", "10,5"), "line 2: it has 14 cells"),
        (HEADER + FAST.replace("10.500000", '"1,050"'), "line 2: abs_latency is '1,050': the comma may mark"),
        (HEADER + FAST.replace("2.000000", "-2", 1), "line 2: speedup is -2"),
        (HEADER + FAST + "Total,,16,2.0\n", "line 3: the name is empty"),
        (HEADER + 'cuda,"fast,16\n', "line 2: this is not valid CSV"),
        ("cuda,a,4,1.5,2.5\n", "line 1: there is no header"),
        (PERFORMANCE.encode("utf-16"), "line 1: this is not UTF-8"),
        ("", "it is empty"),
    ],
    ids=lambda value: "" if len(value) > 60 else None,
)
def test_a_bad_file_is_named_and_kept_and_the_good_ones_load(tool, tmp_path, text, message):
    folder = write(tmp_path / NIGHT, {file_of("performance"): text, file_of("accuracy"): ACCURACY})
    assert f"{file_of('performance')}: {message}" in tool("import", folder, code=2).stderr
    assert tool.statuses()["fast"] == "pass"
    assert set(snapshot(folder).values()) == set(snapshot(tool.path / "originals").values())


def test_originals_can_be_imported_again(tool, tmp_path):
    tool("import", write(tmp_path / NIGHT, NIGHT_FILES))
    again = Tool(tmp_path / "again")
    again("import", tool.path / "originals")
    assert again.records() == tool.records()


def test_files_that_are_none_of_our_business_stay_out_of_the_store(tool, tmp_path):
    others = {"keys.json": '{"token": "hunter2"}', "people.csv": "user,password\na,hunter2\n", "run.log": "hunter2"}
    tool("import", write(tmp_path / NIGHT, NIGHT_FILES | others))
    assert not any(b"hunter2" in content for content in snapshot(tool.path).values())


def test_a_path_without_results_is_an_error(tool, tmp_path):
    assert "no such file" in tool("import", tmp_path / "absent", code=2).stderr
    assert "holds no results" in tool("import", write(tmp_path / "in", {"a.txt": ""}), code=2).stderr


def test_a_summary_is_an_error_only_when_it_is_all_there_is(tool, tmp_path):
    folder = write(tmp_path / NIGHT, NIGHT_FILES | {"geomean.csv": ",Compiler,torchbench\ninductor,inductor,1.00x\n"})
    assert "a summary" in tool("import", folder / "geomean.csv", code=2).stderr
    assert "a summary" in tool("import", *folder.glob("*.csv")).stdout


def test_archives_of_day_folders(tool, tmp_path):
    nights = {f"archive/{NIGHT}/{name}": text for name, text in NIGHT_FILES.items()}
    with tarfile.open(tmp_path / "all.tar.gz", "w:gz") as tar:
        tar.add(write(tmp_path / "plain", nights), "x")
    write(tmp_path, {"nested.zip": zipped({"inner.zip": zipped(nights)})})
    tool("import", tmp_path / "plain")
    for name in ("all.tar.gz", "nested.zip"):
        other = Tool(tmp_path / f"store-{name}")
        other("import", tmp_path / name)
        assert other.records() == tool.records()


def test_a_zip_writes_nothing_outside_the_store(tmp_path):
    tool = Tool(tmp_path / "a" / "b" / "store")
    names = ["../../up.csv", f"{tmp_path}/absolute.csv", "..\\..\\back.csv"]
    write(tmp_path, {"in.zip": zipped(dict.fromkeys(names, PERFORMANCE))})
    tool("import", tmp_path / "in.zip")
    assert [path for path in snapshot(tmp_path) if path.parts[:3] != ("a", "b", "store")] == [
        tmp_path.relative_to(tmp_path) / "in.zip"
    ]
    assert len(tool.store.names()) == 3


def deeply_zipped():
    content = zipped(NIGHT_FILES)
    for _ in range(3):
        content = zipped({"inner.zip": content})
    return content


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: zipped({"a.csv": bytes(40 << 20)}), "would expand over"),
        (lambda: zipped({"inner.zip": zipped({"a.csv": bytes(40 << 20)})}), "would expand over"),
        (lambda: zipped(NIGHT_FILES, zipfile.ZIP_BZIP2), "another method"),
        (deeply_zipped, "inside over 3 archives"),
        (lambda: zipped(NIGHT_FILES)[:-30], "not a whole archive"),
    ],
)
def test_a_zip_does_not_expand_without_bound(tool, tmp_path, make, message):
    assert message in tool("import", write(tmp_path, {"in.zip": make()}) / "in.zip", code=2).stderr
    assert not tool.path.exists()


def test_gpt_fast_in_both_forms(tmp_path):
    long = (
        "name,metric,target,actual,dtype,device,arch,is_model\n"
        "Llama,token_per_sec,94,100.5,bfloat16,cuda,Some GPU,True\n"
        "Llama,memory_bandwidth(GB/s),1253,1300.25,bfloat16,cuda,Some GPU,True\n"
    )
    wide = (
        "name,mode,token_per_sec[target],token_per_sec[actual],token_per_sec[pct],"
        "memory_bandwidth[target],memory_bandwidth[actual],memory_bandwidth[pct]\n"
        "Llama,bfloat16,94,100.5,106.91%,1253,1300.25,103.77%\n"
    )
    for device, text in (("cuda", long), ("unknown", wide)):
        tool = Tool(tmp_path / f"store-{device}")
        tool("import", write(tmp_path / device, {"gpt_fast_benchmark.csv": text}))
        (record,) = tool.records()
        assert (record["dtype"], record["device"], record["status"]) == ("bfloat16", device, "unchecked")
        assert record["metrics"] == {"tokens_s": 100.5, "bandwidth_gb_s": 1300.25}


def v3(model, metric, values, benchmark="counts", top=None, **info):
    figures = {"extra_info": {"benchmark_values": values}} if metric == "accuracy" else {"benchmark_values": values}
    return {
        "benchmark": {"name": benchmark, "extra_info": {"device": "cuda", **info}},
        "model": {"name": model, "backend": "inductor", "origins": ["torchbench"]},
        "metric": {"name": metric, **figures},
        **(top or {}),
    }


A, B = v3("a", "instructions", [40859830085], is_dynamic=True), v3("b", "instructions", ["1.5", "2.5"], other=None)


@pytest.mark.parametrize(
    "text",
    [
        json.dumps([A, {}, B]),
        json.dumps([A, B], indent=2),
        f"\ufeff{json.dumps(A)}\r\n\r\n{json.dumps([B])}",
        json.dumps(A, indent=1) + json.dumps(B, indent=1),
    ],
    ids=["array", "indented", "lines", "objects"],
)
def test_v3_in_every_form(tool, tmp_path, text):
    tool("import", write(tmp_path / "in", {"results.json": text}))
    assert {name: cell["metrics"] for name, cell in tool.cells().items()} == {
        "a": {"instructions": 40859830085},
        "b": {"instructions": 2},
    }


def test_a_bad_v3_line_is_named_and_the_others_load(tool, tmp_path):
    lines = [json.dumps(A), json.dumps(B)[:40], json.dumps({"metric": {"name": "x"}}), "[" * 100_000, json.dumps(B)]
    errors = tool("import", write(tmp_path / "in", {"results.json": "\n".join(lines)}), code=2).stderr
    assert all(f"line {number}:" in errors for number in (2, 3, 4))
    assert tool.cells().keys() == {"a", "b"}


def test_v3_records_under_other_settings_are_not_repeats(tool, tmp_path):
    records = [v3("a", "latency", [size], shards=size) for size in (1, 8)]
    tool("import", write(tmp_path / "in", {"results.json": json.dumps(records)}))
    assert tool.cells().keys() == {"a[shards=1]", "a[shards=8]"}


def harness_json(top=None):
    names = {test: f"/ci/{file_of(test, 'inductor_with_cudagraphs')}" for test in ("performance", "accuracy")}
    figures = [
        ("performance", "speedup", 2.0000004),
        ("performance", "abs_latency", 10.5),
        ("accuracy", "accuracy", "pass"),
    ]
    return "\n".join(
        json.dumps(v3("fast", metric, [value], "TorchInductor", top, output=names[test], batch_size=16))
        for test, metric, value in figures
    )


def test_the_harness_json_takes_its_config_from_the_output_and_its_run_from_the_workflow(tool, tmp_path):
    top = {"workflow_id": 77, "timestamp": 1700000000, "head_sha": "abc", "repo": "pytorch/pytorch"}
    tool("import", write(tmp_path / "in", {"results.json": harness_json(top)}))
    (record,) = tool.records()
    assert [record[key] for key in ("run", "config", "status", "commit")] == [
        "workflow-77",
        "cudagraphs",
        "pass",
        "abc",
    ]
    assert record["started"].startswith("2023-11-14T22:13:20")


def test_a_csv_and_its_json_twin_are_one_measurement(tool, tmp_path):
    tool("import", write(tmp_path / "in", {"results.json": harness_json(), file_of("performance"): HEADER + FAST}))
    (cell,) = tool.store.read().outcomes
    assert (cell.samples, cell.metrics["compile_s"]) == ({}, 30.25)


@needs_upstream
@pytest.mark.slow
def test_every_real_file_is_read_or_refused_with_a_reason(tmp_path):
    reasons = {
        "summary": ("passrate", "geomean", "comp_time", "memory.csv"),
        "phase timings": ("_compilation_metrics",),
        "list of its folders": ("lookup",),
        "speedtrap check": ("-expected",),
        "none of the 4 records": ("mock",),
        "not a CSV": (".md",),
    }
    tool = Tool(tmp_path / "store")
    printed = tool("import", UPSTREAM).stdout
    files = [str(path) for path in UPSTREAM.rglob("*") if path.is_file()]
    for reason, marks in reasons.items():
        refused = [name for name in files if any(mark in name.removeprefix(str(UPSTREAM)) for mark in marks)]
        assert reason in tool("import", refused[0], code=2).stderr
        files = [name for name in files if name not in refused]
    assert f"Read {len(files)} files" in printed
    (series,) = tool.store.series("resnet50", "speedup", config="cudagraphs")
    assert (len(series.values), series.runs[0].started) == (28, "2022-08-26")


@pytest.mark.parametrize("padding", [",0.000000", ",0.000000,0", ",0.000000,0,0,0"])
def test_a_headerless_file_of_failures_needs_no_known_width(tool, tmp_path, padding):
    tool("import", write(tmp_path / "in", {"out.csv": f"\ncuda,a,0,0.000000{padding}\ncuda,b,0,0.000000{padding}\n"}))
    assert tool.statuses() == {"a": "crash", "b": "crash"}


TIMED = "dev,name,batch_size,speedup\ncpu,a,4,1.5\ncpu,b,4,2.5\n"
CHECKED = "dev,name,batch_size,accuracy\ncpu,a,4,pass\ncpu,b,4,fail_accuracy\n"


@pytest.mark.parametrize(
    "text", [TIMED + CHECKED, CHECKED + TIMED, "name;speedup;accuracy\na;1,5;pass\nb;2,5;fail_accuracy\n"]
)
def test_both_tests_in_one_file(tool, tmp_path, text):
    tool("import", write(tmp_path / "in", {"joined.csv": text}))
    assert tool.statuses() == {"a": "pass", "b": "wrong"}
    assert tool.cells()["a"]["metrics"] == {"speedup": 1.5}


def test_rows_gathered_from_several_files_are_not_repeats(tool, tmp_path):
    write(tmp_path, {"dtypes.csv": "name,dtype,speedup\na,AMP,2\na,float32,1\n"})
    tool("import", tmp_path / "dtypes.csv")
    assert {each["dtype"]: each["metrics"]["speedup"] for each in tool.records()} == {"amp": 2, "float32": 1}
    write(tmp_path, {"nights.csv": "name,date,speedup\na,2024-01-01,2\na,2024-01-02,1\n"})
    assert "line 3: a comes again with another date" in tool("import", tmp_path / "nights.csv", code=2).stderr


def test_a_cell_that_one_export_misses_and_another_has_is_not_missing(tool, tmp_path):
    files = {f"{status}.csv": f"run,workload,status\nnight,a,{status}\n" for status in ("missing", "pass")}
    tool("import", write(tmp_path / "in", files))
    assert tool.statuses() == {"a": "pass"}


def test_importing_again_with_more_options_names_the_first_run(tool, tmp_path):
    folder = write(tmp_path / "night", {file_of("performance"): TIMED})
    assert not tool("import", folder).stderr
    assert "also in the undated run night." in tool("import", folder, "--date", "2024-01-01").stderr


def test_options_are_spelled_and_checked_as_cells_are(tool, tmp_path):
    folder = write(tmp_path / "in", {"out.csv": TIMED})
    assert "out of range" in tool("import", folder, "--date", "0001-01-01T00:00+05:00", code=2).stderr
    tool("import", folder, "--dtype", "torch.Float32")
    assert tool.cells()["a"]["dtype"] == "float32"
    assert "Did you mean 'speedup'" in tool("show", "latest", "a", "--metric", "sped", code=2).stderr


@pytest.mark.parametrize(
    "text", ["cuda,z,0,0.0000\n" + PERFORMANCE, "gemv,token_per_sec,9,8.5,int8\nname,metric,target,actual,dtype\n"]
)
def test_results_above_the_header_are_not_taken_for_a_title(tool, tmp_path, text):
    folder = write(tmp_path / NIGHT, {file_of("performance"): text})
    assert "line 1: this row is above the header" in tool("import", folder, code=2).stderr


def test_graph_break_reasons_are_set_aside_under_a_plain_name_too(tool, tmp_path):
    files = {"speedup_inductor.csv": TIMED, "speedup_inductor_graph_breaks.csv": "model,reason\na,batch_size\n"}
    assert "a list of graph break reasons" in tool("import", write(tmp_path / "in", files)).stdout


def test_an_infinite_speedup_is_refused_as_a_number(tool, tmp_path):
    folder = write(tmp_path / "in", {"out.csv": TIMED.replace("2.5", "inf")})
    assert "line 3: speedup is 'inf'" in tool("import", folder, code=2).stderr
