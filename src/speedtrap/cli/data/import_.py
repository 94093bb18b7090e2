from __future__ import annotations

from pathlib import Path

import click

from speedtrap.cli.options import store_option
from speedtrap.core.text import printable


@click.command("import")
@click.argument("paths", nargs=-1, required=True, metavar="PATH...", type=click.Path(path_type=Path))
@click.option("--name", metavar="RUN", default="", help="Put all the files in this run.  [default: by their folder]")
@click.option("--suite", metavar="NAME", default="", help="For files that do not say, as are all the options below.")
@click.option("--config", metavar="NAME", default="", help="Such as default or cudagraphs.")
@click.option("--mode", type=click.Choice(["inference", "training"], case_sensitive=False))
@click.option("--dtype", metavar="DTYPE", default="", help="Such as float32 or amp.")
@click.option("--device", metavar="NAME", default="", help="Such as cpu or cuda.")
@click.option("--date", metavar="DATE", default="", help="When they were measured: 2024-03-30, or a time in UTC.")
@click.option("--commit", metavar="HASH", default="", help="The torch commit.")
@click.option("--branch", metavar="NAME", default="", help="Its branch.")
@click.option("--machine", metavar="NAME", default="", help='The kind of machine, such as "A100".')
@store_option
def command(paths: tuple[Path, ...], store_path: Path, **options: str) -> None:
    """Read result files, folders and archives into the store.

    Importing twice changes nothing. A bad file is named, the others still load, and the exit code is 2.

    \b
    Examples:
      speedtrap import archive/ artifacts/*.zip
      speedtrap import speedup_inductor.csv --suite timm_models --mode training --dtype amp
    """
    from speedtrap.cli.printing import print_text
    from speedtrap.formats.importer import Given, Importer
    from speedtrap.report.views import import_view
    from speedtrap.store import Store

    store = Store(store_path, may_be_absent=True)
    report = Importer(store, Given.from_options(options)).run(paths)
    print_text(import_view.import_blocks(report, store))
    for earlier in report.superseded:
        advice = f"If this import replaces it, run `speedtrap store remove {earlier}`."
        click.echo(printable(f"The same files are also in the undated run {earlier}. {advice}"), err=True)
    for problem in report.refused:
        click.echo(printable(f"Error: {problem}"), err=True)
    raise SystemExit(2 if report.refused else 0)
