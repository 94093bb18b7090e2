"""What an imported run lacks: missing, or not planned."""

import json
from datetime import date, timedelta

import pytest

from speedtrap import Store
from speedtrap.analysis import absences
from speedtrap.analysis.findings.review import review
from speedtrap.dashboard.moments import verdict
from speedtrap.report.model import make_report

LATENCIES = {"bert": 10, "gpt": 20, "vit": 35, "unet": 60, "dlrm": 100, "yolo": 170}
WITHOUT_BERT = {name: latency for name, latency in LATENCIES.items() if name != "bert"}
RENAMED = WITHOUT_BERT | {"bert_base": 3}


def night(day, latencies=LATENCIES, name="", configs=("default",), **facts):
    run = {"run": f"day{day:02}{name}", "started": str(date(2026, 1, 1) + timedelta(day)), "machine": "A100"}
    cell = {"suite": "zoo", "mode": "inference", "dtype": "amp", "device": "cuda", "status": "pass"}
    return [
        run | cell | {"workload": workload, "config": config, "metrics": {"latency_ms": latency}} | facts
        for config in configs
        for workload, latency in latencies.items()
    ]


def nights_of(days, *arguments, **facts):
    return [row for day in days for row in night(day, *arguments, **facts)]


def imported(cli, rows):
    (cli.folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    cli("import", "rows.jsonl")
    return Store(cli.store)


TWO, FEW = {"configs": ("default", "trial")}, {"bert": 10, "gpt": 20}
NOT_PLANNED = {
    "a config of one night": nights_of(range(4)) + night(4, **TWO) + nights_of(range(5, 8)),
    "a config of the first night": night(0, **TWO) + nights_of(range(1, 4)),
    "a like name": nights_of(range(4)) + nights_of(range(4, 7), RENAMED),
    "like figures": nights_of(range(4)) + nights_of(range(4, 7), WITHOUT_BERT | {"encoder": 10.2}),
    "a name that a branch had first": (
        nights_of(range(4), branch="main")
        + night(3, RENAMED, "pr", branch="rename")
        + nights_of(range(4, 7), RENAMED, branch="main")
    ),
    "a renamed config": nights_of(range(4), **TWO) + nights_of(range(4, 7), configs=("default", "tried")),
    "a retired machine": nights_of(range(4)) + nights_of(range(4, 7), FEW, machine="H100"),
    "a rerun of one model": nights_of(range(4)) + night(4, {"bert": 10}) + nights_of(range(5, 7)),
    "reruns on the same day": nights_of(range(4)) + night(3, FEW, "a") + night(3, FEW, "b") + night(4),
    "a second machine": nights_of(range(6)) + nights_of(range(2, 6), FEW, "b", machine="H100"),
}


@pytest.mark.parametrize("case", NOT_PLANNED)
def test_not_planned_is_not_failed_in_any_view(cli, case):
    store = imported(cli, NOT_PLANNED[case])
    whole = review(store)
    assert whole.findings == []
    assert not absences.incomplete(whole.everything).any()
    for run in store.names():
        report = make_report(store, run, reviewed=whole)
        assert (report.findings, list(report.coverage)) == ([], ["pass"])
        assert not (report.difference and report.difference.newly_failing)


OUTAGES = {
    "one model": (nights_of([4, 5], WITHOUT_BERT), ["bert"]),
    "one model, as another is added": (nights_of([4, 5], WITHOUT_BERT | {"whisper": 500}), ["bert"]),
    "most models": (nights_of([4, 5], FEW), ["dlrm", "unet", "vit", "yolo"]),
    "all but one, twice": (nights_of([4, 5], {"bert": 10}), sorted(WITHOUT_BERT)),
    "after a rerun": (night(3, {"gpt": 20}, "b") + nights_of([4, 5], WITHOUT_BERT), ["bert"]),
}


@pytest.mark.parametrize("case", OUTAGES)
def test_an_outage_shows_in_every_view(cli, case):
    rows, lost = OUTAGES[case]
    store = imported(cli, nights_of(range(4)) + rows)
    whole, report = review(store), make_report(store)
    (finding,) = whole.findings
    assert (finding.state, finding.serious, sorted(finding.workloads)) == ("confirmed", True, lost)
    assert (report.verdict, report.coverage["missing"]) == ("incomplete", len(lost))
    assert verdict(store, whole, store.resolve("latest"))["text"].startswith("Incomplete")


def test_a_model_that_was_back_for_one_night_is_missed_again(cli):
    rows = nights_of(range(4)) + night(4, WITHOUT_BERT) + night(5) + nights_of([6, 7], WITHOUT_BERT)
    found = review(imported(cli, rows)).findings
    assert [(each.state, each.first_run) for each in found] == [("confirmed", "day06"), ("resolved", "day04")]


def test_a_whole_run_of_a_branch_does_not_hide_that_days_outage(cli):
    rows = nights_of(range(4), branch="main") + night(4, FEW, branch="main") + night(4, name="pr", branch="idea")
    (finding,) = review(imported(cli, rows)).findings
    assert (finding.first_run, sorted(finding.workloads)) == ("day04", ["dlrm", "unet", "vit", "yolo"])


def test_a_model_that_stays_away_was_removed(cli):
    whole = review(imported(cli, nights_of(range(4)) + nights_of(range(4, 13), WITHOUT_BERT)))
    (finding,) = whole.findings
    assert (finding.state, finding.resolved_run, finding.resolution) == ("resolved", "day11", "it is no longer planned")
    assert [(each.id, each.state) for each in whole.as_of("day10").findings] == [(finding.id, "confirmed")]


@pytest.mark.parametrize("kept", [2, 3])
def test_half_of_the_models_or_more_are_removed_after_seven_runs_too(cli, kept):
    whole = review(imported(cli, nights_of(range(4)) + nights_of(range(4, 13), dict([*LATENCIES.items()][:kept]))))
    assert [(each.state, each.resolved_run) for each in whole.findings] == [("resolved", "day11")]


@pytest.mark.parametrize("rerun", [["vit"], ["vit", "unet"], ["bert", "vit", "unet"]])
def test_a_rerun_of_a_part_of_an_outage_leaves_the_rest_open(cli, rerun):
    imported(cli, nights_of(range(4)) + night(4, FEW))
    (before,) = json.loads(cli("findings", "--format", "json").stdout)
    store = imported(cli, night(4, {name: LATENCIES[name] for name in rerun}, "b"))
    (after,) = review(store).findings
    assert (after.id, after.state, {*after.workloads}) == (before["id"], "confirmed", LATENCIES.keys() - {*FEW, *rerun})
    assert make_report(store, "day04").verdict in ("regressed", "incomplete")
    assert [each.state for each in review(imported(cli, night(5))).findings] == ["resolved"]


def test_what_a_retired_machine_lost_last_is_not_open_for_ever(cli):
    rows = nights_of(range(4)) + night(4, WITHOUT_BERT) + nights_of(range(5, 21), machine="H100")
    assert [each.resolution for each in review(imported(cli, rows)).findings] == ["it is no longer planned"]


@pytest.mark.parametrize("status", ["wrong", "crash"])
def test_a_night_without_accuracy_files_resolves_nothing_and_is_a_finding(cli, status):
    rows = (
        nights_of(range(4)) + nights_of(range(4, 9), WITHOUT_BERT) + nights_of(range(4, 9), {"bert": 1}, status=status)
    )
    whole = review(imported(cli, rows + night(9, status="unchecked") + night(10)))
    assert {(each.state, each.title.split(":")[0]) for each in whole.as_of("day09").findings} == {
        ("confirmed", "Stopped passing"),
        ("confirmed", "Lost the accuracy check"),
    }
    assert [(each.state, each.resolved_run) for each in whole.findings] == [("resolved", "day10")] * 2


@pytest.mark.parametrize("days_on_main", [[0], range(20), range(20, 45), [60]], ids=["one", "old", "many", "new"])
def test_runs_of_main_do_not_hide_a_history_on_another_branch(cli, days_on_main):
    rows = nights_of(range(30, 50), branch="nightly") + nights_of(
        range(50, 56), LATENCIES | {"gpt": 60}, branch="nightly"
    )
    imported(cli, rows + nights_of(days_on_main, name="m", branch="main"))
    listing = cli("findings").stdout
    assert f"1 confirmed, in 26 runs up to day55, leaving out {len(days_on_main)} run" in listing


def test_a_gate_wants_all_of_its_base_and_an_accepted_loss_is_no_longer_incomplete(cli):
    store = imported(cli, night(0, **TWO) + nights_of([1, 2]) + night(3, WITHOUT_BERT))
    assert "No result for 6 workloads (trial)" in cli("check", "day01", "--base", "day00", code=1).stdout
    cli("findings", "accept", review(store).findings[0].id, "--note", "bert was removed")
    assert make_report(store).verdict == "no new regression"
