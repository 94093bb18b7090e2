"""Checks a script's recorded calls as any workload is checked. Its loop is over by then, and its weights stay."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from speedtrap.core.cell import Outcome, Status
from speedtrap.core.jobs import Measure, Phase
from speedtrap.core.workload import Inputs, Workload
from speedtrap.worker import internals, tensors
from speedtrap.worker.accuracy.check import AccuracyCheck
from speedtrap.worker.devices import Device
from speedtrap.worker.phases import CellEnded, Phases, describe_error
from speedtrap.worker.script.calls import CallSite, RecordedCall
from speedtrap.worker.workload import inputs
from speedtrap.worker.workload.own_compiles import OwnCompiles
from speedtrap.worker.workload.prepared import SEED, Case, PreparedWorkload, default_loss, is_plain_sgd
from speedtrap.worker.workload.python_state import Reachable
from speedtrap.worker.workload.side import Side

# A gradient scaler starts too high on purpose, and backs off while float16 overflows.
_FLOAT16_HEADROOM = 64


class _ComputeDtypes(TorchFunctionMode):
    """Libraries turn autocast on inside the compiled call, and hand back float32."""

    def __init__(self) -> None:
        self.seen: set[torch.dtype] = set()

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        if isinstance(result, Tensor) and torch.is_autocast_enabled(result.device.type):
            self.seen.add(torch.get_autocast_dtype(result.device.type))
        return result


class ReplayedCalls(PreparedWorkload):
    """One group of a site's calls, as a workload."""

    def __init__(self, site: CallSite, calls: Sequence[RecordedCall], script: ScriptCheck) -> None:
        self._site, self._calls, self._script, first = site, calls, script, calls[0]
        first.put_back()
        self._modes = first.modes
        trains = any(call.output_gradients for call in calls)
        workload = Workload(self._call, None, loss=self._loss, optimizer=None, cast=False)
        super().__init__(workload, first.module, script.device, script.compiles, trains, script.job.entry.tolerance)
        self.grad_enabled, self.amp_dtype = first.modes.grad, first.modes.autocast
        self._choose_cases()
        roots = [("model", site.function), *((f"input[{place!r}]", value) for place, value in first.objects.items())]
        _stop_synchronising(first.module)
        reached = Reachable([("", first.module), *roots], script.compiles.backends).tensors
        self.parameters = {name: tensor for name, tensor in reached if tensor.is_leaf and tensor.requires_grad}
        # An optimizer's step takes the gradients as they lie.
        self._given_gradients = script.gradients if site.steps_optimizer else {}
        roots.append(("gradients", list(self._given_gradients.values())))
        self._take_state(roots, copy_everything=trains or site.steps_optimizer)
        given = (*self.state.named_tensors().values(), *inputs.named(first.inputs).values())
        self.dtype = _main_dtype(self.parameters.values() or given)

    def _choose_cases(self) -> None:
        first, *others = (call.inputs for call in self._calls)
        alike = [given for given in others if inputs.signature(given) == inputs.signature(first)]
        second = alike[0] if alike else inputs.not_counted(inputs.varied(first))
        self.timed_inputs, self.batch_size = [first], self.batch_size_of(first, None)
        self.cases = [Case("the script's own input", first)]
        if not inputs.same_values(first, second):
            self.cases.append(Case("a second input", second, SEED + 1, optional=not alike))
        self.late_cases = [
            Case(f"the script's input {number}, of {inputs.shapes_text(given)}", given, SEED + number)
            for number, given in enumerate(others, 2)
            if not any(given is other for other in alike)
        ]

    @property
    def ignores_zero_gradients(self) -> bool:
        return all(map(is_plain_sgd, self._script.optimizers))

    def restore(self, case: Case) -> None:
        super().restore(case)
        for parameter, gradient in self._given_gradients.items():
            parameter.grad = gradient

    def _call(self, /, *args: Any, **kwargs: Any) -> Any:
        first, given = self._calls[0], Inputs(*args, **kwargs)
        if first.overwritten_inputs:
            written = {id(inputs.named(given)[name]) for name in first.overwritten_inputs}
            given = tensors.replace_tensors(given, lambda tensor: tensor.clone() if id(tensor) in written else tensor)
        return self._site.compiled(
            *(first.objects.get(place, value) for place, value in enumerate(given.args)),
            **{place: first.objects.get(place, value) for place, value in given.kwargs.items()},
        )

    def _with_gradients(self, output: Any) -> list[tuple[Tensor, Tensor]]:
        """Each output with the gradient that the script's own loss gave it. Empty if no recorded call fits."""
        outputs = tensors.named_tensors(output)
        for call in self._calls:
            pairs = [(outputs.get(name), gradient) for name, gradient in call.output_gradients.items()]
            fitting = [(x, gradient) for x, gradient in pairs if x is not None and x.shape == gradient.shape]
            if pairs and len(fitting) == len(pairs):
                scale = _FLOAT16_HEADROOM if self.compute_dtype is torch.float16 else 1
                return [(x, gradient.to(x) / scale) for x, gradient in fitting]
        return []

    def _loss(self, output: Any) -> Tensor:
        """Zero, with those gradients. Their terms cancel each other, so that a true sum could not be compared."""
        terms: list[Tensor] = [_WithGradient.apply(*pair) for pair in self._with_gradients(output)]
        return functools.reduce(torch.add, terms) if terms else default_loss(output)

    def loss_terms(self, output: Any) -> list[Tensor]:
        # A masked logit is infinite, and has no gradient.
        terms = [
            (x.detach().to(torch.promote_types(x.dtype, torch.float32)).where(gradient != 0, 0) * gradient.conj()).real
            for x, gradient in self._with_gradients(output)
        ]
        return terms or super().loss_terms(output)

    def find_inner_autocast(self, eager: Side) -> str:
        """Returns the cell's dtype."""
        self.restore(self.cases[0])
        with _ComputeDtypes() as dtypes:
            eager.output_for(self.cases[0].inputs)
        self.restore(self.cases[0])
        own = str(self.dtype).removeprefix("torch.")
        self.dtype = next(iter(dtypes.seen), self.dtype)
        return own if own in ("bfloat16", "float16") else "amp" if dtypes.seen else "float32"

    def in_its_modes(self) -> contextlib.AbstractContextManager[Any]:
        return torch.inference_mode(self._modes.inference)


