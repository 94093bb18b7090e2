"""Findings for the page: each in brief for the lists, and whole, with its evidence, for its own view."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from speedtrap.analysis.findings.finding import Finding, weight
from speedtrap.analysis.regressions import Regression
from speedtrap.core.groups import distinct
from speedtrap.core.metrics import ratio_of
from speedtrap.dashboard.encoding import file_id
from speedtrap.dashboard.lines import Json, Lines
from speedtrap.report.advice import Adviser
from speedtrap.report.views.findings_view import outcome_lines
from speedtrap.store.decision import ACCEPTED, BISECTED, NOTIFIED
from speedtrap.store.history import History

_CHARTS = 3


def brief(finding: Finding, order: Mapping[str, int]) -> Json:
    """One that later runs did not bear out is taken as resolved where it began."""
    first, cells, bisected = order[finding.first_run], finding.cells, finding.last(BISECTED)
    accepted = finding.last(ACCEPTED) if finding.state == "accepted" else None
    return {
        "id": finding.id,
        "file": file_id(finding.id),
        "title": finding.title,
        "state": finding.state,
        "open": finding.is_open,
        "first": first,
        "base": order.get(finding.base_run),
        "resolved": order.get(finding.resolved_run, first) if finding.state == "resolved" else None,
        "severity": round(weight(finding), 2) if cells else 0,
        "workloads": len(finding.workloads),
        "bisected": bisected.note if bisected else "",
        "accepted": accepted.note if accepted else "",
        "scopes": distinct(cell.scope for cell in cells),
    }


def _row(regression: Regression) -> Json:
    before, after = regression.before, regression.after
    fields = ("cell", "metric", "before", "after", "base_run", "first_run", "confirmed", "reason")
    shown = {name: getattr(regression, name) for name in fields}
    return shown | {"ratio": None if isinstance(before, str) else ratio_of(before, float(after))}


def _leading_metric(finding: Finding) -> str:
    """The worst regression's, except that a latency says more than a speedup."""
    metrics = [change.metric for change in finding.current] or [""]
    return "latency_ms" if metrics[0] == "speedup" and "latency_ms" in metrics else metrics[0]


def _charts(finding: Finding, history: History, lines: Lines) -> list[Json]:
    """The worst workloads, each beside its other configs, which show whether the cause is the config's."""
    worst: dict[str, Regression] = {}
    leading = _leading_metric(finding)
    for change in sorted(finding.current, key=lambda change: change.metric != leading):
        worst.setdefault(change.cell.workload, change)

    def chart(regression: Regression) -> Json:
        cell, metric = regression.cell, "speedup" if regression.metric == "status" else regression.metric
        configs = {replace(cell, config=config) for config in {track.cell.config for track in history.tracks}}
        alike = [number for number, track in enumerate(history.tracks) if track.cell in configs]
        return {"cell": cell, "metric": metric, "tracks": lines.of_tracks(alike, metric)}

    return [chart(change) for change in list(worst.values())[:_CHARTS]]


def _commands(finding: Finding, next_command: str) -> list[tuple[str, str]]:
    accept = f"speedtrap findings accept {finding.id} --note WHY"
    return [("Next", next_command), ("Or record it as a trade-off", accept)] if finding.is_open else []


def whole(finding: Finding, adviser: Adviser, history: History, lines: Lines, private: bool) -> Json:
    advice = adviser.advise(finding, private)
    return {
        "notes": [*finding.notes, *outcome_lines(finding)],
        "differences": advice.altered,
        "commands": _commands(finding, advice.next_command),
        "decisions": [
            {"kind": decision.kind, "note": decision.note, "time": decision.time}
            for decision in finding.decisions
            if decision.kind != NOTIFIED
        ],
        "metric": _leading_metric(finding),
        "charts": _charts(finding, history, lines),
        "regressions": list(map(_row, finding.current)),
    }
