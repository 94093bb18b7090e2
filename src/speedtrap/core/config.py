"""A config is a named way to compile."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

from speedtrap.core.cell import MODES, UNKNOWN
from speedtrap.core.errors import UserError, require_known
from speedtrap.core.secrets import is_secret


@dataclass(frozen=True)
class Config:
    name: str
    description: str = ""
    backend: str = "inductor"
    """A Dynamo backend's name, or `module:function`."""
    mode: str | None = None
    """The `mode` of `torch.compile`."""
    options: dict[str, Any] = field(default_factory=dict)
    """Inductor's settings, or the `options` of another backend."""
    environment: dict[str, str] = field(default_factory=dict)
    """Variables set before torch is imported."""
    fullgraph: bool = False
    dynamic: bool | None = None
    """The `dynamic` of `torch.compile`."""
    dynamic_batch: bool = False
    cuda_graphs: bool = False
    """Turns CUDA graphs on where the device has them."""
    method: Literal["compile", "export", "aot_inductor"] = "compile"
    modes: tuple[str, ...] = MODES
    devices: tuple[str, ...] = ()
    """The devices that it applies to; empty for all."""

    def __post_init__(self) -> None:
        require_known("mode", self.modes, MODES)
        if self.method != "compile" and "training" in self.modes:
            raise UserError(f'the method {self.method!r} cannot train. Add modes = ["inference"].')

    def refuse_secrets(self) -> None:
        """For a new run only. One that is stored must still open when more names come to count as secrets."""
        for name, value in self.environment.items():
            if is_secret(name, value):
                raise UserError(
                    f"a config is stored with each run, so it may not hold {name}. Export it in your shell."
                )

    @property
    def uses_inductor(self) -> bool:
        return self.backend == "inductor" and self.method != "export"

    def skip_reason(self, mode: str, device: str) -> str:
        if mode not in (*self.modes, UNKNOWN):
            return f"{self.name} applies to {' and '.join(self.modes)} only"
        if self.devices and device not in self.devices:
            return f"{self.name} applies to {' and '.join(self.devices)} only"
        return ""


_INFERENCE = ("inference",)
_FREEZE = {"freezing": True}
# Not mode="max-autotune", which also turns on coordinate descent tuning: PyTorch's dashboard leaves that off.
_AUTOTUNE = {"max_autotune": True}

BUILT_IN_CONFIGS = {
    config.name: config
    for config in (
        Config("default", "plain torch.compile"),
        Config("cudagraphs", "with CUDA graphs", cuda_graphs=True, devices=("cuda",)),
        Config("dynamic", "a dynamic batch size; CUDA graphs on CUDA", cuda_graphs=True, dynamic_batch=True),
        Config("cpp_wrapper", "kernels called from C++", options={"cpp_wrapper": True}),
        Config("freezing", "weights folded in as constants", options=_FREEZE, modes=_INFERENCE),
        Config(
            "freezing_cudagraphs",
            "freezing with CUDA graphs",
            options=_FREEZE,
            cuda_graphs=True,
            modes=_INFERENCE,
            devices=("cuda",),
        ),
        Config("max_autotune", "kernels chosen by trial; CUDA graphs on CUDA", options=_AUTOTUNE, cuda_graphs=True),
        Config(
            "freeze_autotune_cudagraphs",
            "freezing and max_autotune with CUDA graphs",
            options=_FREEZE | _AUTOTUNE,
            cuda_graphs=True,
            modes=_INFERENCE,
            devices=("cuda",),
        ),
        Config("aot_inductor", "exported, then compiled ahead of time", method="aot_inductor", modes=_INFERENCE),
        Config("export", "strict torch.export alone; accuracy only", method="export", modes=_INFERENCE),
        Config("eager", "Dynamo's capture with no compiler", backend="eager"),
        Config("aot_eager", "Dynamo and AOTAutograd with no compiler", backend="aot_eager"),
    )
}
