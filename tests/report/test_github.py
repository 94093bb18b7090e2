"""Comments, job summaries and issues, against a GitHub on loopback."""

import time
from dataclasses import replace

import pytest
from github_server import TOKEN
from nights import Nights

from speedtrap import Status, UserError
from speedtrap.report.github import api as client
from speedtrap.report.github.posting import Destination, post_report
from speedtrap.report.model import make_report


@pytest.fixture
def waits(github, monkeypatch):
    """The clock is the only other stand-in."""
    for name, value in github.env.items():
        monkeypatch.setenv(name, value)
    slept = []
    monkeypatch.setattr(client.time, "sleep", lambda seconds: seconds > 1 and slept.append(round(seconds)))
    return slept


def post(nights):
    return list(post_report(nights.store, make_report(nights.store), Destination(comment=7)))


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and "index" not in path.name}


def test_a_rerun_updates_the_comment_and_only_a_new_serious_finding_posts_another(nights, github, waits):
    for number in range(230):
        github.add_comment(7, f"chat {number}", {"login": "bob", "type": "User"})
    nights.add(12)
    for changes in ({}, {}, {"default": 3}, {"default": 3}):
        nights.add(1, changes)
        post(nights)
        if changes:
            assert "Latency 3.0x higher" in github.comments[7][-1]["body"]
    assert [method for method, _ in github.requests if method != "GET"] == ["POST", "PATCH", "POST", "PATCH"]
    assert "night014" in github.comments[7][230]["body"]
    assert "night016" in github.comments[7][231]["body"]


def test_a_store_that_lost_its_decisions_does_not_notify_again(nights, github, waits):
    nights.add(12)
    nights.add(1, {"default": 3})
    post(nights)
    assert "Owner: @ada" in github.comments[7][0]["body"]
    for decision in (nights.store.path / "decisions").iterdir():
        decision.unlink()
    post(nights)
    assert len(github.comments[7]) == 1


def test_another_plans_finding_is_left_to_that_plan(nights, github, waits):
    nights.add(12)
    nights.add(1, {"default": 3})
    nights.add(1, plan="micro", cells=Nights(nights.store.path, ["gemv"]).cells)
    post(nights)
    assert nights.store.decisions() == []


def test_a_copy_of_our_comment_by_somebody_else_is_left_alone(nights, github, waits):
    nights.add(2)
    post(nights)
    github.comments[7][0]["user"] = {"login": "mallory", "type": "User"}
    post(nights)
    assert [method for method, _ in github.requests if method != "GET"] == ["POST", "POST"]


@pytest.mark.parametrize(
    ("faults", "expected_waits"),
    [
        ([("GET", 429, {"retry-after": 7}, False)], [7]),
        ([("POST", 403, {"retry-after": 3}, False)], [3]),
        ([("POST", 429, {}, False)] * 2, [60, 120]),
        ([("POST", 500, {}, False), ("POST", 502, {}, False)], [2]),
        ([("POST", 500, {}, True)], []),
        ([("POST", 504, {}, True), ("GET", 500, {}, False)], []),
    ],
)
def test_limits_and_server_errors_end_in_one_comment(nights, github, waits, faults, expected_waits):
    nights.add(2)
    github.faults = list(faults)
    post(nights)
    assert (len(github.comments[7]), github.faults, waits) == (1, [], expected_waits)


def test_a_spent_limit_is_waited_out_unless_that_takes_too_long(nights, github, waits):
    nights.add(2)
    for seconds in (100, 3000):
        headers = {"x-ratelimit-remaining": 0, "x-ratelimit-reset": int(time.time()) + seconds}
        github.faults.append(("POST" if seconds == 100 else "PATCH", 403, headers, False))
    post(nights)
    assert waits == [pytest.approx(100, abs=5)]
    with pytest.raises(UserError, match="Try again in 51 minutes"):
        post(nights)


@pytest.mark.parametrize(("status", "count", "message"), [(403, 1, "write access"), (422, 1, "422"), (500, 4, "later")])
def test_a_failed_post_loses_nothing(nights, github, waits, status, count, message):
    nights.add(12)
    nights.add(1, {"default": 3})
    github.faults = [("POST", status, {}, False)] * count
    with pytest.raises(UserError, match=message):
        post(nights)
    assert (github.comments, nights.store.decisions()) == ({}, [])
    nights.add(1, {"default": 3})
    post(nights)
    assert "Owner: @ada" in github.comments[7][0]["body"]


