from __future__ import annotations

import dataclasses
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from speedtrap.cli import completion
from speedtrap.cli.interrupts import showing_progress
from speedtrap.cli.options import TakesAScript, format_option, python_option, settings_option, store_option, take
from speedtrap.core.errors import UserError

if TYPE_CHECKING:
    from speedtrap.core.run import Run
    from speedtrap.runner.launch import RunRequest
    from speedtrap.store import Store


@click.command("run", cls=TakesAScript)
@click.argument("suites", nargs=-1, metavar="[SUITE[:NAME] | FILE.py[:NAME]]... [-- COMMAND...]")
@click.option(
    "--config",
    "configs",
    metavar="NAME",
    shell_complete=completion.configs,
    multiple=True,
    help="A config or Dynamo backend; repeatable.",
)
@click.option(
    "--mode",
    "modes",
    metavar="MODE",
    shell_complete=completion.one_of(["inference", "training"]),
    multiple=True,
    help="inference (default) or training; repeatable.",
)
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
@click.option(
    "--workers", type=int, metavar="N", help="Cells timed at once, each on its own GPU or cores.  [default: 1]"
)
@click.option(
    "--compile-cores", type=int, metavar="N", help="Cores for each compile; the rest run others.  [default: 1, 2 or 4]"
)
@click.option("--timeout", type=float, metavar="SECONDS", help="For each cell.  [default: 2000]")
@click.option(
    "--memory-cap", "memory_cap_gb", type=float, metavar="GB", help="For each cell.  [default: 90% of what is free]"
)
@click.option("--warm-compile", is_flag=True, help="Also time a compile on the filled cache.")
@click.option("--explain", is_flag=True, help="Also keep traces, for the profiler and tlparse, and all generated code.")
@click.option(
    "--time-limit", "time_limit_minutes", type=float, metavar="MINUTES", help="Stop in time, and keep what is done."
)
@click.option("--switches", metavar="NAME=false,...", default="", help="Leave out these modes and configs.")
@click.option("--shard", metavar="I/N", help="Only the I-th of N parts, from 1. Parts of one --name form one run.")
@click.option(
    "--durations",
    metavar="FILE",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Balance shards by this output of `store durations`.  [default: the store's history]",
)
@click.option("--slurm/--no-slurm", default=None, help="Measure in a Slurm job array.  [default: as the plan says]")
@click.option("--name", metavar="RUN", help="The run's name.  [default: the time, in UTC]")
@click.option("--trigger", metavar="TEXT", help="What started the run.  [default: the CI event, or manual]")
@click.option("--resume", is_flag=True, help="Finish the run named by --name, or the latest unfinished one.")
@click.option("--exit-zero", is_flag=True, help="Exit 0 even if cells failed, for when a later step judges them.")
@click.option("--dry-run", is_flag=True, help="List the cells and the expected time; measure nothing.")
@format_option
@settings_option
@store_option
def command(
    switches: str,
    shard: str | None,
    slurm: bool | None,
    resume: bool,
    exit_zero: bool,
    dry_run: bool,
    output_format: str,
    settings_path: Path | None,
    store_path: Path,
    **chosen: Any,
) -> None:
    """Compile workloads, check them against eager, and measure them.

    With no argument it runs the smoke suite. After -- comes a command of your own that calls torch.compile: it is
    measured as it is, and stopped once enough is known.

    \b
    Examples:
      speedtrap run -- python train.py
      speedtrap run models.py --config default --config freezing
      speedtrap run timm_models:resnet50 --mode training --dtype amp
      speedtrap run --plan nightly --shard 2/6 --name tonight
    """
    from speedtrap.core.run import part_of
    from speedtrap.plan.cells import switched_off
    from speedtrap.plan.selection import Selection
    from speedtrap.plan.settings import load_settings
    from speedtrap.plan.shards import Shard
    from speedtrap.runner import launch
    from speedtrap.runner.slurm import launch_on_slurm
    from speedtrap.store import Store

    if chosen["plan_name"] and chosen["dashboard_tag"]:
        raise UserError("give either --plan or --dashboard-tag.")
    if resume and dry_run:
        raise UserError("--resume measures, and --dry-run does not. `speedtrap show RUN` lists what is missing.")
    store = Store(store_path, may_be_absent=True)
    request = launch.RunRequest(
        load_settings(settings_path),
        overrides=Selection(**take(Selection, chosen)),
        switched_off=switched_off(switches),
        shard=None if shard is None else Shard.parse(shard),
        **chosen,
    )
    if dry_run:
        _print_plan(store, request, output_format)
        return
    if resume:
        request = launch.unfinished(store, request)
    if slurm is None:
        slurm = request.named_plan.slurm is not None and not request.shard
    if slurm and request.name and not (resume or request.shard):
        store.check_new_name(request.name)
    with showing_progress(store) as progress:
        run = (launch_on_slurm if slurm else launch.resume if resume else launch.launch)(store, request, progress)
    # A shard answers for its own cells alone.
    own = part_of(run, request.shard_number)
    _print_run(store, own, output_format)
    raise SystemExit(int(own.failed and not exit_zero))


def _print_run(store: Store, run: Run, output_format: str) -> None:
    from speedtrap.cli.printing import print_text
    from speedtrap.formats.tidy import tidy_records
    from speedtrap.report.views import run_view

    if output_format == "json":
        click.echo(json.dumps(list(tidy_records.records(run))))
        return
    print_text(run_view.run_blocks(run))
    if run.plan.options.explain:
        click.echo(f"Traces and generated code: {store.folder(run.name) / 'explain'}")
    if run.failed:
        click.echo(f"For a cell's details and log: speedtrap show {run.name} WORKLOAD")


def _print_plan(store: Store, request: RunRequest, output_format: str) -> None:
    from speedtrap.cli.printing import print_text
    from speedtrap.formats.tidy import tidy_records
    from speedtrap.plan.durations import recent_durations
    from speedtrap.report.views import run_view
    from speedtrap.runner.launch import planned

    plan, selection = planned(store, request), request.selection
    cells = plan.cells_of(request.shard_number)
    if output_format == "json":
        click.echo(json.dumps([tidy_records.planned_record(request.name, cell) for cell in cells]))
    else:
        workers = selection.workers or len(selection.device_indices) or 1
        print_text(run_view.plan_blocks(dataclasses.replace(plan, cells=cells), recent_durations(store), workers))
