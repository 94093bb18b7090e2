"""A user's project in git with a remote of its own, and speedtrap run in it at any time of day."""

import subprocess
import sys

_AT = """
import datetime, sys, time
from speedtrap.cli import main
from speedtrap.runner import provenance
then, start = datetime.datetime.fromisoformat(sys.argv.pop(1) + "+00:00"), time.time()
provenance.now = lambda: then + datetime.timedelta(seconds=time.time() - start)
main()
"""


def speedtrap_at(time, *arguments):
    """The command line that runs speedtrap with its clock set to this time in UTC."""
    return [sys.executable, "-c", _AT, time, *map(str, arguments)]


def git(folder, *arguments):
    identity = ("-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgSign=false")
    command = ["git", "-C", folder, *identity, *map(str, arguments)]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


class Project:
    def __init__(self, folder):
        self.remote, self.folder = folder / "remote.git", folder / "project"
        git(folder, "init", "--bare", "--initial-branch=main", self.remote)
        git(folder, "init", "--initial-branch=main", self.folder)
        git(self.folder, "remote", "add", "origin", self.remote)

    def commit(self, message, files=None):
        """Writes the files, commits all and pushes. Returns the commit."""
        for name, text in (files or {}).items():
            (self.folder / name).write_text(text)
        git(self.folder, "add", "--all")
        git(self.folder, "commit", "--allow-empty", "--message", message)
        git(self.folder, "push", "--set-upstream", "origin", "HEAD")
        return git(self.folder, "rev-parse", "HEAD")
