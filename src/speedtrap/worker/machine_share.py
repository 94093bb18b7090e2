"""A cell's half of sharing the machine: it asks the runner for cores, for the device, or to be alone."""

from __future__ import annotations

import contextlib
import ctypes
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from speedtrap.core import jobs
from speedtrap.worker import host, internals
from speedtrap.worker.devices import Device
from speedtrap.worker.timing import paired


class MachineShare:
    """An accelerator is held whenever the cell may run kernels, which is all the time but in loading and compiling."""

    def __init__(self, job: jobs.Measure, device: Device, ask: Callable[[jobs.Ask | jobs.Expect], Any]) -> None:
        self.device, self._job, self._ask = device, job, ask
        self._is_accelerator = device.name != "cpu"
        self._all_cores = os.sched_getaffinity(0) if job.compile_cores else set()
        self._cores: Sequence[int] = ()
        self._spinning = contextlib.ExitStack()
        self._is_alone = self._holds_device = False
        self._compiles = self._autotunings = 0
        # A backward graph is compiled in autograd's thread.
        self._lock = threading.RLock()

    def begin(self) -> None:
        if not self._job.compile_cores:
            return
        # Settled now, or torch would count the cores that it has for the moment.
        torch.get_num_threads()
        if "TORCHINDUCTOR_COMPILE_THREADS" not in os.environ:
            internals.set_inductor_options({"compile_threads": self._job.compile_threads})
        with contextlib.suppress(NotImplementedError):
            internals.around_autotuning(self._autotuning)
            if self._is_accelerator:
                internals.around_compiles(lambda: self._count_compiles(1), lambda: self._count_compiles(-1))
        self.take_cores()

    def _move_to(self, cores: Sequence[int]) -> None:
        if cores != self._cores:
            self._spinning.close()
            host.move_to(cores or self._all_cores)
            if cores and len(cores) < torch.get_num_threads():
                self._spinning.enter_context(_without_spinning(len(self._all_cores)))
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
        self._move_to(self._ask(jobs.WantCores(to_compile)))
        self._hold_device_if_needed()

    def take_machine(self, shares_eager: bool = False) -> None:
        self._park()
        self._ask(jobs.WantMachine(shares_eager))
        self._is_alone = True
        self._move_to(())

    def gather(self, value: object) -> tuple[int, list[Any]]:
        place, values = self._ask(jobs.Gather(value))
        return place, values

    @property
    def part_of_threads(self) -> float:
        """How many of a CPU kernel's threads have a core for the moment."""
        is_limited = self._cores and self.device.torch_type == "cpu"
        return min(len(self._cores) / torch.get_num_threads(), 1) if is_limited else 1

    def wait_for_other_side(self, stretches: Sequence[jobs.Stretch] = ()) -> None:
        """Before and after the compile, in a pair whose sides have the same cores."""
        if self._job.turns_dir and self._job.compile_cores:
            with self.without_device():
                paired.wait_for_order(Path(self._job.turns_dir), stretches)

    def expect(self, seconds: float) -> None:
        self._ask(jobs.Expect(seconds))

    def _hold_device_if_needed(self) -> None:
        if not self._is_accelerator or self._is_alone or not self._job.compile_cores:
            return
        is_needed = bool(self._autotunings) or not self._compiles
        if is_needed != self._holds_device:
            self.device.synchronize()
            free_bytes = self.device.free_memory(self._job.options.memory_cap_bytes or 0)
            self._ask(jobs.WantDevice(is_needed, free_bytes))
            self._holds_device = is_needed

    def _count_compiles(self, change: int) -> None:
        with self._lock:
            self._compiles += change
            self._hold_device_if_needed()

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        """A workload that counts its cores must find those that it is timed on, and one that chooses some keeps them.

        It only copies to the device meanwhile, and may take long.
        """
        if not self._job.compile_cores:
            yield
            return
        given = (real := os.sched_getaffinity)(0)
        os.sched_getaffinity = lambda pid: set(self._all_cores) if real(pid) == given else real(pid)
        try:
            with self.without_device():
                yield
        finally:
            os.sched_getaffinity = real
        if (chosen := real(0)) != given:
            self._all_cores = chosen
            host.move_to(self._cores or chosen)

    @contextlib.contextmanager
    def without_device(self) -> Iterator[None]:
        self._count_compiles(1)
        try:
            yield
        finally:
            self._count_compiles(-1)

    @contextlib.contextmanager
    def _autotuning(self) -> Iterator[None]:
        """The CPU is all of the machine."""
        takes_machine = not (self._is_accelerator or self._is_alone)
        if takes_machine:
            self.take_machine()
        self._autotunings += 1
        try:
            self._hold_device_if_needed()
            yield
        finally:
            self._autotunings -= 1
            self.take_cores(to_compile=True) if takes_machine else self._hold_device_if_needed()


@contextlib.contextmanager
def _without_spinning(processors: int) -> Iterator[None]:
    """On too few cores, an OpenMP thread that spins at a barrier keeps from running the thread that it waits for.

    GNU OpenMP stops spinning while it has more threads than the process had processors, so we give it idle ones.
    """
    libc, has_started, may_end = ctypes.CDLL(None), threading.Event(), threading.Event()

    def keep_a_team() -> None:
        with contextlib.suppress(AttributeError):  # A build without OpenMP.
            libc.GOMP_parallel(libc.getpid, None, processors + 1, 0)
        has_started.set()
        may_end.wait()

    (thread := threading.Thread(target=keep_a_team, daemon=True)).start()
    has_started.wait()
    try:
        yield
    finally:
        may_end.set()
        thread.join()
