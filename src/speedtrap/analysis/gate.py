"""Checks one result against what was expected of it."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum

from speedtrap.analysis.two_runs import has_moved
from speedtrap.core.cell import Status


class CheckVerdict(str, Enum):
    """Worst first."""

    FAILED = "failed"
    UNDECIDED = "undecided"
    FLAKY = "flaky"
    IMPROVED = "improved"
    UNLISTED = "unlisted"
    OK = "ok"


@dataclass(frozen=True)
class Judgement:
    workload: str
    subject: str
    """`status`, or a metric."""
    expected: str
    actual: str
    verdict: CheckVerdict
    note: str = ""
    dtype: str = ""
    file: str = ""


# Only numbers may be flaky. A model that stopped running is broken, whatever its reputation.
_NUMERICAL = (Status.WRONG, Status.NONDETERMINISTIC)


def severity(status: Status) -> int:
    """Of repeats, the highest counts, so that a numerical failure which may be excused never hides a crash."""
    return (status is not Status.PASS) + status.failed + (status.failed and status not in _NUMERICAL)


def judge_status(expected: Status, actual: Status, flaky: bool) -> CheckVerdict:
    if actual is Status.MISSING:
        return CheckVerdict.FAILED
    if actual is expected:
        return CheckVerdict.OK
    if actual is Status.SKIPPED:
        return CheckVerdict.OK if expected is Status.EAGER_ERROR else CheckVerdict.FAILED
    # Upstream leaves a model unchecked when its eager runs vary, and we say so.
    if expected is Status.UNCHECKED and actual is Status.NONDETERMINISTIC:
        return CheckVerdict.OK
    if actual is Status.PASS or (actual is Status.UNCHECKED and expected not in (Status.PASS, Status.WRONG)):
        return CheckVerdict.FLAKY if flaky and expected in _NUMERICAL else CheckVerdict.IMPROVED
    return CheckVerdict.FLAKY if flaky and actual in _NUMERICAL else CheckVerdict.FAILED


def judge_breaks(expected: int, actual: int, flaky: bool, expected_includes_step: bool) -> CheckVerdict:
    """`expected_includes_step`: it counts the breaks of upstream's training step too, and `actual` does not."""
    if actual > expected:
        return CheckVerdict.FLAKY if flaky else CheckVerdict.FAILED
    if expected_includes_step:
        # The step's share varies with the optimizer and the torch version, so only none at all is surely no more.
        return CheckVerdict.OK if actual == 0 else CheckVerdict.FLAKY if flaky else CheckVerdict.UNDECIDED
    return CheckVerdict.OK if actual == expected else CheckVerdict.FLAKY if flaky else CheckVerdict.IMPROVED


def is_in_band(expected: float, noise: float, actual: float) -> bool:
    # A limit is the same factor either way, and upstream's band the same distance, which is a larger factor below.
    limit = noise if abs(actual) > abs(expected) else noise / (1 - noise)
    return actual * expected >= 0 and not has_moved(abs(expected), abs(actual), limit)


def judge_value(expected: float, noise: float, actual: float, higher_is_better: bool, flaky: bool) -> CheckVerdict:
    if is_in_band(expected, noise, actual):
        return CheckVerdict.OK
    if flaky:
        return CheckVerdict.FLAKY
    return CheckVerdict.IMPROVED if (actual > expected) == higher_is_better else CheckVerdict.FAILED
