"""The interface that a training method implements.

Search, the training loop, tracking and prediction use a method only through these classes. To add
a method, subclass `Params` and `Method`, and implement a `Learner` and a `Predictor`. For a single
torch module with one loss, subclass `slutune.methods.simple.SimpleMethod` instead.

A cohort is a group of trials that train together on the same batches. Each of these trials is a
member, identified by its index in the cohort. A stage is preprocessing that is stored and reused.
The verdict retrains the best trials, the paper's settings and a baseline on new seeds, and compares
their scores.

A sweep calls a method in this order:

1. `check`, `fills_slots` and `inert`, to validate the spec.
2. `stages`, to precompute the data that all trials share.
3. `member_bytes`, to choose the cohort size, and then `learner`, once for each cohort.
4. `predictor`, to evaluate saved models, and `figures`, to add charts to the report.

Methods and stages are pickled and sent to Ray workers. This module does not import torch, so that a
spec is validated quickly. The module that defines a `Method` should not import it either: import
the training code inside `member_bytes`, `learner` and `predictor`.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Protocol, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pydantic import Field, model_validator

from slutune.compute.schedule import Step
from slutune.core.config import Config
from slutune.core.hashing import hash_file
from slutune.data.arrays import find_indices
from slutune.inference.manifest import Encoder, Precision
from slutune.inference.predictions import Predictions, Predictor
from slutune.methods.figures import Figure
from slutune.storage.stages import StageStore

if TYPE_CHECKING:
    from torch import Tensor

    from slutune.compute.device import Device
    from slutune.compute.distributed import ProcessGroup


class Tagger(Config):
    """The part-of-speech tagger that finds nouns in texts for which the data has no tags."""

    language: str = "en"
    """The language of Stanza's official model, used unless `model` or `function_words` is set."""
    model: str | None = None
    """The path of a Stanza part-of-speech model."""
    function_words: str | None = None
    """The path of a list of words that are not nouns, or "english" for the built-in list."""

    @model_validator(mode="after")
    def _validate_single_source(self) -> Self:
        if self.model and self.function_words:
            raise ValueError("it takes model or function_words, not both")
        return self

    def identity(self) -> dict[str, str]:
        """Return the non-default fields, with each absolute path replaced by its file's digest."""
        return {
            name: hash_file(Path(value))[:16] if Path(value).is_absolute() else value
            for name, value in self.model_dump(exclude_defaults=True).items()
        }


class Params(Config):
    """The hyperparameters that the training loop reads.

    A method's subclass adds the other fields that a spec may set under `params`. Its defaults
    should be the values in the method's paper.
    """

    epochs: int = Field(default=20, ge=1)
    """The maximum number of epochs."""
    batch_size: int = Field(default=256, ge=1)
    """The number of rows in one step, summed over all workers."""
    patience: int | None = Field(default=None, ge=1)
    """The number of epochs without a better dev score before early stopping. None disables it."""
    schedule: Literal["linear", "constant"] = "linear"
    """Whether the learning rate decays linearly to 0 after the warmup, or stays constant."""
    warmup: float = Field(default=0.0, ge=0, lt=1)
    """The fraction of the steps over which the learning rate increases, at most 4,000 steps."""


@dataclass(frozen=True)
class Task:
    """The data and configuration that all trials of a sweep share."""

    table: pa.Table
    """The data set, with the columns of `slutune.data.table.SCHEMA`."""
    intents: Sequence[str]
    """The class names, in the order of the logits."""
    encoders: Sequence[Encoder]
    tagger: Tagger
    seed: int
    """The seed of all random numbers in training. The verdict's runs use new seeds."""
    stage_seed: int
    """The spec's `search.seed`, for stages that runs with different seeds share."""
    precision: Precision
    pass_tokens: int | None
    """The token count above which a batch is split into micro-batches. None means automatic."""
    stages: StageStore
    """The store for the results of stages."""

    def intent_numbers(self, rows: pa.Table) -> NDArray[np.int64]:
        """Return the index in `intents` of each row's intent, or -1 for an unlabeled row."""
        return find_indices(rows["intent"], self.intents)


class Paused(Exception):
    """Raised by a method that has saved its progress, after `Monitor.working` returned True."""


class Monitor(Protocol):
    """A receiver of progress reports about work that precedes a cohort's first epoch."""

    def working(self, activity: str) -> bool:
        """Report the current `activity`, or with "" its end. Return whether to raise `Paused`."""

    def note(self, text: str) -> None:
        """Show `text` to the user. Repeated messages are shown once."""


@dataclass(frozen=True)
class Runtime:
    """The resources of one worker that trains a cohort."""

    device: Device
    process_group: ProcessGroup
    """The workers that train the cohort with data parallelism."""
    monitor: Monitor
    checkpoint_seconds: float
    """The interval between checkpoints, for long work inside `Method.learner`."""


@dataclass(frozen=True)
class Saved[P: Params]:
    """The contents of a model directory."""

    params: P
    intents: Sequence[str]
    """The class names, in the order of the logits."""
    encoders: Sequence[Encoder]
    weights: Mapping[str, Tensor]
    """The tensors that `Learner.export` returned, on the CPU."""
    files: Mapping[str, bytes]
    """The JSON files by name, including those of `Learner.files`."""


