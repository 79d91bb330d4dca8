"""Reads each row's split from a column of split names, or from boolean columns."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from slutune.core.errors import suggest_name
from slutune.core.formatting import format_count
from slutune.data import arrays
from slutune.data.cells import read_string_column
from slutune.data.names import SPLIT_ALIASES, SPLITS, detect_split
from slutune.data.raw_table import RawTable

BOOLEANS = {
    **dict.fromkeys(["true", "t", "yes", "y", "1", "1.0"], True),
    **dict.fromkeys(["false", "f", "no", "n", "0", "0.0"], False),
}

_FLAG_NAME_PATTERN = re.compile(r"(?:is|in|for|use_for)?_?([a-z_]+?)_?(?:set|data|split)?")
_HELD_OUT_NAME_PATTERN = re.compile(r"hold_?out|held_?out|eval")


def get_flag_split(column_name: str, *, is_selected: bool) -> str | None:
    """Return the split that true means in a boolean column, or None if its name has no split.

    An ambiguous name, such as `is_valid`, has a split only if `data.columns.split` selects it.
    """
    if is_selected and _HELD_OUT_NAME_PATTERN.search(column_name):
        return "test"
    word = match[1] if (match := _FLAG_NAME_PATTERN.fullmatch(column_name)) else ""
    if is_selected:
        return SPLIT_ALIASES.get(word) or detect_split(column_name)
    return None if word in ("valid", "development") else SPLIT_ALIASES.get(word)


def read_split_flags(raw_table: RawTable, splits_by_flag: dict[str, str]) -> pa.Array:
    """Return each row's split name, or null if its cells are empty and a column is for train.

    A row without a true flag is in the first of train, test and dev that has no column.
    """
    default_split = next(
        (split for split in ("train", "test", "dev") if split not in splits_by_flag.values()), None
    )
    splits = np.full(len(raw_table), None, object)
    true_counts = np.zeros(len(raw_table), int)
    has_value = np.full(len(raw_table), default_split == "train")
    for column_name, split in splits_by_flag.items():
        is_true, is_false = _read_booleans(raw_table, column_name)
        splits[is_true] = split
        true_counts += is_true
        has_value |= is_false
    splits[has_value & (true_counts == 0)] = default_split
    raw_table.add_row_errors(
        true_counts > 1, lambda _: f"only one of {', '.join(splits_by_flag)} may be true."
    )
    return pa.array(splits, pa.string())


def _read_booleans(raw_table: RawTable, column_name: str) -> tuple[arrays.Mask, arrays.Mask]:
    """Return the masks of the true cells and of the false cells."""
    cells = pc.utf8_lower(read_string_column(raw_table, column_name, "split"))
    is_boolean = arrays.is_in(cells, BOOLEANS)
    raw_table.add_row_errors(
        arrays.is_nonempty(cells) & ~is_boolean,
        lambda row_index: (
            f"'{column_name}' must be true or false, not {cells[row_index].as_py()!r:.60}. "
            "If it does not contain splits, set data.columns.split to none."
        ),
    )
    is_true = arrays.is_in(cells, (name for name, value in BOOLEANS.items() if value))
    return is_true, is_boolean & ~is_true


def parse_splits(raw_table: RawTable, cells: pa.Array) -> pa.Array:
    """Convert split names to `SPLITS`. An empty cell gets the file's split, or else train."""
    splits = arrays.map_distinct(cells, lambda name: SPLIT_ALIASES.get(name.lower()))

    def format_unknown_split(row_index: int) -> str:
        name = cells[row_index].as_py()
        hint = suggest_name(name, SPLITS)
        if name.lower() in BOOLEANS:
            hint += " Name a boolean column after its split, such as is_train or is_test."
        return f"'{name}' is not a split. {hint}"

    raw_table.add_row_errors(
        arrays.is_nonempty(cells) & ~arrays.is_nonempty(splits), format_unknown_split
    )
    if raw_table.split:
        raw_table.add_row_errors(
            arrays.to_mask(pc.not_equal(splits, raw_table.split)),
            lambda row_index: (
                f"its split is '{cells[row_index]}', but the file is the {raw_table.split} split. "
                "Move the row, or set data.columns.split to none."
            ),
        )
    elif 0 < splits.null_count < len(splits):
        raw_table.warnings.append(
            f"{raw_table.file}: assigned {format_count(splits.null_count, 'row')} with no split "
            "to train."
        )
    return splits.fill_null(raw_table.split or "train")
