from __future__ import annotations

from pathlib import Path

import click

from speedtrap.cli.options import store_option


@click.command("export")
@click.option("--format", "output_format", type=click.Choice(["jsonl"], case_sensitive=False), default="jsonl")
@click.option("--run", "run_name", metavar="RUN", help='One run, or "latest".  [default: all]')
@click.option("--out", metavar="PATH", default="-", help="A file to write.  [default: standard output]")
@store_option
def command(output_format: str, run_name: str | None, out: str, store_path: Path) -> None:
    """Write results for other tools, a JSON object for each cell.

    \b
    Example:
      speedtrap export --format jsonl --run latest
    """
    import json

    from speedtrap.formats import tidy
    from speedtrap.store import Store

    store = Store(store_path)
    names = [store.read(run_name or "latest").name] if run_name or not store.names() else store.names()
    with click.open_file(out, "w", encoding="utf-8", atomic=out != "-") as file:
        for name in names:
            file.writelines(json.dumps(record) + "\n" for record in tidy.records(store.read(name)))
