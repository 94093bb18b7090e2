from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import click

from speedtrap.cli import completion
from speedtrap.cli.options import format_option, store_option
from speedtrap.core.errors import UserError, require_known, unknown
from speedtrap.core.text import printable

if TYPE_CHECKING:
    from collections.abc import Iterable

    from speedtrap.core.history import Series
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
    from speedtrap.store import Store

    store, as_json = Store(store_path), output_format == "json"
    is_run = bool(run_name) and (run_name == "latest" or store.has(run_name or ""))
    if run_name and not is_run and not workload and run_name in store.workloads():
        run_name, workload = _EVERY_RUN, run_name
    if run_name and (is_run or run_name != _EVERY_RUN):
        _show_run(store, run_name, workload, config, metric, log, as_json)
    elif log:
        raise UserError("a log belongs to one run. Try `speedtrap show latest WORKLOAD --log`.")
    elif workload:
        _show_history(store, workload, config, metric, as_json)
    else:
        _list_runs(store, as_json)


def _list_runs(store: Store, as_json: bool) -> None:
    import msgspec

    from speedtrap.cli.printing import print_text
    from speedtrap.report.views import history_view

    runs = store.runs()
    if as_json:
        rows = [dict(zip(history_view.RUN_HEADERS, history_view.run_row(run), strict=True)) for run in runs]
        click.echo(msgspec.json.encode(rows))
    elif runs:
        print_text([history_view.runs_table(runs)])
    else:
        click.echo(f"No runs in {store.path}. Start one with `speedtrap run`, or bring some with `speedtrap import`.")


def _require_metric(metric: str, series: Iterable[Series]) -> None:
    require_known("metric", [metric], {each.metric for each in series})


def _show_history(store: Store, workload: str, config: str | None, metric: str | None, as_json: bool) -> None:
    import msgspec

    from speedtrap.cli.printing import print_text
    from speedtrap.report.views import history_view

    if not (series := list(store.series(workload))):
        raise unknown("workload", workload, store.workloads())
    if config and config not in (configs := {each.cell.config for each in series}):
        raise unknown("config", config, configs)
    series = [each for each in series if config in (None, each.cell.config)]
    if metric and metric != "all":
        _require_metric(metric, series)
        series = [each for each in series if each.metric == metric]
    if as_json:
        click.echo(msgspec.json.encode([vars(each) | {"runs": [run.name for run in each.runs]} for each in series]))
    else:
        print_text(history_view.history_blocks(series, None, every_metric=bool(metric)))


def _show_run(
    store: Store, name: str, workload: str | None, config: str | None, metric: str | None, log: bool, as_json: bool
) -> None:
    import msgspec

    from speedtrap.cli.printing import print_text
    from speedtrap.report.render import document
    from speedtrap.report.views import cell_view, history_view, run_view

    run = store.read(name)
    for field, wanted in (("workload", workload), ("config", config)):
        known = {getattr(outcome.cell, field) for outcome in run.outcomes}
        if wanted and wanted not in known:
            raise unknown(field, wanted, known)
        run.outcomes = [outcome for outcome in run.outcomes if wanted in (None, getattr(outcome.cell, field))]
    run.plan.cells = [outcome.cell for outcome in run.outcomes]
    folder = store.folder(run.name)
    if log:
        logs = [folder / outcome.log for outcome in run.outcomes if outcome.log and (folder / outcome.log).is_file()]
        for path in logs:
            click.echo(printable(path.read_text("utf-8", "replace")), nl=False)
        if not logs:
            click.echo("There are no logs: the run was imported, pruned, or has not reported yet.", err=True)
    elif as_json:
        click.echo(msgspec.json.encode(run))
    elif workload:
        if metric and metric != "all":
            _require_metric(metric, store.series(workload))
        so_far = [info for info in store.runs() if (info.started, info.name) <= (run.started, run.name)]
        histories = store.series(workload, None if metric == "all" else metric, runs=so_far)
        current = [series for series in histories if len(series.runs) > 1 and series.runs[-1].name == run.name]
        blocks: list[document.Block] = []
        for outcome in run.outcomes:
            blocks += cell_view.cell_blocks(run, outcome, folder)
            of_cell = (series for series in current if series.cell == outcome.cell)
            blocks += history_view.history_blocks(of_cell, _RECENT_RUNS, every_metric=bool(metric))
        print_text(blocks)
    else:
        print_text([*run_view.run_blocks(run), document.facts(run_view.provenance(run))])
