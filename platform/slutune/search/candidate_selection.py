"""Selects the candidate of the next cohort.

Each candidate first runs one trial, cheapest first. The remaining budget then goes to the highest
expected gain per second. Without a time budget, the seconds are estimates that depend only on the
spec and the data, so that a seed repeats a sweep.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from slutune.results.records import TrialHistory, TrialRecord
from slutune.search.training_cost import TrainingCost
from slutune.spec.candidates import Candidate
from slutune.spec.hardware import CPU_FLOPS_PER_SECOND

_PRIOR_DEVIATION = 0.01
"""The standard deviation of a candidate's dev scores, before it has several."""
_MAX_FAILURES_WITHOUT_SCORE = 2
_MIN_TRAINED_FRACTION = 0.5
"""A trial starts only if the remaining time allows this fraction of its epochs."""
_STANDARD_NORMAL = statistics.NormalDist()


@dataclass(frozen=True)
class CandidateState:
    """A candidate's trials so far."""

    candidate: Candidate
    cost: TrainingCost
    trials: Sequence[TrialRecord]
    values: Sequence[float]
    """The objective values of the scored trials."""
    trial_seconds: float | None
    """The measured time per trial, if a trial has completed."""

    @classmethod
    def from_history(
        cls, candidate: Candidate, cost: TrainingCost, history: TrialHistory
    ) -> CandidateState:
        trials = [trial for trial in history.trials if trial.candidate == candidate.key]
        values = [value for trial in trials if (value := history.get_value(trial)) is not None]
        cohorts = defaultdict(list)
        for trial in trials:
            cohorts[trial.cohort].append(trial)
        durations = [
            # A cohort that was resumed includes the downtime, which the study's time does not.
            min(max(t.ended_at or 0 for t in members) - members[0].started_at, history.seconds)
            / len(members)
            for members in cohorts.values()
            if any(trial.state == "complete" for trial in members)
        ]
        trial_seconds = statistics.median_low(durations) if durations else None
        return cls(candidate, cost, trials, values, trial_seconds)

    @property
    def has_only_failed(self) -> bool:
        failure_count = sum(trial.state == "failed" for trial in self.trials)
        return failure_count >= _MAX_FAILURES_WITHOUT_SCORE and not self.values

    def get_nominal_seconds(self) -> float:
        """Return a time per trial that is the same on every machine."""
        return self.cost.estimate_seconds(CPU_FLOPS_PER_SECOND)


@dataclass(frozen=True)
class CandidateSelector:
    states: Sequence[CandidateState]
    remaining_seconds: float
    """Infinite without a time budget."""
    flops_per_second: float
    candidate_gain_weight: float
    """The value of improving a candidate that is not the best, as for an ensemble or a front."""

    def select_candidate(self, available: Sequence[CandidateState]) -> Candidate | None:
        """Select from `available`. Return None if none has time for a trial."""
        feasible_states = [state for state in available if self.compute_cohort_size_limit(state)]
        if unstarted_states := [state for state in feasible_states if not state.trials]:
            priority_states = [state for state in unstarted_states if state.candidate.has_priority]
            return min(
                priority_states or unstarted_states, key=CandidateState.get_nominal_seconds
            ).candidate
        if not feasible_states:
            return None
        return max(feasible_states, key=self._compute_gain_per_second).candidate

    def compute_cohort_size_limit(self, state: CandidateState) -> float:
        """Return the size limit of a cohort, which uses at most half of the remaining time."""
        trial_count = self.remaining_seconds / self.estimate_trial_seconds(state)
        cost, throughput = state.cost, self.flops_per_second
        # Neither an epoch nor a stage can be truncated.
        fraction = max(_MIN_TRAINED_FRACTION, 1 / cost.epoch_count)
        if not state.trials:
            fraction += (
                (1 - fraction) * cost.stage_flops / throughput / cost.estimate_seconds(throughput)
            )
        return max(1, trial_count / 2) if trial_count >= fraction else 0

    def estimate_trial_seconds(self, state: CandidateState) -> float:
        if self.remaining_seconds == math.inf:
            return state.get_nominal_seconds()
        if state.trial_seconds is not None:
            return max(state.trial_seconds, 1e-3)
        return self.get_time_factor(state) * state.cost.estimate_seconds(self.flops_per_second)

    def get_time_factor(self, state: CandidateState) -> float:
        """Return the measured over the estimated time of the method's most expensive candidate."""
        times = [
            (other.cost.estimate_seconds(self.flops_per_second), other.trial_seconds)
            for other in self.states
            if other.candidate.method_name == state.candidate.method_name and other.trial_seconds
        ]
        estimated_seconds, measured_seconds = max(times, default=(1, 1))
        return measured_seconds / estimated_seconds

    def _compute_gain_per_second(self, state: CandidateState) -> float:
        best_value = max((value for other in self.states for value in other.values), default=0)
        candidate_value = max(state.values, default=best_value)
        # Estimate the deviation from the upper half of the values only.
        top_values = sorted(state.values)[len(state.values) // 2 :]
        squared_gaps = [(candidate_value - value) ** 2 for value in top_values]
        deviation = math.sqrt(statistics.fmean([_PRIOR_DEVIATION**2, *squared_gaps]))
        gain = _compute_expected_improvement(best_value - candidate_value, deviation)
        gain += self.candidate_gain_weight * _compute_expected_improvement(0, deviation)
        # The probability that a new trial is the best of n + 1 is 1 / (n + 1).
        return gain / (len(state.trials) + 1) / self.estimate_trial_seconds(state)


def _compute_expected_improvement(gap: float, deviation: float) -> float:
    """Return the mean of max(0, x - gap), where x is normal with mean 0."""
    z = gap / deviation
    return deviation * (_STANDARD_NORMAL.pdf(z) - z * _STANDARD_NORMAL.cdf(-z))
