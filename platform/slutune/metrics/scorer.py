"""Scores predictions against a labeled table. Every metric is in [0, 1], and higher is better."""

import math
from collections.abc import Callable, Collection, Sequence
from functools import cache, partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from slutune.core.hashing import hash_json
from slutune.data.arrays import find_indices, to_mask
from slutune.data.leakage import IN_TRAIN_COLUMN
from slutune.data.table import (
    get_asr_columns,
    get_distinct_texts,
    get_hypotheses,
    get_intents,
    get_languages,
    get_metadata,
    get_nbest_lists,
    get_references,
    get_slots,
)
from slutune.inference.nbest import CombinedPredictions, NbestLists, NbestWeights
from slutune.inference.predictions import Predictions, Slot
from slutune.inference.slot_alignment import align_slots
from slutune.metrics.counts import MetricCounts
from slutune.metrics.objective import ZERO_SHOT_METRIC, Scores
from slutune.metrics.slots import compute_slot_counts
from slutune.text.error_rate import compute_error_rate, compute_wer
from slutune.text.nbest import Hypothesis
from slutune.text.normalization import FORMAT_1_NORMALIZATION

_COMBINED_SUFFIXES = ("", "_unseen")


class Scorer:
    """A scorer of predictions for `texts`, the distinct texts of a table's labeled `rows`.

    A metric uses a row's N-best list, else its ASR hypothesis, else its reference. A metric with
    the suffix `_clean` uses the reference, one with `_1best` uses only a list's first hypothesis,
    and one with `_unseen` omits the rows that `IN_TRAIN_COLUMN` marks. A row whose intent is not in
    `intents` counts as incorrect. An out-of-scope row has no intent, so it is not scored.

    The table of a format 1 sweep or model is scored as in format 1, so that new scores are
    comparable with stored ones: slots are not aligned, and WER ranks the rows of every script.
    """

    def __init__(
        self,
        table: pa.Table,
        intents: Sequence[str],
        trained_languages: Collection[str] = (),
        *,
        temperature: float = 1.0,
        nbest_weights: NbestWeights | None = None,
    ) -> None:
        self._temperature, self._nbest_weights = temperature, nbest_weights or NbestWeights()
        self._is_format_1 = get_metadata(table).normalization == FORMAT_1_NORMALIZATION
        self.rows = rows = table.filter(table["intent"].is_valid())
        self.texts = get_distinct_texts(rows)
        unseen_intents = sorted(set(get_intents(rows)) - set(intents))
        self.gold_indices = find_indices(rows["intent"], [*intents, *unseen_intents])
        """The index of each row's intent. Unseen intents are numbered after `intents`."""
        self.hypothesis_indices = find_indices(get_hypotheses(rows), self.texts)
        """The index in `texts` of each row's best ASR hypothesis."""
        lists = [
            nbest or [Hypothesis(self.texts[index])]
            for nbest, index in zip(get_nbest_lists(rows), self.hypothesis_indices, strict=True)
        ]
        self.nbest_lists = NbestLists(lists, self.texts)
        """The hypotheses of each row."""
        asr_columns = get_asr_columns(rows).values()
        self._text_indices_by_suffix = {
            "": self.hypothesis_indices,
            "_clean": find_indices(rows["text"], self.texts),
            **{f"/{column}": find_indices(rows[column], self.texts) for column in asr_columns},
        }
        if self.nbest_lists.has_alternatives:
            self._text_indices_by_suffix["_1best"] = self.hypothesis_indices
        if IN_TRAIN_COLUMN in rows.column_names and to_mask(rows[IN_TRAIN_COLUMN]).any():
            unseen_indices = np.where(to_mask(rows[IN_TRAIN_COLUMN]), -1, self.hypothesis_indices)
            self._text_indices_by_suffix["_unseen"] = unseen_indices
        self._noisy_rows = _select_noisy_rows(rows, uses_wer=self._is_format_1)
        self._gold_slots = get_slots(rows)
        languages = get_languages(rows)
        is_zero_shot = [
            bool(trained_languages) and language not in trained_languages for language in languages
        ]
        self._language_indices = find_indices(rows["language"], languages)
        self._reported_languages = languages if len(languages) > 1 or any(is_zero_shot) else []
        self._zero_shot_rows = np.flatnonzero(
            np.isin(self._language_indices, np.flatnonzero(is_zero_shot))
        )

    def compute_scores(self, predictions: Predictions) -> Scores:
        return {name: counts.value for name, counts in self.compute_counts(predictions).items()}

    def combine_predictions(self, predictions: Predictions) -> CombinedPredictions:
        """Return each row's prediction, from its N-best list if it has one."""
        predictions.validate_logits()
        return self.nbest_lists.combine_predictions(
            predictions.logits, self._temperature, self._nbest_weights
        )

    def get_scored_slots(self, predictions: Predictions, text_index: int) -> Sequence[Slot]:
        """Return the predicted slots of one of `texts`, as they are compared with gold slots."""
        slots = predictions.slots[text_index] if predictions.slots else ()
        if self._is_format_1:
            return slots
        return [(slot.type, slot.value) for slot in align_slots(self.texts[text_index], slots)]

    def compute_counts(self, predictions: Predictions) -> dict[str, MetricCounts]:
        """Return the counts of each metric that is defined for `rows`, by metric name."""
        predictions.validate_logits()
        intent_indices, supporting_indices = predictions.intent_indices, self.hypothesis_indices
        predicted_indices = intent_indices[supporting_indices]
        if self.nbest_lists.has_alternatives:  # Otherwise no softmax is necessary.
            combined = self.combine_predictions(predictions)
            predicted_indices, supporting_indices = combined.intent_indices, combined.text_indices
        get_predicted_slots = cache(partial(self.get_scored_slots, predictions))
        all_rows = np.arange(len(self.gold_indices))
        is_correct = predicted_indices == self.gold_indices
        counts = {
            "accuracy": MetricCounts.from_rows(all_rows, is_correct),
            # The F1 of a class is 2 * true positives / (gold count + predicted count), so each row
            # has one entry for its gold class and one for its predicted class.
            "macro_f1": MetricCounts.from_rows(
                all_rows, is_correct, parts=np.stack([self.gold_indices, predicted_indices])
            ),
        }
        if noisy_rows := self._noisy_rows:
            counts["accuracy_noisy"] = MetricCounts.from_rows(noisy_rows, is_correct[noisy_rows])
        for suffix, text_indices in self._text_indices_by_suffix.items():
            rows, row_intents = np.flatnonzero(text_indices >= 0), intent_indices[text_indices]
            if suffix in _COMBINED_SUFFIXES:
                text_indices, row_intents = supporting_indices, predicted_indices
            if len(rows):
                counts[f"accuracy{suffix}"] = MetricCounts.from_rows(
                    rows, row_intents[rows] == self.gold_indices[rows]
                )
            if predictions.slots is not None:
                slot_counts = self._compute_slot_counts(get_predicted_slots, rows, text_indices)
                counts |= {name + suffix: value for name, value in slot_counts.items()}
        if len(rows := self._zero_shot_rows):
            counts[ZERO_SHOT_METRIC] = MetricCounts.from_rows(
                rows, is_correct[rows], parts=self._language_indices[rows]
            )
        for language_index, language in enumerate(self._reported_languages):
            rows = np.flatnonzero(self._language_indices == language_index)
            counts[f"accuracy/{language}"] = MetricCounts.from_rows(rows, is_correct[rows])
        return counts

    def get_sentence_ids(self) -> NDArray[np.int64]:
        """Return an ID for each row. Recordings and translations of one sentence share an ID."""
        ids, texts = self.rows["id"], self.rows["text"]
        key_columns = (ids, texts) if self._reported_languages else (texts, ids)
        keys = pc.coalesce(*key_columns, get_references(self.rows))
        return find_indices(keys, keys.unique().to_pylist())

    def _compute_slot_counts(
        self,
        get_predicted_slots: Callable[[int], Sequence[Slot]],
        rows: NDArray[np.int64],
        text_indices: NDArray[np.int64],
    ) -> dict[str, MetricCounts]:
        """Score those of `rows` that have slot annotations. Return {} if none has a gold slot."""
        slots_by_row = {
            row: (gold_slots, get_predicted_slots(text_indices[row]))
            for row in rows.tolist()
            if (gold_slots := self._gold_slots[row]) is not None
        }
        has_gold_slots = any(gold_slots for gold_slots, _ in slots_by_row.values())
        return compute_slot_counts(slots_by_row) if has_gold_slots else {}


def _select_noisy_rows(table: pa.Table, *, uses_wer: bool) -> list[int]:
    """Return the quarter with the highest WER or CER of the rows with a reference and a hypothesis.

    A hash of the two texts breaks ties, so the result does not depend on the row order.
    """
    pairs = zip(table["text"].to_pylist(), table["asr"].to_pylist(), strict=True)
    ranked_rows = sorted(
        (
            -((compute_wer([pair]) if uses_wer else compute_error_rate(*pair)) or 0),
            hash_json(pair),
            row,
        )
        for row, pair in enumerate(pairs)
        if None not in pair
    )
    return [row for *_, row in ranked_rows[: math.ceil(len(ranked_rows) / 4)]]
