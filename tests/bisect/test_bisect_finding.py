"""Bisection of a cell: from a finding in real runs of a project, or named with --workload."""

import json
import shlex

import pytest
from conftest import PYTHON_UNDER_TEST, Cli
from indexes import wheel
from repositories import Repo, bisect, git, invoke, linear

from speedtrap import Store
from speedtrap.analysis.findings.review import review
from speedtrap.envs.installs import Packages
from speedtrap.envs.interpreter import Interpreter
from speedtrap.envs.venvs import Environments
from speedtrap.store.decision import BISECTED

MODELS = """import torch, speedtrap
from shop import OFFSET

@speedtrap.workload
def scale():
    return speedtrap.Workload(lambda x: 2 * x + (OFFSET if torch.compiler.is_compiling() else 0), torch.ones(4))"""


@pytest.mark.compiles
def test_a_wrong_result_is_traced_to_the_projects_commit_and_to_a_backend(tmp_path):
    repo = Repo(tmp_path / "project")
    for offset in (0, 1):
        repo.commit({"shop.py": f"OFFSET = {offset}"})
    commits, cli = repo.write(), Cli(repo.folder)
    # No commit has it, so it must be taken along to each.
    (repo.folder / "models.py").write_text(MODELS)
    for commit, code in ((commits[0], 0), (commits[1], 1)):
        git(repo.folder, "reset", "--quiet", "--hard", commit)
        cli.measure("models.py", "--config", "eager", "--threads", 1, code=code)
    (finding,) = json.loads(cli("findings", "--format", "json").stdout)
    result = bisect(cli, "--finding", finding["id"], env={"XDG_CACHE_HOME": None})
    assert (result["verdict"], result["culprits"]) == ("found", [commits[1]])
    attached = review(Store(cli.store)).finding(finding["id"]).last(BISECTED)
    assert attached.details["culprits"] == [commits[1]]
    assert "backend eager" in attached.note
    assert git(repo.folder, "status", "--porcelain", "--untracked-files=no") == ""


@pytest.mark.compiles
def test_a_finding_is_traced_to_the_version_of_a_package(cli, index):
    for version in range(1, 5):
        wheel(index, "shop", str(version), {"shop.py": f"OFFSET = {int(version >= 3)}"})
    (cli.folder / "models.py").write_text(MODELS)
    packages = Packages(Environments(), cli.folder, True, below=Interpreter.find(PYTHON_UNDER_TEST).installation())
    for version, code in ((1, 0), (4, 1)):
        with packages.use(packages.resolve([f"shop=={version}"])) as environment:
            cli("run", "models.py", "--config=eager", "--device=cpu", "--python", environment.prefix, code=code)
    (finding,) = json.loads(cli("findings", "--format", "json").stdout)
    advice = json.loads(cli("findings", "show", finding["id"], "--format", "json").stdout)["next_command"]
    assert advice == f"speedtrap bisect --finding {finding['id']}"
    result = bisect(cli, *advice.split()[2:])
    assert (result["verdict"], result["culprits"]) == ("found", ["3"])


BREAKS = """import torch, speedtrap

@speedtrap.workload
def scale():
    def function(x):
        x = x + 1
        {middle}
        return 2 * x
    return speedtrap.Workload(function, torch.ones(4))"""


@pytest.mark.compiles
def test_the_search_that_compare_advises_finds_a_first_graph_break(tmp_path):
    repo = Repo(tmp_path / "project")
    for middle in ("pass", "torch._dynamo.graph_break()", "torch._dynamo.graph_break()"):
        repo.commit({"models.py": BREAKS.format(middle=middle)})
    commits, cli = repo.write(), Cli(repo.folder)
    options = ["--config=eager", "--device=cpu", "--threads=1", "--python", PYTHON_UNDER_TEST, "--format=json"]
    compared = cli("compare", "models.py", "--base=git:main~2", "--budget=0.1", *options, code=1)
    advice = json.loads(compared.stdout)["next_command"]
    assert "--metric graph_breaks" in advice
    result = bisect(cli, *shlex.split(advice)[2:], env={"XDG_CACHE_HOME": None})
    assert (result["verdict"], result["culprits"]) == ("found", [commits[1]])
    assert (result["changes"][0]["before"], result["changes"][0]["after"]) == ("0", "1")
    assert result["runs"] == result["builds"] == 3


SLOWER = """import torch, speedtrap

@speedtrap.workload
def chain():
    def function(x):
        for _ in range({products}):
            x = x @ x
        return x
    return speedtrap.Workload(function, torch.eye(128))  # {number}"""


@pytest.mark.compiles
def test_a_slowdown_is_timed_only_around_the_commit_that_changed_the_code(tmp_path):
    repo = Repo(tmp_path / "project")
    for number, products in enumerate((1, 1, 1, 10)):
        repo.commit({"models.py": SLOWER.format(products=products, number=number)})
    commits, cli = repo.write(), Cli(repo.folder)
    cell = ["--workload=models.py:chain", "--device=cpu", "--threads=1", "--python", PYTHON_UNDER_TEST]
    ends = ["--repo=.", "--good", commits[0], "--bad", commits[-1], "--threshold=200"]
    result = bisect(cli, *cell, *ends, env={"XDG_CACHE_HOME": None})
    assert (result["verdict"], result["culprits"]) == ("found", [commits[3]])
    tried = {each["revision"]: each for each in result["tried"]}
    assert tried[commits[1]]["result"] == f"compiles to the same code as {commits[0][:10]}"
    assert result["changes"][0]["ratio"] > 3


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (["--workload", "smoke", "--device", "cpu"], "a search follows one cell"),
        (["--workload", "smoke", "--metric", "latency"], "Did you mean 'latency_ms'"),
        (["--config", "eager", "--", "true"], "go with --workload"),
    ],
)
def test_a_workload_is_checked_before_any_build(cli, options, said):
    linear(cli.folder / "repo", ["", ""])
    assert said in invoke(cli, "--repo", "repo", "--good", "main~1", "--bad", "main", *options, code=2).stderr
