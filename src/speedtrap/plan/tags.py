"""PyTorch's dashboard tags, such as `training-true-inference-false-default-true`."""

from __future__ import annotations

import platform

from speedtrap.core.cell import MODES
from speedtrap.core.config import BUILT_IN_CONFIGS
from speedtrap.core.errors import UserError, unknown

DASHBOARD_SUITES = ("torchbench", "huggingface", "timm_models")

_CONFIGS_OF_KEY = {
    "default": ("default",),
    "cudagraphs": ("cudagraphs",),
    "dynamic": ("dynamic",),
    "cppwrapper": ("cpp_wrapper",),
    "freezing_cudagraphs": ("freezing_cudagraphs",),
    "freeze_autotune_cudagraphs": ("freeze_autotune_cudagraphs",),
    "maxautotune": ("max_autotune",),
    "aotinductor": ("aot_inductor", "export"),
    # Upstream accepts this key and runs nothing for it.
    "cudagraphs_low_precision": (),
}
_NOT_OFFERED = ("deterministic_perf", "batch_invariant_accuracy")
_KEYS = (*MODES, *_CONFIGS_OF_KEY, "freezing", *_NOT_OFFERED)


def _keys_turned_on(tag: str) -> list[str]:
    words = tag.strip().lower().split("-")
    values: dict[str, str] = {}
    for key, value in zip(words[::2], [*words[1::2], ""], strict=False):
        if key not in _KEYS:
            raise unknown("dashboard tag key", key, _KEYS)
        if value not in ("true", "false"):
            raise UserError(f"in the dashboard tag, {key!r} must be followed by -true or -false, not {value!r}.")
        if values.setdefault(key, value) != value:
            raise UserError(f"the dashboard tag sets {key!r} both true and false. Remove one.")
        if value == "true" and key in _NOT_OFFERED:
            raise UserError(f"speedtrap has no config for {key!r}. Set it to false, or define one in speedtrap.toml.")
    return [key for key, value in values.items() if value == "true"]


def with_freezing(name: str) -> str:
    """The config that upstream's `--freezing` turns this one into. It gets its own name, and so its own series."""
    config = BUILT_IN_CONFIGS[name]
    if config.options.get("freezing") or config.method == "export" or config.backend != "inductor":
        return name
    named = {"default": "freezing", "cudagraphs": "freezing_cudagraphs"}
    return named.get(name, f"{name}_freezing")


def expand_tag(tag: str, device: str) -> list[tuple[str, str, str]]:
    """The mode, dtype and config of each column that upstream would run."""
    keys = _keys_turned_on(tag)
    modes = [mode for mode in MODES if mode in keys]
    configs = [config for key, configs in _CONFIGS_OF_KEY.items() if key in keys for config in configs]
    if not modes or not configs:
        lacking = "config, such as default-true" if modes else "mode, such as inference-true"
        raise UserError(f"the dashboard tag turns on no {lacking}.")
    on_x86 = device == "cpu" and platform.machine() == "x86_64"
    columns = [
        (
            mode,
            "amp" if mode == "training" or on_x86 else "bfloat16",
            with_freezing(config) if "freezing" in keys and mode == "inference" else config,
        )
        for mode in modes
        for config in configs
        if mode in BUILT_IN_CONFIGS[config].modes
    ]
    return list(dict.fromkeys(columns))
