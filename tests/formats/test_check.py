import csv
import json

import pytest
from history_files import ACCURACY, NIGHT, NIGHT_FILES, UPSTREAM, Tool, add_run, needs_upstream, outcome, write

HEADER = "name,accuracy,graph_breaks\n"


class Gate:
    def __init__(self, folder):
        self.tool, self.path = Tool(folder / "store"), folder / "expected.csv"

    def measure(self, *outcomes):
        add_run(self.tool.store, f"run{len(self.tool.store.names())}", outcomes)

    def expect(self, text, name="expected.csv"):
        self.path = write(self.path.parent, {name: text}) / name

    def __call__(self, *options, code=0):
        """The verdicts other than ok."""
        printed = self.tool("check", "--expected", self.path, "--format", "json", *options, code=code).stdout
        return {
            (each["workload"], each["subject"]): each["verdict"]
            for each in json.loads(printed)
            if each["verdict"] != "ok"
        }

    def error(self, *options):
        return self.tool("check", "--expected", self.path, *options, code=2).stderr


@pytest.fixture
def gate(tmp_path):
    return Gate(tmp_path)


@pytest.mark.parametrize(
    ("expected", "actual", "plain", "flaky"),
    [
        ("pass", "pass", None, None),
        ("fail_to_run", "compile_error", None, None),
        ("model_fail_to_load", "skipped", None, None),
        ("pass_due_to_skip", "nondeterministic", None, None),
        ("pass_due_to_skip", "pass", "improved", "improved"),
        ("fail_accuracy", "pass", "improved", "flaky"),
        ("pass", "wrong", "failed", "flaky"),
        ("pass", "unchecked", "failed", "failed"),
        ("pass", "skipped", "failed", "failed"),
        *(("pass", status, "failed", "failed") for status in ("crash", "compile_error", "timeout", "oom", "missing")),
        ("fail_accuracy", "crash", "failed", "failed"),
        ("fail_to_run", "missing", "failed", "failed"),
    ],
)
def test_statuses(gate, expected, actual, plain, flaky):
    gate.measure(outcome("a", actual, graph_breaks=0))
    gate.expect(f"{HEADER}a,{expected},0\n")
    for options, verdict in (([], plain), (["--flaky", "a"], flaky)):
        assert gate(*options, code=int(verdict == "failed")).get(("a", "status")) == verdict


def test_graph_breaks_and_models_on_one_side_only(gate):
    gate.measure(
        *(outcome(name, graph_breaks=count) for name, count in {"more": 3, "fewer": 1, "same": 2, "new": 0}.items())
    )
    gate.expect(HEADER + "".join(f"\n\n\n{name},pass,2\n" for name in ("more", "fewer", "same", "gone")))
    assert gate(code=1) == {
        ("more", "graph_breaks"): "failed",
        ("fewer", "graph_breaks"): "improved",
        ("gone", "status"): "failed",
        ("new", "status"): "failed",
    }


def test_an_update_changes_only_what_moved_and_keeps_a_missing_model(gate):
    gate.measure(outcome("a", graph_breaks=1), outcome("b", "wrong", graph_breaks=0), outcome("new", graph_breaks=4))
    before = "\ufeffname;accuracy;graph_breaks\r\n\r\n# why\r\na;pass;2\r\n\r\n\r\nb;pass;0\r\ngone; pass ;0"
    gate.expect(before)
    gate("--update", code=1)
    assert (
        gate.path.read_bytes().decode()
        == before.replace("a;pass;2", "a;pass;1").replace("b;pass", "b;fail_accuracy") + "\r\nnew;pass;4\r\n"
    )
    assert gate(code=1) == {("gone", "status"): "failed"}


@pytest.mark.parametrize("mode", ["inference", "training"])
def test_an_update_creates_the_file(gate, mode):
    gate.measure(outcome("a", mode=mode, graph_breaks=1), outcome("=b", "crash", mode=mode))
    assert "add --update" in gate.error()
    gate("--update")
    assert gate() == {} and "'=b" in gate.path.read_text()
    gate.measure(outcome("a", mode=mode, graph_breaks=2), outcome("=b", "crash", mode=mode))
    assert gate(code=1) == {("a", "graph_breaks"): "failed"}


