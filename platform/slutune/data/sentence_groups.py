"""Groups the rows that must be in one split: those that share a text or an id."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from slutune.data import arrays
from slutune.data.table import TEMPLATE_ID_PREFIX, get_metadata, get_references

# Texts that many ids share would link them all into one group.
_MAX_LINKED_FRACTION = 0.1
_MAX_LINKED_ROWS_IN_SMALL_TABLE = 50


class RowGroups(NamedTuple):
    group_ids: arrays.Indices
    """Each row's group, from 0."""
    keys: pa.ChunkedArray
    """Each group's id or text. Appending rows to a group does not change it."""


def group_rows(table: pa.Table) -> RowGroups:
    """Group a conversation's or a speaker's rows by their id, and link the other rows."""
    texts = get_references(table)
    text_codes, id_codes = arrays.encode_categories(texts), arrays.encode_categories(table["id"])
    is_template = arrays.match_pattern(table["id"], f"^{TEMPLATE_ID_PREFIX}")
    has_group_id = (id_codes >= 0) & ~is_template & get_metadata(table).has_group_ids
    has_multi_text_id = _get_multi_text_mask(id_codes, text_codes)
    # An id with one text may be a row number, which changes when rows are inserted.
    is_keyed_by_id = has_group_id | is_template | has_multi_text_id
    # A new conversation can repeat the phrases of two old ones, so its texts must not link them.
    is_linked = ~has_group_id | (not _has_conversations(table, has_group_id, id_codes, text_codes))
    group_ids = id_codes + 2 * len(table)
    if is_linked.any():
        linked_ids = link_rows(table if is_linked.all() else table.filter(is_linked))
        if _has_oversized_group(linked_ids, id_codes[is_linked], has_multi_text_id[is_linked]):
            linked_ids = np.where(is_keyed_by_id, id_codes + len(table), text_codes)[is_linked]
        group_ids[is_linked] = linked_ids
    _, first_indices, group_ids = np.unique(group_ids, return_index=True, return_inverse=True)
    return RowGroups(group_ids, pc.if_else(is_keyed_by_id, table["id"], texts).take(first_indices))


def _get_multi_text_mask(id_codes: arrays.Indices, text_codes: arrays.Indices) -> arrays.Mask:
    """Return the mask of the rows whose id has several texts."""
    has_id = id_codes >= 0
    last_text_codes = np.zeros(len(id_codes), np.int64)
    last_text_codes[id_codes[has_id]] = text_codes[has_id]
    return np.isin(id_codes, id_codes[has_id & (last_text_codes[id_codes] != text_codes)])


def _has_conversations(
    table: pa.Table, has_group_id: arrays.Mask, id_codes: arrays.Indices, text_codes: arrays.Indices
) -> bool:
    """Return whether an id has several texts in one language, which a sentence's id does not."""
    language_codes = arrays.encode_categories(table["language"]) + 1
    pairs = (language_codes.astype(np.int64) * len(table) + id_codes)[has_group_id]
    _, pair_codes = np.unique(pairs, return_inverse=True)
    return bool(_get_multi_text_mask(pair_codes, text_codes[has_group_id]).any())


def link_rows(table: pa.Table) -> arrays.Indices:
    """Return each row's group id. Rows that share a text or an id are grouped transitively."""
    text_codes = arrays.encode_categories(get_references(table))
    id_codes = arrays.encode_categories(table["id"])
    has_id = id_codes >= 0
    if len(np.unique(id_codes[has_id])) == has_id.sum():  # all ids are unique
        return text_codes
    from scipy.sparse import coo_array, csgraph

    node_count = 2 * len(table)  # a bipartite graph: the text nodes, followed by the id nodes
    edges = (text_codes[has_id], id_codes[has_id] + len(table))
    graph = coo_array((np.ones(has_id.sum(), bool), edges), (node_count, node_count))
    _, component_ids = csgraph.connected_components(graph, directed=False)
    return component_ids[text_codes]


def _has_oversized_group(
    group_ids: arrays.Indices, id_codes: arrays.Indices, has_multi_text_id: arrays.Mask
) -> bool:
    """Return whether a group of several ids, each with several texts, has too many rows."""
    _, indices = np.unique(id_codes[has_multi_text_id], return_index=True)
    groups, id_counts = np.unique(group_ids[has_multi_text_id][indices], return_counts=True)
    row_count = len(group_ids)
    max_row_count = max(
        _MAX_LINKED_FRACTION * row_count, min(_MAX_LINKED_ROWS_IN_SMALL_TABLE, row_count / 2)
    )
    return bool((np.bincount(group_ids)[groups[id_counts > 1]] > max_row_count).any())
