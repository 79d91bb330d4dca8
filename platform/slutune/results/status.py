"""The record that `slutune status` prints. Field names are the keys of its JSON output."""

from typing import Literal

from pydantic import Field

from slutune.metrics.objective import ObjectiveName
from slutune.results.records import Record, TrialState, is_empty
from slutune.spec.space import ParamValues


class BestTrialStatus(Record):
    number: int
    candidate: str = Field(default="", exclude_if=is_empty)
    dev: float
    """The objective value."""
    params: ParamValues


class SweepStatus(Record):
    name: str
    state: Literal["running", "finished", "stopped", "failed", "killed"]
    """`killed` means that the driver exited without recording a final state."""
    host: str | None
    """The host of the driver that holds the lease."""
    error: str | None
    objective: ObjectiveName
    budget: int | None
    """The trial budget. None if only `search.minutes` limits the sweep."""
    trials: dict[TrialState, int]
    fresh_seeds: dict[TrialState, int]
    """The number of retraining runs in each state."""
    seconds: float
    unfinished: dict[str, int]
    """The completed epoch count of each running trial, by trial name."""
    leader: BestTrialStatus | None
    findings: list[str]
    caveats: list[str]
