"""The report on one run. Every view of it, JSON included, shows this model."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from speedtrap.analysis import absences, summary, timeline
from speedtrap.analysis.findings.assembly import make_findings
from speedtrap.analysis.findings.finding import Finding
from speedtrap.analysis.findings.review import Review, review
from speedtrap.analysis.two_runs import RunDifference, compare_results, run_difference
from speedtrap.core.cell import STATUSES, Cell, Status, count_statuses
from speedtrap.core.errors import UserError
from speedtrap.core.metrics import with_compression
from speedtrap.core.run import Run
from speedtrap.formats.upstream.rows import targets_of
from speedtrap.plan.named import WarningLimits
from speedtrap.report.advice import Advice, Adviser, ShownChange
from speedtrap.report.facts import run_facts
from speedtrap.store import Store
from speedtrap.store.history import History
from speedtrap.store.results import Result

RunVerdict = Literal["regressed", "incomplete", "suspected", "not compared", "no new regression"]
_RUNS_GRAPHED = 90


@dataclass(frozen=True)
class SummaryFigure:
    value: float | None
    held: int = 0
    """How many workloads that stopped working it counts at their last value."""
    common: tuple[float, float, int] | None = None
    """The base run's figure and this run's, over the workloads that both measured, and their count."""
    trend: list[float | None] = field(default_factory=list)


@dataclass(frozen=True)
class SummaryRow:
    scope: summary.SummaryScope
    cells: int
    passed: int
    unchecked: int
    figures: dict[str, SummaryFigure]
    """By metric, and `pass_rate`."""


@dataclass(frozen=True)
class Flagged:
    cell: Cell
    metric: str
    value: float | str
    limit: float | None = None
    reason: str = ""


@dataclass(frozen=True)
class WorkloadRow:
    cell: Cell
    status: Status
    batch_size: int | None
    metrics: dict[str, float]
    smallest_change: dict[str, float]
    """By metric: the least change that its series would show, as a share."""


@dataclass
class RunReport:
    verdict: RunVerdict
    run: str
    started: str
    plan: str
    kind: timeline.RunKind
    owners: tuple[str, ...]
    in_history: bool
    """Otherwise its findings come from its base alone, and are not kept."""
    coverage: dict[Status, int]
    """The planned cells, by status."""
    findings: list[Finding]
    """Those that are open or accepted, and those that this run resolved."""
    new_findings: list[str]
    """The ids of those that this run opened or confirmed."""
    advice: dict[str, Advice]
    """By id, for open findings."""
    difference: RunDifference | None
    base_is_merge_base: bool | None
    """None unless the run is of a branch."""
    altered: list[ShownChange]
    summaries: list[SummaryRow]
    trend_runs: list[str]
    warnings: list[Flagged]
    targets: list[Flagged]
    workloads: list[WorkloadRow]
    build: dict[str, str]


def _number(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None


def _summaries(history: History, line: Sequence[int], base: int | None) -> Iterator[SummaryRow]:
    """`line` ends with the run."""
    shown = history.only([*line, *([] if base is None else [base])])
    new, old = len(line) - 1, len(line)
    for group in summary.summarise(shown):
        if not group.cells[new]:
            continue
        figures = {}
        for metric, values in group.figures.items():
            common = None if base is None else summary.on_common_workloads(shown, group, metric, old, new)
            held = int(group.held[metric][new])
            figures[metric] = SummaryFigure(_number(values[new]), held, common, list(map(_number, values[:old])))
        yield SummaryRow(group.scope, int(group.cells[new]), int(group.passed[new]), int(group.unchecked[new]), figures)


def _metrics(result: Result) -> dict[str, float]:
    return {} if result.status.failed and result.status is not Status.NOT_COMPILED else with_compression(result.metrics)


def _warnings(results: Sequence[Result], limits: WarningLimits) -> list[Flagged]:
    """Failures, then each metric's, worst first."""
    chosen = [result for result in results if limits.apply_to(result.cell.config)]
    failed = sorted((result for result in chosen if result.status.failed), key=lambda row: STATUSES.index(row.status))
    found = [Flagged(result.cell, "status", result.status, reason=result.reason) for result in failed]
    lines = (
        ("speedup", limits.least_speedup, 1),
        ("compile_s", limits.most_compile_s, -1),
        ("compression_ratio", limits.least_compression, 1),
    )
    for metric, limit, side in lines:
        values = [(side * value, row.cell) for row in chosen if (value := _metrics(row).get(metric)) is not None]
        found += [Flagged(cell, metric, side * value, limit) for value, cell in sorted(values) if value < side * limit]
    return found


def _targets(run: Run) -> Iterator[Flagged]:
    for outcome in run.outcomes:
        for metric, target in targets_of(outcome).items():
            yield Flagged(outcome.cell, metric, outcome.metrics.get(metric, outcome.status), target)


def _workloads(reviewed: Review, run: Run, results: Sequence[Result]) -> Iterator[WorkloadRow]:
    history, smallest = reviewed.history, reviewed.detection.smallest_change.tolist()
    batch_sizes = {outcome.cell: outcome.batch_size for outcome in run.outcomes}
    for result in results:
        known = ((metric, smallest[row]) for metric, row in history.rows_of(result).items())
        detectable = {metric: round(size, 4) for metric, size in known if math.isfinite(size)}
        yield WorkloadRow(result.cell, result.status, batch_sizes.get(result.cell), _metrics(result), detectable)


