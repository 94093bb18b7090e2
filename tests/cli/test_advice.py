"""Every command that speedtrap advises works, in the situation in which it is advised.

A test names the place whose advice it follows, as "FILE: COMMAND". The first test fails if a place has no such test.
"""

import json
import re
import signal
import sys
from collections import Counter
from dataclasses import replace
from importlib import metadata
from pathlib import Path

import pytest
from advice import Terminal, advice_in_source
from conftest import PYTHON_UNDER_TEST
from dashboard_helpers import chromium, serving, visiting
from history_files import NIGHT, NIGHT_FILES, add_run, outcome, write
from indexes import serving as serving_index
from indexes import use_only, wheel
from projects import Project

from speedtrap import Status, Store
from speedtrap.analysis.findings.review import review
from speedtrap.dashboard import site_data
from speedtrap.dashboard.export import export_site
from speedtrap.runner import provenance
from speedtrap.store.decision import BISECTED

# Commands in the source that no test here runs.
NOT_FOLLOWED = {
    # No advice: they say who wrote a file.
    "automation/workflows/files.py: workflows",
    "dashboard/export.py: dashboard",
    # No advice: they name what was started, and what may differ.
    "dashboard/site/scripts/data.js: dashboard",
    "dashboard/site/scripts/views/compare.js: report",
    # No model is in two suites, so nothing gives this advice.
    "formats/upstream/harness_flags.py: harness",
}
# Steps of the generated workflows, which tests/automation/test_workflows.py runs.
WORKFLOW_STEPS = ("automation/workflows/on_demand.py", "automation/workflows/scheduled.py")

MODELS = """
import os, time, torch, speedtrap
from shop import OFFSET

@speedtrap.workload
def scale():
    return speedtrap.Workload(lambda x: 2 * x + (OFFSET if torch.compiler.is_compiling() else 0), torch.ones(4))

@speedtrap.workload
def waits():
    if os.path.exists("wait"):
        os.rename("wait", "waiting")
        time.sleep(100)
    return speedtrap.Workload(torch.nn.Tanh(), torch.ones(4))
"""
CHEAPLY = f"--config eager --device cpu --threads 1 --python {PYTHON_UNDER_TEST}"
# Journals are written to a device that is always full.
FULL_DISK = (
    "from speedtrap.store.journal import Journal; "
    'Journal.__init__ = lambda self, _: setattr(self, "_file", open("/dev/full", "wb", buffering=0))'
)
TINY_PLANS = """
[plans.nightly]
suites = ["models.py:scale"]
configs = ["eager"]
device = "cpu"
schedule = "0 7 * * *"
"""


def test_all_advice_in_the_source_is_followed_here():
    followed = Counter(re.findall(r'"([\w/]+\.\w+: [a-z -]+)"', Path(__file__).read_text()))
    advised = advice_in_source()
    assert [place for place in advised - followed if not place.startswith(WORKFLOW_STEPS)] == []
    assert followed.keys() - advised.keys() == set()


@pytest.fixture
def terminal(tmp_path):
    write(tmp_path, {"models.py": MODELS, "shop.py": "OFFSET = 0"})
    return Terminal(tmp_path)


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


def store_of(terminal):
    return Store(terminal.folder / ".speedtrap", may_be_absent=True)


@pytest.mark.parametrize(
    ("place", "mistake", "expected"),
    [
        ("analysis/findings/review.py: findings", "findings show ffff", "Latency"),
        ("store/store.py: show", "show night999", "night001"),
        ("report/model.py: show", "report night002 --base night002", "night001"),
        ("plan/workload_file.py: list", "run absent.py --dry-run", "timm_models"),
        ("plan/workload_file.py: list", "compare absent.py --new config:eager", "timm_models"),
        ("plan/cells.py: list", "run smoke:absent --dry-run", "resnet8"),
        ("plan/cells.py: list", "run smoke micro:gemv --mode training --device cpu --dry-run", "gemv"),
        ("automation/due.py: init", "cycle", "Wrote speedtrap.toml"),
        ("automation/workflows/files.py: init", "workflows", "Wrote speedtrap.toml"),
        ("plan/settings.py: init", "run --plan nightly --dry-run", "Wrote speedtrap.toml"),
    ],
)
@pytest.mark.slow
def test_after_a_mistake(terminal, nights, place, mistake, expected):
    nights.add(2)
    nights.add(1, {"bert": 3})
    assert expected in terminal.follow(place, terminal(f"speedtrap {mistake}", code=2))


