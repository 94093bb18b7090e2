"""How many jobs GitHub allows, and how long it lets one run."""

from __future__ import annotations

import re
from collections.abc import Sequence

# The most jobs in a matrix.
MOST_SHARDS = 256
_HOSTED_MINUTES = 360
_SLIM_MINUTES = 15
_SELF_HOSTED_MINUTES = 5 * 24 * 60
_HOSTED_LABEL = re.compile(r"(ubuntu|windows|macos)-(latest|slim|\d).*", re.IGNORECASE)


def is_hosted(labels: Sequence[str]) -> bool:
    return "self-hosted" not in map(str.lower, labels) and any(map(_HOSTED_LABEL.fullmatch, labels))


def most_minutes(labels: Sequence[str]) -> int:
    if not is_hosted(labels):
        return _SELF_HOSTED_MINUTES
    return _SLIM_MINUTES if "ubuntu-slim" in labels else _HOSTED_MINUTES
