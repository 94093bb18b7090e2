from __future__ import annotations

from pathlib import Path

import click

from speedtrap.cli.options import format_option, ignored_store_option, python_option, settings_option


@click.command("list")
@click.argument("suites", nargs=-1, metavar="[SUITE | FILE.py]...")
@format_option
@python_option
@settings_option
@ignored_store_option
def command(suites: tuple[str, ...], output_format: str, python: str | None, settings_path: Path | None) -> None:
    """Show the suites, configs and plans, or a suite's workloads.

    \b
    Examples:
      speedtrap list
      speedtrap list timm_models
    """
    from speedtrap.cli.printing import print_document
    from speedtrap.plan.selection import Selection
    from speedtrap.plan.settings import load_settings
    from speedtrap.report.views import catalog_view
    from speedtrap.runner.session import Session

    settings = load_settings(settings_path)
    with Session(Selection(suites=suites), settings, python) as session:
        if suites:
            sections = catalog_view.workloads(session.entries())
        else:
            sections = catalog_view.overview(session.catalog, settings)
    print_document(output_format, sections, lambda: list(catalog_view.section_blocks(sections)))