def test_after_a_mistake_with_a_blank_to_fill(terminal):
    add_run(store_of(terminal), "first", [outcome("done", speedup=2), outcome("lost", "missing")])
    said = terminal("speedtrap run --resume --dry-run", code=2)
    assert re.search("lost +missing", terminal.follow("cli/measure/run.py: show", said, RUN="first"))
    said = terminal("speedtrap run micro --mode training --device cpu --dry-run", code=2)
    assert "gemv" in terminal.follow("plan/cells.py: list", said, SUITE="micro")


def test_from_a_cell_to_its_explanation(terminal):
    add_run(store_of(terminal), "first", [replace(outcome("a net", "timeout"), reason="timed out after 9 s")])
    said = terminal("speedtrap show first 'a net'")
    assert "Its status is timeout" in terminal.follow("report/views/cell_view.py: explain", said)


def test_durations_that_cannot_be_read(terminal, nights):
    nights.add(1)
    (terminal.folder / "durations.jsonl").write_text("resnet50,12")
    shard = "speedtrap run --device cpu --dry-run --shard 1/2 --durations durations.jsonl"
    terminal.follow("plan/durations.py: store durations", terminal(shard, code=2), "> durations.jsonl")
    terminal(shard)


@pytest.mark.slow
def test_removing_what_is_doubled_or_damaged(terminal):
    store, shared = store_of(terminal), Store(terminal.folder / "shared")
    terminal(f"speedtrap import {write(terminal.folder / 'night', NIGHT_FILES)}")
    terminal("speedtrap store push shared")
    said = terminal.follow("cli/data/import_.py: store remove", terminal("speedtrap import night --date 2024-01-01"))
    terminal.follow("cli/data/store.py: store push", said, ADDRESS="shared")
    assert shared.names() == store.names() and len(store.names()) == 1
    for place, workload in ((store, "mine"), (shared, "theirs")):
        add_run(place, "twice", [outcome(workload)])
    terminal.follow("store/remotes/remote.py: store remove", terminal("speedtrap store pull shared", 2), RUN="twice")
    terminal("speedtrap store pull shared")
    write(store.path, {"decisions/1.json": ""})
    terminal.follow("store/files.py: store remove", terminal("speedtrap findings"), NAME="1.json")
    assert "damaged" not in terminal("speedtrap findings")


def test_runs_without_dates(terminal):
    for name in ("one", "two"):
        terminal(f"speedtrap import {write(terminal.folder / name, NIGHT_FILES)}")
    said = terminal("speedtrap check --expected expected.csv --update", code=2)
    assert re.search("one.*two", terminal.follow("cli/read/check.py: show", said), re.DOTALL)


def test_files_that_an_import_sets_aside(terminal):
    summary, expected = "Compiler,torchbench\ninductor,1.5x\n", "name,accuracy,graph_breaks\nfast,pass,5\n"
    write(terminal.folder / NIGHT, NIGHT_FILES | {"geomean.csv": summary, "expected.csv": expected})
    said = terminal(f"speedtrap import {NIGHT}")
    terminal.follow("formats/readers.py: export", said, DIR="again")
    assert (terminal.folder / "again" / NIGHT / "geomean.csv").exists()
    assert "off" in terminal.follow("formats/readers.py: check", said, f"{NIGHT}/expected.csv", code=1)


def test_a_parquet_file_that_is_not_ours(terminal, nights):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    parquet.write_table(arrow.table({"model": ["bert"]}), terminal.folder / "results.parquet")
    nights.add(1)
    said = terminal("speedtrap import results.parquet", code=2)
    terminal.follow("formats/tidy/parquet.py: export", said, "--format parquet --out results.parquet")
    terminal("speedtrap import results.parquet --store other")


