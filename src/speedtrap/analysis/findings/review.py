"""All that the analysis makes of a store, as of one run."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from speedtrap.analysis import regressions, timeline
from speedtrap.analysis.detect.change_points import Detection
from speedtrap.analysis.findings import metric_regressions
from speedtrap.analysis.findings.finding import Finding, make_findings
from speedtrap.analysis.findings.status_regressions import status_regressions
from speedtrap.core.decision import PINNED, Decision
from speedtrap.core.errors import UserError, unknown
from speedtrap.store import Store
from speedtrap.store.history import History


@dataclass
class Review:
    everything: History
    """With branch and manual runs."""
    decisions: Sequence[Decision]

    @functools.cached_property
    def history(self) -> History:
        """The main line, with the same tracks and series."""
        return self.everything.only(timeline.main_line(self.everything.runs))

    @functools.cached_property
    def detection(self) -> Detection:
        """In `history`."""
        return regressions.detect_in(self.history)

    @property
    def pinned_run(self) -> str:
        return next((each.run for each in reversed(self.decisions) if each.kind == PINNED), "")

    @functools.cached_property
    def findings(self) -> list[Finding]:
        """Most serious first."""
        history, names = self.history, [run.name for run in self.history.runs]
        if not names:
            return []
        found = [*metric_regressions.metric_regressions(history, self.detection), *status_regressions(history)]
        if self.pinned_run in names:
            from_pin = list(metric_regressions.drift_from(history, self.detection, names.index(self.pinned_run)))
            told = {(each.cell, each.metric) for each in from_pin}
            found = [*(each for each in found if not (each.is_drift and (each.cell, each.metric) in told)), *from_pin]
        return make_findings(history, found, self.decisions)

    @property
    def latest_run(self) -> str:
        return self.history.runs[-1].name if self.history.runs else ""

    def finding(self, given: str) -> Finding:
        """By its id, or the start of it."""
        if len(found := [each for each in self.findings if each.id.startswith(given.strip().lower())]) > 1:
            raise UserError(f"{len(found)} findings begin with {given!r}. Give the whole id.")
        if not found or not given.strip():
            raise unknown("finding", given, (each.id for each in self.findings), "`speedtrap findings` lists them.")
        return found[0]

    def as_of(self, run: str) -> Review:
        """With only the runs and decisions that were known before the next run."""
        names = [each.name for each in self.everything.runs]
        count = names.index(run) + 1
        later = set(names[count:])
        known = [each for each in self.decisions if each.latest_run not in later and each.run not in later]
        return self if count == len(names) else Review(self.everything.only(range(count)), known)


def review(store: Store, as_of: str | None = None) -> Review:
    whole = Review(timeline.with_absences(store.history()), store.decisions())
    return whole.as_of(store.resolve(as_of)) if as_of else whole
