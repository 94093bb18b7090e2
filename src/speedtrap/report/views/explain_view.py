"""A cell's explanation: the answer, what to try, and then what the answer rests on."""

from __future__ import annotations

import itertools
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence

from speedtrap.analysis.explanation.causes import MOST_NAMED, milliseconds, seconds
from speedtrap.analysis.explanation.changes import ChangedPart, parts
from speedtrap.analysis.explanation.of_cell import Explanation, Recorded
from speedtrap.core.groups import distinct
from speedtrap.envs.checkouts import short
from speedtrap.report.render import document as doc

_MOST_DIFF_LINES, _MOST_CHANGES = 80, 12


def _shares(heading: str, values: Mapping[str, float], show: Callable[[float], str]) -> Iterator[doc.Block]:
    if total := sum(values.values()):
        ranked = sorted(values.items(), key=lambda item: -item[1])
        rows = [[name, show(value), f"{value / total:.0%}"] for name, value in ranked if value >= total / 200]
        yield doc.Table([heading, "time", "share"], rows, numbers_from=1)


def _parts_table(heading: str, found: Sequence[ChangedPart], show: Callable[[float], str]) -> Iterator[doc.Block]:
    rows = [
        [name, show(base) if base else "none", show(new) if new else "none", "+-"[new < base] + show(abs(new - base))]
        for name, base, new in found
        if base or new
    ]
    if rows:
        yield doc.Table([heading, "base", "new", "change"], rows, numbers_from=1)


def _places(side: Recorded, against_base: bool) -> Iterator[doc.Block]:
    """Unless the answer has named them all."""
    if len(side.graph_breaks) > MOST_NAMED * (not against_base):
        yield doc.Table(["graph break at", "reason"], [[str(one.place), one.reason] for one in side.graph_breaks])
    if len(side.recompiles) > MOST_NAMED * (not against_base):
        rows = [[str(one.place), str(one.count), one.guard] for one in side.recompiles]
        yield doc.Table(["recompile at", "times", "guard that failed"], rows)


def _code_diff(text: str) -> Iterator[doc.Block]:
    if not (lines := text.splitlines()):
        yield doc.Paragraph("The source that changed was not kept. For a diff, make both runs with --explain.")
        return
    yield doc.Code("\n".join(lines[:_MOST_DIFF_LINES]), "diff")
    if len(lines) > _MOST_DIFF_LINES:
        yield doc.Paragraph(f"{len(lines) - _MOST_DIFF_LINES:,} more lines; --format json has them all.")


def _against(explanation: Explanation, base: Recorded) -> Iterator[doc.Block]:
    yield from _parts_table("kernel", explanation.kernels, milliseconds)
    yield from _parts_table("compile phase", parts(base.phases_s, explanation.new.phases_s), seconds)
    if explanation.code_diff is not None:
        yield from _code_diff(explanation.code_diff)
    if changes := explanation.environment:
        rows = [
            [one.label, *((short(end) if "commit" in one.name else end) or "none" for end in (one.before, one.after))]
            for one in changes[:_MOST_CHANGES]
        ]
        yield doc.Table(["environment", "base", "new"], rows, total=len(changes))


def explanation_blocks(explanation: Explanation) -> Iterator[doc.Block]:
    new, base = explanation.new, explanation.base
    runs = f"  {new.run} against {base.run}" if base else ""
    yield doc.Paragraph((doc.Strong(str(explanation.cell)), "  ", doc.status_span(new.status), runs))
    yield doc.Bullets([cause.text for cause in explanation.causes] or ["It recorded nothing that explains it."])
    if advice := distinct(cause.advice for cause in explanation.causes if cause.advice):
        yield doc.Heading("What to try", 3)
        yield doc.Bullets(advice)
    yield from _places(new, bool(base))
    if base:
        yield from _against(explanation, base)
    else:
        yield from _shares("kernel", new.kernels_ms, milliseconds)
        yield from _shares("in eager", new.eager_kernels_ms, milliseconds)
        yield from _shares("compile phase", new.phases_s, seconds)
        if new.passes_s:
            rows = [[name, seconds(value)] for name, value in new.passes_s.items()]
            yield doc.Table(["longest passes", "time"], rows, numbers_from=1)
    absent = (
        f"{what} not measured{f' in {side.run}' if base else ''}: {why}"
        for side in filter(None, (new, base))
        for what, why in side.not_measured.items()
    )
    traces = (f"trace: {shlex.join(['tlparse', trace])}" for trace in new.traces)
    log = [f"log: {new.log}"] if new.log and new.status.failed else []
    if lines := list(itertools.chain(absent, traces, log)):
        yield doc.Bullets(lines, "")
