"""A comparison as a document, and its progress as lines."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Sequence
from typing import Literal

from speedtrap.compare import differences
from speedtrap.compare.results import (
    SIDES,
    CellPairs,
    CellResult,
    LiveComparison,
    MetricResult,
    SideFacts,
    cell_verdict,
)
from speedtrap.compare.sequential import FALSE_ALARM_RATE, FEWEST_PAIRS, CompareVerdict
from speedtrap.core.metrics import describe
from speedtrap.core.text import duration, format_ratio, listed, plural
from speedtrap.report.render import document as doc
from speedtrap.report.views.run_view import label, varying_fields

_MOST_KERNELS = 5
# Of the change in a step's time; smaller parts are the profiler's noise.
_KERNEL_SHARE_SHOWN = 0.05
_MOST_DISPARITIES = 25
_LOG_LINES = 15
_TONES: dict[CompareVerdict, Literal["", "good", "bad", "doubt"]] = {
    CompareVerdict.BETTER: "good",
    CompareVerdict.INCONCLUSIVE: "doubt",
    **dict.fromkeys((CompareVerdict.WRONG, CompareVerdict.BROKEN, CompareVerdict.WORSE), "bad"),
}


def _verdict(verdict: CompareVerdict) -> doc.Span:
    return doc.Strong(verdict.value, _TONES[verdict]) if verdict in _TONES else verdict.value


def _fields(comparison: LiveComparison) -> list[str]:
    return varying_fields([match.cell for match in comparison.matches])


def progress_line(comparison: LiveComparison, match: CellPairs) -> str:
    metric_results = match.metric_results(comparison.rule)
    figures = [
        f"{describe(each.metric).label} {format_ratio(each.estimate.ratio, precise=True)}"
        + f" ({each.estimate.verdict})" * (each.estimate.verdict is not CompareVerdict.INCONCLUSIVE)
        for each in metric_results
    ]
    so_far = ", ".join(figures) or cell_verdict(match, metric_results).verdict
    return f"{label(match.cell, _fields(comparison))}, pair {len(match.pairs)}: {so_far}"


def _side(facts: SideFacts) -> str:
    commit = f", commit {facts.commit[:10]}" if facts.commit else ""
    return f"{facts.label} (torch {facts.environment.torch_version}{commit})"


def _headline(comparison: LiveComparison, results: Sequence[CellResult]) -> doc.Line:
    """Counts of cells that could not be compared are never left out, since no regression is no news of them."""
    fields = _fields(comparison)
    regressed = [label(each.match.cell, fields) for each in results if each.overall.regression]
    with_new_breaks = [label(each.match.cell, fields) for each in results if each.match.added_graph_breaks > 0]
    new_breaks = sum(max(each.match.added_graph_breaks, 0) for each in results)
    missing = sum(not each.match.comparable for each in results)
    counts = collections.Counter(metric_results.estimate.verdict for each in results for metric_results in each.metrics)
    if regressed:
        answer = doc.Strong(f"Regressed: {listed(regressed)}.", "bad")
    elif comparison.failed:
        answer = doc.Strong("Nothing runs on the new side.", "bad")
    elif comparison.undecided:
        answer = doc.Strong("Undecided: a regression was neither found nor ruled out.", "doubt")
    else:
        answer = doc.Strong("No regression.", "good")
    tally = ", ".join(f"{counts[verdict]} {verdict}" for verdict in CompareVerdict if counts[verdict])
    return [
        answer,
        f" {plural(new_breaks, 'new graph break')} in {listed(with_new_breaks)}." if new_breaks else "",
        f" Of {plural(counts.total(), 'figure')}: {tally}." if counts else "",
        f" {missing} of {plural(len(results), 'cell')} did not run on both sides." if missing else "",
    ]


def _row(name: str, each: MetricResult) -> list[doc.Span]:
    metric, estimate = describe(each.metric), each.estimate
    interval = (
        " to ".join(format_ratio(end, precise=True) for end in estimate.interval)
        if estimate.interval
        else "too few pairs"
    )
    figures = [
        metric.format(each.base),
        metric.format(each.new),
        format_ratio(estimate.ratio, precise=True),
        interval,
        str(each.pairs),
    ]
    return [name, metric.label, _verdict(estimate.verdict), *figures]


def _rows(name: str, result: CellResult) -> list[list[doc.Span]]:
    rows = [_row(name, each) for each in result.metrics]
    outcomes, pairs = list(map(result.match.outcome, SIDES)), str(len(result.match.pairs))
    if added := result.match.added_graph_breaks:
        counts = [f"{outcome.metrics['graph_breaks']:.0f}" for outcome in outcomes if outcome]
        verdict = _verdict(CompareVerdict.WORSE if added > 0 else CompareVerdict.BETTER)
        rows.insert(0, [name, "graph breaks", verdict, *counts, f"{added:+}", "", pairs])
    if result.overall.metric == "status":
        statuses = [outcome.status.value if outcome else "none" for outcome in outcomes]
        rows.insert(0, [name, "status", _verdict(result.overall.verdict), *statuses, "", "", pairs])
    return rows


def _disparity_table(heading: str, found: Sequence[differences.Disparity], absent: str = "none") -> doc.Table:
    rows = [[each.name, each.base or absent, each.new or absent] for each in found[:_MOST_DISPARITIES]]
    return doc.Table([heading, *SIDES], rows, total=len(found))


def _kernel_table(result: CellResult) -> Iterator[doc.Block]:
    for each in result.metrics:
        if each.metric == "latency_ms" and each.estimate.verdict in (CompareVerdict.WORSE, CompareVerdict.BETTER):
            least, shown = _KERNEL_SHARE_SHOWN * abs(each.new - each.base), describe(each.metric).format
            rows = [
                [name, shown(base) if base else "none", shown(new) if new else "none", f"{new - base:+.3g} ms"]
                for name, base, new in result.match.kernels()[:_MOST_KERNELS]
                if abs(new - base) >= least
            ]
            if rows:
                yield doc.Table(["kernel", *SIDES, "change"], rows, numbers_from=1)


def _explanation(result: CellResult) -> Iterator[doc.Block]:
    match = result.match
    if result.overall.reason:
        yield doc.Paragraph(result.overall.reason)
    yield from _kernel_table(result)
    if breaks := differences.graph_breaks(match):
        yield _disparity_table("graph break", breaks, absent="0")
    if notes := differences.notes(match):
        yield doc.Bullets(notes)
    if result.overall.regression and (failures := match.failures("new")) and failures[0].log.strip():
        yield doc.Code("\n".join(failures[0].log.strip().splitlines()[-_LOG_LINES:]))


def _differences(comparison: LiveComparison) -> Iterator[doc.Block]:
    if packages := differences.packages(comparison):
        yield doc.Details(f"Packages that differ: {len(packages)}", [_disparity_table("package", packages)])
    if defaults := differences.compiler_defaults(comparison):
        changed = [each for each in defaults if None not in each]
        added, gone = sum(each.base is None for each in defaults), sum(each.new is None for each in defaults)
        blocks: list[doc.Block] = [_disparity_table("setting", changed)] if changed else []
        blocks.append(doc.Paragraph(f"{added} added and {gone} removed; --format json lists them."))
        yield doc.Details(f"Compiler defaults that changed: {len(changed)}", blocks)


def _method(comparison: LiveComparison, results: Sequence[CellResult]) -> str:
    text = (
        f"{'Interrupted after' if comparison.interrupted else 'Measured for'} {duration(comparison.seconds)}, "
        f"of a budget of {duration(comparison.budget_s)}. Tolerance {comparison.tolerance * 100:g}%; "
        f"the chance of any false alarm is at most {FALSE_ALARM_RATE:.0%}."
    )
    if any(each.estimate.verdict is CompareVerdict.INCONCLUSIVE for result in results for each in result.metrics):
        text += (
            f" A verdict takes at least {FEWEST_PAIRS} pairs; for what is inconclusive,"
            " try a larger --budget or --tolerance, or a quieter machine."
        )
    return text


def document(comparison: LiveComparison) -> list[doc.Block]:
    results, fields = comparison.results(), _fields(comparison)
    base, new = (comparison.sides[side] for side in SIDES)
    rows = [row for result in results for row in _rows(label(result.match.cell, fields), result)]
    blocks: list[doc.Block] = [
        doc.Heading(f"{new.label} against {base.label}"),
        doc.Paragraph(_headline(comparison, results)),
        doc.Bullets([f"base: {_side(base)}", f"new: {_side(new)}", *base.notes, *new.notes]),
        doc.Table(["workload", "metric", "verdict", *SIDES, "change", "95% interval", "pairs"], rows, numbers_from=3),
        doc.Paragraph(_method(comparison, results)),
    ]
    for result in results:
        if explanation := list(_explanation(result)):
            blocks += [doc.Heading(label(result.match.cell, fields), 3), *explanation]
    blocks += _differences(comparison)
    if comparison.next_command:
        blocks += [doc.Paragraph("To find the culprit:"), doc.Code(comparison.next_command)]
    return blocks
