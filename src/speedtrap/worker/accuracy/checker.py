"""Compares whole steps with eager's, and keeps whatever does not simply agree for a closer look."""

from __future__ import annotations

import math
import statistics
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from speedtrap.core.config import Config
from speedtrap.worker import tensors
from speedtrap.worker.accuracy.rules import SURELY_ROUNDING, UNRELATED_FLOAT64, Agreement, Tolerances
from speedtrap.worker.phases import describe_error
from speedtrap.worker.workload.observation import CHANGED, GRADIENT, OUTPUT, Observation, Values
from speedtrap.worker.workload.prepared import Case, PreparedWorkload

# Past this relative error, a float64 run of a random workload has drawn other numbers and is no reference.
_UNRELATED = 0.1
# How many times the tolerance one flipped ReLU or maximum may take a gradient.
_KINK_MARGIN = 10


@dataclass(frozen=True)
class Exemptions:
    """What a way of compiling gives up by design."""

    attributes: bool = False
    """An exported program holds parameters and buffers, and nothing else of the model."""
    state: bool = False
    """A package compiled ahead of time keeps its buffers where we can neither see nor restore them."""
    views: bool = False
    """Weights that are folded into the code are copies, so no output is a view of them."""

    @classmethod
    def of(cls, config: Config, freezes: bool) -> Exemptions:
        is_exported = config.method != "compile"
        return cls(is_exported, config.method == "aot_inductor", is_exported or freezes)


@dataclass
class Doubt:
    case: Case
    agreement: Agreement
    actual: Tensor | str = ""
    eager: Tensor | str = ""
    is_attribute: bool = False

    @property
    def may_be_a_kink(self) -> bool:
        agreement = self.agreement
        return agreement.name.startswith(GRADIENT) and agreement.rule == "float64" and agreement.margin < _KINK_MARGIN

    def __str__(self) -> str:
        name, margin = self.agreement.name, self.agreement.margin
        is_measured = math.isfinite(margin) and isinstance(self.eager, Tensor) and self.eager.is_floating_point()
        times = f"{float(f'{margin:.3g}'):,g} times the tolerance, " if is_measured else ""
        return f"{name} {self.agreement.detail} ({times}on {self.case.name})"


