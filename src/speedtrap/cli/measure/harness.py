from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from speedtrap.cli.options import python_option, store_option, together
from speedtrap.core.errors import UserError, unknown
from speedtrap.core.text import printable

if TYPE_CHECKING:
    from speedtrap.runner.session import Session

_COUNT = click.IntRange(min=1)
_SWITCHES = {
    "--performance": "Write the performance columns.",
    "--accuracy": "Write the accuracy columns.",
    "--training": "",
    "--inference": "",
    "--float32": "The default.",
    "--float16": "",
    "--bfloat16": "",
    "--amp": "",
    "--inductor": "With CUDA graphs on CUDA, as upstream.",
    "--export": "",
    "--export-aot-inductor": "",
    "--disable-cudagraphs": "",
    "--freezing": "",
    "--dynamic-shapes": "Only with --dynamic-batch-only.",
    "--dynamic-batch-only": "",
    "--nopython": "Allow no graph break.",
    "--no-skip": "Also run what the suite's list skips.",
    "--warm-start-latency": "Write the compile time on a filled cache.",
    "--export-profiler-trace": "Keep traces in the run's folder.",
    "--cold-start-latency": "Always so, as are the next three.",
    "--dashboard": "",
    "--ci": "",
    "--no-translation-validation": "",
}


def _spellings(flag: str) -> list[str]:
    return list(dict.fromkeys([flag, "--" + flag[2:].replace("-", "_")]))


