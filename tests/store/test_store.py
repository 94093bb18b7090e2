import json
import math
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner
from history_files import NIGHT, NIGHT_FILES, Tool, add_run, outcome, plan_run, snapshot, write

import speedtrap
from speedtrap.cli import main
from speedtrap.core.errors import UserError
from speedtrap.plan.durations import recent_durations
from speedtrap.store import chunks

SAMPLE = Path(__file__).parents[1] / "stores" / "format-1"


@pytest.fixture
def tool(tmp_path):
    return Tool(tmp_path / "store")


def add_nights(store, *nights, **facts):
    for outcomes in nights:
        day = len(store.names()) + 1
        add_run(store, f"night-{day}", outcomes, started=f"2025-01-{day:02}T07:00:00", **facts)


def test_a_series_holds_failures_and_ends_with_its_workload_or_machine(tool):
    add_nights(
        tool.store,
        [outcome("a", speedup=1)],
        [outcome("a", "crash", version="")],
        [outcome("a", "wrong", speedup=9)],
        [outcome("other", speedup=5)],
        [outcome("a", speedup=2)],
        [outcome("a", version="v2", speedup=3)],
    )
    add_nights(tool.store, [outcome("a", version="v2", speedup=4)], cpu="xeon")
    series = list(speedtrap.Store(tool.path).series("a", "speedup"))
    assert [each.values for each in series] == [[1, None, None, 2], [3], [4]]
    assert series[0].statuses == ["pass", "crash", "wrong", "pass"]
    assert [each.values for each in tool.store.series("a", runs=tool.store.runs()[:2])] == [[1, None]]
    assert not list(tool.store.series("a' OR '1'='1"))


def test_imported_figures_never_join_ours(tool, tmp_path):
    add_nights(tool.store, [outcome("a", version="batch-4", speedup=1)])
    path = write(tmp_path, {"x.csv": "dev,name,batch_size,speedup\ncpu,a,4,2.0\n"}) / "x.csv"
    tool(
        "import",
        path,
        *["--suite", "my_models", "--config", "default", "--mode", "inference"],
        "--dtype=float32",
        "--machine=some CPU",
    )
    assert [(each.method, each.values) for each in tool.store.series("a")] == [("speedtrap-1", [1]), ("upstream", [2])]


def test_a_comparison_is_like_with_like(tool):
    add_nights(
        tool.store,
        [outcome(name, speedup=2, latency_ms=4) for name in ("same", "edited", "broken", "gone")],
        [
            outcome("same", speedup=1, latency_ms=2),
            outcome("edited", version="v2", speedup=1),
            outcome("broken", "missing"),
            outcome("new"),
        ],
    )
    comparison = speedtrap.compare_results(tool.store.results("night-1"), tool.store.results())
    same, edited, broken = comparison.pairs
    assert [(each.ratio, each.worse) for each in same.differences.values()] == [(0.5, True), (0.5, False)]
    assert (edited.unlike, edited.differences) == ("the workload changed", {})
    assert comparison.newly_failing == [broken]
    assert [each.cell.workload for each in (*comparison.dropped, *comparison.added)] == ["gone", "new"]


def test_show_has_a_workloads_history(tool):
    add_nights(tool.store, *([outcome("a", speedup=value)] for value in (1.25, 1.5, 1.75)))
    assert "1.25x" in (printed := tool("show", "night-2", "a").stdout) and "1.75x" not in printed
    assert tool("show", "a").stdout == tool("show", "all", "a").stdout
    (series,) = json.loads(tool("show", "all", "a", "--format", "json").stdout)
    assert (series["runs"][0], series["values"]) == ("night-1", [1.25, 1.5, 1.75])
    assert "Did you mean 'speedup'" in tool("show", "a", "--metric", "speed", code=2).stderr


def test_the_index_follows_the_files(tool):
    first, second = outcome("a"), outcome("b")
    first.seconds["total"] = 7
    plan_run(tool.store, "run", [first.cell, second.cell])
    assert tool.store.runs()[0].statuses == {"missing": 2}
    with tool.store.journal("run") as journal:
        journal.append(first)
        assert [each.status for each in tool.store.results()] == ["pass", "missing"]
    assert recent_durations(tool.store) == {first.cell: 7}
    shutil.rmtree(tool.store.folder("run"))
    assert tool.store.names() == []


