"""Runs a sweep's work on Ray. Ray is started and imported only when there is work."""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from slutune.core.errors import (
    SlutuneError,
    StorageError,
    SweepError,
    SweepInterruptedError,
)
from slutune.core.periodic import run_periodically
from slutune.events import (
    Message,
    StageFinished,
    StageProgress,
    SweepCallback,
    TrainingFinished,
    TrainingStarted,
)
from slutune.execution.cluster import Cluster, connect_cluster
from slutune.execution.resources import ResourceAllocation
from slutune.execution.worker_tasks import WorkerTask, measure_device, run_stage
from slutune.methods.base import Stage
from slutune.results.identity import initialize_sweep
from slutune.results.sweep_directory import SweepDirectory
from slutune.search.progress import ProgressMonitor
from slutune.search.scheduler import TrialScheduler
from slutune.search.time_budget import TimeBudget
from slutune.spec.candidates import Candidate
from slutune.spec.hardware import CPU_FLOPS_PER_SECOND, GPU_FLOPS_PER_SECOND
from slutune.spec.resolved import ResolvedSpec
from slutune.spec.schema import ResourcesConfig
from slutune.storage.paths import StoragePath
from slutune.training.protocol import TrainingContext

if TYPE_CHECKING:
    from slutune.execution.node_pool import StaticNodePool

_TRAINING_EVENT_INTERVAL_SECONDS = 0.5
_STAGE_EVENT_INTERVAL_SECONDS = 2
_TASK_POLL_INTERVAL_SECONDS = 0.2
_MAX_TASK_RETRIES = 3  # Ray's default for a task outside an actor.


