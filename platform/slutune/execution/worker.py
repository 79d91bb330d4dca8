"""The code that runs in Ray workers. It imports torch lazily, because the driver imports it too."""

import ctypes
import gc
import socket
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from slutune.core.errors import DeviceError
from slutune.core.process import configure_process
from slutune.execution.resources import ResourceAllocation
from slutune.execution.scheduler_client import SchedulerClient
from slutune.execution.worker_tasks import WorkerTask, measure_device
from slutune.search.cohort_queue import CandidateCohort
from slutune.training.protocol import TrainingContext

if TYPE_CHECKING:
    from slutune.compute.device import Device


@dataclass(frozen=True)
class WorkerContext:
    """The data that all cohorts share. It is put in Ray's object store once."""

    training_contexts: Mapping[str, TrainingContext]
    """By candidate key."""
    allocation: ResourceAllocation
    scheduler: SchedulerClient
    scratch_directory: Path
    """For Ray Train's files, on each node."""
    is_embedded: bool


def run_task(
    task: WorkerTask[..., Any],
    context: TrainingContext,
    allocation: ResourceAllocation,
    *args: Any,
    **kwargs: Any,
) -> Any:
    return task(context, _initialize_device(context, allocation), *args, **kwargs)


class TaskActor:
    """Runs consecutive tasks in one process."""

    def run_task(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return run_task(*args, **kwargs)
        finally:
            gc.collect()  # Frees an encoder before the next task loads another one.


def run_cohort(context: WorkerContext, cohort: CandidateCohort) -> None:
    training_context = context.training_contexts[cohort.candidate]
    device = _initialize_device(training_context, context.allocation)

    from slutune.compute.distributed import ProcessGroup
    from slutune.training.loop import train_cohort

    process_group = ProcessGroup.from_current()
    try:
        if cohort.peak_params:
            process_group.run_on_rank_zero(partial(_prepare_candidate, context, cohort, device))
        train_cohort(cohort, training_context, context.scheduler, device, process_group)
    finally:
        # The worker retains freed memory, but Tune runs the next cohort on a new thread, which
        # may use another glibc arena.
        ctypes.CDLL(None).malloc_trim(0)


def validate_gpu() -> None:
    """Raise DeviceError unless torch can run a kernel on the GPU that Ray assigned."""
    import torch

    try:
        torch.ones(1, device="cuda").add(1).item()
    except (AssertionError, RuntimeError) as error:  # A CPU build of torch raises the former.
        raise DeviceError(
            f"Ray assigned a GPU on {socket.gethostname()}, but torch {torch.__version__} cannot "
            f"use it: {str(error).strip().splitlines()[0]}\n"
            "Update the NVIDIA driver, install a torch build that matches it, or set "
            "resources.gpus=0 to train on CPUs."
        ) from None


def _prepare_candidate(context: WorkerContext, cohort: CandidateCohort, device: Device) -> None:
    """Run the stages of the cohort's candidate, and report how many members fit in memory."""
    training_context, scheduler = context.training_contexts[cohort.candidate], context.scheduler
    for params in cohort.peak_params:
        for stage in training_context.method.stages(params, training_context.task):
            if stage.missing():
                scheduler.working(stage.title)
                try:
                    stage.run(device)
                finally:
                    scheduler.working("")
    _, capacity = measure_device(training_context, device, cohort.peak_params)
    scheduler.record_member_capacity(
        cohort.candidate, capacity / context.allocation.workers_per_device
    )


def _initialize_device(context: TrainingContext, allocation: ResourceAllocation) -> Device:
    configure_process()

    import torch

    from slutune.compute.device import Device

    torch.set_num_threads(max(1, int(allocation.cpus_per_worker)))
    if allocation.gpus_per_worker:
        validate_gpu()
    return Device.select_best(context.task.precision, use_gpu=allocation.gpus_per_worker > 0)
