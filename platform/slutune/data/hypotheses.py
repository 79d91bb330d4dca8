"""Reads ASR columns: single hypotheses, N-best lists, numbered columns and services' responses."""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from slutune.data import arrays, limits
from slutune.data.cells import COLLECTION_PATTERN, decode_collection, read_string_column
from slutune.data.columns import NBEST_NAME_PATTERN, AsrColumns, get_selected_asr_column
from slutune.data.config import DataConfig
from slutune.data.empty_asr import resolve_empty_cells
from slutune.data.raw_table import RawTable
from slutune.data.table import NBEST_TYPE
from slutune.text.nbest import Hypothesis, parse_nbest, rank_hypotheses

_BATCH_ROW_COUNT = 2000
_COLLECTION_REGEX = re.compile(COLLECTION_PATTERN)
_DELIMITER_REGEX = re.compile(r"[|;\t\n]+")


class AsrOutput(NamedTuple):
    """One recognizer's unnormalized output for the rows of a raw table."""

    best_hypotheses: pa.Array
    lists: pa.ListArray | None = None


def read_asr_outputs(
    raw_table: RawTable, asr_columns: dict[str, AsrColumns], config: DataConfig
) -> dict[str, AsrOutput]:
    """Return each recognizer's output, and add the errors and warnings to `raw_table`."""
    outputs = {}
    for name, columns in asr_columns.items():
        if len(columns.text_names) > 1:
            lists = _read_numbered_columns(raw_table, columns)
        elif not config.is_format_1 and _contains_lists(raw_table, name):
            lists = _read_list_column(raw_table, columns)
        else:
            hypotheses = read_string_column(raw_table, name, "asr")
            outputs[name] = AsrOutput(resolve_empty_cells(hypotheses, config))
            continue
        best_hypotheses = resolve_empty_cells(_get_first_texts(lists), config)
        has_list = arrays.to_mask(best_hypotheses.is_valid())
        outputs[name] = AsrOutput(best_hypotheses, arrays.nullify_unless(lists, has_list))
    return _merge_best_column(outputs, config)


def _contains_lists(raw_table: RawTable, column_name: str) -> bool:
    cells = raw_table.columns[column_name]
    if NBEST_NAME_PATTERN.fullmatch(column_name):
        return True
    if isinstance(cells, list):
        return any(map(_is_collection, cells))
    if pa.types.is_string(cells.type) or pa.types.is_large_string(cells.type):
        return bool(arrays.match_pattern(cells, COLLECTION_PATTERN).any())
    return pa.types.is_nested(cells.type)


def _is_collection(cell: Any) -> bool:
    if isinstance(cell, str):
        return _COLLECTION_REGEX.match(cell) is not None
    return isinstance(cell, list | dict)


def _read_list_column(raw_table: RawTable, columns: AsrColumns) -> pa.ListArray:
    [column_name] = columns.text_names
    is_delimited = NBEST_NAME_PATTERN.fullmatch(column_name) is not None

    def parse_row(cell: Any, scores: Any = None) -> list[Hypothesis] | None:
        if cell is None or cell != cell:
            return None
        if isinstance(cell, str) and _is_collection(cell):
            cell = decode_collection(cell)
        elif isinstance(cell, str) and is_delimited:
            cell = [text for text in _DELIMITER_REGEX.split(cell) if text.strip()]
        elif isinstance(cell, int | float) and not is_delimited:
            cell = str(cell)
        if scores in (None, "") or not cell:
            return parse_nbest(cell)
        scores = decode_collection(scores) if isinstance(scores, str) else scores
        if not (isinstance(cell, list) and isinstance(scores, list) and len(cell) == len(scores)):
            raise ValueError(f"must have one hypothesis for each of '{columns.score_names[0]}'.")
        return parse_nbest(list(zip(cell, scores, strict=True)))

    cell_columns = [raw_table.columns[name] for name in (column_name, *columns.score_names)]
    return _parse_rows(raw_table, column_name, cell_columns, parse_row)


def _read_numbered_columns(raw_table: RawTable, columns: AsrColumns) -> pa.ListArray:
    text_names, rank_count = columns.text_names, len(columns.text_names)
    raw_table.warnings.append(
        f"{raw_table.file}: {text_names[0]} to {text_names[-1]} are read as one N-best list. If "
        f"they are different recognizers, select one with --set data.columns.asr={text_names[0]}."
    )

    def parse_row(*cells: str | None) -> list[Hypothesis] | None:
        if not (indices := [index for index in range(rank_count) if cells[index]]):
            return None if cells[0] is None else [Hypothesis("")]
        scores = [cells[rank_count + index] if columns.score_names else None for index in indices]
        return rank_hypotheses([cells[index] or "" for index in indices], scores)

    names = [*text_names, *columns.score_names]
    cell_columns = [read_string_column(raw_table, name, "asr") for name in names]
    return _parse_rows(raw_table, f"{text_names[0]} to {text_names[-1]}", cell_columns, parse_row)