@pytest.mark.slow
def test_five_thousand_changes_make_one_comment_that_fits(cli, github):
    nights = Nights(cli.store, [f"a|b <img src=x> @octocat **{number}**" for number in range(2500)], ["default"])
    nights.add()
    nights.add(1, {"default": 3, "a|b <img src=x> @octocat **7**": (Status.CRASH, f"refused {TOKEN}")})
    summary = cli.folder / "summary.md"
    result = cli(
        "report",
        "--comment",
        7,
        "--job-summary",
        "--out",
        "r.md",
        env=github.env | {"GITHUB_STEP_SUMMARY": str(summary)},
    )
    (comment,) = github.comments[7]
    assert 20_000 < len(comment["body"]) < 65_536
    assert len(comment["body"]) < summary.stat().st_size < 1 << 20
    assert "of 4,998." in comment["body"]
    for text in (comment["body"], summary.read_text(), (cli.folder / "r.md").read_text()):
        outside_code = "".join(text.split("`")[::2])
        assert not [each for each in ("<img", "@octocat", "a|b", "**7**") if each in outside_code]
        assert TOKEN not in text
    assert TOKEN not in result.stdout + result.stderr


def test_a_refused_token_is_not_shown_and_the_report_still_is(cli, nights, github):
    nights.add(2)
    result = cli("report", "--comment", 7, env=github.env | {"GITHUB_TOKEN": "wrong"}, code=2)
    assert "401" in result.stderr
    assert "wrong" not in result.stderr
    assert "Coverage" in result.stdout


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"GITHUB_TOKEN": ""}, "GITHUB_TOKEN"),
        ({"GITHUB_REPOSITORY": "a/../b"}, "OWNER/NAME"),
        ({"GITHUB_API_URL": "ftp://127.0.0.1"}, "https"),
    ],
)
def test_a_bad_set_up_is_named(nights, github, waits, monkeypatch, variables, message):
    nights.add()
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(UserError, match=message):
        post(nights)
    assert github.requests == []


def test_a_dry_run_shows_everything_and_changes_nothing(cli, nights, github):
    nights.add(12)
    nights.add(1, {"default": 3})
    before, variables = files(cli.folder), github.env | {"GITHUB_STEP_SUMMARY": "summary.md"}
    result = cli("report", "--comment", 7, "--job-summary", "--out", "r.md", "--dry-run", env=variables)
    assert "Owner: @ada" in result.stderr
    draft = cli("findings", "file", nights.findings()[0].id, "--dry-run", env=variables).stdout
    assert "speedtrap run zoo:" in draft
    assert "| workload |" in draft
    assert (github.requests, files(cli.folder)) == ([], before)


@pytest.mark.slow
def test_an_issue_is_filed_once(cli, nights, github):
    nights.add(12)
    nights.add(1, {"default": 3})
    command = ("findings", "file", nights.findings()[0].id)
    github.faults = [("POST", 502, {}, True)]
    assert cli(*command, env=github.env).stdout == f"Filed {github.url}/issues/1\n"
    assert "Filed already" in cli(*command, env=github.env).stdout
    for decision in (cli.store / "decisions").iterdir():
        decision.unlink()
    cli(*command, env=github.env)
    (issue,) = github.issues
    assert issue["title"] == "Latency 3.0x higher in 12 workloads (default)"
    assert "Owner: @ada" in issue["body"]


def test_a_script_is_attached_only_when_asked_and_only_whole(cli, nights, github):
    nights.add(12)
    nights.add(1, {"default": 3})
    command, script = ("findings", "file", nights.findings()[0].id), cli.folder / "bug.py"
    script.write_text("import torch\n" * 1000)
    assert "import torch" not in cli(*command, "--dry-run").stdout
    assert "8,000 characters" in cli(*command, "--attach", script, env=github.env, code=2).stderr
    script.write_text("import torch\n# ``` @ada\n")
    cli(*command, "--attach", script, env=github.env)
    (issue,) = github.issues
    assert "````python\nimport torch\n# ``` @ada\n````" in issue["body"]


def test_a_finding_that_outgrows_its_acceptance_notifies_again(nights, github, waits):
    nights.add(12)
    nights.add(1, {"default": 3})
    post(nights)
    accepted = nights.findings()[0].decision("accepted", "known", "night013")
    halved = [replace(change, after=(change.before + change.after) / 2) for change in accepted.changes]
    for decision, comments in ((accepted, 1), (replace(accepted, changes=halved), 2), (None, 2)):
        if decision:
            nights.store.decide(decision)
        post(nights)
        assert len(github.comments[7]) == comments
