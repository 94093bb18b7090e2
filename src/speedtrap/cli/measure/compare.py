from __future__ import annotations

from dataclasses import replace
from typing import Any

import click

from speedtrap.cli.interrupts import exiting_on_signals
from speedtrap.cli.measure import run
from speedtrap.cli.options import (
    TakesAScript,
    document_format_option,
    ignored_store_option,
    positive,
    posting_options,
    python_option,
    settings_option,
    take,
)
from speedtrap.core.errors import UserError

# These choose cells and limits just as they do for `run`.
_AS_IN_RUN = (
    *("suites", "configs", "modes", "dtypes", "device", "plan_name", "select", "exclude", "no_skip"),
    *("batch_size", "threads", "timeout", "memory_cap_gb"),
)


@click.command("compare", cls=TakesAScript)
@click.option("--base", metavar="SIDE", multiple=True, help="What you have; repeat it to combine kinds.")
@click.option("--new", metavar="SIDE", multiple=True, help="What you might move to; likewise.")
@click.option(
    "--with",
    "extra_requirements",
    metavar="REQUIREMENT",
    multiple=True,
    help="Also install this where a side installs.",
)
@click.option("--build", metavar="COMMAND", default="", help="A shell command to run in each git: side's checkout.")
@click.option(
    "--build-timeout",
    "build_timeout_s",
    type=positive,
    default=4 * 3600,
    metavar="SECONDS",
    help="Stop a build that takes longer.  [default: 4 hours]",
)
@click.option(
    "--tolerance", type=positive, default=5, metavar="PERCENT", help="Smaller changes are the same.  [default: 5]"
)
@click.option(
    "--metric",
    "metrics",
    metavar="NAME",
    multiple=True,
    help="Judge only this figure, such as latency_ms or compile_s, beside statuses and counts; repeat it for more.",
)
@click.option("--budget", type=positive, metavar="SECONDS", help="For measuring.  [default: 240 a cell, at least 480]")
@click.option("--strict", is_flag=True, help="Also exit 1 if the comparison is undecided.")
@python_option
@document_format_option
@posting_options
@settings_option
@ignored_store_option
def command(
    base: tuple[str, ...],
    new: tuple[str, ...],
    tolerance: float,
    budget: float | None,
    strict: bool,
    plan_name: str,
    output_format: str,
    **chosen: Any,
) -> None:
    """Tell whether workloads are better or worse on a new side than on a base.

    \b
    A SIDE is any of these. What a side leaves out is as it is here.
      torch==2.9.1, FILE.txt   requirements, installed in an environment of their own
      PATH                     an existing Python, or its environment's folder
      git:REVISION             a revision of your project
      config:NAME              a config or Dynamo backend

    Exits 1 on a regression, such as a wrong result, a slowdown or a new graph break or recompile.

    \b
    Examples:
      speedtrap compare models.py --base torch==2.9.1 --new torch==2.14.1
      speedtrap compare --base git:main -- python train.py
      speedtrap compare timm_models:resnet50 --new config:freezing
    """
    from speedtrap.cli.printing import print_document
    from speedtrap.compare import json_output
    from speedtrap.compare.rounds import compare
    from speedtrap.compare.sides import SharedOptions, SideSpec
    from speedtrap.core.text import printable
    from speedtrap.envs.interpreter import Interpreter
    from speedtrap.plan.selection import Selection
    from speedtrap.plan.settings import load_settings
    from speedtrap.report.github.posting import Destination, send
    from speedtrap.report.views import compare_view

    if not base and not new:
        raise UserError("give --base, --new or both, as in --base torch==2.9.1 --new torch==2.14.1.")
    specs = {"base": SideSpec.parse(base), "new": SideSpec.parse(new)}
    destination, given = Destination(**take(Destination, chosen)), take(SharedOptions, chosen)
    shared = SharedOptions(Selection(**chosen), **given)
    if plan_name:
        plan = load_settings(shared.settings_path).plan(plan_name)
        shared = replace(shared, selection=plan.overridden_by(shared.selection), python=shared.python or plan.python)
    shared = replace(shared, python=shared.python or Interpreter.of_command(shared.selection.command))

    def say(line: str) -> None:
        click.echo(printable(line), err=True)

    with exiting_on_signals(lambda: say("Interrupted.")):
        comparison = compare(
            specs, shared, tolerance / 100, budget, say, lambda *so_far: say(compare_view.progress_line(*so_far))
        )
        blocks = compare_view.document(comparison)
        print_document(output_format, json_output.record(comparison), lambda: blocks)
        if comparison.interrupted:
            raise KeyboardInterrupt
    # Without the revisions, so that each push to a pull request updates the same comment.
    sides = [text for text in (*base, *new) if not text.startswith("git:")]
    key = f"compare {plan_name} {sorted(chosen.items())} {sides}"
    for step in send(blocks, key, destination):
        say(step)
    raise SystemExit(int(comparison.failed or (strict and comparison.undecided)))


command.params += [option for option in run.command.params if option.name in _AS_IN_RUN]
