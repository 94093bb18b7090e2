"""Warms the toolchain by compiling one operation, so that a cold compile costs the same first or last."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import shutil
import tempfile
import traceback
from collections.abc import Callable
from pathlib import Path

import torch

from speedtrap.core.config import BUILT_IN_CONFIGS, Config
from speedtrap.core.workload import Inputs
from speedtrap.worker import devices, internals
from speedtrap.worker.compiler import configs

_DEFAULT = BUILT_IN_CONFIGS["default"]
_WITHOUT_INDUCTOR = dataclasses.replace(_DEFAULT, backend="aot_eager")
_warmed_for_children = False


def _saved_cache() -> Path:
    return Path(os.environ["SPEEDTRAP_TOOLCHAIN_DIR"], f"{torch.__version__}-{torch.version.git_version[:12]}")


@functools.cache
def _working_cache() -> str:
    """A copy, since a kill can leave half a binary, which Inductor would take for a processor without vectors."""
    folder = tempfile.mkdtemp(dir=os.environ["SPEEDTRAP_SCRATCH_DIR"])
    with contextlib.suppress(OSError):
        shutil.copytree(_saved_cache(), folder, dirs_exist_ok=True)
    return folder


def _save_cache() -> None:
    if not (saved := _saved_cache()).exists():
        # Losing to another run, or a home that cannot be written, only costs the next run some seconds.
        with contextlib.suppress(OSError):
            saved.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=saved.parent) as holder:
                Path(shutil.copytree(_working_cache(), Path(holder, "draft"))).rename(saved)


def _operation(x: torch.Tensor) -> torch.Tensor:
    return torch.sin(x) * 0.1337


def _compile_one_operation(config: Config, device_type: str, training: bool) -> None:
    """The probes and binaries stay in a cache of their own; tracing and code generation happen each time."""
    internals.use_cache(_working_cache())
    example = torch.ones(64, device=device_type, requires_grad=training)
    try:
        with internals.graph_caches_off(), torch.set_grad_enabled(training):
            if config.method == "compile":
                result = torch.compile(_operation, **configs.compile_arguments(config))(example)
            else:
                result = configs.export(config, _operation, Inputs(example))(example)
            if training:
                result.sum().backward()
    finally:
        internals.reset_compiler()


def warm_for_children(device_name: str, needs_inductor: bool) -> str:
    """Do what a forked child can inherit. Returns the error if Inductor cannot compile for the CPU at all."""
    global _warmed_for_children
    if needs_inductor or device_name != "cpu":
        internals.import_compiler()
    _working_cache()
    if device_name != "cpu":
        return ""
    try:
        # With 64 elements and one compile thread, neither OpenMP nor Inductor starts a thread that a fork would lose.
        with internals.inductor_options({"compile_threads": 1}):
            _compile_one_operation(_DEFAULT if needs_inductor else _WITHOUT_INDUCTOR, "cpu", training=False)
    except Exception as error:
        traceback.print_exc()
        return str(error).strip().partition("\n\n")[0][:500]
    _warmed_for_children = True
    if needs_inductor:
        _save_cache()
    return ""


def probe_device(device_name: str) -> int:
    """An exit code: whether a forked child can use the device, after all that its parent imported."""
    if device_name != "cpu":
        torch.ones(1, device=devices.find(device_name).torch_type).item()
    return 0


def start(config: Config, device: devices.Device) -> Callable[[], None]:
    """Start what can warm up while the workload loads. Returns a function that waits for it."""
    if device.torch_type == "cuda" and config.uses_inductor:
        with contextlib.suppress(NotImplementedError):
            return internals.start_compile_pool()
    return lambda: None


def warm(config: Config, device: devices.Device, training: bool) -> None:
    """Do the rest, for one cell."""
    built_in = config.backend in ("inductor", "eager", "aot_eager")
    same_toolchain = config.method == "compile" and not (config.options or config.mode or training)
    if _warmed_for_children and (same_toolchain or not built_in):
        return
    # Another's backend may not be registered yet, and must see no graph but the workload's.
    stand_in = config if built_in else _WITHOUT_INDUCTOR
    try:
        with internals.inductor_options({"triton.cudagraphs": False}):
            mode = configs.without_cuda_graphs(stand_in.mode)
            _compile_one_operation(dataclasses.replace(stand_in, mode=mode), device.torch_type, training)
    except Exception:
        # The workload will meet the same error, and report it.
        traceback.print_exc()
