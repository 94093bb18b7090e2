from __future__ import annotations

import sys
from pathlib import Path

import click

from speedtrap.cli import completion
from speedtrap.cli.options import existing_store, store_option
from speedtrap.core.errors import UserError
from speedtrap.core.text import plural


@click.command("export")
@click.option(
    "--format",
    "output_format",
    type=click.Choice(["jsonl", "runner", "v3", "csv", "parquet"], case_sensitive=False),
    default="jsonl",
    help="jsonl (default), csv and parquet have a record for each cell. runner and v3 are PyTorch's.",
)
@click.option(
    "--run",
    "run_names",
    metavar="RUN",
    shell_complete=completion.runs,
    multiple=True,
    help='A run or "latest"; repeatable.  [default: all]',
)
@click.option("--out", metavar="PATH", default="-", help="A file, or for runner a folder.  [default: standard output]")
@store_option
def command(output_format: str, run_names: tuple[str, ...], out: str, store_path: Path) -> None:
    """Write results for other tools.

    \b
    Examples:
      speedtrap export --format csv --out results.csv
      speedtrap export --format runner --run latest --out archive/
    """
    from speedtrap.formats import exporter
    from speedtrap.formats.upstream import runner_folder
    from speedtrap.system.disk import writing

    store, path = existing_store(store_path), Path(out).expanduser()
    names = list(dict.fromkeys(map(store.resolve, run_names))) or store.names() or [store.resolve("latest")]
    if output_format == "runner":
        if out == "-":
            raise UserError("the runner format is a folder for each run. Say where with --out DIR.")
        for name in names:
            if left_out := runner_folder.write(store.read(name), path / name):
                click.echo(f"{name}: {plural(len(left_out), 'cell')} fit none of runner.py's files. Try v3.", err=True)
    elif out == "-":
        if output_format == "parquet" and sys.stdout.isatty():
            raise UserError("Parquet is not text. Say where to write it with --out FILE.")
        exporter.write(sys.stdout.buffer, output_format, store, names)
    else:
        if path.is_dir() or out.endswith("/"):
            path /= f"speedtrap.{'json' if output_format == 'v3' else output_format}"
        with writing(path) as file:
            exporter.write(file, output_format, store, names)
    if out != "-":
        click.echo(f"Wrote {plural(len(names), 'run')} to {path}.", err=True)
    if store.damage:
        raise UserError(f"the export lacks a run: {store.damage[0]}")
