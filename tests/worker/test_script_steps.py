import random

import pytest

from speedtrap.worker.script.messages import StepReport
from speedtrap.worker.script.steps import StepFinder
from speedtrap.worker.script.uneven_steps import period_of


@pytest.mark.parametrize(
    ("events", "last_step"),
    [
        ("aaaa", "a"),
        ("abcabcabcabc", "abc"),
        ("eddd" * 4, "eddd"),
        ("dddp" * 4, "pddd"),
        (("p" + "d" * 20) * 3, "d"),
        ("aaO" * 3, "aaO"),
        ("eeeeee" + "aO" * 3, "aO"),
        ("aOO" * 3, "OaO"),
        ("aOaOaObP" * 3, "aOaOaObP"),
        ("bP" + "aOaObP" * 3, "aOaObP"),
        ("aOaO." * 3, "aOaO."),
    ],
)
def test_where_steps_end(events, last_step):
    """Small letters are compiled calls, capitals are optimizers, and a dot is speedtrap.step()."""
    finder, ends = StepFinder(lambda: "O" in events, ignores_optimizers=False), []
    for index, event in enumerate(events):
        if event.islower():
            ends += [index] if finder.call_begins(event, event) else []
        elif finder.marked() if event == "." else finder.optimizer_stepped(event, event):
            ends.append(index + 1)
    assert events[ends[-2] : ends[-1]] == last_step


@pytest.mark.parametrize("period", [1, 2, 4, 7])
def test_a_slow_step_that_comes_regularly_is_told_from_a_busy_machine(period):
    draw = random.Random(period)

    def seconds(index):
        return draw.uniform(1, 1.2) + 5 * (period > 1 and index % period == 1) + 3 * (draw.random() < 0.05)

    assert {period_of([StepReport(seconds(index)) for index in range(64)]) for _ in range(100)} == {period}
