"""What becomes of a finding whose cell relapses, drifts on, comes and goes, or is edited."""

import pytest
from nights import Nights

from speedtrap import Status
from speedtrap.analysis.findings.review import remember, review


@pytest.fixture
def nights(tmp_path):
    return Nights(tmp_path, configs=["default"], noise=0.005)


def look(nights):
    remember(nights.store, reviewed := review(nights.store))
    return reviewed.findings


def accept(nights):
    (finding,) = look(nights)
    nights.store.decide(finding.decision("accepted", "known", f"night{nights.count:03}"))
    return finding


def memory(factor):
    return {"vit": {"peak_memory_bytes": factor}}


@pytest.mark.parametrize("fixed_for", [3, 6, 12])
@pytest.mark.parametrize("accepted_at", [1.6, 1.1])
def test_a_relapse_after_a_partial_fix_is_a_new_finding_and_leaves_the_old_as_it_was(nights, fixed_for, accepted_at):
    nights.add(10)
    for factor, count in ((1.6, 9), (1.1, fixed_for)):
        nights.add(count, memory(factor))
        if factor == accepted_at:
            old = accept(nights)
    nights.add(5, memory(1.5))
    new, kept = look(nights)
    assert (new.state, new.title[:11], new.first_run) == ("confirmed", "Memory +36%", f"night{20 + fixed_for:03}")
    assert (kept.id, kept.state, kept.title[:11]) == (old.id, "accepted", "Memory +10%")


def test_one_better_night_is_no_fix(nights):
    nights.add(10)
    nights.add(9, memory(1.6))
    accept(nights)
    nights.add(1, memory(1.1))
    nights.add(5, memory(1.6))
    assert [(each.state, each.title[:11]) for each in look(nights)] == [("accepted", "Memory +60%")]


@pytest.mark.parametrize("before", [2, 3, 4])
@pytest.mark.parametrize("change", [{"vit": 1.2}, memory(1.2)], ids=["latency", "memory"])
def test_a_lasting_step_after_the_first_few_runs_is_confirmed(nights, before, change):
    nights.add(before)
    first = nights.add(1, change)
    for count in (4, 15):
        nights.add(count, change)
        assert [(each.state, each.first_run) for each in nights.findings()] == [("confirmed", first)]


def test_one_night_of_another_version_resolves_nothing_and_three_do(nights):
    nights.add(12)
    nights.add(4, {"vit": 1.4})
    for count, version, state in ((1, "v2", "confirmed"), (1, "v1", "confirmed"), (3, "v2", "resolved")):
        nights.add(count, {"vit": 1.4}, workload_hash=version)
        (finding,) = look(nights)
        assert finding.state == state
    assert (finding.resolved_run, finding.resolution) == ("night019", "the workload was edited")


def test_a_slope_after_an_accepted_step_is_one_new_finding(nights):
    nights.add(12)
    nights.add(7, {"t5": 1.15})
    accept(nights)
    for night in range(1, 16):
        nights.add(1, {"t5": 1.15 * 1.01**night})
    assert [(each.state, each.trait) for each in look(nights)] == [("confirmed", "drift"), ("accepted", "family")]


def test_a_gentle_slope_is_one_finding_that_says_why_it_is_open_again(nights):
    for night in range(60):
        nights.add(1, memory(1.002**night))
        if night == 20:
            accepted = accept(nights)
    (finding,) = look(nights)
    assert (finding.id, finding.state) == (accepted.id, "confirmed")
    assert finding.notes[0].endswith(f"Accepted: {accepted.title}. Now: {finding.title.partition(': ')[2]}.")


WRONG = {"bert": (Status.WRONG, "")}


@pytest.mark.parametrize("pattern", ["x.", "xxx.", "x..xx."])
def test_a_wrong_answer_that_comes_and_goes_is_one_finding_until_five_passes(nights, pattern):
    nights.add(15)
    for night, mark in enumerate((pattern * 9)[:18].rstrip(".")):
        nights.add(1, WRONG if mark == "x" else {})
        (finding,) = look(nights)
        assert finding.state == "confirmed" or night < pattern.index(".") + 2
    assert (finding.first_run, finding.title) == ("night016", "Intermittent: bert (default), at times wrong")
    for count, state in ((4, "confirmed"), (1, "resolved")):
        nights.add(count)
        assert [(each.id, each.state) for each in look(nights)] == [(finding.id, state)]


def test_a_failure_that_comes_back_is_accepted_only_if_that_was_known(nights):
    nights.add(15)
    nights.add(3, WRONG)
    for state in ("confirmed", "accepted"):
        accept(nights)
        nights.add()
        nights.add(1, WRONG)
        assert [each.state for each in look(nights)] == [state]
