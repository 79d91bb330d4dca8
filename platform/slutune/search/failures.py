"""Classifies why a cohort stopped. The cause determines how its trials are retried."""

import re
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Self, get_args

from slutune.core.errors import DeviceError, StorageError, SweepError

# torch raises both as plain RuntimeErrors.
_OUT_OF_MEMORY_PATTERN = re.compile(r"out of memory|can't allocate memory|_ALLOC_FAILED")
_LOST_PEER_PATTERN = re.compile(r"gloo/|NCCL|Connection (closed|reset) by peer")

FailureCause = Literal["storage", "device", "memory", "error", "crash"]
"""In order of priority as a root cause. `crash` means that a worker process exited."""


@dataclass(frozen=True)
class WorkerFailure:
    cause: FailureCause
    message: str

    @classmethod
    def from_exception(cls, error: Exception) -> Self:
        if isinstance(error, StorageError):
            return cls("storage", str(error))
        if isinstance(error, DeviceError):
            return cls("device", str(error))
        message = "".join(traceback.format_exception(error)).strip()
        torch_message = str(error) if isinstance(error, RuntimeError) else ""
        if isinstance(error, MemoryError) or _OUT_OF_MEMORY_PATTERN.search(torch_message):
            return cls("memory", message)
        return cls("crash" if _LOST_PEER_PATTERN.search(torch_message) else "error", message)

    def to_fatal_error(self) -> SweepError | None:
        """Return the error that stops the sweep, if the cause is independent of the trials."""
        error_type = {"storage": StorageError, "device": DeviceError}.get(self.cause)
        return error_type(self.message) if error_type else None


WORKER_CRASH = WorkerFailure(
    "crash", "Its worker process exited repeatedly, most likely because it ran out of memory."
)


def select_root_cause(failures: Sequence[WorkerFailure]) -> WorkerFailure:
    """Select among a process group's failures. The other ranks see one failure as a lost peer."""
    return min(failures, key=lambda failure: get_args(FailureCause).index(failure.cause))
