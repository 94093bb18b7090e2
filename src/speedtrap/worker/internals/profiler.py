"""The profiler's raw events."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from speedtrap.worker.internals.access import may_move, torch_module
from speedtrap.worker.internals.listeners import generated_modules
from speedtrap.worker.stepping import where_steps_run


def _profiled_events(step: Callable[[], object], **options: Any) -> list[Any]:
    with where_steps_run(torch.autograd.profiler.profile(use_kineto=True, **options)) as profile:
        step()
    return list(_raw_events(profile))


@may_move
def _raw_events(profile: Any) -> Any:
    # The public list credits memory to operations, which loses the order of allocations.
    return profile.kineto_results.events()


def peak_cpu_allocation(step: Callable[[], object]) -> int:
    """The most that torch's CPU allocator held during the step, beyond what it held before."""
    return _peak_of(_profiled_events(step, profile_memory=True))


@may_move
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
    # The profiler refuses a device that its build cannot trace.
    traceable = {"cuda", "xpu"} & {activity.name.lower() for activity in torch.profiler.supported_activities()}
    return _as_profiled(_profiled_events(step, use_device=device_type if device_type in traceable else None))


def events_of(public_profile: Any) -> list[ProfiledEvent]:
    return _as_profiled(_raw_events(public_profile.profiler))


@may_move
def _as_profiled(events: list[Any]) -> list[ProfiledEvent]:
    cpu = torch_module("autograd").DeviceType.CPU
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
            for definition in list(torch_module("_library.custom_ops").OPDEFS.values()):
                if (overload := definition._opoverload)._is_pyobj_dispatcher_enabled():
                    undo.callback(overload._enable_pyobj_dispatch, True)
                    overload._enable_pyobj_dispatch(False)
        yield
