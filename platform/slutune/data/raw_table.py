"""The output of every reader: named columns of unvalidated cells, with errors and warnings."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from slutune.core.errors import UserError
from slutune.data import limits
from slutune.data.arrays import Indices, Mask

MAX_REPORTED_ERRORS = 20
_MAX_STORED_ERRORS = 10 * MAX_REPORTED_ERRORS


@dataclass
class RawTable:
    file: str
    """The name of the source, as it appears in messages."""
    columns: dict[str, pa.Array | list[Any]] = field(default_factory=dict)
    """The cells of each column, keyed by `columns.normalize_column_name` of its name."""
    line_numbers: Sequence[int] | Indices = ()
    """The 1-based position of each row in the file, counted in `unit`."""
    unit: str = "line"
    """The word for a position in messages: "line", "row" or "record"."""
    split: str | None = None
    """The split that the file name indicates."""
    language: str | None = None
    """The language that the file name indicates."""
    supports_null: bool = True
    """Whether the file format distinguishes a missing value from an empty string."""
    has_canonical_columns: bool = False
    """Whether the reader named the columns after their roles, because the file names none."""
    warnings: list[str] = field(default_factory=list)
    errors: list[tuple[int, str]] = field(default_factory=list)
    """(line number, message) pairs."""
    omitted_error_count: int = 0
    """The number of errors that were counted but not stored in `errors`."""

    def __len__(self) -> int:
        return len(self.line_numbers)

    def append_row(self, line_number: int, fields: dict[str, Any]) -> None:
        """Append a row to a table whose columns are lists. Missing cells are filled with None."""
        if not self.line_numbers:
            self.line_numbers = []
        assert isinstance(self.line_numbers, list)
        if fields.keys() != self.columns.keys():
            validate_column_count(self.file, len(fields.keys() | self.columns.keys()))
            self.columns |= {key: [None] * len(self) for key in fields if key not in self.columns}
        for key, cells in self.columns.items():
            cells.append(fields.get(key))
        self.line_numbers.append(line_number)

    def get_cells(self, column_name: str) -> list[Any]:
        cells = self.columns[column_name]
        return cells if isinstance(cells, list) else cells.to_pylist()

    def add_error(self, line_number: int, message: str) -> None:
        if len(self.errors) < _MAX_STORED_ERRORS:
            self.errors.append((int(line_number), message))
        else:
            self.omitted_error_count += 1

    def add_row_errors(self, is_invalid: Mask, format_message: Callable[[int], str]) -> None:
        """Add an error for each row in `is_invalid`. `format_message` receives the row index."""
        row_indices = np.flatnonzero(is_invalid)
        for row_index in row_indices[:MAX_REPORTED_ERRORS].tolist():
            self.add_error(self.line_numbers[row_index], format_message(row_index))
        self.omitted_error_count += len(row_indices[MAX_REPORTED_ERRORS:])

    def format_errors(self) -> list[str]:
        """Return the first error of each line. Later errors on a line are caused by the first."""
        first_errors = dict(reversed(self.errors))
        return [
            f"{self.file}, {self.unit} {line_number}: {first_errors[line_number]}"
            for line_number in sorted(first_errors)
        ]


def validate_column_count(file: str, column_count: int) -> None:
    if column_count > limits.MAX_COLUMNS:
        raise UserError(f"{file} has over {limits.MAX_COLUMNS:,} columns, which is the limit.")


def raise_errors(messages: Iterable[str], omitted_count: int = 0) -> None:
    """Raise one UserError that lists `messages`. Do nothing if there are none."""
    if all_messages := list(messages):
        lines = all_messages[:MAX_REPORTED_ERRORS]
        if remaining_count := omitted_count + len(all_messages) - len(lines):
            lines.append(f"And {remaining_count:,} more.")
        raise UserError("\n".join(lines))
