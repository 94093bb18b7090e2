"""Runs inside a script: sees its compiled calls, and at the end of each step waits for the next order."""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import faulthandler
import functools
import hashlib
import math
import os
import pickle
import sys
import threading
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Client, Connection
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from speedtrap.core import workload
from speedtrap.core.cell import Outcome, Status
from speedtrap.core.jobs import Measure, Phase
from speedtrap.worker import devices, host, internals
from speedtrap.worker.compiler import configs
from speedtrap.worker.compiler.cuda_graphs import counting_cuda_graph
from speedtrap.worker.compiler.evidence import Evidence
from speedtrap.worker.phases import CellEnded, Phases, describe_error
from speedtrap.worker.script import messages, probes
from speedtrap.worker.script.calls import CallSite, RecordedCall, Shapes, shapes_of
from speedtrap.worker.script.messages import ScriptEnded, StepReport, TakeStep
from speedtrap.worker.script.replay import ScriptCheck
from speedtrap.worker.script.steps import StepFinder
from speedtrap.worker.stepping import AroundAStep
from speedtrap.worker.workload import inputs

# A script may train in eager for a while, to warm up or to compare.
_LONGEST_WITHOUT_COMPILING_S = 30
# In the command of the processes that compile Triton kernels. The others below a script are its loader's.
_COMPILE_POOL = "compile_worker"


def _clocks() -> tuple[float, float]:
    return host.own_cpu_seconds(), time.perf_counter()


def install() -> None:
    folder = Path(os.environ[messages.FOLDER_VARIABLE])
    _Hook(folder, pickle.loads((folder / messages.JOB).read_bytes()))


class _Mailbox:
    """Written to by code that Dynamo may trace. Setting an attribute neither breaks a graph nor adds a guard."""

    optimizer: torch.optim.Optimizer | None = None
    is_marked = False


