"""All that the analysis makes of a store, as of one run."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import dataclass, field

from speedtrap.analysis import absences, timeline, two_runs
from speedtrap.analysis.detect.change_points import Detection
from speedtrap.analysis.findings import metric_regressions
from speedtrap.analysis.findings.assembly import make_findings
from speedtrap.analysis.findings.code_notes import code_notes
from speedtrap.analysis.findings.finding import Finding
from speedtrap.analysis.findings.same_code import ReadOutcomes
from speedtrap.analysis.findings.status_regressions import status_regressions
from speedtrap.analysis.findings.suspects import without_idle_suspects
from speedtrap.core.errors import UserError, unknown
from speedtrap.store import Store
from speedtrap.store.decision import LISTED, PINNED, Decision
from speedtrap.store.history import Floats, History

_KEPT_REVIEWS = 2


@dataclass
class Review:
    everything: History
    """With branch and manual runs."""
    decisions: Sequence[Decision]
    read_outcomes: ReadOutcomes | None = None
    """For what only the runs' own files hold."""
    _recent: dict[str, Review] = field(default_factory=dict, repr=False)
    """The last few that `as_of` made, by run. They all share it, since a report needs two runs in a row."""

    @functools.cached_property
    def history(self) -> History:
        """The main line, with the same tracks and series."""
        return self.everything.only(timeline.main_line(self.everything.runs))

    @functools.cached_property
    def detection(self) -> Detection:
        """In `history`."""
        return metric_regressions.detect_in(self.history)

    @functools.cached_property
    def limits(self) -> Floats:
        """By series: how far two single runs may differ without having moved."""
        return two_runs.limits(self.history, self.detection)

    @functools.cached_property
    def _findings_and_past_suspects(self) -> tuple[list[Finding], list[Finding]]:
        history, names = self.history, [run.name for run in self.history.runs]
        if not names:
            return [], []
        found = [*metric_regressions.metric_regressions(history, self.detection), *status_regressions(history)]
        pinned = next((decision.run for decision in reversed(self.decisions) if decision.kind == PINNED), "")
        if pinned in names:
            from_pin = list(metric_regressions.drift_from(history, self.detection, names.index(pinned)))
            told = {(change.cell, change.metric) for change in from_pin}
            found = [change for change in found if not (change.is_drift and (change.cell, change.metric) in told)]
            found += from_pin
        findings, past = make_findings(
            history, self.limits, without_idle_suspects(history, found), self.decisions, self.read_outcomes
        )
        if self.read_outcomes:
            for finding in (finding for finding in findings if finding.is_open):
                finding.notes += code_notes(finding, self.read_outcomes)
        return findings, past

    @property
    def findings(self) -> list[Finding]:
        """Most serious first."""
        return self._findings_and_past_suspects[0]

    @property
    def latest_run(self) -> str:
        return self.history.runs[-1].name if self.history.runs else ""

    def finding(self, given: str) -> Finding:
        """By its id, or the start of it."""
        known = [*self.findings, *self._findings_and_past_suspects[1]]
        if len(found := [finding for finding in known if finding.id.startswith(given.strip().lower())]) > 1:
            raise UserError(f"{len(found)} findings begin with {given!r}. Give the whole id.")
        if not found or not given.strip():
            ids = [finding.id for finding in self.findings]
            raise unknown("finding", given, ids, "`speedtrap findings` lists them.")
        return found[0]

    def as_of(self, run: str) -> Review:
        """With only the runs and decisions that were known before the next run."""
        names = [info.name for info in self.everything.runs]
        if (count := names.index(run) + 1) == len(names):
            return self
        if not (found := self._recent.pop(run, None)):
            later = set(names[count:])
            known = [each for each in self.decisions if later.isdisjoint((each.run, each.latest_run))]
            found = Review(self.everything.only(range(count)), known, self.read_outcomes, self._recent)
        self._recent[run] = found
        for old in list(self._recent)[:-_KEPT_REVIEWS]:
            self._recent.pop(old, None)
        return found


def review(store: Store, as_of: str | None = None) -> Review:
    decisions = sorted([*store.listings(), *store.decisions()], key=lambda decision: decision.time)
    whole = Review(absences.with_absences(store.history()), decisions, store.outcomes_of)
    return whole.as_of(store.resolve(as_of)) if as_of else whole


def remember(store: Store, shown: Review) -> None:
    """Records the findings that are new or newly confirmed. A store that cannot be written is still read."""
    known = {(part.finding, part.details["confirmed"]) for decision in shown.decisions for part in decision.parts}
    news = []
    for finding in (finding for finding in shown.findings if finding.regressions):
        is_sure = any(change.confirmed for change in finding.regressions)
        if known.isdisjoint([(finding.id, is_sure), (finding.id, True)]):
            news.append(finding.decision(LISTED, "", shown.latest_run, confirmed=is_sure))
    if news:
        with contextlib.suppress(OSError):
            store.decide(Decision(LISTED, "", shown.latest_run, latest_run=shown.latest_run, parts=news))
