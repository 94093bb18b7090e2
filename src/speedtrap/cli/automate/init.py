from __future__ import annotations

from pathlib import Path

import click

from speedtrap.cli.options import ignored_store_option
from speedtrap.core.errors import UserError


@click.command("init")
@click.option(
    "--settings", "path", metavar="FILE", type=click.Path(path_type=Path), help="To write.  [default: speedtrap.toml]"
)
@ignored_store_option
def command(path: Path | None) -> None:
    """Write a speedtrap.toml with a nightly, a weekly and a micro-benchmark plan.

    \b
    Example:
      speedtrap init && speedtrap run --plan nightly --dry-run
    """
    from importlib import resources

    from speedtrap.plan.settings import FILE_NAME

    path = path or Path(FILE_NAME)
    try:
        with path.open("xb") as file:
            file.write(resources.files("speedtrap.automation").joinpath("starter.toml").read_bytes())
    except FileExistsError:
        raise UserError(f"{path} exists, and is left as it is. Move it, or write another with --settings.") from None
    click.echo(
        f"Wrote {path}, with the plans nightly, weekly and micro. Edit it, then either:\n"
        "  speedtrap workflows    for GitHub Actions\n"
        "  speedtrap cycle        from cron, on a plain machine"
    )
