"""Putting back the compiler defaults that an upgrade changed."""

import json
import shlex

import pytest
from conftest import PYTHON_UNDER_TEST

from speedtrap.compare.defaults import search
from speedtrap.compare.results import Effect

NAMES = list("abcdefghijklmnop")
MODEL = """
import speedtrap, torch

@speedtrap.workload
def scaled():
    return speedtrap.Workload(lambda x: x.sin() * x.argmax().item(), torch.randn(8))
"""


def searched(needed, fails=""):
    trials = []

    def trial(names, _):
        trials.append(names)
        if set(fails) & set(names):
            return Effect.FAILS
        return Effect.UNDOES if any(set(together) <= set(names) for together in needed) else Effect.NONE

    return *search([NAMES], trial), len(trials)


@pytest.mark.parametrize("culprit", NAMES)
def test_halving_finds_one_among_sixteen_in_ten_trials(culprit):
    effects, undoing, trials = searched([culprit])
    assert effects == dict.fromkeys(NAMES, Effect.NONE) | {culprit: Effect.UNDOES}
    assert (undoing, trials) == ([[culprit]], 10)


def test_one_trial_clears_them_all():
    assert searched([]) == (dict.fromkeys(NAMES, Effect.NONE), [], 1)


def test_each_of_several_is_named_and_so_are_two_that_only_work_together():
    assert searched(["c", "k", "op"])[1] == [["c"], ["k"], ["o", "p"]]


def test_an_old_value_that_fails_hides_no_other():
    effects, undoing, _ = searched(["c"], fails="d")
    assert (undoing, [name for name in NAMES if effects[name] is Effect.FAILS]) == ([["c"]], ["d"])


@pytest.mark.parametrize("closer_look", [Effect.NONE, Effect.UNDECIDED])
def test_nothing_is_named_on_one_lucky_pair(closer_look):
    effects, undoing = search([["a", "b"]], lambda _, make_sure: closer_look if make_sure else Effect.UNDOES)
    assert (set(effects.values()), undoing) == ({closer_look}, [])


@pytest.mark.compiles
def test_a_flipped_default_is_named(cli):
    """torch takes this default from a variable, which only the base's Python has."""
    (cli.folder / "models.py").write_text(MODEL)
    python = shlex.quote(str(PYTHON_UNDER_TEST))
    (base := cli.folder / "python").write_text(f'#!/bin/sh\nTORCHDYNAMO_CAPTURE_SCALAR_OUTPUTS=1 exec {python} "$@"')
    base.chmod(0o755)
    options = ("--config=eager", "--device=cpu", "--threads=1", "--tolerance=10000", "--format=json")
    shown = cli("compare", "models.py", "--base", base, "--new", PYTHON_UNDER_TEST, *options, code=1)
    [cell] = json.loads(shown.stdout)["cells"]
    assert cell["reason"] == "it has 1 new graph break"
    assert cell["defaults_tried"] == {
        "effects": {"dynamo.capture_scalar_outputs": "undoes it"},
        "undone_by": [{"settings": {"dynamo.capture_scalar_outputs": "True"}, "ratio": None}],
    }
