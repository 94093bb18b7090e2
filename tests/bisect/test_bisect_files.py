"""Each commit is measured on its own files, and the user's are left alone."""

import os
import shutil
import sys
from pathlib import Path

import pytest
from repositories import Repo, bisect, git, invoke, linear, snapshot

pytestmark = pytest.mark.slow

FIGURES = ["echo 10 ms", "echo 15 ms", "echo 15 ms"]
BESIDE = '#!/bin/sh\nsh "$(dirname "$0")/run"'


def history(cli, folder="repo", **constant):
    repo = Repo(cli.folder / folder)
    for script in FIGURES:
        repo.commit({"run": script} | constant)
    return repo.folder, repo.write()


def search(cli, repo, *arguments, **options):
    return bisect(cli, "--repo", repo, "--good", "main~2", "--bad", "main", *arguments, **options)


@pytest.mark.parametrize(
    "words",
    [
        ["sh", "{repo}/run"],
        ["{repo}/tracked.sh"],
        ["sh", "{repo}/untracked.sh"],
        ["{repo}/untracked"],
        ["cd {repo} && sh run"],
        ["sh", "-c", "cd '{repo}/' && sh run"],
        ["cd ~/repo && sh run"],
        ['cd "$HOME/link" && sh run'],
        ['cd "$WORKSPACE" && sh run'],
        ["tracked.sh"],
    ],
    ids=" ".join,
)
def test_a_path_into_the_working_copy_leads_into_each_checkout(cli, words):
    repo, commits = history(cli, **{"tracked.sh": BESIDE})
    for name in ("untracked.sh", "untracked"):
        shutil.copy(repo / "tracked.sh", repo / name)
    (cli.folder / "link").symlink_to(repo)
    variables = {"HOME": str(cli.folder), "WORKSPACE": str(repo), "PATH": f"{repo}:{os.environ['PATH']}"}
    before, command = snapshot(repo), [word.format(repo=repo) for word in words]
    # With a build, since without one the program would be looked for at once.
    assert search(cli, repo, "--build", "true", "--", *command, env=variables)["culprits"] == [commits[1]]
    assert snapshot(repo) == before


def test_a_build_and_its_products_are_each_checkouts_own_and_untracked_data_stays(cli):
    repo, commits = history(cli, "my repo")
    (repo / "made").write_text("echo 15 ms")
    (repo / "local").mkdir()
    (repo / "local/data").touch()
    (repo / "local/bench.sh").write_text('[ -e "$1/data" ] && sh "$2"')
    before, build = snapshot(repo), f"cd '{repo}' && cp run made"
    result = search(cli, repo, "--build", build, "--", "sh", repo / "local/bench.sh", repo / "local", repo / "made")
    assert result["culprits"] == [commits[1]]
    assert snapshot(repo) == before


def test_uncommitted_edits_of_a_named_script_go_along(cli):
    repo, commits = history(cli, **{"bench.sh": "echo 1 ms"})
    (repo / "bench.sh").write_text("sh run\n")
    assert search(cli, repo, "--", "sh", "bench.sh")["culprits"] == [commits[1]]


def test_edits_do_not_hide_the_scripts_own_history(cli):
    commits = linear(repo := cli.folder / "repo", [f"cost={cost}\n\n\necho 1 ms" for cost in (10, 15, 15)])
    (repo / "run").write_text("cost=15\n\n\necho $cost ms\n")
    before = snapshot(repo)
    assert search(cli, repo, "--", "sh", "run")["culprits"] == [commits[1]]
    assert snapshot(repo) == before


def test_edits_merge_into_a_file_that_ends_in_a_blank_line(cli):
    made = Repo(repo := cli.folder / "repo")
    for cost in (10, 15, 15):
        made.commit({"run": f"unit=\n\n\necho {cost} $unit\n"})
    commits = made.write()
    (repo / "run").write_bytes((repo / "run").read_bytes().replace(b"unit=", b"unit=ms"))
    result = search(cli, repo, "--", "sh", "run")
    assert (result["culprits"], result["changes"][0]["after"]) == ([commits[1]], "15 ms")
    assert result["notes"] == ["Each commit was given the uncommitted edits of run."]


