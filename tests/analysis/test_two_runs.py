"""One rule says whether a value moved between two runs, wherever that is asked."""

import pytest
from dashboard_helpers import content_of
from nights import Nights

from speedtrap import Cell, Result, Status
from speedtrap.analysis.gate import is_in_band
from speedtrap.analysis.two_runs import ResultPair, RunDifference, has_moved
from speedtrap.dashboard.site_data import SiteData
from speedtrap.report.model import make_report


@pytest.mark.parametrize(
    ("before", "after", "moved"),
    [(10, 11, False), (11, 10, False), (10, 11.1, True), (11.1, 10, True), (0, 1, True), (1, 0, True), (0, 0, False)],
)
def test_the_edge_of_the_limit_is_inside_it(before, after, moved):
    assert has_moved(before, after, 0.1) is moved


@pytest.mark.parametrize("expected", [21.5, 3e10, -7])
def test_a_band_is_as_wide_below_as_above_and_holds_its_edges(expected):
    factors = [-1, 0, 0.9499, 0.95, 1, 1.05, 1.0501]
    assert [factor for factor in factors if is_in_band(expected, 0.05, expected * factor)] == [0.95, 1, 1.05]


@pytest.mark.parametrize(("factor", "moved"), [(1.03, False), (1.08, True)])
def test_two_runs_and_two_configs_agree_on_what_moved(tmp_path, factor, moved):
    nights = Nights(tmp_path, noise=0.001)
    base, run = nights.add(20), nights.add(1, {"bert cudagraphs": factor})
    worse = {change.cell.workload for change in make_report(nights.store, run, base).difference.worse}
    rows = content_of(SiteData(nights.store, live=True, private=True).script("configs-0-1").decode())["tradeoffs"]
    assert worse == {row["cell"]["workload"] for row in rows if row["moved"]} == ({"bert"} if moved else set())


@pytest.mark.parametrize(
    ("status", "metrics", "counts"),
    [("wrong", {}, (1, 0)), ("crash", {}, (1, 0)), ("not_compiled", {"latency_ms": 2}, (0, 1))],
)
def test_a_partly_compiled_cell_is_still_gated(status, metrics, counts):
    def result(status, metrics):
        cell = Cell("suite", "model", "default", "inference", "float32", "cpu")
        return Result(cell, "machine", "method", Status(status), "", "", None, metrics)

    difference = RunDifference("base", "new")
    difference.add(ResultPair(result("not_compiled", {"latency_ms": 1}), result(status, metrics)), {})
    assert (len(difference.newly_failing), len(difference.worse)) == counts


@pytest.mark.parametrize(("suite", "regressions"), [("models", 1), ("scripts", 0)])
def test_one_more_recompile_is_no_regression_in_a_script_that_may_have_got_further(suite, regressions):
    cell = Cell(suite, "model", "default", "training", "float32", "cpu")
    base, new = (
        Result(cell, "machine", "method", Status.PASS, "", "", None, {"recompiles": count}) for count in (1, 2)
    )
    difference = RunDifference("base", "new")
    difference.add(ResultPair(base, new), {})
    assert len(difference.worse) == regressions


def test_a_note_does_not_deny_a_move_that_is_small_beside_the_finding(nights):
    nights.add(20)
    nights.add(6, {"vit default": {"latency_ms": 10, "eager_latency_ms": 1.3}})
    notes = " ".join(note for finding in nights.findings() for note in finding.notes)
    assert "Both compiled" in notes and "eager did not" not in notes


def test_a_finding_below_the_limit_of_two_runs_still_says_which_side_moved(tmp_path):
    nights = Nights(tmp_path, noise=0.001)
    nights.add(20)
    nights.add(6, {"default": 1.03})
    (finding,) = nights.open()
    assert "eager did not" in finding.notes[0] and finding.notes[-1] == "The config cudagraphs did not move."
