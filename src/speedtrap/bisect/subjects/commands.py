"""The user's command, as the subject of a search."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import shlex
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from speedtrap.bisect.subjects.readings import TrialResult, read_figure
from speedtrap.core.errors import UserError
from speedtrap.core.secrets import without_secrets
from speedtrap.envs.builds import PreparedRevision
from speedtrap.envs.checkouts import Repository
from speedtrap.envs.commands import execute, last_line, read_error

# The codes of `git bisect run` and of `timeout`.
_SKIP, _TIMED_OUT = 125, 124
_SCRIPTS = (".py", ".sh")


class Command:
    def __init__(self, words: Sequence[str]) -> None:
        if not words or not words[0].strip() or (words[-2:-1] == ("-c",) and not words[-1].strip()):
            raise UserError("the command is empty. Give it after --, as in: -- python benchmark.py")
        self.title = without_secrets(words[0] if len(words) == 1 else shlex.join(words))
        is_for_shell = len(words) == 1 and shlex.quote(words[0]) != words[0] and not os.path.isfile(words[0])  # noqa: PTH113
        self._words = ["/bin/sh", "-c", words[0]] if is_for_shell else list(words)
        named = re.findall(r"""[^\s;&|()<>'"]+""", words[0]) if is_for_shell else words
        self._scripts = sorted({word for word in named if word.endswith(_SCRIPTS)} | {self._words[0]})
        self._is_for_shell = is_for_shell
        self._carried: dict[str, tuple[Path, Path]] = {}

    def check_program(self) -> None:
        """For when no build or environment could supply it."""
        program = self._words[0]
        if ("/" not in program or program.startswith("/")) and not shutil.which(program):
            raise UserError(f"cannot run {program!r}: there is no such program. For a script, try ./NAME or sh NAME.")

    def carry_scripts(self, repository: Repository) -> None:
        """Take along to each checkout the working copy's scripts that git does not track, or that are named in full.

        Python imports first from beside its script, so left where it is, that would run the same code every time.
        """
        for word in self._scripts:
            if os.path.isfile(script := repository.root / word) and script.resolve().is_relative_to(repository.root):  # noqa: PTH113
                place = script.resolve().relative_to(repository.root)
                if word.endswith(".py") if word.startswith("/") else not repository.git("ls-files", "--", str(place)):
                    self._carried[word] = script, place

    def _words_in(self, checkout: Path) -> list[str]:
        words = self._words
        for word, (script, place) in self._carried.items():
            is_in_full, copy = word.startswith("/"), checkout / place
            if is_in_full or not copy.exists():
                copy.parent.mkdir(parents=True, exist_ok=True)
                copy.unlink(missing_ok=True)
                shutil.copy(script, copy)
            if is_in_full:
                words = [
                    part.replace(word, shlex.quote(str(copy)) if self._is_for_shell else str(copy)) for part in words
                ]
        return words

    def own_python(self, variables: Mapping[str, str]) -> str:
        """The Python that the program starts whatever is on PATH, as an installed pytest does. Empty if none."""
        program = self._words[0]
        if not (found := shutil.which(program, path=variables.get("PATH"))):
            return ""
        with contextlib.suppress(OSError), Path(found).open("rb") as file:
            found = os.fsdecode(line[1]) if (line := re.match(rb"#!\s*(\S+)", file.read(300))) else found
        return found if Path(found).name.startswith("python") else ""

    def fingerprint(self) -> str:
        """Changes with the scripts that it names, so that runs of an edited one are not resumed."""
        digest = hashlib.sha256()
        for word in self._scripts:
            with contextlib.suppress(OSError, ValueError):
                digest.update((self._carried[word][0] if word in self._carried else Path(word)).read_bytes())
        return digest.hexdigest()

    def run(self, prepared: PreparedRevision, log: Path, timeout_s: float) -> TrialResult:
        finished = execute(self._words_in(prepared.folder), prepared.folder, prepared.variables, log, timeout_s)
        if finished.code in (None, _TIMED_OUT):
            return TrialResult("timed out")
        if finished.code == _SKIP:
            return TrialResult("skipped")
        if finished.code:
            return TrialResult("failed", kind=finished.how, line=read_error(finished.output, finished.errors))
        line = last_line(finished.output)
        return TrialResult("passed", read_figure(line), line=line)
