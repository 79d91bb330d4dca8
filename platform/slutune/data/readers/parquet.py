"""Reads Parquet files, and decodes the class indices of Hugging Face `ClassLabel` columns."""

import json
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from slutune.core.errors import UserError
from slutune.data import columns, limits
from slutune.data.config import DataConfig
from slutune.data.raw_table import RawTable
from slutune.data.sources import Source, read_bytes

_STRING_TYPES = (pa.string(), pa.large_string())


def read_tables(file: Source, config: DataConfig) -> list[RawTable]:
    try:
        return [_read_table(file, config)]
    except (pa.ArrowException, OSError, ValueError) as error:
        raise UserError(f"Can't read {file} as Parquet ({error!s:.200}).") from error


def _read_table(file: Source, config: DataConfig) -> RawTable:
    from pyarrow.parquet import ParquetFile

    content = pa.py_buffer(read_bytes(file))
    parquet_file = ParquetFile(content)
    schema, metadata = parquet_file.schema_arrow, parquet_file.metadata
    row_groups = map(metadata.row_group, range(metadata.num_row_groups))
    _validate_size(file, metadata.num_rows, sum(group.total_byte_size for group in row_groups))

    column_indices = columns.get_column_indices(schema.names, config.columns, str(file))
    fields = {name: schema.field(index) for name, index in column_indices.items()}
    field_names = {name: field.name for name, field in fields.items() if not _is_audio(field.type)}
    # A repeated string is stored once, so the sizes in the metadata are no bound on the decoded
    # size. Strings are therefore read as dictionaries, and measured before they are decoded.
    string_names = [
        name for name in field_names.values() if schema.field(name).type in _STRING_TYPES
    ]
    table = ParquetFile(content, read_dictionary=string_names).read(list(field_names.values()))
    chunks = (chunk for column in table.columns for chunk in column.chunks)
    _validate_size(file, len(table), sum(map(_compute_decoded_size, chunks)))

    cells = {name: _decode_column(table[field_name]) for name, field_name in field_names.items()}
    for name, field_name in field_names.items():
        if class_names := _get_class_names(schema, field_name):
            cells[name] = [_decode_labels(cell, class_names) for cell in cells[name].to_pylist()]
    return RawTable(str(file), cells, range(1, len(table) + 1), unit="row")


def _get_class_names(schema: pa.Schema, field_name: str) -> dict[int, str | None]:
    """Map the indices of a `ClassLabel` column, or a column of such lists, to class names.

    The index -1 means that there is no label. The result is empty for any other column.
    """
    try:
        feature = json.loads(schema.metadata[b"huggingface"])["info"]["features"][field_name]
        item = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        return {-1: None, **dict(enumerate(item["names"]))} if item["_type"] == "ClassLabel" else {}
    except LookupError, TypeError:
        return {}


def _decode_labels(cell: Any, class_names: dict[int, str | None]) -> Any:
    if isinstance(cell, list):
        return [_decode_labels(item, class_names) for item in cell]
    return class_names.get(cell, cell)


def _is_audio(data_type: pa.DataType) -> bool:
    return pa.types.is_struct(data_type) and any(
        pa.types.is_binary(field.type) for field in data_type
    )


def _compute_decoded_size(chunk: pa.Array) -> int:
    """Return the size of `chunk` in bytes after dictionary decoding."""
    if not pa.types.is_dictionary(chunk.type) or chunk.type.value_type not in _STRING_TYPES:
        return chunk.nbytes
    return pc.sum(pc.binary_length(chunk.dictionary).take(chunk.indices)).as_py() or 0


def _decode_column(column: pa.ChunkedArray) -> pa.Array:
    """Return `column` as one validated array without dictionary encoding."""
    value_type = column.type.value_type if pa.types.is_dictionary(column.type) else column.type
    array = column.cast(value_type).combine_chunks()
    array.validate(full=True)
    return array


def _validate_size(file: Source, row_count: int, byte_count: int) -> None:
    if row_count > limits.MAX_ROWS or byte_count > limits.MAX_FILE_BYTES:
        raise UserError(
            f"{file} decodes to {row_count:,} rows and {byte_count:,} bytes, but the limits are "
            f"{limits.MAX_ROWS:,} rows and {limits.MAX_FILE_BYTES:,} bytes."
        )
