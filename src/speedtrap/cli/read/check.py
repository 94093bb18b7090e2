from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import click

from speedtrap.cli import completion
from speedtrap.cli.options import existing_store, format_option, store_option
from speedtrap.core.errors import UserError
from speedtrap.core.text import plural, printable

if TYPE_CHECKING:
    from speedtrap.store import Store

_FILE = click.Path(dir_okay=False, path_type=Path)
_NEW_FILE = b"name,accuracy,graph_breaks\n"


@click.command("check")
@click.argument("run_name", metavar="[RUN]", required=False, shell_complete=completion.runs)
@click.option(
    "--base",
    metavar="RUN",
    shell_complete=completion.runs,
    help="The run to compare it with, as `report --base` does.",
)
@click.option("--expected", "paths", metavar="FILE", type=_FILE, multiple=True, help="Expected results; repeatable.")
@click.option("--actual", metavar="FILE", type=_FILE, help="A result file to check, in place of a run.")
@click.option("--update", is_flag=True, help="Write what was measured into the file, and create it if need be.")
@click.option("--flaky", metavar="WORKLOAD", multiple=True, help="Its numbers may differ, but it must run; repeatable.")
@click.option(
    "--suite", metavar="NAME", help="Which cells to check, as are the options below.  [default: by file name]"
)
@click.option("--config", metavar="NAME")
@click.option("--mode", metavar="MODE")
@click.option("--dtype", metavar="DTYPE")
@click.option("--device", metavar="NAME")
@format_option
@store_option
def command(
    run_name: str | None,
    base: str | None,
    paths: tuple[Path, ...],
    actual: Path | None,
    update: bool,
    flaky: tuple[str, ...],
    output_format: str,
    store_path: Path,
    **chosen: str | None,
) -> None:
    """Compare a run with another run, or with files of expected results.

    RUN is the latest by default. Exits 1 if anything got worse or is missing; an improvement passes.

    \b
    Examples:
      speedtrap check --base last-release
      speedtrap check --expected expected.csv --update
      speedtrap check --expected inductor_torchbench_training.csv
    """
    if base and not (paths or actual or update or flaky or any(chosen.values())):
        raise SystemExit(_check_base(store_path, run_name or "latest", base, output_format))
    if base or not paths:
        raise UserError("give either --base RUN by itself, or --expected FILE.")
    from speedtrap.analysis.gate import CheckVerdict
    from speedtrap.cli.printing import print_document
    from speedtrap.formats import importer
    from speedtrap.formats.common.csv_table import errors_in
    from speedtrap.formats.upstream import checking
    from speedtrap.formats.upstream.expected import ExpectedFile
    from speedtrap.report.views import check_view
    from speedtrap.store.imported import Column

    chosen |= {name: (chosen[name] or "").lower() for name in ("mode", "dtype", "device")}
    filters = {name: value for name, value in chosen.items() if value}
    if actual and run_name:
        raise UserError("give either a run or --actual.")
    if actual:
        with errors_in(actual):
            column = Column(**{name: value or "" for name, value in chosen.items()})
            run = importer.read_unstored(actual, importer.Given(column=column))
    else:
        run = (store := existing_store(store_path)).read(run_name or "latest")
        if run_name in (None, "latest"):
            _warn_of_undated_runs(store)
    files, judgements = [], []
    for path in paths:
        with errors_in(path):
            if not path.exists() and not update:
                raise UserError("there is no such file. To create it from this run, add --update.")
            files.append(ExpectedFile(path, None if path.exists() else _NEW_FILE))
            judgements += checking.check(run, files[-1], filters, flaky)
    print_document(output_format, judgements, lambda: list(check_view.judgement_blocks(run.name, judgements, update)))
    if update:
        judgements = []
        for file in files:
            click.echo(f"Updated {plural(file.save(), 'row')} of {file.path}.", err=True)
            # An update cannot accept everything: a missing workload still fails.
            judgements += checking.check(run, ExpectedFile(file.path), filters, flaky) if file.path.exists() else []
        if left := sorted({check.workload for check in judgements if check.verdict is CheckVerdict.FAILED}):
            click.echo(printable(f"Still failing, since the run has no result: {', '.join(left)}."), err=True)
    verdicts = {judgement.verdict for judgement in judgements}
    if not verdicts - {CheckVerdict.UNLISTED}:
        raise UserError(f"nothing was checked: the run {run.name} and the file have no workload to compare.")
    raise SystemExit(1 if CheckVerdict.FAILED in verdicts else 2 if CheckVerdict.UNDECIDED in verdicts else 0)


def _check_base(store_path: Path, name: str, base: str, output_format: str) -> int:
    from speedtrap.cli.printing import print_document
    from speedtrap.report.model import make_report
    from speedtrap.report.views.report_view import opening

    report = make_report(store := existing_store(store_path), name, base)
    if name == "latest":
        _warn_of_undated_runs(store)
    print_document(output_format, report, lambda: opening(report))
    if report.verdict == "not compared":
        raise UserError(f"too little was checked: most cells of {report.run} have no comparable result in {base}.")
    return int(report.verdict != "no new regression")


def _warn_of_undated_runs(store: Store) -> None:
    """They sort first, and by name, so the one just imported need not be the one that would be checked."""
    *earlier, latest = store.runs()
    if earlier and not latest.started:
        raise UserError(
            "no run has a date, so none is known to be the latest. Name the run: `speedtrap show` lists them."
        )
    if undated := [run.name for run in earlier if not run.started]:
        click.echo(f"Checking {latest.name}. A run without a date, such as {undated[-1]}, must be named.", err=True)
