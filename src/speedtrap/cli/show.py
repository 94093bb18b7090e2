from __future__ import annotations

from pathlib import Path

import click

from speedtrap.cli.options import format_option, store_option
from speedtrap.core.errors import unknown


@click.command("show")
@click.argument("run_name", metavar="[RUN [WORKLOAD]]", required=False)
@click.argument("workload", metavar="", required=False)
@click.option("--config", metavar="NAME", help="Only this config's cells.")
@click.option("--log", is_flag=True, help="Print the cells' whole logs, and nothing else.")
@format_option
@store_option
def command(
    run_name: str | None, workload: str | None, config: str | None, log: bool, output_format: str, store_path: Path
) -> None:
    """List the runs, show one run, or show a workload's cells in full.

    RUN may be "latest".

    \b
    Examples:
      speedtrap show latest
      speedtrap show latest resnet8 --log
    """
    import msgspec

    from speedtrap.report import cell_view, run_view, terminal
    from speedtrap.store import Store

    store, console = Store(store_path), terminal.console()
    if run_name is None:
        runs = [store.read(name) for name in store.names()]
        rows = [
            (run.name, run.started[:16].replace("T", " "), run.environment.torch_version, run_view.tally(run.outcomes))
            for run in runs
        ]
        headers = ("run", "started", "torch", "cells")
        if output_format == "json":
            click.echo(msgspec.json.encode([dict(zip(headers, row, strict=True)) for row in rows]))
        else:
            console.print(
                terminal.table(headers, rows) if rows else f"No runs in {store.path}. Start one with `speedtrap run`."
            )
        return
    run = store.read(run_name)
    for field, wanted in (("workload", workload), ("config", config)):
        known = {getattr(outcome.cell, field) for outcome in run.outcomes}
        if wanted and wanted not in known:
            raise unknown(field, wanted, known)
        run.outcomes = [outcome for outcome in run.outcomes if wanted in (None, getattr(outcome.cell, field))]
    run.plan.cells = [outcome.cell for outcome in run.outcomes]
    folder = store.folder(run.name)
    if log:
        for outcome in run.outcomes:
            if outcome.log and (folder / outcome.log).is_file():
                click.echo(terminal.printable((folder / outcome.log).read_text("utf-8", "replace")), nl=False)
    elif output_format == "json":
        click.echo(msgspec.json.encode(run))
    elif workload:
        for outcome in run.outcomes:
            cell_view.print_cell(console, run, outcome, folder)
            console.print()
    else:
        run_view.print_run(console, run)
        console.print()
        run_view.print_provenance(console, run)
