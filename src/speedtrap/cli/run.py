from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from speedtrap.cli.options import format_option, python_option, settings_option, store_option
from speedtrap.core.errors import UserError

if TYPE_CHECKING:
    from speedtrap.core.run import Plan
    from speedtrap.store import Store


@click.command("run")
@click.argument("suites", nargs=-1, metavar="[SUITE[:NAME] | FILE.py[:NAME]]...")
@click.option("--config", "configs", metavar="NAME", multiple=True, help="A config or Dynamo backend; repeatable.")
@click.option("--mode", "modes", metavar="MODE", multiple=True, help="inference (default) or training; repeatable.")
@click.option(
    "--dtype", "dtypes", metavar="DTYPE", multiple=True, help="float32 (default), bfloat16, float16 or amp; repeatable."
)
@click.option(
    "--device", metavar="NAME", default="", help="cpu, cuda, cuda:0,1 or a plug-in's.  [default: cuda if present]"
)
@python_option
@click.option(
    "--plan", "plan_name", metavar="NAME", default="", help="A plan from the settings; other options override it."
)
@click.option(
    "--dashboard-tag", metavar="TAG", default="", help="Modes and configs as PyTorch's dashboard spells them."
)
@click.option("-k", "--select", metavar="REGEX", multiple=True, help="Only workloads whose name matches.")
@click.option("-x", "--exclude", metavar="REGEX", multiple=True, help="No workloads whose name matches.")
@click.option("--no-skip", is_flag=True, help="Also run what the suites' lists skip.")
@click.option("--batch-size", type=int, metavar="N", help="In place of each workload's own.")
@click.option("--threads", type=int, metavar="N", help="Threads for torch's CPU kernels.")
@click.option("--workers", type=int, metavar="N", help="Cells at once, each on its own GPU or cores.  [default: 1]")
@click.option("--timeout", type=float, metavar="SECONDS", help="For each cell.  [default: 2000]")
@click.option(
    "--memory-cap", "memory_cap_gb", type=float, metavar="GB", help="For each cell.  [default: 90% of what is free]"
)
@click.option("--warm-compile", is_flag=True, help="Also time a compile on the filled cache.")
@click.option("--explain", is_flag=True, help="Also keep profiler traces and the generated code.")
@click.option("--name", metavar="RUN", help="The run's name.  [default: the time, in UTC]")
@click.option("--trigger", metavar="TEXT", help="What started the run.  [default: the CI event, or manual]")
@click.option("--resume", is_flag=True, help="Finish the run named by --name, or the latest unfinished one.")
@click.option("--dry-run", is_flag=True, help="List the cells and the expected time; measure nothing.")
@format_option
@settings_option
@store_option
def command(
    python: str | None,
    plan_name: str,
    explain: bool,
    name: str | None,
    trigger: str | None,
    resume: bool,
    dry_run: bool,
    output_format: str,
    settings_path: Path | None,
    store_path: Path,
    **chosen: Any,
) -> None:
    """Compile workloads, check them against eager, and measure them.

    With no argument it runs the smoke suite.

    \b
    Examples:
      speedtrap run models.py --config default --config freezing
      speedtrap run timm_models:resnet50 --mode training --dtype amp
    """
    import json

    from speedtrap.cli.interrupts import interruptible
    from speedtrap.formats import tidy
    from speedtrap.plan.selection import Selection
    from speedtrap.plan.settings import load_settings
    from speedtrap.report import run_view, terminal
    from speedtrap.report.progress import ProgressView
    from speedtrap.runner.resume import resume_run
    from speedtrap.runner.session import Session
    from speedtrap.store import Store

    if plan_name and chosen["dashboard_tag"]:
        raise UserError("give either --plan or --dashboard-tag.")
    if resume and dry_run:
        raise UserError("--resume measures, and --dry-run does not. `speedtrap show RUN` lists what is missing.")
    settings, store, selection = load_settings(settings_path), Store(store_path), Selection(**chosen)
    if plan_name:
        selection = settings.plan(plan_name).overridden_by(selection)
    if dry_run:
        with Session(selection, settings, python) as session:
            plan = session.plan(plan_name)
        _print_plan(plan, store, name, selection.workers or len(selection.device_indices) or 1, output_format)
        return
    with ProgressView(terminal.console(stderr=True), store) as progress, interruptible(progress):
        if resume:
            run = resume_run(store, name, selection, settings, python, progress)
        else:
            with Session(selection, settings, python) as session:
                run = session.start(store, session.plan(plan_name, explain), name, trigger, progress)
    if output_format == "json":
        click.echo(json.dumps(tidy.records(run)))
    else:
        console = terminal.console()
        run_view.print_run(console, run)
        if explain:
            console.print(f"Traces and generated code: {store.folder(run.name) / 'explain'}", soft_wrap=True)
        if run.failed:
            console.print(f"For a cell's details and log: speedtrap show {run.name} WORKLOAD", soft_wrap=True)
    raise SystemExit(int(run.failed))


def _print_plan(plan: Plan, store: Store, name: str | None, workers: int, output_format: str) -> None:
    import json

    from speedtrap.formats import tidy
    from speedtrap.report import run_view, terminal

    if output_format == "json":
        click.echo(json.dumps([tidy.planned_record(name, cell) for cell in plan.cells]))
    else:
        run_view.print_plan(terminal.console(), plan, store.past_seconds(plan.cells), workers)
