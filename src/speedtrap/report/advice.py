"""For a finding: what differed between its two runs, and the command to run next."""

from __future__ import annotations

import functools
import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from speedtrap.analysis.findings.finding import Finding
from speedtrap.analysis.surroundings import Altered, altered
from speedtrap.core.cell import Status
from speedtrap.core.decision import BISECTED, FILED
from speedtrap.core.history import RunInfo
from speedtrap.store import Store


@dataclass(frozen=True)
class Advice:
    altered: list[Altered]
    next_command: str


class Adviser:
    def __init__(self, store: Store, runs: Sequence[RunInfo], is_kept: bool = True) -> None:
        """`is_kept`: the findings are the history's, so that other commands know their ids."""
        self._heading, self._runs, self._is_kept = (
            functools.cache(store.heading),
            {run.name: run for run in runs},
            is_kept,
        )

    def _altered(self, finding: Finding) -> list[Altered]:
        ends = self._runs[finding.base_run], self._runs[finding.first_run]
        if any(run.imported and not (run.torch_commit or run.torch_version) for run in ends):
            return []
        return altered(self._heading(finding.base_run), self._heading(finding.first_run))

    def _next(self, finding: Finding, differed: Sequence[Altered]) -> list[str]:
        worst, is_measured = finding.regressions[0], not self._runs[finding.first_run].imported
        if worst.after == Status.MISSING:
            return ["run", "--resume", "--name", finding.first_run] if is_measured else ["show", finding.first_run]
        if self._is_kept and is_measured:
            if finding.state == "suspected":
                return ["findings", "confirm", finding.id]
            is_blamed = (bisected := finding.last(BISECTED)) and bisected.details.get("verdict") == "found"
            if is_blamed and not finding.last(FILED):
                return ["findings", "file", finding.id]
            if differed and not is_blamed:
                return ["bisect", "--finding", finding.id]
        run = finding.first_run if worst.metric == "status" or not self._is_kept else "all"
        return ["show", run, worst.cell.workload, "--config", worst.cell.config]

    def advise(self, finding: Finding) -> Advice:
        if not finding.regressions:
            return Advice([], "")
        differed = self._altered(finding)
        return Advice(differed, shlex.join(["speedtrap", *self._next(finding, differed)]))
