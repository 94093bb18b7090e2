from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import click

from speedtrap.cli import completion
from speedtrap.cli.interrupts import exiting_on_signals
from speedtrap.cli.options import existing_store, positive, store_option
from speedtrap.core.errors import UserError, require_known
from speedtrap.core.text import listed, printable

if TYPE_CHECKING:
    from speedtrap.core.cell import Outcome
    from speedtrap.core.run import Run


@click.command("reproduce")
@click.argument("run_name", metavar="RUN", shell_complete=completion.runs)
@click.argument("workload")
@click.option(
    "--out", required=True, metavar="FILE.py", type=click.Path(dir_okay=False, path_type=Path), help="The script."
)
@click.option("--force", is_flag=True, help="Replace the file if it is there.")
@click.option("--config", metavar="NAME", shell_complete=completion.configs, help="Which cell, if several failed.")
@click.option("--mode", metavar="MODE", help="Likewise.")
@click.option("--dtype", metavar="DTYPE", help="Likewise.")
@click.option("--python", metavar="PATH", help="The environment to run in.  [default: the run's]")
@click.option(
    "--time-limit", metavar="MINUTES", type=positive, default=10, help="Cut no further after this.  [default: 10]"
)
@store_option
def command(
    run_name: str,
    workload: str,
    out: Path,
    force: bool,
    python: str | None,
    time_limit: float,
    store_path: Path,
    **chosen: str | None,
) -> None:
    """Cut a failing cell down to a short script that needs only torch.

    For a cell that is wrong, or has a compile error or a crash. Exits 1 if no script could be made.

    \b
    Example:
      speedtrap reproduce latest resnet8 --out bug.py
    """
    from speedtrap.reproduce.reproduction import NotReproduced, reproduce
    from speedtrap.system.disk import publish

    def say(text: str) -> None:
        click.echo(printable(text), err=True)

    run = existing_store(store_path).read(run_name)
    stored = _failed_outcome(run, {"workload": workload, **chosen}, say)
    if (out.exists() or out.is_symlink()) and not force:
        raise UserError(f"{out} is there already. Name another file, or pass --force to replace it.")
    if out.exists() and not out.is_file():
        raise UserError(f"{out} is not a plain file. Name a file, such as bug.py.")
    try:
        with exiting_on_signals(lambda: say("\nInterrupted. Nothing was written.")):
            made = reproduce(run, stored, python, 60 * time_limit, say)
    except NotReproduced as reason:
        click.echo(printable(f"No script was written. {reason}"))
        raise SystemExit(1) from None
    publish(out.resolve(), made.script.encode(), replace=force)
    click.echo(printable("\n".join([f"Wrote {out}, and saw it fail.", *made.sentences])))


def _failed_outcome(run: Run, wanted: dict[str, str | None], say: Callable[[str], None]) -> Outcome:
    from speedtrap.reproduce.reproduction import REPRODUCIBLE

    outcomes = run.outcomes
    for field, value in wanted.items():
        if value is not None:
            require_known(field, [value], {getattr(outcome.cell, field) for outcome in outcomes})
            outcomes = [outcome for outcome in outcomes if getattr(outcome.cell, field) == value]
    if not (failed := [outcome for outcome in outcomes if outcome.status in REPRODUCIBLE]):
        statuses = listed(sorted({outcome.status.value for outcome in outcomes}))
        raise UserError(
            f"{wanted['workload']} is {statuses} in {run.name}. Only wrong, compile_error and crash can be reproduced."
        )
    if len(failed) > 1:
        say(f"{len(failed)} cells failed. Taking {failed[0].cell}; --config, --mode and --dtype choose another.")
    return failed[0]
