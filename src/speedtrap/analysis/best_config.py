"""Which of one run's configs is fastest for each workload, with eager as one of the choices."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from speedtrap.analysis.config_tradeoffs import calls_to_repay
from speedtrap.analysis.two_runs import has_moved
from speedtrap.core.cell import Cell, Outcome
from speedtrap.core.config import Config
from speedtrap.core.groups import grouped
from speedtrap.core.metrics import SPEED


@dataclass(frozen=True)
class Choice:
    outcome: Outcome | None
    """None is eager."""
    speedup: float
    interval: tuple[float, float]

    @classmethod
    def of(cls, outcome: Outcome, eager_ms: float | None) -> Choice:
        """Against that eager, if one is given, and otherwise against its own."""
        speedup, own_ms = outcome.metrics["speedup"], outcome.metrics.get("eager_latency_ms")
        scale = eager_ms / own_ms if eager_ms and own_ms else 1
        low, high = outcome.intervals.get("speedup", (speedup, speedup))
        return cls(outcome, speedup * scale, (low * scale, high * scale))

    def beats(self, other: Choice) -> bool:
        """An interval holds only one process's noise, so the rule for two single runs must agree with it."""
        return self.interval[0] > other.interval[1] and has_moved(other.speedup, self.speedup, SPEED.threshold)

    @property
    def calls(self) -> int | None:
        """After how many calls the time saved over eager has repaid the compile."""
        metrics = self.outcome.metrics if self.outcome else {}
        if not metrics.keys() >= {"compile_s", "latency_ms"}:
            return None
        return calls_to_repay(metrics["compile_s"], metrics["latency_ms"] * (self.speedup - 1))


_EAGER = Choice(None, 1.0, (1.0, 1.0))


@dataclass(frozen=True)
class BestConfig:
    cell: Cell
    """Any of the workload's."""
    choices: list[Choice]
    """The fastest, and then those that cannot be told apart from it."""

    @property
    def soonest_repaid(self) -> Choice | None:
        """None if eager is among the best, as nothing is then known to be saved."""
        if _EAGER in self.choices:
            return None
        repaid = [choice for choice in self.choices if choice.calls is not None]
        return min(repaid, key=lambda choice: choice.calls or 0, default=None)


def _common_eager_ms(timed: Sequence[Outcome], configs: Mapping[str, Config]) -> float | None:
    """A config's variables apply to its eager too, and a slower eager would make it look fast."""
    variables = [configs[one.cell.config].environment if one.cell.config in configs else {} for one in timed]
    latencies = [latency for one in timed if (latency := one.metrics.get("eager_latency_ms"))]
    differ = latencies and any(own != variables[0] for own in variables)
    return min(latencies) if differ and has_moved(min(latencies), max(latencies), SPEED.threshold) else None


def best_configs(outcomes: Sequence[Outcome], configs: Mapping[str, Config]) -> Iterator[BestConfig]:
    """By speedup and not by latency: each config took turns with eager, which takes out what the machine did."""
    for alike in grouped(outcomes, lambda outcome: replace(outcome.cell, config="")).values():
        timed = [outcome for outcome in alike if outcome.status.worked and outcome.metrics.get("speedup")]
        if len(alike) > 1 and timed:
            eager_ms = _common_eager_ms(timed, configs)
            ranked = sorted([_EAGER, *(Choice.of(one, eager_ms) for one in timed)], key=lambda choice: -choice.speedup)
            yield BestConfig(alike[0].cell, [choice for choice in ranked if not ranked[0].beats(choice)])
