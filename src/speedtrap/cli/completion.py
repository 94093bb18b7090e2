"""What the shell offers for an option's value. Each must answer at once, so none opens the index."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import click

Completer = Callable[[click.Context, click.Parameter, str], list[str]]


def one_of(choices: Iterable[str]) -> Completer:
    return lambda _, __, typed: [choice for choice in choices if choice.startswith(typed)]


def runs(context: click.Context, _: click.Parameter, typed: str) -> list[str]:
    names = sorted(path.name for path in context.params["store_path"].glob("runs/[!.]*"))
    return [name for name in ("latest", *names) if name.startswith(typed)]


def configs(_: click.Context, __: click.Parameter, typed: str) -> list[str]:
    from speedtrap.core.config import BUILT_IN_CONFIGS

    return [name for name in BUILT_IN_CONFIGS if name.startswith(typed)]
