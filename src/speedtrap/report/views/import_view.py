"""What an import did."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from speedtrap.core.cell import UNKNOWN
from speedtrap.core.text import listed, plural
from speedtrap.formats.importer import ImportReport
from speedtrap.report.render import document as doc
from speedtrap.report.views.history_view import runs_table
from speedtrap.store import Store
from speedtrap.store.results import RunInfo

_RUNS_SHOWN = 30


def _lines(report: ImportReport, store: Store, added: Sequence[RunInfo]) -> Iterator[str]:
    for reason, files in report.set_aside.items():
        yield f"Set aside {listed(files, 2)}: {reason}."
    unchanged = [name for name, changed in report.runs.items() if not changed]
    already = f" Already here: {unchanged[0] if len(unchanged) == 1 else plural(len(unchanged), 'run')}."
    if report.runs:
        summary = f"Read {plural(report.files_read, 'file')}; {plural(len(added), 'run')} added or extended."
        yield summary + already if unchanged else summary
    if added:
        cells = [vars(result.cell) for result in store.results(added[-1].name)]
        unknown = dict.fromkeys(name for cell in cells for name, value in cell.items() if value == UNKNOWN)
        if options := [f"--{name}" for name in (unknown if added[-1].started else [*unknown, "date"])]:
            yield f"Unknown in {added[-1].name}, since no file says: {', '.join(options)}."


def import_blocks(report: ImportReport, store: Store) -> Iterator[doc.Block]:
    added = [run for run in store.runs() if report.runs.get(run.name)] if report.runs else []
    if added:
        yield runs_table(added[-_RUNS_SHOWN:])
    yield doc.Bullets(list(_lines(report, store, added)), "")
