"""From the differences between the two sides to a cell's status: `pass`, `wrong` or `unchecked`."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import traceback
from typing import NoReturn

from torch import Tensor

from speedtrap.core.cell import LAYOUT, Accuracy, Outcome, Status
from speedtrap.core.config import Config
from speedtrap.core.jobs import Measure, Phase
from speedtrap.worker import host, internals, tensors
from speedtrap.worker.accuracy import casts, distribution, kernels, slopes
from speedtrap.worker.accuracy.checker import Checker, Doubt, Exemptions
from speedtrap.worker.accuracy.reference_cache import ReferenceCache
from speedtrap.worker.accuracy.references import References
from speedtrap.worker.accuracy.rules import WITHOUT_FLOAT64, Agreement, nothing_to_compare
from speedtrap.worker.compiler import configs
from speedtrap.worker.compiler.cuda_graphs import counting_cuda_graph
from speedtrap.worker.phases import CellEnded, Phases, describe_error
from speedtrap.worker.workload import inputs, randomness
from speedtrap.worker.workload.observation import GRADIENT, Values
from speedtrap.worker.workload.prepared import Case
from speedtrap.worker.workload.side import Side

# JSON has no infinity.
_LARGEST_MARGIN = 1e30
# A recorded graph, and a convolution's changed layout, would each hand the same numbers to other elements.
_EAGERS_RANDOM_NUMBERS = {"fallback_random": True, "triton.cudagraphs": False, "layout_optimization": False}
# The first is the largest that PyTorch's harness checks at. A batch norm needs two samples.
_SMALL_BATCH_SIZES = (8, 4, 2)
_NEARBY_WEIGHT_SCALES = (0.97, 0.95)
# A compiler may draw these generators' numbers in a way of its own. Any other it must leave as eager does.
_REPLACEABLE = {randomness.TORCH, randomness.NUMPY}


class AccuracyCheck:
    def __init__(self, job: Measure, eager: Side, outcome: Outcome, phases: Phases) -> None:
        self._folded = False
        self._config, self._eager, self._prepared = job.config, eager, eager.prepared
        self._outcome, self._phases = outcome, phases
        self._memory_cap = job.options.memory_cap_bytes or host.total_memory()
        prepared = eager.prepared
        # A workload's own check needs whole output objects, which need not survive being saved.
        cache = ReferenceCache(None if prepared.workload.check else job.references_dir)
        self.references = References(eager, prepared.cases, prepared.late_cases, cache, self._memory_cap)
        # The built-in suites stand for whole models compiled, whatever their libraries compile inside.
        is_built_in = job.entry.builder.startswith("speedtrap.suites.")
        self.compiles_itself = not is_built_in and any(
            seen.own_compiles for seen in self.references.observations.values()
        )
        self._exempt = Exemptions.of(job.config, job.config.uses_inductor and internals.inductor_option("freezing"))
        self.checker = Checker(prepared, self.references.observations, self._exempt)

    @property
    def _drew_other_numbers(self) -> bool:
        """Inductor's own random numbers may leave the generator where eager's do, by chance."""
        drawn = {name for seen in self.references.observations.values() for name in seen.generators}
        return bool(self.checker.other_draws & _REPLACEABLE) or (
            self._config.uses_inductor and randomness.TORCH in drawn
        )

    def stop_if_plainly_wrong(self) -> None:
        """Spares the timing of what neither float64 nor other random numbers could excuse."""
        is_excusable = self._drew_other_numbers or (self._exempt.state and self.references.first.changes_state)
        for doubt in self.checker.doubts:
            agreement = doubt.agreement
            if not doubt.is_attribute and (agreement.despite_randomness or (agreement.final and not is_excusable)):
                self._wrong(doubt)

    def _wrong(self, doubt: Doubt) -> NoReturn:
        self._record(doubt.agreement)
        advice = f". {casts.ADVICE}" if casts.was_dropped(self._eager, doubt) else ""
        raise CellEnded(Status.WRONG, f"{doubt}{advice}")

    def _record(self, agreement: Agreement | None) -> None:
        if agreement:
            margin = float(f"{min(agreement.margin, _LARGEST_MARGIN):.4g}")
            self._outcome.accuracy = Accuracy(agreement.name, margin, agreement.rule)

    def conclude(self, compiled: Side, folded: bool, replays_graphs: bool) -> None:
        """Float64 comes last, so that the timed process is the same whether or not this cell had to compute it."""
        self.examine_timed_code(compiled, folded, replays_graphs)
        self.resolve_doubts(compiled)

    def examine_timed_code(self, compiled: Side, folded: bool, replays_graphs: bool) -> None:
        self._phases.enter(Phase.CHECK)
        self._folded = folded
        checker, first = self.checker, self.references.first
        self._add_notes(replays_graphs)
        if checker.overwritten and not replays_graphs:
            self._wrong(checker.overwritten[0])
        self.stop_if_plainly_wrong()
        self._drop_unstable_attributes(checker, self.references)
        if checker.doubts and self._exempt.state and first.changes_state:
            checker.reconsider(lambda case: self._float64(self.references, case), folded)
            if checker.doubts:
                reason = "it changes its buffers, which a compiled package does not let us restore"
                raise CellEnded(Status.UNCHECKED, reason)
        if checker.doubts and (checker.other_draws or self._drew_other_numbers):
            self._compare_distributions(compiled)

    def resolve_doubts(self, compiled: Side) -> None:
        """It may reset the compiler."""
        checker, first = self.checker, self.references.first
        if checker.doubts:
            checker = self._check_random() if self._drew_other_numbers else self._check_rounding(compiled)
        if reason := nothing_to_compare(first.values, self._prepared.training, bool(self._prepared.workload.check)):
            raise CellEnded(Status.UNCHECKED, reason)
        if lazy := [name for name, kind in first.facts.items() if kind == tensors.ITERATOR]:
            raise CellEnded(Status.UNCHECKED, f"{lazy[0]} is an iterator, whose items we cannot read; return a list")
        if checker.unjudged:
            reason = f"{checker.unjudged[0]} differs from eager's, and eager's is itself nothing like float64's"
            raise CellEnded(Status.UNCHECKED, reason)
        self._record(checker.closest_pass)

    def _add_notes(self, replays_graphs: bool) -> None:
        notes, checker = self._outcome.notes, self.checker
        notes += checker.notes.values()
        if checker.layouts:
            name, (now, then) = next(iter(checker.layouts.items()))
            self._outcome.evidence[LAYOUT] = "differs"
            notes.append(f"{name} has another layout: it is {now}, and {then} in eager. A `.view` of it may raise")
        if checker.overwritten and replays_graphs:
            notes.append("as CUDA graphs do, each call overwrites the outputs of the last; clone what you keep")

    @staticmethod
    def _drop_unstable_attributes(checker: Checker, references: References) -> None:
        cases = {doubt.case.name: doubt.case for doubt in checker.doubts if doubt.is_attribute}
        unstable = set().union(*map(references.unstable_attributes, cases.values()))
        checker.doubts = [doubt for doubt in checker.doubts if doubt.agreement.name not in unstable]

    def _compare_distributions(self, compiled: Side) -> None:
        """The only check of the timed code's own random numbers."""
        case = self.references.cases[0]
        name, detail = distribution.difference(
            self._eager, compiled, case, self.references.first, self.checker.tolerances(case)
        )
        if name:
            self._wrong(Doubt(case, Agreement(name, math.inf, "eager's distribution", detail, final=True)))
        if self._prepared.training and (detail := slopes.mismatch(self._eager, compiled, case)):
            self._wrong(Doubt(case, Agreement("the gradient", math.inf, "its own loss", detail, final=True)))

    def _float64(self, references: References, case: Case) -> Values | None:
        self._phases.enter(Phase.FLOAT64)
        result = references.float64(case)
        self._phases.enter(Phase.CHECK)
        if isinstance(result, str):
            self._outcome.evidence["no_float64"] = result
            return None
        return result

    def _check_random(self) -> Checker:
        unmatched = "it draws random numbers, and the compiled code draws other ones; their distributions look alike"
        if randomness.NUMPY in self.checker.other_draws or not self._config.uses_inductor:
            raise CellEnded(Status.UNCHECKED, unmatched)
        with counting_cuda_graph("replay") as replays:
            separate = self._separate_pass(self._small_batch_size(), eagers_random_numbers=True)
        if separate.doubts and (separate.other_draws & _REPLACEABLE or replays()):
            raise CellEnded(Status.UNCHECKED, unmatched)
        self._settle(separate)
        return separate

    def _reconsider(self, checker: Checker, references: References, compiled: Side) -> None:
        """A ReLU that rounds to the other side of zero moves gradients, and does not do so again on other weights."""

        def float64(case: Case) -> Values | None:
            return self._float64(references, case)

        checker.reconsider(float64, self._folded)
        if not all(doubt.may_be_a_kink for doubt in checker.doubts):
            return
        for case in {doubt.case.name: doubt.case for doubt in checker.doubts}.values():
            for scale in _NEARBY_WEIGHT_SCALES:
                nearby = dataclasses.replace(case, name=f"{case.name}, weights times {scale}", weight_scale=scale)
                references.observations[nearby.name] = self._eager.observe(nearby)
                again = Checker(self._prepared, references.observations, self._exempt)
                again.compare(nearby, compiled.observe(nearby))
                again.reconsider(float64, self._folded)
                if not again.doubts:
                    checker.doubts = [doubt for doubt in checker.doubts if doubt.case.name != case.name]
                    break

    def _check_rounding(self, compiled: Side) -> Checker:
        checker, variation = self.checker, self.references.variation
        self._reconsider(checker, self.references, compiled)
        if not checker.doubts:
            return checker
        batch_size = self._small_batch_size()
        if not batch_size:
            # If only luck in the kernels is left to ask about, most faults are too large to be that.
            self._require_only_rounding(checker, _largest(checker.noise, variation))
            if not self._has_lucky_kernels:
                self._settle(checker)
        separate = self._separate_pass(batch_size, eagers_random_numbers=False)
        self._settle(separate)
        # That pass ran other code. The timed code must at least be as near to eager as its noise makes plausible.
        # A gradient is a sum over the batch, and eager's error in it grows with that.
        growth = (self._prepared.batch_size or 1) / batch_size if batch_size else 1
        noise = {name: error * (growth if name.startswith(GRADIENT) else 1) for name, error in separate.noise.items()}
        self._require_only_rounding(checker, _largest(checker.noise, variation, noise))
        return separate

    @property
    def _has_lucky_kernels(self) -> bool:
        """Whether a result depends on the order of atomic additions, or on which kernel happens to use TF32."""
        in_float32 = (dtype := self._prepared.compute_dtype) is not None and dtype.itemsize == 4
        return bool(self.references.variation) or (in_float32 and self._prepared.device.rounds_float32())

    def _require_only_rounding(self, checker: Checker, noise: dict[str, float]) -> None:
        unexplained = []
        for doubt in sorted(checker.doubts, key=lambda doubt: -doubt.agreement.margin):
            agreement, tolerances = doubt.agreement, checker.tolerances(doubt.case)
            if agreement.final or not isinstance(doubt.eager, Tensor):
                self._wrong(doubt)
            if agreement.relative > tolerances.most_rounding(agreement.name, doubt.eager, noise.get(agreement.name)):
                # Eager's own 16-bit gradients can be off by any amount.
                if agreement.rule != WITHOUT_FLOAT64 or math.isfinite(
                    tolerances.most_rounding(agreement.name, doubt.eager)
                ):
                    self._wrong(doubt)
                unexplained.append(doubt)
        if unexplained:
            raise CellEnded(
                Status.UNCHECKED, f"{unexplained[0]}. Without float64, either side may be the one that is off"
            )

    def _settle(self, checker: Checker) -> None:
        """Ends the cell if any doubt is left."""
        with_reference = [doubt for doubt in checker.doubts if doubt.agreement.rule != WITHOUT_FLOAT64]
        if with_reference:
            self._wrong(max(with_reference, key=lambda doubt: doubt.agreement.margin))
        self._require_only_rounding(checker, {})
        if doubt := checker.worst:
            why = self._outcome.evidence.get("no_float64", "float64 gave nothing to compare it with")
            raise CellEnded(Status.UNCHECKED, f"{doubt}. Rounding could explain that, and {why}")

    def _resized(self, case: Case, batch_size: int) -> Case:
        own = self._prepared.batch_size_of(case.inputs, self._prepared.batch_size) or 0
        return dataclasses.replace(case, inputs=inputs.resized(case.inputs, own, min(batch_size, own)))

    def _small_batch_size(self) -> int | None:
        """One at which float64 fits, if it does not at the timed one."""
        prepared = self._prepared
        if prepared.is_kernel or not self.references.float64_is_too_large:
            return None
        for size in (size for size in _SMALL_BATCH_SIZES if size < (prepared.batch_size or 0)):
            try:
                prepared.restore(prepared.cases[0])
                peak = self._eager.peak_memory([self._resized(prepared.cases[0], size).inputs])
            except Exception:
                # It takes only its own batch size.
                traceback.print_exc()
                return None
            if isinstance(peak, int) and self.references.float64_fits(peak):
                return size
        return None

    def _separate_pass(self, batch_size: int | None, eagers_random_numbers: bool) -> Checker:
        """Compile once more, for the check alone, without whatever made the timed code impossible to judge."""
        self._phases.enter(Phase.ACCURACY_PASS)
        references, config, is_steadied = self.references, self._config, self._has_lucky_kernels
        ways = {
            "with eager's random numbers": eagers_random_numbers,
            f"at a batch size of {batch_size}": batch_size,
            "with deterministic kernels and no TF32": is_steadied,
        }
        self._outcome.evidence["accuracy_pass"] = ", ".join(["separate", *(way for way in ways if ways[way])])
        self._outcome.evidence.pop("no_float64", None)
        internals.reset_compiler()
        if eagers_random_numbers:
            internals.set_inductor_options(_EAGERS_RANDOM_NUMBERS)
            config = dataclasses.replace(config, mode=configs.without_cuda_graphs(config.mode))
        if is_steadied:
            kernels.turn_off_tf32()
        with kernels.deterministic() if is_steadied else contextlib.nullcontext():
            try:
                if batch_size or is_steadied:
                    cases, late = (
                        [self._resized(case, batch_size) if batch_size else case for case in group]
                        for group in (references.cases, references.late_cases)
                    )
                    references = References(self._eager, cases, late, ReferenceCache(None), self._memory_cap)
                checker, compiled = self._compile_and_compare(
                    references, config, batch_size or self._prepared.batch_size
                )
            except Exception as error:
                traceback.print_exc()
                reason = f"it needs a separate accuracy pass, and that raised {describe_error(error)}"
                raise CellEnded(Status.UNCHECKED, reason) from error
            self._drop_unstable_attributes(checker, references)
            self._reconsider(checker, references, compiled)
            if not checker.noise and not eagers_random_numbers:
                checker.weigh(references.cases[0], self._float64(references, references.cases[0]) or {})
        return checker

    def _compile_and_compare(
        self, references: References, config: Config, batch_size: int | None
    ) -> tuple[Checker, Side]:
        cases = [*references.cases, *references.calls, *references.late_cases]
        cases = [case for case in cases if config.method == "compile" or not case.is_unbuilt]
        self._prepared.restore(cases[0])
        compiled = configs.compiled_side(
            config, self._prepared, self.compiles_itself, [case.inputs for case in cases], batch_size
        )
        checker = Checker(self._prepared, references.observations, self._exempt)
        for case in cases:
            checker.compare(case, compiled.observe(case))
        return checker, compiled


def _largest(*noises: dict[str, float]) -> dict[str, float]:
    return {name: max(noise.get(name, 0) for noise in noises) for name in set().union(*noises)}
