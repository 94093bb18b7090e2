"""Listens to a compile: its graph breaks, failed guards, timeline and generated code."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from speedtrap.worker.internals.access import may_move, never_compiled, torch_module
from speedtrap.worker.internals.counters import BRANCH_ON_DATA, count_breaks_in_loops

_WHOLE_COMPILES = ("dynamo", "entire_frame_compile", "entire_backward_compile", "compile_fx.<locals>.bw_compiler")


@may_move
def watch_graph_breaks() -> list[dict[str, Any]]:
    """Grows by the attributes of each error that Dynamo may break a graph for. The error itself would hold tensors."""
    kind, seen = torch_module("_dynamo.exc").Unsupported, []

    def create(subclass: Any, *arguments: object, **_: object) -> Any:
        error = BaseException.__new__(subclass, *arguments)
        seen.append(vars(error))
        return error

    kind.__new__ = staticmethod(create)
    skipped = {"skip_frame": True, "logged": True}
    count_breaks_in_loops(lambda message, stack: seen.append(skipped | {"msg": message, "real_stack": stack}))
    return seen


class RawBreak(NamedTuple):
    message: str
    stack: list[traceback.FrameSummary]
    skips_function: bool


def graph_breaks_among(errors: list[dict[str, Any]]) -> list[RawBreak]:
    """Dynamo recovers from the others unseen."""
    return [
        RawBreak(error["msg"], list(error["real_stack"]), bool(error.get("skip_frame")))
        for error in errors
        if error.get("real_stack")
        and error.get("category") != "of_ddp"
        and (error.get("logged") or error.get("category") == "graph_break")
    ]


@may_move
def branches_on_data() -> list[RawBreak]:
    """Older releases raise no error for them."""
    causes = torch_module("_dynamo.utils").graph_break_reasons
    jumps = (cause for cause in causes if cause.reason.startswith("generic_jump"))
    return [RawBreak(BRANCH_ON_DATA, jump.user_stack, False) for jump in jumps]


@may_move
def watch_recompiles() -> list[tuple[traceback.FrameSummary, str]]:
    """Grows by each recompiled function, with the guard that failed for the code that it ran last."""
    frames, seen = torch_module("_dynamo.convert_frame"), []
    name = "get_and_maybe_log_recompilation_reason"
    name += "" if hasattr(frames, name) else "s"
    explain = getattr(frames, name)

    def watched(entries: Any, frame: Any, *arguments: Any, **options: Any) -> Any:
        code, reasons = frame.f_code, explain(entries, frame, *arguments, **options)
        function = traceback.FrameSummary(code.co_filename, code.co_firstlineno, code.co_name, lookup_line=False)
        seen.append((function, str(reasons[0]) if reasons else ""))
        return reasons

    setattr(frames, name, watched)
    return seen


class CompileEvent(NamedTuple):
    kind: str
    """`start`, `end` or `instant`."""
    name: str
    seconds: float
    thread: int
    bypass_reason: str


def _on_compile_event(listener: Callable[[tuple[str, str, float, int, str]], object]) -> None:
    """The events of the compiler's own timeline, which it makes whether or not a trace is kept.

    Dynamo would try to compile a listener that is plain Python.
    """
    logger = torch_module("_dynamo.utils").ChromiumEventLogger

    def watch(kind: str, method: str) -> None:
        log = getattr(logger, method)

        def watched(self: Any, event_name: str, *arguments: Any, **options: Any) -> Any:
            facts = options.get("metadata") or (arguments[1] if len(arguments) > 1 else None)
            reason = facts.get("cache_bypass_reason") if isinstance(facts, dict) else ""
            listener((kind, event_name, time.perf_counter(), threading.get_ident(), str(reason or "")))
            return log(self, event_name, *arguments, **options)

        setattr(logger, method, never_compiled(watched))

    for kind, method in (("start", "log_event_start"), ("end", "log_event_end"), ("instant", "log_instant_event")):
        watch(kind, method)


@may_move
def watch_compile_events() -> Callable[[], list[CompileEvent]]:
    seen: list[tuple[str, str, float, int, str]] = []
    _on_compile_event(seen.append)
    return lambda: list(map(CompileEvent._make, seen))


@may_move
def around_compiles(start: Callable[[], None], end: Callable[[], None]) -> None:
    """Of a frame, and of a backward graph at its first use. They may nest."""
    actions = {(kind, name): action for kind, action in (("start", start), ("end", end)) for name in _WHOLE_COMPILES}

    def listener(event: tuple[str, str, float, int, str]) -> None:
        if action := actions.get(event[:2]):
            action()

    _on_compile_event(torch_module("_dynamo").disable(listener))


@may_move
def around_autotuning(manager: Callable[[], contextlib.AbstractContextManager[None]]) -> None:
    """Each time that Inductor times a kernel in order to choose one. These may nest."""
    benchmarker = torch_module("_inductor.runtime.benchmarking").benchmarker

    def wrap(method: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*arguments: Any, **options: Any) -> Any:
            with manager():
                return method(*arguments, **options)

        return timed

    for name in ("benchmark", "benchmark_cpu", "benchmark_gpu", "benchmark_gpu_with_cuda_graph"):
        if hasattr(benchmarker, name):
            setattr(benchmarker, name, wrap(getattr(benchmarker, name)))


@may_move
def generated_modules() -> list[Any]:
    """All that Inductor has loaded in this process. Asking does not import it."""
    if not (codecache := sys.modules.get("torch._inductor.codecache")):
        return []
    cache = codecache.PyCodeCache
    return list(dict.fromkeys(cache.modules if hasattr(cache, "modules") else cache.cache.values()))


def graph_source(module: Any) -> str:
    """Empty for a module that is one kernel, or a candidate in autotuning."""
    source = Path(module.__file__).read_text("utf-8") if hasattr(module, "call") else ""
    return source if "# AOT ID: ['" in source or "\ncpp_wrapper_src = " in source else ""


@may_move
def watch_ahead_of_time_code() -> list[str]:
    """Grows by the C++ of each program that AOTInductor compiles: its wrapper, and later also its kernels apart."""
    compiler, seen = torch_module("_inductor.codecache").AotCodeCompiler, []
    compile_ = compiler.compile

    def watched(graph: Any, *arguments: Any, **options: Any) -> Any:
        seen.append("\n".join(code for code in arguments[:2] if isinstance(code, str)))
        return compile_(graph, *arguments, **options)

    compiler.compile = staticmethod(watched)
    return seen


@may_move
def keep_structured_trace(folder: Path) -> None:
    """As TORCH_TRACE does, which torch has read already."""
    logs = torch_module("_logging._internal")
    handler = logs.LazyTraceHandler(str(folder))
    handler.setFormatter(logs.TorchLogsFormatter(trace=True))
    logs.trace_log.addHandler(handler)
