"""The progress events of a sweep, and the callback protocol that receives them."""

from dataclasses import dataclass
from typing import Literal, Protocol

from slutune.results.overview import SweepOverview
from slutune.results.records import TrialRecord


@dataclass(frozen=True)
class SweepStarted:
    """The spec and its data are valid. It is the first event of `slutune.sweep`."""

    overview: SweepOverview


@dataclass(frozen=True)
class Message:
    text: str
    level: Literal["info", "warning"] = "info"


@dataclass(frozen=True)
class StageProgress:
    """A download or a stage, such as embedding, is running. It is emitted every two seconds."""

    title: str
    completed_count: int | None = None
    total_count: int | None = None
    """Both counts are None for a download."""


@dataclass(frozen=True)
class StageFinished:
    title: str
    seconds: float


@dataclass(frozen=True)
class TrainingStarted:
    """The search, or the retraining on new seeds, is starting."""

    title: str
    cohort_size: int
    resources: str
    """A description of the concurrency and the hardware."""


@dataclass(frozen=True)
class TrainingProgress:
    """The state of the current search or retraining. It is emitted twice a second."""

    finished_count: int
    trial_budget: int | None
    running_count: int
    activity: str
    """What the newest running trial is doing, such as "epoch 3/12". Empty if none is running."""
    objective: str
    best_trial: TrialRecord | None
    remaining_seconds: float | None
    """An estimate of the time until the whole command ends, if there is one yet."""


@dataclass(frozen=True)
class TrialFinished:
    """A trial or a retraining run is complete, pruned or failed."""

    trial: TrialRecord
    value: float | None
    """The objective value of its best epoch. None if it failed."""


@dataclass(frozen=True)
class TrainingFinished:
    """The search or retraining that the last `TrainingStarted` signaled has ended."""


@dataclass(frozen=True)
class StopRequested:
    """The sweep will stop when each cohort has finished its epoch and saved a checkpoint."""


SweepEvent = (
    SweepStarted
    | Message
    | StageProgress
    | StageFinished
    | TrainingStarted
    | TrainingProgress
    | TrialFinished
    | TrainingFinished
    | StopRequested
)


class SweepCallback(Protocol):
    def __call__(self, event: SweepEvent, /) -> object:
        """Handle `event`. Later releases may add event types, so ignore unknown ones."""
