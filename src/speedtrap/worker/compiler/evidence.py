"""Shows that compiled code is what ran: graphs were captured, and Dynamo did not give up on them."""

from __future__ import annotations

import contextlib

from speedtrap.core.cell import Outcome, Status
from speedtrap.worker.compiler import internals
from speedtrap.worker.phases import Ended
from speedtrap.worker.workload.prepared import Case
from speedtrap.worker.workload.side import Observation, Side


class Evidence:
    def __init__(self, outcome: Outcome) -> None:
        self._outcome = outcome
        self._recompile_limit = internals.RecompileLimit()
        self.counts: internals.Counts | None = None
        """The model's alone, since an optimizer has graphs and graph breaks of its own. None if torch cannot say."""

    def _read(self) -> internals.Counts | None:
        try:
            return internals.counts()
        except NotImplementedError as error:
            self._outcome.not_measured["graph_breaks"] = str(error)
            return None

    def observe(self, side: Side, case: Case) -> Observation:
        before = self._read()

        def count() -> None:
            if before and (after := self._read()):
                self.counts = (self.counts or internals.Counts()).plus(after, minus=before)

        return side.observe(case, before_update=count)

    def record_graphs(self) -> None:
        outcome, counts = self._outcome, self.counts
        if counts is None:
            return
        outcome.metrics["graph_breaks"] = sum(counts.graph_breaks.values())
        outcome.graph_break_reasons = dict(counts.graph_breaks)
        outcome.evidence |= {"graphs": counts.graphs, "captured_calls": counts.captured_calls}
        # Graphs that repeat within one model hit the cache that this same compile filled.
        outcome.evidence["cache_was_cold"] = not counts.cache_hits or counts.cache_hits < counts.graphs
        if not outcome.evidence["cache_was_cold"]:
            outcome.notes.append("its graphs came from a cache, so the compile time is not a cold one")
        if not counts.graphs:
            cause = next(iter(counts.graph_breaks), "it has no tensor operations, or compiling is switched off for it")
            raise Ended(Status.NOT_COMPILED, f"no graph reached the compiler: {cause}")

    def require_compiled_code(self, compiled: Side) -> None:
        if message := self._recompile_limit.message:
            self._recompile_limit.message = ""
            with contextlib.suppress(NotImplementedError):
                if not internals.runs_compiled_code(compiled.first_step()):
                    raise Ended(Status.NOT_COMPILED, f"it recompiles until Dynamo falls back to eager: {message}")
            self._outcome.notes.append(f"part of it runs in eager: {message}")

    def record_cuda_graphs(self, replays: int, wanted: bool) -> None:
        if replays or wanted:
            self._outcome.evidence["cuda_graph_replays"] = replays
            if self.counts:
                self._outcome.metrics["cudagraph_skips"] = self.counts.cudagraph_skips
            if not replays:
                self._outcome.notes.append("torch declined to use CUDA graphs; the log says why")
