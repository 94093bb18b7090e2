"""Every metric, described once."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any, Literal

from speedtrap.core.text import format_ratio


def _three_digits(value: float) -> str:
    """Without an exponent."""
    size = abs(value)
    return f"{value:.{0 if size >= 100 else 1 if size >= 10 else 2 if size >= 1 else 3 if size >= 0.1 else 4}f}"


def _scaled(value: float, unit: str) -> str:
    for factor, prefix in ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")):
        if value >= factor:
            return f"{_three_digits(value / factor)} {prefix}{unit}"
    return f"{value:.0f} {unit}"


def format_bytes(value: float) -> str:
    return _scaled(value, "B")


@dataclass(frozen=True, eq=False)
class Aspect:
    """What kind of thing got worse. Metrics of one aspect move together, and are reported together."""

    name: str
    threshold: float
    """The relative change that counts where a series is too short to show its noise."""


STATUS = Aspect("status", 1)
SPEED = Aspect("speed", 0.10)
GRAPHS = Aspect("graphs", 0.001)
MEMORY = Aspect("memory", 0.10)
COMPILE = Aspect("compile", 0.25)
OTHER = Aspect("other", 0.10)
ASPECTS = (STATUS, SPEED, GRAPHS, MEMORY, COMPILE, OTHER)
"""Gravest first."""


@dataclass(frozen=True)
class Metric:
    name: str
    label: str
    higher_is_better: bool
    style: Literal["plain", "scaled", "ratio", "percent", "count"] = "plain"
    unit: str = ""
    aspect: Aspect = OTHER
    own_figure: str = ""
    """For a ratio to eager or to the device's peak: the metric that holds the compiled side's part of it."""

    def is_worse(self, value: Any, than: Any) -> Any:
        """For a number or an array of them. A target is missed by a value that is worse than it."""
        return value < than if self.higher_is_better else value > than

    def format(self, value: float | str) -> str:
        """A status, which stands where a failed cell has no value, is written as it is."""
        if isinstance(value, str):
            return str(value)
        if self.style == "scaled":
            return _scaled(value, self.unit)
        if self.style == "ratio":
            # Never 0.00x, which upstream writes for a failure.
            return f"{value:.{2 if value >= 0.01 else 4}f}x"
        if self.style in ("percent", "count"):
            return f"{value:.0%}" if self.style == "percent" else f"{value:,.0f}"
        return f"{_three_digits(value)} {self.unit}" if self.unit else f"{value:g}"

    def format_change(self, before: float | str, after: float | str) -> str:
        if isinstance(before, str) or isinstance(after, str):
            return ""
        has_ratio = self.aspect is not GRAPHS and min(before, after) > 0
        return format_ratio(after / before) if has_ratio else f"{after - before:+.3g}"


METRICS = {
    metric.name: metric
    for metric in (
        Metric("speedup", "speedup", True, "ratio", "", SPEED, "latency_ms"),
        Metric("latency_ms", "latency", False, "plain", "ms", SPEED),
        Metric("eager_latency_ms", "eager latency", False, "plain", "ms", SPEED),
        Metric("compile_s", "compile time", False, "plain", "s", COMPILE),
        Metric("compile_cpu_s", "compile CPU time", False, "plain", "s", COMPILE),
        Metric("warm_compile_s", "warm compile", False, "plain", "s", COMPILE),
        Metric("peak_memory_bytes", "memory", False, "scaled", "B", MEMORY),
        Metric("eager_peak_memory_bytes", "eager memory", False, "scaled", "B", MEMORY),
        Metric("compression_ratio", "memory compression", True, "ratio", "", MEMORY, "peak_memory_bytes"),
        Metric("graph_breaks", "graph breaks", False, "count", "", GRAPHS),
        Metric("recompiles", "recompiles", False, "count", "", GRAPHS),
        Metric("cudagraph_skips", "CUDA graph skips", False, "count", "", GRAPHS),
        Metric("bandwidth_gb_s", "bandwidth", True, "plain", "GB/s", SPEED),
        Metric("peak_bandwidth_share", "of peak bandwidth", True, "percent", "", SPEED, "bandwidth_gb_s"),
        Metric("flop_s", "arithmetic", True, "scaled", "FLOP/s", SPEED),
        Metric("peak_flop_share", "of peak arithmetic", True, "percent", "", SPEED, "flop_s"),
        Metric("tokens_s", "tokens", True, "plain", "tokens/s", SPEED),
        Metric("first_token_ms", "first token", False, "plain", "ms", SPEED),
        Metric("compile_time_instruction_count", "compile instructions", False, "count", "", COMPILE),
    )
}


def describe(name: str) -> Metric:
    """Imported files may bring metrics of their own. Most benchmarks count costs, so lower is taken as better."""
    return METRICS.get(name) or Metric(name, name, False)


def in_usual_order(names: Collection[str], usual: Iterable[str] = METRICS) -> list[str]:
    """Built-in metrics, or configs, in their table's order; then the others."""
    return [name for name in dict.fromkeys([*usual, *sorted(names)]) if name in names]


def ratio_of(before: float, after: float) -> float | None:
    return after / before if before > 0 else None


def compression(value_of: Callable[[str], Any]) -> Any:
    """Our own runs record both sides' memory, and only upstream's their ratio. For numbers or arrays of them."""
    eager, compiled = value_of("eager_peak_memory_bytes"), value_of("peak_memory_bytes")
    return None if eager is None or compiled is None else eager / compiled


def with_compression(metrics: dict[str, float]) -> dict[str, float]:
    ratio = compression(lambda name: metrics.get(name) or None)
    return {"compression_ratio": ratio, **metrics} if ratio else metrics
