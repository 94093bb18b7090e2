from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import click

from speedtrap.cli import completion
from speedtrap.cli.options import existing_store, format_option, only, store_option
from speedtrap.core.errors import UserError, require_known, unknown
from speedtrap.core.text import printable

if TYPE_CHECKING:
    from speedtrap.core.run import Run
    from speedtrap.store import Store

_EVERY_RUN = "all"
_RECENT_RUNS = 10


@click.command("show")
@click.argument("run_name", metavar="[RUN [WORKLOAD]]", required=False, shell_complete=completion.runs)
@click.argument("workload", metavar="", required=False)
@click.option("--config", metavar="NAME", shell_complete=completion.configs, help="Only this config's cells.")
@click.option("--metric", metavar="NAME", help='In a history: only this metric, or "all".')
@click.option("--log", is_flag=True, help="Print the cells' whole logs, and nothing else.")
@format_option
@store_option
def command(
    run_name: str | None,
    workload: str | None,
    config: str | None,
    metric: str | None,
    log: bool,
    output_format: str,
    store_path: Path,
) -> None:
    """Show the runs, one run, or a workload and its history.

    RUN may be "latest", or "all" for a workload's whole history.

    \b
    Examples:
      speedtrap show latest
      speedtrap show latest resnet8 --log
      speedtrap show all resnet8 --config default
    """
    store = existing_store(store_path)
    is_run = bool(run_name) and (run_name == "latest" or store.has(run_name or ""))
    if run_name and not is_run and not workload and next(store.series(run_name), None):
        run_name, workload = _EVERY_RUN, run_name
    if run_name and (is_run or run_name != _EVERY_RUN):
        run = store.read(run_name)
        run.outcomes = only(run.outcomes, "workload", workload, lambda outcome: outcome.cell.workload)
        run.outcomes = only(run.outcomes, "config", config, lambda outcome: outcome.cell.config)
        run.plan.cells = [outcome.cell for outcome in run.outcomes]
        if log:
            _show_logs(store, run)
        else:
            _show_run(store, run, workload, metric, output_format)
    elif log:
        raise UserError("a log belongs to one run. Try `speedtrap show latest WORKLOAD --log`.")
    elif workload:
        _show_history(store, workload, config, metric, output_format)
    else:
        _list_runs(store, output_format)


def _list_runs(store: Store, output_format: str) -> None:
    from speedtrap.cli.printing import print_document
    from speedtrap.report.views.history_view import RUN_HEADERS, run_row, runs_table

    if (runs := store.runs()) or output_format == "json":
        rows = [dict(zip(RUN_HEADERS, run_row(run), strict=True)) for run in runs]
        print_document(output_format, rows, lambda: [runs_table(runs)])
    else:
        click.echo(f"No runs in {store.path}. Start one with `speedtrap run`, or bring some with `speedtrap import`.")


def _show_history(store: Store, workload: str, config: str | None, metric: str | None, output_format: str) -> None:
    from speedtrap.cli.printing import print_document
    from speedtrap.report.views.history_view import history_blocks

    if not (found := list(store.series(workload))):
        raise unknown("workload", workload, store.workloads())
    found = only(found, "config", config, lambda series: series.cell.config)
    found = only(found, "metric", None if metric == "all" else metric, lambda series: series.metric)
    rows = [vars(series) | {"runs": [run.name for run in series.runs]} for series in found]
    print_document(output_format, rows, lambda: list(history_blocks(found, None, every_metric=bool(metric))))


def _show_logs(store: Store, run: Run) -> None:
    logs = [path for outcome in run.outcomes if (path := store.log_path(run.name, outcome))]
    for path in logs:
        click.echo(printable(path.read_text("utf-8", "replace")), nl=False)
    if not logs:
        click.echo("There are no logs: the run was imported, pruned, or has not reported yet.", err=True)


def _show_run(store: Store, run: Run, workload: str | None, metric: str | None, output_format: str) -> None:
    from speedtrap.cli.printing import print_document, print_text
    from speedtrap.core.secrets import scrubbed_outcome
    from speedtrap.report.facts import run_facts
    from speedtrap.report.render import document
    from speedtrap.report.views import cell_view, history_view, run_view

    if output_format == "json":
        # Reading a run does not unpack its generated code to look for secrets.
        run.outcomes = [scrubbed_outcome(outcome) if outcome.code_hash else outcome for outcome in run.outcomes]
    if output_format == "json" or not workload:
        print_document(output_format, run, lambda: [*run_view.run_blocks(run), document.facts(run_facts(run).items())])
        return
    if one_metric := None if metric == "all" else metric:
        require_known("metric", [one_metric], {series.metric for series in store.series(workload)})
    so_far = [info for info in store.runs() if (info.started, info.name) <= (run.started, run.name)]
    histories = store.series(workload, one_metric, runs=so_far)
    current = [series for series in histories if len(series.runs) > 1 and series.runs[-1].name == run.name]
    blocks: list[document.Block] = []
    for outcome in run.outcomes:
        blocks += cell_view.cell_blocks(store, run, outcome)
        of_cell = (series for series in current if series.cell == outcome.cell)
        blocks += history_view.history_blocks(of_cell, _RECENT_RUNS, every_metric=bool(metric))
    print_text(blocks)
