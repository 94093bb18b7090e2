"""The detector: on single series, and on thousands at once."""

import csv
import gzip
import math

import numpy as np
import pytest
from conftest import SHARED
from hypothesis import given, settings
from hypothesis import strategies as st

from speedtrap import UserError, find_changes
from speedtrap.analysis.detect.change_points import detect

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


def test_a_series_gets_the_same_steps_alone_and_among_others():
    rows = np.array([series((1, 10 + seed), (1.1, 50 - seed), seed=seed) for seed in range(40)])
    rows[::3, 5] = np.nan
    shifts = detect(rows, np.zeros(40, int), np.array([0.1])).shifts
    steps = shifts[shifts.is_step]
    assert [steps.start[steps.row == row].tolist() for row in range(40)] == [indexes(row) for row in rows]


def test_the_way_back_from_a_cluster_of_spikes_is_no_regression():
    logs = np.random.default_rng(2).normal(0, 0.01, (3000, 200))
    logs[0, 5:140:5] -= 0.8
    logs[0, 10:140:30] -= 4.3
    logs[0, 145:153] += [-4.4, -4.3, -4.3, -0.8, -0.8, -0.8, -0.8, -0.8]
    shifts = detect(np.exp(logs), np.zeros(3000, int), np.array([0.1])).shifts
    assert (shifts.is_step & (shifts.start == 153)).any()
    assert not (shifts.confirmed & (shifts.size > 0)).any()


def test_heavy_tailed_noise_in_thousands_of_series_is_seldom_confirmed_and_a_step_is_caught():
    draw = np.random.default_rng(1)
    noise = draw.uniform(0.002, 0.02, (3000, 1))
    logs = noise * draw.standard_t(2, (3000, 100))
    kinds, thresholds = np.zeros(3000, int), np.array([0.1])
    shifts = detect(np.exp(logs), kinds, thresholds).shifts
    assert len(set(shifts.start[shifts.confirmed & (shifts.size > 0)])) <= 2
    logs[:300, -3:] += 6 * np.median(np.abs(np.diff(logs[:300])), axis=1, keepdims=True) / 0.954
    shifts = detect(np.exp(logs), kinds, thresholds).shifts
    caught = set(shifts.row[shifts.suspected & (shifts.start >= 95) & (shifts.end == 100) & (shifts.size > 0)])
    assert len(caught & set(range(300))) >= 270
    assert len(caught - set(range(300))) <= 30


@pytest.mark.skipif(not HISTORY.exists(), reason="needs the shared history")
def test_the_score_on_labelled_series():
    values, labels = {}, {}
    with gzip.open(HISTORY / "series.csv.gz", "rt") as file:
        for row in csv.DictReader(file):
            values.setdefault(row["series"], []).append(float(row["value"]))
    for row in csv.DictReader((HISTORY / "labels.csv").read_text().splitlines()):
        labels.setdefault(row["series"], []).append(int(row["index"]))
    found = {name: indexes(each) for name, each in values.items()}
    # Labels are at least eight apart, so each is matched to its nearest.
    matched = sum(
        len(
            {
                min(found[name], key=lambda at: abs(at - label))
                for label in own
                if any(abs(at - label) <= 5 for at in found[name])
            }
        )
        for name, own in labels.items()
    )
    assert 2 * matched / (sum(map(len, found.values())) + sum(map(len, labels.values()))) >= 0.95
