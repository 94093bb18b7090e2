"""A journal holds one writer's outcomes, a line each."""

from __future__ import annotations

import contextlib
import dataclasses
import io
import math
import os
import re
from collections.abc import Collection
from pathlib import Path

import msgspec

from speedtrap.core.cell import Outcome
from speedtrap.core.errors import UserError
from speedtrap.core.secrets import scrubbed_outcome, scrubber

_DECODER = msgspec.json.Decoder(Outcome)
_WORKLOAD = re.compile(rb'"workload":("[^"\\]*")')


class Journal:
    def __init__(self, file: io.FileIO) -> None:
        self._file = file

    def append(self, *outcomes: Outcome) -> None:
        """They are on disk when this returns. If it raises, the journal is as it was."""
        lines, end = memoryview(msgspec.json.Encoder().encode_lines(map(_finite, outcomes))), self._file.tell()
        try:
            while lines:
                lines = lines[self._file.write(lines) :]
            os.fsync(self._file.fileno())
        except OSError as error:
            with contextlib.suppress(OSError):
                self._file.truncate(self._file.seek(end))
            raise UserError(
                f"cannot write to {self._file.name}: {error.strerror}. Finished cells are kept. "
                "Make room (`speedtrap store prune` deletes old logs), then go on with `speedtrap run --resume`."
            ) from None


def _finite(outcome: Outcome) -> Outcome:
    """JSON has no NaN or infinity, and one of them must not cost the whole line."""
    odd = {name: f"it came out as {value}" for name, value in outcome.metrics.items() if not math.isfinite(value)}
    return dataclasses.replace(
        outcome,
        metrics={name: value for name, value in outcome.metrics.items() if name not in odd},
        not_measured=outcome.not_measured | odd,
        samples={name: list(filter(math.isfinite, values)) for name, values in outcome.samples.items()},
        intervals={name: ends for name, ends in outcome.intervals.items() if all(map(math.isfinite, ends))},
    )


def read_journal(path: Path, workloads: Collection[str] | None = None) -> tuple[list[Outcome], list[str]]:
    """Its outcomes, and where it is damaged. An unfinished last line is no damage: its writer is at work or killed."""
    outcomes, damage, scrub = [], [], scrubber()
    wanted = None if workloads is None else set(map(msgspec.json.encode, workloads))
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if wanted is not None and (named := _WORKLOAD.search(line)) and named[1] not in wanted:
                continue
            try:
                outcome, text = _DECODER.decode(line), line.decode()
                # Its writer may not have known a secret for one. Walking through every outcome would be slow.
                outcomes.append(outcome if scrub(text) == text else scrubbed_outcome(outcome))
            except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
                if line.endswith(b"\n") and line.strip():
                    damage.append(f"{path.name}, line {number}, is damaged ({error})")
    return outcomes, damage
