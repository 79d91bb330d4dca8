"""The scheduler of the search: it samples trials within the budgets, and prunes them."""

import itertools
import math
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

from slutune.data.table import count_rows
from slutune.results.records import (
    COMPLETE_STATES,
    TrialRecord,
    TrialState,
    rank_trials,
    select_best_per_candidate,
)
from slutune.search.candidate_selection import CandidateSelector, CandidateState
from slutune.search.cohort_queue import TrialNumbers
from slutune.search.cohort_sizing import compute_max_concurrency, compute_search_cohort_size
from slutune.search.pruning import LearningCurve, should_prune
from slutune.search.sampling import build_distributions, sample_cohort
from slutune.search.scheduler import TrialScheduler
from slutune.search.study_store import StudyStore
from slutune.search.time_budget import TimeBudget
from slutune.search.training_cost import TrainingCost, estimate_training_cost
from slutune.spec.candidates import Candidate
from slutune.spec.resolved import ResolvedSpec
from slutune.training.protocol import EpochDecision, EpochResult, TrainingContext

RETAINED_MODEL_COUNT = 3
_MAX_VERDICT_TIME_FRACTION = 0.5
_ENSEMBLE_GAIN_WEIGHT = 0.25
# Starting a worker, writing the report and registering the model, estimated for two cores.
_FINALIZATION_SECONDS = 16
_EVALUATION_PASS_COUNT = 3
_MAX_CROSS_VALIDATED_TRIALS = 4


