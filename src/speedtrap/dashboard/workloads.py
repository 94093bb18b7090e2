"""A workload's file: its lines, what its compiles recorded night by night, and how to bisect each."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from speedtrap.analysis.explanation.causes import recorded
from speedtrap.analysis.findings.review import Review
from speedtrap.bisect.bisection import DEFAULT_THRESHOLD_PERCENT
from speedtrap.core.cell import Cell, Outcome
from speedtrap.core.groups import distinct
from speedtrap.dashboard import details
from speedtrap.dashboard.lines import Json, Lines
from speedtrap.store import Store


class _Compile(NamedTuple):
    code_hash: str
    phases_s: dict[str, float]

    @classmethod
    def of(cls, outcome: Outcome) -> _Compile:
        return cls(outcome.code_hash, recorded(outcome).phases_s if outcome.ran else {})


def _code_changes(compiles: Mapping[int, _Compile], main_line: Collection[int]) -> list[int]:
    """The runs whose generated code is not that of the main line before them."""
    changed, last = [], ""
    for run, one in compiles.items():
        if last and one.code_hash not in ("", last):
            changed.append(run)
        last = (one.code_hash if run in main_line else "") or last
    return changed


def _phases(compiles: Mapping[int, _Compile]) -> list[Json]:
    timed = {run: one.phases_s for run, one in compiles.items() if one.phases_s}
    return [
        {"label": name, "runs": list(timed), "values": np.array([times.get(name, 0.0) for times in timed.values()])}
        for name in distinct(itertools.chain.from_iterable(timed.values()))
    ]


class WorkloadFiles:
    def __init__(self, store: Store, review: Review, lines: Lines, runs: Sequence[int], live: bool, private: bool):
        """`runs`: the measured ones whose diagnostics are read."""
        self._store, self._review, self._lines, self._runs, self._private = store, review, lines, runs, private
        self._history, self._main_line = review.everything, set(lines.main_line.tolist())
        self._heading = functools.lru_cache(maxsize=16)(store.heading)
        # An export needs every workload's, and so reads each run once.
        every = functools.cache(lambda: self._read(range(len(self._history.tracks))))
        self._compiles: Callable[[Sequence[int]], dict[int, dict[Cell, _Compile]]] = (
            self._read if live else lambda _: every()
        )

    def _read(self, tracks: Sequence[int]) -> dict[int, dict[Cell, _Compile]]:
        history = self._history
        cells, planned = {history.tracks[number].cell for number in tracks}, history.planned[list(tracks)]
        runs = (run for run in self._runs if planned[:, run].any())
        read = ((run, self._store.outcomes_of(history.runs[run].name, cells)) for run in runs)
        return {run: {cell: _Compile.of(outcome) for cell, outcome in outcomes.items()} for run, outcomes in read}

    def _threshold(self, track: int, metric: str) -> str | None:
        """For `bisect`, where a change under its usual one counts."""
        least = 100 * self._review.limits.item(self._history.row(track, metric))
        return f"{least:.2g}" if least < DEFAULT_THRESHOLD_PERCENT else None

    def of(self, tracks: Sequence[int]) -> list[Json]:
        compiles = self._compiles(tracks)

        def whole(track: int, line: Json) -> Json:
            cell, last = self._history.tracks[track].cell, self._history.runs[line["runs"][-1]]
            own = {run: compiles[run][cell] for run in line["runs"].tolist() if cell in compiles.get(run, ())}
            bisection = None if last.imported else details.bisection(self._heading(last.name), cell, self._private)
            return line | {
                "series": [each | {"threshold": self._threshold(track, each["metric"])} for each in line["series"]],
                "code_changes": _code_changes(own, self._main_line),
                "phases": _phases(own),
                "bisection": bisection,
            }

        return [whole(track, line) for track in tracks for line in self._lines.of_tracks([track])]
