"""The five views of a training row: its ASR hypothesis, its reference, and three edits (§3.1).

An edit of the reference is a list of word indices, so any per-word label, such as a slot tag, can
be reordered in the same way. With `substitute`, ASR errors are then injected into the edited words.
The `noise_N` views of consistency fine-tuning have injected errors and no edit.
"""

import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Self

import numpy as np
from numpy.typing import NDArray

from slutune.compute.device import Device
from slutune.core.hashing import hash_json
from slutune.data.table import get_hypotheses, get_out_of_scope_mask, get_references, select_splits
from slutune.methods.base import Task
from slutune.methods.moe_slu.params import ASR_OR_NOISE_VIEW, EDIT_NAMES, MoeSluParams
from slutune.methods.moe_slu.tagging import TaggingStage
from slutune.methods.noise.injection import (
    ErrorModel,
    fit_error_model,
    get_row_hypotheses,
    needs_fallback_errors,
)

_MAX_SWAP_WORDS = 64  # The tokenizer truncates any later words.


def repeat_words(word_count: int, edit_rate: float, rng: random.Random) -> list[int]:
    """Return all word indices in ascending order, with a random subset duplicated."""
    indices = range(word_count)
    repeat_count = min(word_count, _count_edits(word_count, edit_rate))
    return sorted([*indices, *rng.sample(indices, repeat_count)])


def delete_words(noun_mask: Sequence[bool], edit_rate: float, rng: random.Random) -> list[int]:
    """Return the indices of the remaining words. All nouns, and at least one word, remain."""
    word_count = len(noun_mask)
    candidates = [index for index, is_noun in enumerate(noun_mask) if not is_noun]
    delete_count = min(_count_edits(word_count, edit_rate), len(candidates), max(0, word_count - 1))
    deleted_indices = set(rng.sample(candidates, delete_count))
    return [index for index in range(word_count) if index not in deleted_indices]


def swap_words(words: Sequence[str], rng: random.Random) -> list[int]:
    """Return all word indices, with those of two unequal words swapped if there are any."""
    indices = list(range(len(words)))
    candidates = [
        (left, right)
        for left, right in combinations(indices[:_MAX_SWAP_WORDS], 2)
        if words[left] != words[right]
    ]
    if candidates:
        left, right = rng.choice(candidates)
        indices[left], indices[right] = right, left
    return indices


@dataclass(frozen=True)
class Corpus:
    """The training texts. A row without a reference or a hypothesis uses its other text instead."""

    references: list[str]
    hypotheses: list[str]
    """The best hypothesis of each row."""
    row_hypotheses: list[list[str]]
    """The hypotheses among which the ASR view samples. Empty for a row without ASR output."""
    in_scope_rows: NDArray[np.int64]
    noun_masks: list[list[bool]]
    """Whether each word of each reference is a noun. Empty if the delete view is unused."""
    edit_rate: float
    substitute: bool
    error_model: ErrorModel | None
    has_fallback_errors: bool
    """Whether the edited views have errors that are not estimated from the pairs alone."""

    @classmethod
    def from_task(cls, params: MoeSluParams, task: Task, device: Device) -> Self:
        train_table = select_splits(task.table, "train")
        injects_errors = params.substitute or params.fine_tuning == "consistency"
        return cls(
            get_references(train_table).to_pylist(),
            get_hypotheses(train_table).to_pylist(),
            get_row_hypotheses(train_table),
            np.flatnonzero(~get_out_of_scope_mask(train_table)),
            TaggingStage(task).compute_noun_masks(device) if params.uses_delete_view else [],
            params.edit_rate,
            params.substitute,
            fit_error_model(train_table) if injects_errors else None,
            params.substitute and needs_fallback_errors(train_table),
        )

    def compute_hash(self) -> str:
        """Hash what pre-training depends on. Stored stage keys contain the three-item form."""
        inputs: list[object] = [self.references, self.hypotheses, self.noun_masks]
        has_nbest_lists = any(len(hypotheses) > 1 for hypotheses in self.row_hypotheses)
        has_out_of_scope_rows = len(self.in_scope_rows) < len(self.references)
        if has_nbest_lists or has_out_of_scope_rows or self.has_fallback_errors:
            inputs += [self.row_hypotheses, self.in_scope_rows.tolist(), self.has_fallback_errors]
        return hash_json(inputs)

    def generate_view(self, view_name: str, rows: Iterable[int], seed_prefix: str) -> list[str]:
        """Return one text per row index in `rows`.

        A text depends only on the row, `view_name` and `seed_prefix`, which identifies the
        training phase, the seed and the epoch.
        """
        if view_name == "text":
            return [self.references[row] for row in rows]
        return [
            self._generate_text(view_name, row, random.Random(f"{seed_prefix} {row} {view_name}"))
            for row in rows
        ]

    def _generate_text(self, view_name: str, row: int, rng: random.Random) -> str:
        if view_name in ("asr", ASR_OR_NOISE_VIEW) and self.row_hypotheses[row]:
            return rng.choice(self.row_hypotheses[row])
        if view_name == "asr":
            return self.hypotheses[row]
        words = self.references[row].split()
        if view_name in EDIT_NAMES:
            words = self._edit_words(view_name, row, words, rng)
        if self.error_model and (self.substitute or view_name not in EDIT_NAMES):
            words = self.error_model.inject_asr_errors(words, rng)
        return " ".join(words)

    def _edit_words(
        self, view_name: str, row: int, words: Sequence[str], rng: random.Random
    ) -> list[str]:
        if view_name == "repeat":
            indices = repeat_words(len(words), self.edit_rate, rng)
        elif view_name == "delete":
            indices = delete_words(self.noun_masks[row], self.edit_rate, rng)
        else:
            indices = swap_words(words, rng)
        return [words[index] for index in indices]


def _count_edits(word_count: int, edit_rate: float) -> int:
    return max(1, round(edit_rate * word_count))
