"""A run's progress on standard error: a bar in a terminal, plain lines elsewhere."""

from __future__ import annotations

import time
from collections.abc import Sequence

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.text import Text

from speedtrap.core.cell import OF_MACHINE, Cell, Outcome
from speedtrap.core.metrics import METRICS
from speedtrap.core.run import Run
from speedtrap.core.text import duration, plural, printable
from speedtrap.plan.durations import recent_durations
from speedtrap.report.render import document as doc
from speedtrap.report.render.plain import to_plain
from speedtrap.report.views.run_view import expected_seconds, label, varying_fields
from speedtrap.runner.execute import RunObserver
from speedtrap.store import Store

_GRACE_S, _WORTH_SAYING_S = 5, 60


class ProgressView(RunObserver):
    def __init__(self, store: Store) -> None:
        console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
        self._console, self._store = console, store
        self.run_name = ""
        self._finish_at: float | None = None
        text = TextColumn("{task.fields[view].time_left} {task.description}", markup=False)
        # Drawing takes time from the cores that are being timed, so it is done seldom.
        self._bar = Progress(
            BarColumn(20), MofNCompleteColumn(), text, console=console, refresh_per_second=1, transient=True
        )
        self._task = self._bar.add_task("starting torch and warming the toolchain", total=None, view=self)

    def __enter__(self) -> ProgressView:
        if self._console.is_terminal:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._console.is_terminal:
            self._bar.stop()

    @property
    def time_left(self) -> str:
        if not self._finish_at:
            return ""
        left = self._finish_at - time.monotonic()
        return f"about {duration(max(left, 1))} left" if left > -_GRACE_S else "longer than expected"

    def _estimate(self) -> None:
        """From the run's start, since cells that are not finished may have done most of their work."""
        usual = expected_seconds(list(self._waiting), self._past)
        each = usual / len(self._waiting) if usual else 0
        seconds = usual and sum(max(self._past.get(cell, each), self._at_least.get(cell, 0)) for cell in self._waiting)
        self._finish_at = self._started + (self._spent_s + seconds) / self._workers if seconds else None

    def run_started(self, run: Run, waiting: Sequence[Cell], workers: int) -> None:
        self.run_name, self._workers = run.name, workers
        self._fields = varying_fields(run.plan.cells)
        self._total, self._done = len(run.plan.cells), len(run.plan.cells) - len(waiting)
        self._waiting = {cell for cell in waiting if not run.plan.skip_reason(cell)}
        self._past = {cell: seconds for cell, seconds in recent_durations(self._store).items() if cell in self._waiting}
        self._started, self._spent_s, self._at_least = time.monotonic(), 0.0, dict[Cell, float]()
        self._estimate()
        self._bar.update(self._task, total=self._total, completed=self._done)
        self._console.print(f"Run {run.name}: {plural(len(waiting), 'cell')} to measure")

    def note(self, text: str) -> None:
        self._console.print(printable(text))

    def cell_started(self, cell: Cell) -> None:
        self._bar.update(self._task, description=label(cell, self._fields))

    def cell_expects(self, cell: Cell, seconds: float) -> None:
        if seconds > _WORTH_SAYING_S and cell not in self._at_least:
            self.note(f"{label(cell, self._fields)}: its steps are slow, so it will take about {duration(seconds)}")
        self._at_least[cell] = seconds
        self._estimate()

    def cell_finished(self, outcome: Outcome) -> None:
        self._done += 1
        self._waiting.discard(outcome.cell if outcome.cell in self._waiting else outcome.cell.unlabelled)
        details = [METRICS["speedup"].format(outcome.metrics["speedup"])] if "speedup" in outcome.metrics else []
        if "total" in outcome.seconds:
            self._past[outcome.cell] = outcome.seconds.get(OF_MACHINE, outcome.seconds["total"])
            self._spent_s += self._past[outcome.cell]
            self._estimate()
            details.append(f"in {duration(outcome.seconds['total'])}")
        if self._waiting and self._finish_at and not self._console.is_terminal:
            details.append(f"({self.time_left})")
        self._bar.update(self._task, completed=self._done)
        heading = f"[{self._done}/{self._total}] {label(outcome.cell, self._fields)}: "
        line = doc.Paragraph([heading, doc.status_span(outcome.status), *(f" {detail}" for detail in details)])
        self._console.print(Text.from_ansi(to_plain([line])))
