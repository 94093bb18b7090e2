"""Tells the runner how far a cell has come, and turns whatever ends it into a status."""

from __future__ import annotations

import traceback
from collections.abc import Callable

from speedtrap.core.cell import Outcome, Status
from speedtrap.core.jobs import Phase, Progress
from speedtrap.core.secrets import without_secrets
from speedtrap.core.workload import Unavailable
from speedtrap.worker import pauses
from speedtrap.worker.devices import Device

_STATUS_OF_ERROR = {
    Phase.LOAD: Status.EAGER_ERROR,
    Phase.EAGER: Status.EAGER_ERROR,
    Phase.CHECK: Status.CRASH,
    Phase.FLOAT64: Status.CRASH,
    Phase.EXPLAIN: Status.CRASH,
}


class CellEnded(Exception):
    """The cell's status is known before its last phase."""

    def __init__(self, status: Status, reason: str) -> None:
        super().__init__(reason)
        self.status = status


def describe_error(error: BaseException) -> str:
    """The first paragraph of the message; the log has the rest."""
    paragraph = without_secrets(str(error)).strip().partition("\n\n")[0]
    return f"{type(error).__name__}: {' '.join(paragraph.split())}"[:500].removesuffix(": ")


class Phases:
    def __init__(self, outcome: Outcome, report: Callable[[Progress], None]) -> None:
        self._outcome = outcome
        self._report = report
        self._current = Phase.TOOLCHAIN
        self._started = pauses.clock()

    def enter(self, phase: Phase) -> None:
        now, seconds, last = pauses.clock(), self._outcome.seconds, self._current
        seconds[last.value] = round(seconds.get(last.value, 0) + now - self._started, 4)
        self._current, self._started = phase, now
        self._report(Progress(phase, self._outcome, last))

    def fail(self, error: Exception, device: Device) -> None:
        outcome = self._outcome
        if isinstance(error, CellEnded | Unavailable):
            outcome.status = error.status if isinstance(error, CellEnded) else Status.SKIPPED
            outcome.reason = without_secrets(str(error))
            return
        traceback.print_exception(error)
        out_of_memory = device.is_out_of_memory(error)
        outcome.status = Status.OOM if out_of_memory else _STATUS_OF_ERROR.get(self._current, Status.COMPILE_ERROR)
        outcome.reason = describe_error(error)
