"""The `[report]` table of the settings: the fixed lines past which a figure gets a warning."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    least_speedup: float = 0.95
    most_compile_s: float = 120
    least_compression: float = 0.9
    configs: tuple[str, ...] = ()
    """Those that warnings apply to. Empty for all that have a compiler behind them."""

    def apply_to(self, config: str) -> bool:
        return config in self.configs if self.configs else config not in ("eager", "aot_eager")
