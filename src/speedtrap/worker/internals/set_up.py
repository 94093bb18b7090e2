"""The compiler's settings, caches and processes, and its other entry points."""

from __future__ import annotations

import ast
import contextlib
import importlib
import operator
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from speedtrap.core.jobs import CompilerFault
from speedtrap.worker.internals.access import may_move, torch_module


def set_inductor_options(options: dict[str, Any]) -> None:
    """For the whole process, since Dynamo reads some of them, such as freezing, before Inductor is called."""
    torch_module("_inductor.config").patch(options).__enter__()


def inductor_option(name: str) -> Any:
    return operator.attrgetter(name)(torch_module("_inductor.config"))


@contextlib.contextmanager
def inductor_options(options: dict[str, Any]) -> Iterator[None]:
    """Those of the options that this torch has, for a while."""
    config = torch_module("_inductor.config")
    with config.patch({name: value for name, value in options.items() if hasattr(config, name)}):
        yield


@contextlib.contextmanager
def graph_caches_off() -> Iterator[None]:
    autograd = torch_module("_functorch.config").patch(enable_autograd_cache=False)
    with inductor_options({"fx_graph_cache": False}), autograd:
        yield


def use_cache(directory: str) -> None:
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = directory
    os.environ["TRITON_CACHE_DIR"] = f"{directory}/triton"


def import_compiler() -> None:
    """Pay for the imports and source hashes that a first compile would, without touching a device."""
    for name in ("_dynamo", "_inductor.compile_fx", "_inductor.codegen.triton", "_inductor.fx_passes.post_grad"):
        with contextlib.suppress(Exception):
            torch_module(name)
    with contextlib.suppress(Exception):
        torch_module("_inductor.codecache").torch_key()
    with contextlib.suppress(Exception):
        torch_module("_inductor.runtime.triton_compat").triton_key()
    with contextlib.suppress(Exception):
        # Where older releases get it.
        importlib.import_module("triton.compiler.compiler").triton_key()


@may_move
def start_compile_pool() -> Callable[[], None]:
    """Starts the processes that compile Triton kernels. Returns a function that waits until they are ready."""
    compiler = torch_module("_inductor.async_compile").AsyncCompile
    if torch_module("_inductor.config").compile_threads == 1:
        return lambda: None
    compiler.warm_pool()
    if hasattr(compiler, "use_process_pool"):
        ready = compiler.use_process_pool
    else:
        ready = compiler.process_pool().ready_future.done
    ready()

    def wait() -> None:
        deadline = time.monotonic() + 60
        while not ready() and time.monotonic() < deadline:
            time.sleep(0.02)

    return wait


@may_move
def compile_ahead_of_time(program: Any) -> Callable[..., Any]:
    inductor = torch_module("_inductor")
    loaded: Callable[..., Any] = inductor.aoti_load_package(inductor.aoti_compile_and_package(program))
    return loaded


@may_move
def compiler_defaults() -> dict[str, Any]:
    """Every setting of Dynamo, AOTAutograd and Inductor, by its dotted name."""
    settings = {}
    for part in ("dynamo", "functorch", "inductor"):
        config = torch_module(f"_{part}.config")
        for name in config._config:
            settings[f"{part}.{name}"] = config.__getattr__(name)
    return settings


def set_compiler_defaults(defaults: Iterable[tuple[str, str]]) -> None:
    for name, value in defaults:
        part, _, setting = name.partition(".")
        torch_module(f"_{part}.config").patch({setting: ast.literal_eval(value)}).__enter__()


@may_move
def changed_settings() -> dict[str, Any]:
    """Those of `compiler_defaults` that the process has set to something else."""
    changed: dict[str, Any] = {}
    for part in ("dynamo", "functorch", "inductor"):
        if config := sys.modules.get(f"torch._{part}.config"):
            defaults = vars(config).get("_default") or {
                name: entry.default
                for name, entry in config._config.items()
                if not (getattr(entry, "alias", None) or getattr(entry, "deprecated", False))
            }
            values = {name: config.__getattr__(name) for name in defaults}
            changed |= {f"{part}.{name}": value for name, value in values.items() if value != defaults[name]}
    return changed


def bisector_pass_names() -> dict[int, str]:
    """The names that the compiler bisector has noted in this process. Later releases note them in files."""
    with contextlib.suppress(ImportError):
        return getattr(torch_module("_inductor.compiler_bisector"), "call_counter_debug_info", {})
    return {}


def bisect_compiler(is_good: Callable[[bool], bool]) -> CompilerFault | None:
    """`is_good` is told whether a part of the backend is switched off. The search keeps its state in files."""
    try:
        bisector = torch_module("_inductor.compiler_bisector").CompilerBisector
    except (AttributeError, ImportError) as error:
        raise NotImplementedError(f"torch {torch.__version__} has none; it came with 2.6") from error
    found = bisector.do_bisect(lambda: is_good(bool(bisector.get_subsystem())))
    return (
        CompilerFault(found.backend, found.subsystem or "", found.bisect_number, found.debug_info or "")
        if found
        else None
    )
