"""Trains cohorts data-parallel with Ray Train: NCCL on GPUs, gloo on CPUs."""

from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any

import ray
import torch.distributed as dist
from ray.train import RunConfig, ScalingConfig, TrainingFailedError
from ray.train.backend import Backend
from ray.train.torch import TorchConfig, TorchTrainer

from slutune.compute.distributed import ProcessGroup
from slutune.execution.worker import WorkerContext, run_cohort
from slutune.search.cohort_queue import CandidateCohort
from slutune.search.failures import WORKER_CRASH, WorkerFailure, select_root_cause

_SHUTDOWN_TIMEOUT_SECONDS = 30
# The other ranks wait in a collective while one computes a stage or writes a checkpoint. Ray
# Train's health checks detect a crashed rank, so this timeout does not have to.
_COLLECTIVE_TIMEOUT = timedelta(hours=24)


class _WorkerError(Exception):
    """Carries a `WorkerFailure` through Ray Train."""


def run_trainer(
    context: WorkerContext,
    context_ref: ray.ObjectRef[WorkerContext],
    tune_trial_id: str,
    cohort: CandidateCohort,
) -> WorkerFailure | None:
    """Train `cohort` and later cohorts in one worker group. Return the failure that ended it."""
    allocation, scratch_directory = context.allocation, context.scratch_directory
    store_path = str(scratch_directory / f"{tune_trial_id}.store")
    trainer = TorchTrainer(
        _train_cohorts,
        train_loop_config={"context": context_ref, "id": tune_trial_id, "cohort": cohort},
        torch_config=create_torch_config(store_path if context.is_embedded else None),
        scaling_config=ScalingConfig(
            num_workers=allocation.workers_per_cohort,
            use_gpu=allocation.gpus_per_worker > 0,
            resources_per_worker={
                "CPU": allocation.cpus_per_worker,
                "GPU": allocation.gpus_per_worker,
            },
        ),
        run_config=RunConfig(name=tune_trial_id, storage_path=str(scratch_directory)),
    )
    try:
        trainer.fit()
    except (TrainingFailedError, ray.exceptions.RayActorError) as error:
        worker_errors = getattr(error, "worker_failures", {}).values()
        failures = [e.args[0] for e in worker_errors if isinstance(e, _WorkerError)]
        crash = WorkerFailure("crash", f"{error}\n{WORKER_CRASH.message}")
        return select_root_cause([*failures, crash])
    return None


def create_torch_config(store_path: str | None) -> TorchConfig:
    """Return the process group's settings. Its ranks meet in `store_path`, or else over TCP."""
    timeout_seconds = int(_COLLECTIVE_TIMEOUT.total_seconds())
    if store_path is None:
        return TorchConfig(timeout_s=timeout_seconds)
    return _FileStoreConfig(timeout_s=timeout_seconds, path=store_path)


def _train_cohorts(config: dict[str, Any]) -> None:
    """Request further cohorts after the first, because a worker group takes seconds to start."""
    context, cohort = ray.get(config["context"]), config["cohort"]
    assign_cohort = partial(context.scheduler.assign_cohort, config["id"])
    try:
        while cohort:
            run_cohort(context, cohort)
            cohort = ProcessGroup.from_current().run_on_rank_zero(assign_cohort)
    except Exception as error:
        raise _WorkerError(WorkerFailure.from_exception(error)) from None


@dataclass
class _FileStoreConfig(TorchConfig):
    """Rendezvous through a file on one machine. Torch's TCP store listens on every interface."""

    path: str = ""

    @property
    def backend_cls(self) -> type[Backend]:
        return _FileStoreBackend


class _FileStoreBackend(Backend):
    share_cuda_visible_devices = True

    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        world_size = len(worker_group)
        ray.get(
            [
                worker_group.execute_single_async(
                    rank, _init_process_group, backend_config, world_size, rank
                )
                for rank in range(world_size)
            ]
        )

    def on_shutdown(self, worker_group: Any, backend_config: Any) -> None:
        # Destroying a group can hang if one of its ranks has crashed.
        result_refs = worker_group.execute_async(_destroy_process_group)
        ray.wait(result_refs, num_returns=len(result_refs), timeout=_SHUTDOWN_TIMEOUT_SECONDS)


def _init_process_group(config: _FileStoreConfig, world_size: int, rank: int) -> None:
    dist.init_process_group(
        config.backend,
        f"file://{config.path}",
        timedelta(seconds=config.timeout_s),
        world_size=world_size,
        rank=rank,
    )


def _destroy_process_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