class SearchScheduler(TrialScheduler):
    def __init__(
        self,
        resolved_spec: ResolvedSpec,
        study: StudyStore,
        context: TrainingContext,
        stop_event: threading.Event,
        time_budget: TimeBudget,
    ) -> None:
        super().__init__(resolved_spec, study, context, stop_event, time_budget)
        self.excluded_candidates: dict[str, str] = {}
        """The reason why a candidate gets no new trial, by its key."""
        self._config = resolved_spec.spec.search
        self._truncated_numbers: set[int] = set()
        self._prepared_at = 0.0
        """The Unix time at which a stage or a pre-training last reported."""
        self._exhaustion_cache: dict[tuple[str, int], bool] = {}
        self._queue.restore_pending(self.trials)
        # The budget is checked before a resumed sweep has workers, whose throughput may be a GPU's.
        self.flops_per_second = study.flops_per_second or self.flops_per_second
        self._update_finalization_seconds()

    @property
    def trials(self) -> list[TrialRecord]:
        return list(self.study.trials)

    @property
    def trial_budget(self) -> float:
        return self.resolved_spec.trial_budget

    @property
    def remaining_seconds(self) -> float:
        budget = self.time_budget
        if budget.limit_seconds == math.inf:
            return math.inf
        total_training_seconds = max(0, self.study.seconds + budget.training_seconds)
        max_verdict_seconds = _MAX_VERDICT_TIME_FRACTION * total_training_seconds
        return budget.training_seconds - min(self._estimate_verdict_seconds(), max_verdict_seconds)

    @property
    def is_deadline_exceeded(self) -> bool:
        return self.remaining_seconds < -self.time_budget.grace_seconds and self._has_model()

    @property
    def max_concurrency(self) -> float:
        cohort_size = max(map(self.get_cohort_size, self.resolved_spec.candidates))
        return compute_max_concurrency(self.resolved_spec, cohort_size)

    def estimate_post_trial_seconds(self) -> float:
        return super().estimate_post_trial_seconds() + self._estimate_verdict_seconds()

    def select_candidate(self) -> Candidate | None:
        """Until a trial has completed, the time budget does not prevent a cohort."""
        has_model, remaining_seconds = self._has_model(), self.remaining_seconds
        if self.is_stopping or (has_model and remaining_seconds <= 0):
            return None
        if pending_candidate := self._get_pending_candidate():
            return pending_candidate
        if len(self.study.trials) >= self.trial_budget:
            return None
        selector = self._create_selector()
        available = [state for state in selector.states if self._is_available(state)]
        if len(selector.states) > 1:
            candidate = selector.select_candidate(available)
        else:
            feasible_states = (
                s for s in available if self._get_epoch_seconds(s.trials) < remaining_seconds
            )
            candidate = next((state.candidate for state in feasible_states), None)
        if candidate or has_model or self._queue.assigned or not available:
            return candidate
        return min(available, key=CandidateState.get_nominal_seconds).candidate

    def select_cross_validation_trials(
        self, ranked_trials: Sequence[TrialRecord]
    ) -> list[TrialRecord]:
        """Return the best trials of the top candidates, if `search.folds` is to rank them."""
        best_trials = list(select_best_per_candidate(ranked_trials).values())[
            :_MAX_CROSS_VALIDATED_TRIALS
        ]
        return best_trials if self._config.folds and len(best_trials) > 1 else []

    def has_time_for_folds(self, trials: Sequence[TrialRecord]) -> bool:
        budget = self.time_budget
        available_seconds = budget.remaining_seconds + budget.grace_seconds
        return self._estimate_fold_seconds(trials) + _FINALIZATION_SECONDS <= available_seconds

    def raise_persistent_failure(self) -> None:
        if len(self.resolved_spec.candidates) == 1:  # Otherwise the other candidates continue.
            super().raise_persistent_failure()

    def working(self, activity: str) -> bool:
        self._prepared_at = time.time()
        return super().working(activity)

    def complete_trial(self, trial_number: int, best_epoch: EpochResult) -> None:
        trial = self.study.trials[trial_number]
        has_epochs_left = len(trial.epochs) < self.get_params(trial)["epochs"]
        is_truncated = has_epochs_left and trial_number in self._truncated_numbers
        note = "The time budget ran out." if is_truncated else ""
        self._finish_trial(trial_number, "complete", best_epoch, note)

    @cached_property
    def _training_costs(self) -> dict[str, TrainingCost]:
        test_row_count = count_rows(self.resolved_spec.table)["test"]
        return {
            candidate.key: estimate_training_cost(
                candidate, self.contexts[candidate.key].task, test_row_count
            )
            for candidate in self.resolved_spec.candidates
        }

    def _create_selector(self) -> CandidateSelector:
        history, spec = self.study.history, self.resolved_spec.spec
        states = [
            CandidateState.from_history(candidate, self._training_costs[candidate.key], history)
            for candidate in self.resolved_spec.candidates
        ]
        candidate_gain_weight = _ENSEMBLE_GAIN_WEIGHT if spec.uses_ensemble else 0
        if self._config.secondary_objectives or self._config.limits:
            candidate_gain_weight = 1
        return CandidateSelector(
            states, self.remaining_seconds, self.flops_per_second, candidate_gain_weight
        )

    def _has_model(self) -> bool:
        return any(trial.state == "complete" for trial in self.study.trials)

    def _is_available(self, state: CandidateState) -> bool:
        key = state.candidate.key
        if key in self.excluded_candidates or self.retry_policies[key].get_persistent_failure():
            return False
        if state.has_only_failed and len(self.resolved_spec.candidates) > 1:
            return False
        return not self._is_space_exhausted(state.candidate, state.trials)

    def _is_space_exhausted(self, candidate: Candidate, trials: Sequence[TrialRecord]) -> bool:
        space, cache_key = candidate.space, (candidate.key, len(trials))
        if all(len(trial.params) == len(space.searched) for trial in trials):
            return len(trials) >= space.size
        # Samples that differ only in inactive parameters are one trial, so the size is too large.
        if cache_key not in self._exhaustion_cache:
            samples = sample_cohort(candidate, self._config, self.study.history, size=1)
            self._exhaustion_cache[cache_key] = not samples
        return self._exhaustion_cache[cache_key]

    def _get_epoch_seconds(self, trials: Sequence[TrialRecord]) -> float:
        """Return the shortest time that one of `trials` needed to finish its first epoch."""
        durations = (trial.epochs[0].time - trial.started_at for trial in trials if trial.epochs)
        return max(0, min(min(durations, default=0), self.study.seconds))

    def _update_finalization_seconds(self) -> None:
        scored_keys = {trial.candidate for trial in self.study.trials if trial.dev}
        flop_count = sum(self._training_costs[key].evaluation_flops for key in scored_keys)
        evaluation_seconds = _EVALUATION_PASS_COUNT * flop_count / self.flops_per_second
        top_trials = self.select_cross_validation_trials(
            rank_trials(self.study.history, COMPLETE_STATES)
        )
        budget, seconds = self.time_budget, _FINALIZATION_SECONDS + evaluation_seconds
        seconds_with_folds = seconds + self._estimate_fold_seconds(top_trials)
        # Cross-validation that exceeds the maximum is skipped, so the search uses its time.
        has_time_for_folds = seconds_with_folds <= budget.max_reserved_seconds
        budget.finalization_seconds = seconds_with_folds if has_time_for_folds else seconds

    def _estimate_fold_seconds(self, trials: Sequence[TrialRecord]) -> float:
        candidates = (self.resolved_spec.get_candidate(trial.candidate) for trial in trials)
        states = (
            CandidateState.from_history(c, self._training_costs[c.key], self.study.history)
            for c in candidates
        )
        return (self._config.folds or 0) * sum(state.trial_seconds or 0 for state in states)

    def _estimate_verdict_seconds(self) -> float:
        """Extrapolate from the search's time per trial or per cohort, whichever predicts more.

        On a GPU, a cohort's time barely depends on its size.
        """
        if (verdict := self._config.verdict) is None:
            return 0
        epoch_fractions = defaultdict(list)
        for trial in self.trials:
            fraction = len(trial.epochs) / self.get_params(trial)["epochs"]
            epoch_fractions[trial.cohort].append(fraction)
        trial_count = sum(map(sum, epoch_fractions.values()))
        cohort_count = sum(map(max, epoch_fractions.values()))
        if not trial_count:
            return 0
        # Each seed has two cohorts: the method's and the baseline's.
        ratio = max(verdict.run_count / trial_count, 2 * verdict.seeds / cohort_count)
        return self.study.seconds * ratio

    def _plan_cohort_size(self, candidate: Candidate, member_capacity: float) -> int:
        return compute_search_cohort_size(
            self.resolved_spec, candidate, self.concurrency, member_capacity
        )

    def _create_cohort(self, candidate: Candidate) -> TrialNumbers:
        first_number = len(self.study.trials)
        size = min(self.get_cohort_size(candidate), self.trial_budget - first_number)
        if len(self.resolved_spec.candidates) > 1:
            selector = self._create_selector()
            state = selector.states[self.resolved_spec.candidates.index(candidate)]
            # A candidate's first trial runs alone, and each cohort at most doubles its trial count.
            size = max(1, min(size, len(state.trials), selector.compute_cohort_size_limit(state)))
        distributions = build_distributions(candidate.space)
        return [
            self.study.add_trial(
                first_number, self._config.seed, params, distributions, candidate=candidate.key
            ).number
            for params in sample_cohort(candidate, self._config, self.study.history, int(size))
        ]

    def _decide_after_epoch(self, epochs: Mapping[int, EpochResult]) -> EpochDecision:
        # A trial that is replaying epochs must not finish before the last one in the study.
        up_to_date = [
            number
            for number, epoch in epochs.items()
            if epoch.number == len(self.study.trials[number].epochs)
        ]
        pruned = {number for number in up_to_date if self._should_prune(number)}
        for number in sorted(pruned):
            self._finish_trial(number, "pruned")
        self.study.record_flops_per_second(self.flops_per_second)
        self._update_finalization_seconds()
        trials = [self.study.trials[number] for number in up_to_date]
        should_finish = len(trials) == len(epochs) and not all(
            map(self._has_time_for_epoch, trials)
        )
        if should_finish:
            self._truncated_numbers.update(epochs)
        return EpochDecision(frozenset(epochs.keys() - pruned), should_finish, self.is_stopping)

    def _has_time_for_epoch(self, trial: TrialRecord) -> bool:
        """Return whether another epoch would end within the time budget."""
        times = [epoch.time for epoch in trial.epochs]
        # With concurrent cohorts, `_prepared_at` may be the time of another cohort's report.
        is_prepared = self.concurrency == 1 and trial.started_at < self._prepared_at < times[0]
        times.insert(0, self._prepared_at if is_prepared else trial.started_at)
        # The shortest interval excludes the downtime of a resumed sweep.
        epoch_seconds = min(end - start for start, end in itertools.pairwise(times))
        return max(0, min(epoch_seconds, self.study.seconds)) < self.remaining_seconds

    def _should_prune(self, number: int) -> bool:
        """Compare a trial with those of its own candidate, whose first trial is never pruned."""
        config, trial = self._config.halving, self.study.trials[number]
        trials = [other for other in self.study.trials if other.candidate == trial.candidate]
        if config is None or number == trials[0].number:
            return False
        all_curves = (self._build_curve(other) for other in trials if other.state != "failed")
        return should_prune(config, self.study.objective, self._build_curve(trial), all_curves)

    def _build_curve(self, trial: TrialRecord) -> LearningCurve:
        scores = [epoch.dev for epoch in trial.epochs]
        return LearningCurve(scores, self.get_params(trial)["epochs"])

    def _finish_trial(
        self, number: int, state: TrialState, best_epoch: EpochResult | None = None, note: str = ""
    ) -> None:
        """Also bound the disk usage: only a few finished trials per candidate keep their models."""
        super()._finish_trial(number, state, best_epoch, note)
        self._update_finalization_seconds()
        ranked_trials = rank_trials(self.study.history, COMPLETE_STATES)
        retained_numbers = set()
        for key in self.contexts:
            trials = [trial for trial in ranked_trials if trial.candidate == key]
            retained_numbers |= {trial.number for trial in trials[:RETAINED_MODEL_COUNT]}
            if self._config.limits or self._config.secondary_objectives:
                retained_numbers |= set(self._list_smaller_models(trials))
        self.delete_models_except(retained_numbers)

    def _list_smaller_models(self, ranked_trials: Sequence[TrialRecord]) -> Iterator[int]:
        """Yield each trial whose stored model is smaller than those of all better trials."""
        smallest_size = math.inf
        for trial in ranked_trials:
            entries = self.context.get_model_directory(trial.number).list_entries()
            if 0 < (size := sum(entry.size or 0 for entry in entries)) < smallest_size:
                smallest_size = size
                yield trial.number