class Stage(Protocol):
    """Preprocessing that runs before any trial. Its result is stored and reused by later sweeps."""

    @property
    def title(self) -> str:
        """The label of the stage in progress output."""

    @property
    def size(self) -> int:
        """The total number of items to process."""

    def missing(self) -> int:
        """Return the number of items that are not stored yet."""

    def run(self, device: Device) -> None:
        """Compute and store the missing items."""


class Learner(Protocol):
    """The training state of one cohort on one worker.

    Each member's results must equal its results in a cohort of one. Every worker has its own
    learner, and the learners sum their gradients through `Runtime.process_group`.
    """

    rows: NDArray[np.int64]
    """The indices in the train split of the rows of one epoch. An index may repeat."""

    files: Mapping[str, bytes]
    """The JSON files, by name, that a saved model needs in addition to its weights."""

    def train(self, steps: Sequence[Step]) -> Iterator[dict[str, Tensor]]:
        """Update every member once per step, and yield each step's loss terms by name.

        Each term has shape [members] and covers the whole batch, not only this worker's shard.
        """

    def predict(self, texts: Sequence[str]) -> list[Predictions]:
        """Return each member's predictions for `texts`, which are from the task and may be []."""

    def keep(self, members: Sequence[int]) -> None:
        """Remove all members except those at these indices, and renumber the rest from 0."""

    def state(self, member: int) -> dict[str, Tensor]:
        """Return the weights and optimizer state from which `restore` resumes training."""

    def restore(self, member: int, state: Mapping[str, Tensor]) -> None:
        """Load a checkpoint that the `state` method returned."""

    def export(self, member: int) -> dict[str, Tensor]:
        """Return a copy of the tensors that `Method.predictor` needs."""


@dataclass(frozen=True)
class Baseline:
    """Standard training on the same encoders, expressed as parameter values of the method."""

    title: str
    """The name of the baseline in the verdict, such as "the supervised head"."""
    changes: Mapping[str, Any]
    """The parameter values that replace those of the best trial."""
    rate: str = "learning_rate"
    """The name of the parameter that the verdict tunes for the baseline."""

    def is_met(self, settings: Mapping[str, Any]) -> bool:
        """Return whether `settings` already contains every value of `changes`."""
        return self.changes.items() <= settings.items()


class Method[P: Params](ABC):
    """A training method: its hyperparameters, its default search space and its implementation.

    A subclass sets `params`, implements the three abstract methods, and has a constructor without
    arguments. All other attributes and hooks are optional.

    In the hooks, `settings` maps every parameter name to its value in one trial, `fixed` maps the
    parameters that are not searched to their values, and `train` is the train split.
    """

    params: type[P]
    """The class of the method's hyperparameters."""
    encoders: ClassVar[Sequence[Encoder]] = ()
    """The encoders for a spec that lists none."""
    space: ClassVar[Mapping[str, Any]] = {}
    """The search space, in spec syntax, for a spec that searches no parameter. The verdict reports
    the defaults of these parameters as "the paper's settings"."""
    departures: ClassVar[Mapping[str, Any]] = {}
    """Parameter values that scored better than the paper's. They apply where a spec omits the
    parameter, except in the verdict's runs of the paper's settings."""
    per_member: ClassVar[frozenset[str]] = frozenset()
    """The parameters whose values may differ between the members of a cohort."""
    baseline: ClassVar[Baseline | None] = None
    """The baseline that the verdict compares with the tuned model."""

    def check(self, fixed: Mapping[str, Any], encoders: Sequence[Encoder], train: pa.Table) -> None:
        """Raise `UserError` if the method does not support these parameters, encoders or data."""
        return

    def fills_slots(self, fixed: Mapping[str, Any]) -> bool:
        """Return whether every trial with these parameters predicts slots, if the data has any."""
        return False

    def inert(
        self, fixed: Mapping[str, Any], encoders: Sequence[Encoder], train: pa.Table
    ) -> dict[str, str]:
        """Map each parameter that has no effect in this configuration to the reason.

        A spec that searches such a parameter is rejected with "it has no effect, because REASON".
        """
        return {}

    def ablations(self, settings: Mapping[str, Any]) -> Mapping[str, Mapping[str, Any]]:
        """Map the name of each row of the ablation table to its changes to `settings`."""
        return {}

    def shared_by_seeds(self, settings: Mapping[str, Any]) -> str | None:
        """Return the name of the training phase, if any, that runs once for all seeds.

        That phase uses `Task.stage_seed`, so the verdict's intervals exclude its variance.
        """
        return None

    def figures(self, saved: Saved[P], task: Task, device: Device) -> Sequence[Figure]:
        """Return the report's charts of the tuned model. `task.table` holds the test rows."""
        return []

    def stages(self, params: P, task: Task) -> Sequence[Stage]:
        """Return the stages to run before the first trial."""
        return []

    def fetch(self, params: P, task: Task) -> None:
        """Download the files that the method needs other than the encoders, for `slutune fetch`."""
        return

    @abstractmethod
    def member_bytes(self, params: P, task: Task) -> int:
        """Estimate the device memory, in bytes, that each additional member of a cohort uses."""

    @abstractmethod
    def learner(self, members: Sequence[P], task: Task, runtime: Runtime) -> Learner:
        """Create the learner of a cohort. `members` differ only in the `per_member` parameters."""

    @abstractmethod
    def predictor(self, saved: Saved[P], device: Device, stages: StageStore | None) -> Predictor:
        """Create the predictor of a saved model.

        `stages`, unless it is None, may hold precomputed results for the texts to be predicted.
        """
