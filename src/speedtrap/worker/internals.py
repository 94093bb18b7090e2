"""Every use of a private torch API. tests/worker/test_internals.py holds each against the supported versions."""

from __future__ import annotations

import collections
import contextlib
import functools
import importlib
import inspect
import itertools
import logging
import operator
import os
import re
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch

from speedtrap.core.jobs import CompilerFault
from speedtrap.core.secrets import without_secrets
from speedtrap.worker.stepping import where_steps_run

_P = ParamSpec("_P")
_T = TypeVar("_T")
_BRANCH_ON_DATA = "Data-dependent branching"


def _may_move(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """Turns the error of an API that has moved into the one that makes a metric read "not measured"."""

    @functools.wraps(function)
    def guarded(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        try:
            return function(*args, **kwargs)
        except (AttributeError, ImportError) as error:
            raise NotImplementedError(f"torch {torch.__version__} has moved a private API: {error}") from error

    return guarded


def _module(name: str) -> Any:
    return importlib.import_module(f"torch.{name}")


def _counters() -> dict[str, collections.Counter[str]]:
    counters: dict[str, collections.Counter[str]] = _module("_dynamo.utils").counters
    return counters


@dataclass(frozen=True)
class Counts:
    """Dynamo's counters since `reset_compiler`."""

    graphs: int = 0
    captured_calls: int = 0
    graph_breaks: collections.Counter[str] = field(default_factory=collections.Counter)
    cache_hits: int = 0
    cudagraph_skips: int = 0
    recompiles: int = 0

    def plus(self, other: Counts, minus: Counts) -> Counts:
        """A recompile meets the same graph breaks again, and they count once."""
        sums = {name: own + vars(other)[name] - vars(minus)[name] for name, own in vars(self).items()}
        sums["graph_breaks"] = self.graph_breaks | (other.graph_breaks - minus.graph_breaks)
        return Counts(**sums)


@_may_move
def counts() -> Counts:
    counters = _counters()
    breaks: collections.Counter[str] = collections.Counter()
    for message, count in (+counters["graph_break"]).items():
        breaks[break_reason(message)] += count
    # Dynamo's counter leaves out the commonest break of all.
    for cause in _module("_dynamo.utils").graph_break_reasons:
        if cause.reason.startswith("generic_jump"):
            breaks[_BRANCH_ON_DATA] += 1
    return Counts(
        graphs=counters["stats"]["unique_graphs"],
        captured_calls=counters["stats"]["calls_captured"],
        graph_breaks=breaks,
        cache_hits=counters["inductor"]["fxgraph_cache_hit"],
        cudagraph_skips=counters["inductor"]["cudagraph_skips"],
        recompiles=sum(count - 1 for count in _module("_dynamo.convert_frame").FRAME_COMPILE_COUNTER.values() if count),
    )


@_may_move
def leave_out_graph_breaks_of_ddp() -> None:
    """Those in the wrapper's own code, or in what it calls short of the model."""
    kind, home = _module("_dynamo.exc").Unsupported, str(torch.__path__[0])
    count, ddp = kind.add_to_stats, f"{home}/nn/parallel/"

    between = (f"{home}/", contextlib.__file__, functools.__file__)

    def count_apart(error: Any, category: str = "unimplemented") -> None:
        traced = [frame.filename for frame in reversed(error.real_stack or ())]
        running = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe(1)))
        files = itertools.chain(traced, running)
        innermost = next((file for file in files if file.startswith(ddp) or not file.startswith(between)), "")
        count(error, "of_ddp" if innermost.startswith(ddp) else category)

    kind.add_to_stats = count_apart


def has_folded_convolutions() -> bool:
    with contextlib.suppress(AttributeError, ImportError):
        return bool(_counters()["inductor"]["binary_folding"])
    return False


def reasons_for_skipping() -> list[str]:
    """Why Dynamo left whole functions to eager."""
    return [break_reason(message) for message in _counters()["unimplemented"]]


def break_reason(message: str) -> str:
    """The cause and its explanation, without the hints, links and addresses that differ between runs."""
    explanation = re.search(r"Explanation: (.+)", message)
    reason = message.strip().partition("\n")[0] + (f": {explanation[1]}" if explanation else "")
    return re.sub(r"0x[0-9a-f]+", "0x...", without_secrets(reason))[:300]


