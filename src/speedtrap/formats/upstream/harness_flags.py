"""What the flags of upstream's harness mean in our words."""

from __future__ import annotations

import ast
import dataclasses
import hashlib
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from speedtrap.core.config import Config
from speedtrap.core.errors import UserError, unknown
from speedtrap.core.run import Plan
from speedtrap.formats.upstream.harness_output import Output
from speedtrap.plan.selection import Selection
from speedtrap.plan.settings import Settings
from speedtrap.plan.tags import DASHBOARD_SUITES
from speedtrap.runner.session import Session
from speedtrap.suites import BUILT_IN_SUITES

# Upstream's CI asks for two of its configs through these, not through flags.
_OPTION_OF_VARIABLE = {"TORCHINDUCTOR_MAX_AUTOTUNE": "max_autotune", "TORCHINDUCTOR_CPP_WRAPPER": "cpp_wrapper"}


def _one_of(flags: Mapping[str, Any], names: Sequence[str], required: bool) -> str:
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
    compiler = _one_of(flags, ("inductor", "backend", "export", "export_aot_inductor"), required=True)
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


def _config_for(flags: Mapping[str, Any], device: str, known: Sequence[Config]) -> Config:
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


def _source(suite: str | None, only: str | None) -> str:
    """As `speedtrap run` would be given it."""
    if only and re.search(r"(^|,)(path|class):", only):
        parts = dict(re.findall(r"(?:^|,)\s*(path|class):(.*?)(?=,\s*(?:path|class):|$)", only))
        if len(parts) < 2 or not parts["path"].endswith(".py"):
            raise UserError(f"write --only as path:FILE.py,class:CLASS, not {only!r}.")
        return f"{parts['path']}:{parts['class']}"
    # The script's path, left in from the command that this replaces.
    if suite and Path(suite).stem in DASHBOARD_SUITES:
        suite = Path(suite).stem
    if suite:
        return f"{suite}:{only}" if only else suite
    if not only:
        raise UserError(f"name the suite first, in place of upstream's script: {', '.join(DASHBOARD_SUITES)}.")
    listed = [(entry.name, built_in.name) for built_in in BUILT_IN_SUITES.values() for entry in built_in.entries]
    if not (homes := [home for name, home in listed if name == only]):
        raise unknown("model", only, dict(listed), "For one that is not listed, name its suite first.")
    if len(homes) > 1:
        raise UserError(f"{only} is in {' and '.join(homes)}. Name the suite first: speedtrap harness {homes[0]} ...")
    return f"{homes[0]}:{only}"


def session_for(suite: str | None, flags: Mapping[str, Any], device: str, python: str | None) -> Session:
    mode = _one_of(flags, ("training", "inference"), required=True)
    dtype = _one_of(flags, ("float32", "float16", "bfloat16", "amp"), required=False) or "float32"
    source = _source(suite, flags["only"])
    with Session(Selection(device=device), Settings(), python) as probe:
        kind = probe.device
        known = [config for config in probe.catalog.configs().values() if not isinstance(config, str)]
        config = _config_for(flags, kind, known)
        if config not in known and config.backend != "inductor":
            # Refuses a backend that the environment does not have.
            probe.catalog.config(config.backend)
    if flags["amp_dtype"] not in (None, own := "float16" if kind == "cuda" else "bfloat16"):
        raise UserError(f"on {kind}, speedtrap's --amp uses {own}. Leave --amp-dtype out.")
    selection = Selection(
        suites=(source,),
        select=flags["select"],
        exclude=(*flags["exclude"], *(f"^(?-i:{re.escape(name)})$" for name in flags["exclude_exact"])),
        configs=(config.name,),
        modes=(mode,),
        dtypes=(dtype,),
        device=device or kind,
        batch_size=flags["batch_size"],
        threads=flags["threads"],
        # Upstream's compilation latency is on all cores.
        compile_cores=os.cpu_count(),
        timeout=flags["timeout"],
        warm_compile=flags["warm_start_latency"],
        no_skip=flags["no_skip"],
    )
    return Session(selection, Settings(configs={config.name: config}), python)


def plan_for(session: Session, flags: Mapping[str, Any]) -> Plan:
    """A partition is upstream's contiguous slice of the models in order of name; the last takes the remainder."""
    plan = session.plan(explain=flags["export_profiler_trace"])
    plan.options = dataclasses.replace(plan.options, least_rounds=flags["repeat"] or 0)
    if not flags["only"]:
        total, index = flags["total_partitions"], flags["partition_id"]
        names = sorted({cell.workload for cell in plan.cells})
        size = len(names) // total
        mine = set(names[size * index : size * (index + 1) if index < total - 1 else None])
        plan.cells = [cell for cell in plan.cells if cell.workload in mine]
    return plan


def output_for(flags: Mapping[str, Any]) -> Output:
    """Also refuses the flags that no device could honour."""
    test = _one_of(flags, ("performance", "accuracy"), required=True)
    _one_of(flags, ("cold_start_latency", "warm_start_latency"), required=False)
    if flags["iterations"] > 2:
        raise UserError("speedtrap checks the first steps and one in the steady state. Leave --iterations out.")
    if flags["partition_id"] >= flags["total_partitions"]:
        raise UserError("--partition-id counts from 0, and must be below --total-partitions.")
    backend = flags["backend"] or (
        "export" if flags["export"] else "aot_inductor" if flags["export_aot_inductor"] else ""
    )
    usual = f"{'speedup' if test == 'performance' else test}_{backend}.csv" if backend else "inductor.csv"
    path = flags["output_directory"] / (flags["output"] or usual)
    return Output(path, test, bool(flags["only"]), flags["tag"], flags["warm_start_latency"])
