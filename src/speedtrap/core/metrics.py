"""Every metric, described once."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


def _figure(value: float) -> str:
    """Three significant digits, without an exponent."""
    size = abs(value)
    return f"{value:.{0 if size >= 100 else 1 if size >= 10 else 2 if size >= 1 else 3 if size >= 0.1 else 4}f}"


def _in(unit: str) -> Callable[[float], str]:
    return lambda value: f"{_figure(value)} {unit}"


def _scaled(unit: str) -> Callable[[float], str]:
    def show(value: float) -> str:
        for factor, prefix in ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")):
            if value >= factor:
                return f"{_figure(value / factor)} {prefix}{unit}"
        return f"{value:.0f} {unit}"

    return show


def _times(value: float) -> str:
    """Never 0.00x, which upstream writes for a failure."""
    return f"{value:.{2 if value >= 0.01 else 4}f}x"


format_bytes = _scaled("B")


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
    format: Callable[[float], str]
    aspect: Aspect = OTHER
    own_figure: str = ""
    """For a ratio to eager or to the device's peak: the metric that holds the compiled side's part of it."""

    def is_worse(self, value: Any, than: float) -> Any:
        """For a number or an array of them. A target is missed by a value that is worse than it."""
        return value < than if self.higher_is_better else value > than


METRICS = {
    metric.name: metric
    for metric in (
        Metric("speedup", "speedup", True, _times, SPEED, "latency_ms"),
        Metric("latency_ms", "latency", False, _in("ms"), SPEED),
        Metric("eager_latency_ms", "eager latency", False, _in("ms"), SPEED),
        Metric("compile_s", "compile time", False, _in("s"), COMPILE),
        Metric("warm_compile_s", "warm compile", False, _in("s"), COMPILE),
        Metric("peak_memory_bytes", "memory", False, format_bytes, MEMORY),
        Metric("eager_peak_memory_bytes", "eager memory", False, format_bytes, MEMORY),
        Metric("compression_ratio", "memory compression", True, _times, MEMORY, "peak_memory_bytes"),
        Metric("graph_breaks", "graph breaks", False, "{:.0f}".format, GRAPHS),
        Metric("cudagraph_skips", "CUDA graph skips", False, "{:.0f}".format, GRAPHS),
        Metric("bandwidth_gb_s", "bandwidth", True, _in("GB/s"), SPEED),
        Metric("peak_bandwidth_share", "of peak bandwidth", True, "{:.0%}".format, SPEED, "bandwidth_gb_s"),
        Metric("flop_s", "arithmetic", True, _scaled("FLOP/s"), SPEED),
        Metric("peak_flop_share", "of peak arithmetic", True, "{:.0%}".format, SPEED, "flop_s"),
        Metric("tokens_s", "tokens", True, _in("tokens/s"), SPEED),
        Metric("first_token_ms", "first token", False, _in("ms"), SPEED),
        Metric("compile_time_instruction_count", "compile instructions", False, "{:,.0f}".format, COMPILE),
    )
}


def describe(name: str) -> Metric:
    """Imported files may bring metrics of their own. Most benchmarks count costs, so lower is taken as better."""
    return METRICS.get(name) or Metric(name, name, False, "{:g}".format)
