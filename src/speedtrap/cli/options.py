"""Options that several commands share."""

from __future__ import annotations

import os
from pathlib import Path

import click


def _store_path(context: click.Context, _: click.Parameter, value: str | None) -> Path:
    before_command = context.find_root().params.get("store")
    return Path(value or before_command or os.environ.get("SPEEDTRAP_STORE") or ".speedtrap").expanduser()


store_option = click.option(
    "--store",
    "store_path",
    metavar="DIR",
    callback=_store_path,
    help="Where runs are kept.  [default: $SPEEDTRAP_STORE, or .speedtrap]",
)
python_option = click.option(
    "--python", metavar="PATH", help="The environment to measure in, which needs torch but not speedtrap."
)
settings_option = click.option(
    "--settings",
    "settings_path",
    metavar="FILE",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Your configs and plans.  [default: speedtrap.toml]",
)
format_option = click.option(
    "--format", "output_format", type=click.Choice(["text", "json"], case_sensitive=False), default="text"
)
