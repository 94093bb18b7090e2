from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING

import click

from speedtrap.cli.interrupts import showing_progress
from speedtrap.cli.options import python_option, settings_option, store_option
from speedtrap.core.errors import UserError
from speedtrap.core.text import printable

if TYPE_CHECKING:
    from speedtrap.plan.settings import Settings
    from speedtrap.store import Store


@click.command("cycle")
@click.option("--plan", "plan_name", metavar="NAME", help="Run this plan now, whether or not it is due.")
@click.option("--name", metavar="RUN", help="The run's name, with --plan or --merge.")
@click.option(
    "--merge",
    metavar="DIR",
    type=click.Path(file_okay=False, path_type=Path),
    help="Measure nothing: go on from the shards' stores in this folder.",
)
@click.option("--history", metavar="ADDRESS", help="The shared store, in place of the one in the settings.")
@click.option("--testing", is_flag=True, help="Measure and report, but push, post and publish nothing.")
@click.option("--dry-run", is_flag=True, help="Say what is due; do nothing.")
@python_option
@settings_option
@store_option
def command(
    plan_name: str | None,
    name: str | None,
    merge: Path | None,
    history: str | None,
    testing: bool,
    dry_run: bool,
    python: str | None,
    settings_path: Path | None,
    store_path: Path,
) -> None:
    """Do the whole night's work for every plan that is due.

    It runs the plan, saves the results, confirms suspects, reports, posts, publishes the dashboard, and bisects the
    top finding. Exits 1 on a new regression or an incomplete run, and 2 if a step failed.

    \b
    Examples:
      speedtrap cycle --plan nightly --testing
      */10 * * * * cd ~/project && speedtrap cycle >> cycle.log 2>&1
    """
    from speedtrap.automation.cycle import Cycle
    from speedtrap.automation.due import only_cycle
    from speedtrap.plan.settings import load_settings
    from speedtrap.report.render.plain import to_plain
    from speedtrap.report.views import report_view
    from speedtrap.store import Store

    if merge and (plan_name or not name):
        raise UserError("--merge needs the --name that the shards ran under, and no --plan.")
    if name and not (plan_name or merge):
        raise UserError("a scheduled run is named after its plan and time. Add --plan to choose a --name.")
    settings, store = load_settings(settings_path), Store(store_path, may_be_absent=True)
    if history:
        settings = dataclasses.replace(settings, cycle=dataclasses.replace(settings.cycle, history=history))
    if plan_name:
        settings.plan(plan_name)
    if plan_name or merge:
        if dry_run:
            click.echo(f"Would {f'run {plan_name}' if plan_name else f'merge {name}'} now.")
            return
    elif not _say_what_is_due(store, settings) or dry_run:
        return
    with only_cycle(store, wait=bool(plan_name or merge)) as alone:
        if not alone:
            click.echo("Another cycle is at work on this store, so this one starts nothing.")
            return
        with showing_progress(store) as progress:
            cycle = Cycle(store, settings, progress, python, testing)
            if merge and name:
                cycle.merge(merge, name)
            elif plan_name:
                cycle.run_by_hand(plan_name, name)
            else:
                cycle.run_due()
    for report in cycle.reports:
        click.echo(to_plain(report_view.opening(report)))
    if cycle.problems:
        raise UserError("\n".join(cycle.problems))
    raise SystemExit(cycle.exit_code)


def _say_what_is_due(store: Store, settings: Settings) -> bool:
    from speedtrap.automation.due import due_slots
    from speedtrap.plan.schedule import next_slot
    from speedtrap.runner import provenance

    now = provenance.now()
    if due := due_slots(store, settings, now):
        line = "Due: " + ", ".join(f"{slot.plan} (since {slot.time:%a %Y-%m-%d %H:%M} UTC)" for slot in due) + "."
    else:
        time, name = min(
            (next_slot(plan.schedule, now), name) for name, plan in settings.plans.items() if plan.schedule
        )
        line = f"Nothing is due. Next is {name}, on {time:%a %Y-%m-%d at %H:%M} UTC."
    click.echo(printable(line))
    return bool(due)
