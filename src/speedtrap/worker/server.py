"""The worker: imports torch once, then forks a child for each job."""

from __future__ import annotations

import contextlib
import faulthandler
import functools
import gc
import importlib
import multiprocessing
import os
import pickle
import pkgutil
import signal
import socket
import sys
import tempfile
import traceback
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from speedtrap.core import jobs
from speedtrap.core.environment import NO_GPUS
from speedtrap.core.errors import UserError
from speedtrap.core.workload import Unavailable
from speedtrap.worker import host, pauses

OLDEST_TORCH = (2, 5)
_PROBE_TIMEOUT_S = 60


def main(descriptor: str) -> None:
    """Forked jobs run side by side. A job's answer goes to a file, where it outlasts a crash."""
    os.set_inheritable(int(descriptor), False)
    runner = Connection(int(descriptor))
    # Imports make millions of objects that all survive, so collecting during them is wasted time.
    gc.disable()
    with contextlib.suppress(Exception):  # The first job meets the same error, and reports it.
        import torch  # noqa: F401
    keepers: list[int] = []
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            request: jobs.Request = pickle.loads(runner.recv_bytes())
            with _channel_from(runner) as channel:
                # Frozen objects are never visited by a child's collector, so their pages stay shared.
                gc.freeze()
                if request.fork:
                    keepers = [pid for pid in keepers if not os.waitpid(pid, os.WNOHANG)[0]]
                    keepers.append(_fork(functools.partial(_keep, request, channel, runner)))
                else:
                    _send(channel, jobs.Exited(_serve(request, channel)))
    os._exit(0)


def _channel_from(runner: Connection) -> Connection:
    """Not by `multiprocessing`, whose way of passing it differs between Pythons."""
    with socket.socket(fileno=os.dup(runner.fileno())) as carrier:
        _, descriptors, _, _ = socket.recv_fds(carrier, 1, 1)
    if not descriptors:
        raise EOFError
    os.set_inheritable(descriptors[0], False)
    return Connection(descriptors[0])


def _send(channel: Connection, message: object) -> None:
    channel.send_bytes(pickle.dumps(message, jobs.PICKLE_PROTOCOL))


def _keep(request: jobs.Request, channel: Connection, inherited: Connection) -> int:
    """Stands above one job until the runner ends it, so that all which the job starts is known to be the job's."""
    inherited.close()
    host.adopt_orphans()
    _send(channel, jobs.Started(os.getpid()))
    _send(channel, jobs.Exited(_in_child(functools.partial(_serve, request, channel))))
    signal.pause()
    return 0


def _fork(work: Callable[[], int]) -> int:
    with warnings.catch_warnings():
        # NumPy's BLAS threads make Python warn about fork, though they handle it.
        warnings.simplefilter("ignore", DeprecationWarning)
        pid = os.fork()
    if pid == 0:
        code = 1
        try:
            # A workload that signals its process group must not reach the worker.
            os.setsid()
            code = work()
        finally:
            os._exit(code)
    return pid


def _in_child(work: Callable[[], int]) -> int:
    return os.waitstatus_to_exitcode(os.waitpid(_fork(work), 0)[1])


