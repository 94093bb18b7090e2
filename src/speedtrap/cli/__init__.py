"""The command line: parse, call, print. A command imports what it needs only when it runs, so --help is instant."""

from __future__ import annotations

import errno
import importlib
from typing import Any

import click

from speedtrap import __version__
from speedtrap.core.errors import UserError

# Each is the `command` of the module named.
_MODULE_OF_COMMAND = {
    "run": "measure.run",
    "compare": "measure.compare",
    "list": "measure.list_",
    "doctor": "measure.doctor",
    "harness": "measure.harness",
    "show": "read.show",
    "report": "read.report",
    "findings": "read.findings",
    "check": "read.check",
    "dashboard": "read.dashboard",
    "bisect": "measure.bisect",
    "import": "data.import_",
    "export": "data.export",
    "store": "data.store",
    "init": "automate.init",
    "workflows": "automate.workflows",
    "cycle": "automate.cycle",
}


class _Refused(click.ClickException):
    exit_code = 2


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULE_OF_COMMAND)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULE_OF_COMMAND:
            return None
        command: click.Command = importlib.import_module(f"{__name__}.{_MODULE_OF_COMMAND[cmd_name]}").command
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except UserError as error:
            raise _Refused(str(error)) from None
        except OSError as error:
            if error.errno == errno.EPIPE:
                raise
            raise _Refused(f"{error.filename}: {error.strerror}" if error.filename else str(error)) from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__, prog_name="speedtrap")
@click.option("--store", metavar="DIR", help="Where runs are kept; every command also takes this.")
def main(store: str | None) -> None:
    """Tells whether torch.compile got slower, wronger or hungrier.

    Exits 0 if all is well, 1 if it found a failure, and 2 on bad input or set-up.

    \b
    Example:
      speedtrap run my_models.py --config default --config freezing
    """
