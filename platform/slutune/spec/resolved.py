"""Loads a spec and validates it against its methods and data, without importing torch or Ray."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from slutune.core.config import parse_config
from slutune.core.errors import UserError
from slutune.core.formatting import format_names
from slutune.data.dataset import prepare_dataset
from slutune.data.numbers import has_spelled_numbers, spell_table_numbers
from slutune.data.splits import mask_labels
from slutune.data.table import (
    get_intents,
    get_metadata,
    get_slot_types,
    select_in_scope_rows,
    select_splits,
    select_text_pairs,
    update_metadata,
)
from slutune.data.training_checksums import compute_split_hashes
from slutune.inference.manifest import Encoder
from slutune.methods.base import Method, Stage, Task
from slutune.metrics.objective import SLOT_OBJECTIVES
from slutune.spec.auto import DEFAULT_MINUTES, add_automatic_candidates
from slutune.spec.candidates import (
    Candidate,
    load_candidate_drafts,
    name_candidate_in_errors,
    resolve_candidate,
)
from slutune.spec.document import Overrides, SpecSource, read_spec_document
from slutune.spec.schema import DEFAULT_TRIAL_COUNT, Spec
from slutune.spec.space import SearchSpace
from slutune.storage.paths import StoragePath
from slutune.storage.stages import StageStore
from slutune.text.normalization import LATEST_NORMALIZATION, Normalization


@dataclass(frozen=True)
class ResolvedSpec:
    """A validated spec with its candidates and data."""

    spec: Spec
    candidates: Sequence[Candidate]
    table: pa.Table

    @property
    def method(self) -> Method[Any]:
        """The method of the first candidate, which is the only one if the spec has `method`."""
        return self.candidates[0].method

    @property
    def space(self) -> SearchSpace:
        """The search space of the first candidate."""
        return self.candidates[0].space

    @property
    def encoders(self) -> list[Encoder]:
        """The encoders of all candidates, in order. One that several use is repeated."""
        return [encoder for candidate in self.candidates for encoder in candidate.encoders]

    @property
    def space_size(self) -> float:
        return sum(candidate.space.size for candidate in self.candidates)

    @property
    def trial_budget(self) -> float:
        """The maximum trial count, capped by the size of the search space because no sample is
        repeated. It is infinite if only `search.minutes` limits the sweep."""
        search = self.spec.search
        is_unlimited = search.minutes is not None or search.sampler == "grid"
        default_count = math.inf if is_unlimited else DEFAULT_TRIAL_COUNT
        return min(search.trials or default_count, self.space_size)

    @property
    def max_tokens(self) -> int | None:
        """The smallest token limit of the encoders, or None if there is no encoder."""
        return min((encoder.max_tokens for encoder in self.encoders), default=None)

    def get_candidate(self, key: str) -> Candidate:
        return next(candidate for candidate in self.candidates if candidate.key == key)

    def create_task(self, encoders: Sequence[Encoder], stage_directory: StoragePath) -> Task:
        """Create the sweep's task from `self.encoders` with their revisions resolved."""
        resources = self.spec.resources
        return Task(
            table=select_in_scope_rows(self.table),
            intents=get_intents(select_splits(self.table, "train")),
            encoders=encoders,
            tagger=self.spec.tagger,
            seed=self.spec.search.seed,
            stage_seed=self.spec.search.seed,
            precision=resources.precision,
            pass_tokens=resources.pass_tokens,
            stages=StageStore(stage_directory, resources.stage_gigabytes * 1e9),
        )

    def select_task(self, task: Task, candidate: Candidate) -> Task:
        """Return the sweep's `task` with only the encoders of `candidate`."""
        earlier_candidates = self.candidates[: self.candidates.index(candidate)]
        start = sum(len(other.encoders) for other in earlier_candidates)
        return replace(task, encoders=task.encoders[start : start + len(candidate.encoders)])

    def get_stages(self, task: Task) -> Sequence[Stage]:
        """Return the stages of all candidates for the sweep's `task`."""
        return [
            stage
            for candidate in self.candidates
            for stage in candidate.get_stages(self.select_task(task, candidate))
        ]


