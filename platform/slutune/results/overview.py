"""The records that describe a sweep before it trains."""

from pydantic import Field

from slutune.data.summary import DataSummary
from slutune.results.records import Record
from slutune.spec.schema import SearchConfig
from slutune.spec.space import ParamValues


class SweepOverview(Record):
    name: str
    method: str
    """The spec's method, or else the number of its candidates."""
    candidates: dict[str, str] = Field(default_factory=dict)
    """A description of each candidate, by its name. Empty if the spec has `method`."""
    notes: list[str] = Field(default_factory=list)
    is_resumed: bool
    data_path: str
    """Without credentials."""
    data: DataSummary
    search: SearchConfig
    trial_budget: int | None
    """None if only `search.minutes` limits the sweep."""
    is_exhaustive: bool
    """Whether the trial budget covers the whole of a finite search space."""
    searched_params: list[str]
    """With candidates, each name is `CANDIDATE.PARAMETER`."""
    default_trial_changes: ParamValues
    """The parameters in which trial 0 differs from the paper's settings."""


class DryRunPlan(Record):
    """What `slutune sweep --dry-run` prints."""

    overview: SweepOverview
    search_space: dict[str, str]
    """A description of each searched parameter's range or choices."""
    fixed_params: ParamValues
    baseline_title: str | None
    resources: str
    cache_entries: list[str]
    """One description for each encoder and stage."""
    directory: str
