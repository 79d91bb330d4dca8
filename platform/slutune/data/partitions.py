"""Concatenates the converted rows of several files into one table."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import pyarrow as pa
import pyarrow.compute as pc

from slutune.data import arrays
from slutune.data.columns import (
    CONVERSATION_ID_NAMES,
    ColumnMapping,
    get_selected_asr_column,
    normalize_column_name,
)
from slutune.data.config import DataConfig
from slutune.data.table import (
    NBEST_COLUMN,
    SCHEMA,
    get_asr_columns,
    replace_column,
    select_splits,
    update_metadata,
)

NBEST_PREFIX = "nbest."


@dataclass(frozen=True)
class Partition:
    """The converted rows of one raw table."""

    file: str
    table: pa.Table
    """Its `asr` column is null. A recognizer's name follows `ASR_PREFIX` and `NBEST_PREFIX`."""
    mapping: ColumnMapping
    column_names: list[str]
    """All columns of the raw table, including the ignored ones."""


def concatenate_partitions(partitions: list[Partition], config: DataConfig) -> pa.Table:
    """Return a table with `SCHEMA`, whose metadata lists the used and the ignored columns."""
    names_by_role: dict[str, list[str]] = {}
    ignored_names: set[str] = set()
    for partition in partitions:
        ignored_names |= set(partition.column_names) - set(partition.mapping.used_names)
        for role, name in partition.mapping.role_name_pairs:
            names_by_role[role] = sorted({*names_by_role.get(role, ()), name})
    id_names = set(names_by_role.get("id", ()))
    has_group_ids = bool(config.columns.id or id_names.intersection(CONVERSATION_ID_NAMES))
    if not (config.is_format_1 or config.languages or has_group_ids):
        partitions = _qualify_file_local_ids(partitions)
    elif not (config.is_format_1 or config.languages):
        group_id_names = [config.columns.id] if config.columns.id else CONVERSATION_ID_NAMES
        partitions = [_drop_row_ids(partition, group_id_names) for partition in partitions]
    tables = [partition.table for partition in partitions]
    table = _select_recognizer(pa.concat_tables(tables, promote_options="default"), tables, config)
    for name in ("id", "intent"):
        table = _strip_float_suffix(table, name, partitions)
    return update_metadata(
        table,
        columns=names_by_role,
        ignored_columns=sorted(ignored_names),
        has_group_ids=has_group_ids,
    )


def _select_recognizer(table: pa.Table, tables: list[pa.Table], config: DataConfig) -> pa.Table:
    """Fill `asr` and the N-best column from the selected or the only recognizer."""
    asr_columns = get_asr_columns(table)
    selected_asr = get_selected_asr_column(config.columns)
    # Files that have at most one ASR column each may use different names for it.
    has_one_per_file = all(len(get_asr_columns(file_table)) <= 1 for file_table in tables)
    if len(asr_columns) == 1 or (has_one_per_file and not selected_asr):
        recognizers, column_names = list(asr_columns), SCHEMA.names
    else:
        recognizers = [selected_asr] if selected_asr else []
        column_names = [*SCHEMA.names, *sorted(asr_columns.values())]
    hypotheses = pc.coalesce(table["asr"], *(table[asr_columns[name]] for name in recognizers))
    result = replace_column(table, "asr", hypotheses).select(column_names)
    list_names = [NBEST_PREFIX + name for name in recognizers]
    if list_columns := [table[name] for name in list_names if name in table.column_names]:
        lists = pc.coalesce(*list_columns)
        if (arrays.get_list_lengths(lists) > 1).any():
            return result.append_column(NBEST_COLUMN, lists)
    return result


def _drop_row_ids(partition: Partition, group_id_names: Sequence[str]) -> Partition:
    """Remove a file's row numbers, which would be mistaken for another file's conversation ids."""
    ids = partition.table["id"]
    id_name = partition.mapping.names_by_role.get("id", "")
    is_group_id = id_name in map(normalize_column_name, group_id_names)
    may_pair_translations = partition.table["language"].null_count < len(ids)
    if is_group_id or may_pair_translations or len(ids.unique()) < len(ids):
        return partition
    return replace(
        partition, table=replace_column(partition.table, "id", pa.nulls(len(ids), pa.string()))
    )


def _qualify_file_local_ids(partitions: list[Partition]) -> list[Partition]:
    """Prefix the ids with their file if several files number their training rows independently."""
    if len(partitions) < 2:
        return partitions
    numbered_rows = {}
    for index, partition in enumerate(partitions):
        rows = select_splits(partition.table.select(["split", "language", "id", "text"]), "train")
        rows = rows.filter(rows["id"].is_valid())
        if 0 < len(rows) == len(rows["id"].unique()):
            numbered_rows[index] = rows
    if len(numbered_rows) < 2:
        return partitions
    groups = pa.concat_tables(numbered_rows.values()).group_by(["language", "id"])
    text_counts = groups.aggregate([("text", "count_distinct")])["text_count_distinct"]
    if pc.max(text_counts).as_py() < 2:
        return partitions

    def qualify_ids(partition: Partition) -> Partition:
        ids = pc.binary_join_element_wise(partition.file, partition.table["id"], ":")
        return replace(partition, table=replace_column(partition.table, "id", ids))

    return [
        qualify_ids(partition) if index in numbered_rows else partition
        for index, partition in enumerate(partitions)
    ]


def _strip_float_suffix(table: pa.Table, column_name: str, partitions: list[Partition]) -> pa.Table:
    """Convert `3.0` to `3` if every file has only integers in the column, in a single notation.

    pandas writes all integers of a column as floats if one of its cells is empty.
    """

    def has_only_integers(partition: Partition, suffix_pattern: str) -> bool:
        pattern = rf"^(0|-?[1-9]\d*){suffix_pattern}$"
        is_integer = pc.match_substring_regex(partition.table[column_name], pattern)
        return pc.all(is_integer, min_count=0).as_py()

    if not all(
        has_only_integers(partition, r"\.0") or has_only_integers(partition, "")
        for partition in partitions
    ):
        return table
    return replace_column(table, column_name, pc.replace_substring(table[column_name], ".0", ""))