def test_edits_that_undo_the_culprit_do_not_clear_it(cli):
    repo, _ = history(cli)
    (repo / "run").write_bytes((repo / "run").read_bytes().replace(b"15", b"10"))
    assert "edits of run undo" in search(cli, repo, "--", "sh", "run", code=2)["message"]


def test_what_the_user_edits_during_a_search_reaches_no_commit_and_is_kept(cli):
    repo, commits = history(cli, **{"bench.sh": "echo 1 ms"})
    (repo / "bench.sh").write_text("sh run\n")
    (repo / "local").mkdir()
    (repo / "local/tool.py").write_text("# before")
    (user := cli.folder / "user.sh").write_text(
        f"echo 'echo 1 s' > {repo}/bench.sh; printf '# after' > {repo}/local/tool.py; ln -s {repo}/local local"
    )
    result = search(cli, repo, "--build", f"sh {user}", "--", "sh", "bench.sh", repo / "local/tool.py")
    assert result["culprits"] == [commits[1]]
    assert (repo / "local/tool.py").read_text() == "# after"


def test_ends_that_agree_on_the_wrong_files_are_not_called_unchanged(cli):
    made = Repo(repo := cli.folder / "repo")
    for figure in (10, 15, 15):
        made.commit({"run": f"echo {figure} ms", "bench.py": f"print({figure})", "edited": f"echo 1 ms # {figure}"})
    made.write()
    (repo / "edited").write_text("sh run")
    (cli.folder / "outside.sh").write_text(f"cd {repo}; sh run")
    shutil.copy(shutil.which("true"), repo / "compiled")
    for command, said in [
        (["sh", cli.folder / "outside.sh"], "names files of the working copy"),
        ([sys.executable, "-S", repo / "bench.py"], "both ran today's bench.py"),
        (["sh", "edited"], "edits of edited conflict"),
        ([repo / "compiled"], "Have --build make it"),
    ]:
        result = search(cli, repo, "--", *command, code=2)
        assert result["verdict"] == "inconclusive"
        assert said in result["message"]


@pytest.mark.parametrize("tool", ["sed", "git-crypt", "git-lfs"])
def test_the_repositorys_own_filters_make_the_files(cli, tool):
    if not shutil.which(tool):
        pytest.skip(f"needs {tool}")
    linear(repo := cli.folder / "repo", ["grep -qx slow setting && echo 15 ms || echo 10 ms"])
    if tool == "sed":
        git(repo, "config", "filter.sed.clean", "sed s/^/stored:/")
        git(repo, "config", "filter.sed.smudge", "sed s/^stored://")
        (repo / ".git/info/attributes").write_text("setting filter=sed")
    else:
        git(repo, *(["crypt", "init"] if tool == "git-crypt" else ["lfs", "install", "--local"]))
        (repo / ".gitattributes").write_text(f"setting filter={'lfs' if tool == 'git-lfs' else tool}")
    for setting in ("fast", "slow", "slow"):
        (repo / "setting").write_text(f"{setting}\n")
        git(repo, "add", ".")
        git(repo, "commit", "--quiet", "--allow-empty", "--message", setting)
    before = snapshot(repo)
    assert search(cli, repo, "--", "sh", "run")["culprits"] == [git(repo, "rev-parse", "main~1")]
    assert snapshot(repo) == before


@pytest.mark.parametrize("name", ["summary.md", "result.json", "{good}.log"])
def test_no_file_of_the_users_is_overwritten_by_the_logs(cli, name):
    repo, commits = history(cli)
    (logs := cli.folder / "out").mkdir()
    mine = [logs / name.format(good=commits[0][:10]), logs / "journal.jsonl", logs / "build.log"]
    for file in mine:
        file.write_text("mine")
    arguments = ["--repo", repo, "--good", "main~2", "--bad", "main", "--logs", logs, "--", "sh", "run"]
    assert "would be overwritten" in invoke(cli, *arguments, code=2).stderr
    assert {file.read_text() for file in mine} == {"mine"}
    mine.pop(0).unlink()
    assert [bisect(cli, *arguments)["verdict"] for _ in range(2)] == ["found", "found"]
    assert {file.read_text() for file in mine} == {"mine"}
    assert (logs / f"{commits[0][:10]}.log").read_text().count("=== run 1\n") == 1