@pytest.mark.slow
def test_an_empty_store(terminal, browser):
    listed, refused = terminal("speedtrap show"), terminal("speedtrap show latest", code=2)
    with serving(store_of(terminal)) as address, visiting(browser, address) as visit:
        welcome = visit.open().inner_text("main")
    # The smoke suite compiles for half a minute, and tests/cli/test_install.py measures it.
    for place, said in [
        ("cli/read/show.py: run", listed),
        ("store/store.py: run", refused),
        ("dashboard/site/scripts/app.js: run", welcome),
    ]:
        assert "resnet8" in terminal.follow(place, said, "--dry-run")
    write(terminal.folder / NIGHT, NIGHT_FILES)
    terminal.follow("cli/read/show.py: import", listed, NIGHT)
    terminal.follow("dashboard/site/scripts/app.js: import", welcome, PATH=NIGHT)
    assert store_of(terminal).names() == [NIGHT]


@pytest.mark.slow
def test_findings_in_made_up_nights(terminal, nights, browser):
    nights.add(6)
    nights.add(1, {"bert": 3})
    said = terminal("speedtrap findings")
    shown = terminal.follow("report/views/findings_view.py: findings show", said)
    [finding] = nights.findings()
    with serving(nights.store) as address, visiting(browser, address) as visit:
        on_page = visit.open(f"findings?id={finding.id}").inner_text("main")
        # These take minutes and gigabytes, so they are only planned.
        micro = visit.open("micro").inner_text("main")
        assert "gemv" in terminal.follow("dashboard/site/scripts/views/micro.js: run", micro, "--dry-run")
    assert finding.title in shown
    terminal.follow("dashboard/findings.py: findings accept", on_page, WHY="meant")
    nights.add(1, {"bert": 3})
    said = terminal("speedtrap report")
    assert re.search(f"{finding.id} +accepted", terminal.follow("report/views/report_view.py: findings", said))


@pytest.mark.slow
def test_a_dashboard_that_lacks_something(terminal, browser, monkeypatch):
    for day in (1, 2, 3):
        add_run(
            store_of(terminal), f"day{day}", [outcome("net", latency_ms=day)], started=f"2025-01-0{day}T07:00:00+00:00"
        )
    monkeypatch.setattr(site_data, "_RECENT_OUTCOMES", 1)
    with visiting(browser, export_site(store_of(terminal), terminal.folder / "site").as_uri()) as visit:
        configs = visit.open("configs").inner_text("main")
        visit.open("workload?workload=net&run=day1").get_by_text("speedtrap show").wait_for()
        old_run = visit.page.inner_text("main")
    assert "max_autotune" in terminal.follow("dashboard/site/scripts/views/configs.js: run", configs, "--dry-run")
    assert "1.00 ms" in terminal.follow("what an export has no room for: show", old_run)


def test_a_cell_that_an_import_lacks(terminal):
    for day in (1, 2, 3):
        files = {name: re.sub("cuda,fast.*\n", "", text) if day == 3 else text for name, text in NIGHT_FILES.items()}
        write(terminal.folder / f"archive/day_00{day}_0{day}_01_24_performance_amp_1", files)
    terminal("speedtrap import archive")
    assert "day_003" in terminal.follow("report/advice.py: show", terminal("speedtrap report"))


@pytest.mark.slow
def test_settings_for_a_project_without_workloads(terminal):
    (terminal.folder / "models.py").unlink()
    terminal("speedtrap init")
    assert "micro" in terminal.follow("automation/starter.py: list", (terminal.folder / "speedtrap.toml").read_text())


