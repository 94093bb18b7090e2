"""One side of the comparison, eager or compiled. Both take the same step, on the same weights."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from speedtrap.core.workload import Inputs
from speedtrap.worker import memory_sharing, pauses, tensors
from speedtrap.worker.workload import inputs
from speedtrap.worker.workload.observation import GRADIENT, LOSS, HeldOutputs, Observation
from speedtrap.worker.workload.prepared import Case, PreparedWorkload
from speedtrap.worker.workload.python_state import Reachable
from speedtrap.worker.workload.state import Changes


class Side:
    def __init__(
        self,
        prepared: PreparedWorkload,
        forward: Callable[..., Any],
        update: Callable[[], object] | None,
        is_compiled: bool = False,
        mark: Callable[[Inputs], None] = lambda _: None,
    ) -> None:
        self.prepared = prepared
        self.forward = forward
        self.update = update
        self._is_compiled = is_compiled
        self._mark = mark
        self._marks_steps = prepared.training and prepared.device.torch_type == "cuda"
        self._held: HeldOutputs | None = None

    @classmethod
    def eager(cls, prepared: PreparedWorkload) -> Side:
        forward = prepared.drive(_uncompiled) if prepared.workload.driver else prepared.model
        return cls(prepared, forward, prepared.optimizer.step if prepared.optimizer else None)

    def active(self) -> contextlib.AbstractContextManager[None]:
        """Steps are taken inside this. Outside the compiled side's, everything runs in eager."""
        return self.prepared.compiles.switched_on() if self._is_compiled else contextlib.nullcontext()

    def own_copy(self, given: Inputs) -> Inputs:
        """Inputs that a step may change."""
        copy = inputs.converted(given)
        self._mark(copy)
        return copy

    def step(self, given: Inputs) -> Callable[[], object]:
        """The whole step as it is timed, with as little of our own around it as can be. It needs `active`."""
        self.release_outputs()
        if not self.prepared.training and not self.prepared.amp_dtype:
            return functools.partial(self.forward, *given.args, **given.kwargs)
        if not self.prepared.training:
            return functools.partial(self._forward, given)
        trained_inputs = [tensor for tensor in inputs.named(given).values() if tensor.requires_grad]

        def train() -> None:
            self.prepared.loss(self._forward(given)).backward()
            if self.update:
                self.update()
            self.prepared.clear_gradients()
            for tensor in trained_inputs:
                tensor.grad = None

        return train

    def first_step(self) -> Callable[[], None]:
        return self.every_step(self.prepared.timed_inputs[:1])

    def every_step(self, input_sets: Sequence[Inputs] = ()) -> Callable[[], None]:
        """One step on each input set: by default the timed ones."""
        copies = [self.own_copy(given) for given in input_sets or self.prepared.timed_inputs]
        for copy in copies:
            inputs.not_counted(copy)
        steps = [self.step(given) for given in copies]

        def each_step() -> None:
            with self.active():
                for step in steps:
                    step()

        return each_step

    def peak_memory(self, input_sets: Sequence[Inputs] = ()) -> int | str:
        """Bytes over all the input sets, or why they cannot be measured."""
        try:
            return self.prepared.device.peak_memory(self.every_step(input_sets))
        except NotImplementedError as error:
            return str(error)

    def release_outputs(self) -> None:
        """The last observed step's would count as memory."""
        self._held = None

    def _forward(self, given: Inputs) -> Any:
        if self._marks_steps:
            # Without this, CUDA graphs take the optimizer for the next step and overwrite the gradients.
            torch.compiler.cudagraph_mark_step_begin()
        with self.prepared.autocast():
            return self.forward(*given.args, **given.kwargs)

    def output_for(self, given: Inputs) -> Any:
        """A forward pass alone, from whatever state there is."""
        with self.active():
            return self._forward(self.own_copy(given))

    def observe_first(self, case: Case) -> Observation:
        """A model may build tables or carried state in its first step. Those become part of what is restored."""
        seen = self.observe(case)
        return self.observe(case) if self.prepared.adopt_what_was_built() else seen

    def observe(self, case: Case, before_update: Callable[[], None] = lambda: None) -> Observation:
        """Take one step from the saved state. Its time leaves out our copying."""
        prepared, device, seen = self.prepared, self.prepared.device, Observation()
        if case.call <= 1:
            prepared.restore(case)
        given = self.own_copy(case.inputs)
        given_tensors, given_objects = inputs.named(given), Reachable([("input", given.args), ("input", given.kwargs)])
        generators, eager_calls = prepared.random_fingerprints(), prepared.compiles.eager_calls

        def timed(action: Callable[[], Any]) -> Any:
            with self.active():
                device.synchronize()
                start = pauses.clock()
                result = action()
                device.synchronize()
                seen.seconds += pauses.clock() - start
                return result

        output = timed(lambda: self._forward(given))
        seen.own_compiles = prepared.compiles.eager_calls - eager_calls
        seen.add_modes()
        if prepared.workload.check:
            seen.output, outputs = tensors.replace_tensors(output, tensors.keep), {}
        else:
            outputs = seen.add_output(output)
        trains = prepared.training and not case.call
        if trains:
            loss = timed(lambda: self.prepared.loss(output))
            seen.values[LOSS] = tensors.keep(loss)
            timed(loss.backward)
        # A script's compiled function may run backward itself.
        for name, tensor in (prepared.parameters | given_tensors).items():
            if tensor.is_leaf and tensor.grad is not None:
                seen.values[GRADIENT + name] = tensors.keep(tensor.grad)

        changes = prepared.state.changes()
        _add_input_changes(changes, given_tensors, given_objects, case.inputs)
        changed = seen.add_changes(changes, prepared.registered | given_tensors.keys())
        self._note_sharing(seen, outputs, changed, prepared.state.named_tensors() | given_tensors)
        seen.generators = dict(prepared.random_fingerprints().items() - generators.items())
        before_update()
        if self.update and trains:
            timed(self.update)
        prepared.clear_gradients()
        return seen

    def _note_sharing(
        self,
        seen: Observation,
        outputs: dict[str, torch.Tensor],
        changed: dict[str, torch.Tensor],
        others: dict[str, torch.Tensor],
    ) -> None:
        others |= changed
        seen.sharing = memory_sharing.sharers(outputs | changed, others | outputs)
        if self._held:
            seen.overwrote = self._held.overwritten(outputs)
        # An output that is the model's own memory changes with the model, on both sides.
        own = {name: tensor for name, tensor in outputs.items() if others.keys().isdisjoint(seen.sharing[name])}
        self._held = HeldOutputs(own, {name: seen.values[name] for name in own})


def _uncompiled(function: Callable[..., Any] | None = None, **_: Any) -> Callable[..., Any]:
    """Stands in for `torch.compile`, as a call or as a decorator."""
    return _uncompiled if function is None else function


def _add_input_changes(changes: Changes, given: dict[str, torch.Tensor], objects: Reachable, original: Inputs) -> None:
    for name, start in inputs.named(original).items():
        if not tensors.identical(given[name], start):
            changes.now[name], changes.before[name] = given[name], start
    changes.add_entries(objects)
