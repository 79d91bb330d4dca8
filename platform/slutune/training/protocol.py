"""The types that the training loop exchanges with the trial scheduler."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from slutune.methods.base import Method, Monitor, Task
from slutune.metrics.objective import Objective, Scores
from slutune.storage.paths import StoragePath

# Stored in studies, where the retry policy matches it as a prefix. Do not reword it.
DIVERGED_MESSAGE = "Training diverged to NaN or infinity"


@dataclass(frozen=True)
class Cohort:
    """Trials that train together, with the same seed and batches."""

    seed: int
    members: Mapping[int, Mapping[str, Any]]
    """The parameter values of each trial, by trial number."""


@dataclass(frozen=True)
class TrainingContext:
    """The inputs of the training loop that are the same for every cohort."""

    method_name: str
    method: Method[Any]
    task: Task
    objective: Objective
    trials_directory: StoragePath
    checkpoint_seconds: float
    """The minimum interval between periodic checkpoints."""

    def get_checkpoint_directory(self, trial_number: int) -> StoragePath:
        return self.trials_directory / trial_number / "checkpoints"

    def get_model_directory(self, trial_number: int) -> StoragePath:
        return self.trials_directory / trial_number / "model"


@dataclass(frozen=True)
class EpochResult:
    """The metrics of one trial after one epoch. The field names are keys of stored JSON."""

    number: int
    """The epoch number, from 1."""
    losses: dict[str, float]
    """The mean of each loss term over the epoch's steps."""
    dev: Scores
    time: float
    """The Unix time at which the epoch ended."""


@dataclass(frozen=True)
class EpochDecision:
    """The scheduler's response to a cohort's epoch results."""

    continuing_trials: frozenset[int]
    """The trials that stay in the cohort. The scheduler has recorded the others' final states."""
    should_finish: bool = False
    """The time budget is exhausted: complete the continuing trials with their best epoch so far."""
    should_pause: bool = False
    """Save a checkpoint and return."""


class TrialReporter(Monitor, Protocol):
    """The receiver of a cohort's results. Only rank 0 calls it."""

    def report_progress(self, trial_numbers: Collection[int], epochs_done: float) -> None:
        """Report a fractional epoch count during a long epoch. It is used only for display."""

    def report_epochs(self, epochs: Mapping[int, EpochResult]) -> EpochDecision:
        """Record one epoch's results, by trial number, and decide which trials continue."""

    def complete_trial(self, trial_number: int, best_epoch: EpochResult) -> None:
        """Record that the trial has ended and that the model of `best_epoch` is stored."""

    def fail_trial(self, trial_number: int, error: str) -> None:
        """Record that the trial has failed with the message `error`."""
