"""What the store remembers of findings, matched with the regressions that its runs show now.

A late import changes what was known on every later night. These records are what keeps ids, confirmations and
acceptances through that.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from speedtrap.analysis.findings.finding import CELLS_NAMED
from speedtrap.analysis.findings.grouping import Calendar, kind_of
from speedtrap.analysis.findings.metric_regressions import RECOVERED, end_if_edited
from speedtrap.analysis.findings.status_regressions import WORKS_AGAIN
from speedtrap.analysis.regressions import Regression, in_thresholds, size_between
from speedtrap.core.cell import STATUSES, Cell, Status
from speedtrap.core.groups import grouped
from speedtrap.core.metrics import ASPECTS, OTHER, STATUS, describe
from speedtrap.store import decision as kinds
from speedtrap.store.decision import Decision, KnownChange
from speedtrap.store.history import History

REFUTED = "a rerun did not show it"
_NEAR_RUNS = 2
_POINTS_OF_A_LEVEL = 3
# What was accepted may grow by this share, or by this many thresholds if that is more.
_GROWTH, _LEAST_GROWTH = 0.3, 0.5


def _is_within(change: Regression, accepted: float) -> bool:
    return change.thresholds <= accepted + max(_LEAST_GROWTH, _GROWTH * accepted)


def _is_graver(change: Regression, known: KnownChange) -> bool:
    """Where sizes cannot tell: a wrong answer is graver than an error, and a count that left zero has no ratio."""
    if change.aspect is STATUS:
        return change.after == Status.WRONG != known.after
    return known.before == 0 and float(change.after) > (1 + _GROWTH) * float(known.after)


def _accepted_size(record: Decision, change: Regression, known: KnownChange | None) -> float:
    """In thresholds. A decision that names only cells has one size, for its own aspect, and allows a whole one more."""
    if known:
        return in_thresholds(size_between(known.before, known.after), change.aspect)
    size = float(record.details.get("thresholds", math.inf)) if change.aspect.name == record.aspect else math.inf
    return size + 1 - _LEAST_GROWTH


class Records:
    """Regressions are told apart by `id`, since two may be equal."""

    def __init__(
        self,
        history: History,
        calendar: Calendar,
        regressions: Iterable[Regression],
        decisions: Sequence[Decision],
    ) -> None:
        self._history, self._calendar, self._order = history, calendar, calendar.order
        self.regressions = list(regressions)
        """With those that were confirmed once, and that no run has since shown to be over."""
        records = [part for decision in decisions for part in (decision, *decision.parts) if part.finding]
        self.by_id = grouped(records, lambda record: record.finding)
        self.owner: dict[int, str] = {}
        """By regression: the finding that it was last known under."""
        self.once_in: dict[int, list[str]] = {}
        """By regression: every finding that it was known under, suspects too."""
        self._verdicts: dict[tuple[Cell, str], list[tuple[Decision, Regression, float]]] = {}
        self._graver: set[tuple[int, str]] = set()
        """Each regression that is graver than a decision knew, with that decision's time."""
        self._by_cell = grouped(self.regressions if records else (), lambda change: change.cell)
        for record in records:
            for change, known in self._matches(record) if record.changes else self._matches_by_cell(record):
                self._apply(record, change, known)

    def is_firm(self, finding: str) -> bool:
        """More is known of it than that it was once suspected."""
        return self.was_confirmed(finding) or any(record.kind != kinds.LISTED for record in self.by_id[finding])

    def was_confirmed(self, finding: str) -> bool:
        return any(
            record.kind == kinds.LISTED and record.details["confirmed"] for record in self.by_id.get(finding, ())
        )

    def is_sealed(self, finding: str) -> bool:
        """It takes in nothing more, since nobody would be told."""
        return any(record.kind == kinds.ACCEPTED for record in self.by_id.get(finding, ()))

    def _apply(self, record: Decision, change: Regression, known: KnownChange | None) -> None:
        self.once_in.setdefault(id(change), []).append(record.finding)
        if self.is_firm(record.finding):
            self.owner[id(change)] = record.finding
        if record.kind in (kinds.ACCEPTED, kinds.REOPENED):
            size = _accepted_size(record, change, known)
            self._verdicts.setdefault((change.cell, change.aspect.name), []).append((record, change, size))
            has_relapsed = self._order.get(change.relapsed_run, -1) > self._order.get(record.latest_run, math.inf)
            if has_relapsed or (known and _is_graver(change, known)):
                self._graver.add((id(change), record.time))
        was_rerun = change.aspect.name == record.aspect and change.cell in record.cells
        if not change.confirmed and ((known and known.confirmed) or (was_rerun and record.kind == kinds.CONFIRMED)):
            change.confirmed, change.resolved_run, change.resolution = True, "", ""
            change.confirmed_run = record.latest_run if record.latest_run in self._order else change.first_run
        elif not change.confirmed and was_rerun and record.kind == kinds.REFUTED:
            change.resolved_run = record.latest_run if record.latest_run in self._order else change.first_run
            change.resolution = REFUTED

    def _distance(self, change: Regression, base_run: str, first_run: str, record: Decision) -> float:
        """In runs; infinite if it cannot be the same change. A run that was added may show it earlier, or later."""
        base, first = self._order[change.base_run], self._order[change.first_run]
        then = self._order[first_run]
        if base >= self._order.get(record.latest_run, len(self._order)) and first > then:
            return math.inf
        is_same = (base < then and self._order.get(base_run, then) < first) or (
            change.aspect is not STATUS and abs(first - then) <= _NEAR_RUNS
        )
        # A failure may have begun earlier than was known, and where a drift began is vague.
        is_vague = change.aspect is STATUS or change.is_drift or record.details.get("trait") == "drift"
        lasts = first <= then < self._order.get(change.resolved_run, len(self._order))
        is_both_drifts = change.is_drift and record.details.get("trait") == "drift"
        return abs(first - then) if is_same or (is_vague and lasts) or is_both_drifts else math.inf

    def _nearest(self, changes: Iterable[Regression], base: str, first: str, record: Decision) -> Regression | None:
        near = [(self._distance(change, base, first, record), change) for change in changes]
        distance, nearest = min(near, key=lambda pair: pair[0], default=(math.inf, None))
        return nearest if distance < math.inf else None

    def _is_same_step(self, change: Regression, known: KnownChange) -> bool:
        """Though it is now seen to have begun well before: it lasted until then, and goes between the same levels."""
        first, then = self._order[change.first_run], self._order[known.first_run]
        if change.aspect is STATUS or not first <= then < self._order.get(change.resolved_run, len(self._order)):
            return False
        low, high = sorted(map(float, (change.before, change.after)))
        return low < (float(known.before) + float(known.after)) / 2 < high

    def _matches(self, record: Decision) -> Iterator[tuple[Regression, KnownChange | None]]:
        for known in (known for known in record.changes if known.first_run in self._order):
            key = known.machine, kind_of(known.metric, known.after)
            of_cell = self._by_cell.setdefault(known.cell, [])
            alike = [change for change in of_cell if (change.machine, kind_of(change.metric, change.after)) == key]
            was_sure = known.confirmed or (record.kind == kinds.CONFIRMED and known.cell in record.cells)
            change = self._nearest(alike, known.base_run, known.first_run, record)
            change = change or next((one for one in alike if self._is_same_step(one, known)), None)
            if not change and was_sure and (change := self._revived(known)):
                of_cell.append(change)
                self.regressions.append(change)
            if change:
                yield change, known

    def _matches_by_cell(self, record: Decision) -> Iterator[tuple[Regression, KnownChange | None]]:
        """For a decision that names only cells. It was also about the less grave changes in them."""
        rank = {aspect.name: place for place, aspect in enumerate(ASPECTS)}.get(record.aspect, 0)
        aspects = ASPECTS[1 if record.details.get("trait") == "scattered" else rank :] if rank else (STATUS,)
        for cell in record.cells if record.run in self._order else ():
            of_cell = [change for change in self._by_cell.get(cell, ()) if change.aspect in aspects]
            # That a result was lacking says nothing of a failure that came after it.
            if str(record.details.get("title")).startswith("No result"):
                of_cell = [change for change in of_cell if change.after == Status.MISSING]
            for alike in grouped(of_cell, lambda change: (change.machine, change.metric)).values():
                if change := self._nearest(alike, str(record.details.get("base_run")), record.run, record):
                    yield change, None

    def _revived(self, known: KnownChange) -> Regression | None:
        """One that detection no longer finds stands for as long as its series is nearer its new level than its old."""
        history, before, after, first = self._history, known.before, known.after, self._order[known.first_run]
        track = self._calendar.track(known.cell, known.machine, known.first_run)
        if track is None or known.base_run not in self._order:
            return None
        if isinstance(before, str) or isinstance(after, str):
            return self._revived_failure(known, track)
        if (row := history.row(track, known.metric)) < 0:
            return None
        runs = np.flatnonzero(np.isfinite(history.values[row]))
        runs = runs[
            history.series_version(known.metric, track, runs) == history.series_version(known.metric, track, first)
        ]
        is_off = describe(known.metric).is_worse(history.values[row, runs], (before + after) / 2).tolist()
        start = int(np.searchsorted(runs, first))
        if statistics.median_low(is_off[max(start - _POINTS_OF_A_LEVEL, 0) : start] or [True]):
            return None
        back = (
            at
            for at in range(start, len(runs))
            if is_off[at : at + _POINTS_OF_A_LEVEL].count(False) == _POINTS_OF_A_LEVEL
        )
        change = Regression(
            known.cell, known.machine, known.metric, before, after, known.base_run, known.first_run, True
        )
        if (end := next(back, None)) is not None:
            change.resolved_run, change.resolution = history.runs[runs[end]].name, RECOVERED
            change.closed_run = history.runs[runs[end + _POINTS_OF_A_LEVEL - 1]].name
        else:
            end_if_edited(change, history, track, first)
        return change

    def _revived_failure(self, known: KnownChange, track: int) -> Regression | None:
        """One that a rerun confirmed, though the nights alone would take it for a flake. It stands until it works."""
        history, first = self._history, self._order[known.first_run]
        runs = first + np.flatnonzero(history.planned[track, first:])
        statuses = [STATUSES[code] for code in history.statuses[track, runs]]
        if kind_of(known.metric, known.after) != "status" or statuses[0] != known.after:
            return None
        ends = Status(known.before), statuses[0]
        change = Regression(known.cell, known.machine, "status", *ends, known.base_run, known.first_run, True)
        change.reason = history.reasons.get((track, known.first_run), "")
        healed = {Status.PASS} if known.after == Status.WRONG else {Status.PASS, ends[0]}
        if (end := next((run for run, now in zip(runs, statuses, strict=True) if now in healed), None)) is not None:
            change.resolved_run, change.resolution = history.runs[end].name, WORKS_AGAIN
        return change

    def _is_told_by(self, change: Regression, other: Regression, record: Decision) -> bool:
        """Whether it is only another metric's view of a change that was decided on."""
        first = self._order[change.first_run]
        if other.machine != change.machine or abs(self._order[other.first_run] - first) > _NEAR_RUNS:
            return False
        if describe(change.metric).own_figure == other.metric or describe(other.metric).own_figure == change.metric:
            return True
        # Imported metrics may have nothing in common, and eager's figures say nothing of the compiler's.
        is_related = change.aspect is not OTHER and not other.metric.startswith("eager_")
        return is_related and first <= self._order.get(record.latest_run, first)

    def verdict(self, change: Regression) -> Decision | None:
        """The last acceptance or reopening of its cell and aspect, if that was of this change and of no less."""
        verdicts = self._verdicts.get((change.cell, change.aspect.name), ())
        of_series = [verdict for verdict in verdicts if verdict[1] is change]
        # Another metric may take longer to show the same change, but a further step in the same one is news.
        of_metric = {record.time for record, other, _ in verdicts if other.metric == change.metric}
        beside = [
            (record, other, size)
            for record, other, size in verdicts
            if record.time not in of_metric and self._is_told_by(change, other, record)
        ]
        if not (own := of_series or beside):
            return None
        last = own[-1][0]
        # A cell's size is that of its largest change, since one metric's estimate may lag behind another's.
        accepted = max(size for record, other, size in verdicts if record is last and other.machine == change.machine)
        return last if _is_within(change, accepted) and (id(change), last.time) not in self._graver else None

    def extend_to(self, members: Sequence[Regression]) -> None:
        """A decision that names only its worst cells was also about those that began with them, and are no worse."""
        owned = [change for change in members if id(change) in self.owner]
        verdicts = [verdict for one in owned for verdict in self._verdicts.get((one.cell, one.aspect.name), ())]
        partial = [verdict for verdict in verdicts if not verdict[0].changes and len(verdict[0].cells) >= CELLS_NAMED]
        for same in grouped(partial, lambda verdict: verdict[0].time).values():
            record = same[0][0]
            most = max((change.thresholds for _, change, _ in same if change.aspect.name == record.aspect), default=0)
            for change in (change for change in members if change.cell not in record.cells):
                began_then = self._distance(change, str(record.details.get("base_run")), record.run, record) < math.inf
                if began_then and (change.thresholds <= most or change.aspect.name != record.aspect):
                    self.owner.setdefault(id(change), record.finding)
                    entries = self._verdicts.setdefault((change.cell, change.aspect.name), [])
                    entries.append((record, change, _accepted_size(record, change, None)))
                    entries.sort(key=lambda verdict: verdict[0].time)
