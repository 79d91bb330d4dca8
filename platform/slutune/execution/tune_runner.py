"""Runs a scheduler's cohorts as Ray Tune trials, in reused actors."""

import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import ray
from ray import tune
from ray.tune.progress_reporter import TrialProgressCallback
from ray.tune.search import Searcher

from slutune.core.errors import SlutuneError, SweepError
from slutune.execution.cluster import Cluster
from slutune.execution.node_pool import StaticNodePool
from slutune.execution.ray_internals import HEAD_NODE_RESOURCE
from slutune.execution.resources import ResourceAllocation
from slutune.execution.rpc import serve_requests
from slutune.execution.scheduler_client import SchedulerClient
from slutune.execution.worker import WorkerContext, run_cohort
from slutune.search.failures import WorkerFailure

if TYPE_CHECKING:  # Workers import this module for its trainable, and do not need Optuna.
    from slutune.search.scheduler import TrialScheduler

_CAPACITY_REQUEST_INTERVAL_SECONDS = 1
# Tune needs this long to report crashed trials, which stops the time budget's clock.
_CRASH_DETECTION_SECONDS = 10


class SchedulerSearcher(Searcher):
    """Takes each Tune trial's cohort from the scheduler. It has no state for Tune to restore.

    It also limits the concurrency, because Tune's own limit cannot change during a run.
    """

    def __init__(
        self,
        scheduler: TrialScheduler,
        node_pool: StaticNodePool,
        allocation: ResourceAllocation,
    ) -> None:
        super().__init__(metric="done", mode="max")  # Required, although Tune ranks no trial.
        self.active_ids: set[str] = set()
        self.errors: list[Exception] = []
        self._scheduler = scheduler
        self._node_pool = node_pool
        self._allocation = allocation
        self._last_request_time = self._last_capacity_time = time.monotonic()

    def suggest(self, trial_id: str) -> Any:
        scheduler = self._scheduler
        with self._capture_errors():
            concurrency = min(self._get_capacity(), scheduler.max_concurrency)
            if not self.errors and len(self.active_ids) < concurrency:
                with scheduler.lock:
                    if cohort := scheduler.assign_cohort(trial_id):
                        self.active_ids.add(trial_id)
                        return {"id": trial_id, "cohort": cohort}
        return Searcher.FINISHED if self.errors or self._is_finished() else None

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        with self._capture_errors(), self._scheduler.lock:
            if not self.errors:
                # If the cohort still has unfinished trials, its worker has crashed.
                self._scheduler.release_cohort(trial_id)
                self.active_ids.discard(trial_id)

    def should_stop(self) -> bool:
        """Adapt to the cluster's size at each step of Tune's loop. Block while no cohort fits."""
        with self._capture_errors():
            if self.errors or self._is_finished():
                return bool(self.errors)
            # Ray Train may not release the resources of a stopped trial, so its workers stop
            # themselves, in `SchedulerClient.report_progress`.
            if self._scheduler.is_deadline_exceeded and not self._allocation.uses_ray_train:
                return True
            if capacity := self._get_capacity():
                self._scheduler.concurrency = capacity
                self._last_capacity_time = time.monotonic()
                self._request_capacity(capacity)
            elif self._scheduler.is_stopping:
                return True
            elif (
                not self.active_ids
                or time.monotonic() - self._last_capacity_time > _CRASH_DETECTION_SECONDS
            ):
                self._node_pool.wait_for_capacity(self._allocation)
        return bool(self.errors)

    def _is_finished(self) -> bool:
        # An active cohort may still fail and requeue its trials.
        return not (self.active_ids or self._scheduler.can_assign)

    def _get_capacity(self) -> int:
        return self._allocation.count_cohorts(self._node_pool.list_nodes())

    def _request_capacity(self, capacity: int) -> None:
        """Request nodes for the remaining cohorts, if the current capacity is fully used."""
        if time.monotonic() - self._last_request_time <= _CAPACITY_REQUEST_INTERVAL_SECONDS:
            return
        scheduler, active_count, cohort_count = self._scheduler, len(self.active_ids), 0.0
        if scheduler.can_assign and active_count >= capacity:
            allowed_count = max(0, scheduler.max_concurrency - active_count)
            cohort_count = min(allowed_count, scheduler.count_remaining_cohorts())
        self._node_pool.request_capacity(self._allocation, cohort_count)
        self._last_request_time = time.monotonic()

    @contextmanager
    def _capture_errors(self) -> Iterator[None]:
        """Store errors for `run_cohorts` to raise. Tune would wrap them in its own traceback."""
        try:
            yield
        except (SlutuneError, ray.exceptions.RayError) as error:
            self.errors.append(error)

    def __getstate__(self) -> dict[str, Any]:
        return {}  # Tune pickles the searcher for a restore, which slutune never performs.


