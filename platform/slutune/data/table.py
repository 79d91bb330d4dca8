"""The schema, metadata and accessors of the Arrow table that holds a data set."""

import hashlib
import json
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from slutune.data import arrays
from slutune.data.names import SPLITS
from slutune.text.nbest import Hypothesis
from slutune.text.normalization import LATEST_NORMALIZATION, Normalization

SCHEMA = pa.schema(
    {
        "id": pa.string(),  # shared by a sentence's recordings and translations; optional
        "split": pa.string(),  # train, dev or test
        "language": pa.string(),
        "text": pa.string(),  # normalized reference transcript; null if only a hypothesis exists
        "asr": pa.string(),  # normalized ASR hypothesis; "" is a valid hypothesis, null is missing
        "intent": pa.string(),  # null for an unlabeled row
        "scenario": pa.string(),  # `scenario` and `action` are the optional parts of the intent
        "action": pa.string(),
        "slots": pa.list_(pa.struct({"type": pa.string(), "value": pa.string()})),
        "tags": pa.list_(pa.string()),  # part-of-speech tag of each word of `text`
    }
)
ASR_PREFIX = "asr."
"""If a data set has several ASR columns, each is appended to `SCHEMA` as `asr.NAME`."""

# The following columns exist only if the data has such values, so they change no other data's hash.
TEMPLATE_ID_PREFIX = "template-"
"""Starts the id that the rows of one filled template share."""
NBEST_COLUMN = "nbest"
"""Each row's distinct normalized hypotheses, best first, or null. The first text equals `asr`."""
NBEST_TYPE = pa.list_(pa.struct({"text": pa.string(), "score": pa.float64()}))
OUT_OF_SCOPE_COLUMN = "out_of_scope"
"""Whether the row is labeled as belonging to no intent. Its `intent` is then null."""

_METADATA_KEY = b"slutune"


@dataclass(frozen=True)
class TableMetadata:
    """The provenance of a table. It is stored in the schema metadata, which filters preserve."""

    columns: dict[str, list[str]] = field(default_factory=dict)
    """The names of the source columns that were read for each role (text, intent, ...)."""
    ignored_columns: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    """Messages for the user about skipped input and applied defaults."""
    drawn_splits: list[str] = field(default_factory=list)
    """The splits that were missing from the data and were sampled from train."""
    has_translations: bool = False
    """Whether a training row's `asr` and `text` are translations, not hypothesis and reference."""
    spells_numbers: bool = False
    """Whether digits were converted to words. Model inputs then need the same conversion."""
    has_group_ids: bool = False
    """Whether `id` is known to identify groups of rows, such as conversations."""
    is_empty_asr_set: bool = False
    """Whether the user set `data.empty_asr`."""
    normalization: Normalization = LATEST_NORMALIZATION
    split_hashes: dict[str, str] = field(default_factory=dict)
    """The result of `compute_split_hashes` for a sweep's table. Otherwise empty."""


def get_metadata(table: pa.Table) -> TableMetadata:
    return TableMetadata(**json.loads((table.schema.metadata or {}).get(_METADATA_KEY, "{}")))


def update_metadata(table: pa.Table, *warnings: str, **changes: Any) -> pa.Table:
    """Return `table` with `warnings` appended and the metadata fields in `changes` replaced."""
    metadata = get_metadata(table)
    metadata = replace(metadata, warnings=[*metadata.warnings, *warnings], **changes)
    return table.replace_schema_metadata({_METADATA_KEY: json.dumps(asdict(metadata))})


def replace_column(table: pa.Table, name: str, column: pa.Array) -> pa.Table:
    return table.set_column(table.schema.get_field_index(name), name, column)


def select_splits(table: pa.Table, *splits: str) -> pa.Table:
    return table.filter(arrays.is_in(table["split"], splits))


def get_out_of_scope_mask(table: pa.Table) -> arrays.Mask:
    if OUT_OF_SCOPE_COLUMN not in table.column_names:
        return np.zeros(len(table), bool)
    return arrays.to_mask(table[OUT_OF_SCOPE_COLUMN])


def select_in_scope_rows(table: pa.Table) -> pa.Table:
    """Return the rows that have an intent or are unlabeled."""
    is_out_of_scope = get_out_of_scope_mask(table)
    return table.filter(~is_out_of_scope) if is_out_of_scope.any() else table


def select_text_pairs(table: pa.Table) -> pa.Table:
    """Return the `text` and `asr` columns of the rows that have both."""
    return table.select(["text", "asr"]).drop_null()


def get_asr_columns(table: pa.Table) -> dict[str, str]:
    """Map each recognizer name to its column name. Empty unless there are several recognizers."""
    column_names = (name for name in table.column_names if name.startswith(ASR_PREFIX))
    return {name.removeprefix(ASR_PREFIX): name for name in column_names}


