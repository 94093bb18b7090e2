"""A bisection's result as a document, and the files that it leaves."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import msgspec

from speedtrap.bisect import messages
from speedtrap.bisect.result import BisectedChange, BisectResult
from speedtrap.bisect.workspace import RESULT, SUMMARY
from speedtrap.core.text import duration, format_ratio, listed, plural
from speedtrap.envs.checkouts import short
from speedtrap.report.render import document as doc
from speedtrap.report.render.markdown import to_markdown

_HEADINGS = {"found": "found", "range": "narrowed to a range", "no_change": "no change", "inconclusive": "inconclusive"}
_MOST_SUSPECTS = 20


def write_files(result: BisectResult) -> None:
    Path(result.logs, RESULT).write_bytes(msgspec.json.encode(result) + b"\n")
    Path(result.logs, SUMMARY).write_bytes(to_markdown(blocks(result)).encode(errors="replace"))


def blocks(result: BisectResult, with_runs: bool = True) -> list[doc.Block]:
    is_narrowed = all(change.is_narrowed for change in result.changes)
    made: list[doc.Block] = [doc.Heading(f"Bisection: {_HEADINGS[result.verdict] if is_narrowed else 'not narrowed'}")]
    if result.good:
        good, bad = doc.Mono(short(result.good)), doc.Mono(short(result.bad))
        made.append(doc.Paragraph([doc.Mono(result.subject), " from ", good, " (good) to ", bad, " (bad)"]))
    for change in result.changes:
        made += [doc.Paragraph(doc.Strong(messages.sentence(change))), doc.Bullets(list(_facts(change)))]
    if not result.changes:
        made.append(doc.Paragraph(result.message[:1].upper() + result.message[1:]))
    made += [doc.Paragraph(note) for note in (result.compiler_pass, *result.notes) if note]
    # Without an answer, the figures are all that a reader has.
    if result.tried and (with_runs or result.verdict in ("range", "inconclusive")):
        rows: list[list[doc.Span]] = [
            [doc.Mono(short(tried.revision)), tried.result, str(tried.runs)] for tried in result.tried
        ]
        made.append(doc.Details("Revisions tried", [doc.Table(["Revision", "Results", "Runs"], rows, numbers_from=2)]))
    cost = f"{plural(result.builds, 'build')} and {plural(result.runs, 'run')} in {duration(result.seconds)}."
    return [*made, doc.Paragraph([cost, " Logs: ", doc.Mono(result.logs)])]


def _facts(change: BisectedChange) -> Iterator[doc.Line]:
    if len(change.suspects) == 1:
        yield [doc.Mono(change.suspects[0]), " ", change.title]
    else:
        yield f"Suspects: {listed([*map(short, change.suspects)], _MOST_SUSPECTS)}"
    if change.is_confirmed:
        interval = " to ".join(format_ratio(end, precise=True) for end in change.interval or ())
        yield [
            "Confirmed on fresh runs against ",
            doc.Mono(short(change.parent)),
            interval and f"; 95% interval {interval}",
        ]
    if change.error:
        yield f"{'Before it, a run' if change.is_fix else 'A run'} {change.error}"
    if change.within:
        yield f"Narrowed from {', then '.join(map(short, change.within))}"
    if change.changed_with:
        yield f"These could not be held fixed: {listed(change.changed_with, 4)}"
