"""Distinguishes an unnamed column from the extra fields that an unquoted delimiter creates."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from slutune.data import arrays
from slutune.data.columns import UTTERANCE_ROLES
from slutune.data.raw_table import RawTable


def select_named_columns(
    table: RawTable, column_arrays: list[pa.Array], roles: list[str | None], delimiter: str
) -> list[pa.Array]:
    """Return one array for each of the header's `roles`. Add the errors and warnings to `table`."""
    width = len(roles)
    has_extra_value = np.zeros(len(table), bool)
    for column in column_arrays[width:]:
        has_extra_value |= arrays.is_nonempty(pc.utf8_trim_whitespace(column))
    if not has_extra_value.any():
        return column_arrays[:width]
    if len(column_arrays) == width + 1 and _has_row_names(column_arrays, roles):
        table.warnings.append(f"{table.file}: the first column has no name, and is not read.")
        return column_arrays[1:]
    is_overflow = has_extra_value.copy()
    if roles[-1] == "intent" and not has_extra_value.all():
        # An overflow would move a part of another field into the intent's column.
        intents = column_arrays[width - 1]
        is_overflow &= ~arrays.is_in(intents, intents.filter(~has_extra_value).unique().to_pylist())
    if len(table) > 2 and has_extra_value.all():
        is_overflow[:] = False
    table.add_row_errors(
        is_overflow,
        lambda _: (
            f"the header has {width} fields, but this row has {len(column_arrays)}. Quote a field "
            f"that contains {delimiter!r}, or add a name for each column to the header."
        ),
    )
    table.warnings.append(f"{table.file}: column {width + 1} has no name, and is not read.")
    return column_arrays[:width]


def _has_row_names(column_arrays: list[pa.Array], roles: list[str | None]) -> bool:
    """Return whether the first column holds row names, which R's `write.table` does not name."""
    first_column, second_column = column_arrays[:2]
    if len(first_column.unique()) < len(first_column):
        return False
    if roles[0] in (*UTTERANCE_ROLES, "intent"):
        return bool(arrays.match_pattern(first_column, r"^\S*\d\S*$").all())
    return all(
        arrays.match_pattern(column, r"^\d+$").all() for column in (first_column, second_column)
    )
