from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from speedtrap.cli import completion
from speedtrap.cli.options import document_format_option, existing_store, posting_options, settings_option, store_option


@click.command("report")
@click.argument("run_name", metavar="[RUN]", default="latest", shell_complete=completion.runs)
@click.option(
    "--base",
    metavar="RUN",
    shell_complete=completion.runs,
    help="Compare with this run alone, and not with the history.",
)
@document_format_option
@click.option(
    "--out",
    metavar="FILE.md",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Also write the full report, with its graphs in FILE.md.svg.",
)
@posting_options
@settings_option
@store_option
def command(
    run_name: str,
    base: str | None,
    output_format: str,
    out: Path | None,
    settings_path: Path | None,
    store_path: Path,
    **destination: Any,
) -> None:
    """Report on a run: verdict, coverage, findings, then every figure.

    RUN is the latest by default.

    \b
    Examples:
      speedtrap report
      speedtrap report --out report.md --comment 42 --job-summary
    """
    from speedtrap.analysis.findings.review import remember, review
    from speedtrap.cli.printing import print_document
    from speedtrap.plan.settings import load_settings
    from speedtrap.report.github.posting import Destination, post_report
    from speedtrap.report.model import make_report
    from speedtrap.report.views import report_view
    from speedtrap.report.views.graphs import write_full_report

    store, to = existing_store(store_path), Destination(**destination)
    limits, reviewed = load_settings(settings_path).report, review(store)
    report = make_report(store, run_name, base, limits, reviewed)
    if report.in_history and report.run == reviewed.latest_run and not to.dry_run:
        remember(store, reviewed)
    if out and not to.dry_run:
        write_full_report(report, out)
    print_document(output_format, report, lambda: report_view.blocks(report), paged=to == Destination())
    for step in post_report(store, report, to):
        click.echo(step, err=True)
