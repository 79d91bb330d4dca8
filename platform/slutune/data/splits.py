"""Deterministic sampling of sentences, for missing splits and label masking."""

import hashlib
from collections import defaultdict

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from slutune.core.hashing import hash_json
from slutune.data import arrays
from slutune.data.names import SPLITS
from slutune.data.sentence_groups import group_rows, link_rows
from slutune.data.table import (
    count_rows,
    get_metadata,
    get_out_of_scope_mask,
    get_references,
    replace_column,
    update_metadata,
)
from slutune.text.normalization import FORMAT_1_NORMALIZATION

MIN_SAMPLED_INTENT_ROWS = 4
"""A sampled split gets no row of an intent that has fewer rows."""

_HELD_OUT_FRACTION = 0.15
_TRAIN = SPLITS.index("train")


def complete_splits(table: pa.Table) -> pa.Table:
    """Sample a missing test or dev split from train. The sample does not depend on a seed."""
    missing_splits = [split for split in ("dev", "test") if not count_rows(table)[split]]
    is_train = arrays.is_in(table["split"], ["train"])
    if get_metadata(table).normalization == FORMAT_1_NORMALIZATION:
        for split in reversed(missing_splits):
            is_held_out = _sample_held_out_rows(table, 1 - _HELD_OUT_FRACTION, salt=split)
            table = _set_masked_values(table, "split", is_held_out, split)
    elif missing_splits and is_train.any():
        split_codes = arrays.find_indices(table["split"], SPLITS)
        split_codes[is_train] = _draw_splits(table.filter(is_train), missing_splits)
        table = replace_column(table, "split", pa.array(SPLITS).take(split_codes))
    return update_metadata(table, drawn_splits=missing_splits)


def _draw_splits(train: pa.Table, missing_splits: list[str]) -> arrays.Indices:
    """Return each row's index in `SPLITS`.

    A group's split depends only on the hash of its key, so added rows do not change it. The
    exceptions keep a rare intent in train, and keep each split nonempty.
    """
    group_ids, keys = group_rows(train)
    draws = _draw_uniform_values(keys)
    intent_codes = arrays.encode_categories(train["intent"])
    has_intent = intent_codes >= 0
    # The following two arrays have one element for each row that has an intent.
    labeled_group_ids, intent_codes = group_ids[has_intent], intent_codes[has_intent]
    intent_counts = np.bincount(intent_codes)
    is_eligible = np.zeros(len(keys), bool)
    is_eligible[group_ids[has_intent | get_out_of_scope_mask(train)]] = True
    is_eligible[labeled_group_ids[intent_counts[intent_codes] < MIN_SAMPLED_INTENT_ROWS]] = False
    split_codes = np.full(len(keys), _TRAIN)
    for split in missing_splits:  # Test overrides dev.
        split_codes[is_eligible & (draws[split] < _HELD_OUT_FRACTION)] = SPLITS.index(split)

    def count_train_rows() -> arrays.Indices:
        is_train = split_codes[labeled_group_ids] == _TRAIN
        return np.bincount(intent_codes[is_train], minlength=len(intent_counts))

    for intent_code in np.flatnonzero(count_train_rows() == 0):
        candidates = labeled_group_ids[intent_codes == intent_code]
        split_codes[candidates[draws["test"][candidates].argmax()]] = _TRAIN
    for split in reversed(missing_splits):
        if (split_codes[labeled_group_ids] == SPLITS.index(split)).any():
            continue
        # A group can leave train unless it has all train rows of one of its intents.
        _, pair_indices, pair_counts = np.unique(
            labeled_group_ids * len(intent_counts) + intent_codes,
            return_inverse=True,
            return_counts=True,
        )
        is_required = pair_counts[pair_indices] == count_train_rows()[intent_codes]
        candidates = np.setdiff1d(labeled_group_ids, labeled_group_ids[is_required])
        candidates = candidates[is_eligible[candidates] & (split_codes[candidates] == _TRAIN)]
        if len(candidates):
            split_codes[candidates[draws[split][candidates].argmin()]] = SPLITS.index(split)
    return split_codes[group_ids]


def _draw_uniform_values(keys: pa.ChunkedArray) -> dict[str, NDArray[np.float64]]:
    """Return, for dev and for test, a value in [0, 1) for each key. Sweeps depend on the values."""
    digests = b"".join(hashlib.sha256(key.encode()).digest()[:8] for key in keys.to_pylist())
    values = np.frombuffer(digests, ">u4").reshape(-1, 2) / 2**32
    return {"test": values[:, 0], "dev": values[:, 1]}


def mask_labels(table: pa.Table, labeled_fraction: float, seed: int) -> pa.Table:
    """Set the intent to null outside `labeled_fraction` of each intent's training sentences.

    At least one sentence of each intent keeps its label.
    """
    if labeled_fraction == 1:
        return table
    is_masked = _sample_held_out_rows(table, labeled_fraction, salt=seed)
    return _set_masked_values(table, "intent", is_masked, None)


def _sample_held_out_rows(
    table: pa.Table, retained_fraction: float, salt: int | str
) -> arrays.Mask:
    """Return the mask of the training rows outside `retained_fraction` of each intent's sentences.

    Sentences are ranked by a hash of `salt` and their text, so the sample is independent of the
    row order and of ids that are row numbers.
    """
    is_train = arrays.is_in(table["split"], ["train"])
    train = table.filter(is_train)
    is_format_1 = get_metadata(table).normalization == FORMAT_1_NORMALIZATION
    group_ids = link_rows(train) if is_format_1 else group_rows(train).group_ids
    rows = pa.table({"group": group_ids, "text": get_references(train), "intent": train["intent"]})
    groups = rows.group_by("group").aggregate([("text", "min"), ("intent", "min")]).drop_null()
    groups_by_intent = defaultdict(list)
    columns = (groups[name].to_pylist() for name in ("group", "text_min", "intent_min"))
    for group_id, text, intent in zip(*columns, strict=True):
        groups_by_intent[intent].append((hash_json([salt, text]), group_id))
    held_out_group_ids = [
        group_id
        for ranked_groups in map(sorted, groups_by_intent.values())
        for _, group_id in ranked_groups[max(1, round(retained_fraction * len(ranked_groups))) :]
    ]
    is_held_out = np.zeros(len(table), bool)
    is_held_out[is_train] = np.isin(group_ids, held_out_group_ids)
    return is_held_out


def _set_masked_values(
    table: pa.Table, column_name: str, mask: arrays.Mask, value: str | None
) -> pa.Table:
    column = pc.if_else(mask, pa.scalar(value, pa.string()), table[column_name])
    return replace_column(table, column_name, column)
