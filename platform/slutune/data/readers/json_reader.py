"""Reads JSON Lines, and JSON with a list of rows, one list per split, or one list per column."""

import json
import re
from collections.abc import Iterable
from typing import Any

from slutune.core.errors import UserError
from slutune.core.formatting import format_names
from slutune.data import jsonl
from slutune.data.columns import UTTERANCE_ROLES, get_role, normalize_column_name
from slutune.data.config import ColumnsConfig, DataConfig
from slutune.data.names import SPLIT_ALIASES
from slutune.data.raw_table import RawTable
from slutune.data.readers import headerless, slurp
from slutune.data.records import read_text
from slutune.data.sources import Source

# CLINC150 stores each split's out-of-scope rows under a key such as `oos_test`.
_SPLITS_BY_KEY = {
    key: split for alias, split in SPLIT_ALIASES.items() for key in (alias, f"oos_{alias}")
}


def read_jsonl_tables(file: Source, config: DataConfig) -> list[RawTable]:
    """Read JSON Lines, or a JSON list of objects in a file with the extension of JSON Lines."""
    text = read_text(file, config.encoding)
    is_json_list = re.match(r"\s*\[\s*\{", text) is not None
    return _parse_json(text, file, config) if is_json_list else _parse_jsonl(text, file)


def read_json_tables(file: Source, config: DataConfig) -> list[RawTable]:
    """Read JSON, or JSON Lines in a file with the extension .json."""
    return _parse_json(read_text(file, config.encoding), file, config)


def decode_document(text: str, file: Source, decoder: json.JSONDecoder) -> Any:
    """Return the JSON value in `text`, or None if `text` is blank or is JSON Lines."""
    try:
        return decoder.decode(text)
    except json.JSONDecodeError as error:
        if not text.strip() or (error.msg == "Extra data" and text.lstrip().startswith("{")):
            return None
        raise UserError(
            f"{file}, line {error.lineno}: {text[error.pos : error.pos + 30]!r} is not valid JSON "
            f"({error.msg}). JSON allows no comments and no trailing commas."
        ) from error
    except (ValueError, RecursionError) as error:
        raise UserError(f"{file} is not valid JSON ({error}).") from error


def _parse_json(text: str, file: Source, config: DataConfig) -> list[RawTable]:
    if (document := decode_document(text, file, jsonl.JSON_DECODER)) is None:
        return _parse_jsonl(text, file)
    if isinstance(document, list):
        return [_build_table(str(file), document)]
    if not isinstance(document, dict):
        raise UserError(f'{file} must contain a list of objects, such as {{"text": "..."}}.')
    if slurp.is_spokencse_document(document):
        splits, warnings = slurp.extract_spokencse_splits(document, file, config)
        tables = _build_split_tables(file, splits)
        tables[0].warnings += warnings
        return [slurp.convert_spokencse_table(table, file) for table in tables]
    return _convert_object(file, document, config)


def _parse_jsonl(text: str, file: Source) -> list[RawTable]:
    table = RawTable(str(file))
    for line_number, fields in jsonl.parse_lines(text, table.add_error):
        table.append_row(line_number, fields)
    return [slurp.convert_slurp_table(table, file) if slurp.is_slurp_table(table) else table]


def _convert_object(file: Source, document: dict[str, Any], config: DataConfig) -> list[RawTable]:
    """Convert a top-level object: splits, a single row, a list of rows under a key, or columns."""
    split_keys = _SPLITS_BY_KEY.keys() & document.keys()
    pair_keys = [
        key
        for key, value in document.items()
        if _is_pair_list(value) and not get_role(key, config.columns)
    ]
    rows_by_key = {
        key: value
        for key, value in document.items()
        if _is_list_with_objects(value) or (key in split_keys and isinstance(value, list | dict))
    }
    if rows_by_key and rows_by_key.keys() <= split_keys:
        tables = _build_split_tables(file, rows_by_key)
        if skipped_keys := [key for key in pair_keys if key not in split_keys]:
            tables[0].warnings.append(f"{file}: not read: {format_names(skipped_keys)}.")
        return tables
    string_keys = [key for key, value in document.items() if isinstance(value, str)]
    has_utterance = any(get_role(key, config.columns) in UTTERANCE_ROLES for key in string_keys)
    if (
        has_utterance
        and "data" not in rows_by_key
        and not any(_has_labeled_utterances(rows, config) for rows in rows_by_key.values())
    ):
        return [_build_table(str(file), [document])]  # A JSON Lines file with a single line.
    if not rows_by_key and pair_keys == _get_list_keys(document):
        rows_by_key = {key: document[key] for key in pair_keys}
    if len(rows_by_key) > 1:
        raise UserError(
            f"{file} has several lists of rows: {format_names(list(rows_by_key))}. "
            "Keep one, or name them train, dev and test."
        )
    return [_build_table(str(file), next(iter(rows_by_key.values()), document))]


