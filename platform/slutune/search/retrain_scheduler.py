"""The scheduler of retraining runs on fresh seeds, for verdicts and ablations.

A run is identified by its parameters and its seed, so a repeated request reuses the finished run.
"""

import math
import threading
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from slutune.comparison.arms import Arm
from slutune.core.hashing import hash_json
from slutune.methods.model_files import is_model_intact
from slutune.results.records import TrialRecord, TrialRole
from slutune.search.cohort_queue import TrialNumbers
from slutune.search.scheduler import TrialScheduler
from slutune.search.study_store import StudyStore
from slutune.search.time_budget import TimeBudget
from slutune.spec.candidates import Candidate
from slutune.spec.resolved import ResolvedSpec
from slutune.spec.space import ParamValues
from slutune.training.protocol import DIVERGED_MESSAGE, EpochDecision, EpochResult, TrainingContext

_MAX_ATTEMPTS = 3  # Each invocation of the sweep makes one attempt.


class _RunRequest(NamedTuple):
    arm: Arm
    seed: int


class RetrainScheduler(TrialScheduler):
    def __init__(
        self,
        resolved_spec: ResolvedSpec,
        study: StudyStore,
        context: TrainingContext,
        stop_event: threading.Event,
        time_budget: TimeBudget,
    ) -> None:
        super().__init__(resolved_spec, study, context, stop_event, time_budget)
        self._role: TrialRole = "verdict"
        self._is_time_limited = False
        self._epoch_limit = math.inf
        self._requests: dict[str, _RunRequest] = {}
        self._run_numbers: dict[str, int] = {}
        failure_counts: Counter[str] = Counter()
        for run in study.trials:
            key = self._hash_stored_run(run)
            self._run_numbers[key] = run.number
            if run.state == "failed" and not run.note.startswith(DIVERGED_MESSAGE):
                failure_counts[key] += 1
                if failure_counts[key] < _MAX_ATTEMPTS:  # The failure may have been transient.
                    del self._run_numbers[key]

    def request_runs(
        self,
        arms: Sequence[Arm],
        seeds: Sequence[int],
        role: TrialRole,
        *,
        is_time_limited: bool = False,
        requires_models: bool = False,
        epoch_limit: float = math.inf,
    ) -> None:
        """Replace the pending work with one run for each arm and seed, ordered by seed.

        With `is_time_limited`, `search.minutes` applies. With `requires_models`, a run whose
        model is missing or corrupt is trained again. Each run completes after `epoch_limit` epochs.
        """
        self._epoch_limit = epoch_limit
        self._role, self._is_time_limited, self._requests = role, is_time_limited, {}
        for seed in seeds:
            for arm in arms:
                key = _hash_run(arm.candidate, arm.params, seed)
                self._requests.setdefault(key, _RunRequest(arm, seed))
        for run in self.trials if requires_models else ():
            model_directory = self.context.get_model_directory(run.number)
            if run.state == "complete" and not is_model_intact(model_directory):
                del self._run_numbers[self._hash_stored_run(run)]
        self._queue.restore_pending(self.trials)

    def find_run(self, arm: Arm, seed: int) -> TrialRecord | None:
        number = self._run_numbers.get(_hash_run(arm.candidate, arm.params, seed))
        return None if number is None else self.study.trials[number]

    @property
    def trials(self) -> list[TrialRecord]:
        numbers = (self._run_numbers.get(key) for key in self._requests)
        return [self.study.trials[number] for number in numbers if number is not None]

    @property
    def trial_budget(self) -> float:
        return len(self._requests)

    @property
    def remaining_seconds(self) -> float:
        return self.time_budget.training_seconds if self._is_time_limited else math.inf

    @property
    def is_deadline_exceeded(self) -> bool:
        return self.remaining_seconds < -self.time_budget.grace_seconds

    def select_candidate(self) -> Candidate | None:
        if self._should_pause() or self._find_persistent_failure():
            return None
        new_arms = (arm for key, (arm, _) in self._requests.items() if key not in self._run_numbers)
        new_candidates = (self.resolved_spec.get_candidate(arm.candidate) for arm in new_arms)
        return self._get_pending_candidate() or next(new_candidates, None)

    def _create_cohort(self, candidate: Candidate) -> TrialNumbers:
        per_member = candidate.method.per_member
        cohort_keys = {
            key: _hash_run(
                arm.candidate, {k: v for k, v in arm.params.items() if k not in per_member}, seed
            )
            for key, (arm, seed) in self._requests.items()
            if key not in self._run_numbers
        }
        first_cohort_key = next(iter(cohort_keys.values()))
        keys = [key for key, cohort_key in cohort_keys.items() if cohort_key == first_cohort_key]
        first_number = len(self.study.trials)
        for key in keys[: self.get_cohort_size(candidate)]:
            arm, seed = self._requests[key]
            run = self.study.add_trial(
                first_number, seed, arm.params, {}, self._role, arm.name, candidate.key
            )
            self._run_numbers[key] = run.number
        return list(range(first_number, len(self.study.trials)))

    def _decide_after_epoch(self, epochs: Mapping[int, EpochResult]) -> EpochDecision:
        should_finish = any(epoch.number >= self._epoch_limit for epoch in epochs.values())
        return EpochDecision(frozenset(epochs), should_finish, self._should_pause())

    def _should_pause(self) -> bool:
        """Also pause when time runs out, because a truncated run would bias the comparison."""
        return self.is_stopping or self.remaining_seconds <= 0

    def _hash_stored_run(self, run: TrialRecord) -> str:
        return _hash_run(run.candidate, self.get_params(run), run.seed)


def _hash_run(candidate: str, params: ParamValues, seed: int) -> str:
    """Return a run's key. Integers are hashed as floats, so that 0 equals 0.0."""
    canonical = {name: float(v) if type(v) is int else v for name, v in params.items()}
    return hash_json([candidate, canonical, seed])
