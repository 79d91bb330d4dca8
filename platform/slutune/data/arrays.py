"""Vectorized operations on Arrow arrays, with NumPy masks and indices."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

type Mask = NDArray[np.bool_]
type Indices = NDArray[np.int64]


def to_mask(booleans: pa.Array) -> Mask:
    """Convert an Arrow boolean array to a writable NumPy mask. Null becomes False."""
    return np.array(booleans.fill_null(False), dtype=bool)


def match_pattern(strings: pa.Array, pattern: str) -> Mask:
    """Return the mask of the strings that contain a match of the RE2 expression `pattern`."""
    return to_mask(pc.match_substring_regex(strings, pattern))


def is_in(strings: pa.Array, values: Iterable[str]) -> Mask:
    return to_mask(pc.is_in(strings, pa.array(list(values), pa.string())))


def is_nonempty(strings: pa.Array) -> Mask:
    """Return the mask of the strings that are neither null nor empty."""
    return to_mask(pc.not_equal(strings, ""))


def nullify_unless(values: pa.Array, mask: Mask) -> pa.Array:
    """Return `values` with null at every index where `mask` is False."""
    return values if mask.all() else pc.if_else(mask, values, pa.scalar(None, values.type))


def get_distinct_values(strings: pa.Array) -> list[str]:
    """Return the distinct non-null strings in sorted order."""
    return sorted(strings.unique().drop_null().to_pylist())


def find_indices(column: pa.ChunkedArray, values: Sequence[str]) -> Indices:
    """Return the index in `values` of each element of `column`, or -1 if it is null or absent."""
    indices = pc.index_in(column, pa.array(values, column.type))
    return indices.fill_null(-1).to_numpy().astype(np.int64)


def encode_categories(strings: pa.Array) -> Indices:
    """Return each string's category code, from 0 in order of first occurrence. Null is -1."""
    contiguous = strings.combine_chunks() if isinstance(strings, pa.ChunkedArray) else strings
    return contiguous.dictionary_encode().indices.fill_null(-1).to_numpy().astype(np.int64)


def map_distinct(strings: pa.Array, transform: Callable[[str], str | None]) -> pa.Array:
    """Apply `transform` to every non-null string, calling it once per distinct value."""
    encoded = strings.dictionary_encode()
    transformed = pa.array(map(transform, encoded.dictionary.to_pylist()), pa.string())
    return transformed.take(encoded.indices)


def get_list_lengths(lists: pa.ListArray) -> Indices:
    """Return the length of each list. A null list has length 0."""
    return pc.list_value_length(lists).fill_null(0).to_numpy()


def get_parent_indices(lists: pa.ListArray) -> Indices:
    """Return, for each item of `lists.flatten()`, the index of the list that contains it."""
    return np.repeat(np.arange(len(lists)), get_list_lengths(lists))


def build_lists(items: pa.Array, parent_indices: Indices, template: pa.Array) -> pa.ListArray:
    """Group `items` into lists by `parent_indices`, which must be in ascending order.

    The result has the same length as `template`, and is null at the same indices.
    """
    offsets = np.searchsorted(parent_indices, np.arange(len(template) + 1)).astype(np.int32)
    return pa.ListArray.from_arrays(offsets, items, mask=template.is_null())
