"""Finds the commands that the source advises, and runs one as a user would: copied from the output into a shell."""

import ast
import os
import re
import subprocess
import sysconfig
from collections import Counter
from pathlib import Path

import click

import speedtrap
from speedtrap.cli import main

SOURCE = Path(speedtrap.__file__).parent


def _command_name(words):
    """Such as `findings confirm` or `run --resume`. Empty if the words do not begin with a command."""
    command, name = main, []
    for word in words:
        if isinstance(command, click.Group) and (inner := command.get_command(None, word)):
            command = inner
            name.append(word)
        else:
            return " ".join([*name, word] if name and word == "--resume" else name)
    return " ".join(name)


def _in_text(text):
    sentences = re.findall(r"\bspeedtrap ((?:[a-z-]+ ?)+)", text)
    lists = re.findall(r'"speedtrap", "(\w+)"', text)
    return [_command_name(words.split()) for words in (*sentences, *lists)]


def _in_python(text):
    """Docstrings are left out: they are comments, or the examples of --help, which have a test of their own."""
    nodes = list(ast.walk(ast.parse(text)))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    strings = [node.value for node in nodes if isinstance(node, ast.Constant) and node not in docstrings]
    names = [name for string in strings if isinstance(string, str) for name in _in_text(string)]
    lists = [
        [str(getattr(item, "value", "")) if isinstance(item, ast.Constant) else "" for item in node.elts]
        for node in nodes
        if isinstance(node, ast.List | ast.Tuple)
    ]
    names += [_command_name(words[1:]) for words in lists if words[:1] == ["speedtrap"]]
    # A file that puts "speedtrap" before words made elsewhere holds those words as lists of their own.
    if ["speedtrap", ""] in lists:
        names += map(_command_name, lists)
    return names


def advice_in_source():
    """How often each file names each command, by keys such as `report/advice.py: findings confirm`."""
    found = Counter()
    for path in SOURCE.rglob("*"):
        if path.suffix in (".py", ".js", ".html", ".toml", ".sh"):
            names = (_in_python if path.suffix == ".py" else _in_text)(path.read_text())
            found.update(f"{path.relative_to(SOURCE)}: {name}" for name in names if name)
    return found


def copied(place, text):
    """The first command in the text that is the one which `place` advises, with any variables set before it."""
    name = place.partition(": ")[2]
    found = re.search(rf"(?:\b[A-Z_]+=\S+ )*speedtrap {name}\b.*?(?=`|\"|  |\.?$)", text, re.MULTILINE)
    assert found, f"no `speedtrap {name}` in:\n{text}"
    return found[0]


class Terminal:
    """A shell in one folder, with speedtrap on its PATH."""

    def __init__(self, folder, **variables):
        path = f"{sysconfig.get_path('scripts')}{os.pathsep}{os.environ['PATH']}"
        self.folder, self.variables = folder, {"PATH": path, "SPEEDTRAP_STORE": "", **variables}

    def __call__(self, line, code=0):
        """Returns standard error and standard output, as the user sees them."""
        result = subprocess.run(
            line, shell=True, cwd=self.folder, env=os.environ | self.variables, capture_output=True, text=True
        )
        shown = result.stderr + result.stdout
        print(f"$ {line}\n{shown}")
        assert result.returncode == code
        assert "Traceback" not in result.stderr
        return shown

    def follow(self, place, text, adding="", code=0, **blanks):
        """`blanks` fill in the advice's capitals, such as WORKLOAD."""
        line = copied(place, text)
        for blank, value in blanks.items():
            assert blank in line
            line = line.replace(blank, value)
        return self(f"{line} {adding}", code)
