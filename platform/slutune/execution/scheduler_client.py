"""A worker's typed interface to the driver's `TrialScheduler`."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from slutune.execution.rpc import RpcClient
from slutune.search.cohort_queue import CandidateCohort
from slutune.search.failures import WorkerFailure
from slutune.training.protocol import EpochDecision, EpochResult

if TYPE_CHECKING:  # Workers do not import Optuna.
    from slutune.search.scheduler import TrialScheduler


@dataclass(frozen=True)
class SchedulerClient:
    """Implements `TrialReporter`. Each method blocks until the scheduler has handled it."""

    rpc: RpcClient[TrialScheduler]

    def assign_cohort(self, tune_trial_id: str) -> CandidateCohort | None:
        return self.rpc.call_remote(lambda scheduler: scheduler.assign_cohort(tune_trial_id))

    def release_cohort(self, tune_trial_id: str, failure: WorkerFailure) -> None:
        self.rpc.call_remote(lambda scheduler: scheduler.release_cohort(tune_trial_id, failure))

    def working(self, activity: str) -> bool:
        return self.rpc.call_remote(lambda scheduler: scheduler.working(activity))

    def note(self, text: str) -> None:
        self.rpc.call_remote(lambda scheduler: scheduler.note(text))

    def report_progress(self, trial_numbers: Collection[int], epochs_done: float) -> None:
        """Raise `TimeoutError` if the epoch must be aborted. That fails no trial."""

        def report_progress(scheduler: Any) -> bool:
            scheduler.report_progress(trial_numbers, epochs_done)
            return scheduler.is_deadline_exceeded

        if self.rpc.call_remote(report_progress):
            raise TimeoutError("The time budget ran out.")

    def record_member_capacity(self, candidate: str, member_capacity: float) -> None:
        self.rpc.call_remote(
            lambda scheduler: scheduler.record_member_capacity(candidate, member_capacity)
        )

    def report_epochs(self, epochs: Mapping[int, EpochResult]) -> EpochDecision:
        return self.rpc.call_remote(lambda scheduler: scheduler.report_epochs(epochs))

    def complete_trial(self, trial_number: int, best_epoch: EpochResult) -> None:
        self.rpc.call_remote(lambda scheduler: scheduler.complete_trial(trial_number, best_epoch))

    def fail_trial(self, trial_number: int, error: str) -> None:
        self.rpc.call_remote(lambda scheduler: scheduler.fail_trial(trial_number, error))
