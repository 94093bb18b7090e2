"""A cell's metric or status, as the subject of a search."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from speedtrap.bisect.bisection import Bisection
from speedtrap.bisect.revisions.chain import Chain
from speedtrap.bisect.subjects.readings import Quantity, TrialResult
from speedtrap.core.cell import Cell, Outcome, Status
from speedtrap.core.errors import UserError
from speedtrap.core.metrics import describe
from speedtrap.core.run import Plan
from speedtrap.envs.builds import BuildError, PreparedRevision
from speedtrap.envs.checkouts import short
from speedtrap.envs.commands import append
from speedtrap.runner.device_lock import WAITING, turn
from speedtrap.runner.rerun import Rerunner

STATUS = "status"


class CellSubject:
    def __init__(self, plan: Plan, cell: Cell, metric: str) -> None:
        self.title = f"{metric} of {cell}"
        self._plan, self._cell, self._metric = plan, cell, metric

    @contextlib.contextmanager
    def searched_in(self, bisection: Bisection, fingerprint: str) -> Iterator[None]:
        """Starts the bisection, and holds the device for the block."""
        bisection.trials.start(self, fingerprint)
        with turn(self._cell.device, self._plan.options.device_indices[:1], lambda: bisection.say(WAITING)):
            yield

    def _rerunner(self, prepared: PreparedRevision, timeout_s: float) -> Rerunner:
        options = self._plan.options
        warm_compile = options.warm_compile and self._metric in ("warm_compile_s", STATUS)
        options = replace(options, timeout_s=min(options.timeout_s, timeout_s), warm_compile=warm_compile)
        return Rerunner(replace(self._plan, cells=[self._cell], options=options), prepared.python)

    def run(self, prepared: PreparedRevision, log: Path, timeout_s: float) -> TrialResult:
        try:
            with self._rerunner(prepared, timeout_s) as rerunner:
                rerunner.check_device()
                measured = rerunner.measure(self._cell)
        except UserError as error:
            append(log, str(error))
            return TrialResult("failed", kind="set-up", line=str(error).splitlines()[-1])
        append(log, measured.log)
        return self._read(measured.outcome)

    def _read(self, outcome: Outcome) -> TrialResult:
        if outcome.status is Status.SKIPPED:
            return TrialResult("skipped", line=outcome.reason)
        if outcome.status is Status.TIMEOUT:
            return TrialResult("timed out")
        if outcome.status is Status.WRONG:
            # Which tensor is worst may differ between two runs of one fault.
            return TrialResult("failed", kind=outcome.status.value)
        # A cell that is only partly compiled still has figures, and `compare` judges them.
        if outcome.status.failed and (self._metric == STATUS or not outcome.ran):
            return TrialResult("failed", kind=outcome.status.value, line=outcome.reason.partition("\n")[0])
        if (value := outcome.metrics.get(self._metric)) is None:
            return TrialResult("passed", line=outcome.not_measured.get(self._metric, ""))
        worse = -1 if describe(self._metric).higher_is_better else 1
        return TrialResult("passed", Quantity(value, worse=worse, metric=self._metric))

    def name_compiler_pass(self, bisection: Bisection, chain: Chain) -> None:
        """If the search has found a wrong result or a compile error, and time is left."""
        result, workspace = bisection.result, bisection.workspace
        kinds = {change.error_kind for change in result.changes if not change.is_fix}
        if (
            not kinds & {Status.WRONG.value, Status.COMPILE_ERROR.value}
            or bisection.is_cut_short
            or workspace.seconds_left() <= 0
        ):
            return
        revision = result.culprits[-1] if result.culprits[-1] in chain.revisions else chain.revisions[-1]
        bisection.say(f"Looking for the faulty pass in {short(revision)}, with torch's compiler bisector.")
        try:
            chain.builder.build(revision, workspace.log(revision))
            with (
                chain.builder.use(revision) as prepared,
                self._rerunner(prepared, workspace.seconds_left()) as rerunner,
            ):
                rerunner.check_device()
                answer, log = rerunner.bisect_compiler(self._cell)
        except (UserError, BuildError, TimeoutError) as error:
            result.notes.append(f"No pass could be named: {error}")
        else:
            append(workspace.log(revision), f"=== torch's compiler bisector\n{log}")
            result.compiler_pass = str(answer)
