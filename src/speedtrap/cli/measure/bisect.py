from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from speedtrap.cli.interrupts import exiting_on_signals
from speedtrap.cli.options import (
    document_format_option,
    existing_store,
    positive,
    python_option,
    settings_option,
    store_option,
    take,
)
from speedtrap.core.errors import UserError

if TYPE_CHECKING:
    from speedtrap.bisect.request import BisectRequest
    from speedtrap.bisect.result import BisectResult


@click.command("bisect")
@click.argument("command", metavar="-- COMMAND...", nargs=-1, type=click.UNPROCESSED)
@click.option("--repo", metavar="DIR", help="Search this git repository's commits.")
@click.option("--package", metavar="NAME", help="Search this package's versions.")
@click.option("--finding", metavar="ID", help="Take the cell and both ends from a finding, and attach the result.")
@click.option("--good", metavar="REV", default="", help="If it is newer than the bad end, the search is for the fix.")
@click.option("--bad", metavar="REV", default="", help="A commit, tag, branch or version, as is --good.")
@click.option("--build", metavar="COMMAND", help="Run once in each commit's checkout; if it fails, that is skipped.")
@click.option("--with", "requirements", metavar="REQUIREMENT", multiple=True, help="Install this too; repeatable.")
@click.option(
    "--type",
    "kind",
    type=click.Choice(["performance", "functional"], case_sensitive=False),
    help="Go by the figure on the last line of output, or by the exit code.  [default: by what the ends print]",
)
@click.option("--figure", metavar="REGEX", help="The figure is in this pattern's group, where it last matches.")
@click.option(
    "--threshold",
    "threshold_percent",
    metavar="PERCENT",
    type=positive,
    help="The least change that counts.  [default: 10]",
)
@click.option("--workload", metavar="FILE.py:NAME|SUITE:NAME", help="Measure this, in place of a command.")
@click.option(
    "--metric",
    metavar="NAME",
    help="A metric or status: of the workload, or of COMMAND measured as a script.  [default: latency_ms]",
)
@click.option("--config", metavar="NAME", help="Which cell of the workload, as are the five options below.")
@click.option("--mode", metavar="MODE")
@click.option("--dtype", metavar="DTYPE")
@click.option("--device", metavar="NAME", default="")
@click.option("--batch-size", metavar="N", type=int)
@click.option("--threads", metavar="N", type=int)
@python_option
@settings_option
@click.option("--nightlies", metavar="INDEX", help="Narrow a release to the nightly wheels on this index.")
@click.option("--source", metavar="DIR|URL", help="Narrow a version to a commit, by building wheels from here.")
@click.option("--recipe", type=click.Choice(["pytorch"]), help="Build the commits of --repo as PyTorch's.")
@click.option(
    "--timeout", "timeout_s", metavar="SECONDS", type=positive, help="A run that takes longer is slow, or has failed."
)
@click.option(
    "--budget", "budget_s", metavar="SECONDS", type=positive, help="Then stop, with the range reached so far."
)
@click.option(
    "--logs",
    metavar="DIR",
    type=click.Path(file_okay=False, path_type=Path),
    help="For the logs and the summary.  [default: in the store]",
)
@click.option("--job-summary", is_flag=True, help="Add the result to the summary of this GitHub Actions job.")
@document_format_option
@store_option
def command(finding: str | None, job_summary: bool, output_format: str, store_path: Path, **options: Any) -> None:
    """Find the commit, release or nightly that made a command slower, or made it fail.

    COMMAND runs in a private checkout of each commit, or with each version's environment first on PATH. It exits 0
    to pass and 125 to skip, or prints a figure such as `12.5 ms` on its last line. A search that was stopped goes on
    when it is started again. Exits 0 with any verdict, and 2 if the ends or the input will not do.

    \b
    Examples:
      speedtrap bisect --repo . --good v1.2 --bad main --build make -- ./benchmark
      speedtrap bisect --package torch --good 2.5.1 --bad 2.9.1 -- python speed.py
      speedtrap bisect --package torch --good 2.6.0 --bad 2.9.1 --workload models.py:Mlp
      speedtrap bisect --repo . --good v1.2 --bad main --metric latency_ms -- python train.py
      speedtrap bisect --finding 3fa9c2d1
    """
    from speedtrap.bisect.request import BisectRequest
    from speedtrap.report.views.bisect_view import write_files

    result = None

    def keep(latest: BisectResult) -> None:
        nonlocal result
        write_files(result := latest)

    request = BisectRequest(store_path, lambda line: click.echo(line, err=True), keep, **take(BisectRequest, options))
    if any(options.values()) and (finding or not (options["workload"] or options["metric"])):
        raise UserError("--config, --python and the like go with --workload or --metric, and those not with --finding.")
    try:
        with exiting_on_signals(lambda: _show(result, output_format, job_summary)):
            _search(finding, request, options)
    except UserError:
        # People read the error. A program still gets a verdict, and no culprit.
        _show(result, output_format if output_format != "text" else None, job_summary)
        if result and result.builds:
            click.echo(f"Logs: {result.logs}", err=True)
        raise
    _show(result, output_format, job_summary)


def _search(finding: str | None, request: BisectRequest, cell: dict[str, Any]) -> BisectResult:
    from speedtrap.bisect.of_command import bisect_command

    if finding is None and not (cell["workload"] or cell["metric"]):
        return bisect_command(request)
    from speedtrap.analysis.findings.review import review
    from speedtrap.bisect.of_cell import bisect_finding, bisect_workload
    from speedtrap.plan.selection import Selection

    if finding is None:
        named: dict[str, Any] = {f"{name}s": (cell[name],) for name in ("config", "mode", "dtype") if cell[name]}
        if cell["workload"]:
            named["suites"] = (cell["workload"],)
        elif request.command:
            named["command"], request = tuple(request.command), replace(request, command=())
        else:
            raise UserError("--metric is of a --workload, or of the script that follows --. Give one of them.")
        selection = Selection(**named, **take(Selection, cell))
        return bisect_workload(selection, request, cell["metric"], cell["python"], cell["settings_path"])
    return bisect_finding(store := existing_store(request.store), review(store).finding(finding), request)


def _show(result: BisectResult | None, output_format: str | None, job_summary: bool) -> None:
    from speedtrap.cli.printing import print_document
    from speedtrap.report.views import bisect_view

    if not result:
        return
    if output_format:
        print_document(output_format, result, lambda: bisect_view.blocks(result, with_runs=output_format != "text"))
    if job_summary:
        from speedtrap.report.github.posting import Destination, send

        for done in send(bisect_view.blocks(result), "bisect", Destination(job_summary=True)):
            click.echo(done, err=True)
