"""Help, completion, and the commands that the manual shows."""

import re
import shlex
import subprocess
import sysconfig
from pathlib import Path

import click
import pytest

from speedtrap.cli import main

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def commands(group=main, words=("speedtrap",)):
    yield " ".join(words), group
    for name in group.list_commands(None) if isinstance(group, click.Group) else ():
        yield from commands(group.get_command(None, name), (*words, name))


def unknown_options(line):
    command, unknown = main, []
    for word in shlex.split(line, comments=True)[1:]:
        if word in ("--", "&&"):
            break
        if isinstance(command, click.Group) and (inner := command.get_command(None, word)):
            command = inner
        elif word.startswith("--") and not command.ignore_unknown_options:
            known = {"--help", *(name for param in command.params for name in (*param.opts, *param.secondary_opts))}
            if word.partition("=")[0] not in known:
                unknown.append(word)
    return unknown


@pytest.mark.parametrize(
    ("name", "command"), list(commands()), ids=lambda value: value if isinstance(value, str) else ""
)
def test_every_command_has_an_example_and_is_in_the_manual(name, command):
    examples = re.findall(r"^ +(speedtrap .*)", command.help.partition("Example")[2], re.MULTILINE)
    assert any(example.startswith(name) for example in examples)
    assert [unknown_options(example.rstrip("\\")) for example in examples] == [[]] * len(examples)
    assert any(name.removeprefix("speedtrap ") in page.read_text() for page in PAGES if page.name != "commands.md")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_manual_shows_only_options_that_exist(page):
    lines = re.findall(r"^(?:\$ )?(speedtrap .*)", page.read_text().replace("\\\n", ""), re.MULTILINE)
    shown = (line for line in lines if line.split()[1] in main.list_commands(None))
    assert [word for line in shown for word in unknown_options(line)] == []


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("fin", ["findings"]),
        ("report --job", ["--job-summary"]),
        ("report --base night", ["night001", "night002"]),
        ("run --config max", ["max_autotune"]),
        ("run --mode t", ["training"]),
    ],
)
def test_bash_completes(cli, nights, typed, expected):
    nights.add(2)
    script = f"""
        PATH={sysconfig.get_path("scripts")}:$PATH
        eval "$(_SPEEDTRAP_COMPLETE=bash_source speedtrap)"
        COMP_WORDS=(speedtrap {typed}) COMP_CWORD={len(typed.split())}
        _speedtrap_completion speedtrap
        printf '%s\\n' "${{COMPREPLY[@]}}"
    """
    result = subprocess.run(["bash", "-c", script], env=cli.variables(), capture_output=True, text=True, check=True)
    assert result.stdout.split() == expected
