"""`speedtrap bisect` on real repositories."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from repositories import Repo, bisect, git, invoke, linear, snapshot

PASS, FAIL = "exit 0", "echo 'AssertionError: wrong by 3.1' >&2; exit 1"
OTHER = "echo 'ImportError: no module named helper' >&2; exit 1"
FAST, SLOW = "echo warming up; echo 10 ms", "echo 15 ms"


def search(cli, scripts, *options, good=0, bad=-1, code=0, command=("sh", "run")):
    """The result, with each culprit as its number."""
    commits = linear(cli.folder / "repo", scripts)
    ends = ["--good", commits[good], "--bad", commits[bad]]
    result = bisect(cli, "--repo", "repo", *ends, *options, "--", *command, code=code)
    return result | {"culprits": [commits.index(each) for each in result["culprits"]]}


def answer(result):
    return result["verdict"], result["culprits"]


def test_a_slowdown_is_found_with_its_size_and_the_repository_is_left_alone(cli):
    commits = linear(repo := cli.folder / "repo", [FAST] * 11 + [SLOW] * 21)
    (repo / "run").write_text("uncommitted work")
    before, counter = snapshot(repo), cli.folder / "runs"
    result = bisect(cli, "--repo", repo, "--good", commits[0], "--bad", "main", "--", f"echo >> {counter}; sh run")
    assert answer(result) == ("found", [commits[11]])
    assert (result["builds"], result["runs"]) == (7, len(counter.read_text()))
    assert result["changes"][0]["ratio"] == pytest.approx(1.5, rel=0.01)
    assert snapshot(repo) == before
    logs = Path(result["logs"])
    assert "10 ms → 15 ms" in (logs / "summary.md").read_text()
    assert "warming up" in (logs / f"{commits[0][:10]}.log").read_text()
    assert not list((cli.folder / "cache/speedtrap/bisect").iterdir())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("1.50x", "1.20x", ("found", [5])),
        ("1.20x", "1.50x", ("no_change", [])),
        ("900 ms", "1.2 s", ("found", [5])),
        ("15 ms", "10 ms", ("no_change", [])),
        ("100", "130", ("found", [5])),
        ("130", "100", ("found", [5])),
        ("0", "3", ("found", [5])),
        ("100 ms", "106 ms", ("no_change", [])),
    ],
)
def test_a_unit_says_which_way_is_worse_and_for_a_bare_number_the_ends_do(cli, old, new, expected):
    assert answer(search(cli, [f"echo {old}"] * 5 + [f"echo {new}"] * 3)) == expected


@pytest.mark.slow
@pytest.mark.parametrize(("bad", "good"), [(FAIL, PASS), (SLOW, FAST)])
def test_a_good_end_that_is_newer_finds_the_fix(cli, bad, good):
    result = search(cli, [bad] * 6 + [good] * 4, good=-1, bad=0)
    assert answer(result) == ("found", [6])
    assert result["message"].startswith("The fix is")


@pytest.mark.slow
def test_each_of_several_culprits_has_its_size(cli):
    result = search(cli, [FAST] * 5 + [SLOW] * 7 + ["echo 30 ms"] * 4)
    assert answer(result) == ("found", [5, 12])
    assert [round(change["ratio"], 1) for change in result["changes"]] == [1.5, 2.0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scripts", "expected"),
    [
        ([PASS] * 3 + [OTHER] * 6 + [PASS] * 3 + [FAIL] * 4, ("found", [12])),
        ([PASS] * 3 + ["exit 2"] * 6 + [PASS] * 3 + [FAIL] * 4, ("found", [12])),
        ([PASS] * 6 + [OTHER] * 2 + [FAIL] * 8, ("range", [6, 7, 8])),
        ([PASS] * 6 + ["exit 125"] * 2 + [FAIL] * 8, ("range", [6, 7, 8])),
        ([FAST] * 6 + [OTHER, "echo done", "echo 3x"] + [FAST] * 3 + [SLOW] * 4, ("found", [12])),
    ],
)
def test_a_revision_that_says_nothing_about_the_change_is_never_blamed(cli, scripts, expected):
    assert answer(search(cli, scripts)) == expected


def raising(error):
    return f"echo '{error}' >&2; exit 1"


OLD_WORDS, NEW_WORDS = raising("Unsupported: call_method on a list"), raising("exc.Unsupported: Dynamo cannot trace it")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scripts", "ends", "expected", "told"),
    [
        ([PASS] * 2 + [OLD_WORDS] * 4 + [NEW_WORDS] * 2, {}, ("found", [2]), (2, 5, 6)),
        ([NEW_WORDS] * 2 + [OLD_WORDS] * 4 + [PASS] * 2, {"good": -1, "bad": 0}, ("found", [6]), (5, 2, 1)),
        ([PASS] * 2 + [OTHER] * 2 + [NEW_WORDS] * 2, {}, ("range", [2, 3, 4]), (2, 3, 4)),
        ([PASS] * 2 + [OLD_WORDS] * 6 + [PASS] * 2 + [NEW_WORDS] * 2, {}, ("found", [10]), ()),
    ],
)
def test_a_reworded_error_is_followed_to_where_passing_stops(cli, scripts, ends, expected, told):
    result = search(cli, scripts, **ends)
    assert answer(result) == expected
    commits = git(cli.folder / "repo", "rev-list", "--reverse", "main").split()
    said = "Passing stops at {:.10}. The error changes between {:.10} and {:.10}:"
    assert (
        " ".join(result["notes"]).startswith(said.format(*(commits[n] for n in told))) if told else not result["notes"]
    )


@pytest.mark.slow
@pytest.mark.parametrize("pattern", [r"mean=(\S+ ms)", r"mean=(\S+) (\w+)", r"(?<=mean=)\d+"])
@pytest.mark.parametrize("stream", ["1", "2"])
def test_a_pattern_finds_the_figure_anywhere_in_the_output(cli, pattern, stream):
    scripts = [f"(echo mean=99 ms; echo mean={mean} ms, sd=1 ms; echo 7) >&{stream}" for mean in (10, 15, 15)]
    assert answer(search(cli, scripts, "--figure", pattern)) == ("found", [1])


@pytest.mark.slow
@pytest.mark.parametrize("options", [("--type", "performance"), ("--figure", r"mean=(\d+)")])
def test_no_figure_is_an_error_at_once_and_never_a_pass(cli, options):
    good, bad = linear(cli.folder / "repo", ["echo done"] * 2)
    said = invoke(cli, "--repo", "repo", "--good", good, "--bad", bad, *options, "--", "sh", "run", code=2).stderr
    assert re.findall(r"\[run \d+\] \w+: ([a-z ]+)", said) == ["no figure"]
    assert "--figure must match" in said


@pytest.mark.slow
def test_each_commit_is_built_once_and_an_unbuildable_one_leaves_a_range(cli):
    build = f"git rev-parse HEAD >> {cli.folder}/builds; ! grep -q broken run && cp run built"
    result = search(cli, [FAST] * 7 + ["broken"] + [SLOW] * 8, "--build", build, command=("./built 2>&1",))
    assert answer(result) == ("range", [7, 8])
    builds = (cli.folder / "builds").read_text().split()
    assert len(builds) == len(set(builds)) == result["builds"]


@pytest.mark.slow
def test_a_flaky_failure_is_followed_to_its_commit(cli):
    flaky = f"echo >> {cli.folder}/count; [ $(($(wc -l < {cli.folder}/count) % 10 * 7 % 10)) -gt 2 ]"
    assert answer(search(cli, [PASS] * 5 + [flaky] * 7, "--type", "functional")) == ("found", [5])


@pytest.mark.slow
def test_a_timeout_means_slow_and_leaves_no_process(cli):
    hang = f"sleep 60 & echo $! >> {cli.folder}/pids; wait"
    result = search(cli, [FAST] * 2 + [hang] * 2, "--timeout", "0.4")
    assert answer(result) == ("found", [2])
    assert result["changes"][0]["after"] == "a timeout"
    assert not any(map(is_running, (cli.folder / "pids").read_text().split()))


def is_running(pid):
    try:
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.slow
@pytest.mark.parametrize("guilty", ["branch", "merge"])
def test_a_merge_is_followed_into_its_branch_unless_it_is_itself_to_blame(cli, guilty):
    repo = Repo(cli.folder / "repo")
    # The branch forks before a speed-up that the good end has, so all of it is slower than the bad end.
    fork = repo.commit({"run": "echo 40 ms"})
    good = repo.commit({"run": FAST})
    main = repo.commit({"run": FAST})
    repo.commit({"run": "echo 40 ms"}, "side", [fork])
    side = [repo.commit({"run": f"echo {60 if guilty == 'branch' else 40} ms"}, "side") for _ in range(3)]
    merge = repo.commit({"run": SLOW}, parents=[main, side[-1]])
    repo.commit({"run": SLOW})
    commits = repo.write()
    result = bisect(cli, "--repo", "repo", "--good", commits[good], "--bad", "main", "--", "sh", "run")
    assert answer(result) == ("found", [commits[side[0] if guilty == "branch" else merge]])


@pytest.mark.slow
def test_ends_on_two_branches_can_differ_by_a_fix_that_the_bad_one_lacks(cli):
    repo = Repo(cli.folder / "repo")
    fork = repo.commit({"run": FAIL})
    repo.commit({"run": FAIL})
    repo.commit({"run": FAIL}, "release", [fork])
    fix, _ = repo.commit({"run": PASS}, "release"), repo.commit({"run": PASS}, "release")
    commits = repo.write()
    result = bisect(cli, "--repo", "repo", "--good", "release", "--bad", "main", "--", "sh", "run")
    assert answer(result) == ("found", [commits[fix]])
    assert result["changes"][0]["is_fix"]


@pytest.mark.slow
@pytest.mark.parametrize("scripts", [[PASS, FAIL, PASS], [FAST, SLOW, FAST]])
def test_ends_that_agree_do_not_clear_the_inside(cli, scripts):
    result = search(cli, scripts)
    assert (*answer(result), result["builds"]) == ("no_change", [], 2)
    assert "does not clear the revisions between" in result["message"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scripts", "options", "said"),
    [
        ([OTHER, FAST, SLOW], ["--type", "performance"], "the good end, .* failed .*no module named helper"),
        ([FAIL, PASS, PASS], [], "the good end, .* fails .* swap --good and --bad"),
        ([FAIL, PASS, FAIL], [], "both ends are bad: the good end.*wrong by 3.1"),
        ([FAST, FAST, FAIL], ["--type", "performance"], "the bad end, .* use --type functional"),
        (["echo done"] * 3, ["--type", "performance"], "no figure that can be read: its last line is 'done'"),
        (["echo done"] * 3, [], "no figure that can be read"),
        ([FAST, FAST, "echo nan"], [], "the bad end, .* no figure"),
        ([FAST, FAST, SLOW], ["--build", "exit 3"], r"the good end, .* cannot be built \(exit code 3\)"),
        ([FAST, SLOW], ["--build", "echo $MY_TOKEN >&2; false"], r"cannot be built \(exit code 1: \[MY_TOKEN\]\)"),
        ([PASS, PASS, "exit 125"], [], "the bad end, .* is skipped"),
    ],
)
def test_unfit_ends_get_a_true_message_and_blame_nothing(cli, monkeypatch, scripts, options, said):
    monkeypatch.setenv("MY_TOKEN", "hunter2hunter2")
    result = search(cli, scripts, *options, code=2)
    assert answer(result) == ("inconclusive", [])
    assert re.search(said, result["message"])
    assert "inconclusive" in Path(result["logs"], "summary.md").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["--good", "v9", "--", "true"], "unknown revision 'v9'"),
        (["--good", "--all", "--", "true"], "unknown revision '--all'"),
        (["--good", "main", "--", "true"], "the same commit"),
        (["--good", "main~1", "--figure", "(", "--", "true"], "takes a regular expression"),
        (["--good", "main~1"], "the command is empty"),
        (["--good", "main~1", "--", "bash", "-c", " "], "the command is empty"),
        (["--good", "main~1", "--package", "torch", "--", "true"], "say what to search"),
        (["--good", "main~1", "--repo", "nowhere", "--", "true"], "nowhere is not a git repository"),
        (["--good", "main~1", "--threshold", "nan", "--", "true"], "not a number above 0"),
    ],
)
def test_bad_input_is_refused_before_any_build(cli, arguments, said):
    linear(cli.folder / "repo", [PASS, FAIL])
    build = ["--build", f"touch {cli.folder}/built"]
    assert said in invoke(cli, "--repo", "repo", "--bad", "main", *build, *arguments, code=2).stderr
    assert not (cli.folder / "built").exists()


def stalled_search(cli):
    """A search that is stuck in its ninth run, which comes after its ends have been compared."""
    stall = f"echo $$ >> {cli.folder}/runs; [ $(wc -l < {cli.folder}/runs) = 9 ] && sleep 60; sh run"
    commits = linear(cli.folder / "repo", [FAST] * 21 + [SLOW] * 43)
    build = f"echo >> {cli.folder}/builds"
    return commits, ["--repo", "repo", "--good", commits[0], "--bad", "main", "--build", build, "--", stall]


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.slow
@pytest.mark.parametrize("kill", [signal.SIGKILL, signal.SIGTERM])
def test_a_killed_search_leaves_a_summary_and_resumes(cli, kill):
    (commits, arguments), runs = stalled_search(cli), cli.folder / "runs"
    variables = cli.variables({"XDG_CACHE_HOME": str(cli.folder / "cache")})
    with subprocess.Popen(cli.command("bisect", *arguments), cwd=cli.folder, env=variables) as process:
        wait_until(lambda: runs.exists() and len(runs.read_text().split()) == 9)
        process.send_signal(kill)
    wait_until(lambda: not is_running(runs.read_text().split()[-1]))
    (summary,) = cli.store.glob("bisect/*/summary.md")
    assert "same command again" in summary.read_text()
    result = bisect(cli, *arguments)
    assert answer(result) == ("found", [commits[21]])
    assert result["runs"] == len(runs.read_text().split()) - 1
    assert result["builds"] == len((cli.folder / "builds").read_text())


@pytest.mark.slow
def test_a_spent_budget_gives_a_range_that_holds_the_culprit(cli):
    commits, arguments = stalled_search(cli)
    result = bisect(cli, "--budget", "3", *arguments)
    assert result["verdict"] == "range"
    assert commits[21] in result["culprits"]
    assert answer(bisect(cli, *arguments)) == ("found", [commits[21]])


def stopped_at(cli, scripts, stall):
    """What a search prints whose budget ends in the first run for which `stall` succeeds."""
    commits = linear(cli.folder / "repo", scripts)
    command = f"echo >> {cli.folder}/runs; {stall} && sleep 60; sh run"
    ends = ["--good", commits[0], "--bad", "main"]
    shown = invoke(cli, "--repo", "repo", *ends, "--budget", "3", "--logs", "out", "--", command).stdout
    return commits, " ".join(shown.split()), json.loads((cli.folder / "out/result.json").read_text())


@pytest.mark.slow
def test_a_budget_that_ruled_nothing_out_says_so_and_shows_the_figures(cli):
    commits, shown, result = stopped_at(cli, [FAST, "stall", "stall", SLOW], "grep -q stall run")
    assert "not narrowed" in shown and "narrowed to a range" not in shown
    assert f"{commits[0][:10]} 10 ms" in shown and f"{commits[3][:10]} 15 ms" in shown
    assert (result["culprits"], result["changes"][0]["likeliest"]) == (commits[1:], [])


@pytest.mark.slow
def test_a_spent_budget_names_the_likeliest_suspect(cli):
    # One pass says little of a failure that the bad end shows in half its runs.
    flaky = f"echo >> {cli.folder}/count; [ $(($(wc -l < {cli.folder}/count) % 2)) = 0 ]"
    middle = f"touch {cli.folder}/seen"
    commits, shown, result = stopped_at(cli, [PASS, middle, flaky], f"[ -e {cli.folder}/seen ]")
    assert (result["culprits"], result["changes"][0]["likeliest"]) == (commits[1:], [commits[2]])
    assert f"The runs so far point to {commits[2][:10]}" in shown
    assert [tried["revision"] for tried in result["tried"]] == commits


@pytest.mark.slow
def test_a_finished_search_is_never_answered_from_old_runs(cli):
    commits, script = linear(cli.folder / "repo", [PASS, PASS, FAIL, FAIL]), cli.folder / "check"
    arguments = ["--repo", "repo", "--good", commits[0], "--bad", "main", "--", "sh", script]
    script.write_text("sh run")
    assert bisect(cli, *arguments)["verdict"] == "found"
    script.write_text("grep -q exit run")
    assert bisect(cli, *arguments)["verdict"] == "no_change"


@pytest.mark.slow
@pytest.mark.parametrize("how", ["installed by the build", "editable", "installed from its folder"])
def test_each_commit_imports_its_own_code_and_the_users_environment_is_not_changed(cli, how):
    repo = Repo(cli.folder / "repo")
    for figure in (10, 10, 15, 15):
        repo.commit({"src/mine.py": f"print({figure}, 'ms')"})
    commits, environment = repo.write(), cli.folder / "environment"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", environment], check=True)
    (environment / "bin/tool").write_text(f"#!{environment}/bin/python\nimport mine")
    (environment / "bin/tool").chmod(0o755)
    build = ["--build", """cp src/mine.py "$(python -c 'import site; print(site.getsitepackages()[0])')" """]
    if how == "editable":
        (next(environment.glob("lib/*/site-packages")) / "mine.pth").write_text(f"{repo.folder}/src")
        build = []
    if how == "installed from its folder":
        (record := next(environment.glob("lib/*/site-packages")) / "mine-1.dist-info").mkdir()
        (record / "direct_url.json").write_text(json.dumps({"url": repo.folder.as_uri(), "dir_info": {}}))
        (record.parent / "mine.py").write_text("print('15 ms')")
        build = []
    before, path = snapshot(environment), {"PATH": f"{environment}/bin:{os.environ['PATH']}"}
    result = bisect(cli, "--repo", "repo", "--good", commits[0], "--bad", "main", *build, "--", "tool", env=path)
    assert answer(result) == ("found", [commits[2]])
    assert snapshot(environment) == before


@pytest.mark.slow
@pytest.mark.parametrize("command", ["{python} bench.py", "{python} {repo}/bench.py", "true; {python} {repo}/bench.py"])
def test_a_script_in_the_working_copy_imports_each_commits_code(cli, command):
    repo = Repo(cli.folder / "repo")
    for figure in (10, 15, 15):
        repo.commit({"mine.py": f"print({figure}, 'ms')"})
    commits = repo.write()
    (repo.folder / "bench.py").write_text("import mine")
    command, before = command.format(python=sys.executable, repo=repo.folder), snapshot(repo.folder)
    words = [command] if ";" in command else command.split()
    result = bisect(cli, "--repo", "repo", "--good", commits[0], "--bad", "main", "--", *words)
    assert answer(result) == ("found", [commits[1]])
    assert snapshot(repo.folder) == before


@pytest.mark.slow
def test_a_flaky_failure_is_followed_even_if_the_bad_end_first_prints_a_figure(cli):
    flaky = f"echo >> {cli.folder}/count; [ $(($(wc -l < {cli.folder}/count) % 3)) != 0 ] && echo 10 ms"
    assert answer(search(cli, [FAST] * 2 + [flaky] * 2)) == ("found", [2])


@pytest.mark.slow
def test_submodules_come_from_the_users_own_copies(cli):
    inner, outer = linear(cli.folder / "inner", [PASS, FAIL]), cli.folder / "repo"
    linear(outer, [PASS])
    git(outer, "submodule", "--quiet", "add", "../inner", "inner")
    for commit in (inner[0], inner[0], inner[1], inner[1]):
        git(outer / "inner", "checkout", "--quiet", commit)
        git(outer, "commit", "--quiet", "--all", "--allow-empty", "--message", "Move")
    (cli.folder / "inner").rename(cli.folder / "gone")
    result = bisect(cli, "--repo", outer, "--good", "main~3", "--bad", "main", "--", "sh", "inner/run")
    assert answer(result) == ("found", [git(outer, "rev-parse", "main~1")])


@pytest.mark.slow
def test_text_and_job_summary_hold_no_secret(cli):
    commits = linear(cli.folder / "repo", [PASS, PASS, 'echo "KeyError: $MY_TOKEN <b>" >&2; exit 1'])
    variables = {"MY_TOKEN": "hunter2hunter2", "GITHUB_STEP_SUMMARY": str(cli.folder / "step.md")}
    arguments = ["--repo", "repo", "--good", commits[0], "--bad", "main", "--logs", "out", "--job-summary"]
    shown = invoke(cli, *arguments, "--", "sh", "run", env=variables)
    assert f"{commits[2]} Commit 2" in shown.stdout
    assert "[run 1]" in shown.stderr
    written = "".join(path.read_text() for path in [*(cli.folder / "out").iterdir(), cli.folder / "step.md"])
    assert "[MY_TOKEN]" in written
    assert "hunter2" not in written + shown.stdout + shown.stderr
    assert json.loads((cli.folder / "out/result.json").read_text())["culprits"] == [commits[2]]


@pytest.mark.slow
def test_the_password_of_an_index_that_a_build_prints_is_not_kept(cli, monkeypatch):
    monkeypatch.setenv("PIP_INDEX_URL", "https://me:hunter2@hunter2@example.invalid/simple")
    build = "echo error: cannot reach $PIP_INDEX_URL; false"
    result = search(cli, [PASS, FAIL], "--build", build, code=2, command=("true", "ftp://me:hunter2@example.invalid"))
    assert "https://example.invalid/simple" in result["message"]
    assert "hunter2" not in "".join(path.read_text() for path in Path(result["logs"]).iterdir())
