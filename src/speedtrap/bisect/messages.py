"""A bisection's answer, in sentences."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Sequence

from speedtrap.bisect.classify import Classifier
from speedtrap.bisect.result import BisectedChange
from speedtrap.bisect.revisions.chain import Chain
from speedtrap.bisect.search.figure_noise import Figures
from speedtrap.bisect.search.locator import SearchResult
from speedtrap.bisect.search.noise_model import Answer, Contrast
from speedtrap.core.errors import UserError
from speedtrap.core.text import format_ratio
from speedtrap.envs.checkouts import short

FIGURE_ADVICE = (
    "The last line of standard output must be one number, such as 12.5 or 12.5 ms, "
    "or --figure must match one, as --figure 'mean: (\\S+ ms)' does."
)
_NOT_CLEAN = "That does not clear the revisions between them: one may have broken what a later one fixed."


def size(change: BisectedChange) -> str:
    if change.ratio is None:
        return f"{change.before} → {change.after}" if change.before else ""
    return f"{change.before} → {change.after}, {format_ratio(change.ratio, precise=True)}"


def sentence(change: BisectedChange) -> str:
    what, first, last = "fix" if change.is_fix else "culprit", short(change.suspects[0]), short(change.suspects[-1])
    if change.is_culprit:
        return f"The {what} is {first}: {size(change)}."
    if len(change.suspects) == 1:
        return f"The {what} is probably {first}, which is not yet confirmed."
    place = f"The {what} is one of {len(change.suspects):,} revisions, from {first} to {last}"
    if not change.is_narrowed:
        place = f"Nothing was ruled out. {place}"
    if change.likeliest:
        return f"{place}. The runs so far point to {_one_of(change.likeliest)}, which is not yet confirmed."
    return f"{place}: {size(change)}." if change.is_confirmed else f"{place}."


def _one_of(revisions: Sequence[str]) -> str:
    first, last = short(revisions[0]), short(revisions[-1])
    return first if len(revisions) == 1 else f"one of the {len(revisions):,} from {first} to {last}"


def changes_of_error(revisions: Sequence[str], classifier: Classifier) -> list[str]:
    """For the revisions after the last that passes, if they do not all fail in the same words."""
    failed = [(short(revision), failure) for revision in revisions if (failure := classifier.failures.get(revision))]
    changes = [
        f"The error changes between {one} and {other}: {one} {ours}, and {other} {theirs}."
        for (one, ours), (other, theirs) in itertools.pairwise(failed)
        if not ours.is_same_failure(theirs)
    ]
    return (
        [f"Passing stops at {failed[0][0]}.", *changes] if changes and revisions[0] in classifier.failures else changes
    )


def without_culprit(ends: Contrast, classifier: Classifier) -> str:
    """What the comparison of the ends showed. Raises if the ends are not fit to search between."""
    good, bad = (f"the {name} end, {short(end)}," for name, end in zip(("good", "bad"), classifier.ends, strict=True))
    if ends.answer is Answer.UNUSABLE:
        name, end = (
            (good, classifier.ends[0]) if classifier.ends[0] in classifier.unusable else (bad, classifier.ends[1])
        )
        raise UserError(f"{name} {classifier.unusable[end]}. {_advice(classifier, end)}".strip())
    first, second = map(classifier.describe, ends.values)
    if ends.answer is Answer.WORSE:
        return (
            f"The ends differ ({first}, then {second}), but fresh runs showed no step big enough to explain it. "
            "The change may be gradual, or the machine too unsteady."
        )
    if isinstance(classifier.model, Figures):
        both = f"{first} at the good end, and {second} at the bad"
        threshold = f"{math.expm1(classifier.model.threshold) * 100:.3g}%"
        if ends.answer is Answer.UNSURE:
            return f"The runs are too noisy to tell whether the ends differ by {threshold}: {both}."
        if ends.answer is Answer.BETTER:
            return f"The bad end is the better one: {both}. To find the improvement, swap --good and --bad."
        return f"The bad end is not {threshold} worse than the good: {both}. {_NOT_CLEAN}"
    if not any(ends.values[0]):
        if ends.answer is Answer.SAME and not any(ends.values[1]):
            return f"Both ends pass: the bad one {second}. {_NOT_CLEAN}"
        return f"Failures are too rare to follow: {good} {first}, and {bad} {second}."
    error = f"{good} {first}: it {classifier.failures[classifier.ends[0]]}"
    if ends.answer is Answer.BETTER:
        raise UserError(f"{error}. And {bad} {second}. To find the fix, swap --good and --bad.")
    raise UserError(f"both ends are bad: {error}. And {bad} {second}. {_advice(classifier, classifier.ends[0])}")


def _advice(classifier: Classifier, end: str) -> str:
    failure = classifier.failures.get(end)
    if end in classifier.without_figure:
        return FIGURE_ADVICE
    if failure and re.search("no such file|not found", failure.line, re.IGNORECASE):
        return "A checkout holds only committed files and the command's own scripts: name others by absolute path."
    if failure and end == classifier.ends[1]:
        return "To find where it began to fail, use --type functional."
    return "Fix that, or choose another end."


def not_narrowed(revision: str, inner: Chain, found: SearchResult, classifier: Classifier) -> str:
    ends = inner.revisions[0], inner.revisions[-1]
    if unusable := [f"{short(end)} {classifier.unusable[end]}" for end in ends if end in classifier.unusable]:
        why = unusable[0]
    elif found.ends and found.ends.answer in (Answer.SAME, Answer.BETTER):
        why = f"the change does not show between {short(ends[0])} and {short(ends[1])}"
    else:
        why = f"no step between {short(ends[0])} and {short(ends[1])} was confirmed"
    return f"{short(revision)} could not be narrowed further: {why}."
