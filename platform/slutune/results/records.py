"""Trial records, and the selection of the best trial."""

import time
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Annotated, Literal, Self, get_args

from pydantic import BaseModel, ConfigDict, Field

from slutune.metrics.objective import Objective, ObjectiveName, Scores
from slutune.spec.space import ParamValues
from slutune.training.protocol import EpochResult

SWEEP_FORMAT = 2
DEFAULT_TRIAL_NUMBER = 0
"""The trial that has the paper's value of each searched parameter. It is never pruned."""

TrialState = Literal["running", "complete", "pruned", "failed"]
TrialRole = Literal["trial", "verdict", "ablation"]

COMPLETE_STATES: frozenset[TrialState] = frozenset({"complete"})
SCORED_STATES: frozenset[TrialState] = frozenset({"running", "complete", "pruned"})


def is_empty(value: object) -> bool:
    """The `exclude_if` of a field that stored JSON has only where it applies."""
    return not value


class Record(BaseModel):
    """An immutable result. A field's alias, or else its name, is its key in stored JSON."""

    model_config = ConfigDict(
        frozen=True, validate_by_name=True, serialize_by_alias=True, defer_build=True
    )


class TrialRecord(Record):
    """A trial of the search, or a retraining run on a fresh seed."""

    number: int
    cohort: int
    """The number of the first trial in its cohort."""
    seed: int
    params: Annotated[ParamValues, Field(alias="point")]
    """The active searched parameters of a trial, or all parameters of a retraining run."""
    candidate: str = Field(default="", exclude_if=is_empty)
    """The name of its candidate. Empty in a sweep whose spec has `method`."""
    role: TrialRole = "trial"
    arm: str = ""
    """The name of a retraining run's arm. Empty for a trial of the search."""
    started_at: Annotated[float, Field(alias="started")] = Field(default_factory=time.time)
    state: TrialState = "running"
    epochs: tuple[EpochResult, ...] = ()
    best_epoch: Annotated[EpochResult | None, Field(alias="best")] = None
    note: str = ""
    """The error of a failed trial, or the reason why a complete trial stopped early."""
    ended_at: Annotated[float | None, Field(alias="ended")] = None

    @property
    def name(self) -> str:
        return f"{self.arm}, seed {self.seed}" if self.arm else f"trial {self.number}"

    @property
    def dev(self) -> Scores:
        """The dev scores of the best epoch. Empty if the trial failed or has finished no epoch."""
        return self.best_epoch.dev if self.best_epoch and self.state != "failed" else {}


class TrialHistory(Record):
    """The trials of one study at one point in time."""

    objective: ObjectiveName
    trials: tuple[TrialRecord, ...] = ()
    """Indexed by trial number."""
    seconds: float = 0.0
    """The training time, summed over all invocations of the sweep."""
    distributions: dict[str, str] = Field(default_factory=dict)
    """The distribution of each searched parameter, in Optuna's JSON format, by its name in the
    study. With `candidates`, that name is `CANDIDATE.PARAMETER`."""

    def select_candidate(self, candidate: str) -> Self:
        """Return the trials of `candidate`, which are then not indexed by trial number.

        The result has the distributions of the parameters that are active in all of these trials,
        by their keys in `TrialRecord.params`.
        """
        trials = tuple(trial for trial in self.trials if trial.candidate == candidate)
        distributions = {
            name: self.distributions[qualify_param_name(candidate, name)]
            for name in (trials[0].params if trials else ())
            if all(name in trial.params for trial in trials)
        }
        return self.model_copy(update={"trials": trials, "distributions": distributions})

    def count_states(self) -> dict[TrialState, int]:
        state_counts = Counter(trial.state for trial in self.trials)
        return {state: state_counts[state] for state in get_args(TrialState)}

    def get_value(self, trial: TrialRecord) -> float | None:
        """Return the objective value of `trial`, or None if it has no score."""
        return trial.dev.get(self.objective)


def qualify_param_name(candidate: str, name: str) -> str:
    """Return a parameter's name in the study."""
    return f"{candidate}.{name}" if candidate else name


def rank_trials(history: TrialHistory, states: Collection[TrialState]) -> list[TrialRecord]:
    """Return the scored trials in `states`, best first. Ties go to the lower trial number."""
    eligible_trials = [trial for trial in history.trials if trial.state in states and trial.dev]
    return Objective(history.objective).rank_items(eligible_trials, lambda trial: trial.dev)


def select_best_trial(history: TrialHistory, states: Collection[TrialState]) -> TrialRecord | None:
    """Return the best scored trial in `states`.

    The final result selects from `COMPLETE_STATES`; status and progress use `SCORED_STATES`.
    """
    return next(iter(rank_trials(history, states)), None)


def select_best_per_candidate(ranked_trials: Sequence[TrialRecord]) -> dict[str, TrialRecord]:
    """Return the first trial of each candidate, by its key, in the order of `ranked_trials`."""
    best_trials: dict[str, TrialRecord] = {}
    for trial in ranked_trials:
        best_trials.setdefault(trial.candidate, trial)
    return best_trials
