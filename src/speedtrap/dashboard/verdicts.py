"""What the overview says of a run. The newest gets the report's own verdict; an older one is seen with hindsight."""

from __future__ import annotations

from collections.abc import Mapping

from speedtrap.analysis import absences, timeline
from speedtrap.analysis.findings.review import Review
from speedtrap.analysis.two_runs import compare_results, run_difference
from speedtrap.core.text import plural
from speedtrap.dashboard.lines import Json
from speedtrap.report.model import make_report
from speedtrap.store import Store

_TONES = {"regressed": "bad", "incomplete": "bad", "suspected": "warn", "no new regression": "good"}
_COMPARED_WITH_BASES = 10


def _verdict(tone: str, text: str) -> Json:
    return {"tone": tone, "text": text}


def _reported(store: Store, review: Review, run: str) -> Json:
    report = make_report(store, run, reviewed=review)
    new = f": {plural(len(report.new_findings), 'new finding')}" if report.new_findings else ""
    return _verdict(_TONES.get(report.verdict, "plain"), report.verdict.capitalize() + new)


def _with_hindsight(review: Review, run: str) -> Json:
    states = [finding.state for finding in review.findings if finding.first_run == run and finding.regressions]
    if not states:
        return _verdict("good", "No finding began in this run")
    tone = "warn" if set(states) == {"suspected"} else "bad"
    return _verdict(tone, f"{plural(len(states), 'finding')} began in this run")


def _against_base(store: Store, review: Review, base_index: int, index: int) -> Json:
    base, run = review.everything.runs[base_index], review.everything.runs[index]
    results = absences.with_absent_results(store.results(run.name), review.everything, index)
    cells = compare_results(store.results(base.name), results)
    found = run_difference(review.history, review.limits, base, run, cells)
    if worse := {change.cell for change in (*found.newly_failing, *found.worse)}:
        tone = "bad" if found.newly_failing else "warn"
        return _verdict(tone, f"{plural(len(worse), 'cell')} worse than in {base.name}")
    return _verdict("good", f"No worse than {base.name}") if found.compared else _verdict("plain", "Not compared")


def verdicts(store: Store, review: Review, bases: Mapping[int, int | None]) -> list[Json]:
    """For every run. Branch and manual runs have no findings, so the newest few are compared with their bases."""
    runs = review.everything.runs
    names, main_line = [run.name for run in runs], timeline.main_line(runs)
    found = {index: _with_hindsight(review, names[index]) for index in main_line}
    for index in sorted(bases.keys() - found.keys())[-_COMPARED_WITH_BASES:]:
        if (base := bases[index]) is not None:
            found[index] = _against_base(store, review, base, index)
    for index in absences.incomplete(review.everything).nonzero()[0].tolist():
        if found.get(index, {}).get("tone") != "bad":
            found[index] = _verdict("bad", "Incomplete")
    for index in main_line[-1:]:
        found[index] = _reported(store, review, names[index])
    return [found.get(index, _verdict("plain", "Outside the main line's history")) for index in range(len(names))]
