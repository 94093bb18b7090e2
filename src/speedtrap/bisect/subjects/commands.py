"""Runs the user's commands, so that nothing that they start outlives them, or us."""

from __future__ import annotations

import contextlib
import hashlib
import math
import os
import re
import shlex
import shutil
import signal
import subprocess
import tempfile
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from speedtrap.bisect.revisions.chain import PreparedRevision
from speedtrap.bisect.subjects.readings import TrialResult, last_line, read_error, read_figure
from speedtrap.core.errors import UserError
from speedtrap.core.secrets import without_secrets
from speedtrap.envs.checkouts import Repository

# The codes of `git bisect run` and of `timeout`.
_SKIP, _TIMED_OUT = 125, 124
_KEPT_BYTES = 1 << 16
_SCRIPTS = (".py", ".sh")
# Leaves a process behind that kills the whole group once our pipe closes, as it does even if we are killed outright.
_GUARDED = 'exec 3<&0 </dev/null; ( (read line <&3; kill -KILL 0) >/dev/null 2>&1 & ); exec "$@" 3<&-'
# Other shells drop exported functions, such as a cluster's `module`, from the environment.
_SHELL = (_bash, "--posix") if (_bash := shutil.which("bash")) else ("/bin/sh",)


@dataclass(frozen=True)
class Finished:
    code: int | None
    """None if it ran out of time."""
    output: str
    errors: str

    @property
    def how(self) -> str:
        return f"signal {-self.code}" if self.code and self.code < 0 else f"exit code {self.code}"


def execute(words: Sequence[str], folder: Path, variables: Mapping[str, str], log: Path, timeout_s: float) -> Finished:
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        with subprocess.Popen(
            [*_SHELL, "-c", _GUARDED, "speedtrap", *words],
            cwd=folder,
            env=variables,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=errors,
            start_new_session=True,
        ) as process:
            code = _wait(process, timeout_s)
        finished = Finished(code, _ends_of(output), _ends_of(errors))
    append(log, finished.errors + finished.output)
    return finished


def append(log: Path, text: str) -> None:
    with log.open("a", encoding="utf-8") as file:
        file.write(without_secrets(text) + "\n" * (text[-1:] not in ("", "\n")))


def _wait(process: subprocess.Popen[bytes], timeout_s: float) -> int | None:
    late = threading.Event()

    def kill() -> None:
        late.set()
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)

    # Not wait(timeout), which polls, and so wakes up to 50 ms after the end.
    timer = threading.Timer(min(timeout_s, threading.TIMEOUT_MAX), kill)
    try:
        if math.isfinite(timeout_s):
            timer.start()
        code = process.wait()
        return None if late.is_set() else code
    finally:
        timer.cancel()
        kill()


def _ends_of(file: IO[bytes]) -> str:
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    content = file.read(_KEPT_BYTES)
    if size > 2 * _KEPT_BYTES:
        file.seek(size - _KEPT_BYTES)
        content += b"\n[... cut ...]\n"
    return without_secrets((content + file.read(_KEPT_BYTES)).decode(errors="replace"))


class Command:
    """The user's command, as the subject of a search."""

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
                words = [each.replace(word, (shlex.quote if self._is_for_shell else str)(str(copy))) for each in words]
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

    def run(self, site: PreparedRevision, log: Path, timeout_s: float) -> TrialResult:
        finished = execute(self._words_in(site.folder), site.folder, site.variables, log, timeout_s)
        if finished.code in (None, _TIMED_OUT):
            return TrialResult("timed out")
        if finished.code == _SKIP:
            return TrialResult("skipped")
        if finished.code:
            return TrialResult("failed", kind=finished.how, line=read_error(finished.output, finished.errors))
        line = last_line(finished.output)
        return TrialResult("passed", read_figure(line), line=line)
