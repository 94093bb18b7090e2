"""Measures one cell, from an empty compile cache to its outcome. One compile serves accuracy, timing and memory."""

from __future__ import annotations

import contextlib
import itertools
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch

from speedtrap.core.cell import Outcome, Status
from speedtrap.core.jobs import Measure, Phase, Progress
from speedtrap.worker import devices, environment, host
from speedtrap.worker.accuracy.check import Trial
from speedtrap.worker.accuracy.comparison import Judge
from speedtrap.worker.accuracy.references import References
from speedtrap.worker.compiler import configs, internals, toolchain
from speedtrap.worker.compiler.activity import compiler_activity, counting_cuda_graph
from speedtrap.worker.compiler.evidence import Evidence
from speedtrap.worker.phases import Ended, Phases, describe_error
from speedtrap.worker.timing import allocator, latency, profiles
from speedtrap.worker.workload import inputs
from speedtrap.worker.workload.prepared import Case, Subject
from speedtrap.worker.workload.side import Observation, Side

# Dynamo gives up on a function after 8 compiles, so a workload that is not steady by then never will be.
_MOST_ROUNDS_TO_SETTLE = 12


def measure(job: Measure, report: Callable[[Progress], None]) -> None:
    outcome = job.warm_after or Outcome(job.cell, Status.PASS)
    phases = Phases(outcome, report)
    device = devices.find(job.cell.device)
    try:
        with compiler_activity() as activity:
            measurement = _Measurement(job, outcome, phases, device, activity)
            if job.warm_after:
                measurement.add_warm_compile()
            else:
                measurement.run()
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
        configs.apply_options(self.config, device, {})
        self.wait_for_toolchain = toolchain.start(self.config, device)
        if job.timed:
            toolchain.warm(self.config, device, job.cell.mode == "training")
        internals.use_cache(job.cache_dir)

        phases.enter(Phase.LOAD)
        threads, variables = torch.get_num_threads(), environment.recorded_variables()
        self.subject = subject = Subject(job.entry, job.cell, device, job.options.batch_size)
        self._take_back_settings(threads, variables)
        outcome.workload_hash, outcome.batch_size = subject.hash, subject.batch_size
        outcome.evidence["threads"] = torch.get_num_threads()
        if subject.tolerance:
            outcome.evidence["tolerance"] = f"{subject.tolerance.value:g}: {subject.tolerance.reason}"
        configs.refuse_what_cannot_apply(self.config, subject)
        # Again, because a config's options win over any that the workload has or has set.
        if options := configs.apply_options(self.config, device, subject.workload.options):
            outcome.evidence["inductor_options"] = options
        self.eager = Side.eager(subject)
        self.evidence = Evidence(outcome)

    def _take_back_settings(self, threads: int, variables: dict[str, str]) -> None:
        """Loading the workload may have changed what the run has recorded, or relies on."""
        internals.use_cache(self.job.cache_dir)
        if self.job.options.threads:
            torch.set_num_threads(self.job.options.threads)
        elif torch.get_num_threads() != threads:
            self.outcome.notes.append(f"it sets its own thread count, {torch.get_num_threads()}")
        if late := dict(environment.recorded_variables().items() - variables.items()):
            self.outcome.notes.append(
                f"it sets {', '.join(sorted(late))} after torch was imported; use a config's `environment` for that"
            )

    def run(self) -> None:
        outcome, evidence = self.outcome, self.evidence
        self.phases.enter(Phase.EAGER)
        references = References(self.eager, self.job)
        outcome.evidence["inputs_checked"] = len(references.cases)
        if references.shared:
            outcome.evidence["references"] = "shared"
        if len(references.cases) == 1 and inputs.named(references.cases[0].inputs):
            outcome.notes.append("checked on one input only, as no second could be derived; list two input sets")
        trial = Trial(self.subject, references, self.config, outcome, self.phases)

        compiled, unsteady = self._settle(references.cases, trial.judge)
        if self.config.method == "compile":
            evidence.record_graphs()
            evidence.require_compiled_code(compiled)
        else:
            outcome.metrics["graph_breaks"] = 0
        trial.stop_if_plainly_wrong()

        if self.config.method != "export" and self.job.timed:
            self._time(compiled, unsteady, references)
            # Once more after many calls, to catch what goes wrong only in the steady state.
            seen = self._checked_step(compiled, references.cases[-1], trial.judge, Phase.TIMING)
            if compiled.update:
                trial.judge.hear_update(references.cases[-1], seen)
            del seen
        if self.job.options.explain:
            self.phases.enter(Phase.EXPLAIN)
            for name, side in (("eager", self.eager), ("compiled", compiled)):
                profiles.write_trace(name, side.first_step(), self.device, Path(self.job.explain_dir))
        not_dynamic = (
            self._try_another_batch_size(compiled, references, trial.judge) if self.config.dynamic_batch else None
        )
        # A wrong result matters more than whether it was dynamic.
        trial.conclude(bool(evidence.counts and evidence.counts.folded_convolutions))
        if not_dynamic:
            raise not_dynamic

    def add_warm_compile(self) -> None:
        outcome, cases = self.outcome, self.subject.cases
        self.phases.enter(Phase.EAGER)
        self.eager.observe_first()
        _, unsteady = self._settle(cases[: int(outcome.evidence["inputs_checked"])], None)
        outcome.metrics["warm_compile_s"] = _beyond_steady(unsteady, [outcome.metrics["latency_ms"] / 1e3])
        if self.evidence.counts:
            outcome.evidence["warm_cache_hits"] = self.evidence.counts.cache_hits

    def _checked_step(self, compiled: Side, case: Case, judge: Judge | None, phase: Phase) -> Observation:
        self.phases.enter(phase)
        seen = self.evidence.observe(compiled, case)
        self.phases.enter(Phase.CHECK)
        if judge:
            judge.hear(case, seen)
        return seen

    def _settle(self, cases: list[Case], judge: Judge | None) -> tuple[Side, list[float]]:
        """Compile, and step until steady. Returns the side, and the seconds of the steps that were not."""
        self.phases.enter(Phase.TOOLCHAIN)
        self.wait_for_toolchain()
        self.phases.enter(Phase.COMPILE)
        # A workload that compiles parts of itself has already counted, and that says nothing of this config.
        internals.reset_compiler()
        self.subject.restore(cases[0])
        neighbours, start = host.Neighbours(), time.perf_counter()
        compiled = configs.compiled_side(self.config, self.subject)
        set_up = time.perf_counter() - start
        times: list[float] = []
        last_active, sets = 0, len(self.subject.timed_inputs)
        for index, case in enumerate(itertools.islice(itertools.cycle(cases), _MOST_ROUNDS_TO_SETTLE * sets)):
            before = self.activity()
            times.append(self._checked_step(compiled, case, judge, Phase.COMPILE).seconds)
            if self.activity() != before:
                last_active = index
            if index >= last_active + sets and index + 1 >= len(cases):
                break
        if self.config.method != "export":
            latency.record_quiet(self.outcome, "compiling" if judge else "warm_compiling", neighbours.were_quiet())
        times[0] += set_up
        return compiled, times[: last_active + 1]

    def _steady_allocator(self, peak: int | str) -> contextlib.AbstractContextManager[None]:
        """A heap that never shrinks is fragmented, and must not be what takes a cell past its memory cap."""
        cap = self.job.options.memory_cap_bytes or host.total_memory()
        if self.device.torch_type == "cpu" and isinstance(peak, int) and 2 * peak > cap:
            self.outcome.notes.append("it needs over half of the memory cap, so its latency includes page faults")
            return contextlib.nullcontext()
        return allocator.keeping_freed_memory()

    def _time(self, compiled: Side, unsteady: list[float], references: References) -> None:
        outcome, job = self.outcome, self.job
        self.phases.enter(Phase.TIMING)
        changes_inputs = references.first.changes_inputs
        with self._steady_allocator(references.eager_peak_memory):
            if job.turns_dir:
                seconds = [latency.measure_in_turns(outcome, compiled, changes_inputs, self.activity, job.turns_dir)]
            else:
                seconds = latency.measure_latency(
                    outcome, self.eager, compiled, changes_inputs, self.activity, job.options.least_rounds
                )
        outcome.metrics["compile_s"] = _beyond_steady(unsteady, seconds)
        self.evidence.require_compiled_code(compiled)
        self.phases.enter(Phase.MEMORY)
        with counting_cuda_graph("replay") as replays:
            peak = compiled.peak_memory()
        self.evidence.record_cuda_graphs(replays(), wanted=configs.uses_cuda_graphs(self.config, self.device))
        for metric, value in (("peak_memory_bytes", peak), ("eager_peak_memory_bytes", references.eager_peak_memory)):
            if isinstance(value, str):
                outcome.not_measured[metric] = value
            else:
                outcome.metrics[metric] = value
        self.phases.enter(Phase.TIMING)
        if not job.turns_dir:
            latency.add_rates(outcome, self.subject, seconds, job.worker_dir)

    def _try_another_batch_size(self, compiled: Side, references: References, judge: Judge) -> Ended | None:
        """Returns how the cell must end if that cannot run on the code already compiled."""
        size = self.subject.batch_size
        assert size
        # Convolutions on the CPU choose their kernel by whether the batch has 16, which is not specialising on it.
        other_size = 14 if size == 15 else size + 1
        case = Case("another batch size", inputs.resized(references.cases[0].inputs, size, other_size))
        self.phases.enter(Phase.CHECK)
        try:
            references.observations[case.name] = self.eager.observe(case)
        except Exception as error:
            if self.device.is_out_of_memory(error):
                raise
            return Ended(Status.SKIPPED, f"eager itself takes only one batch size: {describe_error(error)}")
        before = self.evidence.counts
        self._checked_step(compiled, case, judge, Phase.COMPILE)
        if before and (after := self.evidence.counts):
            if after.graphs != before.graphs:
                return Ended(Status.NOT_COMPILED, f"it was compiled for a batch of {size} only, and again for another")
            self.outcome.evidence["second_batch_size_reused_graphs"] = True
        return None


def _beyond_steady(unsteady: list[float], steady: list[float]) -> float:
    """Never quite zero: a series of zeros has no scale, and no compile is free."""
    return max(sum(unsteady) - len(unsteady) * statistics.fmean(steady), 1e-3)
