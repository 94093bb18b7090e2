"""What an import did, in the terminal."""

from __future__ import annotations

from rich.console import Console

from speedtrap.core.cell import UNKNOWN
from speedtrap.formats.importer import Report
from speedtrap.report.history_view import print_runs
from speedtrap.report.terminal import plural, printable
from speedtrap.store import Store

_RUNS_SHOWN = 30


def print_report(console: Console, report: Report, store: Store) -> None:
    added = [run for run in store.runs() if report.runs.get(run.name)] if report.runs else []
    if added:
        print_runs(console, added[-_RUNS_SHOWN:])
        console.print()
    for reason, files in report.set_aside.items():
        others = f" and {len(files) - 1} more" * (len(files) > 1)
        console.print(printable(f"Set aside {files[0]}{others}: {reason}."), soft_wrap=True)
    unchanged = [name for name, changed in report.runs.items() if not changed]
    already = f" Already here: {unchanged[0] if len(unchanged) == 1 else plural(len(unchanged), 'run')}."
    if report.runs:
        summary = f"Read {plural(report.files_read, 'file')}; {plural(len(added), 'run')} added or extended."
        console.print(summary + already * bool(unchanged), soft_wrap=True)
    if added:
        cells = [vars(result.cell) for result in store.results(added[-1].name)]
        unknown = dict.fromkeys(name for cell in cells for name, value in cell.items() if value == UNKNOWN)
        if options := [f"--{name}" for name in (*unknown, *["date"] * (not added[-1].started))]:
            console.print(f"Unknown in {added[-1].name}, since no file says: {', '.join(options)}.", soft_wrap=True)