def _is_list_with_objects(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(item, dict) for item in value)


def _get_list_keys(document: dict[str, Any]) -> list[str]:
    return [key for key, value in document.items() if isinstance(value, list)]


def _is_pair_list(value: Any) -> bool:
    match value:
        case [[str(), str() | int()] | [int(), str()], *_]:
            return True
    return False


def _has_labeled_utterances(rows: Any, config: DataConfig) -> bool:
    """Distinguish a list of rows from the tokens or entities of a single utterance."""
    first_row = next((row for row in rows if isinstance(row, dict)), {})
    roles = {get_role(key, config.columns) for key in first_row}
    return "intent" in roles and not roles.isdisjoint(UTTERANCE_ROLES)


def _transpose_columns(table_name: str, document: dict[str, Any]) -> Iterable[dict[str, Any]]:
    """Convert columns to rows. A column is a list, or an object by row index as pandas writes."""
    columns = [
        dict(enumerate(column)) if isinstance(column, list) else column
        for column in document.values()
    ]
    is_aligned = all(
        isinstance(column, dict) and column.keys() == columns[0].keys() for column in columns
    )
    # With orient="index", pandas uses row indices as the top-level keys. With orient="split", it
    # stores the column names separately from the values. Neither is supported.
    if not is_aligned or "0" in document or {"columns", "data"} <= document.keys():
        raise UserError(
            f"{table_name} is not a table: its keys are {format_names(list(document))}. "
            'Use a list of objects, such as [{"text": "...", "intent": "..."}], '
            'as pandas writes with orient="records".'
        )
    row_keys = columns[0] if columns else ()
    return (
        dict(zip(document, (column[row_key] for column in columns), strict=True))
        for row_key in row_keys
    )


def _build_split_tables(file: Source, rows_by_key: dict[str, Any]) -> list[RawTable]:
    """Return one table per split, in the order train, dev, test."""
    return [
        _build_table(f"{file}, {key}", rows_by_key[key], split)
        for key, split in _SPLITS_BY_KEY.items()
        if key in rows_by_key
    ]


def _build_table(
    table_name: str, content: list[Any] | dict[str, Any], split: str | None = None
) -> RawTable:
    """Build a table from `content`, which is a list of rows or an object of columns."""
    table = RawTable(table_name, unit="record", split=split)
    if isinstance(content, list) and _is_pair_list(content):
        _append_pairs(table, content)
        return table
    rows = _transpose_columns(table_name, content) if isinstance(content, dict) else content
    for row_number, row in enumerate(rows, start=1):
        if isinstance(row, dict):
            table.append_row(row_number, row)
        else:
            message = f'{row!r:.60} must be an object, such as {{"text": "..."}}.'
            table.add_error(row_number, message)
    return table


def _append_pairs(table: RawTable, pairs: list[Any]) -> None:
    """Append `[text, label]` pairs. A header pair, or the values, may show another order."""
    column_names = [normalize_column_name(str(cell)) for cell in pairs[0]]
    roles = {get_role(name, ColumnsConfig()) for name in column_names}
    header_count = int(None not in roles and len(roles) == 2)
    rows = []
    for row_number, pair in enumerate(pairs[header_count:], start=header_count + 1):
        if isinstance(pair, list) and len(pair) == 2:
            rows.append((row_number, pair))
        else:
            table.add_error(row_number, f'{pair!r:.60} must be a pair, such as ["hi", "greet"].')
    if rows and not header_count:
        columns = ([pair[index] for _, pair in rows] for index in (0, 1))
        column_names = headerless.detect_column_names(columns) or ["text", "intent"]
        table.has_canonical_columns = True
    for row_number, pair in rows:
        table.append_row(row_number, dict(zip(column_names, pair, strict=True)))
