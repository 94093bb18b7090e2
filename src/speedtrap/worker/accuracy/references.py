"""What eager and float64 give. Computed by a workload's first cell, and read by those of its other configs."""

from __future__ import annotations

import dataclasses
import itertools
import traceback
from collections.abc import Sequence

import torch
from torch import Tensor

from speedtrap.core.cell import Status
from speedtrap.worker import tensors
from speedtrap.worker.accuracy import kernels
from speedtrap.worker.accuracy.checker import Checker, Exemptions, tolerances_for
from speedtrap.worker.accuracy.reference_cache import ReferenceCache
from speedtrap.worker.accuracy.rules import Tolerances
from speedtrap.worker.phases import CellEnded, describe_error
from speedtrap.worker.timing import allocator
from speedtrap.worker.workload import inputs
from speedtrap.worker.workload.observation import OUTPUT, Observation, Values
from speedtrap.worker.workload.prepared import Case
from speedtrap.worker.workload.side import Side

# Buffers go wrong by the second call. Dynamo specialises on Python state, and may first misjudge it several calls in.
_CALLS_FOR_BUFFERS, _CALLS_FOR_PYTHON_STATE = 3, 6


def consecutive_calls(cases: Sequence[Case], observations: Sequence[Observation]) -> list[Case]:
    """Calls with no restore between them. A step that changes and draws nothing needs none: all its calls are such."""
    if any(seen.generators or (seen.changes_state and seen.attributes) for seen in observations):
        count = max(_CALLS_FOR_PYTHON_STATE, len(cases))
    else:
        count = _CALLS_FOR_BUFFERS if any(seen.changes_state for seen in observations) else 0
    return [
        Case(f"consecutive call {call}", case.inputs, call=call)
        for call, case in zip(range(1, count + 1), itertools.cycle(cases))
    ]


@dataclasses.dataclass
class _EagerResults:
    observations: dict[str, Observation]
    peak_memory: int | str
    variation: dict[str, float]