def test_upstreams_training_step_neither_alarms_nor_hides(gate):
    def train(**breaks):
        gate.measure(*(outcome(name, mode="training", graph_breaks=count) for name, count in breaks.items()))

    gate.expect(f"{HEADER}a,pass,6\nb,pass,9\n")
    train(a=0, b=0)
    assert gate() == {}
    train(a=7, b=0)
    assert gate(code=1) == {("a", "graph_breaks"): "failed"}
    train(a=0, b=3)
    assert gate(code=2) == {("b", "graph_breaks"): "undecided"}
    gate("--update")
    assert gate.path.read_text() == "name,accuracy,graph_breaks,model_graph_breaks\na,pass,6,0\nb,pass,9,3\n"
    assert gate() == {}
    train(a=1, b=3)
    assert gate(code=1) == {("a", "graph_breaks"): "failed"}


def test_a_model_that_upstream_never_compiled_has_no_count_to_exceed(gate):
    gate.measure(outcome("a", graph_breaks=3), outcome("b", graph_breaks=3), outcome("c", "unchecked", graph_breaks=3))
    gate.expect(f"{HEADER}a,pass_due_to_skip,0\nb,eager_fail_to_run,0\nc,pass_due_to_skip,0\n")
    assert gate() == {("a", "status"): "improved", ("b", "status"): "improved"}


def test_an_imported_run_is_held_by_its_accuracy_file(gate, tmp_path):
    gate.tool("import", write(tmp_path / NIGHT, NIGHT_FILES))
    rows = "fast,pass,5\nslow,pass_due_to_skip,0\noff,fail_accuracy,6\ndead,infra_error,0\nuntimed,pass,5\n"
    gate.expect(HEADER + rows, "inductor_torchbench_training.csv")
    assert gate() == {}
    write(tmp_path, {"actual.csv": ACCURACY.replace("40,2,5", "40,2,6")})
    assert gate("--actual", tmp_path / "actual.csv", code=1) == {("fast", "graph_breaks"): "failed"}
    gate.expect(HEADER + rows, "inductor_torchbench_inference.csv")
    assert "it is for inference" in gate.error()
    gate.expect(HEADER + rows, "inductor_timm_training.csv")
    assert len(gate(code=1)) == 5


def test_several_configs_need_a_choice(gate):
    gate.measure(outcome("a", graph_breaks=0), outcome("a", "wrong", config="dynamic"))
    gate.expect(f"{HEADER}a,pass,0\n")
    assert "--config: default, dynamic" in gate.error()
    assert gate("--config", "default") == {}
    gate.expect(f"{HEADER}a,pass,0\n", "dynamic_inductor_inference.csv")
    assert gate(code=1) == {("a", "status"): "failed"}


def test_a_column_for_each_dtype(gate):
    gate.measure(outcome("a"), outcome("a", "wrong", dtype="amp"))
    text = "name,float32,bfloat16,amp_bf16,amp_fp16\n# https://example.org/1\na,pass,OOM,pass,fail_accuracy\n"
    gate.expect(text)
    assert gate("--dtype", "float32") == {}
    assert gate(code=1) == {("a", "status"): "failed"}
    gate("--update")
    assert gate.path.read_text() == text.replace("OOM,pass", "OOM,fail_accuracy")


def test_values_with_a_noise_band(gate, tmp_path):
    counts = {"edge": 10150000000, "up": 10150000001, "down": 9000000000, "extra": 1}
    gate.tool(
        "import", write(tmp_path / "in", {"results.csv": "".join(f"{n},instructions,{v}\n" for n, v in counts.items())})
    )
    gate.expect("".join(f"{name},instructions,10000000000,0.015\n\n" for name in ("edge", "up", "down", "gone")))
    assert gate(code=1) == {
        ("up", "instructions"): "failed",
        ("down", "instructions"): "improved",
        ("gone", "instructions"): "failed",
        ("extra", ""): "unlisted",
    }
    gate("--update", code=1)
    assert [row[2] for row in csv.reader(gate.path.read_text().split())] == [
        *("10000000000", "10150000001", "9000000000", "10000000000")
    ]


