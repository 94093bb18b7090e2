"""The search alone, on seeded histories, and the reading of a run's output."""

import runpy
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from speedtrap.bisect.subjects.readings import Quantity, TrialResult, read_figure
from speedtrap.envs.commands import read_error

_MODULE = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "bisect_scenarios.py"))
History, SCENARIOS = _MODULE["History"], _MODULE["STANDARD"] | _MODULE["FURTHER"]
WITH_CODE = _MODULE["WITH_CODE"]


@pytest.mark.parametrize("name", SCENARIOS)
def test_noise_leads_to_no_wrong_blame(name):
    histories = [History(SCENARIOS[name], seed) for seed in range(15)]
    grades = Counter(history.grade(history.search()) for history in histories)
    assert grades["wrong"] == 0
    assert grades["right"] >= 13


@pytest.mark.parametrize(
    "name", ["typical", "no change", "10% unbuildable", "a reverted slowdown", "two speeds, no change", *WITH_CODE]
)
def test_neither_pairs_nor_changes_of_the_code_lead_to_a_wrong_blame(name):
    histories = [History((SCENARIOS | WITH_CODE)[name], seed) for seed in range(10)]
    grades = Counter(history.grade(history.search(as_workload=True)) for history in histories)
    assert grades["wrong"] == 0
    assert grades["right"] >= 9


def test_where_the_code_changes_only_the_ends_the_culprit_and_its_parent_are_timed():
    history, timed = History(WITH_CODE["the step changes the code"], 1), set()
    history.run = lambda commit: timed.add(commit) or 1 + 0.15 * (commit >= history.culprits[0])
    assert history.grade(history.search(as_workload=True)) == "right"
    assert timed == {0, history.culprits[0] - 1, history.culprits[0], history.commits - 1}


def test_a_hard_search_is_cheap_and_dear_builds_are_spared_by_reruns():
    def cost(runs_a_build):
        histories = [History(SCENARIOS["hard"], seed) for seed in range(60)]
        for history in histories:
            history.build_cost = lambda: runs_a_build
            history.search()
        return sum(len(history.built) for history in histories) / 60, sum(history.runs for history in histories) / 60

    (builds, runs), (fewer_builds, more_runs) = cost(1), cost(1000)
    assert fewer_builds < builds < 12
    assert runs < min(more_runs, 80)


@pytest.mark.parametrize("commits", [2, 3, 1_000_000])
def test_a_chain_of_any_length(commits):
    history = History(SCENARIOS["quiet"], 1, 256)
    history.commits, history.culprits = commits, [commits // 2]
    assert history.grade(history.search()) == "right"


def test_wherever_the_budget_ends_the_range_holds_the_culprit():
    class Hurried(History):
        def run(self, commit):
            if self.runs == most_runs:
                raise TimeoutError
            return super().run(commit)

    widths = set()
    for most_runs in range(60):
        history = Hurried(SCENARIOS["typical"], most_runs)
        suspects = history.search()
        assert history.grade(suspects) != "wrong"
        widths |= set(map(len, suspects))
    assert len(widths) > 3


@pytest.mark.parametrize(
    ("line", "figure"),
    [
        ("1.342x", Quantity(1.342, "x", -1)),
        ("1.5 s", Quantity(1500, "ms", 1)),
        ("3 ms/iter", Quantity(3, "ms", 1)),
        ("250µs", Quantity(0.25, "ms", 1)),
        ("p50 latency: 1,234.5 ms", Quantity(1234.5, "ms", 1)),
        ("2 GB/s", Quantity(2e9, "B/s", -1)),
        ("30 tokens/s", Quantity(30, "tokens/s", -1)),
        ("2 KiB", Quantity(2048, "B", 1)),
        ("-1e-3", Quantity(-0.001)),
        *((line, None) for line in ["", "nan", "inf", "1e999", "12:30", "1,5 ms", "3 of 4", "2.7.1", "Error: 7"]),
    ],
)
def test_figures(line, figure):
    assert read_figure(line) == figure


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.text("0123456789.,e-+:= xms/٣\n"), st.floats(-1e100, 1e100))
def test_any_line_is_read_or_refused(line, number):
    assert str(read_figure(line))
    assert read_error(line, line) in line
    assert read_figure(repr(number)) == Quantity(number)


def test_one_error_is_known_again_whatever_its_numbers_and_paths():
    def failure(error):
        return TrialResult("failed", kind="exit code 1", line=read_error("", f"Traceback:\n{error}\n\nSet VERBOSE=1"))

    first = failure("AssertionError: off by 3.14 at 0x7f3a in /tmp/abc/kernel.so")
    assert first.is_same_failure(failure("AssertionError: off by 2 at 0x55aa in /tmp/xyz/other.so"))
    assert not first.is_same_failure(failure("AssertionError: the device is not supported"))
    assert not first.is_same_failure(failure("ImportError: no module named triton"))
