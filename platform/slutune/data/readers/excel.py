"""Reads an Excel workbook that has one worksheet with a table, or one worksheet per split."""

import io
import re
import warnings
import zipfile
from dataclasses import dataclass
from typing import Any

from slutune.core.errors import UserError
from slutune.core.formatting import format_names
from slutune.data import columns, limits
from slutune.data.config import DataConfig
from slutune.data.names import detect_split, is_split_name
from slutune.data.raw_table import RawTable
from slutune.data.readers import headerless
from slutune.data.readers.header_detection import (
    MAX_SEARCHED_ROWS,
    Header,
    find_header,
    is_blank,
)
from slutune.data.sources import Source, open_zip

type _Rows = list[list[Any]]

_MAX_WORKSHEET_ROWS = 1_048_576  # Excel's limit.
_UNCOMPUTED_FORMULA_PATTERN = re.compile(rb'<c r="(\w+)"(?: s="\d+")?><f>[^<]*</f><v(?: ?/|></v)>')
_MERGED_RANGE_PATTERN = re.compile(rb'mergeCell ref="([A-Z]+)(\d+):[A-Z]+(\d+)"')


@dataclass(frozen=True)
class _NonTextCell:
    """A cell whose text Excel has converted. It causes an error only in a column that is used."""

    description: str

    def __str__(self) -> str:
        return self.description


def read_tables(file: Source, config: DataConfig) -> list[RawTable]:
    worksheets = _read_worksheets(file)
    headers = {
        name: find_header(rows[:MAX_SEARCHED_ROWS], config.columns)
        for name, rows in worksheets.items()
    }
    # All headers with two or more recognized names have the same score.
    scores = {name: min(header.recognized_count, 2) for name, header in headers.items()}
    best_score = max(scores.values(), default=0)
    table_names = [name for name, score in scores.items() if score == best_score]
    if not best_score:  # The error message will list the columns of the longest worksheet.
        table_names = sorted(table_names, key=lambda name: len(worksheets[name]))[-1:]
    splits = {
        name: detect_split(name)
        for name, header in headers.items()
        if name in table_names or header.recognized_count or (header.width and is_split_name(name))
    }
    if len(table_names) == 1 and sum(map(bool, splits.values())) < 2:
        splits = {table_names[0]: None}
    elif not all(splits[name] for name in table_names):
        raise UserError(
            f"{file} has tables on several sheets: {format_names(table_names)}. "
            "Keep one, or name them train, dev and test."
        )
    selected_names = [name for name in splits if splits[name] or name in table_names]
    tables = [
        _read_worksheet(
            f"{file}, sheet {name}", worksheets[name], headers[name], splits[name], config
        )
        for name in selected_names
        if headers[name].width
    ]
    unselected_names = [name for name in worksheets if name not in selected_names]
    if skipped_names := [name for name in unselected_names if headers[name].width]:
        tables[0].warnings.append(f"{file}: sheets not read: {format_names(skipped_names)}.")
    return tables


def _read_worksheet(
    table_name: str, rows: _Rows, header: Header, split: str | None, config: DataConfig
) -> RawTable:
    if not header.recognized_count and (pair_header := _detect_pair_header(rows)):
        table = _build_table(table_name, rows, pair_header, split, config)
        if headerless.name_columns(table):
            return table
    return _build_table(table_name, rows, header, split, config)


def _detect_pair_header(rows: _Rows) -> Header | None:
    """Return a placeholder header if only two columns have values, below any title."""
    value_indices = [{i for i, cell in enumerate(row) if not is_blank(cell)} for row in rows]
    start_index = next((i for i, indices in enumerate(value_indices) if len(indices) > 1), 0)
    column_indices = set().union(*value_indices[start_index:])
    if len(column_indices) != 2:
        return None
    names = [str(i) if i in column_indices else "" for i in range(max(column_indices) + 1)]
    return Header(0, len(names), start_index - 1, names)


