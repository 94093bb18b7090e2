"""Bisection of a cell: from a finding in real runs of a project, or named with --workload."""

import json

import pytest
from conftest import Cli
from repositories import Repo, bisect, git, invoke, linear

from speedtrap import Store
from speedtrap.analysis.findings.review import review
from speedtrap.core.decision import BISECTED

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
