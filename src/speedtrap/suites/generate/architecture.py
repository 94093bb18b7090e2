from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Architecture:
    """Llama's, or Mixtral's if it has experts."""

    layers: int
    width: int
    heads: int
    kv_heads: int
    hidden: int
    vocabulary: int
    experts: int = 0
    active_experts: int = 0
    rotary_base: float = 1e4

    @property
    def head_width(self) -> int:
        return self.width // self.heads
