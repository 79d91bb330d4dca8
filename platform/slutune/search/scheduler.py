"""Assigns cohorts to workers, and decides after each epoch which trials continue.

The scheduler runs in the driver process, and all of its durable state is in the study.
"""

import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import replace

from slutune.core.errors import SweepError
from slutune.results.records import TrialRecord, TrialState
from slutune.search.cohort_queue import CandidateCohort, CohortQueue, TrialNumbers
from slutune.search.cohort_sizing import compute_max_cohort_size
from slutune.search.failures import WORKER_CRASH, WorkerFailure
from slutune.search.retry_policy import RetryPolicy
from slutune.search.study_store import StudyStore
from slutune.search.time_budget import TimeBudget, TrainingClock
from slutune.spec.candidates import Candidate
from slutune.spec.hardware import CPU_FLOPS_PER_SECOND
from slutune.spec.resolved import ResolvedSpec
from slutune.spec.schema import ResourcesConfig
from slutune.spec.space import ParamValues
from slutune.training.protocol import EpochDecision, EpochResult, TrainingContext


class TrialScheduler(ABC):
    """Implements `TrialReporter`. A thread that changes its state must hold `lock`."""

    def __init__(
        self,
        resolved_spec: ResolvedSpec,
        study: StudyStore,
        context: TrainingContext,
        stop_event: threading.Event,
        time_budget: TimeBudget,
    ) -> None:
        """`context` has the encoders of all candidates."""
        self.resolved_spec = resolved_spec
        self.study = study
        self.context = context
        self.contexts = {
            candidate.key: replace(
                context,
                method_name=candidate.method_name,
                method=candidate.method,
                task=resolved_spec.select_task(context.task, candidate),
            )
            for candidate in resolved_spec.candidates
        }
        """Each candidate's context, by its key."""
        self.lock = threading.Lock()
        self.time_budget = time_budget
        self.retry_policies = {key: RetryPolicy() for key in self.contexts}
        self.concurrency = 1
        """The number of cohorts that the cluster can train at a time."""
        self.member_capacities: dict[str, float] = {}
        """How many members of a candidate fit in one worker's memory, if that was measured."""
        self.active_resources: ResourcesConfig | None = None
        """If it is set, only cohorts that need these resources are assigned."""
        self.flops_per_second = CPU_FLOPS_PER_SECOND
        """The nominal throughput of one cohort's workers."""
        self._training_clock = TrainingClock(study)
        self.fatal_error: SweepError | None = None
        """The first storage failure of a worker. It stops the sweep and fails no trial."""
        self.activity = ""
        """The latest work that a cohort reported before its first epoch, such as pre-training."""
        self.messages: list[str] = []
        self._stop_event = stop_event
        self._queue = CohortQueue()
        self._epoch_progress: dict[int, float] = {}

    @property
    @abstractmethod
    def trials(self) -> list[TrialRecord]:
        """The trials that count towards `trial_budget`."""

    @property
    @abstractmethod
    def trial_budget(self) -> float: ...

    @property
    @abstractmethod
    def remaining_seconds(self) -> float:
        """The time until this scheduler's trials must end."""

    @property
    @abstractmethod
    def is_deadline_exceeded(self) -> bool:
        """Whether the running cohorts must be aborted in the middle of an epoch."""

    @abstractmethod
    def select_candidate(self) -> Candidate | None:
        """Return the candidate of the next cohort, or None if there is no work."""

    @abstractmethod
    def _create_cohort(self, candidate: Candidate) -> TrialNumbers:
        """Add the trials of a new cohort to the study."""

    @abstractmethod
    def _decide_after_epoch(self, epochs: Mapping[int, EpochResult]) -> EpochDecision:
        """Return the decision on `epochs`, which the study has just recorded."""

    @property
    def is_stopping(self) -> bool:
        return self._stop_event.is_set() or self.fatal_error is not None

    @property
    def has_work(self) -> bool:
        return self.select_candidate() is not None

    @property
    def can_assign(self) -> bool:
        """Whether `assign_cohort` would return a cohort."""
        return self._select_active_candidate() is not None

    @property
    def max_concurrency(self) -> float:
        return math.inf

    def get_cohort_size(self, candidate: Candidate) -> int:
        """Return the maximum size of a new cohort of `candidate`."""
        member_capacity = self.member_capacities.get(candidate.key, math.inf)
        planned_size = self._plan_cohort_size(candidate, member_capacity)
        return min(planned_size, self.retry_policies[candidate.key].max_cohort_size)

    def count_remaining_cohorts(self) -> float:
        """Return a lower bound on the number of cohorts that could be assigned now."""
        cohort_size = max(map(self.get_cohort_size, self.resolved_spec.candidates))
        new_count = (self.trial_budget - len(self.trials)) / cohort_size
        return len(self._queue.pending) + (
            math.ceil(new_count) if new_count < math.inf else math.inf
        )

    def estimate_post_trial_seconds(self) -> float:
        """Estimate the time that the command needs after this scheduler's trials."""
        return self.time_budget.finalization_seconds

    def raise_persistent_failure(self) -> None:
        if trial := self._find_persistent_failure():
            raise SweepError(
                f"Too many consecutive trials failed. The first error, in {trial.name}:\n"
                f"{trial.note}"
            )

    def get_params(self, trial: TrialRecord) -> ParamValues:
        """Return all parameters of `trial`, searched and fixed."""
        return self.resolved_spec.get_candidate(trial.candidate).space.resolve_params(trial.params)

    def get_epoch_progress(self, trial: TrialRecord) -> float:
        """Return the number of epochs that `trial` has trained, including a partial one."""
        return max(len(trial.epochs), self._epoch_progress.get(trial.number, 0))

    def assign_cohort(self, tune_trial_id: str) -> CandidateCohort | None:
        """Return a pending cohort, or else a new one within the budgets."""
        if (candidate := self._select_active_candidate()) is None:
            return None
        self._training_clock.start_clock()
        if not self._queue.pending:
            self._queue.pending.append(self._create_cohort(candidate))
        trials = [self.study.trials[number] for number in self._queue.assign_next(tune_trial_id)]
        members = {trial.number: self.get_params(trial) for trial in trials}
        peak_params = [] if candidate.key in self.member_capacities else candidate.get_peak_params()
        return CandidateCohort(trials[0].seed, members, candidate.key, peak_params)

    def release_cohort(self, tune_trial_id: str, failure: WorkerFailure = WORKER_CRASH) -> None:
        """Requeue or fail the trials that `tune_trial_id` left unfinished because of `failure`."""
        trials = [self.study.trials[number] for number in self._queue.release_cohort(tune_trial_id)]
        unfinished = [trial.number for trial in trials if trial.state == "running"]
        self.fatal_error = self.fatal_error or failure.to_fatal_error()
        if unfinished and self._should_pause():
            self._queue.push_front([unfinished])
        elif unfinished:
            self._retry_cohort(unfinished, failure)
        if not self._queue.assigned:
            self._training_clock.stop_clock()
        self.time_budget.record_elapsed_seconds()

    def record_member_capacity(self, candidate: str, member_capacity: float) -> None:
        self.member_capacities[candidate] = member_capacity

    def working(self, activity: str) -> bool:
        self.activity = activity
        return self.is_stopping or self.is_deadline_exceeded

    def note(self, text: str) -> None:
        if text not in self.messages:
            self.messages.append(text)

    def report_progress(self, trial_numbers: Collection[int], epochs_done: float) -> None:
        self._epoch_progress.update(dict.fromkeys(trial_numbers, epochs_done))

    def report_epochs(self, epochs: Mapping[int, EpochResult]) -> EpochDecision:
        for number, epoch in epochs.items():
            self.study.record_epoch(number, epoch)
        self._training_clock.record_elapsed_seconds()
        self.time_budget.record_elapsed_seconds()
        return self._decide_after_epoch(epochs)

    def complete_trial(self, trial_number: int, best_epoch: EpochResult) -> None:
        self._finish_trial(trial_number, "complete", best_epoch)

    def fail_trial(self, trial_number: int, error: str) -> None:
        self._finish_trial(trial_number, "failed", note=error)

    def delete_models_except(self, trial_numbers: Collection[int]) -> None:
        """Delete the files of every finished trial that is not in `trial_numbers`."""
        directory = self.context.trials_directory
        for number in map(int, directory.list_names()):
            if number not in trial_numbers and self.study.trials[number].state != "running":
                (directory / number).remove_tree()

    def _plan_cohort_size(self, candidate: Candidate, member_capacity: float) -> int:
        return compute_max_cohort_size(self.resolved_spec, member_capacity)

    def _select_active_candidate(self) -> Candidate | None:
        candidate = self.select_candidate()
        is_active = candidate and self.active_resources in (None, candidate.resources)
        return candidate if is_active else None

    def _get_pending_candidate(self) -> Candidate | None:
        """Return the candidate of the first pending cohort, if there is one."""
        for numbers in list(self._queue.pending)[:1]:  # Another thread may change the queue.
            return self.resolved_spec.get_candidate(self.study.trials[numbers[0]].candidate)
        return None

    def _find_persistent_failure(self) -> TrialRecord | None:
        failures = (policy.get_persistent_failure() for policy in self.retry_policies.values())
        return next(filter(None, failures), None)

    def _should_pause(self) -> bool:
        return self.is_stopping or self.is_deadline_exceeded

    def _retry_cohort(self, numbers: TrialNumbers, failure: WorkerFailure) -> None:
        trials = [self.study.trials[number] for number in numbers]
        cohort_name = f"the cohort of {trials[0].name}"
        retry_policy = self.retry_policies[trials[0].candidate]
        match retry_policy.select_action(trials, failure, self.activity):
            case "resume":
                self.messages.append(f"A worker exited; {cohort_name} resumes from its checkpoint.")
                self._queue.push_front([numbers])
            case "split":
                half_size = math.ceil(len(numbers) / 2)
                self.messages.append(
                    f"Out of memory in {cohort_name}. Cohorts now have up to {half_size} trials."
                )
                self._queue.push_front([numbers[:half_size], numbers[half_size:]])
            case "isolate":
                self._queue.pending.extend([number] for number in numbers)
            case "fail":
                self.fail_trial(numbers[0], failure.message)
                retry_policy.record_failure(self.study.trials[numbers[0]])

    def _finish_trial(
        self, number: int, state: TrialState, best_epoch: EpochResult | None = None, note: str = ""
    ) -> None:
        self.study.finish_trial(number, state, best_epoch, note)
        self.context.get_checkpoint_directory(number).remove_tree()
        if state != "failed":
            self.retry_policies[self.study.trials[number].candidate].record_success()
