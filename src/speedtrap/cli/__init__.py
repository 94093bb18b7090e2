"""The command line: parse, call, print. A command imports what it needs only when it runs, so --help is instant."""

from __future__ import annotations

import errno
from typing import Any

import click

from speedtrap import __version__
from speedtrap.cli.automate import cycle, init, workflows
from speedtrap.cli.data import export, import_, store
from speedtrap.cli.measure import bisect, compare, doctor, harness, list_, reproduce, run
from speedtrap.cli.read import check, dashboard, explain, findings, report, show
from speedtrap.core.errors import UserError


class _Refused(click.ClickException):
    exit_code = 2


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        """In the order in which they were added."""
        return list(self.commands)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except UserError as error:
            from speedtrap.core.secrets import without_secrets

            raise _Refused(without_secrets(str(error))) from None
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


_MEASURE, _READ = (run, compare, list_, doctor, harness), (show, explain, report, findings, check, dashboard)
for _module in (*_MEASURE, *_READ, bisect, reproduce, import_, export, store, init, workflows, cycle):
    main.add_command(_module.command)
