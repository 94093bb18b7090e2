"""An id keeps its subject, and an acceptance its extent, through later nights and late imports."""

import json
import random
import shutil
from pathlib import Path

import pytest
from nights import MODELS, Nights

from speedtrap import Status, Store
from speedtrap.analysis.findings.review import remember, review

RELEASED_DECISIONS = Path(__file__).parents[1] / "stores/decisions-0.1.0"


def look(store):
    remember(store, reviewed := review(store))
    return reviewed


def accept(store, finding):
    store.decide(finding.decision("accepted", "known", store.names()[-1]))


def eventful_nights(path, seed, count=26):
    draw, nights, events = random.Random(seed), Nights(path, MODELS[:8], noise=0.015), []
    for _ in range(6):
        start = draw.randrange(6, count - 2)
        change = draw.choice([1.06, 1.15, 1.3, 3, {"peak_memory_bytes": 1.2}, (Status.WRONG, ""), (Status.MISSING,)])
        span = range(start, start + draw.choice([1, 3, 7, count, count]))
        events += [(span, who, change) for who in draw.sample([*MODELS[:8], "default"], draw.choice([1, 1, 2]))]
    for night in range(count):
        nights.add(1, {who: change for span, who, change in events if night in span})
    return nights.store


class Watcher:
    """Holds each look at the findings against all earlier ones."""

    def __init__(self):
        self.subjects, self.confirmed = {}, set()

    def check(self, findings):
        by_id = {each.id: each for each in findings}
        assert len(by_id) == len(findings)
        for each in findings:
            aspect, workloads = self.subjects.setdefault(each.id, (each.aspect, set(each.workloads)))
            assert each.aspect == aspect, each.title
            assert workloads & {*each.workloads, *(change.cell.workload for change in each.regressions)}, each.title
            assert each.resolution or each.state != "resolved"
        assert self.confirmed <= {each.id for each in findings if each.state != "suspected"}
        self.confirmed |= {each.id for each in findings if each.state == "confirmed"}


@pytest.mark.parametrize("seed", range(6))
def test_later_nights_change_no_identity_though_nothing_is_remembered(tmp_path, seed):
    whole, watcher = review(eventful_nights(tmp_path, seed)), Watcher()
    for run in whole.history.runs:
        watcher.check(whole.as_of(run.name).findings)
    assert watcher.confirmed


@pytest.mark.parametrize("seed", range(6))
def test_identity_and_acceptance_hold_in_any_order_of_import(tmp_path, seed):
    source, store, draw = eventful_nights(tmp_path / "all", seed), Store(tmp_path / "some"), random.Random(seed)
    lateness = draw.choice([4, 10, 1000])
    watcher, accepted = Watcher(), {}
    for name in sorted(source.names(), key=lambda name: int(name[-3:]) + lateness * draw.random()):
        shutil.copytree(source.folder(name), store.folder(name))
        watcher.check(findings := look(store).findings)
        for each in findings:
            if each.state == "accepted":
                for change in each.current:
                    assert change.thresholds <= 1.3 * accepted[change.cell, change.aspect] + 0.5
        if (still_open := [each for each in findings if each.is_open]) and draw.random() < 0.3:
            accept(store, chosen := draw.choice(still_open))
            for change in chosen.current:
                key = change.cell, change.aspect
                accepted[key] = max(accepted.get(key, 0), change.thresholds)
            assert review(store).finding(chosen.id).state == "accepted"
    assert watcher.confirmed
    # Nor has remembering silenced anything that the runs show.
    told = {(one.cell, one.aspect) for each in findings if each.state != "resolved" for one in each.current}
    serious = (each for each in review(source).findings if each.is_open and each.serious)
    assert {(one.cell, one.aspect) for each in serious for one in each.current if one.thresholds > 1} <= told


def test_a_late_import_moves_a_findings_start_and_keeps_its_id(cli, nights, tmp_path):
    nights.add(15)
    late = [nights.add(1, {"bert": 2}) for _ in range(4)]
    nights.add(3, {"bert": 2})
    for name in late:
        shutil.move(nights.store.folder(name), tmp_path / name)
    (before,) = json.loads(cli("findings", "--format", "json").stdout)
    for name in late:
        shutil.move(tmp_path / name, nights.store.folder(name))
    (after,) = json.loads(cli("findings", "--format", "json").stdout)
    assert (before["first_run"], after["first_run"], after["id"]) == ("night020", "night016", before["id"])
    assert len(nights.store.listings()) == 1


def test_results_that_arrive_late_resolve_their_absence(cli, nights):
    nights.add(6)
    journal = nights.store.folder("night006") / "journal-0.jsonl"
    content = journal.read_bytes()
    journal.unlink()
    (lost,) = look(nights.store).findings
    journal.write_bytes(content)
    assert "Resolved: the results that it lacked have been added" in cli("findings", "show", lost.id).stdout


def test_a_suspect_that_went_away_is_not_listed_but_still_known(nights):
    nights.add(20)
    nights.add(1, {"gpt default": 1.2})
    (suspect,) = look(nights.store).findings
    nights.add(5)
    assert (nights.findings(), review(nights.store).finding(suspect.id).state) == ([], "resolved")


