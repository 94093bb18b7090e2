"""How a cell fails, so that cutting it down does not drift to another fault."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from enum import Enum

from speedtrap.core.cell import Outcome, Status

_ERROR = re.compile(r"^\w+|\b[A-Z]\w*(?:Error|Exception)\b")
# Not the names, numbers and paths in a message, which change as the graph does.
_WORD = re.compile(r"(?<!\S)[A-Za-z]+(?=[,.:;]?(?!\S))")
# A node such as `add` may still pass for a word, so a short message tells nothing and a long one may differ in part.
_FEWEST_WORDS, _MOST_WORDS, _SHARE_OF_WORDS = 3, 12, 0.6


class Wrongness(Enum):
    """Each with the words by which the check tells of it."""

    SHARING = r"shares? memory with"
    OVERWRITTEN = r"is overwritten by the next call"
    REQUIRES_GRAD = r"\.requires_grad is"
    ABSENT_GRADIENT = r"is None, and zeros|is zeros, and None"
    DTYPE_OR_SHAPE = r"is torch\.\w+, and torch|has shape \["
    VALUES = ""


@dataclass(frozen=True)
class Symptom:
    status: Status
    wrongness: Wrongness | None = None
    errors: tuple[str, ...] = ()
    """The exceptions that the reason names, outermost first."""
    code: int | None = None
    """With which the process ended; negative for a signal."""
    words: tuple[str, ...] = field(default=(), compare=False)
    """The first of the innermost exception's message: most errors are a `RuntimeError` or an `AssertionError`."""

    @classmethod
    def of(cls, outcome: Outcome) -> Symptom:
        status, reason = outcome.status, outcome.reason
        if status is Status.WRONG:
            return cls(status, next(kind for kind in Wrongness if re.search(kind.value, reason)))
        if ended := re.match(r"died of signal (\d+)|exited with code (\d+)", reason):
            return cls(status, code=-int(ended[1]) if ended[1] else int(ended[2]))
        words = tuple(_WORD.findall(_ERROR.split(reason)[-1])[:_MOST_WORDS])
        return cls(status, errors=tuple(_ERROR.findall(reason)), words=words if len(words) >= _FEWEST_WORDS else ())

    def is_worded_in(self, text: str) -> bool:
        return sum(map(set(_WORD.findall(text)).__contains__, self.words)) >= _SHARE_OF_WORDS * len(self.words)

    def shows_in(self, outcome: Outcome) -> bool:
        return Symptom.of(outcome) == self and self.is_worded_in(outcome.reason)
