"""Upstream's status words, and ours."""

from __future__ import annotations

import re

from speedtrap.core.cell import Status
from speedtrap.core.errors import UserError, unknown
from speedtrap.formats.common.csv_table import keyword

# The first of each is the one that we write. Where upstream has no word, we write our own.
_WORDS = {
    Status.PASS: ("pass",),
    Status.UNCHECKED: ("pass_due_to_skip",),
    Status.WRONG: ("fail_accuracy", "not_bitwise_equivalent"),
    Status.COMPILE_ERROR: ("fail_to_run", "warmup_failed"),
    Status.CRASH: ("infra_error",),
    Status.OOM: ("OOM", "eager_1st_run_OOM", "eager_2nd_run_OOM"),
    Status.EAGER_ERROR: ("eager_fail_to_run", "model_fail_to_load", "eager_1st_run_fail", "eager_2nd_run_fail"),
    Status.NONDETERMINISTIC: ("eager_two_runs_differ", "eager_variation"),
}
_SPELLINGS = {word.lower(): (word, status) for status in Status for word in (status.value, *_WORDS.get(status, ()))}
_NUMBERED = {"fail_batch_invariance_at_": Status.WRONG, "fail_to_run_at_batch_": Status.COMPILE_ERROR}
CRASHED = "0.0000"


def word_of(status: Status) -> str:
    return _WORDS.get(status, (status.value,))[0]


def read_status(text: str) -> tuple[str, Status]:
    """The word as upstream spells it, and what it means."""
    if not (word := keyword(text)):
        raise UserError("it has no status. Fill it in, or remove the row.")
    if word in _SPELLINGS:
        return _SPELLINGS[word]
    if re.fullmatch(r"0([.,]0*)?(e.*)?", word):
        return CRASHED, Status.CRASH
    if (stem := word.rstrip("0123456789")) in _NUMBERED:
        return word, _NUMBERED[stem]
    # Upstream keeps adding words, and each one so far that is not a pass has been a failure that says so.
    if re.fullmatch(r"\w+_\w+", word) and re.search("fail|error", word):
        return word, Status.EAGER_ERROR if word.startswith("eager") else Status.CRASH
    raise unknown("status", text[:80], (word for word, _ in _SPELLINGS.values()))