def test_what_a_rerun_confirmed_stays_until_its_series_is_back(nights):
    nights.add()
    nights.add(1, {"gpt default": 1.15})
    (suspect,) = nights.findings()
    nights.store.decide(suspect.decision("confirmed", "", "night002"))
    for change, state in ((1.15, "confirmed"), (1, "resolved")):
        nights.add(8, {"gpt default": change})
        assert [(each.id, each.state) for each in nights.findings()] == [(suspect.id, state)]


def test_a_store_that_cannot_be_written_is_still_read(cli, nights):
    nights.add(8)
    nights.add(1, {"gpt": 3})
    (cli.store / "decisions").touch()
    assert "1 confirmed" in cli("findings").stdout


def test_accepting_covers_no_workload_that_shows_the_same_night_later(nights):
    for night in range(45):
        stray = 1.3 if night % 4 == 1 else 1
        nights.add(1, {"bert": 1.15, "resnet50": 1.25} if night >= 25 else {"resnet50": stray})
        if night >= 25 and not nights.store.decisions() and (found := nights.open()):
            assert found[0].workloads == ["bert"]
            accept(nights.store, found[0])
    assert [(each.state, each.workloads) for each in nights.findings()] == [
        ("confirmed", ["resnet50"]),
        ("accepted", ["bert"]),
    ]


def test_accepting_covers_no_further_step_on_the_next_night(nights):
    nights.add(20)
    nights.add(1, {"bert": 2})
    accept(nights.store, nights.open()[0])
    nights.add(8, {"bert": 4})
    assert [(each.state, each.workloads) for each in nights.open()] == [("confirmed", ["bert"])]


def test_accepting_eagers_change_covers_none_of_the_compiled_side(nights):
    nights.add(20)
    nights.add(1, {"bert": {"eager_latency_ms": 1.6}})
    accept(nights.store, nights.open()[0])
    nights.add(8, {"bert": {"eager_latency_ms": 1.6, "latency_ms": 1.6}})
    assert [(each.serious, each.title[:9]) for each in nights.open()] == [(True, "Latency +")]


@pytest.mark.parametrize(("breaks", "still_open"), [(1, []), (40, ["bert"])])
def test_accepting_a_first_graph_break_covers_no_more_of_them(nights, breaks, still_open):
    nights.add(1, {"bert": {"graph_breaks": 0}})
    nights.add(1, {"bert": {"graph_breaks": 1 / 2}})
    accept(nights.store, nights.open()[0])
    nights.add(8, {"bert": {"graph_breaks": breaks / 2}})
    assert [workload for each in nights.open() for workload in each.workloads] == still_open


def test_a_failure_that_a_rerun_confirmed_ends_only_when_its_cell_works(nights):
    nights.add(3)
    nights.add(1, {"vit": (Status.CRASH, "a flake")})
    nights.add(6)
    last = nights.add(1, {"bert default": (Status.CRASH, "SIGSEGV")})
    (suspect,) = nights.open()
    assert suspect.state == "suspected"
    nights.store.decide(suspect.decision("confirmed", "", last))
    nights.add(16, cells=[cell for cell in nights.cells if cell.workload != "bert"])
    assert review(nights.store).finding(suspect.id).state == "confirmed"
    last = nights.add()
    ended = review(nights.store).finding(suspect.id)
    assert (ended.resolved_run, ended.resolution) == (last, "it works again")


def test_what_is_left_of_an_accepted_finding_is_accepted(nights):
    nights.add(15)
    nights.add(6, {"default": 5})
    accept(nights.store, nights.open()[0])
    nights.add(4, {"gpt default": 5})
    rest, whole = nights.findings()
    assert (rest.state, rest.workloads, rest.continues, whole.state) == ("accepted", ["gpt"], whole.id, "resolved")


def nights_of_the_released_decisions(path):
    """Version 0.1.0 listed five findings in these, accepted each, and reopened the last."""
    nights, changes = Nights(path, [*MODELS, *(f"net{letter}" for letter in "abcdefghijklmnopqr")], noise=0.002), {}
    nights.add(12)
    for more in (
        {"gpt default": 1.5, "vit default": (Status.CRASH, "SIGSEGV")},
        {"bert default": 1.04, "dlrm default": {"peak_memory_bytes": 1.03}, "yolo default": {"compile_s": 1.08}},
        {"cudagraphs": 1.3},
        {"t5 default": 2},
    ):
        nights.add(7, changes := changes | more)
    return nights, changes


def test_the_decisions_of_the_first_release_keep_their_ids_and_their_meaning(tmp_path):
    nights, changes = nights_of_the_released_decisions(tmp_path)
    shutil.copytree(RELEASED_DECISIONS, tmp_path / "decisions")
    expected = {
        "8f58dfd2": ("accepted", 30),
        "34e1e0cb": ("accepted", 3),
        "e28ad8c4": ("accepted", 1),
        "a1854ebe": ("accepted", 1),
        "10b00544": ("confirmed", 1),
    }
    assert {each.id: (each.state, len(each.workloads)) for each in look(nights.store).findings} == expected
    nights.add(6, changes | {"gpt default": 3, "mixer cudagraphs": 2})
    now = {each.id: (each.state, len(each.workloads)) for each in nights.findings()}
    assert {known: now.pop(known) for known in expected} == expected
    assert {workload for known in now for workload in review(nights.store).finding(known).workloads} == {"gpt", "mixer"}
