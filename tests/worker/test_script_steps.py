import pytest

from speedtrap.worker.script.steps import StepFinder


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
