from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from speedtrap.cli import completion
from speedtrap.cli.options import existing_store, store_option, together
from speedtrap.core.metrics import format_bytes
from speedtrap.core.text import listed, plural, printable

_dry_run_option = click.option("--dry-run", is_flag=True, help="Say what would happen, and change nothing.")
_sharing_options = together(
    click.argument("address", metavar="DIR | s3://BUCKET/PREFIX | git:BRANCH"),
    click.option("--endpoint", metavar="URL", default="", help="An S3 server.  [default: $AWS_ENDPOINT_URL, or AWS]"),
    click.option("--no-logs", is_flag=True, help="Copy results only."),
    click.option("--verify", is_flag=True, help="Also compare results of equal size, and mend damaged ones."),
    _dry_run_option,
    store_option,
)


@click.group("store")
def command() -> None:
    """Push or pull a shared store, remove a run, or delete old logs.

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


def _share(
    outward: bool, address: str, endpoint: str, no_logs: bool, verify: bool, dry_run: bool, store_path: Path
) -> None:
    from speedtrap.store import remotes
    from speedtrap.store.remotes.copying import CopyOptions

    options = CopyOptions(not no_logs, dry_run, verify)
    transfer = (remotes.push if outward else remotes.pull)(store_path, address, options, endpoint)
    target = address if outward else store_path
    copied = f"{plural(transfer.files, 'file')} ({format_bytes(transfer.bytes)})"
    if transfer.runs:
        copied += f" of {plural(len(transfer.runs), 'run')}"
    if transfer.removed:
        deleted = f"{plural(transfer.removed, 'file')} from {target}"
        click.echo(f"{'Would delete' if dry_run else 'Deleted'} {deleted}, as `store remove` asked.")
    if transfer.kept and outward:
        click.echo(
            f"{target} keeps {printable(listed(transfer.kept))}: a whole copy of what was damaged here, or another run "
            "of that name. To delete that too, pull it and remove it again."
        )
    if transfer.files or not (transfer.conflicts or transfer.removed):
        verb = "Would copy" if dry_run else "Copied"
        click.echo(f"{verb} {copied} to {target}." if transfer.files else f"{target} is up to date.")
    transfer.refuse_conflicts()


@command.command("remove")
@click.argument("names", metavar="RUN...", nargs=-1, required=True, shell_complete=completion.runs)
@_dry_run_option
@store_option
def remove(names: tuple[str, ...], dry_run: bool, store_path: Path) -> None:
    """Delete runs for good: here now, and in other stores at the next push and pull.

    A damaged file under decisions/ can be named too.

    \b
    Example:
      speedtrap store remove 2026-03-01_070000 && speedtrap store push s3://benchmarks/nightly
    """
    from speedtrap.store.remotes import removals

    damaged = removals.remove(existing_store(store_path), names, dry_run)
    spreading = "To delete from a shared store too, and from all who pull it, run `speedtrap store push ADDRESS`."
    click.echo(printable(f"{'Would remove' if dry_run else 'Removed'} {', '.join(names)}. {spreading}"))
    if damaged:
        click.echo(printable(f"Only damaged copies of {listed(damaged)} go. A whole one comes back with a pull."))


@command.command("durations")
@store_option
def durations(store_path: Path) -> None:
    """Print how long each cell last took, so that shards on several machines divide a plan alike.

    \b
    Example:
      speedtrap store durations > durations.jsonl
    """
    from speedtrap.plan.durations import encode_durations, recent_durations

    click.echo(encode_durations(recent_durations(existing_store(store_path))), nl=False)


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
    freed = existing_store(store_path).prune(days, dry_run)
    what = f"the logs of {plural(len(freed), 'run')} older than {plural(days, 'day')}"
    click.echo(f"{'Would delete' if dry_run else 'Deleted'} {what}: {format_bytes(sum(freed.values()))}.")