@_may_move
def frame_counter() -> Callable[[], int]:
    """Gives a count that grows whenever Dynamo tries to compile anything, and is quick to read."""
    counters = _counters()
    return lambda: counters["frames"]["total"] + counters["stats"]["unique_graphs"]


def reset_compiler() -> None:
    torch.compiler.reset()
    with contextlib.suppress(AttributeError, ImportError):
        _counters().clear()
        # With this on, a failed compile would be timed as eager and called a pass.
        _module("_dynamo.config").suppress_errors = False


class RecompileLimit:
    """Notices Dynamo giving up on a function, which it tells only its log, and that may be silenced."""

    def __init__(self) -> None:
        self.message = ""
        self.suppressed_error = ""
        """The name of a function that failed to compile, where a script has errors suppressed."""
        log = logging.getLogger("torch._dynamo.convert_frame")
        log.warning = functools.partial(self._listen, log.warning)  # type: ignore[method-assign]

    def _listen(self, warn: Callable[..., None], text: object, *arguments: object, **options: Any) -> None:
        if "WON'T CONVERT" in str(text) and not self.suppressed_error:
            self.suppressed_error = without_secrets(str(text)).partition("\n")[0].split()[2]
        if "hit config." in str(text) and not self.message:
            lines = without_secrets(str(text) % arguments).splitlines()[:3]
            # Without the guard's comments and the function's folder, which leaves room for the guard.
            short = (re.sub(r"\(/[^()]*/", "(", line).partition(" # ")[0].strip() for line in lines)
            self.message = ", ".join(short)[:400]
        warn(text, *arguments, **options)


@_may_move
def watch_graph_breaks() -> list[dict[str, Any]]:
    """Grows by the attributes of each error that Dynamo may break a graph for. The error itself would hold tensors."""
    kind, seen = _module("_dynamo.exc").Unsupported, []

    def create(subclass: Any, *arguments: object, **_: object) -> Any:
        error = BaseException.__new__(subclass, *arguments)
        seen.append(vars(error))
        return error

    kind.__new__ = staticmethod(create)
    return seen


class RawBreak(NamedTuple):
    message: str
    stack: list[traceback.FrameSummary]
    skips_function: bool


def graph_breaks_among(errors: list[dict[str, Any]]) -> list[RawBreak]:
    """Dynamo recovers from the others unseen. Only newer releases mark the errors for which they skip a function."""
    return [
        RawBreak(error["msg"], list(error["real_stack"]), bool(error.get("skip_frame")))
        for error in errors
        if error.get("real_stack")
        and error.get("category") != "of_ddp"
        and (error.get("logged") or error.get("category") == "graph_break")
    ]


@_may_move
def branches_on_data() -> list[RawBreak]:
    """Older releases raise no error for them."""
    causes = _module("_dynamo.utils").graph_break_reasons
    jumps = (cause for cause in causes if cause.reason.startswith("generic_jump"))
    return [RawBreak(_BRANCH_ON_DATA, jump.user_stack, False) for jump in jumps]


@_may_move
def watch_recompiles() -> list[tuple[traceback.FrameSummary, str]]:
    """Grows by each recompiled function, with the guard that failed for the code that it ran last."""
    frames, seen = _module("_dynamo.convert_frame"), []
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


@_may_move
def watch_compile_events() -> Callable[[], list[CompileEvent]]:
    """The events of the compiler's own timeline, which it makes whether or not a trace is kept."""
    logger = _module("_dynamo.utils").ChromiumEventLogger
    seen: list[tuple[str, str, float, int, str]] = []

    def watch(kind: str, method: str) -> None:
        log = getattr(logger, method)

        # It calls no Python of ours, which Dynamo would try to compile.
        def watched(self: Any, event_name: str, *arguments: Any, **options: Any) -> Any:
            facts = options.get("metadata") or (arguments[1] if len(arguments) > 1 else None)
            reason = facts.get("cache_bypass_reason") if isinstance(facts, dict) else ""
            seen.append((kind, event_name, time.perf_counter(), threading.get_ident(), str(reason or "")))
            return log(self, event_name, *arguments, **options)

        setattr(logger, method, never_compiled(watched))

    for kind, method in (("start", "log_event_start"), ("end", "log_event_end"), ("instant", "log_instant_event")):
        watch(kind, method)
    return lambda: list(map(CompileEvent._make, seen))