class _WithGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, output: Tensor, gradient: Tensor) -> Tensor:
        context.gradient = gradient
        return torch.zeros((), device=output.device)

    @staticmethod
    def backward(context: Any, _: Tensor) -> tuple[Tensor, None]:
        return context.gradient, None


def _main_dtype(found: Any) -> torch.dtype:
    floating = [tensor for tensor in found if tensor.is_floating_point() and tensor.itemsize > 1]
    return max(floating, key=Tensor.numel).dtype if floating else torch.float32


def _stop_synchronising(model: torch.nn.Module) -> None:
    """Each rank checks by itself, and takes as many steps as its own doubts need."""
    for module in model.modules():
        if isinstance(module, torch.nn.parallel.DistributedDataParallel):
            module.require_backward_grad_sync = module.require_forward_param_sync = False


@dataclasses.dataclass
class ScriptCheck:
    job: Measure
    device: Device
    compiles: OwnCompiles
    optimizers: list[torch.optim.Optimizer]
    outcome: Outcome
    phases: Phases
    replays_graphs: bool

    def __post_init__(self) -> None:
        stepped = (p for optimizer in self.optimizers for group in optimizer.param_groups for p in group["params"])
        self.gradients: dict[Tensor, Tensor] = {p: p.grad for p in stepped if p.grad is not None}
        self._endings: list[CellEnded] = []
        self._dtypes: list[str] = []

    def run(self, sites: Sequence[CallSite]) -> CellEnded | None:
        """The gravest ending. Every site's timed code is run before any is compiled again for a separate pass."""
        doubtful: list[Callable[[], None]] = []
        for site in sites:
            if site.unrecorded:
                reason = f"{site.name}: its inputs cannot be copied ({site.unrecorded})"
                self._endings.append(CellEnded(Status.UNCHECKED, reason))
            for calls in site.groups.values():
                with self._blaming(site):
                    doubtful += self._compare(site, calls)
        for conclude in doubtful:
            if not any(ending.status is Status.WRONG for ending in self._endings):
                conclude()
        if self._dtypes:
            dtype = next((name for name in self._dtypes if name != "float32"), "float32")
            self.outcome.cell = dataclasses.replace(self.outcome.cell, dtype=dtype)
        return min(
            self._endings, key=lambda ending: (ending.status is not Status.WRONG, ending.status.worked), default=None
        )

    @contextlib.contextmanager
    def _blaming(self, site: CallSite) -> Iterator[None]:
        try:
            yield
        except CellEnded as ended:
            self._endings.append(CellEnded(ended.status, f"{site.name}: {ended}"))
        except Exception as error:
            # The call worked for the script, so this is about our making it again.
            traceback.print_exc()
            reason = f"{site.name}: its call cannot be made again for the check ({describe_error(error)})"
            self._endings.append(CellEnded(Status.UNCHECKED, reason))

    def _compare(self, site: CallSite, calls: Sequence[RecordedCall]) -> list[Callable[[], None]]:
        """Concludes at once if nothing is in doubt, and else returns what will."""
        self.phases.enter(Phase.CHECK)
        prepared, own = ReplayedCalls(site, calls, self), Outcome(self.outcome.cell, Status.PASS)
        eager, compiled = Side.eager(prepared), Side(prepared, prepared.model, None, is_compiled=True)

        @contextlib.contextmanager
        def leaving_no_trace() -> Iterator[None]:
            with prepared.in_its_modes():
                try:
                    yield
                finally:
                    prepared.restore(prepared.cases[0])
                    self._take(own, site)

        with leaving_no_trace():
            self._dtypes.append(prepared.find_inner_autocast(eager))
            check = AccuracyCheck(self.job, eager, own, self.phases)
            references = check.references
            for case in (*references.cases, *references.calls, *references.late_cases):
                check.checker.compare(case, compiled.observe(case))
            check.examine_timed_code(compiled, internals.has_folded_convolutions(), self.replays_graphs)
            checked = len(references.cases) + len(references.late_cases)
            self.outcome.evidence["inputs_checked"] = int(self.outcome.evidence.get("inputs_checked", 0)) + checked

        def conclude() -> None:
            with self._blaming(site), leaving_no_trace():
                check.resolve_doubts(compiled)

        if check.checker.doubts:
            return [conclude]
        conclude()
        return []

    def _take(self, own: Outcome, site: CallSite) -> None:
        outcome = self.outcome
        outcome.notes += [note for note in (f"{site.name}: {note}" for note in own.notes) if note not in outcome.notes]
        outcome.evidence |= own.evidence
        if own.accuracy and (not outcome.accuracy or own.accuracy.margin > outcome.accuracy.margin):
            outcome.accuracy = own.accuracy