@pytest.mark.compiles
def test_setting_up_a_schedule(terminal):
    said = terminal("speedtrap init")
    settings = terminal.folder / "speedtrap.toml"
    starter = settings.read_text()
    assert "cudagraphs" in terminal.follow("automation/starter.py: list", starter)
    assert "models" in terminal.follow("automation/starter.toml: run", starter, "--device cpu")
    terminal.follow("automation/starter.toml: workflows", starter)
    terminal.follow("cli/automate/init.py: workflows", said)
    settings.write_text(f'{TINY_PLANS}python = "{PYTHON_UNDER_TEST}"')
    terminal.follow("cli/automate/workflows.py: workflows", terminal("speedtrap workflows --check", code=1))
    terminal("speedtrap workflows --check")
    terminal.follow("cli/automate/init.py: cycle", said)
    assert "Nothing is due" in terminal.follow("automation/starter.toml: cycle", starter)
    assert [run.statuses for run in store_of(terminal).runs()] == [{"pass": 1}]


@pytest.mark.compiles
def test_a_device_that_is_not_there(terminal):
    terminal.variables["CUDA_VISIBLE_DEVICES"] = ""
    said = terminal("speedtrap run models.py --device cuda", code=2)
    assert "cuda" in terminal.follow("runner/session.py: doctor", said).lower()


def assert_finished(terminal):
    assert store_of(terminal).runs()[-1].statuses.keys() == {"pass"}


@pytest.mark.compiles
def test_an_interrupted_run(terminal):
    (terminal.folder / "wait").touch()
    said = terminal(
        f"speedtrap run models.py:waits {CHEAPLY} & "
        "while [ ! -e waiting ] && kill -0 $!; do sleep 0.1; done; kill $!; wait $!",
        code=128 + signal.SIGTERM,
    )
    terminal.follow("cli/interrupts.py: run --resume", said)
    assert_finished(terminal)


@pytest.mark.compiles
def test_cells_that_are_missing(terminal):
    """One run loses its cell in four ways."""
    said = terminal(f"SPEEDTRAP_JOB_STARTED=0 speedtrap run models.py:scale {CHEAPLY} --time-limit 1", code=1)
    terminal.follow("runner/session.py: run --resume", said)
    assert_finished(terminal)

    folder = store_of(terminal).folder(store_of(terminal).resolve("latest"))
    for journal in folder.glob("journal-*"):
        journal.write_text("damaged\n")
    terminal.follow("store/files.py: run --resume", terminal("speedtrap show latest"))
    assert_finished(terminal)

    for journal in folder.glob("journal-*"):
        journal.unlink()
    full = f"{sys.executable} -c 'import os; from speedtrap.cli import main; {FULL_DISK}; main()' run --resume"
    said = terminal(full, code=2)
    terminal.follow("store/journal.py: store prune", said)
    terminal.follow("store/journal.py: run --resume", said)
    assert_finished(terminal)

    terminal(f"SPEEDTRAP_JOB_STARTED=0 speedtrap run models.py:scale {CHEAPLY} --time-limit 1", code=1)
    terminal.follow("report/advice.py: run --resume", terminal("speedtrap report"))
    assert_finished(terminal)


@pytest.mark.compiles
def test_shards_that_were_divided_differently(terminal):
    for number, slow in ((1, "scale"), (2, "waits")):
        cell = {"suite": "models", "config": "eager", "mode": "inference", "dtype": "float32", "device": "cpu"}
        seconds = {"scale": 1, "waits": 1, slow: 9}
        lines = [json.dumps({"cell": cell | {"workload": name}, "seconds": seconds[name]}) for name in seconds]
        (terminal.folder / "durations").write_text("\n".join(lines))
        terminal(
            f"speedtrap run models.py {CHEAPLY} --shard {number}/2 --name night --durations durations --store {number}"
        )
    said = terminal("speedtrap store pull 1 && speedtrap store pull 2")
    assert store_of(terminal).runs()[-1].statuses[Status.MISSING] == 1
    terminal.follow("store/remotes/copying.py: run --resume", said)
    assert_finished(terminal)