@_may_move
def generated_modules() -> list[Any]:
    """All that Inductor has loaded in this process. Asking does not import it."""
    if not (codecache := sys.modules.get("torch._inductor.codecache")):
        return []
    cache = codecache.PyCodeCache
    return list(dict.fromkeys(cache.modules if hasattr(cache, "modules") else cache.cache.values()))


def graph_source(module: Any) -> str:
    """Empty for a module that is one kernel, or a candidate in autotuning."""
    source = Path(module.__file__).read_text("utf-8") if hasattr(module, "call") else ""
    return source if "# AOT ID: ['" in source else ""


@_may_move
def keep_structured_trace(folder: Path) -> None:
    """As TORCH_TRACE does, which torch has read already."""
    logs = _module("_logging._internal")
    handler = logs.LazyTraceHandler(str(folder))
    handler.setFormatter(logs.TorchLogsFormatter(trace=True))
    logs.trace_log.addHandler(handler)


@dataclass(frozen=True)
class CompileCall:
    """One call of `torch.compile`, before it is given its function."""

    proceed: Callable[[], Any]
    """Gives the decorator that it would have made."""
    backend: object
    arguments: str
    """In words that are the same in every process."""
    dynamic: bool | None
    is_disabled: bool
    is_operators: bool
    """It comes from one of torch's higher-order operators, which need Dynamo to run at all."""


def _compile_arguments(backend: Any, options: dict[str, Any]) -> str:
    name = getattr(backend, "compiler_name", None) or getattr(backend, "__name__", backend)
    # Inductor's wrapper holds its mode as options.
    given = {"backend": name, "fullgraph": options.get("nopython") or None, "dynamic": options.get("dynamic")}
    given |= {**getattr(backend, "config", {}), **getattr(backend, "kwargs", {})}
    text = " ".join(f"{key}={value}" for key, value in given.items() if value is not None)
    return re.sub(r" at 0x[0-9a-f]+", "", without_secrets(text))[:300]


@_may_move
def intercept_compiles(intercept: Callable[[CompileCall], Any]) -> None:
    """Below `torch.compile`, so that decorators, `Module.compile` and names imported earlier all come through."""
    dynamo = _module("_dynamo")
    optimize = dynamo.optimize

    def intercepted(backend: Any = "inductor", **options: Any) -> Any:
        callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe(1)))
        caller = next((name for name in callers if name != "torch"), "")
        return intercept(
            CompileCall(
                lambda: optimize(backend, **options),
                getattr(backend, "compiler_fn", backend),
                _compile_arguments(backend, options),
                options.get("dynamic"),
                bool(options.get("disable")),
                caller.startswith(("torch._higher_order_ops", "torch.nn.attention")) and options.get("nopython", False),
            )
        )

    dynamo.optimize = intercepted


class CompileSwitch:
    """Makes chosen compiled functions run in eager. torch's own stance would switch off its operators too."""

    @_may_move
    def __init__(self) -> None:
        self._frames = _module("_dynamo.eval_frame")
        self.refusals = 0
        name = "_callback_from_stance" if hasattr(self._frames, "_callback_from_stance") else "_maybe_set_eval_frame"
        install = getattr(self._frames, name)

        def gate(callback: Any) -> Any:
            is_attached = hasattr(callback, "is_speedtrap_switched")
            self.refusals += is_attached
            return install(None if is_attached else callback)

        # Without the second, fullgraph=True raises because nothing was compiled.
        off = {name: gate, "set_fullgraph_compiled_frame_count": lambda _: 0}
        self._off = {name: function for name, function in off.items() if hasattr(self._frames, name)}
        self._on = {name: getattr(self._frames, name) for name in self._off}
        self._is_on = True

    def attach(self, decorator: Any) -> Any:
        if callback := getattr(decorator, "callback", None):
            callback.is_speedtrap_switched = True
        return decorator

    def turn(self, on: bool) -> bool:
        """Returns whether it was on. While it is, nothing of ours is in a compiled call's way."""
        was_on, self._is_on = self._is_on, on
        vars(self._frames).update(self._on if on else self._off)
        return was_on


