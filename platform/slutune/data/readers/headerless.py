"""Identifies the text and the intent in a table that has two columns and no header."""

from collections.abc import Iterable
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from slutune.data import arrays
from slutune.data.raw_table import RawTable


def detect_column_names(columns: Iterable[pa.Array | list[Any]]) -> list[str] | None:
    """Return the names `text` and `intent` in column order, or None if the evidence is too weak.

    The first row's label must occur again, which the name in an unrecognized header would not.
    """
    first_column, second_column = (
        pa.array([str(cell).encode(errors="replace") for cell in column], pa.string())
        if isinstance(column, list)
        else column
        for column in columns
    )
    for texts, labels, column_names in [
        (first_column, second_column, ["text", "intent"]),
        (second_column, first_column, ["intent", "text"]),
    ]:
        labels = pc.utf8_trim_whitespace(labels)
        label_count = len(labels.unique())
        if (
            label_count < len(texts.unique())
            and 2 * label_count <= len(labels)
            and labels[0].as_py()
            and arrays.is_in(labels, [labels[0].as_py()]).sum() > 1
            # File names and ids have neither a space between words nor a non-ASCII letter.
            and arrays.match_pattern(texts, r"\pL.? \pL|[^[:ascii:]]").any()
        ):
            return column_names
    return None


def name_columns(table: RawTable) -> bool:
    """Name the two columns of `table`, or return False if they cannot be identified."""
    if not len(table) or not (column_names := detect_column_names(table.columns.values())):
        return False
    table.columns = dict(zip(column_names, table.columns.values(), strict=True))
    table.has_canonical_columns = True
    table.warnings.append(
        f"{table.file} has no header, so its columns are read as {' and '.join(column_names)}, "
        f"starting at {table.unit} {table.line_numbers[0]}."
    )
    return True
