"""A cell's metric or status, as the subject of a search."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from speedtrap.bisect.subjects.readings import Quantity, TrialResult
from speedtrap.compare.paired_timing import PairRequest, add_pairs
from speedtrap.compare.results import COMPILE_TIMES, SIDES, STEP_TIMES, CellPairs
from speedtrap.core.cell import Cell, Outcome, Status
from speedtrap.core.errors import UserError
from speedtrap.core.jobs import Description
from speedtrap.core.metrics import GRAPHS, MEMORY, SPEED, describe
from speedtrap.core.run import Plan
from speedtrap.envs.builds import PreparedRevision
from speedtrap.envs.commands import append
from speedtrap.runner.code_cache import CodeCache
from speedtrap.runner.rerun import Rerunner

STATUS = "status"


class CellSubject:
    def __init__(self, plan: Plan, cell: Cell, metric: str) -> None:
        self.title = f"{metric} of {cell}"
        self.plan, self.cell, self._metric = plan, cell, metric
        self.is_paired = metric in (*STEP_TIMES, *COMPILE_TIMES)
        self.follows_code = describe(metric).aspect in (SPEED, MEMORY)
        """Whether the figure is the generated code's. Any other, or a status, needs a compile in each run."""
        self._match = CellPairs(dict.fromkeys(SIDES, cell))
        self._caches: dict[tuple[Path, str], CodeCache] = {}
        """By folder and Python."""
        self._description: Description | None = None

    def _cache(self, prepared: PreparedRevision) -> CodeCache:
        folder = Path(prepared.variables["TORCHINDUCTOR_CACHE_DIR"])
        return self._caches.setdefault((folder, prepared.python.path), CodeCache(folder))

    @contextlib.contextmanager
    def _rerunner(self, prepared: PreparedRevision, timeout_s: float) -> Iterator[Rerunner]:
        options = self.plan.options
        warm_compile = options.warm_compile and self._metric in ("warm_compile_s", STATUS)
        options = replace(options, timeout_s=min(options.timeout_s, timeout_s), warm_compile=warm_compile)
        with Rerunner(replace(self.plan, cells=[self.cell], options=options), prepared.python) as rerunner:
            # No revision lacks the CPU. But a search for a status must see each fail to start in the same way.
            if self._description and self.cell.device == "cpu" and self._metric != STATUS:
                rerunner.take_as_checked(self._description)
            else:
                rerunner.check_device()
                self._description = rerunner.description
            yield rerunner

    def run(self, prepared: PreparedRevision, log: Path, timeout_s: float) -> TrialResult:
        try:
            with self._rerunner(prepared, timeout_s) as rerunner:
                measured = rerunner.measure(self.cell, self._cache(prepared) if self.follows_code else None)
        except UserError as error:
            append(log, str(error))
            return TrialResult("failed", kind="set-up", line=str(error).splitlines()[-1])
        append(log, measured.log)
        return self._read(measured.outcome)

    def run_pair(
        self, prepared: Sequence[PreparedRevision], logs: Sequence[Path], timeout_s: float
    ) -> list[TrialResult]:
        """As `compare` measures a pair. The second figure follows from the first and their ratio."""
        sides, is_compile = dict(zip(SIDES, prepared, strict=True)), self._metric in COMPILE_TIMES
        try:
            with contextlib.ExitStack() as cleanup:
                order = random.sample(SIDES, len(SIDES))
                rerunners = {side: cleanup.enter_context(self._rerunner(sides[side], timeout_s)) for side in order}
                caches = {side: self._cache(own) for side, own in sides.items()}
                add_pairs([PairRequest(self._match, rerunners, caches, cold=is_compile, timed=not is_compile)])
        except UserError:
            return [self.run(own, log, timeout_s) for own, log in zip(prepared, logs, strict=True)]
        pair = self._match.pairs.pop()
        base, new = (pair.samples[side].outcome for side in SIDES)
        if ratio := pair.ratios.get(self._metric):
            new.metrics[self._metric] = base.metrics[self._metric] * ratio
        for side, log in zip(SIDES, logs, strict=True):
            append(log, pair.samples[side].log)
        return [self._read(base), self._read(new)]

    def code_hash(self, prepared: PreparedRevision, timeout_s: float) -> str:
        """It may borrow the kernels that other revisions built. They would hide a changed header, and are not timed."""
        own = self._cache(prepared)
        # Another Python has another torch, which would compile for itself anyway.
        lenders = [cache for (_, python), cache in self._caches.items() if python == prepared.python.path]
        with contextlib.suppress(UserError), self._rerunner(prepared, timeout_s) as rerunner:
            if lenders == [own]:
                outcome = rerunner.check(self.cell, taken := own.take(cold=False))
                own.give_back(taken, self.plan.configs[self.cell.config], outcome)
                return outcome.code_hash
            with rerunner.workers.folder() as borrowed:
                for cache in lenders:
                    cache.copy_to(borrowed)
                return rerunner.check(self.cell, borrowed).code_hash
        return ""

    def _is_exact(self, outcome: Outcome) -> bool:
        """A workload's inputs are seeded. A script's may not be, and their shapes decide what is compiled again."""
        is_steady = self._metric != "recompiles" and not outcome.metrics.get("recompiles")
        return describe(self._metric).aspect is GRAPHS and (is_steady or not self.plan.entry(self.cell).command)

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
        figure = Quantity(value, worse=worse, metric=self._metric, is_exact=self._is_exact(outcome))
        return TrialResult("passed", figure, code_hash=outcome.code_hash)

    def bisect_compiler(self, prepared: PreparedRevision, log: Path, timeout_s: float) -> str:
        with self._rerunner(prepared, timeout_s) as rerunner:
            answer, output = rerunner.bisect_compiler(self.cell)
        append(log, f"=== torch's compiler bisector\n{output}")
        return str(answer)