class Checker:
    def __init__(self, prepared: PreparedWorkload, eager: Mapping[str, Observation], exempt: Exemptions) -> None:
        """`eager` is by the case's name."""
        self._prepared, self._eager, self._exempt = prepared, eager, exempt
        self._tolerances: dict[str, Tolerances] = {}
        self.closest_pass: Agreement | None = None
        self.doubts: list[Doubt] = []
        self.overwritten: list[Doubt] = []
        """Apart from the doubts, since CUDA graphs overwrite outputs by design."""
        self.other_draws: set[str] = set()
        """The generators that eager drew from, and that were left elsewhere."""
        self.layouts: dict[str, tuple[str, str]] = {}
        """The outputs whose layout differs: compiled's, and eager's."""
        self.notes: dict[str, str] = {}
        """One for each kind of difference that fails nothing."""
        self.unjudged: list[str] = []
        """The outputs that differ from eager's, which is itself more error than result."""
        self.noise: dict[str, float] = {}
        """Eager's own relative error in each tensor, once float64 has been asked."""

    @property
    def worst(self) -> Doubt | None:
        return max(self.doubts, key=lambda doubt: doubt.agreement.margin, default=None)

    def tolerances(self, case: Case) -> Tolerances:
        if case.name not in self._tolerances:
            self._tolerances[case.name] = tolerances_for(self._prepared, self._eager[case.name].values)
        return self._tolerances[case.name]

    def _record(self, doubt: Doubt) -> None:
        agreement = doubt.agreement
        if agreement.rule == UNRELATED_FLOAT64:
            self.unjudged.append(agreement.name)
        elif agreement.passed:
            if not self.closest_pass or agreement.margin > self.closest_pass.margin:
                self.closest_pass = agreement
        elif not any(_is_repeat(doubt, earlier) for earlier in self.doubts):
            self.doubts.append(doubt)

    def _mismatch(self, case: Case, name: str, detail: str) -> None:
        self._record(Doubt(case, Agreement(name, math.inf, "eager", detail, final=True)))

    def compare(self, case: Case, seen: Observation) -> None:
        eager = self._eager[case.name]
        self.other_draws |= {name for name, end in eager.generators.items() if seen.generators.get(name) != end}
        if check := self._prepared.workload.check:
            self._record(Doubt(case, _own_check(check, seen, eager)))
        attributes = seen.attributes | eager.attributes
        for name, actual, expected in self._pairs(case, seen, eager):
            agreement = self.tolerances(case).against_eager(name, actual, expected)
            is_one_sided = name.startswith(CHANGED) and (name in seen.values) != (name in eager.values)
            if agreement.passed and is_one_sided and self.tolerances(case).is_real_change(actual, expected):
                detail = "is set by the compiled step alone" if name in seen.values else "is set by eager's step alone"
                agreement = Agreement(name, math.inf, "eager", detail, final=True)
            self._record(Doubt(case, agreement, actual, expected, name in attributes))
            if name.startswith(OUTPUT) and not agreement.margin and _signs_of_zero_differ(actual, expected):
                self.notes.setdefault("zeros", f"{name} equals eager's, but some of its zeros have the other sign")
        self._compare_behaviour(case, seen, eager)

    def _pairs(
        self, case: Case, seen: Observation, eager: Observation
    ) -> Iterator[tuple[str, Tensor | str, Tensor | str]]:
        """A side that did not change something still has what the other had before."""
        for name in {**eager.values, **seen.values}:
            is_attribute = name in seen.attributes or name in eager.attributes
            if (name.startswith(CHANGED) and self._exempt.state) or (is_attribute and self._exempt.attributes):
                continue
            actual, expected = seen.values.get(name), eager.values.get(name)
            if name.startswith(GRADIENT) and (actual is None or expected is None):
                actual, expected = self._with_absent_gradient(case, name, actual, expected)
            yield (
                name,
                eager.before.get(name, "absent") if actual is None else actual,
                seen.before.get(name, "absent") if expected is None else expected,
            )

    def _with_absent_gradient(
        self, case: Case, name: str, actual: Tensor | str | None, expected: Tensor | str | None
    ) -> tuple[Tensor, Tensor]:
        present = expected if actual is None else actual
        assert isinstance(present, Tensor)
        if not present.any():
            detail = "is None, and zeros in eager" if actual is None else "is zeros, and None in eager"
            why = "which matters to an optimizer with momentum or weight decay"
            if self._prepared.ignores_zero_gradients:
                self.notes.setdefault("gradients", f"{name} {detail}, {why}")
            else:
                self._mismatch(case, name, f"{detail}, {why}")
        zeros = tensors.ours(torch.zeros_like(present))
        return (zeros, present) if actual is None else (present, zeros)

    def _compare_behaviour(self, case: Case, seen: Observation, eager: Observation) -> None:
        for name, expected in eager.facts.items():
            is_exempt = self._exempt.views and name.endswith(".requires_grad") and expected == "True"
            if seen.facts.get(name, expected) != expected and not is_exempt:
                self._mismatch(case, name, f"is {seen.facts[name]}, and {expected} in eager")
        # What only one side has changed, or has at all, is compared by its value.
        changed_by_one = seen.sharing.keys() ^ eager.sharing.keys()
        for name in (name for name in eager.sharing if name in seen.sharing):
            now, then = (set(side.sharing[name]) - changed_by_one for side in (seen, eager))
            if gained := sorted(now - then):
                self._mismatch(case, name, f"shares memory with {gained[0]}, and does not in eager")
            elif (lost := sorted(then - now)) and not self._exempt.views:
                self._mismatch(case, name, f"does not share memory with {lost[0]}, as it does in eager")
        for name in sorted(seen.overwrote.difference(*(other.overwrote for other in self._eager.values()))):
            detail = "is overwritten by the next call, and is not in eager"
            self.overwritten.append(Doubt(case, Agreement(name, math.inf, "eager", detail, True, True)))
        for name, expected in eager.layouts.items():
            if seen.layouts.get(name, expected) != expected:
                self.layouts.setdefault(name, (seen.layouts[name], expected))

    def compare_update(self, case: Case, seen: Observation) -> None:
        """Compare the parameters that the step left with the eager optimizer's, given the same gradients.

        Against eager's own step it would be a lottery: Adam turns a gradient that is all rounding into a full step.
        """
        prepared = self._prepared
        assert prepared.optimizer
        updated = {name: tensors.keep(value) for name, value in prepared.parameters.items()}
        prepared.restore(case)
        for name, parameter in prepared.parameters.items():
            if isinstance(gradient := seen.values.get(GRADIENT + name), Tensor):
                parameter.grad = torch.empty_like(parameter).copy_(gradient)
        prepared.optimizer.step()
        prepared.clear_gradients()
        tolerances = tolerances_for(prepared, {})
        for name, parameter in prepared.parameters.items():
            if CHANGED + name not in seen.values:
                expected = tensors.keep(parameter)
                agreement = tolerances.against_eager(f"updated {name}", updated[name], expected)
                if not agreement.passed and not agreement.final:
                    agreement = tolerances.without_reference(agreement, updated[name], expected)
                # The gradients were the same, so nothing else explains it.
                agreement = replace(agreement, final=True, despite_randomness=True)
                self._record(Doubt(case, agreement, updated[name], expected))

    def excuse_rounding(self) -> None:
        """Between two eager runs: drop the doubts that rounding in this dtype can add up to."""
        doubts, self.doubts = self.doubts, []
        for doubt in doubts:
            agreement, actual, eager = doubt.agreement, doubt.actual, doubt.eager
            if not agreement.final and isinstance(actual, Tensor) and isinstance(eager, Tensor):
                agreement = self.tolerances(doubt.case).without_reference(agreement, actual, eager)
            self._record(replace(doubt, agreement=agreement))

    def reconsider(self, float64: Callable[[Case], Values | None], folded: bool) -> None:
        """Drop the doubts that rounding explains: by float64 where there is one, and else only the smallest."""
        doubts, self.doubts = self.doubts, []
        references: dict[str, tuple[Values, float]] = {}
        for doubt in doubts:
            agreement, actual, eager, case = doubt.agreement, doubt.actual, doubt.eager, doubt.case
            if not agreement.final and isinstance(actual, Tensor) and isinstance(eager, Tensor):
                if case.name not in references:
                    references = {case.name: self.weigh(case, float64(case) or {})}
                exact, shared_noise = references[case.name]
                truth, tolerances = exact.get(agreement.name), self.tolerances(case)
                if isinstance(truth, Tensor) and truth.shape == eager.shape:
                    agreement = tolerances.against_float64(agreement, actual, eager, truth, shared_noise, folded)
                else:
                    agreement = tolerances.without_reference(agreement, actual, eager, SURELY_ROUNDING)
            self._record(replace(doubt, agreement=agreement))

    def weigh(self, case: Case, exact: Values) -> tuple[Values, float]:
        """Notes eager's own errors. Returns the values if they are a reference, and the gradients' median error."""
        noise = self.tolerances(case).noise(exact)
        if self._eager[case.name].generators and noise and statistics.median(noise.values()) > _UNRELATED:
            return {}, 0.0
        gradients = [error for name, error in noise.items() if name.startswith(GRADIENT)]
        shared = statistics.median(gradients) if gradients else 0.0
        for name, error in noise.items():
            self.noise[name] = max(error, self.noise.get(name, 0), shared if name.startswith(GRADIENT) else 0)
        return exact, shared