def _confirmed_changes(finding: Finding) -> Iterator[tuple[Cell, str, str, str]]:
    return ((one.cell, one.machine, one.metric, one.first_run) for one in finding.current if one.confirmed)


def _news(reviewed: Review) -> tuple[list[Finding], list[str]]:
    """The findings that are worth showing, and the ids of those that the latest run opened or confirmed."""
    runs = reviewed.everything.runs
    earlier = reviewed.as_of(runs[-2].name).findings if len(runs) > 1 else []
    was = {finding.id: finding.state for finding in earlier}
    shown = [now for now in reviewed.findings if {now.state, was.get(now.id, "resolved")} != {"resolved"}]
    new = [now for now in shown if now.is_open and was.get(now.id) not in ("confirmed", now.state)]
    # What is left of a finding that ended is no news, though its id is new.
    told = {change for finding in earlier if finding.state == "confirmed" for change in _confirmed_changes(finding)}
    return shown, [now.id for now in new if told.isdisjoint(_confirmed_changes(now))]


@dataclass
class Judgement:
    """The part of a report that its verdict rests on. The fields are `RunReport`'s."""

    base: int | None
    results: list[Result]
    difference: RunDifference | None
    in_history: bool
    findings: list[Finding]
    new_findings: list[str]
    verdict: RunVerdict = "not compared"


def _verdict(judged: Judgement, is_imported: bool, is_incomplete: bool) -> RunVerdict:
    new = [finding for finding in judged.findings if finding.id in judged.new_findings]
    still_open = [finding for finding in judged.findings if finding.is_open]
    lost = {finding.id for finding in still_open if finding.regressions[0].after == Status.MISSING}
    if any(finding.state == "confirmed" and finding.id not in lost for finding in new):
        return "regressed"
    # An import has no plan to edit, so accepting its loss is the way to say that a model was removed.
    if (lost and not judged.in_history) or (is_incomplete and (lost or not is_imported)):
        return "incomplete"
    if new:
        return "suspected"
    moved = judged.difference
    return "no new regression" if moved and moved.compared > sum(moved.unlike.values()) else "not compared"


def judge(store: Store, whole: Review, name: str, base_name: str | None = None) -> Judgement:
    history, names = whole.everything, [run.name for run in whole.everything.runs]
    index, reviewed = names.index(name), whole.as_of(name)
    base = names.index(store.resolve(base_name)) if base_name else timeline.base_of(history, index)
    if base == index:
        raise UserError(f"{name} would be compared with itself. Name an earlier run: `speedtrap show` lists them.")
    results, moved = absences.with_absent_results(store.results(name), history, index), None
    if base is not None:
        ends, cells = (history.runs[base], history.runs[index]), compare_results(store.results(names[base]), results)
        moved = run_difference(reviewed.history, reviewed.limits, *ends, cells, bool(base_name))
    in_history = reviewed.latest_run == name and not base_name
    if in_history:
        findings, new = _news(reviewed)
    else:
        pair = history.only([index] if base is None else [base, index])
        findings, _ = make_findings(
            pair, reviewed.limits, [*moved.newly_failing, *moved.worse] if moved else [], read=reviewed.read_outcomes
        )
        new = [finding.id for finding in findings]
    judged = Judgement(base, results, moved, in_history, findings, new)
    judged.verdict = _verdict(judged, history.runs[index].imported, absences.incomplete(history)[index])
    return judged


def make_report(
    store: Store,
    name: str = "latest",
    base_name: str | None = None,
    limits: WarningLimits | None = None,
    reviewed: Review | None = None,
) -> RunReport:
    """`reviewed`: the store's review, if it is at hand."""
    name, whole = store.resolve(name), reviewed or review(store)
    history, names = whole.everything, [run.name for run in whole.everything.runs]
    run, index, reviewed = store.read(name), names.index(name), whole.as_of(name)
    judged, kind = judge(store, whole, name, base_name), timeline.kinds(history.runs)[index]
    base, results = judged.base, judged.results
    line = [*(earlier for earlier in timeline.main_line(history.runs) if earlier < index), index][-_RUNS_GRAPHED:]
    adviser = Adviser(store, history.runs, judged.in_history)
    return RunReport(
        judged.verdict,
        name,
        run.started,
        run.plan.name,
        kind,
        run.plan.owners,
        judged.in_history,
        count_statuses(result.status for result in results),
        judged.findings,
        judged.new_findings,
        {finding.id: adviser.advise(finding) for finding in judged.findings if finding.is_open},
        judged.difference,
        base is not None and history.runs[base].commit == run.project.merge_base != "" if kind == "branch" else None,
        [] if base is None else list(map(ShownChange.of, run.changes_since(store.heading(names[base])))),
        list(_summaries(history, line, base)),
        [names[place] for place in line],
        _warnings(results, limits or WarningLimits()),
        list(_targets(run)),
        list(_workloads(reviewed, run, results)),
        run_facts(run),
    )
