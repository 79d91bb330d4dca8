"""Selects the torch device of this process and the fastest precision that it supports."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import psutil
import torch

from slutune.compute.cpu_kernels import CpuKernelMode
from slutune.inference.manifest import Precision


@dataclass(frozen=True)
class Device:
    """A torch device and the precision to compute in."""

    torch_device: torch.device
    dtype: torch.dtype
    """The dtype of matrix multiplications. Losses and optimizer state are always fp32."""
    precision: Precision
    """The requested precision, from which `dtype` was selected."""

    @classmethod
    def select_best(cls, precision: Precision = "auto", *, use_gpu: bool = True) -> Self:
        """Prefer a GPU to the CPU and, if `precision` is "auto", native bf16 to fp32.

        Emulated bf16 is slower than fp32, so it is never selected.
        """
        if use_gpu and torch.cuda.is_available():
            torch_device = torch.device("cuda", torch.cuda.current_device())
            has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
        else:
            torch_device = torch.device("cpu")
            has_bf16 = torch.cpu.get_capabilities().get("avx512_bf16", False)
        dtype = torch.bfloat16 if has_bf16 and precision == "auto" else torch.float32
        return cls(torch_device, dtype, precision)

    def autocast(self) -> torch.autocast:
        """Return a context in which a model with fp32 weights computes in `dtype`."""
        is_enabled = self.dtype == torch.bfloat16
        return torch.autocast(self.torch_device.type, torch.bfloat16, enabled=is_enabled)

    @contextmanager
    def enter_forward_pass(self) -> Iterator[None]:
        """Enable autocast and, on a CPU, `CpuKernelMode` for one forward pass of a transformer."""
        is_cpu = self.torch_device.type == "cpu"
        with self.autocast(), CpuKernelMode(self.dtype) if is_cpu else nullcontext():
            yield

    def get_total_bytes(self) -> int:
        if self.torch_device.type == "cuda":
            torch.cuda.empty_cache()  # The allocator retains the memory of earlier tasks.
            return torch.cuda.mem_get_info(self.torch_device)[1]
        return min(psutil.virtual_memory().total, _read_cgroup_memory_limit())

    def get_free_bytes(self) -> int:
        if self.torch_device.type == "cuda":
            torch.cuda.empty_cache()  # The allocator retains the memory of earlier tasks.
            return torch.cuda.mem_get_info(self.torch_device)[0]
        return min(psutil.virtual_memory().available, _read_cgroup_memory_limit())

    def __str__(self) -> str:
        is_cuda = self.torch_device.type == "cuda"
        name = torch.cuda.get_device_name(self.torch_device) if is_cuda else "CPU"
        return f"{name}, {'bf16' if self.dtype == torch.bfloat16 else 'fp32'}"


def _read_cgroup_memory_limit() -> int:
    """Return the container's limit in bytes. psutil reports the host's memory, even in a pod."""
    limit_path = Path("/sys/fs/cgroup/memory.max")
    limit_text = limit_path.read_text().strip() if limit_path.exists() else ""
    return int(limit_text) if limit_text.isdigit() else 2**63
