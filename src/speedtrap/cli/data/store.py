from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from speedtrap.cli.options import store_option, together
from speedtrap.core.metrics import format_bytes
from speedtrap.core.text import plural

_dry_run_option = click.option("--dry-run", is_flag=True, help="Say what would happen, and change nothing.")
_sharing_options = together(
    click.argument("address", metavar="DIR | s3://BUCKET/PREFIX | git:BRANCH"),
    click.option("--endpoint", metavar="URL", default="", help="An S3 server.  [default: $AWS_ENDPOINT_URL, or AWS]"),
    click.option("--no-logs", is_flag=True, help="Copy results only."),
    _dry_run_option,
    store_option,
)


@click.group("store")
def command() -> None:
    """Push or pull a shared store, or delete old logs.

    \b
    Examples:
      speedtrap store push s3://benchmarks/nightly
      speedtrap store pull /mnt/team/speedtrap --no-logs
      speedtrap store push git:speedtrap-history
      speedtrap store prune --older-than 30
    """


@command.command("push")
@_sharing_options
def push(**options: Any) -> None:
    """Copy to a shared store what it lacks. A bucket's keys come from AWS's variables, a profile or a role.

    \b
    Example:
      speedtrap store push s3://benchmarks/nightly
    """
    _share(outward=True, **options)


@command.command("pull")
@_sharing_options
def pull(**options: Any) -> None:
    """Copy from a shared store what this one lacks.

    \b
    Example:
      speedtrap store pull /mnt/team/speedtrap --no-logs
    """
    _share(outward=False, **options)


def _share(outward: bool, address: str, endpoint: str, no_logs: bool, dry_run: bool, store_path: Path) -> None:
    from speedtrap.store import remotes

    transfer = (remotes.push if outward else remotes.pull)(store_path, address, endpoint, not no_logs, dry_run)
    target = address if outward else store_path
    copied = f"{plural(transfer.files, 'file')} ({format_bytes(transfer.bytes)}) of {plural(len(transfer.runs), 'run')}"
    if transfer.files or not transfer.conflicts:
        verb = "Would copy" if dry_run else "Copied"
        click.echo(f"{verb} {copied} to {target}." if transfer.files else f"{target} is up to date.")
    transfer.refuse_conflicts()


@command.command("durations")
@store_option
def durations(store_path: Path) -> None:
    """Print how long each cell last took, so that shards on several machines divide a plan alike.

    \b
    Example:
      speedtrap store durations > durations.jsonl
    """
    from speedtrap.plan.durations import encode_durations, recent_durations
    from speedtrap.store import Store

    click.echo(encode_durations(recent_durations(Store(store_path))), nl=False)


@command.command("prune")
@click.option("--older-than", "days", metavar="DAYS", type=click.IntRange(0, 36500), default=90, show_default=True)
@_dry_run_option
@store_option
def prune(days: int, dry_run: bool, store_path: Path) -> None:
    """Delete the logs and traces of old runs. Results and imported files stay.

    \b
    Example:
      speedtrap store prune --older-than 30
    """
    from speedtrap.store import Store

    freed = Store(store_path).prune(days, dry_run)
    what = f"the logs of {plural(len(freed), 'run')} older than {plural(days, 'day')}"
    click.echo(f"{'Would delete' if dry_run else 'Deleted'} {what}: {format_bytes(sum(freed.values()))}.")
