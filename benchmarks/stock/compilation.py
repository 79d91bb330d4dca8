"""The `torch.compile` settings of the compiled baselines."""

from collections.abc import Callable
from typing import Any

from slutune.compute.device import Device

type CompileBackend = str | Callable[..., Any]


def get_compile_arguments(device: Device, backend: CompileBackend = "inductor") -> dict[str, Any]:
    if backend != "inductor":
        return {"backend": backend}
    # On a CPU, Inductor's random number generation is slower than the eager kernels.
    return {"options": {"fallback_random": device.torch_device.type == "cpu"}}
