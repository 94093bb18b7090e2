"""A cell's metric or status, as the subject of a search."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from speedtrap.bisect.subjects.readings import Quantity, TrialResult
from speedtrap.core.cell import Cell, Outcome, Status
from speedtrap.core.errors import UserError
from speedtrap.core.metrics import describe
from speedtrap.core.run import Plan
from speedtrap.envs.builds import PreparedRevision
from speedtrap.envs.commands import append
from speedtrap.runner.rerun import Rerunner

STATUS = "status"


class CellSubject:
    def __init__(self, plan: Plan, cell: Cell, metric: str) -> None:
        self.title = f"{metric} of {cell}"
        self.plan, self.cell, self._metric = plan, cell, metric

    def _rerunner(self, prepared: PreparedRevision, timeout_s: float) -> Rerunner:
        options = self.plan.options
        warm_compile = options.warm_compile and self._metric in ("warm_compile_s", STATUS)
        options = replace(options, timeout_s=min(options.timeout_s, timeout_s), warm_compile=warm_compile)
        return Rerunner(replace(self.plan, cells=[self.cell], options=options), prepared.python)

    def run(self, prepared: PreparedRevision, log: Path, timeout_s: float) -> TrialResult:
        try:
            with self._rerunner(prepared, timeout_s) as rerunner:
                rerunner.check_device()
                measured = rerunner.measure(self.cell)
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

    def bisect_compiler(self, prepared: PreparedRevision, log: Path, timeout_s: float) -> str:
        with self._rerunner(prepared, timeout_s) as rerunner:
            rerunner.check_device()
            answer, output = rerunner.bisect_compiler(self.cell)
        append(log, f"=== torch's compiler bisector\n{output}")
        return str(answer)
