"""What the flags of upstream's harness mean in our words."""

from __future__ import annotations

import ast
import dataclasses
import hashlib
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from speedtrap.core.config import Config
from speedtrap.core.errors import UserError
from speedtrap.core.run import Plan

# Upstream's CI asks for two of its configs through these, not through flags.
_OPTION_OF_VARIABLE = {"TORCHINDUCTOR_MAX_AUTOTUNE": "max_autotune", "TORCHINDUCTOR_CPP_WRAPPER": "cpp_wrapper"}


def one_of(flags: Mapping[str, Any], names: Sequence[str], required: bool) -> str:
    """Which of these flags, that exclude each other, was given."""
    given = [name for name in names if flags[name]]
    if len(given) > 1 or (required and not given):
        spelled = ", ".join(f"--{name.replace('_', '-')}" for name in names)
        raise UserError(f"give {'exactly' if required else 'at most'} one of {spelled}.")
    return given[0] if given else ""


def _options(settings: Sequence[str]) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for setting in settings:
        key, equals, text = setting.partition("=")
        if not key or not equals:
            raise UserError(f"write -c as KEY=VALUE, not {setting!r}.")
        try:
            value = ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
        except (ValueError, SyntaxError):
            value = text
        options[key] = value if isinstance(value, bool | int | float | str | None) else text
    return options


def _asked_for(flags: Mapping[str, Any]) -> Config:
    compiler = one_of(flags, ("inductor", "backend", "export", "export_aot_inductor"), required=True)
    if flags["dynamic_shapes"] and not flags["dynamic_batch_only"]:
        raise UserError("speedtrap makes only the batch dimension dynamic. Add --dynamic-batch-only.")
    if flags["training"] and (flags["freezing"] or compiler.startswith("export")):
        raise UserError("freezing and exporting cannot train. Use --inference.")
    if flags["inductor_compile_mode"] and compiler != "inductor":
        raise UserError("--inductor-compile-mode has no effect without --inductor. Use --inductor, or leave it out.")
    options = _options(flags["inductor_config"]) | ({"freezing": True} if flags["freezing"] else {})
    config = Config("", backend=flags["backend"] or "inductor", dynamic_batch=flags["dynamic_batch_only"])
    if compiler.startswith("export"):
        if config.dynamic_batch:
            raise UserError("speedtrap exports fixed shapes only. Leave --dynamic-batch-only out.")
        if compiler == "export" and flags["performance"]:
            raise UserError("--export is checked and never timed. Use --accuracy, or --export-aot-inductor.")
        config = Config("", method="export" if compiler == "export" else "aot_inductor", modes=("inference",))
    if not config.uses_inductor:
        if options:
            raise UserError("--freezing and -c are Inductor's settings. Use --inductor, or leave them out.")
    else:
        options |= {option: True for name, option in _OPTION_OF_VARIABLE.items() if os.environ.get(name) == "1"}
    compiles = config.method == "compile"
    return dataclasses.replace(
        config,
        mode=None if flags["inductor_compile_mode"] == "default" else flags["inductor_compile_mode"],
        options=options,
        fullgraph=flags["nopython"] and compiles,
        cuda_graphs=compiles and config.uses_inductor and not flags["disable_cudagraphs"],
    )


def config_for(flags: Mapping[str, Any], device: str, known: Sequence[Config]) -> Config:
    """A known config if one does the same on this device, so that its series go on; else one named for its flags."""

    def effect(config: Config) -> Config:
        graphs = config.cuda_graphs and device == "cuda"
        return dataclasses.replace(
            config, name="", description="", devices=(), modes=("inference",), cuda_graphs=graphs
        )

    asked = _asked_for(flags)
    mode = "training" if flags["training"] else "inference"
    for config in known:
        if effect(config) == effect(asked) and not config.skip_reason(mode, device):
            return config
    words = [asked.backend if asked.method == "compile" else asked.method, asked.mode or ""]
    words += [name for name in ("cuda_graphs", "dynamic_batch", "fullgraph") if getattr(effect(asked), name)]
    words += [f"{key}={value}" for key, value in sorted(asked.options.items())]
    name = "+".join(filter(None, words))
    if len(name) > 100:
        name = f"{name[:90]}+{hashlib.sha256(name.encode()).hexdigest()[:8]}"
    # Upstream's `cudagraphs` backend is not our config of that name.
    taken = name in {config.name for config in known}
    return dataclasses.replace(asked, name=f"aot_{name}" if taken else name)


def source_of(only: str) -> str | None:
    """`path:FILE,class:CLASS` as `FILE:CLASS`; None for a plain name."""
    if not re.search(r"(^|,)(path|class):", only):
        return None
    parts = dict(re.findall(r"(?:^|,)\s*(path|class):(.*?)(?=,\s*(?:path|class):|$)", only))
    if len(parts) < 2 or not parts["path"].endswith(".py"):
        raise UserError(f"write --only as path:FILE.py,class:CLASS, not {only!r}.")
    return f"{parts['path']}:{parts['class']}"


def partition(plan: Plan, total: int, index: int) -> Plan:
    """Upstream's contiguous slice of the models in order of name; the last takes the remainder."""
    names = sorted({cell.workload for cell in plan.cells})
    size = len(names) // total
    mine = set(names[size * index : size * (index + 1) if index < total - 1 else None])
    return dataclasses.replace(plan, cells=[cell for cell in plan.cells if cell.workload in mine])
