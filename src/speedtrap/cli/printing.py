"""Prints a result in the format that was asked for."""

from __future__ import annotations

import shutil
import sys
from collections.abc import Callable, Iterable, Sequence

import click
import msgspec

from speedtrap.core.secrets import with_scrubbed_text, without_secrets
from speedtrap.report.render.document import Block
from speedtrap.report.render.markdown import to_markdown
from speedtrap.report.render.plain import to_plain


def print_document(
    output_format: str, model: object, blocks: Callable[[], Sequence[Block]], paged: bool = False
) -> None:
    """`paged`: on a terminal, long text goes through a pager, so that its beginning is what is seen."""
    if output_format == "json":
        text = msgspec.json.encode(model).decode()
        # Walking through every field is slow, and there is seldom a secret to find.
        is_clean = without_secrets(text) == text
        click.echo(text if is_clean else msgspec.json.encode(with_scrubbed_text(msgspec.to_builtins(model))).decode())
    elif output_format == "markdown":
        click.echo(to_markdown(blocks()), nl=False)
    else:
        text = to_plain(blocks())
        is_long = text.count("\n") >= shutil.get_terminal_size().lines
        (click.echo_via_pager if paged and is_long and sys.stdout.isatty() else click.echo)(text)


def print_text(blocks: Iterable[Block]) -> None:
    if text := to_plain(list(blocks)):
        click.echo(text)
