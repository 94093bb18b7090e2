"""`findings confirm`: beside the earlier revision where that can be rebuilt, and beside eager where it cannot."""

import contextlib
import json
import math
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
from conftest import Cli
from indexes import wheel
from repositories import Repo, git

from speedtrap.analysis.regressions import Regression
from speedtrap.compare import confirm, controls
from speedtrap.core.cell import Cell, Outcome, Status
from speedtrap.core.environment import Environment
from speedtrap.core.run import Plan, Run
from speedtrap.envs.venvs import Environments

CELL = Cell("models", "net", "default", "inference", "float32", "cpu")
MODELS = """import os, time, torch, speedtrap
from shop import SECONDS

@torch.compiler.disable
def work(is_compiled):
    time.sleep((SECONDS if is_compiled else 0.002) * float(os.environ.get("MACHINE_SLOWDOWN", 1)))

def function(x):
    work(torch.compiler.is_compiling())
    return x + 1

@speedtrap.workload
def net():
    return speedtrap.Workload(function, torch.ones(4))"""


def confirming(cli, **options):
    finding = next(found for found in json.loads(cli("findings", "--format=json").stdout) if found["aspect"] == "speed")
    return cli("findings", "confirm", finding["id"], **options).stdout


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("seconds", "that_night", "today", "first_line", "said"),
    [
        (0.02, "1", "1", "", "1 cell of 1 again showed it"),
        (0.002, "10", "10", "", "No rerun could tell"),
        (0.002, "10", "1", "", "1 cell of 1 no longer showed it"),
        (0.02, "1", "1", "import untracked", "1 cell of 1 again showed it"),
    ],
    ids=["slower commit", "slower machine", "one slow night", "the earlier commit does not run in a checkout"],
)
def test_a_slower_commit_is_confirmed_and_a_slower_machine_is_not(
    tmp_path, seconds, that_night, today, first_line, said
):
    repo = Repo(tmp_path / "project")
    for shop in (f"{first_line}\nSECONDS = 0.002", f"SECONDS = {seconds}"):
        repo.commit({"models.py": MODELS, "shop.py": shop})
    commits, cli = repo.write(), Cli(repo.folder)
    (repo.folder / "untracked.py").touch()
    for commit, slowdown in zip(commits, ("1", that_night), strict=True):
        git(repo.folder, "reset", "--quiet", "--hard", commit)
        cli.measure("models.py", "--config=eager", "--threads=1", env={"MACHINE_SLOWDOWN": slowdown})
    assert said in confirming(cli, env={"MACHINE_SLOWDOWN": today})


@pytest.mark.compiles
def test_a_control_that_imports_todays_code_closes_nothing(tmp_path):
    repo, installed = Repo(tmp_path / "project"), {"PYTHONPATH": str(tmp_path)}
    for seconds in (0.002, 0.02):
        repo.commit({"models.py": MODELS, "lib/shop.py": f"SECONDS = {seconds}"})
    commits, cli = repo.write(), Cli(repo.folder)
    for commit in commits:
        git(repo.folder, "reset", "--quiet", "--hard", commit)
        shutil.copy(repo.folder / "lib/shop.py", tmp_path)
        cli.measure("models.py", "--config=eager", "--threads=1", env=installed)
    (repo.folder / "speedtrap.toml").write_text(f'[cycle]\nbuild = "cp lib/shop.py {tmp_path}/built"')
    assert "1 cell of 1 again showed it" in confirming(cli, env=installed)
    assert (tmp_path / "built").read_text() == "SECONDS = 0.002\n"


@pytest.mark.parametrize(
    ("process_s", "left_s", "budget_s"), [(5, math.inf, 480), (600, math.inf, 12000), (60, 1800, 900), (300, 1800, 0)]
)
def test_pairs_get_the_time_that_the_cell_needs_and_leave_half_of_the_budget(process_s, left_s, budget_s):
    assert confirm._budget_for_pairs(process_s, left_s) == budget_s


def shows(metric, before, after, *reruns):
    """The last rerun comes again for as long as more are wanted."""
    waiting, regression = list(reruns), Regression(CELL, "", metric, before, after, "first", "second", False)

    def measure(_):
        return SimpleNamespace(outcome=waiting.pop(0) if len(waiting) > 1 else waiting[0])

    today = SimpleNamespace(measure=measure, restart=lambda: None)
    return controls.shows_against_stored(regression, rerun(latency_ms=10, eager_latency_ms=30), today, math.inf)


def rerun(status="pass", evidence=None, workload_hash="", **metrics):
    return Outcome(CELL, Status(status), metrics=metrics, evidence=evidence or {}, workload_hash=workload_hash)


@pytest.mark.parametrize(
    ("today", "answer"),
    [
        (rerun(latency_ms=12, eager_latency_ms=30), True),
        (rerun(latency_ms=10.1, eager_latency_ms=30), False),
        (rerun(latency_ms=12, eager_latency_ms=36), None),
        (rerun(latency_ms=14.4, eager_latency_ms=36), True),
        (rerun(latency_ms=12), None),
        (rerun(latency_ms=12, eager_latency_ms=30, evidence={"quiet_while_timing": False}), None),
        (rerun(latency_ms=12, eager_latency_ms=30, workload_hash="edited"), None),
        (rerun("crash"), None),
    ],
)
def test_without_the_earlier_revision_a_time_must_be_worse_by_more_than_eager_is(today, answer):
    assert shows("latency_ms", 10, 12, today) is answer


@pytest.mark.parametrize(("compiled", "eager", "answer"), [(10, 36, True), (10, 30, False), (12, 36, None)])
def test_the_compiled_time_is_the_control_of_eagers(compiled, eager, answer):
    assert shows("eager_latency_ms", 30, 36, rerun(latency_ms=compiled, eager_latency_ms=eager)) is answer


def test_statuses_counts_and_speedups_need_no_control():
    assert shows("status", "pass", "crash", rerun(), rerun("crash")) is True
    assert shows("status", "pass", "crash", rerun("crash"), rerun()) is False
    assert shows("status", "pass", "crash", rerun("oom")) is None
    assert shows("graph_breaks", 0, 1, rerun(graph_breaks=1)) is True
    assert shows("speedup", 2, 1.5, rerun(speedup=1.5)) is True


@pytest.mark.slow
@pytest.mark.parametrize(
    ("earlier", "imported"),
    [
        (Environment(packages={"demo": "1"}), "1"),
        (Environment(packages={"demo": "0.5"}), None),
        (Environment(packages={"demo": "1"}, variables={"OMP_PLACES": "cores"}), None),
        (Environment(packages={"demo": "2"}), None),
    ],
)
def test_the_control_has_the_earlier_packages_only_if_all_that_changed_can_be_put_back(index, earlier, imported):
    for version in "12":
        wheel(index, "demo", version, {"demo.py": f"print({version})"})
    base, new = (Run("run", "", Plan([CELL]), held) for held in (earlier, Environment(packages={"demo": "2"})))
    environments = Environments(sys.executable)
    with contextlib.ExitStack() as cleanup:
        today = cleanup.enter_context(environments.use(environments.resolve(["demo==2"])))
        python = controls.earlier_python(base, new, today, index, None, math.inf, cleanup)
        assert (python and subprocess.check_output([python.path, "-c", "import demo"], text=True).strip()) == imported
