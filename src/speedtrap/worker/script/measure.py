"""Measures one cell of a script, from starting its command to stopping it."""

from __future__ import annotations

import contextlib
import dataclasses
import statistics
from pathlib import Path

from speedtrap.core.cell import OUTSIDE_COMPILED, RECOMPILE_STALL, STEP_DEFINITION, Outcome, Status
from speedtrap.core.jobs import Measure, Phase
from speedtrap.core.workload import Unavailable
from speedtrap.worker import host, internals
from speedtrap.worker.compiler import diagnostics, evidence
from speedtrap.worker.phases import CellEnded, Phases
from speedtrap.worker.script import messages
from speedtrap.worker.script.messages import Probe
from speedtrap.worker.script.processes import ScriptProcesses
from speedtrap.worker.script.timing import EndedEarly, ScriptTimer
from speedtrap.worker.timing import latency, paired


def measure_script(job: Measure, outcome: Outcome, phases: Phases) -> None:
    if job.config.method != "compile":
        raise Unavailable(f"{job.config.name} does not apply to a script, which calls compiled code from its own loop")
    if job.config.dynamic_batch:
        # A script's batch cannot be told from its other dimensions.
        job = dataclasses.replace(job, config=dataclasses.replace(job.config, dynamic=True))
    # Each process, and each rank, has calls of its own.
    job = dataclasses.replace(job, references_dir=None)
    internals.use_cache(job.cache_dir)
    phases.enter(Phase.LOAD)
    with contextlib.ExitStack() as cleanup:
        processes = ScriptProcesses(job, cleanup, lambda progress: phases.enter(progress.phase))
        processes.connect()
        _ScriptMeasurement(job, outcome, phases, processes).run()