@_may_move
def never_compiled(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """Dynamo leaves its frames alone, and still traces through it, so that it breaks no graph."""
    _module("_dynamo.eval_frame").skip_code(function.__code__)
    return function


Wrap = Callable[[Callable[..., Any], Callable[..., Any]], Callable[..., Any]]


@_may_move
def wrap_compiled_functions(wrap: Wrap) -> None:
    """`wrap` gets each function that `CompileSwitch` switches, as it was and as it is compiled."""
    context = _module("_dynamo.eval_frame")._TorchDynamoContext
    decorate = context.__call__

    def decorate_and_wrap(self: Any, function: Any) -> Any:
        compiled = decorate(self, function)
        # A module comes here again, with its forward.
        if not inspect.isfunction(compiled) or not hasattr(self.callback, "is_speedtrap_switched"):
            return compiled
        original = _module("_dynamo.eval_frame").innermost_fn(function)
        # With the attributes by which Dynamo sees through its own wrappers.
        wrapper: Any = functools.wraps(compiled)(never_compiled(wrap(original, compiled)))
        wrapper._torchdynamo_wrapper_id = id(wrapper)
        return wrapper

    context.__call__ = decorate_and_wrap


@_may_move
def wrap_backward(wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    autograd = _module("autograd")
    autograd._engine_run_backward = never_compiled(wrap(autograd._engine_run_backward))


def is_in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def has_made_an_optimizer() -> bool:
    """The first of each class marks that class's `step`."""
    kinds = [torch.optim.Optimizer]
    for kind in kinds:
        kinds += kind.__subclasses__()
    return any(hasattr(kind.step, "hooked") for kind in kinds)


def comes_from_the_compiler(error: BaseException) -> bool:
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__))
    is_raised_in_it = any("/torch/_inductor/" in file or "/_aot_autograd/" in file for file in files)
    return is_raised_in_it or type(error).__module__.startswith(("torch._dynamo", "torch._inductor"))


def version_of(tensor: torch.Tensor) -> int:
    """Grows with each write."""
    return tensor._version


def uncompiled(model: Callable[..., Any]) -> Callable[..., Any]:
    """The module inside a compiled one."""
    return getattr(model, "_orig_mod", model)


def has_static_address(tensor: torch.Tensor) -> bool:
    return bool(getattr(tensor, "_dynamo_static_input_type", None))


def base_of(view: torch.Tensor) -> torch.Tensor | None:
    return getattr(view, "_base", None)


@_may_move
def packed_memory(tensor: torch.Tensor) -> tuple[int, int]:
    """The address and the size of a oneDNN tensor's buffer."""
    return torch.ops.mkldnn.data_ptr(tensor), torch.ops.mkldnn._nbytes(tensor)


def set_inductor_options(options: dict[str, Any]) -> None:
    """For the whole process, since Dynamo reads some of them, such as freezing, before Inductor is called."""
    _module("_inductor.config").patch(options).__enter__()


def inductor_option(name: str) -> Any:
    return operator.attrgetter(name)(_module("_inductor.config"))


@contextlib.contextmanager
def inductor_options(options: dict[str, Any]) -> Iterator[None]:
    """Those of the options that this torch has, for a while."""
    config = _module("_inductor.config")
    with config.patch({name: value for name, value in options.items() if hasattr(config, name)}):
        yield


@contextlib.contextmanager
def graph_caches_off() -> Iterator[None]:
    autograd = _module("_functorch.config").patch(enable_autograd_cache=False)
    with inductor_options({"fx_graph_cache": False}), autograd:
        yield


def use_cache(directory: str) -> None:
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = directory
    os.environ["TRITON_CACHE_DIR"] = f"{directory}/triton"


def import_compiler() -> None:
    """Pay for the imports and source hashes that a first compile would, without touching a device."""
    for name in ("_dynamo", "_inductor.compile_fx", "_inductor.codegen.triton", "_inductor.fx_passes.post_grad"):
        with contextlib.suppress(Exception):
            _module(name)
    with contextlib.suppress(Exception):
        _module("_inductor.codecache").torch_key()
    with contextlib.suppress(Exception):
        _module("_inductor.runtime.triton_compat").triton_key()


@_may_move
def start_compile_pool() -> Callable[[], None]:
    """Starts the processes that compile Triton kernels. Returns a function that waits until they are ready."""
    compiler = _module("_inductor.async_compile").AsyncCompile
    if _module("_inductor.config").compile_threads == 1:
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


@_may_move
def mark_dynamic(tensor: torch.Tensor, dimension: int) -> None:
    _module("_dynamo").maybe_mark_dynamic(tensor, dimension)


