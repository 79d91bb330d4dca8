"""Reads CSV and TSV files whose delimiter is a comma, a semicolon, a tab or a vertical bar.

Arrow parses a file in which every line is one complete row. It reports no line numbers, and merges
rows after an unbalanced quote, so the `csv` module parses all other files.
"""

import csv
import io
import itertools
from collections.abc import Iterator
from statistics import mode
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from slutune.data import arrays, columns, limits
from slutune.data.config import DataConfig
from slutune.data.raw_table import RawTable
from slutune.data.readers import headerless
from slutune.data.readers.header_detection import MAX_SEARCHED_ROWS, Header, find_header
from slutune.data.readers.unnamed_columns import select_named_columns
from slutune.data.records import read_utf8
from slutune.data.sources import Source

_DELIMITERS = ",;\t|"
_NO_HEADER = Header(recognized_count=0, width=2, row_index=-1, names=["1", "2"])
_BATCH_ROW_COUNT = 500  # Larger batches increase the time spent in garbage collection.


class _Layout(NamedTuple):
    delimiter: str
    header: Header
    header_end_line: int
    """The number of the header's last line, from 1."""
    field_count: int
    """The number of fields per row. It exceeds `header.width` if a column has no name."""


def read_tables(file: Source, config: DataConfig) -> list[RawTable]:
    content = read_utf8(file, config.encoding).rstrip(b"\n") + b"\n"
    layout = _detect_layout(content, file, config)
    if not layout.header.recognized_count and (pair_layout := _detect_pair_layout(content)):
        table = _read_table(content, pair_layout, file, config)
        if headerless.name_columns(table):
            return [table]
    return [_read_table(content, layout, file, config)]


def _read_table(content: bytes, layout: _Layout, file: Source, config: DataConfig) -> RawTable:
    delimiter, header, header_end_line, field_count = layout
    table = RawTable(str(file), supports_null=False, warnings=header.format_warnings(str(file)))
    column_indices = columns.get_column_indices(header.names, config.columns, table.file)
    body_offset = sum(map(len, itertools.islice(io.BytesIO(content), header_end_line)))
    body = pa.py_buffer(content)[body_offset:]
    if not column_indices or not body.size:
        return table
    has_simple_quoting = _has_simple_quoting(body, delimiter)
    if has_simple_quoting and (column_arrays := _parse_with_arrow(body, delimiter, field_count)):
        line_numbers = np.arange(len(column_arrays[0])) + header_end_line + 1
    else:
        is_unquoted = (
            delimiter == "\t"
            and not has_simple_quoting
            and _is_unquoted_tsv(content, body_offset, header.width)
        )
        reader = _create_reader(
            content[body_offset:], delimiter, strict=True, quotechar=None if is_unquoted else '"'
        )
        rows = _iterate_valid_rows(reader, layout, table)
        column_arrays, line_numbers = _transpose_rows(rows, field_count)
    is_blank = np.ones(len(line_numbers), bool)
    for column in column_arrays:
        is_blank[is_blank] = ~arrays.is_nonempty(pc.utf8_trim_whitespace(column.filter(is_blank)))
    table.line_numbers = line_numbers[~is_blank]
    if is_blank.any():
        column_arrays = [column.filter(~is_blank) for column in column_arrays]
    names = map(columns.normalize_column_name, header.names)
    roles = [columns.get_role(name, config.columns) for name in names]
    column_arrays = select_named_columns(table, column_arrays, roles, delimiter)
    table.columns = {name: column_arrays[index] for name, index in column_indices.items()}
    return table


def _create_reader(content: bytes, delimiter: str, **options: Any) -> Any:
    # The cell length limits in `limits` apply later, and have more informative error messages.
    csv.field_size_limit(limits.MAX_FILE_BYTES)
    lines = io.TextIOWrapper(io.BytesIO(content), "utf-8", newline="\n")
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, **options)


def _detect_layout(content: bytes, file: Source, config: DataConfig) -> _Layout:
    """Return the layout for the delimiter whose header has the highest score."""
    first_lines = b"".join(itertools.islice(io.BytesIO(content), MAX_SEARCHED_ROWS))
    preferred_delimiter = "\t" if file.suffix.lower() == ".tsv" else ""  # The first wins a tie.
    layouts = []
    for delimiter in preferred_delimiter + _DELIMITERS:
        reader = _create_reader(first_lines, delimiter)
        rows = [(row, reader.line_num) for row in reader]
        header = find_header([row for row, _ in rows], config.columns)
        row_lengths = [len(row) for row, _ in rows[header.row_index :] if "".join(row).strip()]
        field_count = max(header.width, min(mode(row_lengths or [0]), limits.MAX_COLUMNS))
        layouts.append(_Layout(delimiter, header, rows[header.row_index][1], field_count))
    return max(layouts, key=lambda layout: layout.header.score)


