"""One side of the comparison, eager or compiled. Both take the same step, on the same weights."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from speedtrap.core.workload import Inputs
from speedtrap.worker.workload import inputs, tensors
from speedtrap.worker.workload.prepared import Case, Subject, default_loss

GRADIENT = "gradient of "
CHANGED = "new value of "
LOSS = "loss"
_CHANGED_INPUT = f"{CHANGED}input["


@dataclass
class Observation:
    """Copies of all that one step produced, by the names that users see."""

    values: dict[str, Tensor | str]
    random_state: list[Tensor] = field(default_factory=list)
    drew_random_numbers: bool = False
    output: Any = None
    """In its own structure; kept only for a workload's own check."""
    seconds: float = 0.0

    @property
    def changes_inputs(self) -> bool:
        return any(name.startswith(_CHANGED_INPUT) for name in self.values)

    @property
    def changes_state(self) -> bool:
        return any(name.startswith(CHANGED) and not name.startswith(_CHANGED_INPUT) for name in self.values)


class Side:
    def __init__(
        self,
        subject: Subject,
        forward: Callable[..., Any],
        update: Callable[[], object] | None,
        mark: Callable[[Inputs], None] = lambda _: None,
    ) -> None:
        self.subject = subject
        self.forward = forward
        self.update = update
        self._mark = mark
        self._marks_steps = subject.training and subject.device.torch_type == "cuda"

    @classmethod
    def eager(cls, subject: Subject) -> Side:
        driver = subject.workload.driver
        forward = driver(lambda function, **_: function) if driver else subject.model
        return cls(subject, forward, subject.optimizer.step if subject.optimizer else None)

    def own_copy(self, given: Inputs) -> Inputs:
        """Inputs that a step may change."""
        copy = inputs.converted(given)
        self._mark(copy)
        return copy

    def step(self, given: Inputs) -> Callable[[], object]:
        """The whole step as it is timed, with as little of our own around it as can be."""
        if not self.subject.training and not self.subject.amp:
            return functools.partial(self.forward, *given.args, **given.kwargs)
        if not self.subject.training:
            return functools.partial(self._forward, given)
        trained_inputs = [tensor for tensor in inputs.named(given).values() if tensor.requires_grad]

        def train() -> None:
            self._forward(given)[1].backward()
            if self.update:
                self.update()
            self.subject.clear_gradients()
            for tensor in trained_inputs:
                tensor.grad = None

        return train

    def first_step(self) -> Callable[[], object]:
        return self.step(self.own_copy(self.subject.timed_inputs[0]))

    def every_step(self) -> Callable[[], None]:
        """One step on each input set."""
        copies = [self.own_copy(given) for given in self.subject.timed_inputs]
        for tensor in tensors.named_tensors(copies).values():
            tensors.ours(tensor)
        steps = [self.step(given) for given in copies]

        def each_step() -> None:
            for step in steps:
                step()

        return each_step

    def peak_memory(self) -> int | str:
        """Bytes over all the input sets, or why they cannot be measured."""
        try:
            return self.subject.device.peak_memory(self.every_step())
        except NotImplementedError as error:
            return str(error)

    def _forward(self, given: Inputs) -> tuple[Any, Any]:
        if self._marks_steps:
            # Without this, CUDA graphs take the optimizer for the next step and overwrite the gradients.
            torch.compiler.cudagraph_mark_step_begin()
        with self.subject.autocast():
            output = self.forward(*given.args, **given.kwargs)
            return output, (self.subject.workload.loss or default_loss)(output) if self.subject.training else None

    def observe_first(self) -> Observation:
        """A model may build tables or carried state in its first step. Those become part of what is restored."""
        seen = self.observe(self.subject.cases[0])
        return self.observe(self.subject.cases[0]) if self.subject.state.adopt_new_tensors() else seen

    def observe(self, case: Case, before_update: Callable[[], None] = lambda: None) -> Observation:
        """Take one step from the saved weights. Its time leaves out our copying."""
        subject, device = self.subject, self.subject.device
        given = self.own_copy(case.inputs)
        named_inputs, originals = inputs.named(given), inputs.named(case.inputs)
        subject.restore(case)
        random_before = device.random_state()
        seen = Observation({})

        def timed(action: Callable[[], Any]) -> Any:
            device.synchronize()
            start = time.perf_counter()
            result = action()
            device.synchronize()
            seen.seconds += time.perf_counter() - start
            return result

        output, loss = timed(lambda: self._forward(given))
        if subject.workload.check:
            seen.output = tensors.replace_tensors(output, tensors.keep)
        else:
            seen.values = tensors.keep_leaves(output, "output")
        del output
        if subject.training:
            seen.values[LOSS] = tensors.keep(loss)
            timed(loss.backward)
            for name, tensor in (subject.parameters | named_inputs).items():
                if tensor.is_leaf and tensor.grad is not None:
                    seen.values[GRADIENT + name] = tensors.keep(tensor.grad)
        changed = subject.state.changed()
        # Named afresh, since a step may fill a cache that it was handed empty.
        for name, tensor in (named_inputs | inputs.named(given)).items():
            if name not in originals or not tensors.identical(tensor, originals[name]):
                changed[name] = tensor
        seen.values |= {CHANGED + name: tensors.keep(tensor) for name, tensor in changed.items()}
        seen.random_state = [tensors.ours(state) for state in device.random_state()]
        seen.drew_random_numbers = not all(map(torch.equal, random_before, seen.random_state))
        before_update()
        if self.update:
            timed(self.update)
        subject.clear_gradients()
        return seen