class _ScriptMeasurement:
    def __init__(self, job: Measure, outcome: Outcome, phases: Phases, processes: ScriptProcesses) -> None:
        self._job, self._outcome, self._phases, self._processes = job, outcome, phases, processes
        self._timer = ScriptTimer(processes)
        self._graphs_in_eager = 0
        self._kernels_s: dict[str, float] = {}
        self._eager_kernels_s: dict[str, float] = {}

    def run(self) -> None:
        job, outcome, timer = self._job, self._outcome, self._timer
        try:
            self._take_steps()
        except EndedEarly:
            pass
        except CellEnded as ended:
            outcome.cell = dataclasses.replace(outcome.cell, mode=timer.mode or outcome.cell.mode)
            # A wrong result may be what made it fail. Other ranks would not answer, as they wait for this one.
            if ended.status is Status.EAGER_ERROR and timer.has_ended and len(self._processes.ranks) == 1:
                self._end_if_wrong(self._conclude(check=True))
            raise
        conclusion = self._conclude(check=not job.warm_after)
        if timer.has_ended:
            self._processes.send(messages.Leave())
            if failure := self._processes.failure():
                self._end_if_wrong(conclusion)
                raise failure
        seconds = timer.compile_seconds(lambda step: step.stalled_s)
        if job.warm_after:
            outcome.metrics["warm_compile_s"] = seconds
            outcome.evidence["warm_cache_hits"] = conclusion.evidence.get("cache_hits", 0)
            diagnostics.of(outcome).cache_misses = diagnostics.of(conclusion).cache_misses
            return
        self._take(conclusion)
        if reason := job.config.skip_reason(outcome.cell.mode, outcome.cell.device):
            raise Unavailable(reason)
        outcome.metrics["compile_s"] = seconds
        outcome.metrics["compile_cpu_s"] = timer.compile_seconds(
            lambda step: step.stalled_cpu_s, lambda step: step.cpu_s
        )
        if any(step.recompile_s for step in timer.stalls):
            outcome.evidence[RECOMPILE_STALL] = round(timer.compile_seconds(lambda step: step.recompile_s), 3)
        try:
            timer.record_latency(outcome, with_eager=not job.turns_dir)
        except CellEnded:
            if not conclusion.status.failed:
                raise
        if conclusion.status is not Status.WRONG:
            evidence.require_eager(outcome, self._graphs_in_eager)
        outcome.status, outcome.reason = conclusion.status, conclusion.reason

    def _end_if_wrong(self, conclusion: Outcome) -> None:
        if conclusion.status is Status.WRONG:
            self._take(conclusion)
            raise CellEnded(Status.WRONG, conclusion.reason)

    def _neighbours_were_quiet(self, neighbours: host.Neighbours) -> bool | None:
        """A launcher gives each rank a session of its own, by which it would count as a neighbour."""
        return neighbours.were_quiet() if len(self._processes.ranks) == 1 else None

    def _take_steps(self) -> None:
        job, outcome, timer, phases = self._job, self._outcome, self._timer, self._phases
        phases.enter(Phase.COMPILE)
        neighbours = host.Neighbours()
        timer.settle()
        activity = "warm_compiling" if job.warm_after else "compiling"
        latency.record_quiet(outcome, activity, self._neighbours_were_quiet(neighbours))
        if job.warm_after or not job.timed:
            timer.watch_changing_shapes()
            return
        phases.enter(Phase.TIMING)
        if job.turns_dir:
            timer.find_period()
            timer.watch_changing_shapes()
            self._add_memory("peak_memory_bytes", compiled=True)
            self._take_turns(Path(job.turns_dir))
            return
        timer.take_short_rounds()
        self._probe()
        phases.enter(Phase.TIMING)
        neighbours = host.Neighbours()
        timer.take_rounds(job.options.least_rounds)
        timer.check_against_a_plain_stretch(job.options.least_rounds)
        latency.record_quiet(outcome, "timing", self._neighbours_were_quiet(neighbours))

    def _take_turns(self, folder: Path) -> None:
        def kernels() -> dict[str, float]:
            shares = self._timer.probe(Probe.KERNELS, compiled=True)
            return {} if isinstance(shares, str) else dict(shares[0])

        paired.take_turns(folder, {"latency_ms": [self._timer.timer()]}, False, kernels)

    def _add_memory(self, metric: str, compiled: bool) -> None:
        self._outcome.not_measured[metric] = "the script ended first"
        peaks = self._timer.probe(Probe.MEMORY, compiled)
        del self._outcome.not_measured[metric]
        latency.record_figure(self._outcome, metric, peaks if isinstance(peaks, str) else max(peaks))

    def _probe(self) -> None:
        outcome, timer = self._outcome, self._timer
        self._phases.enter(Phase.MEMORY)
        self._add_memory("peak_memory_bytes", compiled=True)
        self._add_memory("eager_peak_memory_bytes", compiled=False)
        if not isinstance(ranks := timer.probe(Probe.COMPILED_GRAPHS, compiled=False), str):
            self._graphs_in_eager = max(profile.compiled_regions for profile in ranks)
            outcome.evidence["compiled_graphs_in_eager"] = self._graphs_in_eager
            self._eager_kernels_s = ranks[0].kernels_s
        if not isinstance(ranks := timer.probe(Probe.COMPILED_SHARE, compiled=True), str):
            outcome.evidence[OUTSIDE_COMPILED] = round(1 - statistics.fmean(share for share, _ in ranks), 2)
            self._kernels_s = ranks[0][1].kernels_s
        if self._job.options.explain:
            self._phases.enter(Phase.EXPLAIN)
            for compiled in (False, True):
                timer.probe(Probe.TRACE, compiled)

    def _conclude(self, check: bool) -> Outcome:
        """The worst of the ranks'."""
        self._phases.enter(Phase.CHECK)
        self._processes.send(messages.Conclude(check, self._kernels_s))
        outcomes: list[Outcome] = [answer.outcome for answer in self._processes.answers()]
        return min(outcomes, key=lambda own: (own.status is not Status.WRONG, not own.status.failed, not own.reason))

    def _take(self, conclusion: Outcome) -> None:
        outcome, ranks = self._outcome, len(self._processes.ranks)
        outcome.cell, outcome.workload_hash, outcome.accuracy = (
            conclusion.cell,
            conclusion.workload_hash,
            conclusion.accuracy,
        )
        outcome.graph_break_reasons = conclusion.graph_break_reasons
        outcome.code_hash, outcome.diagnostics = conclusion.code_hash, conclusion.diagnostics
        diagnostics.of(outcome).eager_kernels_ms = diagnostics.longest_kernels(self._eager_kernels_s)
        outcome.metrics |= conclusion.metrics
        outcome.not_measured |= conclusion.not_measured
        outcome.notes += conclusion.notes
        conclusion.evidence.pop("cache_hits", None)
        outcome.evidence |= conclusion.evidence | {STEP_DEFINITION: self._timer.definition, "steps": self._timer.count}
        if ranks > 1:
            outcome.evidence["ranks"] = ranks