class _Harness(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            close = f" Did you mean {error.possibilities[0]}?" if error.possibilities else ""
            raise UserError(
                f"speedtrap cannot honour {error.option_name}.{close} `speedtrap harness --help` lists what it can."
            ) from None


@click.command("harness", cls=_Harness)
@click.argument("suite", required=False)
@together(*(click.option(*_spellings(flag), is_flag=True, help=text) for flag, text in _SWITCHES.items()))
@click.option("--backend", metavar="NAME")
@click.option("--inductor-compile-mode", metavar="MODE")
@click.option("-c", "--inductor-config", metavar="KEY=VALUE", multiple=True)
@click.option("--amp-dtype", type=click.Choice(["bfloat16", "float16"]), help="Only the device's own.")
@click.option("-d", "--device", "--devices", "devices", metavar="NAME", multiple=True)
@click.option("-t", "--threads", type=_COUNT, metavar="N")
@click.option("--only", metavar="NAME", help="One model, or path:FILE,class:CLASS. Its row is appended.")
@click.option("-k", "--filter", "select", metavar="REGEX", multiple=True)
@click.option("-x", "--exclude", metavar="REGEX", multiple=True)
@click.option("--exclude-exact", metavar="NAME", multiple=True)
@click.option(*_spellings("--batch-size"), type=_COUNT, metavar="N")
@click.option("--total-partitions", type=_COUNT, metavar="N", default=1)
@click.option("--partition-id", type=click.IntRange(min=0), metavar="I", default=0)
@click.option("-n", "--repeat", type=_COUNT, metavar="N", help="Time at least this many rounds.")
@click.option("--iterations", type=_COUNT, metavar="N", default=2, help="Steps to check; at most 2.")
@click.option("--timeout", type=float, metavar="SECONDS")
@click.option("--tag", metavar="TEXT", help="Adds a column.")
@click.option("--output", metavar="FILE", type=click.Path(dir_okay=False, path_type=Path))
@click.option(*_spellings("--output-directory"), metavar="DIR", type=click.Path(path_type=Path), default=".")
@python_option
@store_option
def command(suite: str | None, python: str | None, store_path: Path, **flags: Any) -> None:
    """Measure with the flags of PyTorch's own harness.

    It writes that harness's CSV. SUITE stands for the script: torchbench, huggingface, timm_models, or any other
    suite. The run is also stored.

    \b
    Example:
      speedtrap harness timm_models --performance --float32 -dcuda --training --inductor --only resnet50
    """
    import dataclasses

    from speedtrap.cli.interrupts import interruptible
    from speedtrap.core.cell import Status
    from speedtrap.formats.upstream import harness_flags
    from speedtrap.formats.upstream.harness_output import Output
    from speedtrap.report.views.progress import ProgressView
    from speedtrap.store import Store

    test = harness_flags.one_of(flags, ("performance", "accuracy"), required=True)
    harness_flags.one_of(flags, ("cold_start_latency", "warm_start_latency"), required=False)
    if flags["iterations"] > 2:
        raise UserError("speedtrap checks the first steps and one in the steady state. Leave --iterations out.")
    if flags["partition_id"] >= flags["total_partitions"]:
        raise UserError("--partition-id counts from 0, and must be below --total-partitions.")
    backend = flags["backend"] or (
        "export" if flags["export"] else "aot_inductor" if flags["export_aot_inductor"] else ""
    )
    usual = f"{'speedup' if test == 'performance' else test}_{backend}.csv" if backend else "inductor.csv"
    path, only = flags["output_directory"] / (flags["output"] or usual), flags["only"]
    output = Output(path, test, bool(only), flags["tag"], flags["warm_start_latency"])
    store, outcomes = Store(store_path), []
    for device in dict.fromkeys(flags["devices"] or [""]):
        with (
            ProgressView(store) as progress,
            interruptible(progress),
            _session(suite, flags, device, python) as session,
        ):
            plan = session.plan(explain=flags["export_profiler_trace"])
            if not only:
                plan = harness_flags.partition(plan, flags["total_partitions"], flags["partition_id"])
            output.begin()
            if plan.cells:
                plan.options = dataclasses.replace(plan.options, least_rounds=flags["repeat"] or 0)
                outcomes += session.start(store, plan, None, None, progress).outcomes
    output.write(outcomes)
    for outcome in outcomes:
        if outcome.status.failed or outcome.status is Status.SKIPPED:
            click.echo(printable(f"{outcome.cell.workload}: {outcome.status}: {outcome.reason}"), err=True)
    click.echo(printable("\n".join(output.lines(outcomes, summary=not only))))
    if outcomes and all(outcome.status is Status.SKIPPED for outcome in outcomes):
        raise UserError("every model was skipped, so nothing was measured. If a list skips them, pass --no-skip.")
    raise SystemExit(int(any(outcome.status.failed for outcome in outcomes)))


def _source(suite: str | None, only: str | None) -> str:
    from speedtrap.formats.upstream.harness_flags import source_of
    from speedtrap.plan.tags import DASHBOARD_SUITES
    from speedtrap.suites import BUILT_IN_SUITES

    if only and (file := source_of(only)):
        return file
    # The script's path, left in from the command that this replaces.
    if suite and Path(suite).stem in DASHBOARD_SUITES:
        suite = Path(suite).stem
    if suite:
        return f"{suite}:{only}" if only else suite
    if not only:
        raise UserError(f"name the suite first, in place of upstream's script: {', '.join(DASHBOARD_SUITES)}.")
    listed = [(entry.name, built_in.name) for built_in in BUILT_IN_SUITES.values() for entry in built_in.entries]
    if not (homes := [home for name, home in listed if name == only]):
        raise unknown("model", only, dict(listed), "For one that is not listed, name its suite first.")
    if len(homes) > 1:
        raise UserError(f"{only} is in {' and '.join(homes)}. Name the suite first: speedtrap harness {homes[0]} ...")
    return f"{homes[0]}:{only}"


def _session(suite: str | None, flags: dict[str, Any], device: str, python: str | None) -> Session:
    import re

    from speedtrap.formats.upstream import harness_flags
    from speedtrap.plan.selection import Selection
    from speedtrap.plan.settings import Settings
    from speedtrap.runner.session import Session

    mode = harness_flags.one_of(flags, ("training", "inference"), required=True)
    dtype = harness_flags.one_of(flags, ("float32", "float16", "bfloat16", "amp"), required=False) or "float32"
    source = _source(suite, flags["only"])
    with Session(Selection(device=device), Settings(), python) as probe:
        kind = probe.device
        known = [config for config in probe.catalog.configs().values() if not isinstance(config, str)]
        config = harness_flags.config_for(flags, kind, known)
        if config not in known and config.backend != "inductor":
            # Refuses a backend that the environment does not have.
            probe.catalog.config(config.backend)
    if flags["amp_dtype"] not in (None, own := "float16" if kind == "cuda" else "bfloat16"):
        raise UserError(f"on {kind}, speedtrap's --amp uses {own}. Leave --amp-dtype out.")
    selection = Selection(
        suites=(source,),
        select=flags["select"],
        exclude=(*flags["exclude"], *(f"^(?-i:{re.escape(name)})$" for name in flags["exclude_exact"])),
        configs=(config.name,),
        modes=(mode,),
        dtypes=(dtype,),
        device=device or kind,
        batch_size=flags["batch_size"],
        threads=flags["threads"],
        timeout=flags["timeout"],
        warm_compile=flags["warm_start_latency"],
        no_skip=flags["no_skip"],
    )
    return Session(selection, Settings(configs={config.name: config}), python)
