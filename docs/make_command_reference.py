"""Writes reference/commands.md from the command line's own help: python docs/make_command_reference.py"""

import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path

import click

from speedtrap.cli import main

PAGE = Path(__file__).parent / "reference/commands.md"
TITLE = "# Commands\n\n<!-- Made from --help by docs/make_command_reference.py. Change the help, and run that. -->"
# Every command has these, so they are listed once, under `speedtrap`.
SHARED_OPTIONS = ("--help", "--store")


def contexts(context: click.Context) -> Iterator[click.Context]:
    yield context
    if isinstance(group := context.command, click.Group):
        for name in group.list_commands(context):
            yield from contexts(click.Context(group.get_command(context, name), context, name))


def description(command: click.Command) -> Iterator[str]:
    for paragraph in inspect.cleandoc(command.help).split("\n\n"):
        # Click's mark for lines that must stay as they are. Here the first introduces the rest.
        if paragraph.startswith("\b\n"):
            _, lead, rest = paragraph.split("\n", 2)
            yield f"{lead}\n\n```\n{textwrap.dedent(rest)}\n```"
        else:
            yield paragraph


def table(headings: tuple[str, str], rows: list[tuple[str, str]]) -> str:
    cells = ([re.sub(r" +", " ", cell).replace("|", r"\|") for cell in row] for row in [headings, ("---",) * 2, *rows])
    return "\n".join(f"| {name} | {meaning} |" for name, meaning in cells)


def options(context: click.Context) -> list[tuple[str, str]]:
    records = (
        option.get_help_record(context)
        for option in context.command.params
        if isinstance(option, click.Option) and not (context.parent and option.opts[-1] in SHARED_OPTIONS)
    )
    return [(f"`{names}`", meaning) for names, meaning in filter(None, records)]


def section(context: click.Context) -> Iterator[str]:
    if context.parent:
        yield f"## {context.command_path.removeprefix('speedtrap ')}"
    yield f"`{' '.join([context.command_path, *context.command.collect_usage_pieces(context)])}`"
    yield from description(context.command)
    if rows := options(context):
        yield table(("Option", "Meaning"), rows)
    if not context.parent:
        commands = [inner for inner in contexts(context) if inner.parent is context]
        rows = [
            (f"[{inner.info_name}](#{inner.info_name})", inner.command.get_short_help_str(200)) for inner in commands
        ]
        yield table(("Command", "Does"), rows)


def reference() -> str:
    parts = (part for context in contexts(click.Context(main, info_name="speedtrap")) for part in section(context))
    return "\n\n".join([TITLE, *parts]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(reference())
