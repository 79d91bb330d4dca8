"""The schema of a spec. The keys under `params` are defined by each method."""

from typing import Annotated, Any, Literal, Self, get_args

import regex
from pydantic import AfterValidator, Field, field_validator

from slutune.core.config import Config
from slutune.core.errors import UserError
from slutune.data.config import DataConfig
from slutune.inference.manifest import Encoder, Precision
from slutune.methods.base import Tagger
from slutune.metrics.objective import ObjectiveName

DEFAULT_TRIAL_COUNT = 32
MAX_CANDIDATE_COUNT = 64

CostName = Literal["latency_ms", "size_mb"]
COST_NAMES: tuple[CostName, ...] = get_args(CostName)


def _validate_sweep_name(name: str) -> str:
    if not regex.fullmatch(r"\w[\w .-]{0,79}", name):
        raise ValueError(
            "it must be a directory name of up to 80 letters, digits, spaces, '.' and '-'"
        )
    return name


class HalvingConfig(Config):
    """Pruning by successive halving."""

    first_rung: float = Field(default=0.33, ge=0.01, lt=1)
    """The fraction of its epochs that a trial runs before it can be pruned."""
    factor: float = Field(default=2.0, ge=1.1)
    """The reduction factor: 1/factor of the trials pass a rung, and the next rung is at `factor`
    times as many epochs."""


class VerdictConfig(Config):
    """Retraining on new seeds, to compare the best trials, the paper's params and the baseline."""

    top: int = Field(default=3, ge=1, le=32)
    """The number of best trials to retrain."""
    seeds: int = Field(default=3, ge=1, le=100)
    """The number of seeds per arm."""
    rates: int = Field(default=3, ge=1, le=9)
    """The number of learning rates to try for the baseline."""

    @property
    def run_count(self) -> int:
        return (self.top + 1 + self.rates) * self.seeds


class ConstraintsConfig(Config):
    """Upper limits for the published model."""

    latency_ms: float | None = Field(default=None, gt=0)
    size_mb: float | None = Field(default=None, gt=0)


class SearchConfig(Config):
    trials: int | None = Field(default=None, ge=1)
    minutes: float | None = Field(default=None, gt=0)
    objective: ObjectiveName = "accuracy"
    secondary_objectives: list[Literal[ObjectiveName, CostName]] = Field(default_factory=list)
    """The other objectives of a Pareto front. A list as `objective` sets both keys."""
    constraints: ConstraintsConfig = ConstraintsConfig()
    ensemble: bool = False
    """`Spec.uses_ensemble` applies the default, which depends on `candidates`."""
    folds: int | None = Field(default=None, ge=2, le=20)
    """The number of cross-validation folds that rank the best candidates, in place of dev."""
    warm_start: str | None = Field(default=None, min_length=1)
    """The directory of an earlier sweep, whose best trials run first."""
    sampler: Literal["tpe", "random", "grid"] = "tpe"
    seed: int = Field(default=0, ge=0, lt=2**32)
    halving: HalvingConfig | None = HalvingConfig()
    verdict: VerdictConfig | None = VerdictConfig()
    cohort: int | None = Field(default=None, ge=1)
    """The number of trials trained together. None derives it from the budget and device memory."""

    @property
    def limits(self) -> dict[str, float]:
        """The constraints that are set, by metric name."""
        return self.constraints.model_dump(exclude_none=True)


class ResourcesConfig(Config):
    workers: int = Field(default=1, ge=1)
    """Data-parallel workers per cohort."""
    cpus: float | None = Field(default=None, gt=0)
    """CPUs per worker. None derives the count from the cluster."""
    gpus: float | None = Field(default=None, ge=0, le=1)
    """GPUs per worker. None derives the count from the cluster."""
    ray_train: bool = False
    """Whether to use Ray Train even when `workers` is 1."""
    precision: Precision = "auto"
    pass_tokens: int | None = Field(default=None, ge=1)
    """The maximum tokens per micro-batch, which does not affect the result. None derives it from
    device memory."""
    stage_gigabytes: float = Field(default=20, ge=0)
    checkpoint_seconds: float = Field(default=60, ge=0)

    @field_validator("cpus")
    @classmethod
    def _validate_cpus(cls, cpus: float | None) -> float | None:
        if cpus is not None and cpus > 1 and cpus != int(cpus):
            raise ValueError("it must be an integer or a fraction below 1, as Ray requires")
        return cpus


class CandidateResourcesConfig(Config):
    """The keys of `resources` that a candidate can replace."""

    workers: int = Field(default=1, ge=1)
    ray_train: bool = False


class CandidateConfig(Config):
    method: str
    name: str | None = None
    """None means the method's name."""
    encoders: list[Encoder] = Field(default_factory=list)
    params: dict[str, Any] = Field(default_factory=dict)
    resources: CandidateResourcesConfig = CandidateResourcesConfig()

    @field_validator("name")
    @classmethod
    def _validate_name(cls, name: str | None) -> str | None:
        # A '.' would be ambiguous in an override's key, and digits alone are a list index there.
        if name is not None and (name.isdecimal() or not regex.fullmatch(r"\w[\w-]{0,39}", name)):
            raise ValueError("it must have up to 40 letters, digits and '-', and not only digits")
        return name


class RegistryConfig(Config):
    name: Annotated[str, AfterValidator(_validate_sweep_name)] | None = None
    """The name of the registered model. None means the sweep's name."""


class Spec(Config):
    """It has `method` or `candidates`. With neither, the candidates are chosen from the data."""

    name: Annotated[str, AfterValidator(_validate_sweep_name)]
    method: str | None = None
    data: DataConfig
    encoders: list[Encoder] = Field(default_factory=list)
    tagger: Tagger = Tagger()
    params: dict[str, Any] = Field(default_factory=dict)
    candidates: list[CandidateConfig] = Field(
        default_factory=list, min_length=1, max_length=MAX_CANDIDATE_COUNT
    )
    search: SearchConfig = SearchConfig()
    resources: ResourcesConfig = ResourcesConfig()
    registry: RegistryConfig = RegistryConfig()

    @field_validator("name")
    @classmethod
    def _validate_unreserved_name(cls, name: str) -> str:
        if name.lower() == "stages" or name.lower().startswith("mlflow."):
            raise ValueError("that name is reserved in the output directory")
        return name

    @property
    def is_automatic(self) -> bool:
        return self.method is None and not self.candidates

    @property
    def uses_ensemble(self) -> bool:
        is_set = "ensemble" in self.search.model_fields_set
        return self.search.ensemble if is_set else self.method is None

    @property
    def registered_name(self) -> str:
        return self.registry.name or self.name

    @property
    def peak_resources(self) -> ResourcesConfig:
        """The resources of the candidate that has the most workers."""
        all_resources = map(self.get_resources, self.list_candidates())
        return max(all_resources, key=lambda config: config.workers, default=self.resources)

    def get_resources(self, candidate: CandidateConfig) -> ResourcesConfig:
        return self.resources.model_copy(update=candidate.resources.model_dump(exclude_unset=True))

    def list_candidates(self) -> list[CandidateConfig]:
        """Return `candidates`, or the single candidate that `method` defines."""
        if self.method is None:
            return self.candidates
        if self.candidates:
            raise UserError("The spec has both method and candidates. Remove one of them.")
        return [CandidateConfig(method=self.method, encoders=self.encoders, params=self.params)]

    def update_search(self, **field_updates: Any) -> Self:
        return self.model_copy(update={"search": self.search.model_copy(update=field_updates)})
