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

    The nightly plan measures the workload files in and below this folder. If there are none, it has PyTorch's suites.
    Scripts that call torch.compile are named too, for you to add to a plan.

    \b
    Example:
      speedtrap init && speedtrap run --plan nightly --dry-run
    """
    from speedtrap.automation.starter import find_scripts, find_workload_files, starter_settings
    from speedtrap.core.groups import grouped
    from speedtrap.core.text import listed
    from speedtrap.plan.settings import FILE_NAME

    path = path or Path(FILE_NAME)
    by_suite = grouped(find_workload_files(), lambda file: file.stem).values()
    files, scripts = [first for first, *_ in by_suite], find_scripts()
    try:
        with path.open("xb") as file:
            file.write(starter_settings(files, scripts, path.parent).encode())
    except FileExistsError:
        raise UserError(f"{path} exists, and is left as it is. Move it, or write another with --settings.") from None
    measured = listed(list(map(str, files)), 8) or "PyTorch's three model suites, as no workload file was found here"
    click.echo(f"Wrote {path}, with the plans nightly, weekly and micro. The first two measure {measured}.")
    if scripts:
        found = listed([f"scripts:{name}" for name in scripts], 8)
        click.echo(f"It also names {found}, which call torch.compile. No plan runs one until you add it to its suites.")
    if namesakes := [str(other) for _, *others in by_suite for other in others]:
        click.echo(f"Left out {listed(namesakes)}: a file's name is its suite's, and another has the same.")
    click.echo(
        "Edit it, then either:\n"
        "  speedtrap workflows    for GitHub Actions\n"
        "  speedtrap cycle        from cron, on a plain machine"
    )