def test_a_folder_of_the_users_in_the_store_keeps_its_ignore_file(cli):
    (cli.store / "bisect").mkdir(parents=True)
    (cli.store / "bisect/.gitignore").write_text("mine")
    search(cli, history(cli)[0], "--", "sh", "run")
    assert (cli.store / "bisect/.gitignore").read_text() == "mine"


@pytest.mark.parametrize("kind", ["performance", "functional"])
@pytest.mark.parametrize(
    "command",
    [
        "cd {folder} && sh repo/b.sh",
        "cd $ABOVE/repo && sh b.sh",
        "sh {folder}/beside.sh",
        "sh {folder}/calls.sh",
        "sh {folder}/worktree/b.sh",
        "sh outer.sh",
    ],
)
def test_a_command_that_does_not_read_the_checkout_clears_nothing(cli, command, kind):
    inner = {"outer.sh": "sh inner.sh", "inner.sh": f"sh {cli.folder}/repo/run"}
    repo, _ = history(cli, **{"b.sh": BESIDE}, **inner)
    git(repo, "worktree", "add", "--quiet", "--detach", cli.folder / "worktree")
    (cli.folder / "beside.sh").write_text('cd "$(dirname "$0")/repo" && sh b.sh')
    (cli.folder / "calls.sh").write_text(f"sh {cli.folder}/beside.sh")
    before, words = snapshot(repo), ["--type", kind, "--", command.format(folder=cli.folder)]
    result = search(cli, repo, *words, code=2, env={"ABOVE": str(cli.folder)})
    assert (result["verdict"], "measured something else" in result["message"]) == ("inconclusive", True)
    assert snapshot(repo) == before


@pytest.mark.parametrize("build", ["true", "cp lib.py $VIRTUAL_ENV/lib/python*/site-packages/"])
def test_a_command_that_reads_the_checkout_or_its_build_can_find_no_change(cli, build):
    repo, _ = history(cli, **{"lib.py": "print('3 ms')"})
    (cli.folder / "installed").mkdir()
    shutil.copy(repo / "lib.py", cli.folder / "installed")
    (repo / "run").write_text("edited, and never read")
    # Were the checkout's copy gone, this one would do.
    place = "'.'" if build == "true" else "'none'"
    script = f"import sys; sys.path[:1] = [{place}]; sys.path.append('{cli.folder}/installed'); import lib"
    linked = f"{build}; ln -s {cli.folder}/installed link; ln {cli.folder}/installed/lib.py hard-$$"
    variables = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    result = search(cli, repo, "--build", linked, "--", "python", "-c", script, env=variables)
    assert result["verdict"] == "no_change"
    assert result["notes"] == ["Each commit ran without the uncommitted edits of run."]
    assert (cli.folder / "installed/lib.py").read_bytes() == (repo / "lib.py").read_bytes()


def test_edits_of_a_script_that_another_calls_are_not_passed_over(cli):
    repo, commits = history(cli, **{"outer.sh": "sh inner.sh", "inner.sh": "echo 1 ms"})
    (repo / "inner.sh").write_text("sh run\n")
    assert "without your uncommitted edits of inner.sh" in search(cli, repo, "--", "sh", "outer.sh", code=2)["message"]
    assert search(cli, repo, "--", "sh", "-c", "sh outer.sh # inner.sh")["culprits"] == [commits[1]]


def test_notes_in_a_summary_outlast_the_next_search(cli):
    (repo, _), logs = history(cli), cli.folder / "out"
    for note in ("first", "second", "", ""):
        search(cli, repo, "--logs", logs, "--", "sh", "run")
        with (logs / "summary.md").open("a") as summary:
            summary.write(note)
    assert [path.read_text().split()[-1] for path in sorted(logs.glob("*.edited-*"))] == ["first", "second"]
