"""Converts the cells of a raw table's column to strings, from any type that a reader returns."""

import ast
import json
import re
from collections.abc import Iterable
from contextlib import suppress
from decimal import Decimal
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from slutune.data import arrays, limits
from slutune.data.raw_table import RawTable

COLLECTION_PATTERN = r"""^\s*(?:\[\s*(?:["'{]|[\[(]\s*["'\d-]|\]\s*$)|\{\s*["'}])"""
"""Matches the start of a JSON or Python collection, but not `[noise]`, in `re` and in RE2."""

_MAX_CHARACTERS_BY_ROLE = {
    **dict.fromkeys(["text", "asr", "tokens"], limits.MAX_UTTERANCE_CHARACTERS),
    **dict.fromkeys(["slots", "pos"], limits.MAX_ANNOTATION_CHARACTERS),
}
_LIST_ROLES = ("slots", "tokens", "pos")
_CASTABLE_TYPES = (pa.string(), pa.large_string(), pa.int64())
_STRING_LITERAL_PATTERN = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""")
# Commas are optional, because NumPy prints an array without them.
_STRING_LIST_REGEX = re.compile(rf"\[(?:(?:{_STRING_LITERAL_PATTERN.pattern})[,\s]*)+\]")
_LIST_LITERAL_PATTERN = rf"^(?:{_STRING_LIST_REGEX.pattern}|\[\{{'.*\}}\])$"


def read_string_column(raw_table: RawTable, column_name: str, role: str) -> pa.Array:
    """Return a column as trimmed strings.

    A cell that is not convertible, or exceeds the length limit of `role`, becomes null and adds
    an error to `raw_table`.
    """
    column = pc.utf8_trim_whitespace(_convert_column(raw_table, column_name, role))
    max_characters = _MAX_CHARACTERS_BY_ROLE.get(role, limits.MAX_LABEL_CHARACTERS)
    lengths = pc.utf8_length(column)
    is_too_long = arrays.to_mask(pc.greater(lengths, max_characters))
    raw_table.add_row_errors(
        is_too_long,
        lambda row_index: (
            f"'{column_name}' has {lengths[row_index].as_py():,} characters, but the limit is "
            f"{max_characters:,}. Shorten it, or check that this is the correct column."
        ),
    )
    return arrays.nullify_unless(column, ~is_too_long)


def read_untrimmed_column(raw_table: RawTable, column_name: str, trimmed: pa.Array) -> pa.Array:
    """Return `trimmed`, the result of `read_string_column`, with its original whitespace."""
    cells = raw_table.columns[column_name]
    try:
        originals = pa.array(cells, pa.string()) if isinstance(cells, list) else cells
    except pa.ArrowException, UnicodeError, OverflowError:
        return trimmed
    if originals.type not in (pa.string(), pa.large_string()):
        return trimmed
    originals = originals.cast(pa.string())
    is_padded = pc.and_(
        pc.not_equal(originals, trimmed), pc.equal(pc.utf8_trim_whitespace(originals), trimmed)
    )
    return (
        pc.if_else(arrays.to_mask(is_padded), originals, trimmed)
        if is_padded.true_count
        else trimmed
    )


def decode_collection(cell: str) -> Any:
    """Decode JSON, or the Python literal that pandas writes. Raise ValueError for other text."""
    with suppress(ValueError, RecursionError):
        return json.loads(cell)
    cell = cell.strip()
    if (value := _parse_literal(cell)) is cell:
        raise ValueError(f"is neither valid JSON nor a Python literal: {cell!r:.60}.")
    return value


def _convert_column(raw_table: RawTable, column_name: str, role: str) -> pa.Array:
    cells = raw_table.columns[column_name]
    if not isinstance(cells, list) and cells.type in _CASTABLE_TYPES:
        column = cells.cast(pa.string())
    else:
        values = raw_table.get_cells(column_name)
        try:
            column = pa.array(values, pa.string())
        except pa.ArrowException, UnicodeError, OverflowError:
            return _convert_cells(raw_table, column_name, role, values)
    # pandas writes a list to a CSV or Excel cell as its Python literal: `['O', 'B-time']`.
    is_literal = arrays.match_pattern(column, _LIST_LITERAL_PATTERN)
    if is_literal.any() and (
        role in _LIST_ROLES or is_literal[arrays.is_nonempty(column)].mean() > 0.5
    ):
        parsed_values = (
            _parse_literal(cell) if should_parse else cell
            for cell, should_parse in zip(column.to_pylist(), is_literal, strict=True)
        )
        return _convert_cells(raw_table, column_name, role, parsed_values)
    return column


def _parse_literal(cell: str) -> Any:
    """Return the parsed collection, or `cell` unchanged if it is too long or malformed."""
    if len(cell) > limits.MAX_ANNOTATION_CHARACTERS:
        return cell
    try:
        if not _STRING_LIST_REGEX.fullmatch(cell):
            return ast.literal_eval(cell)
        items = _STRING_LITERAL_PATTERN.findall(cell)
        return [ast.literal_eval(item) if "\\" in item else item[1:-1] for item in items]
    except ValueError, SyntaxError, TypeError, RecursionError, MemoryError:
        return cell


def _convert_cells(
    raw_table: RawTable, column_name: str, role: str, values: Iterable[Any]
) -> pa.Array:
    """Convert `values` individually. This is the slow path for columns that Arrow cannot cast."""
    strings: list[str | None] = []
    for line_number, value in zip(raw_table.line_numbers, values, strict=True):
        try:
            strings.append(_convert_cell(value, role))
        except ValueError as error:
            raw_table.add_error(line_number, f"'{column_name}' {error}")
            strings.append(None)
    return pa.array(strings, pa.string())


def _convert_cell(value: Any, role: str) -> str | None:
    if value is None or value != value:  # pandas writes a missing value as NaN
        return None
    # pandas writes 3 as 3.0 in a column that has a missing value.
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, list | dict) and role in _LIST_ROLES:
        value = _serialize_collection(value, role)
    if isinstance(value, list) and role == "intent":
        raise ValueError(
            f"must be one string, not the list {value!r:.60}. A row has one intent: keep one, or "
            "join them into one label, such as a#b."
        )
    if isinstance(value, list | dict):
        raise ValueError(f"must be one string, not {value!r:.60}.")
    if not isinstance(value, str | int | float | Decimal):
        raise ValueError(f"contains {value!s:.60}, which is not text. Store the column as text.")
    try:
        return str(value).encode().decode()
    except UnicodeError:
        raise ValueError("contains a lone surrogate, which is not valid Unicode.") from None


def _serialize_collection(value: list[Any] | dict[str, Any], role: str) -> Any:
    """Return `value` as one string, or unchanged if `role` has no string form for it."""
    if value and isinstance(value, list) and all(isinstance(item, str) for item in value):
        # An underscore keeps a multi-word token as one item. Normalization restores the space.
        return " ".join("_".join(item.split()) or "_" for item in value)
    if value and isinstance(value, list) and all(isinstance(item, int) for item in value):
        raise ValueError(f"contains integers, {value!r:.60}. Replace them with the label names.")
    if role == "slots":
        return json.dumps(value, ensure_ascii=False, default=str, skipkeys=True)
    return value or ""
