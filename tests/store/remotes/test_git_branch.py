"""A store kept in a branch of a real git repository."""

import base64
import subprocess

import pytest
from history_files import Tool, add_run, outcome
from projects import Project, git

from speedtrap.store.remotes import git_branch
from speedtrap.system.variables import with_variables


@pytest.fixture
def project(tmp_path, monkeypatch):
    (project := Project(tmp_path)).commit("Start", {"code.py": "pass"})
    monkeypatch.chdir(project.folder)
    return project


def store_with(path, name):
    add_run((tool := Tool(path)).store, name, [outcome("a")])
    return tool


@pytest.mark.slow
def test_a_push_that_loses_a_race_goes_on_top_and_the_checkout_is_untouched(project, tmp_path, monkeypatch):
    one, other = store_with(tmp_path / "one", "first"), store_with(tmp_path / "other", "second")
    assert "no store" in other("store", "pull", "git:history", code=2).stderr
    Tool(tmp_path / "typo")("store", "pull", "git:history", code=2)
    assert not (tmp_path / "typo").exists()
    push = git_branch.GitBranch._push

    def overtaken(*arguments):
        monkeypatch.setattr(git_branch.GitBranch, "_push", push)
        other("store", "push", f"git:{project.remote}#history")
        push(*arguments)

    monkeypatch.setattr(git_branch.GitBranch, "_push", overtaken)
    one("store", "push", "git:history")
    assert "up to date" in one("store", "push", "git:history").stdout
    assert git(project.remote, "log", "--format=%s", "history").splitlines() == ["Add first", "Add second"]
    other("store", "pull", "git:history")
    assert other.store.names() == ["first", "second"]
    assert (
        git(project.folder, "status", "--porcelain") + git(project.folder, "branch", "--all", "--list", "*his*") == ""
    )


def test_a_branch_of_code_is_never_written_to(project, tmp_path):
    before, tool = git(project.remote, "rev-parse", "main"), store_with(tmp_path / "one", "first")
    assert "other files than a store" in tool("store", "push", "git:main", code=2).stderr
    assert "git:BRANCH" in tool("store", "push", "git:a..b", code=2).stderr
    assert git(project.remote, "rev-parse", "main") == before


def test_a_refused_push_says_why_and_can_be_repeated(project, tmp_path):
    (hook := project.remote / "hooks/pre-receive").write_text("#!/bin/sh\necho protected; exit 1")
    hook.chmod(0o755)
    tool = store_with(tmp_path / "one", "first")
    assert "protected" in tool("store", "push", "git:history", code=2).stderr
    hook.unlink()
    assert "of 1 run" in tool("store", "push", "git:history").stdout


def test_the_token_goes_to_its_own_server_alone(monkeypatch):
    monkeypatch.setenv("GITHUB_SERVER_URL", "https://github.example.org")
    monkeypatch.setenv("GITHUB_TOKEN", "ghs_secret")

    def header(url):
        return subprocess.run(["git", "config", "--get-urlmatch", "http.extraHeader", url], capture_output=True).stdout

    with with_variables(git_branch._authorisation()):
        assert base64.b64encode(b"x-access-token:ghs_secret") in header("https://github.example.org/acme/compiler")
        assert not header("https://elsewhere.example.org/acme/compiler")
    assert not header("https://github.example.org/acme/compiler")


def test_a_removal_reaches_the_branch(project, tmp_path):
    (tool := store_with(tmp_path / "one", "first"))("store", "push", "git:history")
    tool("store", "remove", "first")
    tool("store", "push", "git:history")
    assert "runs/" not in git(project.remote, "ls-tree", "-r", "--name-only", "history")
