"""Warnings about input that is valid but probably unintended."""

import re
from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from slutune.core.formatting import format_names
from slutune.data import arrays
from slutune.data.raw_table import RawTable
from slutune.data.slots import SLOT_PATTERN
from slutune.data.table import NBEST_COLUMN, get_intents, get_slot_types
from slutune.text.normalization import normalize_text

_COLUMNS_EXPECTED_IN_ALL_FILES = ("text", "asr", "intent", "language")
_MIN_COMPARED_ROWS = 20
_PLACEHOLDER_PATTERN = r"\{[A-Za-z][\w |]*\}"
_MAX_INSPECTED_TEMPLATES = 100


def detect_na_cells(
    raw_table: RawTable, references: pa.Array, columns_by_name: dict[str, pa.Array]
) -> Iterator[str]:
    """Yield a warning for each column that contains R's missing-value marker, `NA`.

    Rows whose reference is "NA" are exempt, because that may be the actual utterance.
    """
    is_checked = ~arrays.is_in(references, ["NA"])
    for name, column in columns_by_name.items():
        if (is_na := arrays.is_in(column, ["NA"]) & is_checked).any():
            yield (
                f"{_format_location(raw_table, is_na)}: '{name}' is NA, which is read as text. "
                'For a missing value, leave the cell empty: na = "" in R.'
            )


def detect_inline_slots(
    raw_table: RawTable, column_name: str, references: pa.Array
) -> Iterator[str]:
    """Yield a warning if the references of a table without a slots column contain annotations."""
    if (is_annotated := arrays.match_pattern(references, SLOT_PATTERN)).any():
        yield (
            f"{_format_location(raw_table, is_annotated)}: '{column_name}' contains "
            "[type : value], which is read as plain text. "
            f"If these are slots, set data.columns.slots to {column_name}."
        )


def detect_unfilled_templates(
    raw_table: RawTable, column_name: str, references: pa.Array
) -> Iterator[str]:
    """Yield a warning if a table's references contain `{slot}`, other than a non-speech tag."""
    has_braces = arrays.match_pattern(references, _PLACEHOLDER_PATTERN)
    for index in np.flatnonzero(has_braces)[:_MAX_INSPECTED_TEMPLATES]:
        placeholders = re.findall(_PLACEHOLDER_PATTERN, references[index].as_py())
        if placeholder := next(filter(normalize_text, placeholders), None):
            yield (
                f"{_format_location(raw_table, np.arange(len(references)) == index)}: "
                f"'{column_name}' contains {placeholder!r:.60}, which is read as plain text. "
                "Templates are filled only in an assistant's export, which has the slot values."
            )
            return


def detect_missing_columns(
    table: pa.Table, file_row_counts: list[tuple[str, int]]
) -> Iterator[str]:
    """Yield a warning for each column that only some files provide, as after a misspelled header.

    `file_row_counts` holds (file, row count) pairs in the order of the rows of `table`.
    """
    files = [file for file, _ in file_row_counts]
    end_offsets = np.cumsum([row_count for _, row_count in file_row_counts])
    for name in _COLUMNS_EXPECTED_IN_ALL_FILES:
        masks = np.split(arrays.to_mask(table[name].is_valid()), end_offsets[:-1])
        incomplete_files = [file for file, mask in zip(files, masks, strict=True) if not mask.any()]
        if 0 < len(incomplete_files) < len(files):
            location = incomplete_files[0] + _format_remainder(len(incomplete_files))
            yield f"{location}: '{name}' is missing in every row, but other files provide it."


def detect_missing_labels(table: pa.Table, candidate_names: list[str]) -> Iterator[str]:
    """Yield a warning if no row has an intent. `candidate_names` are columns with few values."""
    if table["intent"].null_count < len(table):
        return
    hint = "--set data.columns.intent=NAME"
    if len(candidate_names) == 1:
        hint = f"--set data.columns.intent={format_names(candidate_names)}"
    elif candidate_names:
        hint += f", or join several: --set 'data.columns.intent=[{format_names(candidate_names)}]'"
    yield f"No row has an intent, so a sweep cannot train. Select the column with {hint}."


def detect_hypotheses_as_references(table: pa.Table) -> Iterator[str]:
    """Yield a warning if every reference is the first text of its N-best list."""
    if NBEST_COLUMN in table.column_names:
        is_equal = pc.equal(table["text"], table["asr"]).drop_null()
        if len(is_equal) >= _MIN_COMPARED_ROWS and pc.all(is_equal).as_py():
            yield (
                "Every text equals its best hypothesis, so the WER is 0. If the texts are ASR "
                "output and not references, set data.columns.text to none."
            )


def detect_similar_labels(table: pa.Table) -> Iterator[str]:
    """Yield a warning if distinct intents or slot types are equal after text normalization."""
    for noun, labels in [("intents", get_intents(table)), ("slot types", get_slot_types(table))]:
        groups = defaultdict(list)
        for label in labels:
            groups[normalize_text(label)].append(label)
        if similar := [label for group in groups.values() if len(group) > 1 for label in group]:
            yield (
                f"These {noun} differ only in case or punctuation, but are different classes: "
                f"{format_names(similar)}."
            )


def _format_location(raw_table: RawTable, mask: arrays.Mask) -> str:
    """Format the file and line of the first row in `mask`, and the count of the other rows."""
    line_number = raw_table.line_numbers[int(mask.argmax())]
    return f"{raw_table.file}, {raw_table.unit} {line_number}{_format_remainder(int(mask.sum()))}"


def _format_remainder(total_count: int) -> str:
    return f" and {total_count - 1:,} more" if total_count > 1 else ""
