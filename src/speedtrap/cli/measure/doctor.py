from __future__ import annotations

import platform
import textwrap
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import click

from speedtrap import __version__
from speedtrap.cli.interrupts import exiting_on_signals
from speedtrap.cli.options import python_option, store_option
from speedtrap.core.text import printable

if TYPE_CHECKING:
    from speedtrap.runner.doctor import Check

_MARKS = {True: ("ok", "green"), None: ("--", "yellow"), False: ("NO", "red")}


@click.command("doctor")
@click.option("--device", metavar="NAME", default="", help="A device that must be there.")
@click.option("--self-test", is_flag=True, help="Also plant known faults on the device, and check how they are read.")
@python_option
@store_option
def command(device: str, self_test: bool, python: str | None, store_path: Path) -> None:
    """Check that torch, the C++ compiler and the device are ready.

    Exits 2 if one is not, and 1 if the self-test, which takes a few minutes, misreads a fault.

    \b
    Examples:
      speedtrap doctor --device cuda
      speedtrap doctor --self-test
    """
    from speedtrap.runner.doctor import examine

    click.echo(f"speedtrap {__version__} on {platform.platform()}")
    if _print(examine(python, device)):
        raise SystemExit(2)
    if self_test:
        raise SystemExit(_self_test(python, device))


def _print(checks: Iterable[Check]) -> list[str]:
    """Returns the subjects of those that failed."""
    failed = []
    for check in checks:
        mark, colour = _MARKS[check.passed]
        detail = textwrap.indent(printable(check.detail), " " * 19).lstrip()
        click.echo(f"{click.style(mark, fg=colour)}  {check.subject:<14} {detail}")
        if check.passed is False:
            failed.append(check.subject)
    return failed


def _self_test(python: str | None, device: str) -> int:
    from speedtrap.core.cell import Cell
    from speedtrap.runner.execute import RunObserver
    from speedtrap.self_test.procedure import self_test

    class Progress(RunObserver):
        def note(self, text: str) -> None:
            click.echo(printable(text), err=True)

        def cell_started(self, cell: Cell) -> None:
            self.note(f"Measuring {cell.config} on {cell.device}")

    with exiting_on_signals(lambda: click.echo("Interrupted.", err=True)):
        # Printed together, so that no progress lies between the lines to paste.
        failed = _print(list(self_test(python, device, Progress())))
    click.echo(f"The self-test failed: {', '.join(failed)}." if failed else "The self-test passed.")
    return int(bool(failed))
