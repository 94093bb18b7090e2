"""A comparison as a document, and its progress as lines."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Sequence

from speedtrap.compare import differences
from speedtrap.compare.results import (
    COUNTS,
    SIDES,
    CellPairs,
    CellResult,
    DefaultsTried,
    Effect,
    LiveComparison,
    MetricResult,
)
from speedtrap.compare.sequential import FALSE_ALARM_RATE, FEWEST_PAIRS, CompareVerdict
from speedtrap.compare.sides import PreparedSide
from speedtrap.core.environment import EnvironmentChange, unlike_builds
from speedtrap.core.groups import grouped
from speedtrap.core.metrics import describe
from speedtrap.core.text import duration, format_ratio, listed, plural
from speedtrap.envs.checkouts import short
from speedtrap.report.render import document as doc
from speedtrap.report.views.run_view import label, varying_fields

_MOST_KERNELS = _MOST_PLACES = 5
# Of the change in a step's time; smaller parts are the profiler's noise.
_KERNEL_SHARE_SHOWN = 0.05
_MOST_DIFFERENCES = 25
_LOG_LINES = 15
_TONES: dict[CompareVerdict, doc.Tone] = {
    CompareVerdict.BETTER: "good",
    CompareVerdict.INCONCLUSIVE: "doubt",
    **dict.fromkeys((CompareVerdict.WRONG, CompareVerdict.BROKEN, CompareVerdict.WORSE), "bad"),
}


def _verdict(verdict: CompareVerdict) -> doc.Span:
    return doc.Strong(verdict.value, _TONES[verdict]) if verdict in _TONES else verdict.value


def _fields(comparison: LiveComparison) -> list[str]:
    return varying_fields([match.cell for match in comparison.matches])


def progress_line(comparison: LiveComparison, match: CellPairs) -> str:
    result, figures = match.result(comparison.rule), []
    for figure in result.metrics:
        verdict = "" if figure.estimate.verdict is CompareVerdict.INCONCLUSIVE else f" ({figure.estimate.verdict})"
        figures.append(f"{describe(figure.metric).label} {format_ratio(figure.estimate.ratio, precise=True)}{verdict}")
    so_far = ", ".join(figures) or result.overall.verdict
    return f"{label(match.cell, _fields(comparison))}, pair {len(match.pairs)}: {so_far}"


def _side(side: PreparedSide) -> str:
    commit = f", commit {short(side.commit)}" if side.commit else ""
    return f"{side.spec.label} (torch {side.environment.torch_version}{commit})"


def _new_counts(results: Sequence[CellResult], fields: list[str]) -> Iterator[str]:
    for count, noun in COUNTS.items():
        if added := {result.match.cell: more for result in results if (more := result.match.added(count)) > 0}:
            yield f" {plural(sum(added.values()), f'new {noun}')} in {listed([label(cell, fields) for cell in added])}."


def _headline(comparison: LiveComparison, results: Sequence[CellResult]) -> doc.Line:
    """Counts of cells that could not be compared are never left out, since no regression is no news of them."""
    fields = _fields(comparison)
    regressed = [label(result.match.cell, fields) for result in results if result.overall.regression]
    missing = sum(not result.match.comparable for result in results)
    counts = collections.Counter(figure.estimate.verdict for result in results for figure in result.metrics)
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
        *_new_counts(results, fields),
        f" Of {plural(counts.total(), 'figure')}: {tally}." if counts else "",
        f" {missing} of {plural(len(results), 'cell')} did not run on both sides." if missing else "",
    ]


def _row(name: str, figure: MetricResult) -> list[doc.Span]:
    metric, estimate = describe(figure.metric), figure.estimate
    values = [metric.format(figure.base), metric.format(figure.new), format_ratio(estimate.ratio, precise=True)]
    interval = " to ".join(format_ratio(end, precise=True) for end in estimate.interval or ()) or "too few pairs"
    return [name, metric.label, _verdict(estimate.verdict), *values, interval, str(figure.pairs)]


def _rows(name: str, result: CellResult) -> list[list[doc.Span]]:
    rows = [_row(name, figure) for figure in result.metrics]
    outcomes, pairs = list(map(result.match.outcome, SIDES)), str(len(result.match.pairs))
    for count in reversed(COUNTS):
        if added := result.match.added(count):
            counts = [f"{outcome.metrics[count]:.0f}" for outcome in outcomes if outcome]
            verdict = _verdict(CompareVerdict.WORSE if added > 0 else CompareVerdict.BETTER)
            rows.insert(0, [name, describe(count).label, verdict, *counts, f"{added:+}", "", pairs])
    if result.overall.metric == "status":
        statuses = [outcome.status.value if outcome else "none" for outcome in outcomes]
        rows.insert(0, [name, "status", _verdict(result.overall.verdict), *statuses, "", "", pairs])
    return rows


def _difference_table(heading: str, found: Sequence[EnvironmentChange], absent: str = "none") -> doc.Table:
    rows = [[one.name, one.before or absent, one.after or absent] for one in found[:_MOST_DIFFERENCES]]
    return doc.Table([heading, *SIDES], rows, total=len(found))


def _kernel_table(result: CellResult) -> Iterator[doc.Block]:
    for figure in result.metrics:
        if figure.metric == "latency_ms" and figure.estimate.verdict in (CompareVerdict.WORSE, CompareVerdict.BETTER):
            least, shown = _KERNEL_SHARE_SHOWN * abs(figure.new - figure.base), describe(figure.metric).format
            rows = [
                [name, shown(base) if base else "none", shown(new) if new else "none", f"{new - base:+.3g} ms"]
                for name, base, new in result.match.kernels()[:_MOST_KERNELS]
                if abs(new - base) >= least
            ]
            if rows:
                yield doc.Table(["kernel", *SIDES, "change"], rows, numbers_from=1)


def _causes(result: CellResult) -> Iterator[str]:
    """This may be posted, so it has no guard, which quotes the user's values, and no line of code."""
    match = result.match
    yield from (f"A new graph break at {one.place}." for one in differences.new_graph_breaks(match)[:_MOST_PLACES])
    for again in differences.new_recompiles(match)[:_MOST_PLACES]:
        yield f"{plural(again.count, 'new recompile')} at {again.place}; --format json has the guard that failed."
    code = differences.generated_code(match)
    if code and (not code.is_same or result.overall.verdict is not CompareVerdict.SAME):
        yield str(code)
    if phase := differences.compile_phase(result):
        yield f"In the compile, {phase}."


