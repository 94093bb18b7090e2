from __future__ import annotations

from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING

import click

from speedtrap.cli import completion
from speedtrap.cli.options import (
    existing_store,
    format_option,
    python_option,
    repository_option,
    settings_option,
    store_option,
)
from speedtrap.core.errors import UserError
from speedtrap.core.text import printable

if TYPE_CHECKING:
    from speedtrap.analysis.findings.finding import Finding
    from speedtrap.analysis.findings.review import Review
    from speedtrap.store import Store

_id_argument = click.argument("finding_id", metavar="ID")


def _review(store_path: Path, as_of: str | None) -> tuple[Store, Review]:
    from speedtrap.analysis.findings.review import remember, review

    reviewed = review(store := existing_store(store_path), as_of)
    if not (as_of or click.get_current_context().params.get("dry_run")):
        remember(store, reviewed)
    return store, reviewed


def _open(store_path: Path, finding_id: str) -> tuple[Store, Review, Finding]:
    parent = click.get_current_context().parent
    store, reviewed = _review(store_path, parent.params["as_of"] if parent else None)
    return store, reviewed, reviewed.finding(finding_id)


@click.group("findings", invoke_without_command=True)
@click.option("--as-of", metavar="RUN", shell_complete=completion.runs, help="Use only what was known by this run.")
@click.option("--since", type=click.DateTime(["%Y-%m-%d"]), metavar="YYYY-MM-DD", help="Only those that began since.")
@format_option
@store_option
def command(as_of: str | None, since: datetime | None, output_format: str, store_path: Path) -> None:
    """List what got worse, most serious first; or act on one finding.

    \b
    Examples:
      speedtrap findings --since 2026-03-01
      speedtrap findings show 1fa68306
    """
    if click.get_current_context().invoked_subcommand:
        return
    from speedtrap.cli.printing import print_document
    from speedtrap.report.views.findings_view import listing

    store, reviewed = _review(store_path, as_of)
    if not reviewed.everything.runs and output_format == "text":
        store.resolve("latest")
    early = {run.name for run in reviewed.everything.runs if since and run.started < since.date().isoformat()}
    findings = [finding for finding in reviewed.findings if finding.first_run not in early]
    runs, count = reviewed.history.runs, len(reviewed.everything.runs)
    print_document(output_format, findings, lambda: listing(findings, runs, count - len(runs)), paged=True)


@command.command("show")
@_id_argument
@format_option
@store_option
def show(finding_id: str, output_format: str, store_path: Path) -> None:
    """Show all that is known of a finding.

    \b
    Example:
      speedtrap findings show 1fa68306
    """
    from speedtrap.cli.printing import print_document
    from speedtrap.report.advice import Adviser
    from speedtrap.report.views.findings_view import finding_blocks

    store, reviewed, finding = _open(store_path, finding_id)
    advice = Adviser(store, reviewed.history.runs).advise(finding)
    print_document(
        output_format, vars(finding) | vars(advice), lambda: finding_blocks(finding, advice, None), paged=True
    )


@command.command("confirm")
@_id_argument
@python_option
@settings_option
@store_option
def confirm_command(finding_id: str, python: str | None, settings_path: Path | None, store_path: Path) -> None:
    """Measure a finding's worst cells again, and confirm or close it.

    \b
    Example:
      speedtrap findings confirm 1fa68306
    """
    from speedtrap.compare.confirm import confirm
    from speedtrap.plan.settings import load_settings

    build = load_settings(settings_path).cycle.build
    store, reviewed, finding = _open(store_path, finding_id)
    click.echo(printable(f"Measuring again: {finding.title}"), err=True)
    outcome = confirm(store, reviewed, finding, python=python, build=build)
    click.echo(printable(f"{outcome} Finding {finding.id} is {_open(store_path, finding.id)[2].state}."))


@command.command("accept")
@_id_argument
@click.option("--note", metavar="TEXT", default="", help="Why it is a fair trade-off.")
@click.option("--undo", is_flag=True, help="Open it again.")
@store_option
def accept(finding_id: str, note: str, undo: bool, store_path: Path) -> None:
    """Record a finding as a trade-off, and keep it quiet.

    \b
    Example:
      speedtrap findings accept 1fa68306 --note "tanh is exact now"
    """
    from speedtrap.store.decision import ACCEPTED, REOPENED

    store, reviewed, finding = _open(store_path, finding_id)
    if finding.state == "resolved":
        raise UserError(f"finding {finding.id} is resolved, so it is quiet already.")
    if not undo and not note.strip():
        raise UserError('say why, for whoever comes across it later: add --note "…".')
    store.decide(finding.decision(REOPENED if undo else ACCEPTED, note, reviewed.latest_run))
    click.echo(printable(f"{'Reopened' if undo else 'Accepted'} {finding.id}: {finding.title}"))


@command.command("file")
@_id_argument
@repository_option
@click.option("--owner", "owners", metavar="NAME", multiple=True, help="Who is told.  [default: the plan's owners]")
@click.option(
    "--attach",
    metavar="FILE.py",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Put this script, as `reproduce` writes one, in the issue.",
)
@click.option("--dry-run", is_flag=True, help="Print the draft, and send nothing.")
@store_option
def file(
    finding_id: str,
    repository: str | None,
    owners: tuple[str, ...],
    attach: Path | None,
    dry_run: bool,
    store_path: Path,
) -> None:
    """File a GitHub issue for a finding, once.

    \b
    Example:
      speedtrap findings file 1fa68306 --repo acme/compiler --dry-run
    """
    from speedtrap.report.github.issues import draft_issue, file_issue

    store, reviewed, finding = _open(store_path, finding_id)
    draft = draft_issue(store, reviewed, finding, owners, attach)
    click.echo(
        f"{draft['title']}\n\n{draft['body']}" if dry_run else file_issue(store, reviewed, finding, draft, repository)
    )


@command.command("pin")
@click.argument("run_name", metavar="RUN", shell_complete=completion.runs)
@store_option
def pin(run_name: str, store_path: Path) -> None:
    """Watch for slow drift from this run's level, such as a release's.

    \b
    Example:
      speedtrap findings pin latest
    """
    from speedtrap.analysis.timeline import main_line
    from speedtrap.store.decision import PINNED, Decision

    store = existing_store(store_path)
    name, runs = store.resolve(run_name), store.runs()
    if name not in (runs[index].name for index in main_line(runs)):
        raise UserError(f"{name} is a branch or manual run, outside the history. Pin a run of the main branch.")
    store.decide(Decision(PINNED, "", name))
    click.echo(f"Pinned {name}. Drift from it will be a finding.")
