"""From what the judge has heard to a cell's status: `pass`, `wrong` or `unchecked`."""

from __future__ import annotations

import dataclasses

from speedtrap.core.cell import Accuracy, Outcome, Status
from speedtrap.core.config import Config
from speedtrap.core.jobs import Phase
from speedtrap.worker.accuracy.comparison import Judge
from speedtrap.worker.accuracy.references import References
from speedtrap.worker.accuracy.rules import Values, nothing_to_compare
from speedtrap.worker.compiler import configs, internals
from speedtrap.worker.phases import Ended, Phases
from speedtrap.worker.workload.prepared import Case, Subject

# JSON has no infinity.
_LARGEST_MARGIN = 1e30
# A recorded graph, and a convolution's changed layout, would each hand the same numbers to other elements.
_EAGERS_RANDOM_NUMBERS = {"fallback_random": True, "triton.cudagraphs": False, "layout_optimization": False}


class Trial:
    def __init__(
        self, subject: Subject, references: References, config: Config, outcome: Outcome, phases: Phases
    ) -> None:
        self._subject, self._references, self._config = subject, references, config
        self._outcome, self._phases = outcome, phases
        self._is_random = references.first.drew_random_numbers
        # A package compiled ahead of time keeps its buffers where we can neither see nor restore them.
        self._state_is_hidden = config.method == "aot_inductor"
        self.judge = self._new_judge()

    def _new_judge(self) -> Judge:
        return Judge(self._subject, self._references.observations, compare_state=not self._state_is_hidden)

    def stop_if_plainly_wrong(self) -> None:
        """Spares the timing of what neither float64 nor other random numbers could excuse."""
        if not self._is_random and not self._state_is_hidden:
            self._record()

    def _record(self) -> None:
        if worst := self.judge.worst:
            self._outcome.accuracy = Accuracy(
                worst.name, float(f"{min(worst.margin, _LARGEST_MARGIN):.4g}"), worst.rule
            )
        if self.judge.failed:
            raise Ended(Status.WRONG, self.judge.reason)

    def conclude(self, folded_convolutions: bool) -> None:
        """Float64 comes last, so that the timed process is the same whether or not this cell had to compute it."""
        in_doubt = (self.judge.failed or self.judge.undecided) and not self.judge.found_nan
        if in_doubt and self._is_random and self._config.uses_inductor:
            self._accuracy_pass()
        judge, first = self.judge, self._references.first
        if not judge.failed:
            judge.decide(self._float64, folded_convolutions)
        if judge.failed and not judge.found_nan:
            if self._state_is_hidden and first.changes_state:
                raise Ended(
                    Status.UNCHECKED, "it changes its buffers, which a compiled package does not let us restore"
                )
            if self._is_random and judge.drew_other_numbers and not self._config.uses_inductor:
                raise Ended(Status.UNCHECKED, "it draws random numbers, and this backend draws other ones than eager")
        self._record()
        if reason := nothing_to_compare(first.values, self._subject.training, bool(self._subject.workload.check)):
            self._outcome.accuracy = None
            raise Ended(Status.UNCHECKED, reason)

    def _float64(self, case: Case) -> Values | None:
        self._phases.enter(Phase.FLOAT64)
        result = self._references.float64(case)
        self._phases.enter(Phase.CHECK)
        if isinstance(result, str):
            self._outcome.evidence["no_float64"] = result
            return None
        return result

    def _accuracy_pass(self) -> None:
        """Inductor draws its own random numbers, so compile once more with eager's, for the check alone."""
        self._phases.enter(Phase.ACCURACY_PASS)
        self._outcome.evidence["accuracy_pass"] = "separate, with eager's random numbers"
        self.judge = self._new_judge()
        internals.reset_compiler()
        internals.set_inductor_options(_EAGERS_RANDOM_NUMBERS)
        config = dataclasses.replace(self._config, mode=configs.without_cuda_graphs(self._config.mode))
        compiled = configs.compiled_side(config, self._subject)
        for case in self._references.cases:
            seen = compiled.observe(case)
            self.judge.hear(case, seen)
        if compiled.update:
            self.judge.hear_update(case, seen)
