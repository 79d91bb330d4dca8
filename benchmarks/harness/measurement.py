"""Measures the time and the tensor memory of a function."""

import ctypes
import gc
import os
import platform
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch

from slutune.compute.device import Device

type Workload = Callable[[], object]

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # From glibc's malloc.h.


@dataclass(frozen=True)
class Timer:
    device: Device
    use_cpu_time: bool = False
    """Whether to measure CPU time instead of wall time, for one thread on a loaded machine."""

    def measure_seconds(self, workload: Workload) -> float:
        get_time = time.process_time if self.use_cpu_time else time.perf_counter
        self._synchronize_device()
        start_time = get_time()
        workload()
        self._synchronize_device()
        return get_time() - start_time

    def measure_round_robin(
        self, workloads: Mapping[str, Workload], seconds: float, min_rounds: int, max_rounds: int
    ) -> dict[str, list[float]]:
        """Return each workload's duration in every round. Rounds repeat for about `seconds`.

        The order rotates after each round, so background load affects all workloads equally.
        """
        names, deadline = list(workloads), time.monotonic() + seconds
        durations: dict[str, list[float]] = {name: [] for name in names}
        for round_index in range(max_rounds):
            if round_index >= min_rounds and time.monotonic() > deadline:
                break
            for name in np.roll(names, round_index).tolist():
                durations[name].append(self.measure_seconds(workloads[name]))
        return durations

    def measure_peak_flops(self) -> float:
        """Return the best throughput of a large matrix multiplication, in FLOP/s."""
        device = self.device
        size = 8192 if device.torch_device.type == "cuda" else 2048
        matrix = torch.randn(size, size, device=device.torch_device, dtype=device.dtype)
        return 2 * size**3 / min(self.measure_seconds(lambda: matrix @ matrix) for _ in range(12))

    def _synchronize_device(self) -> None:
        if self.device.torch_device.type == "cuda":
            torch.cuda.synchronize()


def configure_allocator() -> None:
    """Make glibc retain freed memory, as slutune's workers do, for every implementation."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        libc.mallopt(_M_MMAP_MAX, 0)


def measure_allocated_bytes(device: Device) -> int:
    """Return the total size of all live tensors on `device`."""
    gc.collect()
    if device.torch_device.type == "cuda":
        return torch.cuda.memory_allocated()
    tensors = (
        item for item in gc.get_objects() if type(item) in (torch.Tensor, torch.nn.Parameter)
    )
    storages = (
        tensor.untyped_storage()
        for tensor in tensors
        if tensor.layout == torch.strided and tensor.is_cpu
    )
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def measure_peak_bytes(workload: Workload, device: Device) -> int:
    """Return the peak total size of the tensors that `workload` allocates."""
    if device.torch_device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        initial_bytes = torch.cuda.memory_allocated()
        workload()
        return torch.cuda.max_memory_allocated() - initial_bytes
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        workload()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(accumulate(event.nbytes() for event in events), default=0)


def disable_profiler_logging() -> None:
    """Suppress the lines that torch's profiler logs when it starts and stops."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
