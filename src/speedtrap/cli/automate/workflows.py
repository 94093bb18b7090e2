from __future__ import annotations

from pathlib import Path

import click

from speedtrap.cli.options import ignored_store_option, settings_option


@click.command("workflows")
@click.option(
    "--out",
    metavar="DIR",
    type=click.Path(file_okay=False, path_type=Path),
    default=".github/workflows",
    show_default=True,
)
@click.option("--check", is_flag=True, help="Write nothing; exit 1 if a file is out of date.")
@settings_option
@ignored_store_option
def command(out: Path, check: bool, settings_path: Path | None) -> None:
    """Write GitHub workflows for your plans, for pull requests, and for bisecting.

    Run it at the top of your repository, and again when the settings change.

    \b
    Examples:
      speedtrap workflows
      speedtrap workflows --check
    """
    from speedtrap.automation.workflows import files
    from speedtrap.automation.workflows.scheduled import TEAM_SECRET, mentions_a_team
    from speedtrap.automation.workflows.steps import source_of
    from speedtrap.plan.settings import load_settings
    from speedtrap.system.disk import publish

    settings = load_settings(settings_path)
    changes = files.changes(out, files.generate(settings))
    for path, text in changes.items():
        if check:
            state = "no longer wanted" if text is None else "out of date" if path.exists() else "missing"
            click.echo(f"{path} is {state}.")
        elif text is None:
            path.unlink()
            click.echo(f"Removed {path}")
        else:
            publish(path, text.encode())
            click.echo(f"Wrote {path}")
    if not changes:
        click.echo(f"The workflows in {out} are up to date.")
    elif check:
        click.echo("Run `speedtrap workflows`, and commit the result.")
        raise SystemExit(1)
    elif not source_of(settings):
        click.echo(
            "These need speedtrap on each runner's PATH. To have them install it, as GitHub's own runners must, "
            f"set `install` under [workflows] in {settings.path}.",
            err=True,
        )
    if changes and any(mentions_a_team(settings, plan) for plan in settings.plans.values()):
        click.echo(
            f"To notify a team they need the secret {TEAM_SECRET}: a token that can read the organisation's members, "
            "and write this repository's contents and issues.",
            err=True,
        )
