"""Measures one cell, from an empty compile cache to its outcome. One compile serves accuracy, timing and memory."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import math
import statistics
import time
import traceback
from collections.abc import Callable
from pathlib import Path

import torch

from speedtrap.core.cell import Accuracy, Outcome, Status
from speedtrap.core.jobs import Measure, Phase, Progress
from speedtrap.worker import compiler, devices, explain, host, inputs, internals, latency, tensors, toolchain
from speedtrap.worker.accuracy import Values, has_content
from speedtrap.worker.activity import compiler_activity, counting_cuda_graph
from speedtrap.worker.judge import Judge
from speedtrap.worker.phases import Ended, Phases, describe_error
from speedtrap.worker.reference import EagerFacts, Shelf, in_float64
from speedtrap.worker.side import CHANGED, Observation, Side
from speedtrap.worker.subject import Case, Subject

# Dynamo gives up on a function after 8 compiles, so a workload that is not steady by then never will be.
_MOST_ROUNDS_TO_SETTLE = 12
_LARGEST_MARGIN = 1e30


def measure(job: Measure, report: Callable[[Progress], None]) -> None:
    outcome = job.warm_after or Outcome(job.cell, Status.PASS)
    phases = Phases(outcome, report)
    device = devices.find(job.cell.device)
    try:
        with compiler_activity() as activity:
            cell = _Measurement(job, outcome, phases, device, activity)
            if job.warm_after:
                cell.add_warm_compile()
            else:
                cell.run()
    except Exception as error:
        phases.fail(error, device)
    phases.enter(Phase.DONE)


class _Measurement:
    def __init__(
        self, job: Measure, outcome: Outcome, phases: Phases, device: devices.Device, activity: Callable[[], int]
    ) -> None:
        self.job, self.config, self.outcome = job, job.config, outcome
        self.phases, self.device, self.activity = phases, device, activity
        phases.enter(Phase.TOOLCHAIN)
        device.select(job.device_index)
        if job.options.threads:
            torch.set_num_threads(job.options.threads)
        compiler.apply_options(self.config, device, {})
        self.wait_for_toolchain = toolchain.start(self.config, device)
        toolchain.warm(self.config, device, job.cell.mode == "training")
        internals.reset_compiler()
        internals.use_cache(job.cache_dir)

        phases.enter(Phase.LOAD)
        self.subject = Subject(job.entry, job.cell, device, job.options.batch_size)
        outcome.workload_hash, outcome.batch_size = self.subject.hash, self.subject.batch_size
        outcome.evidence["threads"] = torch.get_num_threads()
        if self.subject.tolerance:
            outcome.evidence["tolerance"] = f"{self.subject.tolerance.value:g}: {self.subject.tolerance.reason}"
        # Again, because a config's options win over any that the workload has or has set.
        if options := compiler.apply_options(self.config, device, self.subject.workload.options):
            outcome.evidence["inductor_options"] = options
        compiler.refuse_what_cannot_apply(self.config, self.subject)
        self.cases = self.subject.cases
        self.eager = Side.eager(self.subject)
        # A workload's own check needs whole output objects, which need not survive being saved.
        self.shelf = Shelf(None if self.subject.workload.check else job.references_dir)
        self.counts: internals.Counts | None = None
        self.recompile_limit = internals.RecompileLimit()

    def run(self) -> None:
        outcome, subject = self.outcome, self.subject
        self.phases.enter(Phase.EAGER)
        self.facts = self._eager_facts()
        self.first = self.facts.observations[self.cases[0].name]
        self.cases = [case for case in self.cases if case.name in self.facts.observations]
        outcome.evidence["inputs_checked"] = len(self.cases)

        self.phases.enter(Phase.TOOLCHAIN)
        self.wait_for_toolchain()
        judge = self._new_judge()
        neighbours = host.Neighbours()
        compiled, unsteady = self._settle(judge)
        quiet = neighbours.were_quiet()
        self._record_what_compiled(compiled)
        self._stop_if_wrong(judge, early=True)

        if self.config.method != "export":
            self.phases.enter(Phase.TIMING)
            changes_inputs = self.first.changes_inputs
            seconds = latency.measure_latency(
                outcome, self.eager, compiled, changes_inputs, self.activity, self.job.options.least_rounds
            )
            outcome.metrics["compile_s"] = _beyond_steady(unsteady, seconds)
            if quiet is not None:
                outcome.evidence["quiet_while_compiling"] = quiet
            if quiet is False:
                outcome.notes.append("other work on the machine disturbed the compile time")
            self._require_compiled_code(compiled)
            self.phases.enter(Phase.MEMORY)
            with counting_cuda_graph("replay") as replays:
                self._record_memory("peak_memory_bytes", self._peak_memory(compiled))
            self._record_memory("eager_peak_memory_bytes", self.facts.peak_memory)
            self._record_cuda_graphs(replays())
            self.phases.enter(Phase.TIMING)
            latency.add_rates(outcome, subject, seconds, self.job.worker_dir)
            # Once more after many calls, to catch what goes wrong only in the steady state.
            self._check(compiled, self.cases[-1], judge, update=True)
        if self.job.options.explain:
            self._explain(compiled)
        if self.config.dynamic_batch:
            self._prove_dynamic(compiled, judge)
        self._decide(judge)

    def add_warm_compile(self) -> None:
        self.phases.enter(Phase.EAGER)
        self.eager.observe(self.cases[0])
        self.cases = self.cases[: int(self.outcome.evidence["inputs_checked"])]
        self.wait_for_toolchain()
        _, unsteady = self._settle(None)
        self.outcome.metrics["warm_compile_s"] = _beyond_steady(unsteady, [self.outcome.metrics["latency_ms"] / 1e3])
        if self.counts:
            self.outcome.evidence["warm_cache_hits"] = self.counts.cache_hits

    def _eager_facts(self) -> EagerFacts:
        """Another config's if our first step agrees with it; else our own, with eager checked against itself."""
        case = self.cases[0]
        first = self.eager.observe(case)
        shared: EagerFacts | None = self.shelf.load("eager")
        if shared and not self._disagreement(shared.observations[case.name], first):
            self.outcome.evidence["references"] = "shared"
            return shared
        if shared:
            self.shelf = Shelf(None)
        if disagreement := self._disagreement(first, self.eager.observe(case)):
            raise Ended(Status.NONDETERMINISTIC, f"two eager runs differ: {disagreement}")
        observations = {case.name: first}
        for case in self.cases[1:]:
            try:
                observations[case.name] = self.eager.observe(case)
            except Exception:
                if not case.optional:
                    raise
                traceback.print_exc()
                self.outcome.notes.append("checked on one input only: eager rejects the second that we derived")
        facts = EagerFacts(observations, self._peak_memory(self.eager))
        self.shelf.save("eager", facts)
        return facts

    def _disagreement(self, expected: Observation, seen: Observation) -> str:
        judge = Judge(self.subject, {self.cases[0].name: expected})
        judge.hear(self.cases[0], seen)
        judge.decide()
        return judge.reason if judge.failed else ""

    def _new_judge(self) -> Judge:
        # A program compiled ahead of time keeps its buffers where we can neither see nor restore them.
        return Judge(self.subject, self.facts.observations, compare_state=self.config.method != "aot_inductor")

    def _settle(self, judge: Judge | None) -> tuple[Side, list[float]]:
        """Compile, and step until steady. Returns the side, and the seconds of the steps that were not."""
        self.phases.enter(Phase.COMPILE)
        # A workload that compiles parts of itself has already counted, and says nothing of this config.
        internals.reset_compiler()
        self.subject.restore(self.cases[0])
        start = time.perf_counter()
        compiled = compiler.compiled_side(self.config, self.subject)
        set_up = time.perf_counter() - start
        times: list[float] = []
        last_active, sets = 0, len(self.subject.timed_inputs)
        for index, case in enumerate(itertools.islice(itertools.cycle(self.cases), _MOST_ROUNDS_TO_SETTLE * sets)):
            before = self.activity()
            times.append(self._check(compiled, case, judge))
            if self.activity() != before:
                last_active = index
            if index >= last_active + sets and index + 1 >= len(self.cases):
                break
        times[0] += set_up
        return compiled, times[: last_active + 1]

    def _check(self, side: Side, case: Case, judge: Judge | None, update: bool = False) -> float:
        """Take one step and have it judged. Returns its seconds."""
        self.phases.enter(Phase.COMPILE if self.outcome.metrics.get("latency_ms") is None else Phase.TIMING)
        before = self._counts()
        after_backward: list[internals.Counts | None] = []
        seen = side.observe(case, lambda: after_backward.append(self._counts()))
        # Only the model's: an optimizer has graphs and graph breaks of its own.
        if before and after_backward[0]:
            self.counts = (self.counts or internals.Counts()).plus(after_backward[0], minus=before)
        if judge:
            self.phases.enter(Phase.CHECK)
            judge.hear(case, seen)
            if update and side.update:
                judge.hear_update(case, seen)
        return seen.seconds

    def _counts(self) -> internals.Counts | None:
        try:
            return internals.counts()
        except NotImplementedError as error:
            self.outcome.not_measured["graph_breaks"] = str(error)
            return None

    def _record_what_compiled(self, compiled: Side) -> None:
        outcome, counts = self.outcome, self.counts
        if self.config.method != "compile":
            outcome.metrics["graph_breaks"] = 0
            return
        if counts is None:
            return
        outcome.metrics["graph_breaks"] = sum(counts.graph_breaks.values())
        outcome.graph_break_reasons = dict(counts.graph_breaks)
        outcome.evidence |= {"graphs": counts.graphs, "captured_calls": counts.captured_calls}
        # Graphs that repeat within one model hit the cache that this same compile filled.
        outcome.evidence["cache_was_cold"] = not counts.cache_hits or counts.cache_hits < counts.graphs
        if not counts.graphs:
            cause = next(iter(counts.graph_breaks), "it has no tensor operations, or compiling is switched off for it")
            raise Ended(Status.NOT_COMPILED, f"no graph reached the compiler: {cause}")
        self._require_compiled_code(compiled)

    def _require_compiled_code(self, compiled: Side) -> None:
        if message := self.recompile_limit.message:
            self.recompile_limit.message = ""
            with contextlib.suppress(NotImplementedError):
                if not internals.runs_compiled_code(compiled.step(compiled.own_copy(self.cases[0].inputs))):
                    raise Ended(Status.NOT_COMPILED, f"it recompiles until Dynamo falls back to eager: {message}")
            self.outcome.notes.append(f"part of it runs in eager: {message}")

    def _peak_memory(self, side: Side) -> int | str:
        copies = [side.own_copy(given) for given in self.subject.timed_inputs]
        for tensor in tensors.named_tensors(copies).values():
            tensors.ours(tensor)
        steps = [side.step(given) for given in copies]

        def each_step() -> None:
            for step in steps:
                step()

        try:
            return self.device.peak_memory(each_step)
        except NotImplementedError as error:
            return str(error)

    def _record_memory(self, metric: str, value: int | str) -> None:
        if isinstance(value, str):
            self.outcome.not_measured[metric] = value
        else:
            self.outcome.metrics[metric] = value

    def _record_cuda_graphs(self, replays: int) -> None:
        if replays or compiler.uses_cuda_graphs(self.config, self.device):
            self.outcome.evidence["cuda_graph_replays"] = replays
            if self.counts:
                self.outcome.metrics["cudagraph_skips"] = self.counts.cudagraph_skips
            if not replays:
                self.outcome.notes.append("torch declined to use CUDA graphs; the log says why")

    def _prove_dynamic(self, compiled: Side, judge: Judge) -> None:
        batch_size = self.subject.batch_size
        assert batch_size
        # Convolutions on the CPU choose their kernel by whether the batch has 16, which is not specialising on it.
        other_size = 14 if batch_size == 15 else batch_size + 1
        case = Case("another batch size", inputs.resized(self.cases[0].inputs, batch_size, other_size))
        self.phases.enter(Phase.CHECK)
        try:
            self.facts.observations[case.name] = self.eager.observe(case)
        except Exception as error:
            raise Ended(Status.SKIPPED, f"eager itself takes only one batch size: {describe_error(error)}") from error
        before = self.counts.graphs if self.counts else None
        self._check(compiled, case, judge)
        if self.counts and self.counts.graphs != before:
            raise Ended(
                Status.NOT_COMPILED, f"it was compiled for a batch of {batch_size} only, and recompiled for another"
            )
        self.outcome.evidence["second_batch_size_reused_graphs"] = self.counts is not None

    def _explain(self, compiled: Side) -> None:
        self.phases.enter(Phase.EXPLAIN)
        for name, side in (("eager", self.eager), ("compiled", compiled)):
            step = side.step(side.own_copy(self.cases[0].inputs))
            explain.write_trace(name, step, self.device, Path(self.job.explain_dir))

    def _float64(self, case: Case) -> Values | None:
        self.phases.enter(Phase.FLOAT64)
        result: Values | str = self.shelf.get(f"float64 {case.name}", lambda: self._compute_float64(case))
        self.phases.enter(Phase.CHECK)
        if isinstance(result, str):
            self.outcome.evidence["no_float64"] = result
            return None
        return result

    def _compute_float64(self, case: Case) -> Values | str:
        """The values, or why there are none."""
        subject, peak = self.subject, self.facts.peak_memory
        if not subject.workload.reference:
            if not self.device.has_float64:
                return f"{self.device.name} has no float64"
            widening = 8 // (subject.compute_dtype or torch.bfloat16).itemsize
            needed = 1.25 * widening * (peak if isinstance(peak, int) else subject.state.nbytes)
            if needed > self.device.free_memory(self.job.options.memory_cap_bytes or host.total_memory()):
                return "a float64 copy would not fit in memory"
        try:
            return in_float64(subject, case)
        except Exception as error:
            traceback.print_exc()
            return f"it does not run in float64: {describe_error(error)}"

    def _stop_if_wrong(self, judge: Judge, early: bool = False) -> None:
        if judge.worst:
            margin = judge.worst.margin if math.isfinite(judge.worst.margin) else _LARGEST_MARGIN
            self.outcome.accuracy = Accuracy(judge.worst.name, float(f"{margin:.4g}"), judge.worst.rule)
        # Before the end, only what other random numbers could not explain.
        if judge.failed and not (early and self.first.drew_random_numbers):
            raise Ended(Status.WRONG, judge.reason)

    def _decide(self, judge: Judge) -> None:
        """Float64 comes last, so that the timed process is the same whether or not this cell had to compute it."""
        outcome = self.outcome
        hidden_state = self.config.method == "aot_inductor" and any(
            name.startswith(CHANGED) and not name.startswith(f"{CHANGED}input[") for name in self.first.values
        )
        if self.first.drew_random_numbers and (judge.failed or judge.undecided) and not judge.found_nan:
            judge = self._accuracy_pass(judge)
        if not judge.failed:
            judge.decide(self._float64, folded=bool(self.counts and self.counts.folded_convolutions))
        if judge.failed and not judge.found_nan:
            if hidden_state:
                raise Ended(
                    Status.UNCHECKED, "it changes its buffers, which a compiled package does not let us restore"
                )
            if judge.drew_other_numbers and not self.config.uses_inductor:
                raise Ended(Status.UNCHECKED, "it draws random numbers, and this backend draws other ones than eager")
        self._stop_if_wrong(judge)
        if not self.subject.workload.check and not has_content(self.first.values):
            outcome.accuracy = None
            raise Ended(Status.UNCHECKED, "eager's output holds no finite number to compare")

    def _accuracy_pass(self, timed: Judge) -> Judge:
        """Inductor draws its own random numbers, so compile once more with eager's, for the check alone."""
        if not self.config.uses_inductor:
            return timed
        self.phases.enter(Phase.ACCURACY_PASS)
        self.outcome.evidence["accuracy_pass"] = "separate, with eager's random numbers"
        judge = self._new_judge()
        internals.reset_compiler()
        # A recorded graph, and a convolution's changed layout, would each hand the same numbers to other elements.
        options = {"fallback_random": True, "triton.cudagraphs": False, "layout_optimization": False}
        internals.set_inductor_options(options)
        config = dataclasses.replace(self.config, mode=compiler.without_cuda_graphs(self.config.mode))
        compiled = compiler.compiled_side(config, self.subject)
        for case in self.cases:
            seen = compiled.observe(case)
            judge.hear(case, seen)
        if compiled.update:
            judge.hear_update(case, seen)
        return judge


def _beyond_steady(unsteady: list[float], steady: list[float]) -> float:
    """Never quite zero: a series of zeros has no scale, and no compile is free."""
    return max(sum(unsteady) - len(unsteady) * statistics.fmean(steady), 1e-3)
