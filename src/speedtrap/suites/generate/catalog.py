from dataclasses import asdict, dataclass, replace

from speedtrap.core.suite import Entry, Suite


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


_LLAMA = Architecture(layers=32, width=4096, heads=32, kv_heads=32, hidden=11008, vocabulary=32000)
# Half of the real model's layers, as in PyTorch's benchmarks/gpt_fast, so that int8 fits in 40 GB.
_MIXTRAL = replace(_LLAMA, layers=16, kv_heads=8, hidden=14336, experts=8, active_experts=2, rotary_base=1e6)


def _entry(name: str, builder: str, architecture: Architecture, new_tokens: int, device: str, config: str) -> Entry:
    return Entry(
        name,
        f"speedtrap.suites.generate.workloads:{builder}",
        {"new_tokens": new_tokens, **asdict(architecture)},
        modes=("inference",),
        dtypes=("bfloat16", "int8"),
        configs=(config,),
        devices=(device,),
    )


def _full(name: str, builder: str, architecture: Architecture) -> Entry:
    return _entry(name, builder, architecture, 200, "cuda", "cudagraphs")


def _reduced(name: str, architecture: Architecture) -> Entry:
    return _entry(name, "generation", architecture, 32, "cpu", "default")


SUITE = Suite(
    "generate",
    "Llama and Mixtral generating tokens; full sizes on CUDA, reduced ones on the CPU",
    [
        _full("Llama-2-7b-chat-hf", "llama_2_7b", _LLAMA),
        _full("Mixtral-8x7B-v0.1", "mixtral_8x7b", _MIXTRAL),
        _reduced(
            "llama_reduced", replace(_LLAMA, layers=2, width=1024, heads=8, kv_heads=8, hidden=2752, vocabulary=8000)
        ),
        _reduced(
            "mixtral_reduced", replace(_MIXTRAL, layers=2, width=512, heads=8, kv_heads=2, hidden=1792, vocabulary=8000)
        ),
    ],
)
