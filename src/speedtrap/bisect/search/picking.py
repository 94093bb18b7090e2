"""Which revision to build next, when some cannot be built."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

# A stretch with this many unusable revisions, both its edges among them, is taken to be unusable throughout.
_ENOUGH_SKIPS = 8


def next_inside(span: range, low: int, high: int, measured: Collection[int], unusable: Collection[int]) -> int | None:
    """The place between these two to try next: a built one, else one near the middle and far from failed builds."""
    inside, middle = span[low + 1 : high], (low + high) // 2
    skipped = [span.index(revision) for revision in unusable if revision in inside]
    if built := [span.index(revision) for revision in {*measured} - {*unusable} if revision in inside]:
        return min(built, key=lambda place: (abs(place - middle), place))
    if not skipped:
        return middle if inside else None
    if len(skipped) == len(inside) or (len(skipped) >= _ENOUGH_SKIPS and {low + 1, high - 1} <= set(skipped)):
        return None
    if len(skipped) >= _ENOUGH_SKIPS // 2:
        # Probably one broken stretch: find its edges.
        edge, end = max((min(skipped), low), (max(skipped), high), key=lambda pair: abs(pair[0] - pair[1]))
        if abs(edge - end) > 1:
            return (edge + end) // 2
    places = np.arange(low + 1, high)
    distance = np.abs(places[:, None] - np.array(skipped)).min(axis=1)
    worth = (places - low) * (high - places) * distance / (distance + len(skipped) ** 2)
    return int(places[worth.argmax()])