@pytest.mark.compiles
def test_from_a_wrong_result_to_an_accepted_finding(tmp_path, github, browser):
    project = Project(tmp_path)
    terminal = Terminal(project.folder, **github.env)
    project.commit("Good", {"models.py": MODELS, "shop.py": "OFFSET = 0", ".gitignore": "__pycache__"})
    terminal(f"speedtrap run models.py:scale {CHEAPLY} --name good")
    culprit = project.commit("Bad", {"shop.py": "OFFSET = 1"})
    said = terminal(f"speedtrap run models.py:scale {CHEAPLY} --name bad", code=1)

    cell = terminal.follow("cli/measure/run.py: show", said, WORKLOAD="scale")
    assert "wrong" in terminal.follow("report/facts.py: run", cell, "--store elsewhere", code=1)
    said = terminal("speedtrap show all scale --log", code=2)
    terminal.follow("cli/read/show.py: show", said, WORKLOAD="scale")

    report = terminal("speedtrap report")
    clipboard = ["clipboard-read", "clipboard-write"]
    with serving(store_of(terminal)) as address, visiting(browser, address, permissions=clipboard) as visit:
        visit.open("workload?workload=scale&pick=good,bad")
        assert "budget" in terminal.follow("dashboard/details.py: bisect", visit.copied_command(), "--budget 1")
    # The whole search takes a minute, and tests/bisect/test_bisect_finding.py has it. Here it only has to begin.
    assert "budget" in terminal.follow("report/advice.py: bisect", report, "--budget 1")
    [finding] = review(store_of(terminal)).findings
    found = finding.decision(BISECTED, "First bad commit", "bad")
    store_of(terminal).decide(replace(found, details={"verdict": "found", "culprits": [culprit]}))
    terminal.follow("report/advice.py: findings file", terminal("speedtrap report"))
    assert "wrong" in terminal.follow("report/advice.py: show", terminal("speedtrap report"))

    [issue] = github.issues
    assert "wrong" in terminal.follow("report/facts.py: run", issue["body"], "--store elsewhere", code=1)
    assert "Accepted" in terminal.follow("report/views/findings_view.py: findings accept", issue["body"], WHY="meant")


@pytest.mark.compiles
def test_a_suspected_slowdown(terminal):
    terminal(f"speedtrap run models.py:scale {CHEAPLY} --name first")
    store = store_of(terminal)
    first = store.read("first")
    [measured] = first.outcomes
    store.create(replace(first, name="second", started=provenance.now().isoformat(), outcomes=[]))
    with store.journal("second") as journal:
        slower = {"latency_ms": measured.metrics["latency_ms"] * 1.15, "speedup": measured.metrics["speedup"] / 1.15}
        journal.append(replace(measured, metrics=measured.metrics | slower))
    said = terminal.follow("report/advice.py: findings confirm", terminal("speedtrap report"))
    assert review(store).findings[0].id in said


@pytest.fixture
def index(tmp_path, monkeypatch):
    """Releases of `shop`, of which 1.1 is the first that is wrong. Its torch is only a link to ours."""
    folder = tmp_path / "index"
    for version in ("1.0", "1.0+this", "1.0+other", "1.1", "1.2"):
        wheel(folder, "shop", version, {"shop.py": f"OFFSET = {int(version >= '1.1')}"})
    for name in ("torch", "numpy", "setuptools"):
        ours = metadata.distribution(name)
        wheel(folder, name, ours.version.partition("+")[0], {f"{name}.pth": str(ours.locate_file(""))})
    with serving_index(folder) as address:
        use_only(monkeypatch, tmp_path, UV_DEFAULT_INDEX=address)
        (tmp_path / "shop.py").unlink()
        yield


@pytest.mark.compiles
def test_from_a_comparison_to_the_release(terminal, index):
    cell = "models.py:scale --config eager --device cpu --threads 1 --budget 1"
    said = terminal(f"speedtrap compare {cell} --base shop==1.0 --new shop==1.2", code=1)
    found = terminal.follow("compare/bisect_advice.py: bisect", said, "--format json 2>/dev/null")
    assert json.loads(found)["culprits"] == ["1.1"]


@pytest.mark.compiles
def test_variants_of_one_version(terminal, index):
    said = terminal("speedtrap bisect --package shop --good 1.0+this --bad 1.0+other -- true", code=2)
    sides = "--base shop==1.0+this --new shop==1.0+other"
    compared = terminal.follow(
        "bisect/request.py: compare", said, f"models.py:scale {sides} --config eager --device cpu --budget 1"
    )
    assert "latency" in compared
