"""A cell's metric or status, as the subject of a search."""

from __future__ import annotations

import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

from speedtrap.bisect.bisection import Bisection
from speedtrap.bisect.result import BisectObserver
from speedtrap.bisect.revisions.chain import BuildError, Chain, PreparedRevision, short
from speedtrap.bisect.subjects.commands import append
from speedtrap.bisect.subjects.readings import Quantity, TrialResult
from speedtrap.bisect.workspace import Workspace, digest
from speedtrap.core.cell import Cell, Outcome, Status
from speedtrap.core.errors import UserError
from speedtrap.core.jobs import Guilt
from speedtrap.core.metrics import describe
from speedtrap.core.run import Plan
from speedtrap.envs.interpreter import Interpreter, Overlay
from speedtrap.envs.layers import Installation, layer
from speedtrap.plan.selection import Source
from speedtrap.runner.rerun import find_guilty_pass, sample

STATUS = "status"
_UNIT_OF_COST = {"ms": ("ms", 1), "s": ("ms", 1e3), "bytes": ("B", 1)}


class CellSubject:
    def __init__(
        self, plan: Plan, cell: Cell, metric: str, python: Interpreter, project: Path | None, workspace: Workspace
    ) -> None:
        """`python` is the user's. `project` is the root of the checkout that revisions of the project stand in for."""
        self.title = f"{metric} of {cell}"
        self._plan, self._cell, self._metric = plan, cell, metric
        self._python, self._project, self._workspace = python, project, workspace

    def run(self, site: PreparedRevision, log: Path, timeout_s: float) -> TrialResult:
        with tempfile.TemporaryDirectory() as logs:
            try:
                (outcome,) = sample(self._plan_within(timeout_s), [self._cell], self._python_of(site), Path(logs))
            except UserError as error:
                append(log, str(error))
                return TrialResult("failed", kind="set-up", line=str(error).splitlines()[-1])
            if outcome.log:
                append(log, Path(outcome.log).read_text("utf-8"))
        return self._read(outcome)

    def find_guilt(self, site: PreparedRevision) -> Guilt:
        plan = self._plan_within(self._workspace.seconds_left())
        return find_guilty_pass(plan, self._cell, self._python_of(site), self._workspace.logs / "compiler-bisector")

    def _plan_within(self, timeout_s: float) -> Plan:
        options = self._plan.options
        warm_compile = options.warm_compile and self._metric in ("warm_compile_s", STATUS)
        options = replace(options, timeout_s=min(options.timeout_s, timeout_s), warm_compile=warm_compile)
        return replace(self._plan, options=options)

    def _python_of(self, site: PreparedRevision) -> Interpreter:
        if self._project and site.folder.is_relative_to(self._workspace.scratch):
            python = Interpreter(site.python).reading(Overlay(self._project, site.folder))
            if (source := Source.parse(self._plan.entry(self._cell).builder)).is_file:
                python.take_along(Path(source.place))
            return python
        # The revision goes in front of the user's environment, which so keeps every other package as it is.
        folder = self._workspace.scratch / "layers" / digest(site.python)
        if not (folder / "made").exists():
            shutil.rmtree(folder, ignore_errors=True)
            layer(folder, *filter(None, map(Installation.of, (site.python, self._python.path))))
            (folder / "made").touch()
        return Interpreter.find(str(folder))

    def _read(self, outcome: Outcome) -> TrialResult:
        if outcome.status is Status.SKIPPED:
            return TrialResult("skipped", line=outcome.reason)
        if outcome.status is Status.TIMEOUT:
            return TrialResult("timed out")
        if outcome.status is Status.WRONG:
            # Which tensor is worst may differ between two runs of one fault.
            return TrialResult("failed", kind=outcome.status.value)
        if outcome.status.failed:
            return TrialResult("failed", kind=outcome.status.value, line=outcome.reason.partition("\n")[0])
        if (value := outcome.metrics.get(self._metric)) is None:
            return TrialResult("passed", line=outcome.not_measured.get(self._metric, ""))
        if describe(self._metric).higher_is_better:
            return TrialResult("passed", Quantity(value, "x" * (self._metric == "speedup"), -1))
        unit, factor = _UNIT_OF_COST.get(self._metric.rpartition("_")[2], ("", 1))
        return TrialResult("passed", Quantity(value * factor, unit, 1))


def name_guilty_pass(bisection: Bisection, chain: Chain, subject: CellSubject, observer: BisectObserver) -> None:
    if bisection.is_cut_short or bisection.workspace.seconds_left() <= 0:
        return
    culprit = bisection.result.culprits[-1]
    revision = culprit if culprit in chain.revisions else chain.revisions[-1]
    observer.say(f"Looking for the guilty pass in {short(revision)}, with torch's compiler bisector.")
    try:
        chain.builder.build(revision, bisection.workspace.log(revision))
        with chain.builder.site(revision) as site:
            bisection.result.guilt = str(subject.find_guilt(site))
    except (UserError, BuildError, TimeoutError) as error:
        bisection.result.notes.append(f"No pass could be named: {error}")
