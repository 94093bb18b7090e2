"""Holds whole steps against eager's, and turns to float64 for the tensors that do not simply agree."""

from __future__ import annotations

import dataclasses
import math
import statistics
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from speedtrap.worker.accuracy.rules import HOLDS_NAN, Rules, Values, Verdict
from speedtrap.worker.phases import describe_error
from speedtrap.worker.workload import inputs, tensors
from speedtrap.worker.workload.prepared import Case, Subject
from speedtrap.worker.workload.side import CHANGED, GRADIENT, Observation

# Past this relative error, a float64 run of a random workload has drawn other numbers and is no reference.
_UNRELATED = 0.1


@dataclass
class _Appeal:
    verdict: Verdict
    actual: Tensor
    eager: Tensor


class Judge:
    def __init__(self, subject: Subject, eager: dict[str, Observation], compare_state: bool = True) -> None:
        self._subject = subject
        self._eager = eager
        self._compare_state = compare_state
        self._rules: dict[str, Rules] = {}
        self._cases: dict[str, Case] = {}
        self._appeals: dict[str, list[_Appeal]] = {}
        self.worst: Verdict | None = None
        self.worst_case = ""
        self.drew_other_numbers = False

    @property
    def failed(self) -> bool:
        return self.worst is not None and not self.worst.passed

    @property
    def found_nan(self) -> bool:
        return self.worst is not None and self.worst.detail == HOLDS_NAN

    @property
    def undecided(self) -> bool:
        return bool(self._appeals)

    @property
    def reason(self) -> str:
        assert self.worst
        times = f", {self.worst.margin:.3g} times the error allowed" if math.isfinite(self.worst.margin) else ""
        return f"{self.worst.name} {self.worst.detail}{times} (on {self.worst_case})"

    def _new_rules(self, values: Values) -> Rules:
        subject = self._subject
        device = subject.device.torch_type if subject.device.has_float64 else "cpu"
        return Rules(values, subject.compute_dtype, subject.tolerance.value if subject.tolerance else None, device)

    def _record(self, verdict: Verdict, case: Case) -> None:
        if self.worst is None or verdict.margin > self.worst.margin:
            self.worst, self.worst_case = verdict, case.name

    def hear(self, case: Case, seen: Observation) -> None:
        """Call straight after the step, while the state still knows what it started from."""
        eager = self._eager[case.name]
        if case.name not in self._rules:
            self._rules[case.name], self._cases[case.name] = self._new_rules(eager.values), case
        self.drew_other_numbers |= not all(map(torch.equal, seen.random_state, eager.random_state))
        if check := self._subject.workload.check:
            self._record(_own_check(check, seen, eager), case)
        for name, actual, expected in self._pairs(case, seen.values, eager.values):
            verdict = self._rules[case.name].against_eager(name, actual, expected)
            if verdict.passed or verdict.final:
                self._record(verdict, case)
                continue
            assert isinstance(actual, Tensor) and isinstance(expected, Tensor)
            appeals = self._appeals.setdefault(case.name, [])
            if not any(old.verdict.name == name and tensors.identical(old.actual, actual) for old in appeals):
                appeals.append(_Appeal(verdict, actual, expected))

    def _pairs(self, case: Case, actual: Values, eager: Values) -> Iterator[tuple[str, Tensor | str, Tensor | str]]:
        for name in {**eager, **actual}:
            if name.startswith(CHANGED) and not self._compare_state:
                continue
            if name in actual and name in eager:
                yield name, actual[name], eager[name]
            else:
                absent = self._stand_in(case, name, actual[name] if name in actual else eager[name])
                yield name, actual.get(name, absent), eager.get(name, absent)

    def _stand_in(self, case: Case, name: str, other: Tensor | str) -> Tensor | str:
        """What a side that did not report a value has in its place."""
        if name.startswith(GRADIENT) and isinstance(other, Tensor):
            return tensors.ours(torch.zeros_like(other))
        if name.startswith(CHANGED):
            held, given = name.removeprefix(CHANGED), inputs.named(case.inputs)
            start = given[held] if held in given else self._subject.state.start_of(held)
            return tensors.keep(start) if start is not None else "absent"
        return "absent"

    def hear_update(self, case: Case, seen: Observation) -> None:
        """Hold the parameters that the step left against the eager optimizer's, given the same gradients.

        Against eager's own step it would be a lottery: Adam turns a gradient that is all rounding into a full step.
        """
        subject = self._subject
        assert subject.optimizer
        updated = {name: tensors.keep(value) for name, value in subject.parameters.items()}
        subject.restore(case)
        for name, parameter in subject.parameters.items():
            if isinstance(gradient := seen.values.get(GRADIENT + name), Tensor):
                parameter.grad = torch.empty_like(parameter).copy_(gradient)
        subject.optimizer.step()
        subject.clear_gradients()
        for name, parameter in subject.parameters.items():
            if CHANGED + name not in seen.values:
                label, expected = f"updated {name}", tensors.keep(parameter)
                rules = self._new_rules({})
                verdict = rules.against_eager(label, updated[name], expected)
                if not verdict.passed and not verdict.final:
                    verdict = rules.without_reference(verdict, updated[name], expected)
                self._record(verdict, case)

    def decide(self, float64: Callable[[Case], Values | None] = lambda _: None, folded: bool = False) -> None:
        """Settle every tensor that was not close to eager's."""
        for case_name, appeals in self._appeals.items():
            case, rules = self._cases[case_name], self._rules[case_name]
            exact = float64(case) or {}
            noise = rules.noise(exact)
            if self._eager[case_name].drew_random_numbers and noise and statistics.median(noise.values()) > _UNRELATED:
                exact = {}
            gradients = [error for name, error in noise.items() if name.startswith(GRADIENT)]
            shared = statistics.median(gradients) if gradients else 0.0
            for appeal in appeals:
                truth = exact.get(appeal.verdict.name)
                if isinstance(truth, Tensor) and truth.shape == appeal.eager.shape:
                    verdict = rules.against_float64(appeal.verdict, appeal.actual, appeal.eager, truth, shared, folded)
                else:
                    verdict = rules.without_reference(appeal.verdict, appeal.actual, appeal.eager)
                self._record(verdict, case)
        self._appeals.clear()


def _own_check(check: Callable[..., object], seen: Observation, eager: Observation) -> Verdict:
    passed = Verdict("output", 0.0, "the workload's check")
    try:
        result = check(seen.output, eager.output)
        if result is None or result:
            return passed
        detail = "fails the workload's check"
    except Exception as error:
        traceback.print_exc()
        detail = f"fails the workload's check: {describe_error(error)}"
    return dataclasses.replace(passed, margin=math.inf, detail=detail, final=True)