def test_a_band_knows_which_way_is_better(gate):
    gate.measure(outcome("a", speedup=1.0, latency_ms=1.0))
    gate.expect("a;speedup;1,5;0,1\na;abs_latency;1,5;0,1\n")
    assert gate(code=1) == {("a", "speedup"): "failed", ("a", "latency_ms"): "improved"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"{HEADER}a,pass,0\na,pass,1\n", "line 3: a is also on line 2"),
        (f"{HEADER}a,pas,0\n", "line 2: unknown status 'pas'. Did you mean 'pass'?"),
        (f"{HEADER}a,pass,some\n", "line 2: graph_breaks is 'some'"),
        ("a,speedup,1.5,5\n", "line 1: it needs an expected value, and a noise"),
        ("name,bfloat16\na,pass\n", "it has no column for the dtype float32"),
        ("", "line 1: expected results have the header"),
    ],
)
def test_a_bad_file_is_named_with_its_line(gate, text, message):
    gate.measure(outcome("a", graph_breaks=0))
    gate.expect(text)
    assert f"expected.csv: {message}" in gate.error("--update")
    assert gate.path.read_text() == text


@needs_upstream
def test_the_real_files_pass_a_run_that_matches_and_fail_one_that_lacks_a_model(gate, tmp_path):
    paths = [*UPSTREAM.glob("pytorch-expected/*"), *UPSTREAM.glob("intel-xpu*/*")]
    assert len(paths) == 8
    for gate.path in paths:
        rows = [row for row in csv.reader(gate.path.read_text().splitlines()) if row and row[0][0] != "#"]
        if rows[0][0] == "name":
            lines = [f"cuda,{row[0]},4,{row[1]},{row[2] if len(row) == 3 else 0}" for row in rows[1:]]
            lines.insert(0, "dev,name,batch_size,accuracy,graph_breaks")
        else:
            lines = [",".join(row[:3]) for row in rows]
        for kept, code in ((lines, 0), (lines[:-1], 1)):
            write(tmp_path, {"actual.csv": "\n".join(kept) + "\n"})
            assert len(gate("--actual", tmp_path / "actual.csv", "--dtype", "float32", code=code)) == code


def test_a_flaky_repeat_does_not_hide_a_crashed_one(gate, tmp_path):
    write(tmp_path, {"actual.csv": "dev,name,batch_size,accuracy\ncpu,a,4,fail_accuracy\ncpu,a,0,infra_error\n"})
    gate.expect("name,accuracy\na,pass\n")
    assert gate("--actual", tmp_path / "actual.csv", "--flaky", "a", code=1) == {("a", "status"): "failed"}


def test_a_file_for_a_config_that_the_run_lacks_does_not_pass(gate):
    gate.measure(outcome("a"))
    gate.expect("name,accuracy\na,pass\n", "aot_inductor_inference.csv")
    assert "it is for aot_inductor, and the run has only default" in gate.error()
    assert gate("--config", "default", "--device", "CPU") == {}
    gate.measure(outcome("a", config="my_own"))
    assert gate() == {}


def test_no_undated_run_is_taken_for_the_latest(gate, tmp_path):
    for name, status in (("sunday", "pass"), ("monday", "fail_to_run")):
        write(tmp_path, {"actual.csv": f"dev,name,batch_size,accuracy\ncpu,a,4,{status}\n"})
        gate.tool("import", tmp_path / "actual.csv", "--name", name)
    gate.expect("name,accuracy\na,pass\n")
    assert "no run has a date" in gate.error()
    assert gate("monday", code=1) == {("a", "status"): "failed"}
    gate.measure(outcome("a"))
    assert "without a date" in gate.tool("check", "--expected", gate.path).stderr


def test_an_update_writes_no_row_for_an_unlisted_model_without_a_result(gate):
    gate.measure(outcome("a", mode="training", graph_breaks=1), outcome("b", "missing", mode="training"))
    gate("--update", code=1)
    assert gate(code=1) == {("b", "status"): "failed"}


def test_an_updated_band_holds_its_value_however_narrow(gate):
    gate.measure(outcome("a", speedup=1.23456789))
    gate.expect("a,speedup,2,0\n")
    gate("--update")
    assert gate() == {}
