from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from speedtrap.cli.interrupts import showing_progress
from speedtrap.cli.options import python_option, store_option, together
from speedtrap.core.cell import Status
from speedtrap.core.errors import UserError
from speedtrap.core.text import printable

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


@click.command("harness")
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
    from speedtrap.formats.upstream import harness_flags
    from speedtrap.store import Store

    output = harness_flags.output_for(flags)
    store, outcomes = Store(store_path, may_be_absent=True), []
    for device in dict.fromkeys(flags["devices"] or [""]):
        with showing_progress(store) as progress, harness_flags.session_for(suite, flags, device, python) as session:
            plan = harness_flags.plan_for(session, flags)
            output.begin()
            if plan.cells:
                outcomes += session.start(store, plan, None, None, progress).outcomes
    output.write(outcomes)
    for outcome in outcomes:
        if outcome.status.failed or outcome.status is Status.SKIPPED:
            click.echo(printable(f"{outcome.cell.workload}: {outcome.status}: {outcome.reason}"), err=True)
    click.echo(printable("\n".join(output.lines(outcomes, summary=not flags["only"]))))
    if outcomes and all(outcome.status is Status.SKIPPED for outcome in outcomes):
        raise UserError("every model was skipped, so nothing was measured. If a list skips them, pass --no-skip.")
    raise SystemExit(int(any(outcome.status.failed for outcome in outcomes)))
