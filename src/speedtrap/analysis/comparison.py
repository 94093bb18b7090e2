"""Two runs side by side, like with like. It says what differs, and leaves what is noise to its caller."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from speedtrap.core.history import Result
from speedtrap.core.metrics import describe


@dataclass(frozen=True)
class Difference:
    metric: str
    base: float
    new: float

    @property
    def ratio(self) -> float | None:
        """New over base; None unless the base is above zero."""
        return self.new / self.base if self.base > 0 else None

    @property
    def worse(self) -> bool:
        return bool(describe(self.metric).is_worse(self.new, self.base))


@dataclass(frozen=True)
class CellPair:
    """One cell in both runs."""

    base: Result
    new: Result

    @property
    def unlike(self) -> str:
        """Why their figures cannot be compared, if they cannot."""
        base, new = self.base, self.new
        if base.machine != new.machine:
            return f"another machine: {base.machine or 'unknown'}, then {new.machine or 'unknown'}"
        if base.method != new.method:
            return f"another method: {base.method}, then {new.method}"
        if base.workload_hash and new.workload_hash and base.workload_hash != new.workload_hash:
            return "the workload changed"
        return ""

    @property
    def differences(self) -> dict[str, Difference]:
        """By metric, for all that both measured. Empty if they are unlike or either failed."""
        if self.unlike or self.base.status.failed or self.new.status.failed:
            return {}
        base, new = self.base.metrics, self.new.metrics
        return {name: Difference(name, value, new[name]) for name, value in base.items() if name in new}


@dataclass(frozen=True)
class Comparison:
    pairs: list[CellPair]
    dropped: list[Result]
    """Planned in the base run only."""
    added: list[Result]

    @property
    def newly_failing(self) -> list[CellPair]:
        return [pair for pair in self.pairs if pair.new.status.failed and not pair.base.status.failed]


def compare_results(base: Iterable[Result], new: Iterable[Result]) -> Comparison:
    before, after = ({result.cell: result for result in results} for results in (base, new))
    return Comparison(
        [CellPair(before[cell], result) for cell, result in after.items() if cell in before],
        [result for cell, result in before.items() if cell not in after],
        [result for cell, result in after.items() if cell not in before],
    )
