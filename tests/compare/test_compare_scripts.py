"""A script, over the commits of its project."""

import json

import pytest
from conftest import PYTHON_UNDER_TEST
from repositories import Repo

pytestmark = pytest.mark.compiles

SCRIPT = """
import pathlib, time, torch

def forward(x):
    {statement}
    return x.sin()

forward = torch.compile(forward, backend="eager")
size = int(pathlib.Path("data/size").read_text())
while True:
    forward(torch.randn(size))
    time.sleep(0.002)
"""
OPTIONS = ("--device=cpu", "--threads=1", "--python", PYTHON_UNDER_TEST, "--format=json")


def test_a_new_graph_break_is_found_and_bisected_with_data_that_git_does_not_hold(cli):
    cli.folder /= "project"
    repo = Repo(cli.folder)
    for statement in ("pass", "x = x.cos(); print(end='')"):
        repo.commit({"loop.py": SCRIPT.format(statement=statement), ".gitignore": "data"})
    commits = repo.write()
    (cli.folder / "data").mkdir()
    (cli.folder / "data/size").write_text("8")
    command = ("--", "python", cli.folder / "loop.py")

    record = json.loads(cli("compare", "--base", "git:HEAD~", "--budget", 1, *OPTIONS, *command, code=1).stdout)
    [cell] = record["cells"]
    assert (cell["workload"], cell["mode"], cell["verdict"]) == ("loop", "inference", "worse")

    ends = ("--repo", ".", "--good", commits[0], "--bad", commits[1], "--metric", "graph_breaks")
    assert json.loads(cli("bisect", *ends, *OPTIONS, *command).stdout)["culprits"] == [commits[1]]
    assert (cli.folder / "data/size").read_text() == "8"