def test_a_run_of_several_chunks_keeps_its_order_and_every_series(tool, monkeypatch):
    monkeypatch.setattr(chunks, "_RESULTS_IN_A_CHUNK", 3)
    names = [f"m{number}" for number in reversed(range(20))]
    add_nights(
        tool.store,
        [outcome(name, speedup=number) for number, name in enumerate(names)],
        [outcome("m3", "wrong", speedup=9, compile_s=1), outcome("m4", latency_ms=2, speedup=7)],
    )
    assert [result.cell.workload for result in tool.store.results("night-1")] == names
    assert [list(result.metrics) for result in tool.store.results()] == [
        ["speedup", "compile_s"],
        ["latency_ms", "speedup"],
    ]
    series = {series.cell.workload: series.values for series in tool.store.series(metric="speedup")}
    assert (len(series), series["m3"], series["m4"]) == (20, [16, None], [15, 7])
    history = tool.store.history()
    assert history.metrics == ["latency_ms", "speedup"]
    assert history.grid("speedup")[:, 0].tolist() == [series[track.cell.workload][0] for track in history.tracks]


@pytest.mark.parametrize(
    "command",
    [
        "show",
        "show all a --format json",
        "report",
        "findings --format json",
        "findings show 1fa68306",
        "check --base a",
        "dashboard --out site",
        "export",
        "store durations",
        "store prune",
        "store remove a",
    ],
)
def test_a_named_store_that_is_absent_is_never_taken_for_an_empty_one(tool, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert f"no store at {tool.path}" in tool(*command.split(), code=2).stderr
    assert not list(tmp_path.iterdir())


def test_the_usual_store_may_be_absent_and_reading_creates_none(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("SPEEDTRAP_STORE", raising=False)
    assert "No runs" in CliRunner().invoke(main, ["show"]).stdout
    assert not list(tmp_path.iterdir())
    assert "no store" in CliRunner().invoke(main, ["store", "prune"], env={"SPEEDTRAP_STORE": "typo"}).stderr


@pytest.mark.slow
def test_a_deleted_or_corrupt_index_loses_nothing(tool):
    add_nights(tool.store, *([outcome(f"m{n}", speedup=night + n / 7) for n in range(60)] for night in (1, 2)))

    def answers():
        store = speedtrap.Store(tool.path)
        return store.runs(), store.results("night-1"), store.results("night-2"), list(store.series("m7"))

    truth, index, draw = answers(), tool.path / "index.sqlite", random.Random(4)
    whole = index.read_bytes()
    damaged = [
        b"",
        b"not a database" * 99,
        whole[: len(whole) // 2],
        whole.replace(b"speedup", b"speedop", 1),
        whole.replace(b"m7", b"m9"),
        whole.replace(b"night-1", b"night-3", 1),
    ]
    for start in draw.sample(range(0, len(whole), 512), 25):
        damaged.append(whole[:start] + draw.choice([bytes(512), draw.randbytes(512)]) + whole[start + 512 :])
    for content in damaged:
        index.write_bytes(content)
        assert answers() == truth
    index.unlink()
    assert answers() == truth


def test_a_store_whose_index_cannot_be_written_is_still_read(tool):
    add_run(tool.store, "run", [outcome("a", speedup=1)])
    (tool.path / "index.sqlite").mkdir()
    assert next(tool.store.series("a")).values == [1]


def test_a_journal_cut_anywhere_keeps_its_whole_lines(tool):
    outcomes = [outcome(name, speedup=1.5) for name in "abc"]
    add_run(tool.store, "run", outcomes)
    (journal,) = tool.store.folder("run").glob("journal-*")
    content = journal.read_bytes()
    for end in range(0, len(content), 37):
        journal.write_bytes(content[:end])
        kept = content[: end + 1].count(b"\n")
        assert [each.status for each in tool.store.results()] == ["pass"] * kept + ["missing"] * (3 - kept)
    with tool.store.journal("run") as resumed:
        for each in outcomes:
            resumed.append(each)
    assert tool.store.read().outcomes == outcomes


def test_a_damaged_line_is_reported_and_costs_only_its_cell(tool, caplog):
    add_run(tool.store, "run", [outcome(name) for name in "abc"])
    (journal,) = tool.store.folder("run").glob("journal-*")
    journal.write_bytes(journal.read_bytes().replace(b'"b"', b'"\xff'))
    first, second, third = tool.store.read().outcomes
    assert (first.status, second.status, third.status) == ("pass", "missing", "pass")
    assert "line 2, is damaged" in second.reason and "line 2, is damaged" in caplog.text


def test_a_figure_that_is_not_finite_costs_only_itself(tool):
    add_run(tool.store, "run", [outcome("a", speedup=math.nan, compile_s=2)])
    (stored,) = tool.store.read().outcomes
    assert (stored.metrics, list(stored.not_measured)) == ({"compile_s": 2}, ["speedup"])


def test_a_damaged_run_never_lets_an_older_one_pass_for_the_latest(tool, caplog):
    add_nights(tool.store, [outcome("a")], [outcome("a", "crash")])
    (tool.store.folder("night-2") / "plan.json").write_text("{")
    assert tool.store.names() == ["night-1"] and "night-2/plan.json is damaged" in caplog.text
    assert "latest run is not known" in tool("show", "latest", code=2).stderr
    with pytest.raises(UserError, match="damaged"):
        tool.store.results("night-2")
    assert "night-2" in tool("export", code=2).stderr


@pytest.mark.parametrize("pattern", ["store.json", "runs/ours/plan.json", "runs/day*/import-*"])
def test_a_store_from_a_newer_version_is_refused_with_advice(tool, tmp_path, pattern):
    add_run(tool.store, "ours", [outcome("a")])
    tool("import", write(tmp_path / NIGHT, NIGHT_FILES))
    (path,) = tool.path.glob(pattern)
    path.write_text('{"format": 2, "run": "of another shape"}')
    for command in (["show"], ["export"], ["import", tmp_path / NIGHT]):
        assert "Upgrade speedtrap" in tool(*command, code=2).stderr


def test_the_sample_store_of_format_1_is_read(tmp_path):
    """Never regenerate it: it stands for the stores that users already have."""
    tool = Tool(shutil.copytree(SAMPLE, tmp_path / "store"))
    assert tool.records() == [json.loads(line) for line in SAMPLE.with_suffix(".jsonl").read_text().splitlines()]
    assert tool.store.read("measured").outcomes[0].samples["latency_ms"]
    assert tool.store.read(NIGHT).outcomes[0].rows


def test_pruning_deletes_old_logs_and_no_result(tool):
    for name, started in (("old", "2020-01-01T00:00:00"), ("new", "2999-01-01T00:00:00")):
        add_run(tool.store, name, [outcome("a")], started=started)
        write(tool.store.folder(name), {"logs/1.log": "text"})
    records, before = tool.records(), snapshot(tool.path)
    assert "Would delete the logs of 1 run" in tool("store", "prune", "--dry-run").stdout
    assert snapshot(tool.path) == before
    tool("store", "prune", "--older-than", "30")
    assert [path.parts[-3] for path in tool.path.glob("runs/*/logs/*")] == ["new"]
    assert tool.records() == records


def test_help_imports_nothing_heavy():
    script = "import sys; from speedtrap.cli import main; main(['--help'], standalone_mode=False); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert not {"torch", "numpy", "pyarrow", "obstore", "sqlite3", "msgspec"} & set(modules)


def test_a_mistyped_path_is_not_an_empty_store(tmp_path):
    for read in (speedtrap.Store.runs, speedtrap.Store.results, lambda store: list(store.series())):
        with pytest.raises(speedtrap.UserError, match="there is no store"):
            read(speedtrap.Store(tmp_path / "typo"))
    assert speedtrap.Store(tmp_path / "typo", may_be_absent=True).runs() == []
    assert not (tmp_path / "typo").exists()
