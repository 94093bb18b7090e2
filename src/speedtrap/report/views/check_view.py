"""How a run held against its expected results."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterator, Sequence

from speedtrap.analysis.gate import CheckVerdict, Judgement
from speedtrap.core.text import plural
from speedtrap.report.render import document as doc

_TONES: dict[CheckVerdict, doc.Tone] = {CheckVerdict.FAILED: "bad", CheckVerdict.IMPROVED: "good"}
_ADVICE = {
    CheckVerdict.FAILED: "If a change is meant, accept it with --update.",
    CheckVerdict.UNDECIDED: "Some graph breaks cannot be compared with this file. Once, on a run that you trust, add "
    "--update: it records speedtrap's own counts beside upstream's.",
    CheckVerdict.IMPROVED: "To hold later runs to the improvement, add --update.",
}


def judgement_blocks(run_name: str, judgements: Sequence[Judgement], updating: bool) -> Iterator[doc.Block]:
    order = list(CheckVerdict)
    for file, of_file in itertools.groupby(judgements, lambda each: each.file):
        checks = sorted(of_file, key=lambda each: order.index(each.verdict))
        rows = [
            (
                doc.Strong(each.verdict.value, _TONES.get(each.verdict, "doubt")),
                f"{each.workload} {each.dtype}".strip(),
                each.subject,
                each.expected,
                each.actual,
                each.note,
            )
            for each in checks
            if each.verdict is not CheckVerdict.OK
        ]
        if rows:
            yield doc.Table(["verdict", "workload", "what", "expected", "actual", ""], rows)
        counts = collections.Counter(each.verdict for each in checks)
        tally = ", ".join(f"{count} {verdict.value}" for verdict, count in counts.items())
        yield doc.Paragraph(f"{run_name} against {file}: {plural(len(checks), 'check')}, {tally}.")
    verdicts = {each.verdict for each in judgements}
    if not updating and (advice := next((text for verdict, text in _ADVICE.items() if verdict in verdicts), "")):
        yield doc.Paragraph(advice)
