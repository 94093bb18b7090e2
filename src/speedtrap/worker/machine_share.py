"""A cell's half of sharing the machine: it asks the runner for cores, for the device, or to be alone."""

from __future__ import annotations

import bisect
import contextlib
import ctypes
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from speedtrap.core import jobs
from speedtrap.worker import host, internals
from speedtrap.worker.devices import Device


class MachineShare:
    """An accelerator is held whenever the cell may run kernels, which is all the time outside the compiler."""

    def __init__(self, job: jobs.Measure, device: Device, ask: Callable[[jobs.Ask], Any]) -> None:
        self.device, self._job, self._ask = device, job, ask
        self._all_cores = os.sched_getaffinity(0) if job.compile_cores else set()
        self._cores: Sequence[int] = ()
        self._spinning = contextlib.ExitStack()
        self._wait_ends, self._waited_s = [0.0], [0.0]
        self._is_alone = self._holds_device = self._has_loaded = False
        self._compiles = self._autotunings = 0
        # A backward graph is compiled in autograd's thread.
        self._lock = threading.RLock()

    def without_waits(self, moment: float) -> float:
        """A reading of `time.perf_counter`, less the time that the cell had been kept waiting by then."""
        return moment - self._waited_s[bisect.bisect(self._wait_ends, moment) - 1]

    def clock(self) -> float:
        return time.perf_counter() - self._waited_s[-1]

    def _wait_for(self, question: jobs.Ask) -> Any:
        with self._lock:
            start = time.perf_counter()
            answer = self._ask(question)
            self._wait_ends.append(time.perf_counter())
            self._waited_s.append(self._waited_s[-1] + self._wait_ends[-1] - start)
            return answer

    def begin(self) -> None:
        if not self._job.compile_cores:
            return
        # Settled now, or torch would count the cores that it has for the moment.
        torch.get_num_threads()
        if "TORCHINDUCTOR_COMPILE_THREADS" not in os.environ:
            internals.set_inductor_options({"compile_threads": len(self._job.compile_cores)})
        with contextlib.suppress(NotImplementedError):
            internals.around_autotuning(self._autotuning)
            if self.device.torch_type != "cpu":
                internals.around_compiles(lambda: self._count_compiles(1), lambda: self._count_compiles(-1))
        self.take_cores()

    def _move_to(self, cores: Sequence[int]) -> None:
        if cores != self._cores:
            self._spinning.close()
            host.move_to(cores or self._all_cores)
            if cores and len(cores) < torch.get_num_threads():
                self._spinning.enter_context(_without_spinning())
            self._cores = cores

    def _park(self) -> None:
        """The runner takes the device from a cell that waits for anything else."""
        if self._holds_device:
            self.device.synchronize()
            self.device.release_memory()
        self._holds_device = False

    def take_cores(self, to_compile: bool = False) -> None:
        self._park()
        self._is_alone = False
        self._move_to(self._wait_for(jobs.WantCores(to_compile)))
        self._hold_device_if_needed()

    def take_machine(self, shares_eager: bool = False) -> None:
        self._park()
        self._wait_for(jobs.WantMachine(shares_eager))
        self._is_alone = True
        self._move_to(())

    def gather(self, value: object) -> tuple[int, list[Any]]:
        place, values = self._wait_for(jobs.Gather(value))
        return place, values

    def expect(self, seconds: float) -> None:
        self._ask(jobs.Expect(seconds))

    def take_device(self) -> None:
        """Once the workload is loaded. Loading only copies to the device, and may take long."""
        self._has_loaded = True
        self._hold_device_if_needed()

    def _hold_device_if_needed(self) -> None:
        if self.device.torch_type == "cpu" or self._is_alone or not self._job.compile_cores:
            return
        is_needed = bool(self._autotunings) or (self._has_loaded and not self._compiles)
        if is_needed != self._holds_device:
            self.device.synchronize()
            free_bytes = self.device.free_memory(self._job.options.memory_cap_bytes or 0)
            self._wait_for(jobs.WantDevice(is_needed, free_bytes))
            self._holds_device = is_needed

    def _count_compiles(self, change: int) -> None:
        with self._lock:
            self._compiles += change
            self._hold_device_if_needed()

    @contextlib.contextmanager
    def without_device(self) -> Iterator[None]:
        self._count_compiles(1)
        try:
            yield
        finally:
            self._count_compiles(-1)

    @contextlib.contextmanager
    def _autotuning(self) -> Iterator[None]:
        """The CPU is all of the machine. That is then kept, since hundreds of such short timings follow."""
        cores = self._cores
        self._autotunings += 1
        try:
            if self.device.torch_type == "cpu":
                self._move_to(()) if self._is_alone else self.take_machine()
            self._hold_device_if_needed()
            yield
        finally:
            self._autotunings -= 1
            self._move_to(cores)
            self._hold_device_if_needed()


@contextlib.contextmanager
def _without_spinning() -> Iterator[None]:
    """On too few cores, an OpenMP thread that spins at a barrier keeps from running the thread that it waits for.

    GNU OpenMP stops spinning while it has more threads than the machine has processors, so we give it idle ones.
    """
    libc, has_started, may_end = ctypes.CDLL(None), threading.Event(), threading.Event()

    def keep_a_team() -> None:
        with contextlib.suppress(AttributeError):  # A build without OpenMP.
            libc.GOMP_parallel(libc.getpid, None, (os.cpu_count() or 1) + 1, 0)
        has_started.set()
        may_end.wait()

    (thread := threading.Thread(target=keep_a_team, daemon=True)).start()
    has_started.wait()
    try:
        yield
    finally:
        may_end.set()
        thread.join()