class References:
    def __init__(
        self, eager: Side, cases: list[Case], late: list[Case], cache: ReferenceCache, memory_cap: int
    ) -> None:
        """Takes another config's eager results if this process gives the same first step, and else makes its own."""
        self._eager, self._prepared, self._cache, self._memory_cap = eager, eager.prepared, cache, memory_cap
        first = eager.observe_first(cases[0])
        results: _EagerResults | None = cache.load("eager")
        if results and self._compared(cases[0], results.observations[cases[0].name], first).doubts:
            results, self._cache = None, ReferenceCache(None)
        self.shared = results is not None
        self.is_common = self._cache.is_kept
        """Whether the workload's other configs have this same eager side."""
        results = results or self._observe_eager(cases, late, first)
        eager.release_outputs()
        self.observations = results.observations
        """By the case's name."""
        self.eager_peak_memory = results.peak_memory
        self.variation = results.variation
        """How far two eager runs were apart, relatively, in each tensor where they were."""
        self.cases, self.late_cases = [case for case in cases if case.name in self.observations], list(late)
        self.calls = consecutive_calls(self.cases, [self.observations[case.name] for case in self.cases])
        self.first = self.observations[cases[0].name]

    def _compared(self, case: Case, expected: Observation, seen: Observation) -> Checker:
        # Python state may hold a clock's reading. `unstable_attributes` looks into that if it comes to matter.
        checker = Checker(self._prepared, {case.name: expected}, Exemptions(attributes=True))
        checker.compare(case, seen)
        checker.excuse_rounding()
        return checker

    def _variation(self, case: Case, first: Observation) -> dict[str, float]:
        again = self._eager.observe(case)
        checker = self._compared(case, first, again)
        if doubt := checker.worst:
            with kernels.deterministic():
                if self._compared(case, self._eager.observe(case), self._eager.observe(case)).doubts:
                    raise CellEnded(Status.NONDETERMINISTIC, f"two eager runs differ: the second's {doubt}")
        names = [name for name in first.values.keys() - first.attributes if name in again.values]
        pairs = (checker.tolerances(case).against_eager(name, again.values[name], first.values[name]) for name in names)
        return {agreement.name: agreement.relative for agreement in pairs if agreement.margin}

    def _observe_eager(self, cases: list[Case], late: list[Case], first: Observation) -> _EagerResults:
        variation = self._variation(cases[0], first)
        observations, accepted = {cases[0].name: first}, cases[:1]
        for case in cases[1:]:
            try:
                observations[case.name] = self._eager.observe(case)
                accepted.append(case)
            except Exception:
                if not case.optional:
                    raise
                traceback.print_exc()
        # Before the shapes that are not timed, for which a model may grow its tables.
        self._prepared.restore(cases[0])
        peak_memory = self._eager.peak_memory([case.inputs for case in cases[: len(self._prepared.timed_inputs)]])
        for case in [*consecutive_calls(accepted, list(observations.values())), *late]:
            observations[case.name] = self._eager.observe(case)
        results = _EagerResults(observations, peak_memory, variation)
        self._cache.save("eager", results)
        return results

    def add_case(self, case: Case) -> None:
        self.observations[case.name] = self._eager.observe(case)
        self.late_cases.append(case)

    def _leading_to(self, case: Case) -> list[Case]:
        return self.calls[: case.call] if case.call else [case]

    def unstable_attributes(self, case: Case) -> set[str]:
        """The Python state that eager itself does not set alike twice, such as a time."""
        then = self.observations[case.name]
        *_, now = map(self._eager.observe, self._leading_to(case))
        tolerances = tolerances_for(self._prepared, then.values)
        return {
            name
            for name in then.attributes | now.attributes
            if not _is_stable(tolerances, name, now.values.get(name, "absent"), then.values.get(name, "absent"))
        }

    def float64_fits(self, peak_memory: int | str) -> bool:
        prepared = self._prepared
        allocator.release_freed_memory()
        widening = 8 // (prepared.compute_dtype or torch.bfloat16).itemsize
        needed = 1.25 * widening * (peak_memory if isinstance(peak_memory, int) else prepared.state.nbytes)
        return needed <= prepared.device.free_memory(self._memory_cap)

    @property
    def float64_is_too_large(self) -> bool:
        prepared = self._prepared
        is_given = prepared.workload.reference and not prepared.training
        return prepared.device.has_float64 and not is_given and not self.float64_fits(self.eager_peak_memory)

    def float64(self, case: Case) -> Values | str:
        """The values, or why there are none."""
        result: Values | str = self._cache.get(f"float64 {case.name}", lambda: self._try_float64(case))
        return result

    def _try_float64(self, case: Case) -> Values | str:
        prepared = self._prepared
        try:
            if prepared.workload.reference and not prepared.training:
                prepared.restore(case)
                given = inputs.converted(case.inputs)
                return tensors.keep_leaves(prepared.workload.reference(*given.args, **given.kwargs), OUTPUT)
            if not prepared.device.has_float64:
                return f"{prepared.device.name} has no float64"
            if self.float64_is_too_large:
                return "a float64 copy would not fit in memory"
            return self._in_float64(case)
        except Exception as error:
            traceback.print_exc()
            return f"it does not run in float64: {describe_error(error)}"

    def _in_float64(self, case: Case) -> Values:
        prepared, side = self._prepared, Side(self._prepared, self._eager.forward, None)
        amp_dtype, prepared.amp_dtype = prepared.amp_dtype, None
        try:
            prepared.restore(case)
            with prepared.state.in_float64():
                for step in self._leading_to(case):
                    wide = inputs.converted(step.inputs, dtype=torch.float64)
                    values = side.observe(dataclasses.replace(step, inputs=wide)).values
                return values
        finally:
            prepared.amp_dtype = amp_dtype


def _is_stable(tolerances: Tolerances, name: str, now: Tensor | str, then: Tensor | str) -> bool:
    """A tensor may differ by rounding. A single number may not, since two readings of a clock are as close."""
    agreement = tolerances.against_eager(name, now, then)
    return agreement.passed if isinstance(then, Tensor) and then.numel() > 1 else not agreement.margin
