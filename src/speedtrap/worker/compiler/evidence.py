"""Shows that compiled code ran on the compiled side, and none on the eager side."""

from __future__ import annotations

from speedtrap.core.cell import Outcome, Status
from speedtrap.worker import internals
from speedtrap.worker.compiler import diagnostics
from speedtrap.worker.devices import Device, Step
from speedtrap.worker.phases import CellEnded
from speedtrap.worker.timing import profiles
from speedtrap.worker.workload.observation import Observation
from speedtrap.worker.workload.own_compiles import OwnCompiles
from speedtrap.worker.workload.prepared import Case
from speedtrap.worker.workload.side import Side

_OF_EAGER = ("speedup", "eager_latency_ms", "eager_peak_memory_bytes")


def profile_eager(step: Step, device: Device, compiles: OwnCompiles) -> profiles.StepProfile:
    """The profiler sees compiled graphs whichever way they came to be there. Those of torch's operators are eager's."""
    captures = compiles.operator_captures
    profile = profiles.profile_step(step, device)
    return profile._replace(compiled_regions=max(profile.compiled_regions - compiles.operator_captures + captures, 0))


def require_eager(outcome: Outcome, compiled_graphs_in_eager: int) -> None:
    if compiled_graphs_in_eager:
        for figures in (outcome.metrics, outcome.samples, outcome.intervals):
            for name in _OF_EAGER:
                figures.pop(name, None)
        reason = "its eager side runs compiled code that could not be switched off, so nothing was compared with eager"
        raise CellEnded(Status.UNCHECKED, reason)


class Evidence:
    def __init__(self, outcome: Outcome) -> None:
        self._outcome = outcome
        self._recompile_limit = internals.RecompileLimit()
        self.recorder = diagnostics.Recorder(outcome)
        self._last_read = internals.Counts()
        self.has_recompiled = False
        """In the step that was counted last."""
        self.counts: internals.Counts | None = None
        """The model's alone, since an optimizer has graphs and graph breaks of its own. None if torch cannot say."""

    def _read(self) -> internals.Counts | None:
        try:
            return internals.counts()
        except NotImplementedError as error:
            self._outcome.not_measured["graph_breaks"] = str(error)
            return None

    def observe(self, side: Side, case: Case) -> Observation:
        self._last_read = self._read() or self._last_read
        self.recorder.begin_step()
        return side.observe(case, before_update=self.count_step)

    def count_step(self) -> None:
        self.recorder.end_step()
        if now := self._read():
            self.counts = (self.counts or internals.Counts()).plus(now, minus=self._last_read)
            self.has_recompiled, self._last_read = now.recompiles > self._last_read.recompiles, now

    def record_graphs(self) -> None:
        outcome, counts = self._outcome, self.counts
        if counts is None:
            return
        outcome.metrics["graph_breaks"] = sum(counts.graph_breaks.values())
        outcome.metrics["recompiles"] = counts.recompiles
        outcome.graph_break_reasons = dict(counts.graph_breaks)
        outcome.evidence |= {"graphs": counts.graphs, "captured_calls": counts.captured_calls}
        # Graphs that repeat within one model hit the cache that this same compile filled.
        outcome.evidence["cache_was_cold"] = not counts.cache_hits or counts.cache_hits < counts.graphs
        if not outcome.evidence["cache_was_cold"]:
            outcome.notes.append("its graphs came from a cache, so the compile time is not a cold one")
        if not counts.graphs:
            causes = [*counts.graph_breaks, *internals.reasons_for_skipping()]
            cause = causes[0] if causes else "it has no tensor operations, or compiling is switched off for it"
            raise CellEnded(Status.NOT_COMPILED, f"no graph reached the compiler: {cause}")

    def fallback(self) -> CellEnded | None:
        """How the cell must end if Dynamo gave up on any function. What is left of it is still timed."""
        if message := self._recompile_limit.message:
            return CellEnded(Status.NOT_COMPILED, f"it recompiles until Dynamo falls back to eager: {message}")
        if function := self._recompile_limit.suppressed_error:
            return CellEnded(Status.NOT_COMPILED, f"compiling {function} failed, and suppress_errors ran it in eager")
        return None

    def compiled_graphs_in_eager(self, eager: Side) -> int:
        try:
            profile = profile_eager(eager.first_step(), eager.prepared.device, eager.prepared.compiles)
        except NotImplementedError as error:
            self._outcome.not_measured["compiled_graphs_in_eager"] = str(error)
            return 0
        self._outcome.evidence["compiled_graphs_in_eager"] = profile.compiled_regions
        # With several input sets, one step is not what the latency is the time of.
        if len(eager.prepared.timed_inputs) == 1:
            diagnostics.of(self._outcome).eager_kernels_ms = diagnostics.longest_kernels(profile.kernels_s)
        return profile.compiled_regions

    def record_cuda_graphs(self, replays: int, wanted: bool) -> None:
        if replays or wanted:
            self._outcome.evidence["cuda_graph_replays"] = replays
            if self.counts:
                self._outcome.metrics["cudagraph_skips"] = self.counts.cudagraph_skips
            if not replays:
                self._outcome.notes.append("torch declined to use CUDA graphs; the log says why")