def get_text_columns(table: pa.Table) -> list[pa.ChunkedArray]:
    """Return the reference column, followed by all ASR hypothesis columns."""
    return [table[name] for name in ("text", "asr", *get_asr_columns(table).values())]


def get_references(table: pa.Table) -> pa.ChunkedArray:
    """Return each row's reference transcript, falling back to its first ASR hypothesis."""
    return pc.coalesce(*get_text_columns(table))


def get_hypotheses(table: pa.Table) -> pa.ChunkedArray:
    """Return each row's ASR hypothesis, falling back to `get_references`."""
    return pc.coalesce(table["asr"], get_references(table))


def get_nbest_lists(table: pa.Table) -> list[list[Hypothesis] | None]:
    """Return each row's hypotheses, best first, or None for a row without an N-best list."""
    if NBEST_COLUMN not in table.column_names:
        return [None] * len(table)
    return [
        None if items is None else [Hypothesis(**item) for item in items]
        for items in table[NBEST_COLUMN].to_pylist()
    ]


def transform_nbest_texts(
    lists: pa.ListArray, transform: Callable[[pa.Array], pa.Array]
) -> pa.ListArray:
    """Apply `transform` to the texts of N-best `lists`, and drop the resulting repeats."""
    texts, scores = lists.flatten().flatten()
    texts, row_indices = transform(texts), arrays.get_parent_indices(lists)
    pair_codes = row_indices * len(texts) + arrays.encode_categories(texts)
    indices = np.sort(np.unique(pair_codes, return_index=True)[1])
    items = pa.StructArray.from_arrays([texts, scores], ["text", "score"])
    return arrays.build_lists(items.take(indices), row_indices[indices], lists)


def get_distinct_texts(table: pa.Table) -> list[str]:
    """Return the sorted distinct references and hypotheses, including those of N-best lists."""
    columns = get_text_columns(table)
    if NBEST_COLUMN in table.column_names:
        columns.append(pc.struct_field(pc.list_flatten(table[NBEST_COLUMN]), "text"))
    return sorted({text for column in columns for text in arrays.get_distinct_values(column)})


def get_intents(table: pa.Table) -> list[str]:
    return arrays.get_distinct_values(table["intent"])


def get_languages(table: pa.Table) -> list[str]:
    return arrays.get_distinct_values(table["language"])


def get_slots(table: pa.Table) -> list[list[tuple[str, str]] | None]:
    """Return each row's (type, value) pairs, or None for a row without a slot annotation."""
    return [
        None if slots is None else [(slot["type"], slot["value"]) for slot in slots]
        for slots in table["slots"].to_pylist()
    ]


def get_slot_types(table: pa.Table) -> list[str]:
    return sorted(pc.struct_field(pc.list_flatten(table["slots"]), "type").unique().to_pylist())


def hash_table(table: pa.Table) -> str:
    """Hash the rows in order, without their ids. The source file format has no effect."""
    digest = hashlib.sha256()
    for name in sorted(set(table.column_names) - {"id"}):
        digest.update(name.encode())
        for buffer in _serialize_array(table[name].combine_chunks()):
            digest.update(buffer)
    return digest.hexdigest()[:16]


def hash_split_texts(table: pa.Table) -> dict[str, str]:
    """Hash each split's references. Labels and the choice of the ASR column have no effect."""
    references = pa.table({"text": get_references(table)})
    return {
        split: hash_table(references.filter(arrays.is_in(table["split"], [split])))
        for split in SPLITS
    }


def _serialize_array(array: pa.Array) -> Iterator[bytes]:
    """Yield lengths and values, without Arrow's offsets, padding or the bytes of null entries."""
    if pa.types.is_struct(array.type):
        for child in array.flatten():
            yield from _serialize_array(child)
        return
    if pa.types.is_primitive(array.type):
        yield array.cast(pa.float64()).fill_null(np.inf).to_numpy().astype("<f8").tobytes()
        return
    is_list = pa.types.is_list(array.type)
    lengths = pc.list_value_length(array) if is_list else pc.binary_length(array)
    yield lengths.fill_null(-1).to_numpy().astype("<i4").tobytes()
    if is_list:
        yield from _serialize_array(array.flatten())
    else:
        values = array.drop_null()
        single_list = pa.ListArray.from_arrays(np.array([0, len(values)], np.int32), values)
        yield pc.binary_join(single_list, "")[0].as_buffer()


def count_rows(table: pa.Table) -> dict[str, int]:
    """Return the row count of each split, without the out-of-scope rows."""
    splits = table["split"].filter(~get_out_of_scope_mask(table))
    return {split: int(arrays.is_in(splits, [split]).sum()) for split in SPLITS}
