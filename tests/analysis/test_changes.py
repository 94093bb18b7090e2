"""The detector: on single series, and on thousands at once."""

import importlib
import math
from pathlib import Path

import numpy as np
import pytest
from conftest import SHARED
from hypothesis import given, settings
from hypothesis import strategies as st

from speedtrap import Cell, Status, UserError, find_changes
from speedtrap.analysis.findings.metric_regressions import detect_in, metric_regressions
from speedtrap.core.cell import STATUSES
from speedtrap.store.history import History, Track
from speedtrap.store.results import RunInfo

HISTORY = SHARED / "data/history"


def series(*stretches, noise=0.01, seed=0):
    levels = np.concatenate([[level] * count for level, count in stretches])
    return levels * np.random.default_rng(seed).normal(1, noise, len(levels))


def indexes(values):
    return [change.index for change in find_changes(values)]


@pytest.mark.parametrize(
    ("stretches", "expected"),
    [
        ([(10, 80)], []),
        ([(10, 30), (11, 30)], [30]),
        ([(10, 6), (12, 6)], [6]),
        ([(10, 30), (11, 8), (12, 30)], [30, 38]),
        ([(10, 20), (13, 10), (15.5, 20)], [20, 30]),
        ([(10, 20), (20, 5), (24, 20)], [20, 25]),
        ([(10, 100), (9, 10), (10, 100)], [100, 110]),
        ([(10, 30), (30, 1), (10, 30)], []),
        ([(10, 30), (400, 4), (10, 30)], [30, 34]),
        ([(3, 20), (1, 1)], [20]),
        ([(10, 20), (10.6, 1)], []),
        ([(3, 1), (1, 1)], [1]),
    ],
)
def test_steps_are_found_and_spikes_are_not(stretches, expected):
    assert indexes(series(*stretches)) == expected


def test_a_step_after_only_five_points_is_found():
    assert indexes([10] * 5 + [12] * 5) == indexes([10.1, 9.9, 10.0, 10.1, 10.0, 12.0, 12.1, 11.9, 12.0, 12.1]) == [5]


def test_a_change_says_both_levels():
    (change,) = find_changes([2.0] * 10 + [3.0] * 10)
    assert (change.index, change.before, change.after, change.ratio) == pytest.approx((10, 2, 3, 1.5))


def test_gaps_keep_their_places_and_zeros_are_figures():
    assert indexes([None, 1.0, math.nan] * 10 + [2.0] * 10) == [30]
    assert indexes(iter([0] * 10 + [1] * 10)) == [10]
    assert indexes([-5] * 10 + [-9] * 10) == [10]
    assert indexes([]) == indexes([1]) == indexes([0] * 20) == []


@pytest.mark.parametrize("values", [["fast"], [[1, 2], [3, 4]], 7])
def test_what_is_no_series_is_refused(values):
    with pytest.raises(UserError, match="find_changes takes"):
        find_changes(values)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.lists(st.none() | st.floats(-1e100, 1e100) | st.sampled_from([1.0, 2.0, math.inf]), max_size=60))
def test_any_numbers_give_ordered_places_that_hold_a_number(values):
    with np.errstate(over="ignore"):
        found = indexes(values)
    assert found == sorted(set(found))
    assert all(values[index] is not None and math.isfinite(values[index]) for index in found)


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.integers(0, 10**6), st.floats(1e-9, 1e12))
def test_neither_the_unit_nor_the_direction_matters(seed, unit):
    values = series((1, 25), (1.08, 25), (0.9, 25), seed=seed)
    assert indexes(values) == indexes(values * unit) == indexes(1 / values)


def test_a_least_size_leaves_out_smaller_steps_and_must_be_a_share():
    values = series((100, 30), (101.5, 30), (110, 30), noise=0.001)
    assert [[change.index for change in find_changes(values, least)] for least in (0.01, 0.05)] == [[30, 60], [60]]
    with pytest.raises(UserError, match="least_size is a share"):
        find_changes(values, -1)


def history_of(values, versions=None):
    """A workload for each row of latencies."""
    runs = [RunInfo(f"{night:03}", "", "", "", "", False, "", "", "", "", {}) for night in range(values.shape[1])]
    tracks = [Track(Cell("s", f"{row:04}", "c", "", "", ""), "", "") for row in range(len(values))]
    statuses = np.full(values.shape, STATUSES.index(Status.PASS), np.int8)
    return History(runs, tracks, statuses, ["latency_ms"], np.arange(len(values))[None], values, {}, versions=versions)


def regressions(history):
    history = history if isinstance(history, History) else history_of(np.atleast_2d(history))
    return list(metric_regressions(history, detect_in(history)))


def eventful(seed, count=60, nights=90):
    """Heavy tails, gaps, steps of all sizes in both directions, and slopes."""
    draw = np.random.default_rng(seed)
    logs = draw.uniform(0.001, 0.02, (count, 1)) * draw.standard_t(3, (count, nights))
    moves = (draw.random(logs.shape) < 0.04) * draw.choice([-1, 1], logs.shape) * 10 ** draw.uniform(-2, 0, logs.shape)
    logs += moves.cumsum(axis=1) + draw.choice([0, 0, 0.003], (count, 1)) * np.arange(nights)
    return np.where(draw.random(logs.shape) < 0.1, np.nan, np.exp(logs))


def test_findings_confirm_the_steps_that_find_changes_gives():
    rows = np.array([series((1, 20 + seed), (1.04 + seed / 200, 60 - seed), seed=seed) for seed in range(40)])
    rows[::3, 5] = np.nan
    found = [(int(change.cell.workload), int(change.first_run)) for change in regressions(rows) if change.confirmed]
    assert found == [(row, index) for row in range(40) for index in indexes(rows[row])]
    assert len(found) == 40


