"""Finds where a script's steps end, from what it is seen to do."""

from __future__ import annotations

import time
from collections.abc import Callable, Hashable

# A round holds at most so many calls of one function. More are steps of their own, as in decoding token by token.
_LONGEST_ROUND = 16
# An optimizer is waited for through an evaluation or a long accumulation, though not for ever.
_MOST_CALLS_BEFORE_OPTIMIZER, _LONGEST_WAIT_S = 2000, 20
_BY_CALLS, _BY_OPTIMIZER, _BY_HAND = range(3)


class StepFinder:
    """Each method is told of an event, and returns whether a step ends there."""

    def __init__(self, expects_optimizer: Callable[[], bool], ignores_optimizers: bool) -> None:
        self.definition = ""
        self._round_of_last_step: dict[Hashable, int] = {}
        self._expects_optimizer, self._ignores_optimizers = expects_optimizer, ignores_optimizers
        self._kind = _BY_CALLS
        self._boundary: Hashable = None
        self._calls = self._calls_at_boundary = self._rounds = 0
        self._round_of_first_call: dict[Hashable, int | None] = {}
        self._first_call_time = 0.0

    def _waits_for_optimizer(self) -> bool:
        is_late = time.monotonic() - self._first_call_time > _LONGEST_WAIT_S
        return not (is_late and self._calls > _MOST_CALLS_BEFORE_OPTIMIZER) and self._expects_optimizer()

    def call_begins(self, site: Hashable, name: str) -> bool:
        """The boundary is the first function to be called again, or a rarer one whose calls enclose that one's."""
        self._calls += 1
        if self._kind != _BY_CALLS:
            return False
        if site not in self._round_of_first_call:
            self._round_of_first_call[site] = self._rounds
            self._first_call_time = self._first_call_time or time.monotonic()
        elif (first := self._round_of_first_call[site]) is not None:
            if self._boundary is None and self._waits_for_optimizer():
                return False
            self._round_of_first_call[site] = None
            if self._boundary is None or 1 < self._rounds - first <= _LONGEST_ROUND:
                self._boundary, self.definition = site, f"from one call of {name} to the next"
        self._rounds += site == self._boundary
        return site == self._boundary

    def optimizer_stepped(self, optimizer: Hashable, name: str) -> bool:
        """Of several, the last to appear, or a rarer one whose steps enclose that one's."""
        if self._kind == _BY_HAND or self._ignores_optimizers or not self._calls:
            return False
        last = self._round_of_last_step.get(optimizer)
        self._round_of_last_step[optimizer] = self._rounds
        if last is None or (optimizer != self._boundary and 1 < self._rounds - last <= _LONGEST_ROUND):
            number = list(self._round_of_last_step).index(optimizer) + 1
            which = f" (optimizer {number})" if len(self._round_of_last_step) > 1 else ""
            self._kind, self._boundary = _BY_OPTIMIZER, optimizer
            self.definition = f"from one step of {name}{which} to the next"
        # A subclass's step and its base's both report.
        if optimizer != self._boundary or self._calls == self._calls_at_boundary:
            return False
        self._calls_at_boundary = self._calls
        self._round_of_last_step[optimizer] = self._rounds = self._rounds + 1
        return True

    def marked(self) -> bool:
        self._kind, self.definition = _BY_HAND, "from one speedtrap.step() to the next"
        return self._calls > 0
