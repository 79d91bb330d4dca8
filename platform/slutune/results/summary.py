"""The records of `summary.json` and `ablation.json`. Field names are the documented JSON keys."""

from pathlib import Path
from typing import Literal

import pyarrow as pa
from pydantic import Field

from slutune.data.summary import DataSummary
from slutune.metrics.objective import ObjectiveName, Scores
from slutune.results.records import SWEEP_FORMAT, Record, TrialState, is_empty
from slutune.spec.space import ParamValues
from slutune.storage.paths import StoragePath

TRIALS_FILE = "trials.parquet"

ArmGroup = Literal["tuned", "paper", "baseline"]
Finding = Literal["better", "worse", "no detectable difference"]


class Difference(Record):
    """The difference between two arms in one metric, with its 95% confidence interval."""

    difference: float
    low: float
    high: float
    finding: Finding


class RunScores(Record):
    """The scores of one retraining run."""

    run: int
    """The run's trial number in the retraining study."""
    seed: int
    dev: Scores
    test: Scores


class ArmScores(Record):
    """An arm's runs, and their mean scores over the seeds."""

    params: ParamValues
    dev: Scores
    test: Scores
    runs: list[RunScores]


class SelectedArm(ArmScores):
    """The arm of a group that had the best mean dev score."""

    title: str
    """The display name of the group."""
    arm: str


class RetrainedArm(Record):
    side: ArmGroup
    name: str
    dev: Scores | None
    """The mean over the seeds. None if a run failed or no seed finished."""
    error: str | None


class Verdict(Record):
    """The comparison of the tuned method with the paper's settings and the baseline."""

    seeds: list[int]
    """The fresh seeds on which every arm finished."""
    seeds_asked: int
    shared: str | None
    """The name of a training stage that all seeds share."""
    is_plain: bool
    """Whether the tuned parameters are the baseline's."""
    handed_over: ArmGroup
    """The group whose model was published as `model/`."""
    arms: list[RetrainedArm]
    sides: dict[ArmGroup, SelectedArm]
    differences: dict[ArmGroup, dict[str, Difference]]
    """The tuned arm minus each other group's selected arm, by metric."""
    is_short: bool = False
    """Whether the time budget ran out before the last requested seed finished."""
    is_outdated: bool = False
    """Whether this is an earlier verdict, kept because it has more seeds than the latest one."""
    findings: list[str] = Field(default_factory=list)
    caveats: list[str] = Field(default_factory=list)


class SearchScores(Record):
    """A trial's best epoch during the search."""

    epoch: int
    dev: Scores


class TrialSummary(Record):
    number: int
    candidate: str = Field(default="", exclude_if=is_empty)
    """Empty in a sweep whose spec has `method`."""
    params: ParamValues
    """All parameters, searched and fixed."""
    dev: Scores
    search: SearchScores


class BestTrialSummary(TrialSummary):
    """The selected trial. With a verdict, `dev` and `test` are means over the fresh seeds."""

    test: Scores


class TrainingSeconds(Record):
    search: float
    retraining: float


class CandidateSummary(Record):
    """A candidate and its best trial. The trial's fields are None if none completed."""

    name: str
    method: str
    trials: int
    """The number of its finished trials."""
    best_trial: int | None = None
    dev: Scores | None = None
    cross_validation: Scores | None = Field(default=None, exclude_if=is_empty)
    """The trial's scores over `search.folds`, if those ranked it."""
    latency_ms: float | None = None
    size_mb: float | None = None
    note: str = ""
    """Why the candidate has no trial, or none that completed and meets the constraints."""
    is_reference: bool = False
    """Whether this is the `linear` reference, which is trained once, outside the search."""
    test: Scores | None = Field(default=None, exclude_if=is_empty)
    """Only the reference has test scores."""


class ModelMember(Record):
    candidate: str
    weight: float
    trial: int | None = None
    """The search trial that has the member's parameters, if any has."""


class ModelSummary(Record):
    """The published `model/`. It has one member unless it is an ensemble."""

    members: list[ModelMember]
    dev: Scores
    latency_ms: float
    size_mb: float
    note: str = ""
    """Why the ensemble was or was not published. Empty if `search.ensemble` is off."""


class ParetoPoint(Record):
    """A trial that no other trial equals or exceeds in every objective."""

    candidate: str
    trial: int
    dev: Scores
    latency_ms: float
    size_mb: float


class VersionComparison(Record):
    """`model/` and the previous registered version, on test rows that neither was trained on."""

    version: str
    sweep: str
    """The name of the sweep that registered that version."""
    rows: int
    excluded_rows: int
    """The test rows whose reference was in the previous version's train or dev split."""
    previous_test: Scores
    test: Scores
    differences: dict[str, Difference]
    """`model/` minus the previous version, by metric."""


class SweepOutcome(Record):
    """The results that required scoring the test split. All are None if no trial completed."""

    best: BestTrialSummary | None = None
    test: Scores | None = None
    """The test scores of `model/`."""
    verdict: Verdict | None = None
    basis: str | None = None
    """A hash of the dev results that selected the model. While it is unchanged, so is the model."""
    candidates: list[CandidateSummary] = Field(default_factory=list, exclude_if=is_empty)
    """Like `model`, it is missing from a summary of format 1."""
    model: ModelSummary | None = Field(default=None, exclude_if=is_empty)
    pareto_front: list[ParetoPoint] = Field(default_factory=list, exclude_if=is_empty)
    """Empty unless `search.objective` is a list."""
    previous_version: VersionComparison | None = Field(default=None, exclude_if=is_empty)


class SweepSummary(SweepOutcome):
    """The result of a sweep. `model_dump()` returns the content of its `summary.json`."""

    format: int = SWEEP_FORMAT
    name: str
    method: str
    objective: ObjectiveName
    data: DataSummary
    trained_languages: list[str]
    seconds: TrainingSeconds
    trials: dict[TrialState, int]
    """The number of search trials in each final state."""
    first: TrialSummary | None
    """Trial 0, unless it failed."""
    directory: Path | str = Field(default="", exclude=True)
    """The sweep's directory: a `Path` on a disk, or a URI string in an object store."""

    @property
    def model_directory(self) -> Path | str:
        """The published model, which `slutune.load` opens."""
        directory = self.directory
        return directory / "model" if isinstance(directory, Path) else f"{directory}/model"

    def read_trials(self) -> pa.Table:
        """Return one row per trial: its state, objective value, parameters and dev scores."""
        import pyarrow.parquet as pq

        content = StoragePath.from_uri(self.directory).read_file(TRIALS_FILE)
        return pq.read_table(pa.BufferReader(content))


class AblationRow(ArmScores):
    name: str
    differences: dict[str, Difference]
    """This row minus the best trial's parameters, by metric."""


class AblationTable(Record):
    format: int = SWEEP_FORMAT
    seeds: list[int]
    shared: str | None
    """The name of a training stage that all seeds share."""
    whole: ArmScores
    """The best trial's parameters, with no component removed."""
    rows: list[AblationRow]
    failed: dict[str, str]
    """The error of each row that failed, by its name."""