class _Hook:
    def __init__(self, folder: Path, job: Measure) -> None:
        self._folder, self._job = folder, job
        self._outcome = Outcome(job.cell, Status.PASS)
        self._evidence = Evidence(self._outcome)
        self._compiles = configs.own_compiles(job.config)
        self._compiles.turn(on=True)
        self._compiles.backends.append(self)
        self._patches = contextlib.ExitStack()
        self._recordings = self._patches.enter_context(counting_cuda_graph("capture_end"))
        self._frames_compiled = internals.frame_counter()
        asked = job.entry.arguments.get("mode")
        self._finder = StepFinder(
            lambda: asked == "training" or (not asked and internals.has_made_an_optimizer()), asked == "inference"
        )
        self._has_compiled = False
        self._sites: dict[CallSite, None] = {}
        """Those that were called."""
        self._optimizers: dict[int, torch.optim.Optimizer] = {}
        self._connection: Connection | None = None
        self._device: devices.Device = devices.Cpu()
        self._thread = self._pid = 0
        self._is_watching, self._is_compiled, self._is_inside = True, True, False
        self._backward_may_compile = self._has_run_backward = False
        self._recompiles, self._is_recompiling, self._stalled_calls = 0, False, 0
        self._first_optimizer_step = math.inf
        self._failure: tuple[BaseException, Callable[[], Any]] | None = None
        """The error of the last compiled call, and how to make that call again."""
        self._step, self._step_start = StepReport(), 0.0
        self._step_cpu_start = self._pool_cpu_s = 0.0
        self._shapes: dict[bool, list[Shapes]] = {}
        """Of this step's calls, by whether they had gradients on."""
        self._probe: AroundAStep | None = None
        self._mailbox = _Mailbox()
        self._listen()

    def _listen(self) -> None:
        mailbox, is_compiling = self._mailbox, torch.compiler.is_compiling

        def after_optimizer(optimizer: torch.optim.Optimizer, *_: object) -> None:
            mailbox.optimizer = optimizer
            if not is_compiling() and not self._is_inside:
                self._read_mailbox()

        def at_mark() -> None:
            mailbox.is_marked = True
            if not is_compiling() and not self._is_inside:
                self._read_mailbox()

        register_optimizer_step_post_hook(internals.never_compiled(after_optimizer))
        workload.step_listeners.append(internals.never_compiled(at_mark))
        internals.never_compiled(workload.step)
        internals.wrap_compiled_functions(self._wrap)
        internals.wrap_backward(self._wrap_backward)
        internals.leave_out_graph_breaks_of_ddp()

    @property
    def _is_ours(self) -> bool:
        """Not in a loader's worker or thread, which may call compiled code of its own."""
        if self._thread:
            return self._is_watching and self._thread == threading.get_ident() and self._pid == os.getpid()
        return self._is_watching and not torch.utils.data.get_worker_info()

    @property
    def _mode(self) -> str:
        has_trained = self._optimizers or self._has_run_backward
        return str(self._job.entry.arguments.get("mode") or ("training" if has_trained else ""))

    def _activity(self) -> int:
        return self._frames_compiled() + self._recordings()

    def _wrap(self, function: Callable[..., Any], compiled: Callable[..., Any]) -> Callable[..., Any]:
        if not self._has_compiled:
            self._has_compiled = True
            (self._folder / messages.COMPILE_CALLED).touch()
            # The script may have named a cache of its own.
            internals.use_cache(self._job.cache_dir)
            internals.set_compiler_defaults(self._job.options.compiler_defaults)
            self._evidence.recorder.begin_compile(self._job)
            if options := configs.apply_options(self._job.config, devices.find(self._job.cell.device), {}):
                self._outcome.evidence["inductor_options"] = options
        site = CallSite(function, compiled, self._compiles.last_arguments)
        self._compiles.backends.append(site)

        def watched(*args: Any, **kwargs: Any) -> Any:
            # Inside another compiled call, Dynamo would take any function that we call for the script's.
            return compiled(*args, **kwargs) if self._is_inside else self._call(site, args, kwargs)

        return watched

    def _call(self, site: CallSite, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if internals.is_in_backward():
            return self._recompute(site, args, kwargs)
        if not self._is_ours or not (self._connection or self._connect()):
            return site.compiled(*args, **kwargs)
        self._sites[site] = None
        if self._finder.call_begins(site, site.name):
            self._end_step()
        shapes = shapes_of(args, kwargs)
        self._shapes.setdefault(torch.is_grad_enabled(), []).append(shapes)
        is_wanted = self._is_compiled and not self._probe and site.wants(shapes)
        recorded = self._record(site, args, kwargs) if is_wanted else None
        before, start, self._failure, self._is_inside = self._activity(), _clocks(), None, True
        try:
            output = site.compiled(*args, **kwargs)
        except Exception as error:
            self._failure = error, functools.partial(site.compiled, *args, **kwargs)
            self._stop_if_our_doing(error, site.name)
            raise
        finally:
            self._is_inside = False
        if has_compiled := self._is_compiled and self._activity() != before:
            recompiles, self._recompiles = self._recompiles, internals.counts().recompiles
            self._is_recompiling = self._recompiles > recompiles
            self._stall(start)
            self._stalled_calls += 1
            self._backward_may_compile |= torch.is_grad_enabled()
            # Nothing foretold this compile, so its inputs are taken as it has left them.
            recorded = recorded or self._record(site, args, kwargs)
        if recorded and site.keeps(recorded, has_compiled):
            recorded.after(output, self._spend)
        site.steps_optimizer |= self._mailbox.optimizer is not None
        self._read_mailbox()
        return output

    def _recompute(self, site: CallSite, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Under reentrant checkpointing only these calls have gradients. A GPU's come in autograd's own thread."""
        before, self._is_inside = self._activity(), True
        try:
            output = site.compiled(*args, **kwargs)
        finally:
            self._is_inside = False
        if self._is_watching and self._is_compiled and self._pid == os.getpid() and self._activity() != before:
            self._backward_may_compile = True
            if (recorded := self._record(site, args, kwargs)) and site.keeps(recorded, has_compiled=True):
                recorded.after(output, self._spend)
        return output

    def _record(self, site: CallSite, args: tuple[Any, ...], kwargs: dict[str, Any]) -> RecordedCall | None:
        start = time.perf_counter()
        recorded = None if self._job.warm_after else site.record(args, kwargs, self._device.torch_type)
        self._spend(time.perf_counter() - start)
        return recorded

    def _stop_if_our_doing(self, error: Exception, where: str) -> None:
        """We chose the config, the torch and the eager steps. Their failures must not reach the script's handlers."""
        if not self._is_compiled and self._device.is_out_of_memory(error):
            self._stop(Status.OOM, f"its eager side does not fit in memory: {describe_error(error)}")
        if internals.comes_from_the_compiler(error) and (failure := self._blame(error)):
            traceback.print_exception(error)
            self._stop(failure[0], f"{where}: {failure[1]}")

    def _wrap_backward(self, backward: Callable[..., Any]) -> Callable[..., Any]:
        def watched(*args: Any, **kwargs: Any) -> Any:
            self._has_run_backward = True
            if self._is_inside or not self._connection or not self._is_ours or internals.is_in_backward():
                return backward(*args, **kwargs)
            before, start = self._recordings(), _clocks()
            try:
                result = backward(*args, **kwargs)
            except Exception as error:
                self._stop_if_our_doing(error, "backward")
                raise
            if self._is_compiled and (self._backward_may_compile or self._recordings() != before):
                self._stall(start)
                self._backward_may_compile = False
            return result

        return watched

    def _spend(self, seconds: float) -> None:
        """Time of ours, which is no part of the step."""
        self._step_start += seconds

    def _stall(self, start: tuple[float, float]) -> None:
        self._device.synchronize()
        cpu_s, seconds = (now - then for now, then in zip(_clocks(), start, strict=True))
        # Too slow to read before every call, and it grows only while something compiles.
        pool_before, self._pool_cpu_s = self._pool_cpu_s, host.cpu_seconds_below(_COMPILE_POOL)
        self._step.stalled_cpu_s += cpu_s + max(self._pool_cpu_s - pool_before, 0)
        self._step.stalled_s += seconds
        self._step.recompile_s += seconds if self._is_recompiling else 0

    def _connect(self) -> bool:
        try:
            self._connection = Client((self._folder / messages.ADDRESS).read_text())
        except OSError:
            # Another process of the command is the one that is measured.
            self._is_watching = False
            return False
        self._thread, self._pid = threading.get_ident(), os.getpid()
        # This late, so that it runs before torch's own handlers take its operators away.
        atexit.register(self._script_ended)
        faulthandler.register(messages.STACK_SIGNAL, sys.__stderr__ or 2)
        is_ranked = torch.distributed.is_available() and torch.distributed.is_initialized()
        ranks = int(os.environ.get("LOCAL_WORLD_SIZE") or (torch.distributed.get_world_size() if is_ranked else 1))
        self._connection.send(messages.Hello(self._pid, ranks, sys.executable, torch.__file__))
        self._device = devices.find(self._job.cell.device)
        self._outcome.evidence["threads"] = torch.get_num_threads()
        self._step_cpu_start, self._step_start = time.process_time(), time.perf_counter()
        return True

    def _read_mailbox(self) -> None:
        mailbox = self._mailbox
        optimizer, is_marked, mailbox.optimizer, mailbox.is_marked = mailbox.optimizer, mailbox.is_marked, None, False
        if (optimizer is None and not is_marked) or not self._is_ours:
            return
        ends_step = is_marked and self._finder.marked()
        if optimizer is not None:
            # By its first parameter, since a script may make its optimizer anew for each step.
            key = id(next((group["params"][0] for group in optimizer.param_groups if group["params"]), optimizer))
            self._optimizers[key] = optimizer
            ends_step |= self._finder.optimizer_stepped(key, type(optimizer).__name__)
        if ends_step:
            self._end_step()
        elif not self._connection:
            self._first_optimizer_step = min(self._first_optimizer_step, time.monotonic())
            if time.monotonic() - self._first_optimizer_step > _LONGEST_WITHOUT_COMPILING_S and self._connect():
                reason = messages.never_compiled(self._has_compiled)
                self._stop(Status.NOT_COMPILED, f"in {_LONGEST_WITHOUT_COMPILING_S} s of steps, {reason}")

    def _finish_step(self) -> StepReport:
        self._device.synchronize()
        step = self._step
        step.seconds, step.definition = time.perf_counter() - self._step_start, self._finder.definition
        step.cpu_s = time.process_time() - self._step_cpu_start
        # An evaluation between two training steps does not make a step of another shape.
        calls = self._shapes.get(True) or self._shapes.get(False) or [()]
        step.size, step.shapes = sum(math.prod(shape) for call in calls for shape in call), inputs.text_of(calls[0])
        if step.stalled_s:
            self._evidence.count_step()
            step.stalled_share = self._stalled_calls / max(sum(map(len, self._shapes.values())), 1)
        if probe := self._probe:
            self._probe, step.probed = None, probes.result(probe)
        return step

    def _end_step(self) -> None:
        self._obey(self._finish_step())

    def _obey(self, report: StepReport | ScriptEnded) -> None:
        """Returns when the script is to go on."""
        assert self._connection
        try:
            self._connection.send(report)
            while isinstance(order := self._connection.recv(), messages.Conclude):
                self._connection.send(self._conclude(order))
        except (EOFError, OSError):
            # Nobody is measuring any more. An exception would run the script's handlers.
            os._exit(1)
        self._is_watching = isinstance(order, TakeStep)
        self._is_compiled = not self._is_watching or order.compiled
        self._compiles.turn(on=self._is_compiled)
        if self._is_watching and order.probe:
            self._probe = probes.start(order, self._job, self._device, self._compiles)
        self._step, self._shapes, self._backward_may_compile, self._stalled_calls = StepReport(), {}, False, 0
        self._step_cpu_start, self._step_start = time.process_time(), time.perf_counter()

    def _stop(self, status: Status, reason: str) -> NoReturn:
        self._obey(ScriptEnded(self._finish_step(), (status, reason), self._mode))
        os._exit(1)

    def _script_ended(self) -> None:
        if not self._connection or not self._is_watching or self._pid != os.getpid():
            return
        self._is_watching = False
        # The interpreter has shut its thread pools down by now.
        internals.set_inductor_options({"compile_threads": 1})
        self._obey(ScriptEnded(self._finish_step(), self._blame(getattr(sys, "last_value", None)), self._mode))

    def _blame(self, uncaught: BaseException | None) -> tuple[Status, str] | None:
        error, again = self._failure or (None, None)
        if not (error := uncaught or error):
            return None
        if self._device.is_out_of_memory(error):
            return Status.OOM, describe_error(error)
        is_compilers = internals.comes_from_the_compiler(error)
        if again and self._failure and self._failure[0] is error and self._is_compiled:
            self._compiles.turn(on=False)
            try:
                again()
                is_compilers = True
            except Exception as in_eager:
                # The script may have been expecting it.
                error, is_compilers = in_eager, False
        if is_compilers:
            return Status.COMPILE_ERROR, describe_error(error)
        return (Status.EAGER_ERROR, f"the script raised {describe_error(error)}") if uncaught else None

    def _conclude(self, order: messages.Conclude) -> messages.Conclusion:
        assert self._connection
        outcome, self._is_watching = self._outcome, False
        self._compiles.turn(on=False)
        phases = Phases(outcome, self._connection.send)
        outcome.cell = dataclasses.replace(outcome.cell, mode=self._mode or "inference")
        try:
            self._identify()
            if self._evidence.counts:
                outcome.evidence["cache_hits"] = self._evidence.counts.cache_hits
            if order.check:
                self._evidence.recorder.record_compile()
                self._evidence.recorder.record_kernels(order.kernels_s)
                self._check(phases)
            else:
                self._evidence.recorder.record_caches()
        except Exception as error:
            phases.fail(error, self._device)
        return messages.Conclusion(outcome)

    def _identify(self) -> None:
        """Neither its source nor its data's shapes: changes to the loop are what is being watched."""
        calls = [call for site in self._sites for group in site.groups.values() for call in group]
        weights = {id(weight): tuple(weight.shape) for call in calls for weight in call.module.parameters()}
        if calls:
            identity = repr((self._job.entry.version, sorted(weights.values())))
            self._outcome.workload_hash = hashlib.sha256(identity.encode()).hexdigest()[:16]
        self._outcome.evidence["compiled"] = ", ".join(dict.fromkeys(site.name for site in self._sites))[:1000]
        self._outcome.evidence["compile_arguments"] = "; ".join(dict.fromkeys(site.arguments for site in self._sites))
        used = {tensor.device.type for call in calls for tensor in inputs.named(call.inputs).values()}
        used |= {weight.device.type for call in calls for weight in call.module.parameters()}
        if used and self._device.torch_type not in used:
            raise workload.Unavailable(f"its compiled calls run on {min(used)}. Pass --device {min(used)}")

    def _check(self, phases: Phases) -> None:
        phases.enter(Phase.CHECK)
        # Also if no step ever compiled anything.
        self._evidence.count_step()
        self._evidence.record_graphs()
        fallback = self._evidence.fallback()
        optimizers, replays = list(self._optimizers.values()), bool(self._recordings())
        check = ScriptCheck(self._job, self._device, self._compiles, optimizers, self._outcome, phases, replays)
        ending: CellEnded | None = check.run(list(self._sites))
        if ending and ending.status is Status.WRONG:
            raise ending
        if ending := fallback or ending:
            raise ending
