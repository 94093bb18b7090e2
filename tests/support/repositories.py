"""Real git histories for the tests of bisection, made in one call of git."""

import json
import subprocess

import pytest
from click.testing import CliRunner

from speedtrap.cli import main


def git(folder, *arguments):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "protocol.file.allow=always"]
    return subprocess.check_output(["git", *identity, "-C", folder, *arguments], text=True).strip()


class Repo:
    """Add commits, each with its whole tree, then `write` them. A commit is known by its number until then."""

    def __init__(self, folder):
        self.folder, self._stream, self._count, self._tips = folder, [], 0, {}

    def commit(self, files, branch="main", parents=None, subject=None):
        number, self._count = self._count, self._count + 1
        if parents is None:
            parents = [self._tips[branch]] if branch in self._tips else []
        self._tips[branch] = number
        lines = [f"commit refs/heads/{branch}", f"mark :{number + 1}"]
        lines += [f"committer Test <test@example.com> {1_700_000_000 + number} +0000"]
        lines += [f"data <<END\n{subject or f'Commit {number}'}\nEND"]
        lines += [f"{'merge' if place else 'from'} :{parent + 1}" for place, parent in enumerate(parents)]
        lines += ["deleteall", *(f"M 755 inline {name}\ndata <<END\n{text}\nEND" for name, text in files.items())]
        self._stream += lines
        return number

    def write(self):
        """Returns the hashes, by number."""
        self.folder.mkdir(parents=True)
        git(self.folder, "init", "--quiet", "--initial-branch=main")
        marks = self.folder / ".git" / "marks"
        command = ["git", "-C", self.folder, "fast-import", "--quiet", f"--export-marks={marks}"]
        subprocess.run(command, input="\n".join([*self._stream, ""]).encode(), check=True)
        git(self.folder, "checkout", "--quiet", "--force", "main")
        return [line.split()[1] for line in marks.read_text().splitlines()]


def linear(folder, scripts):
    """A commit for each script, which is its file `run`."""
    repo = Repo(folder)
    for script in scripts:
        repo.commit({"run": script})
    return repo.write()


def snapshot(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()}


def invoke(cli, *arguments, code=0, env=None):
    """In this process, which saves each of many short searches the start of Python. Caches are the test's own."""
    variables = {"XDG_CACHE_HOME": str(cli.folder / "cache"), "SPEEDTRAP_STORE": str(cli.store), **(env or {})}
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(cli.folder)
        result = CliRunner().invoke(main, ["bisect", *map(str, arguments)], env=variables, catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def bisect(cli, *arguments, code=0, env=None):
    return json.loads(invoke(cli, "--format", "json", *arguments, code=code, env=env).stdout)