def _parse_rows(
    raw_table: RawTable,
    column_name: str,
    cell_columns: list[pa.Array | list[Any]],
    parse_row: Callable[..., list[Hypothesis] | None],
) -> pa.ListArray:
    """Call `parse_row` with each row's cells, in batches that limit the memory of the objects."""

    def generate_lists() -> Iterator[list[Hypothesis] | None]:
        rows = zip(*map(_iterate_cells, cell_columns), strict=True)
        for line_number, cells in zip(raw_table.line_numbers, rows, strict=True):
            try:
                hypotheses = parse_row(*cells)
                _validate_texts(hypotheses or ())
            except ValueError as error:
                raw_table.add_error(line_number, f"'{column_name}' {error}")
                hypotheses = None
            yield hypotheses

    batches = itertools.batched(generate_lists(), _BATCH_ROW_COUNT, strict=False)
    return pa.concat_arrays([pa.array(batch, NBEST_TYPE) for batch in batches])


def _iterate_cells(cells: pa.Array | list[Any]) -> Iterable[Any]:
    if isinstance(cells, list):
        return cells
    offsets = range(0, len(cells), _BATCH_ROW_COUNT)
    batches = (cells.slice(offset, _BATCH_ROW_COUNT).to_pylist() for offset in offsets)
    return itertools.chain.from_iterable(batches)


def _validate_texts(hypotheses: Iterable[Hypothesis]) -> None:
    for text, _ in hypotheses:
        if len(text) > limits.MAX_UTTERANCE_CHARACTERS:
            raise ValueError(
                f"has a hypothesis of {len(text):,} characters, but the limit is "
                f"{limits.MAX_UTTERANCE_CHARACTERS:,}."
            )
        if not text.isascii() and re.search("[\ud800-\udfff]", text):
            raise ValueError("contains a lone surrogate, which is not valid Unicode.")


def _get_first_texts(lists: pa.ListArray) -> pa.Array:
    return pc.utf8_trim_whitespace(pc.struct_field(pc.list_element(lists, 0), "text"))


def _merge_best_column(outputs: dict[str, AsrOutput], config: DataConfig) -> dict[str, AsrOutput]:
    """Merge a column of N-best lists with a column that repeats their best hypotheses."""
    list_names = [name for name, output in outputs.items() if output.lists is not None]
    if len(outputs) != 2 or len(list_names) != 1 or len(config.columns.asr) > 1:
        return outputs
    [list_name], [best_name] = list_names, outputs.keys() - list_names
    (first_texts, lists), best_texts = outputs[list_name], outputs[best_name].best_hypotheses
    assert lists is not None
    has_best, has_list = arrays.is_nonempty(best_texts), arrays.is_nonempty(first_texts)
    first_letters, best_letters = (
        pc.utf8_lower(pc.replace_substring_regex(texts, r"[\pP\s]", ""))
        for texts in (first_texts, best_texts)
    )
    is_equal = arrays.to_mask(pc.equal(first_letters, best_letters)) & has_best
    if is_equal.sum() < 0.9 * (has_best & has_list).sum():
        return outputs
    # The best column's text is inserted with the list's best score. Normalization drops a repeat.
    best_scores = pc.struct_field(pc.list_element(lists, 0), "score")
    best_items = pa.StructArray.from_arrays([best_texts, best_scores], ["text", "score"])
    is_inserted, is_retained = has_best & has_list, has_list | ~has_best
    lists = arrays.nullify_unless(lists, is_retained)
    row_indices = np.concatenate([np.flatnonzero(is_inserted), arrays.get_parent_indices(lists)])
    items = pa.concat_arrays([best_items.filter(is_inserted), lists.flatten()])
    order = np.argsort(row_indices, kind="stable")
    lists = arrays.build_lists(items.take(order), row_indices[order], lists)
    best_texts = pc.if_else(has_best, best_texts, pc.coalesce(first_texts, best_texts))
    name = list_name if get_selected_asr_column(config.columns) == list_name else best_name
    return {name: AsrOutput(best_texts, lists)}
