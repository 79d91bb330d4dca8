"""Tracks which unfinished cohorts are pending, and which are assigned to a Ray Tune trial."""

from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from slutune.methods.base import Params
from slutune.results.records import TrialRecord
from slutune.training.protocol import Cohort

type TrialNumbers = list[int]


@dataclass(frozen=True)
class CandidateCohort(Cohort):
    candidate: str
    """The key of the candidate that all members belong to."""
    peak_params: Sequence[Params]
    """The candidate's, if its stages have yet to run and its memory to be measured."""


class CohortQueue:
    def __init__(self) -> None:
        self.pending: deque[TrialNumbers] = deque()
        self.assigned: dict[str, TrialNumbers] = {}
        """By Tune trial id."""

    def restore_pending(self, trials: Iterable[TrialRecord]) -> None:
        """Replace the pending cohorts with the unfinished `trials`, in their stored cohorts."""
        cohorts: dict[int, TrialNumbers] = defaultdict(list)
        for trial in trials:
            if trial.state == "running":
                cohorts[trial.cohort].append(trial.number)
        self.pending = deque(cohorts.values())

    def push_front(self, cohorts: Sequence[TrialNumbers]) -> None:
        self.pending.extendleft(reversed(cohorts))

    def assign_next(self, tune_trial_id: str) -> TrialNumbers:
        self.assigned[tune_trial_id] = self.pending.popleft()
        return self.assigned[tune_trial_id]

    def release_cohort(self, tune_trial_id: str) -> TrialNumbers:
        """Return the cohort of `tune_trial_id`. It is empty if it was released before."""
        return self.assigned.pop(tune_trial_id, [])
