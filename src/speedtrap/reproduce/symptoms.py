"""How a cell fails, so that cutting it down does not drift to another fault."""

from __future__ import annotations

import re
from dataclasses import dataclass
from enum import Enum

from speedtrap.core.cell import Outcome, Status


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

    @classmethod
    def of(cls, outcome: Outcome) -> Symptom:
        status, reason = outcome.status, outcome.reason
        if status is Status.WRONG:
            return cls(status, next(kind for kind in Wrongness if re.search(kind.value, reason)))
        if ended := re.match(r"died of signal (\d+)|exited with code (\d+)", reason):
            return cls(status, code=-int(ended[1]) if ended[1] else int(ended[2]))
        return cls(status, errors=tuple(re.findall(r"^\w+|\b[A-Z]\w*(?:Error|Exception)\b", reason)))
