"""The user's command, as the subject of a search."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import shlex
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from speedtrap.bisect.subjects.readings import TrialResult, read_figure
from speedtrap.bisect.subjects.working_files import WorkingFiles, is_file
from speedtrap.core.errors import UserError
from speedtrap.core.secrets import without_secrets
from speedtrap.envs.builds import PreparedRevision
from speedtrap.envs.checkouts import Repository
from speedtrap.envs.commands import execute, last_line, plain, read_error

# The codes of `git bisect run` and of `timeout`.
_SKIP, _TIMED_OUT = 125, 124
_SCRIPTS, _SHELLS = (".py", ".sh"), ("sh", "bash", "zsh", "source", "python", "python3")


class Command:
    def __init__(self, words: Sequence[str], figure: re.Pattern[str] | None = None) -> None:
        """`figure` finds the figure in the output, where it is not the last line."""
        if not words or not words[0].strip() or (words[-2:-1] == ("-c",) and not words[-1].strip()):
            raise UserError("the command is empty. Give it after --, as in: -- python benchmark.py")
        self.title = without_secrets(words[0] if len(words) == 1 else shlex.join(words))
        is_for_shell = len(words) == 1 and shlex.quote(words[0]) != words[0] and not is_file(Path(words[0]))
        self._words, self._figure = ["/bin/sh", "-c", words[0]] if is_for_shell else list(words), figure
        self._named = [*self._words, *re.findall(r"""[^\s;&|()<>'"=]+""", " ".join(words))]
        self._repository: Repository | None = None

    def check_program(self) -> None:
        """For when no build or environment could supply it."""
        program = self._words[0]
        if ("/" not in program or program.startswith("/")) and not shutil.which(program):
            raise UserError(f"cannot run {program!r}: there is no such program. For a script, try ./NAME or sh NAME.")

    def _scripts(self, folder: Path) -> dict[str, bytes]:
        """The text of each script that it names."""
        found = {}
        for before, word in itertools.pairwise(["", *self._named]):
            with contextlib.suppress(OSError, RuntimeError):
                if (path := folder / Path(word).expanduser()).is_file():
                    with path.open("rb") as file:
                        start = file.read(2)
                    if start == b"#!" or word.endswith(_SCRIPTS) or Path(before).name in _SHELLS:
                        found[word] = path.read_bytes()
        return found

    def run_in(self, repository: Repository, ends: Sequence[str]) -> WorkingFiles:
        """From now on it runs in the repository's checkouts, which need these files."""
        self._repository = repository
        return WorkingFiles(repository, ends, self._named, self._scripts(repository.root))

    def check_files(self, checkout: Path) -> None:
        """Once the ends have agreed: raises if the command reaches past the checkout, into the working copy.

        It may read the checkout as well, and then spoiling that shows nothing amiss.
        """
        assert self._repository
        for word, content in self._scripts(self._repository.root).items():
            text = re.sub(r"(?m)^\s*#.*", "", content.decode(errors="replace"))
            if self._repository.redirect(text, checkout) != text:
                raise UserError(
                    f"the ends agree, but {word} names files of the working copy, {self._repository.root}, which are "
                    "the same for every commit. It starts at the top of each checkout: use relative paths in it."
                )
        program = self._repository.redirect(self._words[0], checkout)
        is_outside = program.startswith("/") and not Path(program).is_relative_to(checkout)
        if is_outside and self._repository.place_of(program) and not self.own_python(os.environ):
            raise UserError(f"the ends agree, but both ran {program}. Have --build make it in each checkout.")

    def own_python(self, variables: Mapping[str, str]) -> str:
        """The Python that the program starts whatever is on PATH, as an installed pytest does. Empty if none."""
        program = self._words[0]
        if not (found := shutil.which(program, path=variables.get("PATH"))):
            return ""
        with contextlib.suppress(OSError), Path(found).open("rb") as file:
            found = os.fsdecode(line[1]) if (line := re.match(rb"#!\s*(\S+)", file.read(300))) else found
        return found if Path(found).name.startswith("python") else ""

    def contents(self) -> list[bytes]:
        """Of the scripts that it names, so that runs of an edited one are not resumed."""
        return list(self._scripts(self._repository.root if self._repository else Path.cwd()).values())

    def run(self, prepared: PreparedRevision, log: Path, timeout_s: float) -> TrialResult:
        words = [self._repository.redirect(word, prepared.folder) if self._repository else word for word in self._words]
        finished = execute(words, prepared.folder, prepared.variables, log, timeout_s)
        if finished.code in (None, _TIMED_OUT):
            return TrialResult("timed out")
        if finished.code == _SKIP:
            return TrialResult("skipped")
        if finished.code:
            return TrialResult("failed", kind=finished.how, line=read_error(finished.output, finished.errors))
        line = last_line(finished.output)
        if not self._figure:
            return TrialResult("passed", read_figure(line), line=line)
        matches = [*self._figure.finditer(plain(finished.errors)), *self._figure.finditer(plain(finished.output))]
        text = " ".join(filter(None, matches[-1].groups() or [matches[-1][0]])).strip() if matches else ""
        return TrialResult("passed", read_figure(text), line=line)
