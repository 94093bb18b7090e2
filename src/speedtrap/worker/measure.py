"""Measures one cell, from an empty compile cache to its outcome. One compile serves accuracy, timing and memory."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from speedtrap.core.cell import COMPILE_CORES, Outcome, Status
from speedtrap.core.intervals import FEWEST_SAMPLES
from speedtrap.core.jobs import Ask, Expect, Measure, Phase, Progress
from speedtrap.worker import devices, environment, host, internals
from speedtrap.worker.accuracy.check import AccuracyCheck
from speedtrap.worker.accuracy.checker import Checker
from speedtrap.worker.accuracy.references import References, consecutive_calls
from speedtrap.worker.compiler import configs, diagnostics, toolchain
from speedtrap.worker.compiler.cuda_graphs import counting_cuda_graph
from speedtrap.worker.compiler.evidence import Evidence, require_eager
from speedtrap.worker.machine_share import MachineShare
from speedtrap.worker.phases import CellEnded, Phases, describe_error
from speedtrap.worker.script.measure import measure_script
from speedtrap.worker.timing import allocator, latency, profiles
from speedtrap.worker.timing.compile_cost import CompileCost
from speedtrap.worker.workload import inputs
from speedtrap.worker.workload.building import BuiltWorkload
from speedtrap.worker.workload.observation import Observation
from speedtrap.worker.workload.prepared import Case
from speedtrap.worker.workload.side import Side

# Dynamo gives up on a function after 8 compiles, so a workload that is not steady by then never will be.
_MOST_ROUNDS_TO_SETTLE = 12
# Of a slow cell: both sides' timing, and one step each for page faults, kernels, memory, the last check and eager's.
_STEPS_TO_COME = 2 * FEWEST_SAMPLES + 5
# Far more than a kept heap has been seen to grow, which is to five times a step's peak.
_HEAP_GROWTH = 20


def measure(job: Measure, report: Callable[[Progress], None], ask: Callable[[Ask | Expect], Any]) -> None:
    outcome = job.warm_after or Outcome(job.cell, Status.PASS)
    device = devices.find(job.cell.device)
    share = MachineShare(job, device, ask)
    phases = Phases(outcome, report)
    try:
        if job.entry.command:
            measure_script(job, outcome, phases)
        else:
            _measure_workload(job, outcome, phases, share)
    except Exception as error:
        phases.fail(error, device)
    phases.enter(Phase.DONE)


def _measure_workload(job: Measure, outcome: Outcome, phases: Phases, share: MachineShare) -> None:
    with counting_cuda_graph("capture_end") as recordings:
        measurement = _Measurement(job, outcome, phases, share, recordings)
        if job.warm_after:
            measurement.add_warm_compile()
        else:
            measurement.run()


class _Measurement:
    def __init__(
        self, job: Measure, outcome: Outcome, phases: Phases, share: MachineShare, recordings: Callable[[], int]
    ) -> None:
        self.job, self.config, self.outcome = job, job.config, outcome
        self.phases, self.share, self.recordings = phases, share, recordings
        self.device = device = share.device
        phases.enter(Phase.TOOLCHAIN)
        device.select(job.device_index)
        if job.options.threads:
            torch.set_num_threads(job.options.threads)
        share.begin()
        internals.set_compiler_defaults(job.options.compiler_defaults)
        configs.apply_options(self.config, device, {})
        self.wait_for_toolchain = toolchain.start(self.config, device)
        if job.timed:
            toolchain.warm(self.config, device, job.cell.mode == "training")
        internals.use_cache(job.cache_dir)

        phases.enter(Phase.LOAD)
        threads, variables = torch.get_num_threads(), environment.recorded_variables()
        with share.loading():
            self.prepared = prepared = BuiltWorkload(
                job.entry, job.cell, device, job.options.batch_size, configs.own_compiles(self.config)
            )
        self._take_back_settings(threads, variables)
        outcome.workload_hash, outcome.batch_size = prepared.hash, prepared.batch_size
        outcome.evidence["threads"] = torch.get_num_threads()
        if prepared.tolerance:
            outcome.evidence["tolerance"] = f"{prepared.tolerance.value:g}: {prepared.tolerance.reason}"
        configs.refuse_what_cannot_apply(self.config, prepared)
        # Again, because a config's options win over any that the workload has or has set.
        if options := configs.apply_options(self.config, device, prepared.workload.options):
            outcome.evidence["inductor_options"] = options
        self.eager = Side.eager(prepared)
        self.evidence = Evidence(outcome)
        self.untuned_s: float | None = None
        self.timing_s = 0.0

    def activity(self) -> int:
        """Grows with each compile and each recording of a CUDA graph. A step is steady once it does neither."""
        try:
            return internals.frame_counter()() + self.recordings()
        except NotImplementedError:
            return self.recordings()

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
        check = AccuracyCheck(self.job, self.eager, outcome, self.phases)
        self._expect(check.references)
        references, checker = check.references, check.checker
        self._record_what_is_checked(check)

        compiled, cost = self._settle([*references.cases, *references.calls], check.compiles_itself, checker)
        if self.config.method != "export":
            cost.record(outcome)
            if self.job.compile_cores:
                outcome.evidence[COMPILE_CORES] = self.job.compile_core_count
        self.phases.enter(Phase.EXPLAIN)
        evidence.recorder.record_compile()
        self.phases.enter(Phase.CHECK)
        if self.config.method == "compile":
            evidence.record_graphs()
        else:
            outcome.metrics["graph_breaks"] = 0
        check.stop_if_plainly_wrong()

        if self.config.method != "export" and self.job.timed:
            self._time(compiled, references)
        # Once more after many calls, to catch what goes wrong only in the steady state.
        self.prepared.keep_optimizer_state()
        seen = self._checked_step(compiled, references.cases[-1], checker, Phase.TIMING)
        if compiled.update:
            checker.compare_update(references.cases[-1], seen)
        del seen
        self._require_eager()
        if self.job.options.explain:
            self.phases.enter(Phase.EXPLAIN)
            for name, side in (("eager", self.eager), ("compiled", compiled)):
                profiles.write_trace(name, side.first_step(), self.device, Path(self.job.explain_dir))
        late_cases = list(references.late_cases)
        if late_cases or self.config.dynamic_batch or checker.doubts:
            self.share.take_cores()
        not_dynamic = self._try_another_batch_size(compiled, check) if self.config.dynamic_batch else None
        self._check_late_cases(compiled, late_cases, checker)
        # A wrong result matters more than how much of it was compiled, and that more than a check left open.
        ending = evidence.fallback() or not_dynamic
        try:
            check.conclude(compiled, internals.has_folded_convolutions(), replays_graphs=self._replays_graphs())
        except CellEnded as ended:
            if ended.status is Status.WRONG:
                raise
            ending = ending or ended
        if self.untuned_s:
            latency.record_untuned_latency(outcome, self.untuned_s)
        if ending:
            raise ending

    def _expect(self, references: References) -> None:
        """The eager steps were taken on the cores that it has now, and the timed ones will be on all."""
        timed = references.cases[: len(self.prepared.timed_inputs)]
        round_s = sum(references.observations[case.name].seconds for case in timed)
        self.timing_s = self.timing_s or _STEPS_TO_COME * round_s * self.share.part_of_threads
        self.share.expect(self.timing_s)

    def _record_what_is_checked(self, check: AccuracyCheck) -> None:
        outcome, references = self.outcome, check.references
        outcome.evidence["inputs_checked"] = len(references.cases) + len(references.late_cases)
        if references.calls:
            outcome.evidence["consecutive_calls_checked"] = len(references.calls)
        if references.shared:
            outcome.evidence["references"] = "shared"
        if outcome.evidence["inputs_checked"] == 1 and inputs.named(references.cases[0].inputs):
            outcome.notes.append("checked on one input only, as no second could be derived; list two input sets")
        if check.compiles_itself and self.config.method == "compile":
            how = "as written" if self.config.name == configs.AS_WRITTEN else "with this config's arguments"
            outcome.evidence["own_compiles"] = how
            outcome.notes.append(f"it calls torch.compile itself, so only those parts are compiled, {how}")

    def _replays_graphs(self) -> bool:
        """A plug-in's device may have graphs of its own, which we do not see replayed."""
        is_asked = self.config.cuda_graphs or self.config.mode == "reduce-overhead"
        return bool(self.recordings()) or (is_asked and self.device.torch_type not in ("cpu", "cuda"))

    def _require_eager(self) -> None:
        """Last, when the compiled side has done all that it will to the model that both sides share."""
        self.phases.enter(Phase.CHECK)
        self.prepared.restore(self.prepared.cases[0])
        require_eager(self.outcome, self.evidence.compiled_graphs_in_eager(self.eager))

    def _check_late_cases(self, compiled: Side, cases: list[Case], checker: Checker) -> None:
        # An exported program is made from the model as it stands, and has no first call.
        cases = [case for case in cases if self.config.method == "compile" or not case.is_unbuilt]
        if cases and self.config.method != "compile":
            self.phases.enter(Phase.COMPILE)
            compiled = configs.compiled_side(self.config, self.prepared, False, [case.inputs for case in cases], None)
        for case in cases:
            self._checked_step(compiled, case, checker, Phase.COMPILE)

    def add_warm_compile(self) -> None:
        outcome, cases = self.outcome, self.prepared.cases
        self.phases.enter(Phase.EAGER)
        first = self.eager.observe_first(cases[0])
        cases = cases[: int(outcome.evidence["inputs_checked"]) - len(self.prepared.late_cases)]
        _, cost = self._settle([*cases, *consecutive_calls(cases, [first])], "own_compiles" in outcome.evidence, None)
        outcome.metrics["warm_compile_s"] = cost.wall_s
        self.evidence.recorder.record_caches()
        if self.evidence.counts:
            outcome.evidence["warm_cache_hits"] = self.evidence.counts.cache_hits

    def _checked_step(self, compiled: Side, case: Case, checker: Checker | None, phase: Phase) -> Observation:
        self.phases.enter(phase)
        self._check(case, seen := self.evidence.observe(compiled, case), checker)
        return seen

    def _check(self, case: Case, seen: Observation, checker: Checker | None) -> None:
        self.phases.enter(Phase.CHECK)
        if checker:
            checker.compare(case, seen)

    def _settle(self, cases: list[Case], compiles_itself: bool, checker: Checker | None) -> tuple[Side, CompileCost]:
        """Compile, and step until steady."""
        prepared, cost = self.prepared, CompileCost()
        self.share.take_cores(to_compile=True)
        self.phases.enter(Phase.TOOLCHAIN)
        with self.share.without_device():
            self.wait_for_toolchain()
        self.phases.enter(Phase.COMPILE)
        # Operators such as `torch.cond` use Dynamo in eager, and that says nothing of this config.
        internals.reset_compiler()
        self.evidence.recorder.begin_compile(self.job)
        prepared.restore(cases[0])
        # Or packed weights would land on pages that eager has used, and seem to hold them.
        allocator.release_freed_memory()
        self.share.wait_for_other_side()
        neighbours = host.Neighbours()
        with cost.setting_up(), self.share.without_device():
            compiled = configs.compiled_side(
                self.config, prepared, compiles_itself, prepared.timed_inputs, prepared.batch_size
            )
        whole_steps, last_active, sets = [case for case in cases if not case.call], 0, len(prepared.timed_inputs)
        more = itertools.islice(itertools.cycle(whole_steps), _MOST_ROUNDS_TO_SETTLE * sets)
        for index, case in enumerate(itertools.chain(cases, more)):
            before = self.activity()
            self.phases.enter(Phase.COMPILE)
            seen = cost.step(functools.partial(self.evidence.observe, compiled, case), is_whole=not case.call)
            self._check(case, seen, checker)
            del seen
            if self.activity() != before:
                last_active = index
                cost.has_compiled(again=self.evidence.has_recompiled)
            if index >= last_active + sets and index + 1 >= len(cases):
                break
        self.share.wait_for_other_side(cost.stretches())
        if self.config.method != "export":
            latency.record_quiet(self.outcome, "compiling" if checker else "warm_compiling", neighbours.were_quiet())
        return compiled, cost

    def _steady_allocator(self, peak: int | str) -> contextlib.AbstractContextManager[None]:
        """A heap that never shrinks is fragmented, and must not be what takes a cell past its memory cap."""
        cap = self.job.options.memory_cap_bytes or host.total_memory()
        if self.device.torch_type != "cpu" or not isinstance(peak, int) or _HEAP_GROWTH * peak < cap:
            return allocator.keeping_freed_memory()
        if 2 * peak > cap:
            self.outcome.notes.append("it needs over half of the memory cap, so its latency includes page faults")
            return contextlib.nullcontext()
        return allocator.keeping_freed_memory(most_resident_bytes=cap - peak * 5 // 4)

    def _time(self, compiled: Side, references: References) -> None:
        outcome, job = self.outcome, self.job
        self._expect(references)
        self.share.take_machine(shares_eager=references.is_common)
        self.phases.enter(Phase.TIMING)
        changes_inputs = references.first.changes_inputs
        # First, since glibc's thresholds never adapt again once they have been set.
        # The other side of a pair may still be getting ready, though.
        self.untuned_s = None if job.turns_dir else latency.time_with_untuned_allocator(compiled, changes_inputs)
        with self._steady_allocator(references.eager_peak_memory):
            if job.turns_dir:
                seconds = [latency.measure_in_turns(outcome, compiled, changes_inputs, self.activity, job.turns_dir)]
            else:
                least_rounds, gather = job.options.least_rounds, self.share.gather
                seconds = latency.measure_latency(
                    outcome, self.eager, compiled, changes_inputs, self.activity, least_rounds, gather
                )
                self._profile_kernels(compiled)
        self.phases.enter(Phase.MEMORY)
        # Or whatever the model has gathered in hundreds of timed steps would count, on this side alone.
        self.prepared.state.restore()
        with counting_cuda_graph("replay") as replays:
            peak = compiled.peak_memory()
        self.evidence.record_cuda_graphs(replays(), wanted=configs.uses_cuda_graphs(self.config, self.device))
        latency.record_figure(outcome, "peak_memory_bytes", peak)
        latency.record_figure(outcome, "eager_peak_memory_bytes", references.eager_peak_memory)
        self.phases.enter(Phase.TIMING)
        if not job.turns_dir:
            latency.add_rates(outcome, self.prepared, seconds, job.worker_dir)

    def _profile_kernels(self, compiled: Side) -> None:
        """Straight after the timing, and so with the same heap and warm caches."""
        self.phases.enter(Phase.EXPLAIN)
        allocator.make_room()
        with diagnostics.unless_unavailable(self.outcome, "kernels"):
            profile, sets = profiles.fastest_profile(compiled.every_step(), self.device), self.prepared.timed_inputs
            kernels_s = {name: seconds / len(sets) for name, seconds in profile.kernels_s.items()}
            self.evidence.recorder.record_kernels(kernels_s)

    def _try_another_batch_size(self, compiled: Side, check: AccuracyCheck) -> CellEnded | None:
        """Returns how the cell must end if that cannot run on the code already compiled."""
        size = self.prepared.batch_size
        assert size
        # Convolutions on the CPU choose their kernel by whether the batch has 16, which is not specialising on it.
        other_size = 14 if size == 15 else size + 1
        case = Case("another batch size", inputs.resized(check.references.cases[0].inputs, size, other_size))
        self.phases.enter(Phase.CHECK)
        try:
            check.references.add_case(case)
        except Exception as error:
            if self.device.is_out_of_memory(error):
                raise
            return CellEnded(Status.SKIPPED, f"eager itself takes only one batch size: {describe_error(error)}")
        before = self.evidence.counts
        self._checked_step(compiled, case, check.checker, Phase.COMPILE)
        if before and (after := self.evidence.counts):
            if after.graphs != before.graphs:
                return CellEnded(
                    Status.NOT_COMPILED, f"it was compiled for a batch of {size} only, and again for another"
                )
            self.outcome.evidence["second_batch_size_reused_graphs"] = True
        return None