def _serve(request: jobs.Request, channel: Connection) -> int:
    with Path(request.log_path).open("ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    faulthandler.enable(sys.__stderr__ or 2)
    # The runner sends this before it ends a job that hangs, so that the log says where.
    faulthandler.register(signal.SIGUSR1, sys.__stderr__ or 2)

    def answer(value: object) -> None:
        draft = Path(request.answer_path + ".draft")
        draft.write_bytes(pickle.dumps(value, jobs.PICKLE_PROTOCOL))
        draft.replace(request.answer_path)

    def ask(question: jobs.Ask | jobs.Expect) -> Any:
        _send(channel, question)
        return None if isinstance(question, jobs.Expect) else pickle.loads(channel.recv_bytes())

    pauses.follow(request.pauses_path)
    try:
        _require_torch()
        _do(request.job, answer, ask)
    except (UserError, Unavailable) as error:
        answer(jobs.Refusal(str(error)))
    except SystemExit as error:
        return error.code if isinstance(error.code, int) else int(error.code is not None)
    except BaseException:
        traceback.print_exc()
        return 1
    return 0


def _require_torch() -> None:
    try:
        import torch
    except Exception as error:
        raise UserError(
            f"torch does not import in {sys.executable} ({error}). "
            "Install it there with `pip install torch`, or pass --python for an environment that has it."
        ) from error
    if tuple(map(int, torch.__version__.split(".")[:2])) < OLDEST_TORCH:
        raise UserError(f"{sys.executable} has torch {torch.__version__}, and speedtrap needs 2.5 or newer.")


def _do(job: jobs.Job, answer: Callable[[object], None], ask: Callable[[jobs.Ask | jobs.Expect], Any]) -> None:
    if isinstance(job, jobs.Prepare):
        answer(_prepare(job))
    elif isinstance(job, jobs.Describe):
        from speedtrap.worker.environment import describe

        answer(describe(job.device, job.index))
    elif isinstance(job, jobs.Discover):
        from speedtrap.worker.workload.loading import workload_names

        answer(workload_names(Path(job.path)))
    elif isinstance(job, jobs.ListBackends):
        from speedtrap.worker.workload.loading import backend_names

        answer(backend_names(job.paths))
    elif isinstance(job, jobs.CheckSetup):
        for function in job.functions:
            pkgutil.resolve_name(function)()
        answer(True)
    elif isinstance(job, jobs.ListDefaults):
        from speedtrap.worker.environment import compiler_defaults

        answer(compiler_defaults())
    elif isinstance(job, jobs.ListModules):
        from speedtrap.worker.environment import modules_by_package

        answer(modules_by_package())
    elif isinstance(job, jobs.BisectCompiler):
        from speedtrap.worker.compiler.bisector import find_fault
        from speedtrap.worker.measure import measure

        _settle_in(job.measure)
        answer(find_fault(job.measure, functools.partial(measure, ask=ask), _in_child))
    else:
        from speedtrap.worker.measure import measure

        _settle_in(job)
        if job.graphs_dir:
            from speedtrap.worker.reproduce.recording import record_graphs

            record_graphs(job.graphs_dir, job.cell.device)
        measure(job, answer, ask)


def _settle_in(job: jobs.Measure) -> None:
    gc.enable()
    # A child ends without tidying up, so what it and the compiler leave must lie where the runner will remove it.
    tempfile.tempdir = job.temporary_dir
    # A script keeps its own, where Inductor has the precompiled headers that a plain run would find.
    if not job.entry.command:
        os.environ["TMPDIR"] = job.temporary_dir
    # If the machine runs out of memory, the kernel should take this process and not the run.
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


def _prepare(job: jobs.Prepare) -> jobs.Prepared:
    if job.device == "cpu":
        # Dynamo starts CUDA wherever it finds it, even for work on the CPU, and CUDA does not survive a fork.
        os.environ.update(NO_GPUS)
    for name in job.imports:
        # The workload that needs it will meet the same error, and report it.
        with contextlib.suppress(Exception):
            importlib.import_module(name)
    if not job.warm_toolchain:
        return jobs.Prepared()
    importlib.import_module("speedtrap.worker.measure")
    from speedtrap.worker import devices
    from speedtrap.worker.compiler import toolchain

    error = toolchain.warm_for_children(job.device, job.needs_inductor)
    probe = functools.partial(toolchain.probe_device, job.device)
    is_shareable = job.device == "cpu" or (devices.find(job.device).is_shareable and _works_twice_at_once(probe))
    return jobs.Prepared(error, is_shareable or _in_child(probe) == 0, is_shareable)


def _works_twice_at_once(probe: Callable[[], int]) -> bool:
    """A GPU in exclusive mode refuses a second process."""
    both = multiprocessing.get_context("fork").Barrier(2)

    def hold() -> int:
        try:
            probe()
        except Exception:
            both.abort()
        both.wait(_PROBE_TIMEOUT_S)
        return 0

    return not any([os.waitpid(pid, 0)[1] for pid in (_fork(hold), _fork(hold))])  # noqa: C419 (both are waited for)
