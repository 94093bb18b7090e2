"""One interface to every device. A plug-in subclasses `Device` and overrides what its hardware can do."""

from __future__ import annotations

import functools
import gc
import time
import tracemalloc
from collections.abc import Callable

import torch

from speedtrap.core.errors import UserError, unknown
from speedtrap.core.installed import load_plugin, plugin_names
from speedtrap.worker import host, internals, tensors

Step = Callable[[], object]

_PROBE_S = 0.02
# An empty kernel takes about 10 µs on an idle GPU.
_KEPT_WAITING_S = 200e-6


class Device:
    """A method that raises `NotImplementedError` makes its metrics read "not measured"."""

    name = ""
    """As given to --device. A plug-in's is the name of its entry point."""
    torch_type = ""
    """As given to `torch.device`."""
    amp_dtype = torch.bfloat16
    has_float64 = False
    fork_safe = False
    """True if a process that has only imported the device's package can fork, and the child use the device."""
    is_shareable = False
    """True if several processes can have the device open, so that cells can compile side by side."""
    cache_policy = "warm"
    """The state of the device's caches when `time_kernel` starts a kernel."""

    def count(self) -> int:
        """How many of these the machine has; 0 if none can be used."""
        return 1

    def select(self, index: int) -> None:
        """Use this one of the `count` devices from now on."""

    def describe(self) -> str:
        return self.name

    def synchronize(self) -> None:
        torch.get_device_module(self.torch_type).synchronize()

    def seed(self, seed: int) -> None:
        torch.manual_seed(seed)

    def random_state(self) -> list[torch.Tensor]:
        """Anything that changes when random numbers are drawn."""
        module = torch.get_device_module(self.torch_type)
        return [torch.get_rng_state(), *([module.get_rng_state()] if hasattr(module, "get_rng_state") else [])]

    def rounds_float32(self) -> bool:
        """Whether float32 products may be computed in fewer bits, as with TF32."""
        try:
            return torch.get_float32_matmul_precision() != "highest"
        except RuntimeError:
            return True  # It was set through the newer switches, which this function refuses to read.

    def time_step(self, step: Step) -> float:
        """Seconds by the wall clock, with the device idle before and after."""
        self.synchronize()
        start = time.perf_counter()
        step()
        self.synchronize()
        return time.perf_counter() - start

    def time_kernel(self, step: Step) -> float:
        return self.time_step(step)

    def is_busy_elsewhere(self) -> bool:
        """Whether another process is using the device right now."""
        return False

    def peak_memory(self, step: Step) -> int:
        """The most bytes held during the step, weights included."""
        raise NotImplementedError(f"{self.name} does not report memory")

    def free_memory(self, host_cap: int) -> int:
        """Bytes that could still be allocated."""
        return host_cap - host.resident_memory()

    def release_memory(self) -> None:
        """Hand back what the allocator only keeps for later, since another process is about to use the device."""

    def is_out_of_memory(self, error: BaseException) -> bool:
        return isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error)


class Cpu(Device):
    name = torch_type = "cpu"
    has_float64 = fork_safe = is_shareable = True

    def describe(self) -> str:
        return host.cpu_model()

    def synchronize(self) -> None:
        pass

    def seed(self, seed: int) -> None:
        # torch.manual_seed also queues work, with a stack trace, for each accelerator that it might start later.
        torch.default_generator.manual_seed(seed)

    def peak_memory(self, step: Step) -> int:
        """Counted from allocations. The process's size would also hold the compiler and the allocator's slack."""
        gc.collect()
        held = tensors.live_bytes("cpu")
        outside_torch = 0

        def traced_step() -> None:
            nonlocal outside_torch
            tracemalloc.start()
            try:
                step()
                outside_torch = tracemalloc.get_traced_memory()[1]
            finally:
                tracemalloc.stop()

        allocated = internals.peak_cpu_allocation(traced_step)
        # In whole MiB, so that NumPy's arrays count and the interpreter's small objects do not.
        return held + allocated + (outside_torch >> 20 << 20)


class Cuda(Device):
    name = torch_type = "cuda"
    amp_dtype = torch.float16
    has_float64 = fork_safe = is_shareable = True
    cache_policy = "L2 flushed"

    def count(self) -> int:
        return torch.cuda.device_count()

    def select(self, index: int) -> None:
        torch.cuda.set_device(index)

    def describe(self) -> str:
        return torch.cuda.get_device_name()

    def synchronize(self) -> None:
        torch.cuda.synchronize()

    def rounds_float32(self) -> bool:
        try:
            return super().rounds_float32() or torch.backends.cudnn.allow_tf32
        except RuntimeError:
            return True

    @functools.cached_property
    def _ballast(self) -> torch.Tensor:
        return torch.zeros(1 << 28, device="cuda")

    def time_kernel(self, step: Step) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        # Reading 1 GiB empties the L2 cache without dirtying it, and keeps the GPU busy while Python queues the
        # kernel, so that the events hold the kernel and not its launch.
        self._ballast.sum()
        start.record()
        step()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3

    def is_busy_elsewhere(self) -> bool:
        """Processes take turns on a GPU, so beside a busy one even an empty kernel spends most of its time waiting."""
        nothing = torch.zeros(1, device="cuda").zero_
        self.time_step(nothing)
        end, times = time.perf_counter() + _PROBE_S, []
        while time.perf_counter() < end:
            times.append(self.time_step(nothing))
        return sum(seconds for seconds in times if seconds > _KEPT_WAITING_S) > sum(times) / 4

    def peak_memory(self, step: Step) -> int:
        vars(self).pop("_ballast", None)
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        step()
        self.synchronize()
        # A replayed graph allocates nothing: its activations lie in a pool that the counter takes for free.
        in_graph_pools = sum(
            segment["total_size"] - segment["allocated_size"]
            for segment in torch.cuda.memory_snapshot()
            if any(segment["segment_pool_id"])
        )
        return int(torch.cuda.max_memory_allocated() + in_graph_pools) - tensors.our_bytes("cuda")

    def free_memory(self, host_cap: int) -> int:
        return torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - torch.cuda.memory_allocated()

    def release_memory(self) -> None:
        vars(self).pop("_ballast", None)
        torch.cuda.empty_cache()

    def is_out_of_memory(self, error: BaseException) -> bool:
        return super().is_out_of_memory(error) or "out of memory" in str(error)


_BUILT_IN = {"cpu": Cpu, "cuda": Cuda}


def find(name: str) -> Device:
    if name in _BUILT_IN:
        return _BUILT_IN[name]()
    if name not in (plugins := plugin_names("devices")):
        raise unknown("device", name, [*_BUILT_IN, *plugins], "Other devices come from plug-ins.")
    kind = load_plugin("devices", name)
    if not (isinstance(kind, type) and issubclass(kind, Device)):
        raise UserError(f"the plug-in {name!r} must be a subclass of speedtrap.Device, and is {kind!r}.")
    device = kind()
    device.name = name
    device.torch_type = device.torch_type or name
    return device
