"""What eager and float64 give. Computed by a workload's first cell, and read by those of its other configs."""

from __future__ import annotations

import dataclasses
import traceback

import torch

from speedtrap.core.cell import Status
from speedtrap.core.jobs import Measure
from speedtrap.worker import host
from speedtrap.worker.accuracy.comparison import Judge
from speedtrap.worker.accuracy.reference_cache import Shelf
from speedtrap.worker.accuracy.rules import Values
from speedtrap.worker.phases import Ended, describe_error
from speedtrap.worker.workload import inputs, tensors
from speedtrap.worker.workload.prepared import Case
from speedtrap.worker.workload.side import Observation, Side


@dataclasses.dataclass
class _EagerFacts:
    observations: dict[str, Observation]
    peak_memory: int | str


class References:
    def __init__(self, eager: Side, job: Measure) -> None:
        """Takes another config's eager results if this process gives the same first step, and else makes its own."""
        self._eager, self._subject = eager, eager.subject
        self._memory_cap = job.options.memory_cap_bytes or host.total_memory()
        # A workload's own check needs whole output objects, which need not survive being saved.
        self._shelf = Shelf(None if self._subject.workload.check else job.references_dir)
        first_case = self._subject.cases[0]
        first = eager.observe_first()
        facts: _EagerFacts | None = self._shelf.load("eager")
        if facts and self._disagreement(facts.observations[first_case.name], first):
            facts, self._shelf = None, Shelf(None)
        self.shared = facts is not None
        facts = facts or self._observe_eager(first)
        self.observations = facts.observations
        """By the case's name."""
        self.eager_peak_memory = facts.peak_memory
        self.cases = [case for case in self._subject.cases if case.name in self.observations]
        self.first = self.observations[first_case.name]

    def _disagreement(self, expected: Observation, seen: Observation) -> str:
        case = self._subject.cases[0]
        judge = Judge(self._subject, {case.name: expected})
        judge.hear(case, seen)
        judge.decide()
        return judge.reason if judge.failed else ""

    def _observe_eager(self, first: Observation) -> _EagerFacts:
        first_case, *others = self._subject.cases
        if disagreement := self._disagreement(first, self._eager.observe(first_case)):
            raise Ended(Status.NONDETERMINISTIC, f"two eager runs differ: {disagreement}")
        observations = {first_case.name: first}
        for case in others:
            try:
                observations[case.name] = self._eager.observe(case)
            except Exception:
                if not case.optional:
                    raise
                traceback.print_exc()
        facts = _EagerFacts(observations, self._eager.peak_memory())
        self._shelf.save("eager", facts)
        return facts

    def float64(self, case: Case) -> Values | str:
        """The values, or why there are none."""
        result: Values | str = self._shelf.get(f"float64 {case.name}", lambda: self._try_float64(case))
        return result

    def _try_float64(self, case: Case) -> Values | str:
        subject, device, peak = self._subject, self._subject.device, self.eager_peak_memory
        try:
            if subject.workload.reference and not subject.training:
                subject.restore(case)
                given = inputs.converted(case.inputs)
                return tensors.keep_leaves(subject.workload.reference(*given.args, **given.kwargs), "output")
            if not device.has_float64:
                return f"{device.name} has no float64"
            widening = 8 // (subject.compute_dtype or torch.bfloat16).itemsize
            needed = 1.25 * widening * (peak if isinstance(peak, int) else subject.state.nbytes)
            if needed > device.free_memory(self._memory_cap):
                return "a float64 copy would not fit in memory"
            return self._in_float64(case)
        except Exception as error:
            traceback.print_exc()
            return f"it does not run in float64: {describe_error(error)}"

    def _in_float64(self, case: Case) -> Values:
        subject = self._subject
        exact = dataclasses.replace(case, inputs=inputs.converted(case.inputs, dtype=torch.float64))
        amp, subject.amp = subject.amp, False
        try:
            with subject.state.in_float64():
                return Side(subject, self._eager.forward, None).observe(exact).values
        finally:
            subject.amp = amp
