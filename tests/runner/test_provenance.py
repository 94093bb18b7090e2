"""What a run records of its project, in real git repositories."""

import json
import shutil

import pytest
from projects import Project, git

from speedtrap import Entry
from speedtrap.core.run import Plan, Run
from speedtrap.runner.provenance import find_project, plan_here


@pytest.fixture
def project(tmp_path, monkeypatch):
    (project := Project(tmp_path)).commit("Start", {"models.py": ""})
    monkeypatch.chdir(project.folder)
    return project


def test_only_a_branch_or_a_pull_request_has_a_merge_base(project, tmp_path, monkeypatch):
    base = git(project.folder, "rev-parse", "HEAD")
    project.commit("Move on")
    assert (find_project([]).default_branch, find_project([]).merge_base) == ("main", "")
    git(project.folder, "checkout", "--detach", base)
    assert find_project([]).merge_base == ""
    git(project.folder, "switch", "--create", "change")
    project.commit("Change")
    assert (find_project([]).branch, find_project([]).merge_base) == ("change", base)

    git(project.folder, "checkout", "--detach")
    monkeypatch.setenv("GITHUB_HEAD_REF", "main")
    assert (find_project([]).branch, find_project([]).merge_base) == ("main", base)
    (tmp_path / "event").write_text(json.dumps({"repository": {"default_branch": "develop"}}))
    monkeypatch.setenv("GITHUB_EVENT_PATH", str(tmp_path / "event"))
    assert find_project([]).default_branch == "develop"


def test_a_runs_files_are_found_in_another_clone(project, tmp_path, monkeypatch):
    entries = {"models": {"Net": Entry("Net", f"{project.folder}/models.py:Net"), "built_in": Entry("x", "a.b:c")}}
    run = Run("night", "", Plan([], entries=entries), project=find_project([]))
    git(tmp_path, "clone", project.remote, clone := tmp_path / "clone")

    def builders(folder):
        monkeypatch.chdir(folder)
        return [entry.builder for entry in plan_here(run).entries["models"].values()]

    assert builders(tmp_path) == builders(project.folder) == [f"{project.folder}/models.py:Net", "a.b:c"]
    assert builders(clone) == [f"{clone}/models.py:Net", "a.b:c"]
    git(clone, "commit", "--allow-empty", "--message", "Later")
    assert builders(clone)[0] == f"{project.folder}/models.py:Net"
    shutil.rmtree(project.folder)
    assert builders(clone)[0] == f"{clone}/models.py:Net"


def test_a_git_hooks_variables_do_not_lead_to_another_repository(project, tmp_path, monkeypatch):
    commit = git(project.folder, "rev-parse", "HEAD")
    git(tmp_path, "init", "other")
    monkeypatch.setenv("GIT_DIR", str(tmp_path / "other/.git"))
    assert find_project([project.folder / "models.py"]).commit == commit