class RayExecutor(ExitStack):
    """Disconnects from the cluster when its context exits.

    Once `stop_event` is set, each method raises `SweepInterruptedError` as soon as the sweep can
    resume without losing a completed epoch.
    """

    def __init__(
        self,
        resolved_spec: ResolvedSpec,
        context: TrainingContext,
        directory: SweepDirectory,
        lease_path: StoragePath,
        emit_event: SweepCallback,
        stop_event: threading.Event,
        time_budget: TimeBudget,
    ) -> None:
        """`context` has the encoders of all candidates."""
        super().__init__()
        self._resolved_spec = resolved_spec
        self._context = context
        self._directory = directory
        self._lease_path = lease_path
        self._emit_event = emit_event
        self._stop_event = stop_event
        self._time_budget = time_budget
        self._emitted_messages: set[str] = set()
        self._gpu_actor: Any = None
        self._allocations: dict[ResourcesConfig, ResourceAllocation] = {}
        self._device_name = ""
        self._member_capacities: dict[str, float] = {}

    def run_trials(self, scheduler: TrialScheduler, title: str) -> None:
        """Train cohorts until `scheduler` has no work.

        Each run of Tune has one allocation. Otherwise its idle actors could hold the resources that
        Ray Train waits for.
        """
        self._raise_if_stopped()
        while candidate := scheduler.select_candidate():
            self._run_tuner(scheduler, candidate, title)
            self._raise_if_stopped()

    def run_stages(
        self, context: TrainingContext, stages: Sequence[Stage], title_suffix: str = ""
    ) -> None:
        """Compute the missing items of each stage."""
        for stage in stages:
            if stage.missing():
                with report_stage(self._emit_event, stage.title + title_suffix, stage):
                    self.run_task(context, run_stage, stage)

    def run_task[**P, T](
        self, context: TrainingContext, task: WorkerTask[P, T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Run `task` on one worker with a candidate's `context`, and return its result."""
        allocation = self._get_allocation(self._resolved_spec.spec.resources)

        import ray

        from slutune.execution.worker import TaskActor, run_task

        options = {"num_cpus": allocation.cpus_per_worker, "num_gpus": allocation.gpus_per_worker}
        remote_function: Any
        if allocation.gpus_per_worker:
            # Consecutive tasks share an actor, which saves the imports. `_run_tuner` kills it,
            # because a process keeps its GPU memory until it exits.
            if self._gpu_actor is None:
                actor_class: Any = ray.remote(TaskActor)
                self._gpu_actor = actor_class.options(
                    max_restarts=_MAX_TASK_RETRIES, max_task_retries=_MAX_TASK_RETRIES, **options
                ).remote()
            remote_function = self._gpu_actor.run_task
        else:
            remote_function = ray.remote(run_task).options(**options)
        result_ref = remote_function.remote(task, context, allocation, *args, **kwargs)
        try:
            while not ray.wait([result_ref], timeout=_TASK_POLL_INTERVAL_SECONDS)[0]:
                self._raise_if_stopped()
                # Ray would wait for lost workers indefinitely, without a message.
                self._node_pool.wait_for_capacity(allocation)
            return ray.get(result_ref)
        except ray.exceptions.RayError as error:
            if isinstance(cause := getattr(error, "cause", None), SlutuneError):
                raise cause from None
            raise SweepError(str(error)) from error

    def _run_tuner(self, scheduler: TrialScheduler, candidate: Candidate, title: str) -> None:
        """Train cohorts until the next one needs other resources than `candidate`."""
        allocation = self._get_allocation(candidate.resources)
        self._measure_device(scheduler.contexts[candidate.key], candidate, allocation)
        scheduler.member_capacities = self._member_capacities
        scheduler.concurrency = allocation.concurrency
        scheduler.active_resources = candidate.resources
        scheduler.flops_per_second = allocation.workers_per_cohort * (
            allocation.gpus_per_worker * GPU_FLOPS_PER_SECOND
            or allocation.cpus_per_worker * CPU_FLOPS_PER_SECOND
        )
        concurrency = int(min(allocation.concurrency, scheduler.max_concurrency))
        resources = f"{replace(allocation, concurrency=concurrency)} ({self._device_name})"
        cohort_size = max(map(scheduler.get_cohort_size, self._resolved_spec.candidates))
        self._emit_event(TrainingStarted(title, cohort_size, resources))

        import ray

        from slutune.execution.tune_runner import run_cohorts

        if self._gpu_actor is not None:
            ray.kill(self._gpu_actor)
            self._gpu_actor = None
        initialize_sweep(self._directory, self._resolved_spec, self._context.task.encoders)
        monitor = ProgressMonitor(scheduler, self._emit_event, self._emitted_messages)
        with run_periodically(_TRAINING_EVENT_INTERVAL_SECONDS, monitor.emit_updates):
            run_cohorts(scheduler, self._cluster, self._node_pool, allocation)
        monitor.emit_updates()
        self._emitted_messages.update(scheduler.messages)
        self._emit_event(TrainingFinished())

    def _measure_device(
        self, context: TrainingContext, candidate: Candidate, allocation: ResourceAllocation
    ) -> None:
        """Run the stages of a sweep's only candidate, and measure the memory for its cohorts.

        With several candidates, the first cohort of each does both. A cheap candidate then need not
        wait for the stages of another, and a failure affects only its own candidate.
        """
        if self._device_name:
            return
        if len(self._resolved_spec.candidates) > 1:
            self._device_name, _ = self.run_task(context, measure_device, [])
            return
        self.run_stages(context, candidate.get_stages(context.task))
        peak_params = candidate.get_peak_params()
        self._device_name, capacity = self.run_task(context, measure_device, peak_params)
        self._member_capacities[candidate.key] = capacity / allocation.workers_per_device

    def _get_allocation(self, config: ResourcesConfig) -> ResourceAllocation:
        if config not in self._allocations:
            self._allocations[config] = self._node_pool.allocate_resources(config)
        return self._allocations[config]

    def _raise_if_stopped(self) -> None:
        if self._stop_event.is_set():
            raise SweepInterruptedError

    @cached_property
    def _cluster(self) -> Cluster:
        return self.enter_context(connect_cluster())

    @cached_property
    def _node_pool(self) -> StaticNodePool:
        spec, is_embedded = self._resolved_spec.spec, self._cluster.is_embedded

        from slutune.execution.node_pool import DynamicNodePool, StaticNodePool

        if is_embedded:
            return StaticNodePool()
        encoders = self._resolved_spec.encoders
        names = [*(e.model for e in encoders), spec.tagger.model, spec.tagger.function_words]
        paths = [Path(name) for name in names if name]
        return DynamicNodePool(
            self._lease_path,
            [StoragePath.from_path(path) for path in paths if path.is_absolute()],
            lambda text: self._emit_event(Message(text, "warning")),
            self._stop_event,
            self._time_budget.pause_clock,
        )


@contextmanager
def report_stage(
    emit_event: SweepCallback, title: str, stage: Stage | None = None
) -> Iterator[None]:
    """Emit `StageProgress` periodically, and `StageFinished` if the context exits normally."""

    def emit_progress() -> None:
        event = StageProgress(title)
        with suppress(StorageError):  # The stage itself raises a persistent error.
            if stage:
                event = StageProgress(title, stage.size - stage.missing(), stage.size)
        emit_event(event)

    start_time = time.monotonic()
    emit_progress()
    with run_periodically(_STAGE_EVENT_INTERVAL_SECONDS, emit_progress):
        yield
    emit_event(StageFinished(title, time.monotonic() - start_time))
