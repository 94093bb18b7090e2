from __future__ import annotations

from pathlib import Path

import click

from speedtrap.cli.options import python_option, store_option


@click.command("doctor")
@click.option("--device", metavar="NAME", default="", help="A device that must be there.")
@python_option
@store_option
def command(device: str, python: str | None, store_path: Path) -> None:
    """Check that torch, the C++ compiler and the device are ready.

    \b
    Example:
      speedtrap doctor --device cuda
    """
    from speedtrap.runner.doctor import examine

    marks = {True: ("ok", "green"), None: ("--", "yellow"), False: ("NO", "red")}
    failed = False
    for check in examine(python, device):
        mark, colour = marks[check.passed]
        click.echo(f"{click.style(mark, fg=colour)}  {check.subject:<14} {check.detail}")
        failed |= check.passed is False
    raise SystemExit(2 if failed else 0)