def tolerances_for(prepared: PreparedWorkload, values: Values) -> Tolerances:
    device = prepared.device.torch_type if prepared.device.has_float64 else "cpu"
    tolerance = prepared.tolerance.value if prepared.tolerance else None
    return Tolerances(values, prepared.compute_dtype, tolerance, device, prepared.device.rounds_float32())


def _is_repeat(doubt: Doubt, earlier: Doubt) -> bool:
    if (doubt.case.name, doubt.agreement.name) != (earlier.case.name, earlier.agreement.name):
        return False
    if isinstance(doubt.actual, Tensor) and isinstance(earlier.actual, Tensor):
        return tensors.identical(doubt.actual, earlier.actual)
    return doubt.agreement.detail == earlier.agreement.detail


def _signs_of_zero_differ(actual: Tensor | str, eager: Tensor | str) -> bool:
    if not isinstance(actual, Tensor) or not isinstance(eager, Tensor) or not eager.is_floating_point():
        return False
    return eager.element_size() > 1 and bool(((actual.signbit() != eager.signbit()) & (eager == 0)).any())


def _own_check(check: Callable[..., object], seen: Observation, eager: Observation) -> Agreement:
    passed = Agreement(OUTPUT, 0.0, "the workload's check")
    try:
        result = check(seen.output, eager.output)
        if result is None or result:
            return passed
        detail = "fails the workload's check"
    except Exception as error:
        traceback.print_exc()
        detail = f"fails the workload's check: {describe_error(error)}"
    return replace(passed, margin=math.inf, detail=detail, final=True)