def _defaults_tried(result: CellResult, tried: DefaultsTried | None) -> Iterator[str]:
    if not (tried and tried.effects):
        return
    for one in tried.undone_by:
        settings = ", ".join(f"torch._{name.replace('.', '.config.', 1)} = {old}" for name, old in one.settings.items())
        left = f": {describe(result.overall.metric).label} is then {one.ratio:.2f}x the base's" if one.ratio else ""
        yield f"Setting {settings}, as on the base, undoes it{left}."
    names = grouped(tried.effects, tried.effects.__getitem__)
    if not tried.undone_by and Effect.NONE in names:
        yield f"Putting back {plural(len(names[Effect.NONE]), 'changed compiler default')} does not undo it."
    if not tried.undone_by and Effect.FAILS in names:
        yield f"The new side fails with the old default of {listed(names[Effect.FAILS])}."
    if Effect.UNDECIDED in names:
        yield f"Whether the old {listed(names[Effect.UNDECIDED])} would undo it is open; try a larger --budget."


def _explanation(result: CellResult, tried: DefaultsTried | None) -> Iterator[doc.Block]:
    match = result.match
    if result.overall.reason:
        yield doc.Paragraph(result.overall.reason)
    if causes := [*_defaults_tried(result, tried), *_causes(result)]:
        yield doc.Bullets(causes)
    yield from _kernel_table(result)
    if breaks := differences.graph_breaks(match):
        yield _difference_table("graph break", breaks, absent="0")
    if notes := differences.notes(match):
        yield doc.Bullets(notes)
    if result.overall.regression and (failures := match.failures("new")) and failures[0].log.strip():
        yield doc.Code("\n".join(failures[0].log.strip().splitlines()[-_LOG_LINES:]))


def _differences(comparison: LiveComparison) -> Iterator[doc.Block]:
    if packages := differences.packages(comparison):
        yield doc.Details(f"Packages that differ: {len(packages)}", [_difference_table("package", packages)])
    if defaults := differences.compiler_defaults(comparison):
        changed = [setting for setting in defaults if setting.is_on_both_sides]
        added = sum(not setting.before for setting in defaults)
        gone = sum(not setting.after for setting in defaults)
        blocks: list[doc.Block] = [_difference_table("setting", changed)] if changed else []
        blocks.append(doc.Paragraph(f"{added} added and {gone} removed; --format json lists them."))
        yield doc.Details(f"Compiler defaults that changed: {len(changed)}", blocks)


def _method(comparison: LiveComparison, results: Sequence[CellResult]) -> str:
    text = (
        f"{'Interrupted after' if comparison.interrupted else 'Measured for'} {duration(comparison.seconds)}, "
        f"of a budget of {duration(comparison.budget_s)}. Tolerance {comparison.tolerance * 100:g}%; "
        f"the chance of any false alarm is at most {FALSE_ALARM_RATE:.0%}."
    )
    if any(figure.estimate.verdict is CompareVerdict.INCONCLUSIVE for result in results for figure in result.metrics):
        text += (
            f" A verdict takes at least {FEWEST_PAIRS} pairs; for what is inconclusive,"
            " try a larger --budget or --tolerance, or a quieter machine."
        )
    return text


def document(comparison: LiveComparison) -> list[doc.Block]:
    results, fields = comparison.results(), _fields(comparison)
    base, new = (comparison.sides[side] for side in SIDES)
    rows = [row for result in results for row in _rows(label(result.match.cell, fields), result)]
    builds = unlike_builds(base.environment, new.environment)
    blocks: list[doc.Block] = [
        doc.Heading(f"{new.spec.label} against {base.spec.label}"),
        doc.Paragraph(_headline(comparison, results)),
        doc.Bullets([f"base: {_side(base)}", f"new: {_side(new)}", *base.notes, *new.notes, *filter(None, [builds])]),
        doc.Table(["workload", "metric", "verdict", *SIDES, "change", "95% interval", "pairs"], rows, numbers_from=3),
        doc.Paragraph(_method(comparison, results)),
    ]
    for result in results:
        if explanation := list(_explanation(result, comparison.defaults_tried.get(result.match.cell))):
            blocks += [doc.Heading(label(result.match.cell, fields), 3), *explanation]
    blocks += _differences(comparison)
    if comparison.next_command:
        blocks += [doc.Paragraph("To find the culprit:"), doc.Code(comparison.next_command)]
    return blocks