def _build_table(
    table_name: str, rows: _Rows, header: Header, split: str | None, config: DataConfig
) -> RawTable:
    column_indices = columns.get_column_indices(header.names, config.columns, table_name)
    table = RawTable(
        table_name,
        supports_null=False,
        unit="row",
        split=split,
        warnings=header.format_warnings(table_name),
    )
    for row_number, row in enumerate(rows[header.row_index + 1 :], start=header.row_index + 2):
        if not all(map(is_blank, row)):
            row += [""] * (header.width - len(row))
            fields = {name: row[index] for name, index in column_indices.items()}
            table.append_row(row_number, fields)
    return table


def _read_worksheets(file: Source) -> dict[str, _Rows]:
    from openpyxl import load_workbook

    archive = open_zip(file)
    assert isinstance(archive.fp, io.BytesIO)
    try:
        # openpyxl warns about the styles and extensions that it does not support.
        with warnings.catch_warnings(action="ignore"):
            workbook = load_workbook(archive.fp, read_only=True, data_only=True)
            return {sheet.title: _read_rows(sheet, archive) for sheet in workbook.worksheets}
    except Exception as error:  # openpyxl raises arbitrary exception types for a corrupt file.
        raise UserError(f"Can't read {file} as a workbook ({error!s:.200}).") from error


def _read_rows(worksheet: Any, archive: zipfile.ZipFile) -> _Rows:
    worksheet.reset_dimensions()  # Some programs declare too few rows.
    rows: _Rows = []
    cell_count = 0
    for row in worksheet.iter_rows():
        rows.append([_get_cell_value(cell) for cell in row])
        cell_count += len(row)
        if len(rows) > _MAX_WORKSHEET_ROWS or cell_count > limits.MAX_ROWS:
            raise ValueError(f"the limit is {limits.MAX_ROWS:,} cells; save it as CSV")
    # openpyxl's streaming reader reports neither merged cells nor formulas without a value.
    xml = archive.read(worksheet._worksheet_path)
    _mark_uncomputed_formulas(rows, xml)
    _fill_merged_cells(rows, xml)
    return rows


def _mark_uncomputed_formulas(rows: _Rows, xml: bytes) -> None:
    """Mark the formulas without a value, which pandas writes for text that starts with `=`."""
    from openpyxl.utils import coordinate_to_tuple

    for coordinate in _UNCOMPUTED_FORMULA_PATTERN.findall(xml):
        row_number, column_number = coordinate_to_tuple(coordinate.decode())
        rows[row_number - 1][column_number - 1] = _NonTextCell("a formula that was never computed")


def _fill_merged_cells(rows: _Rows, xml: bytes) -> None:
    """Copy the value of a merged cell, such as an intent, to each non-blank row that it spans."""
    from openpyxl.utils import column_index_from_string

    for column_letters, first_row_number, last_row_number in _MERGED_RANGE_PATTERN.findall(xml):
        column_index = column_index_from_string(column_letters.decode()) - 1
        spanned_rows = rows[int(first_row_number) - 1 : int(last_row_number)]
        for row in spanned_rows:
            if not all(map(is_blank, row)):
                row += [""] * (column_index + 1 - len(row))
                row[column_index] = next(iter(spanned_rows[0][column_index:]), "")


def _get_cell_value(cell: Any) -> Any:
    from openpyxl.utils.escape import unescape

    value = cell.value
    if value is None:
        return ""
    if cell.data_type == "e":
        return _NonTextCell(f"Excel's error {value}")
    if cell.data_type == "d":
        return _NonTextCell(f"a date or time ({value})")
    if cell.data_type == "n" and "%" in cell.number_format:
        return _NonTextCell(f"a percentage ({value})")
    if isinstance(value, int) and re.fullmatch("00+", cell.number_format):  # 7, displayed as 007
        return str(value).zfill(len(cell.number_format))
    return unescape(value) if isinstance(value, str) else value
