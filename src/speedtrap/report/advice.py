"""For a finding: what differed between its two runs, and the command to run next."""

from __future__ import annotations

import functools
import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from speedtrap.analysis.findings.finding import Finding
from speedtrap.core.cell import Status
from speedtrap.core.environment import TORCH_COMMIT, EnvironmentChange
from speedtrap.envs.checkouts import short
from speedtrap.envs.rebuildable import rebuildable_changes
from speedtrap.store import Store
from speedtrap.store.decision import BISECTED, FILED
from speedtrap.store.results import RunInfo

_TORCH_REPOSITORY = "https://github.com/pytorch/pytorch"


@dataclass(frozen=True)
class ShownChange:
    """A change of the environment as a reader sees it."""

    what: str
    before: str
    after: str
    url: str

    @classmethod
    def of(cls, change: EnvironmentChange) -> ShownChange:
        has_link = change.name == TORCH_COMMIT and change.can_bisect
        url = f"{_TORCH_REPOSITORY}/compare/{change.before}...{change.after}" if has_link else ""
        return cls(change.label, short(change.before) or "none", short(change.after) or "none", url)


@dataclass(frozen=True)
class Advice:
    altered: list[ShownChange]
    next_command: str


class Adviser:
    def __init__(self, store: Store, runs: Sequence[RunInfo], is_kept: bool = True) -> None:
        """`is_kept`: the findings are the history's, so that other commands know their ids."""
        self._heading, self._is_kept = functools.cache(store.heading), is_kept
        self._runs = {run.name: run for run in runs}

    def _changes(self, finding: Finding) -> list[EnvironmentChange]:
        ends = self._runs[finding.base_run], self._runs[finding.first_run]
        if any(run.imported and not (run.torch_commit or run.torch_version) for run in ends):
            return []
        return self._heading(finding.first_run).changes_since(self._heading(finding.base_run))

    def _next(self, finding: Finding) -> list[str]:
        worst, is_measured = finding.regressions[0], not self._runs[finding.first_run].imported
        if worst.after == Status.MISSING:
            return ["run", "--resume", "--name", finding.first_run] if is_measured else ["show", finding.first_run]
        if self._is_kept and is_measured:
            if finding.state == "suspected":
                return ["findings", "confirm", finding.id]
            has_culprit = (bisected := finding.last(BISECTED)) and bisected.details.get("verdict") == "found"
            if has_culprit and not finding.last(FILED):
                return ["findings", "file", finding.id]
            if not has_culprit and rebuildable_changes(self._heading(worst.base_run), self._heading(worst.first_run)):
                return ["bisect", "--finding", finding.id]
        run = finding.first_run if worst.metric == "status" or not self._is_kept else "all"
        return ["show", run, worst.cell.workload, "--config", worst.cell.config]

    def advise(self, finding: Finding, private: bool = True) -> Advice:
        """Unless `private`, without host names and variables."""
        if not finding.regressions:
            return Advice([], "")
        changes = self._changes(finding)
        shown = [ShownChange.of(change) for change in changes if private or not change.is_private]
        return Advice(shown, shlex.join(["speedtrap", *self._next(finding)]))
