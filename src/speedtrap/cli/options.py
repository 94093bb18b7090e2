"""Options that several commands share."""

from __future__ import annotations

import dataclasses
import functools
import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from speedtrap.core.errors import UserError, require_known

if TYPE_CHECKING:
    from speedtrap.store import Store

_T = TypeVar("_T")
_Command = TypeVar("_Command", bound=Callable[..., object])
_USUAL_STORE = Path(".speedtrap")


class TakesAScript(click.Command):
    """What follows `--` is the parameter `command`."""

    def parse_args(self, context: click.Context, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        rest, script = super().parse_args(context, args[:end]), args[end + 1 :]
        if end < len(args) and not script and not context.resilient_parsing:
            raise click.UsageError("give a command after --, as in: -- python train.py", context)
        context.params["command"] = ("python", *script) if script and script[0].endswith(".py") else tuple(script)
        return rest


def _store_path(context: click.Context, _: click.Parameter, value: str | None) -> Path:
    """It may also be given before the command, or between a command and its subcommand."""
    outer = context.parent.params.get("store_path") if context.parent else None
    before_command = context.find_root().params.get("store")
    named = value or (outer is not _USUAL_STORE and outer) or before_command or os.environ.get("SPEEDTRAP_STORE")
    return Path(named).expanduser() if named else _USUAL_STORE


def existing_store(store_path: Path) -> Store:
    """For a command that reads. A store that was named and is not there is a mistake, and not an empty store."""
    from speedtrap.store import Store

    store = Store(store_path, may_be_absent=True)
    if store_path is not _USUAL_STORE and not store.exists():
        raise UserError(f"there is no store at {store.path}, and so no runs. Check --store and SPEEDTRAP_STORE.")
    return store


store_option = click.option(
    "--store",
    "store_path",
    metavar="DIR",
    callback=_store_path,
    help="Where runs are kept.  [default: $SPEEDTRAP_STORE, or .speedtrap]",
)
ignored_store_option = click.option("--store", hidden=True, expose_value=False)
"""Every command takes it, even one that stores nothing."""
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
document_format_option = click.option(
    "--format", "output_format", type=click.Choice(["text", "markdown", "json"], case_sensitive=False), default="text"
)
repository_option = click.option(
    "--repo", "repository", metavar="OWNER/NAME", help="On GitHub.  [default: $GITHUB_REPOSITORY]"
)


def positive(text: str) -> float:
    """The type of a number above 0, which may end in a percent sign."""
    if not 0 < (number := float(str(text).removesuffix("%"))) < math.inf:
        raise click.BadParameter(f"{text!r} is not a number above 0.")
    return number


def take(kind: Any, options: dict[str, Any]) -> dict[str, Any]:
    """Takes out the options that are named as a dataclass's fields are."""
    return {field.name: options.pop(field.name) for field in dataclasses.fields(kind) if field.name in options}


def together(*options: Callable[[Any], Any]) -> Callable[[_Command], _Command]:
    """One decorator for several options, which --help lists in this order."""
    return lambda command: functools.reduce(lambda inner, option: option(inner), reversed(options), command)


# They fill a `Destination`.
posting_options = together(
    click.option(
        "--comment",
        metavar="NUMBER",
        type=click.IntRange(min=1),
        help="Post on this issue or pull request, with the token in $GITHUB_TOKEN.",
    ),
    repository_option,
    click.option("--job-summary", is_flag=True, help="Add it to the summary of this GitHub Actions job."),
    click.option("--dry-run", is_flag=True, help="Show what would be sent; send and write nothing."),
)


def only(items: Sequence[_T], kind: str, wanted: str | None, name_of: Callable[[_T], str]) -> list[_T]:
    """Those with the name that is wanted, if one is."""
    if wanted:
        require_known(kind, [wanted], set(map(name_of, items)))
    return [item for item in items if not wanted or name_of(item) == wanted]
