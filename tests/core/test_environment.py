from dataclasses import astuple, replace

import pytest
from nights import Nights

from speedtrap.core.environment import Environment, Machine, Project, diff
from speedtrap.core.run import Plan, Run, first_mismatch
from speedtrap.core.text import format_ratio
from speedtrap.report.advice import Adviser

BASE = Environment(Machine(host="one", cpu="Xeon"), torch_version="2.9", packages={"torch": "2.9", "numpy": "1"})


def test_changes_come_with_their_kind_and_in_order():
    new = Environment(
        Machine(host="two", cpu="Xeon"),
        torch_version="2.10",
        packages={"torch": "2.10", "numpy": "2", "hostlist": "1"},
        variables={"OMP_PLACES": ""},
    )
    changes = diff(BASE, new, (Project(commit="a"), Project(commit="b", dirty=True)))
    assert [astuple(change) for change in changes] == [
        ("torch", "torch", "2.9", "2.10"),
        ("project", "project commit", "a", "b"),
        ("uncommitted", "uncommitted changes", "", "some"),
        ("host", "host", "one", "two"),
        ("package", "hostlist", "", "1"),
        ("package", "numpy", "1", "2"),
        ("variable", "OMP_PLACES", "", '""'),
    ]
    assert [change.label for change in changes if change.is_private] == ["host", "$OMP_PLACES"]
    assert [change.name for change in changes if change.can_bisect] == ["torch", "project commit", "numpy"]


def test_what_an_imported_run_does_not_record_is_no_change():
    assert [change.name for change in diff(BASE, Environment(torch_version="2.10"))] == ["torch"]


def test_the_hash_changes_with_everything_but_torch():
    upgraded = replace(BASE, torch_version="2.10", packages={"torch": "2.10", "numpy": "1"})
    assert upgraded.hash_without_torch() == BASE.hash_without_torch()
    assert replace(BASE, variables={"CXX": "clang++"}).hash_without_torch() != BASE.hash_without_torch()


@pytest.mark.parametrize(("shards", "expected"), [(0, ""), (2, "scipy changed from none to 1")])
def test_a_package_may_be_added_before_a_resume_but_not_between_shards(shards, expected):
    first = Run("a", "", Plan([], shard_count=shards), BASE)
    elsewhere = replace(BASE, machine=Machine(host="two", cpu="Xeon"), packages=BASE.packages | {"scipy": "1"})
    assert first_mismatch(first, replace(first, environment=elsewhere)) == expected


@pytest.mark.parametrize(("before", "command"), [({}, "show"), ({"flash-attn": "2.6"}, "bisect")])
def test_bisecting_is_advised_only_where_revisions_lie_between_the_runs(tmp_path, monkeypatch, before, command):
    nights = Nights(tmp_path)
    nights.add(12, packages={"triton": "3.0", **before}, project=Project())
    nights.add(4, {"bert": 1.5}, packages={"triton": "3.0", "flash-attn": "2.7"}, project=Project())
    heading = nights.store.heading

    def with_one_torch(name):
        run = heading(name)
        return replace(run, environment=replace(run.environment, torch_commit="c0ffee"))

    monkeypatch.setattr(nights.store, "heading", with_one_torch)
    advice = Adviser(nights.store, nights.store.runs()).advise(nights.open()[0])
    assert [change.what for change in advice.altered] == ["flash-attn"]
    assert advice.next_command.split()[1] == command


@pytest.mark.parametrize(
    ("ratio", "plain", "precise"),
    [
        (0.99999, "+0.0%", "+0.0%"),
        (1.034, "+3.4%", "+3.4%"),
        (0.877, "-12%", "-12.3%"),
        (2.5, "2.5x higher", "2.50x higher"),
        (0.04, "25x lower", "25.00x lower"),
        (0, "-100%", "-100.0%"),
    ],
)
def test_a_ratio_reads_as_a_percentage_then_as_a_factor(ratio, plain, precise):
    assert (format_ratio(ratio), format_ratio(ratio, precise=True)) == (plain, precise)
