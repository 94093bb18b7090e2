"""How a run held against its expected results, in the terminal."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Sequence

from rich.console import Console
from rich.text import Text

from speedtrap.analysis.gate import Judgement, Verdict
from speedtrap.report.terminal import plural, printable, table

_STYLES = {Verdict.FAILED: "bold red", Verdict.IMPROVED: "green"}
_ADVICE = {
    Verdict.FAILED: "If a change is meant, accept it with --update.",
    Verdict.UNDECIDED: "Some graph breaks cannot be compared with this file. Once, on a run that you trust, add "
    "--update: it records speedtrap's own counts beside upstream's.",
    Verdict.IMPROVED: "To hold later runs to the improvement, add --update.",
}


def print_judgements(console: Console, run_name: str, judgements: Sequence[Judgement], updating: bool) -> None:
    order = list(Verdict)
    for file, of_file in itertools.groupby(judgements, lambda each: each.file):
        checks = sorted(of_file, key=lambda each: order.index(each.verdict))
        rows: list[list[str | Text]] = [
            [
                Text(each.verdict.value, _STYLES.get(each.verdict, "yellow")),
                f"{each.workload} {each.dtype}".strip(),
                each.subject,
                each.expected,
                each.actual,
                each.note,
            ]
            for each in checks
            if each.verdict is not Verdict.OK
        ]
        if rows:
            console.print(table(["verdict", "workload", "what", "expected", "actual", ""], rows))
            console.print()
        counts = collections.Counter(each.verdict for each in checks)
        tally = ", ".join(f"{count} {verdict.value}" for verdict, count in counts.items())
        console.print(printable(f"{run_name} against {file}: {plural(len(checks), 'check')}, {tally}."), soft_wrap=True)
    verdicts = {each.verdict for each in judgements}
    if not updating and (advice := next((text for verdict, text in _ADVICE.items() if verdict in verdicts), "")):
        console.print(advice)