def load_spec(source: SpecSource, overrides: Overrides = ()) -> ResolvedSpec:
    """Read the spec and its data for a new sweep. Raise `UserError` if either is invalid."""
    return resolve_spec(read_spec(source, overrides), LATEST_NORMALIZATION)


def read_spec(source: SpecSource, overrides: Overrides = ()) -> Spec:
    spec = parse_config(Spec, read_spec_document(source, overrides))
    if spec.is_automatic and spec.search.trials is None and spec.search.minutes is None:
        return spec.update_search(minutes=DEFAULT_MINUTES)
    return spec


def resolve_spec(spec: Spec, normalization: Normalization) -> ResolvedSpec:
    """Load the methods of `spec`, and read its data with `normalization`."""
    drafts = load_candidate_drafts(spec)
    if spec.search.folds and spec.data.languages:
        raise UserError(
            "search.folds trains on dev rows, so it cannot be used with data.languages. Remove one."
        )
    table = load_training_table(spec, normalization)
    if spec.is_automatic:
        spec = add_automatic_candidates(spec, table)
        drafts = load_candidate_drafts(spec)
    if spec.method:
        spec = spec.model_copy(update={"encoders": drafts[0].config.encoders})
    elif "verdict" not in spec.search.model_fields_set:
        spec = spec.update_search(verdict=None)
    train_table = select_splits(select_in_scope_rows(table), "train")
    candidates = [resolve_candidate(draft, spec, train_table) for draft in drafts]
    for candidate in candidates:
        for objective in (spec.search.objective, *spec.search.secondary_objectives):
            with name_candidate_in_errors(candidate.key):
                fills_slots = candidate.method.fills_slots(candidate.space.fixed)
                _validate_objective(objective, fills_slots, table)
    return ResolvedSpec(spec, candidates, table)


def load_training_table(spec: Spec, normalization: Normalization) -> pa.Table:
    """Return the table of a sweep, whose hash is the `data_hash` in `sweep.json`."""
    table = prepare_dataset(spec.data, normalization)
    _validate_intent_labels(table, spec.data.location)
    table = update_metadata(table, split_hashes=compute_split_hashes(table))
    if not spec.data.languages and has_spelled_numbers(select_splits(table, "train", "dev")):
        table = spell_table_numbers(table)
    return mask_labels(table, spec.data.labelled_fraction, spec.search.seed)


def _validate_intent_labels(table: pa.Table, data_path: str) -> None:
    metadata = get_metadata(table)
    if not get_intents(table) and "intent" not in metadata.columns:
        raise UserError(
            f"{data_path} has no column of intents. Name one with data.columns.intent; "
            f"the unused columns are: {format_names(metadata.ignored_columns)}."
        )
    if (intent_count := len(get_intents(select_splits(table, "train")))) < 2:
        raise UserError(
            f"{data_path}: training needs rows of at least two intents, "
            f"but the train split has {intent_count}."
        )
    for split in ("dev", "test"):
        if not get_intents(select_splits(table, split)):
            raise UserError(
                f"{data_path}: there is no labeled row to use as the {split} split. "
                f"Add {split} rows, or more sentences of each intent to sample the split from."
            )


def _validate_objective(objective: str, fills_slots: bool, table: pa.Table) -> None:
    labeled_table = table.filter(table["intent"].is_valid())
    dev_table = select_splits(labeled_table, "dev")
    reason = None
    if objective == "accuracy_noisy" and not len(select_text_pairs(dev_table)):
        reason = "no dev row has both reference and ASR text"
    if objective == "accuracy_clean" and not dev_table["text"].drop_null():
        reason = "no dev row has a reference"
    if objective in SLOT_OBJECTIVES:
        if not all(map(get_slot_types, (select_splits(labeled_table, "train"), dev_table))):
            reason = "the train or dev split has no slots"
        if not fills_slots:
            reason = "this method, with these params, fills no slots"
    if reason:
        raise UserError(f"search.objective is {objective}, but {reason}. Choose another objective.")
