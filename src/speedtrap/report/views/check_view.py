"""How a run compared with its expected results."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterator, Sequence

from speedtrap.analysis.gate import CheckVerdict, Judgement
from speedtrap.core.text import plural, tally
from speedtrap.report.render import document as doc

_TONES: dict[CheckVerdict, doc.Tone] = {CheckVerdict.FAILED: "bad", CheckVerdict.IMPROVED: "good"}
_ADVICE = {
    CheckVerdict.FAILED: "If a change is meant, accept it with --update.",
    CheckVerdict.UNDECIDED: "Some graph breaks cannot be compared with this file. Once, on a run that you trust, add "
    "--update: it records speedtrap's own counts beside upstream's.",
    CheckVerdict.IMPROVED: "To require the improvement of later runs, add --update.",
}


def judgement_blocks(run_name: str, judgements: Sequence[Judgement], updating: bool) -> Iterator[doc.Block]:
    order = list(CheckVerdict)
    for file, of_file in itertools.groupby(judgements, lambda check: check.file):
        checks = sorted(of_file, key=lambda check: order.index(check.verdict))
        rows = [
            (
                doc.Strong(check.verdict.value, _TONES.get(check.verdict, "doubt")),
                f"{check.workload} {check.dtype}".strip(),
                check.subject,
                check.expected,
                check.actual,
                check.note,
            )
            for check in checks
            if check.verdict is not CheckVerdict.OK
        ]
        if rows:
            yield doc.Table(["verdict", "workload", "what", "expected", "actual", ""], rows)
        counts = collections.Counter(check.verdict.value for check in checks)
        yield doc.Paragraph(f"{run_name} against {file}: {plural(len(checks), 'check')}, {tally(counts)}.")
    verdicts = {check.verdict for check in judgements}
    if not updating and (advice := next((text for verdict, text in _ADVICE.items() if verdict in verdicts), "")):
        yield doc.Paragraph(advice)