@pytest.mark.parametrize("seed", range(3))
def test_later_nights_only_add_to_what_was_confirmed_and_no_suspect_waits_for_over_five_runs(seed):
    def told(changes, night):
        return [
            (one.cell, one.base_run, one.first_run, one.before, one.confirmed_after, one.confirmed_run)
            + ((one.resolved_run, one.closed_run) if "" < one.closed_run <= night else ())
            for one in changes
            if one.confirmed and one.confirmed_run <= night
        ]

    history, suspects = history_of(eventful(seed)), 0
    at_last = regressions(history)
    for count, run in enumerate(history.runs, 1):
        then = regressions(history.only(range(count)))
        assert told(then, "never") == told(at_last, run.name)
        for suspect in (one for one in then if not one.confirmed):
            assert np.isfinite(history.values[int(suspect.cell.workload), int(suspect.first_run) : count]).sum() < 5
            suspects += 1
    assert suspects > 20 and sum(bool(one.closed_run) for one in at_last) > 10


@pytest.mark.parametrize(
    ("stretches", "expected"),
    [
        ([(10, 30), (13, 20), (10, 20)], [("030", "050", 1.3)]),
        ([(10, 30), (13, 20), (10.7, 20)], [("030", "", 1.07)]),
        ([(10, 30), (13, 20), (17, 20), (13, 20)], [("030", "", 1.3), ("050", "070", 1.31)]),
        ([(10, 30), (13, 20), (10, 4), (13, 20)], [("030", "050", 1.3), ("054", "", 1.3)]),
        ([(10, 30), (5, 4), (10, 20)], []),
        ([(10, 30), (5, 20), (10, 20)], [("050", "", 2)]),
        ([(10, 30), (30, 3), (10.5, 20)], [("030", "033", 3), ("034", "", 1.05)]),
    ],
    ids=["undone", "in part", "the second only", "a brief recovery", "a brief gain", "a lasting gain", "a remainder"],
)
def test_a_regression_stays_open_for_as_long_as_the_series_is_worse(stretches, expected):
    found = regressions(series(*stretches, noise=0.003))
    assert [(one.first_run, one.resolved_run) for one in found] == [each[:2] for each in expected]
    assert [one.after / one.before for one in found] == pytest.approx([each[2] for each in expected], rel=0.01)


def test_slight_steps_in_a_row_are_told_as_their_sum():
    *_, last = regressions(series((100, 30), (101.2, 30), (102.4, 30), (103.6, 30), noise=0.0005))
    assert (last.is_drift, last.confirmed_after / last.before) == (True, pytest.approx(1.024, abs=0.002))
    assert last.after / last.before == pytest.approx(1.036, abs=0.002)


def test_a_slope_too_gentle_for_any_fortnight_to_show_is_found():
    found = regressions(series((1, 200)) * 1.0004 ** np.arange(200))
    assert sum(one.size for one in found) > 0.04


def test_a_large_jump_waits_where_other_series_have_had_such_spikes():
    rows = np.array([series((1, 30), (2, 1), seed=1), *(series((1, 31), seed=seed) for seed in range(2, 9))])
    assert [one.confirmed for one in regressions(rows)] == [True]
    rows[1, 10] = 0.6
    assert [one.confirmed for one in regressions(rows)] == [False]


def test_versions_of_a_workload_are_series_apart_even_if_they_take_turns():
    versions, values = np.arange(80)[None] % 2, series((1, 50), (1.2, 30))[None]
    values[:, 1::2] = 3 * series((1, 40))
    (found,) = regressions(history_of(values, versions))
    assert (found.base_run, found.first_run, found.size) == ("048", "050", pytest.approx(0.18, abs=0.02))


def test_a_workload_that_changes_every_night_needs_no_more_memory_and_shows_no_change(nights):
    for night in range(12):
        nights.add(1, {"default": 1 + night}, workload_hash=f"v{night}")
    history = nights.store.history()
    assert history.values.shape == (len(nights.cells) * len(history.metrics), 12)
    assert nights.findings() == []


def test_the_way_back_from_a_cluster_of_spikes_is_no_regression():
    logs = np.random.default_rng(2).normal(0, 0.01, (3000, 200))
    logs[0, 5:140:5] -= 0.8
    logs[0, 10:140:30] -= 4.3
    logs[0, 145:153] += [-4.4, -4.3, -4.3, -0.8, -0.8, -0.8, -0.8, -0.8]
    assert [one for one in regressions(np.exp(logs)) if one.confirmed] == []


def test_heavy_tailed_noise_in_thousands_of_series_is_seldom_confirmed_and_a_step_soon_is():
    draw = np.random.default_rng(1)
    logs = draw.uniform(0.002, 0.01, (3000, 1)) * draw.standard_t(2, (3000, 100))
    assert sum(one.confirmed for one in regressions(np.exp(logs))) <= 1
    logs[:300, -3:] += math.log(1.15)
    found = regressions(np.exp(logs))
    assert sum(one.confirmed for one in found if int(one.cell.workload) < 300) > 200
    assert sum(int(one.cell.workload) >= 300 for one in found) <= 3


@pytest.mark.skipif(not HISTORY.exists(), reason="needs the shared history")
def test_the_score_of_findings_on_labelled_series(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    benchmark = importlib.import_module("detection")
    labelled = benchmark.labelled(HISTORY)
    found = benchmark.by_findings(labelled)
    assert benchmark.f1_score(labelled, found)[2] >= 0.95
    assert np.median(benchmark.delays(labelled, found)) <= 3
