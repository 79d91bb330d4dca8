"""Finds the header row of a CSV file or a worksheet, which title rows may precede."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

from slutune.core.formatting import format_names
from slutune.data import columns, limits
from slutune.data.config import ColumnsConfig

MAX_SEARCHED_ROWS = 50


class Header(NamedTuple):
    recognized_count: int
    """The number of names that have a role. If 0, the header serves only for error messages."""
    width: int
    """The number of cells up to the last one that is not blank."""
    row_index: int
    names: list[str]
    is_ambiguous: bool = False
    """Whether an earlier row has as many values, so this may be a data row with column names."""

    @property
    def score(self) -> tuple[int, int, int]:
        """The key that compares candidate headers. Higher is better."""
        return self.recognized_count, -self.row_index if self.recognized_count else 0, self.width

    def format_warnings(self, file: str) -> list[str]:
        if not self.is_ambiguous:
            return []
        names = format_names(self.names)
        return [f"{file}: the header is {names}; the rows above it are not read."]


def is_blank(cell: Any) -> bool:
    return not str(cell).strip()


def find_header(rows: Sequence[Sequence[Any]], config: ColumnsConfig) -> Header:
    """Return the first row with several recognized names, or else the most plausible row."""
    best_header, max_value_count = Header(0, 0, 0, []), 0
    headers = [_parse_header(row, row_index, config) for row_index, row in enumerate(rows)]
    candidates = [header for header in headers if header.width]
    for header, next_header in zip_longest(candidates, candidates[1:], fillvalue=best_header):
        value_count = sum(map(bool, header.names))
        if next_header.recognized_count > header.recognized_count > 1:
            # This row is a title with recognized names, or the upper row of a merged header.
            name_pairs = zip_longest(next_header.names, header.names, fillvalue="")
            names = [lower_name or upper_name for lower_name, upper_name in name_pairs]
            return _parse_header(names, next_header.row_index, config)
        if header.recognized_count > 1:
            return header._replace(is_ambiguous=max_value_count >= value_count)
        # A single recognized name may be a data cell with the value "text". Such a row is the
        # header only if the earlier rows have fewer values, as titles do.
        if value_count > max_value_count and (
            header.recognized_count or not best_header.recognized_count
        ):
            best_header, max_value_count = header, value_count
    return best_header


def _parse_header(row: Sequence[Any], row_index: int, config: ColumnsConfig) -> Header:
    names = ["" if is_blank(cell) else str(cell) for cell in row[: limits.MAX_COLUMNS + 1]]
    while names and not names[-1]:
        names.pop()
    normalized_names = map(columns.normalize_column_name, names)
    roles = [role for name in normalized_names if (role := columns.get_role(name, config))]
    has_utterance_column = not set(roles).isdisjoint(columns.UTTERANCE_ROLES)
    return Header(len(roles) if has_utterance_column else 0, len(names), row_index, names)
