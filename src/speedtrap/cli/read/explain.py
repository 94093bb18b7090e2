from __future__ import annotations

from pathlib import Path

import click

from speedtrap.cli import completion
from speedtrap.cli.options import existing_store, format_option, only, store_option


@click.command("explain")
@click.argument("run_name", metavar="RUN", shell_complete=completion.runs)
@click.argument("workload")
@click.option("--base", metavar="RUN", shell_complete=completion.runs, help="Say what changed since this run.")
@click.option("--config", metavar="NAME", shell_complete=completion.configs, help="Only this config's cells.")
@format_option
@store_option
def command(
    run_name: str, workload: str, base: str | None, config: str | None, output_format: str, store_path: Path
) -> None:
    """Say why a workload is slow, slow to compile or hung, and what to try.

    It reads what the run recorded, and measures nothing. RUN may be "latest".

    \b
    Examples:
      speedtrap explain latest resnet8
      speedtrap explain latest resnet8 --base last-release
    """
    from speedtrap.analysis.explanation.of_cell import explain
    from speedtrap.cli.printing import print_document
    from speedtrap.report.views.explain_view import explanation_blocks

    store = existing_store(store_path)
    run, earlier = store.read(run_name), store.read(base) if base else None
    outcomes = only(run.outcomes, "workload", workload, lambda outcome: outcome.cell.workload)
    outcomes = only(outcomes, "config", config, lambda outcome: outcome.cell.config)
    found = [explain(store, run, outcome, earlier) for outcome in outcomes]
    print_document(output_format, found, lambda: [block for one in found for block in explanation_blocks(one)])