class _SearcherStopper(tune.Stopper):
    def __init__(self, searcher: SchedulerSearcher) -> None:
        self._searcher = searcher

    def __call__(self, trial_id: str, result: Any) -> bool:
        return False  # The scheduler stops trials itself, so that they save their state first.

    def stop_all(self) -> bool:
        return self._searcher.should_stop()


class _SilentProgressCallback(TrialProgressCallback):
    """Replaces Tune's callback, which prints each completed trial even with verbose=0."""

    def on_trial_complete(self, *_: Any, **__: Any) -> None:
        pass


def run_cohorts(
    scheduler: TrialScheduler,
    cluster: Cluster,
    node_pool: StaticNodePool,
    allocation: ResourceAllocation,
) -> None:
    """Run Tune until `scheduler` has no work for `allocation` and every cohort has ended."""
    while True:
        searcher = SchedulerSearcher(scheduler, node_pool, allocation)
        _run_tuner(searcher, scheduler, cluster, allocation)
        error = scheduler.fatal_error or next(iter(searcher.errors), None)
        if not (isinstance(error, ray.exceptions.OutOfMemoryError) and searcher.active_ids):
            break
        for tune_trial_id in searcher.active_ids:  # Ray does not report which worker it killed.
            scheduler.release_cohort(tune_trial_id)
    for tune_trial_id in () if error else searcher.active_ids:  # Tune has stopped them.
        scheduler.release_cohort(tune_trial_id)
    node_pool.request_capacity(allocation, 0)
    if isinstance(error, SlutuneError):
        raise error
    if error:
        raise SweepError(f"Progress could not be recorded: {error}") from error


def _run_tuner(
    searcher: SchedulerSearcher,
    scheduler: TrialScheduler,
    cluster: Cluster,
    allocation: ResourceAllocation,
) -> None:
    scratch_directory = cluster.create_scratch_directory()
    resources = {"cpu": allocation.cpus_per_worker, "gpu": allocation.gpus_per_worker}
    if allocation.uses_ray_train:
        # Ray Train reserves its workers' resources itself, and a CPU held here could starve them.
        # Its controller runs on the Tune trial's node, so use the head, which outlives workers.
        resources = {"cpu": 0, HEAD_NODE_RESOURCE: 0.001}
    with serve_requests(scheduler, scheduler.lock, searcher.errors.append) as rpc:
        client = SchedulerClient(rpc)
        context_ref = ray.put(
            WorkerContext(
                scheduler.contexts, allocation, client, scratch_directory, cluster.is_embedded
            )
        )
        trainable = tune.with_parameters(_run_tune_trial, context_refs=[context_ref])
        tuner = tune.Tuner(
            tune.with_resources(trainable, resources),
            tune_config=tune.TuneConfig(
                search_alg=searcher,
                num_samples=-1,
                reuse_actors=True,
                trial_dirname_creator=lambda trial: trial.trial_id,
            ),
            run_config=tune.RunConfig(
                name="tune",
                storage_path=str(scratch_directory),
                verbose=0,
                stop=_SearcherStopper(searcher),
                callbacks=[_SilentProgressCallback()],
            ),
        )
        try:
            tuner.fit()
        except RuntimeError as error:
            # Tune tolerates every worker crash except a kill by Ray's memory monitor.
            if not isinstance(error.__cause__, ray.exceptions.OutOfMemoryError):
                raise
            searcher.errors.append(error.__cause__)
    shutil.rmtree(scratch_directory, ignore_errors=True)


def _run_tune_trial(
    config: dict[str, Any], context_refs: Sequence[ray.ObjectRef[WorkerContext]]
) -> None:
    """Train one cohort. Errors are reported to the scheduler, so that Tune reuses the actor.

    The context reference is in a list because Ray resolves a top-level reference.
    """
    [context_ref], tune_trial_id = context_refs, config["id"]
    context, failure = ray.get(context_ref), None
    try:
        if context.allocation.uses_ray_train:
            from slutune.execution.train_runner import run_trainer

            failure = run_trainer(context, context_ref, tune_trial_id, config["cohort"])
        else:
            run_cohort(context, config["cohort"])
    except Exception as error:
        failure = WorkerFailure.from_exception(error)
    if failure:
        context.scheduler.release_cohort(tune_trial_id, failure)