@_may_move
def compile_ahead_of_time(program: Any) -> Callable[..., Any]:
    inductor = _module("_inductor")
    loaded: Callable[..., Any] = inductor.aoti_load_package(inductor.aoti_compile_and_package(program))
    return loaded


def _profiled_events(step: Callable[[], object], **options: Any) -> list[Any]:
    with where_steps_run(torch.autograd.profiler.profile(use_kineto=True, **options)) as profile:
        step()
    return list(_raw_events(profile))


@_may_move
def _raw_events(profile: Any) -> Any:
    # The public list credits memory to operations, which loses the order of allocations.
    return profile.kineto_results.events()


def peak_cpu_allocation(step: Callable[[], object]) -> int:
    """The most that torch's CPU allocator held during the step, beyond what it held before."""
    return _peak_of(_profiled_events(step, profile_memory=True))


@_may_move
def _peak_of(events: list[Any]) -> int:
    on_cpu = [event for event in events if event.name() == "[memory]" and event.device_type().name == "CPU"]
    on_cpu.sort(key=lambda event: event.start_ns())
    return int(max(itertools.accumulate((event.nbytes() for event in on_cpu), initial=0)))


class ProfiledEvent(NamedTuple):
    name: str
    on_cpu: bool
    thread: int
    start_ns: int
    duration_ns: int


def profile(step: Callable[[], object], device_type: str) -> list[ProfiledEvent]:
    """Much quicker than the profiler's public list, which builds a tree."""
    return _as_profiled(_profiled_events(step, use_device=device_type if device_type in ("cuda", "xpu") else None))


def events_of(public_profile: Any) -> list[ProfiledEvent]:
    return _as_profiled(_raw_events(public_profile.profiler))


@_may_move
def _as_profiled(events: list[Any]) -> list[ProfiledEvent]:
    cpu = _module("autograd").DeviceType.CPU
    return [
        ProfiledEvent(event.name(), on_cpu, event.start_thread_id(), event.start_ns(), event.duration_ns())
        for event in events
        # A device's timeline repeats the named regions around its kernels.
        if (on_cpu := event.device_type() == cpu) or not getattr(event, "is_user_annotation", bool)()
    ]


@contextlib.contextmanager
def naming_cpu_kernels() -> Iterator[None]:
    """Shows Inductor's C++ kernels and custom operators to the profiler. Inductor's option would compile other code."""
    # The public one takes longer than a small kernel does.
    region = getattr(torch._C._profiler, "_RecordFunctionFast", torch.profiler.record_function)

    def named(name: str, kernel: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            with region(name):
                return kernel(*arguments)

        return call

    with contextlib.ExitStack() as undo:
        with contextlib.suppress(NotImplementedError):
            for module in generated_modules():
                for name, kernel in list(vars(module).items()):
                    if name.startswith("cpp_") and callable(kernel):
                        undo.callback(setattr, module, name, kernel)
                        setattr(module, name, named(name, kernel))
        # Newer releases call a custom operator by a shortcut that the profiler does not see.
        with contextlib.suppress(AttributeError, ImportError):
            for definition in list(_module("_library.custom_ops").OPDEFS.values()):
                if (overload := definition._opoverload)._is_pyobj_dispatcher_enabled():
                    undo.callback(overload._enable_pyobj_dispatch, True)
                    overload._enable_pyobj_dispatch(False)
        yield


@_may_move
def compiler_defaults() -> dict[str, Any]:
    """Every setting of Dynamo, AOTAutograd and Inductor, by its dotted name."""
    settings = {}
    for part in ("dynamo", "functorch", "inductor"):
        config = _module(f"_{part}.config")
        for name in config._config:
            settings[f"{part}.{name}"] = config.__getattr__(name)
    return settings


@_may_move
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
        return getattr(_module("_inductor.compiler_bisector"), "call_counter_debug_info", {})
    return {}


def bisect_compiler(is_good: Callable[[bool], bool]) -> CompilerFault | None:
    """`is_good` is told whether a part of the backend is switched off. The search keeps its state in files."""
    try:
        bisector = _module("_inductor.compiler_bisector").CompilerBisector
    except (AttributeError, ImportError) as error:
        raise NotImplementedError(f"torch {torch.__version__} has none; it came with 2.6") from error
    found = bisector.do_bisect(lambda: is_good(bool(bisector.get_subsystem())))
    return (
        CompilerFault(found.backend, found.subsystem or "", found.bisect_number, found.debug_info or "")
        if found
        else None
    )