def _detect_pair_layout(content: bytes) -> _Layout | None:
    """Return the layout of a file without a header, if a delimiter gives most rows two fields."""
    first_lines = b"".join(itertools.islice(io.BytesIO(content), MAX_SEARCHED_ROWS))
    layouts = []
    for delimiter in "\t|;,":  # A tie selects the one that is rarest in utterances.
        reader = _create_reader(first_lines, delimiter)
        title_line_count, row_count, pair_lengths = 0, 0, []
        for row in reader:
            is_pair = len(row) > 1 and bool(row[1].strip()) and not "".join(row[2:]).strip()
            row_count += bool("".join(row).strip())
            if is_pair:
                pair_lengths.append(len(row))
            elif not pair_lengths and not "".join(row[1:]).strip():
                title_line_count = reader.line_num
        if 2 * len(pair_lengths) > row_count:
            layout = _Layout(delimiter, _NO_HEADER, title_line_count, mode(pair_lengths))
            layouts.append((len(pair_lengths), layout))
    return max(layouts, key=lambda item: item[0])[1] if layouts else None


def _has_simple_quoting(body: pa.Buffer, delimiter: str) -> bool:
    """Return whether each quoted field directly follows a delimiter and has no line break."""
    field_pattern = rf'"(?:[^"\n]|"")*"| *(?:[^" {delimiter}\n][^{delimiter}\n]*)?'
    body_pattern = rf"\A(?:(?:{field_pattern})[{delimiter}\n])*\z"
    offsets = pa.py_buffer(np.array([0, body.size]))
    body_array = pa.Array.from_buffers(pa.large_binary(), 1, [None, offsets, body])
    return pc.match_substring_regex(body_array, body_pattern)[0].as_py()


def _is_unquoted_tsv(content: bytes, body_offset: int, width: int) -> bool:
    """Return whether quotes are literal characters, as most programs write them in TSV files.

    They are if the header has no quote and each line has exactly `width` fields.
    """
    if b'"' in content[:body_offset]:
        return False
    lines = (line for line in io.BytesIO(content[body_offset:]) if line.strip())
    return all(line.count(b"\t") == width - 1 for line in lines)


def _parse_with_arrow(body: pa.Buffer, delimiter: str, width: int) -> list[pa.Array] | None:
    """Return one string array per column, or None unless each line has `width` fields."""
    names = [str(index) for index in range(width)]
    try:
        table = pyarrow.csv.read_csv(
            body,
            pyarrow.csv.ReadOptions(column_names=names),
            pyarrow.csv.ParseOptions(delimiter=delimiter, ignore_empty_lines=False),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
    except pa.ArrowInvalid:
        return None
    return [column.combine_chunks() for column in table.columns]


def _transpose_rows(
    rows: Iterator[tuple[int, list[str]]], width: int
) -> tuple[list[pa.Array], arrays.Indices]:
    """Return one string array per column, and the line number of each row."""
    line_numbers: list[int] = []
    column_chunks: list[list[pa.Array]] = [[] for _ in range(width)]
    for batch in itertools.batched(rows, _BATCH_ROW_COUNT, strict=False):
        line_numbers += [line_number for line_number, _ in batch]
        for index, chunks in enumerate(column_chunks):
            chunks.append(pa.array([row[index] for _, row in batch], pa.string()))
    column_arrays = [
        pa.chunked_array(chunks, pa.string()).combine_chunks() for chunks in column_chunks
    ]
    return column_arrays, np.array(line_numbers, np.int64)


def _iterate_valid_rows(
    reader: Any, layout: _Layout, table: RawTable
) -> Iterator[tuple[int, list[str]]]:
    """Yield each valid row with its first line number. Add errors and warnings to `table`."""
    width, line_offset = layout.header.width, layout.header_end_line
    subject = "table" if layout.header is _NO_HEADER else "header"
    has_multiline_warning = False
    while True:
        first_line = line_offset + reader.line_num + 1
        try:
            row = next(reader)
        except StopIteration:
            return
        except csv.Error:
            table.add_error(
                first_line,
                "a quote opens a field, but no quote closes it. "
                'Enclose the whole field in quotes, and escape a quote inside it as "".',
            )
            continue
        last_line = line_offset + reader.line_num
        if last_line > first_line and not has_multiline_warning:
            has_multiline_warning = True
            table.warnings.append(
                f"{table.file}: a quoted field spans several lines, which are read as one row. "
                f"The first such row is lines {first_line} to {last_line}."
            )
        if len(row) in (width, layout.field_count):
            yield first_line, row + [""] * (layout.field_count - len(row))
        elif "".join(row).strip():
            table.add_error(
                first_line,
                f"the {subject} has {width} fields, but this row has {len(row)}. Quote a field "
                f"that contains {layout.delimiter!r}, and leave a missing field empty.",
            )
