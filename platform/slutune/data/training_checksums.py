"""Checksums of a model's train and dev rows, which identify them in data that has since grown."""

import base64
import zlib
from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from slutune.data import arrays
from slutune.data.table import get_metadata, get_references, hash_split_texts, select_splits

_TEXTS_KEY = "train_dev_texts"
_GROUPED_TEXTS_KEY = "train_dev_texts_with_ids"
_CHECKSUM_TYPE = np.dtype("<u4")
_MIN_CONTAINED_FRACTION = 0.5


def compute_split_hashes(table: pa.Table) -> dict[str, str]:
    """Return `hash_split_texts`, and the train and dev checksums if the test split is sampled."""
    hashes, metadata = hash_split_texts(table), get_metadata(table)
    if "test" in metadata.drawn_splits:
        rows = select_splits(table, "train", "dev")
        for key in (_TEXTS_KEY, _GROUPED_TEXTS_KEY) if metadata.has_group_ids else (_TEXTS_KEY,):
            checksums = np.unique(_compute_checksums(rows, key))
            hashes[key] = base64.b64encode(checksums.tobytes()).decode()
    return hashes


def contains_training_data(table: pa.Table, split_hashes: Mapping[str, str]) -> bool:
    """Return whether `table` has most of the texts that `compute_split_hashes` recorded."""
    if not len(stored_checksums := _decode_checksums(split_hashes, _TEXTS_KEY)):
        return False
    is_contained = np.isin(stored_checksums, _compute_checksums(table, _TEXTS_KEY))
    return bool(is_contained.mean() >= _MIN_CONTAINED_FRACTION)


def get_trained_mask(table: pa.Table, split_hashes: Mapping[str, str]) -> arrays.Mask:
    """Return the mask of the rows that `compute_split_hashes` recorded.

    With conversation ids, a phrase that recurs in another conversation is a different row.
    """
    has_ids = _GROUPED_TEXTS_KEY in split_hashes and get_metadata(table).has_group_ids
    key = _GROUPED_TEXTS_KEY if has_ids else _TEXTS_KEY
    return np.isin(_compute_checksums(table, key), _decode_checksums(split_hashes, key))


def _compute_checksums(table: pa.Table, key: str) -> NDArray[np.uint32]:
    texts = get_references(table).fill_null("")
    if key == _GROUPED_TEXTS_KEY:
        texts = pc.binary_join_element_wise(table["id"].fill_null(""), texts, "\0")
    return np.fromiter(map(zlib.crc32, texts.cast(pa.binary()).to_pylist()), _CHECKSUM_TYPE)


def _decode_checksums(split_hashes: Mapping[str, str], key: str) -> NDArray[np.uint32]:
    return np.frombuffer(base64.b64decode(split_hashes.get(key, "")), _CHECKSUM_TYPE)
