"""Joins slot annotations from a second data set (`data.slots_from`)."""

from collections import Counter, defaultdict

import pyarrow as pa
import pyarrow.compute as pc

from slutune.core.errors import UserError
from slutune.core.formatting import format_count
from slutune.data.table import get_metadata, get_slots, replace_column, update_metadata


def join_slots(table: pa.Table, slots_table: pa.Table, slots_path: str) -> pa.Table:
    """Fill the null slots of `table` from `slots_table`, which was read from `slots_path`.

    The join key is the normalized text, because the ids of two data sets are unrelated. If both
    tables have SLURP ids, the key is the id.
    """
    id_columns = (get_metadata(operand).columns.get("id") for operand in (table, slots_table))
    key_column = "id" if all(names == ["slurp_id"] for names in id_columns) else "text"
    slots_table = slots_table.filter(
        pc.and_(slots_table["slots"].is_valid(), slots_table[key_column].is_valid())
    )
    index_by_key, conflict_count = _select_majority_annotations(slots_table, key_column)
    indices = pa.array([index_by_key.get(key) for key in table[key_column].to_pylist()], pa.int64())
    if indices.null_count == len(table):
        raise UserError(f"data.slots_from: {slots_path} has slots for no {key_column} of the data.")
    slots = pc.coalesce(table["slots"], slots_table["slots"].take(indices))
    warnings = []
    if slots.null_count:
        warnings.append(f"{slots_path} lacks the slots of {format_count(slots.null_count, 'row')}.")
    if conflict_count:
        warnings.append(
            f"{slots_path} has several annotations of {format_count(conflict_count, 'sentence')}; "
            "the most frequent is used."
        )
    return update_metadata(replace_column(table, "slots", slots), *warnings)


def _select_majority_annotations(
    slots_table: pa.Table, key_column: str
) -> tuple[dict[str, int], int]:
    """Map each key to the index of a row that has the key's most frequent annotation.

    Also return the number of keys that have more than one distinct annotation.
    """
    counts_by_key: dict[str, Counter[str]] = defaultdict(Counter)
    row_indices = {}
    annotations = map(str, get_slots(slots_table))
    rows = zip(slots_table[key_column].to_pylist(), annotations, strict=True)
    for row_index, (key, annotation) in enumerate(rows):
        counts_by_key[key][annotation] += 1
        row_indices[key, annotation] = row_index
    index_by_key = {
        key: row_indices[key, max(sorted(counts), key=counts.__getitem__)]
        for key, counts in counts_by_key.items()
    }
    return index_by_key, sum(len(counts) > 1 for counts in counts_by_key.values())
