"""Parses slots from inline annotations, per-word tags and JSON lists."""

import json
import re
import unicodedata
from collections.abc import Iterator
from functools import partial
from itertools import starmap
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from slutune.core.formatting import format_count, format_names
from slutune.data import arrays, entities
from slutune.data.normalization import normalize_array
from slutune.data.rasa_markup import RASA_ENTITY_START_PATTERN, parse_rasa_markup
from slutune.data.raw_table import RawTable
from slutune.text.non_speech import is_tag
from slutune.text.normalization import FORMAT_1_NORMALIZATION, Normalization

SLOT_PATTERN = r"\[\s*[^\[\]:\s][^\[\]:]*:[^\[\]]+\]"
_ANNOTATION_PATTERN = rf"^(?:[^\[\]]|{SLOT_PATTERN})*$"
_BIO_TAG_PATTERN = r"(?:[Oo]|[BI]-\S+)"
_BIO_SEQUENCE_PATTERN = rf"^{_BIO_TAG_PATTERN}(?:[\s\pZ]+{_BIO_TAG_PATTERN})*$"
_JSON_PREFIX_PATTERN = r"""^(?:\[\s*(?:[{\]]|[\[(]\s*["'\d])|\{\s*["'}])"""
_DISABLE_SLOTS_HINT = "If the column contains no slots, set data.columns.slots to none."
_BATCH_ROW_COUNT = 2000
_MAX_SAMPLED_ROWS = 300
_MULTIATIS_COLUMNS = {"utterance", "slot_labels", "intent"}


class _FlatSlots(NamedTuple):
    """Parallel arrays with one element per slot."""

    row_indices: arrays.Indices
    types: pa.Array
    values: pa.Array


class SlotColumns(NamedTuple):
    """The columns that slots are parsed from."""

    name: str
    cells: pa.Array
    texts: pa.Array
    """The utterances that offsets index, with their leading whitespace."""
    tokens: pa.Array | None


def parse_slots(
    raw_table: RawTable, columns: SlotColumns, normalization: Normalization, *, is_format_1: bool
) -> pa.ListArray:
    """Return each row's list of slots, or null for an empty cell, which means not annotated.

    Tags are aligned with the whitespace-separated words of the tokens, or else of the texts. Errors
    are added to `raw_table`.
    """
    column_name, cells = columns.name, columns.cells
    tokens = pc.utf8_trim_whitespace(columns.texts) if columns.tokens is None else columns.tokens
    cells = arrays.nullify_unless(cells, arrays.is_nonempty(cells))
    is_json = arrays.match_pattern(cells, _JSON_PREFIX_PATTERN)
    text_cells = arrays.nullify_unless(cells, ~is_json)
    is_text = arrays.is_nonempty(text_cells)
    # The notation is detected per column. Per row, malformed BIO tags would be accepted as an
    # annotation without slots.
    text_cells = _convert_to_bio(text_cells, tokens)
    is_bio = arrays.match_pattern(text_cells, _BIO_SEQUENCE_PATTERN)
    if not is_format_1 and has_rasa_markup(text_cells):
        text_slots = _parse_rasa_cells(raw_table, column_name, text_cells)[1]
    elif 2 * is_bio.sum() >= is_text.sum():
        raw_table.add_row_errors(
            is_text & ~is_bio,
            lambda row_index: (
                f"write each tag as O, B-type or I-type; found {_format_cell(cells, row_index)}."
            ),
        )
        bio_cells = arrays.nullify_unless(text_cells, is_bio)
        text_slots, is_misaligned = _parse_bio_tags(raw_table, bio_cells, tokens)
        cells = arrays.nullify_unless(cells, ~is_misaligned)
    else:
        text_slots = _parse_annotations(raw_table, column_name, text_cells, tokens)
    json_slots = _parse_json_cells(raw_table, columns, is_json, is_format_1=is_format_1)
    return _build_slot_lists([text_slots, json_slots], cells, normalization)


def has_rasa_markup(cells: pa.Array) -> bool:
    """Return whether more cells have Rasa's markup than `[type : value]` annotations."""
    rasa_count = arrays.match_pattern(cells, RASA_ENTITY_START_PATTERN).sum()
    return bool(rasa_count and rasa_count > _count_annotated_cells(cells))


def _count_annotated_cells(cells: pa.Array) -> int:
    # Rasa's `[7:30](time)` and `[a][{"entity": "b"}]` also contain a colon in brackets.
    has_rasa_entity = arrays.match_pattern(cells, RASA_ENTITY_START_PATTERN)
    return int((arrays.match_pattern(cells, SLOT_PATTERN) & ~has_rasa_entity).sum())


def parse_rasa_column(
    raw_table: RawTable, column_name: str, cells: pa.Array, normalization: Normalization
) -> tuple[pa.Array, pa.ListArray]:
    """Return the texts without Rasa's markup, and each row's list of slots."""
    texts, slots = _parse_rasa_cells(raw_table, column_name, cells)
    template = arrays.nullify_unless(cells, arrays.is_nonempty(cells))
    return texts, _build_slot_lists([slots], template, normalization)


def _parse_rasa_cells(
    raw_table: RawTable, column_name: str, cells: pa.Array
) -> tuple[pa.Array, _FlatSlots]:
    has_markup = arrays.match_pattern(cells, RASA_ENTITY_START_PATTERN)
    texts, slots, unused_attributes = cells.filter(has_markup).to_pylist(), [], set()
    for index, row_index in enumerate(np.flatnonzero(has_markup).tolist()):
        try:
            example = parse_rasa_markup(texts[index])
        except ValueError as error:
            raw_table.add_error(raw_table.line_numbers[row_index], str(error))
            continue
        texts[index] = example.text
        slots += [(row_index, *slot) for slot in example.slots]
        unused_attributes |= example.unused_attributes
    if unused_attributes:
        raw_table.warnings.append(
            f"{raw_table.file}: these attributes of the entities in '{column_name}' are not used: "
            f"{format_names(sorted(unused_attributes))}. A slot's value is its text in brackets."
        )
    plain_texts = pc.replace_with_mask(cells, pa.array(has_markup), pa.array(texts, pa.string()))
    return plain_texts, _flatten_slots(slots)


def _flatten_slots(slots: list[tuple[int, str, str]]) -> _FlatSlots:
    """Convert (row index, type, value) tuples."""
    row_indices, types, values = ([slot[index] for slot in slots] for index in range(3))
    return _FlatSlots(
        np.array(row_indices, np.int64), pa.array(types, pa.string()), pa.array(values, pa.string())
    )


def _build_slot_lists(
    parts: list[_FlatSlots], template: pa.Array, normalization: Normalization
) -> pa.ListArray:
    """Normalize the values and group the slots by row. A row is null where `template` is."""
    row_indices = np.concatenate([part.row_indices for part in parts])
    types = pc.utf8_trim_whitespace(pa.concat_arrays([part.types for part in parts]))
    if normalization != FORMAT_1_NORMALIZATION:
        types = arrays.map_distinct(types, partial(unicodedata.normalize, "NFC"))
    values = normalize_array(pa.concat_arrays([part.values for part in parts]), normalization)
    slots = pa.StructArray.from_arrays([types, values], ["type", "value"])
    order = np.argsort(row_indices, kind="stable")
    if normalization != FORMAT_1_NORMALIZATION:  # A non-speech tag is not a slot value.
        order = order[arrays.is_nonempty(values)[order]]
    return arrays.build_lists(slots.take(order), row_indices[order], template)


def _convert_to_bio(cells: pa.Array, tokens: pa.Array) -> pa.Array:
    """Convert a column of IO, BIOES or BILOU tags to BIO tags. Return any other one unchanged."""
    has_outside_tag = arrays.match_pattern(cells, r"(?:^|\s)O(?:\s|$)")
    # An annotation can contain the word "O", but it starts with the words of its utterance.
    if 2 * has_outside_tag.sum() < arrays.is_nonempty(cells).sum() or (
        arrays.match_pattern(cells, r"\[").any()
        or (has_outside_tag & arrays.to_mask(pc.equal(cells, tokens))).sum()
        > has_outside_tag.sum() / 2
    ):
        return cells
    if arrays.match_pattern(cells, r"(?:^|\s)[BISU][-_]").any():
        cells = pc.replace_substring_regex(cells, r"(^|\s)[BSU][-_]", r"\1B-")
        return pc.replace_substring_regex(cells, r"(^|\s)[IEL][-_]", r"\1I-")
    if arrays.match_pattern(cells, r"(?:^|\s)[A-Zbi]-").any():  # an unknown prefix, not a type
        return cells
    # A single character, such as 0 or B, is not a type. It is left to be reported as an error.
    bio_cells = pc.replace_substring_regex(cells, r"([^\s\pZ]{2,})", r"I-\1")
    return pc.if_else(arrays.match_pattern(cells, r"[^\pL\pN\pM\pZ\s_.:/@$-]"), cells, bio_cells)


def strip_slot_markup(annotations: pa.Array) -> pa.Array:
    """Convert `at [time : six]` to `at six`."""
    return pc.replace_substring_regex(annotations, r"\[[^\[\]:]*:\s*([^\[\]]*)\]", r"\1")


def _parse_annotations(
    raw_table: RawTable, column_name: str, cells: pa.Array, tokens: pa.Array
) -> _FlatSlots:
    is_valid = arrays.match_pattern(cells, _ANNOTATION_PATTERN)
    if (is_invalid := arrays.is_nonempty(cells) & ~is_valid).any():
        pairs = zip(
            *(array.filter(is_invalid).to_pylist() for array in (cells, tokens)), strict=True
        )
        untagged_cells = pa.array(starmap(_remove_bracketed_tags, pairs), pa.string())
        cells = pc.replace_with_mask(cells, pa.array(is_invalid), untagged_cells)
        is_valid = arrays.match_pattern(cells, _ANNOTATION_PATTERN)
    raw_table.add_row_errors(
        arrays.is_nonempty(cells) & ~is_valid,
        lambda row_index: (
            f"write each slot as [type : value]; found {_format_cell(cells, row_index)}."
        ),
    )
    has_brackets = arrays.match_pattern(cells, r"\[")
    if not has_brackets.any():
        _report_unknown_notation(raw_table, column_name, cells, tokens)
    annotations = arrays.nullify_unless(cells, is_valid & has_brackets)
    segments = pc.list_slice(pc.split_pattern(annotations, "["), 1)
    slot_bodies = pc.list_element(pc.split_pattern(segments.flatten(), "]", max_splits=1), 0)
    fields = pc.split_pattern(slot_bodies, ":", max_splits=1)
    types, values = pc.list_element(fields, 0), pc.list_element(fields, 1)
    return _FlatSlots(arrays.get_parent_indices(segments), types, values)


def _remove_bracketed_tags(annotation: str, utterance: str | None) -> str:
    """Remove each tag such as `[noise]` that `utterance` has too. Others may be malformed slots."""
    for group in re.findall(r"\[[^\[\]:]+\]", utterance or ""):
        if is_tag(group):
            annotation = annotation.replace(group, " ")
    return annotation


def _report_unknown_notation(
    raw_table: RawTable, column_name: str, cells: pa.Array, tokens: pa.Array
) -> None:
    """Add errors if no cell equals its utterance, as an annotation without slots would."""
    equals_utterance = pc.equal(normalize_array(cells), normalize_array(tokens))
    if not arrays.to_mask(equals_utterance).any():
        raw_table.add_row_errors(
            arrays.to_mask(pc.invert(equals_utterance)),
            lambda row_index: (
                f"'{column_name}' is {_format_cell(cells, row_index)}, which is neither BIO tags "
                f"nor the text with [type : value] slots. {_DISABLE_SLOTS_HINT}"
            ),
        )


def _parse_bio_tags(
    raw_table: RawTable, cells: pa.Array, tokens: pa.Array
) -> tuple[_FlatSlots, arrays.Mask]:
    """Return the slots, and the mask of the rows whose tag count differs from their word count."""
    tag_lists, word_lists = pc.utf8_split_whitespace(cells), pc.utf8_split_whitespace(tokens)
    tag_counts = arrays.get_list_lengths(tag_lists)
    word_counts = arrays.get_list_lengths(word_lists)
    has_tags = arrays.is_nonempty(cells)
    is_misaligned = has_tags & (tag_counts != word_counts)
    _report_misaligned_rows(raw_table, is_misaligned, tag_counts, word_counts)
    is_aligned = has_tags & ~is_misaligned
    tag_lists, word_lists = tag_lists.filter(is_aligned), word_lists.filter(is_aligned)
    row_indices = np.flatnonzero(is_aligned)[arrays.get_parent_indices(tag_lists)]
    tags, words = tag_lists.flatten(), word_lists.flatten()
    tag_types = pc.utf8_slice_codeunits(tags, 2)
    is_in_slot, type_codes = arrays.is_nonempty(tag_types), arrays.encode_categories(tag_types)
    # As in conlleval, an I- tag that does not continue a slot of its type starts a new slot.
    is_boundary = (np.diff(type_codes, prepend=-1) != 0) | (np.diff(row_indices, prepend=-1) != 0)
    is_slot_start = is_in_slot & (is_boundary | arrays.to_mask(pc.starts_with(tags, "B")))
    slot_types = tag_types.filter(is_slot_start)
    slot_indices = np.cumsum(is_slot_start)[is_in_slot] - 1
    spans = arrays.build_lists(words.filter(is_in_slot), slot_indices, slot_types)
    slots = _FlatSlots(row_indices[is_slot_start], slot_types, pc.binary_join(spans, " "))
    return slots, is_misaligned


def _report_misaligned_rows(
    raw_table: RawTable,
    is_misaligned: arrays.Mask,
    tag_counts: arrays.Indices,
    word_counts: arrays.Indices,
) -> None:
    # The MultiATIS++ release has a few misaligned rows with valid intents, so it gets a warning.
    if set(raw_table.columns) - {"id", "u_id"} == _MULTIATIS_COLUMNS:
        if line_numbers := np.asarray(raw_table.line_numbers)[is_misaligned].tolist():
            raw_table.warnings.append(
                f"{raw_table.file}: the slots of {format_count(len(line_numbers), 'row')} are not "
                "used, because the word count and tag count differ "
                f"(line {', '.join(map(str, line_numbers[:10]))})."
            )
        return
    raw_table.add_row_errors(
        is_misaligned,
        lambda row_index: (
            f"the row has {format_count(word_counts[row_index], 'word')} but "
            f"{format_count(tag_counts[row_index], 'tag')}. Provide one tag for each word."
        ),
    )


def _parse_json_cells(
    raw_table: RawTable, columns: SlotColumns, is_json: arrays.Mask, *, is_format_1: bool
) -> _FlatSlots:
    row_indices = np.flatnonzero(is_json)
    tokens = pa.nulls(len(is_json), pa.string()) if columns.tokens is None else columns.tokens
    table = pa.table([columns.cells, columns.texts, tokens], ["cell", "text", "tokens"])
    parse_cell = _parse_format_1_entities if is_format_1 else entities.parse_entities

    def parse_rows(indices: arrays.Indices) -> Iterator[tuple[int, entities.EntityRow | None]]:
        """Yield each row's index and its entities, or None if the cell is malformed."""
        for start in range(0, len(indices), _BATCH_ROW_COUNT):
            batch = indices[start : start + _BATCH_ROW_COUNT]
            cell_columns = table.take(batch).to_pydict().values()
            for row_index, cell, text, words in zip(batch.tolist(), *cell_columns, strict=True):
                try:
                    utterances = entities.Utterance(text or ""), words and entities.Utterance(words)
                    yield row_index, entities.EntityRow(parse_cell(cell), *utterances)
                except ValueError, RecursionError, OverflowError:
                    yield row_index, None

    sample_indices = _sample_entity_rows(columns, is_json)
    convention = entities.infer_convention([row for _, row in parse_rows(sample_indices) if row])
    if convention and convention != entities.DEFAULT_CONVENTION:
        raw_table.warnings.append(
            f"{raw_table.file}: the offsets in '{columns.name}' count {convention}."
        )
    slots = []
    for row_index, row in parse_rows(row_indices):
        try:
            if row is None:
                raise ValueError(
                    f"'{columns.name}' must be a JSON list of objects with a type and a value, or "
                    "with a type, a start and an end."
                )
            slots += [
                (row_index, entity.type, entities.resolve_value(row, entity, convention))
                for entity in row.entities
            ]
        except ValueError as error:
            raw_table.add_error(raw_table.line_numbers[row_index], f"{error} {_DISABLE_SLOTS_HINT}")
    return _flatten_slots(slots)


def _sample_entity_rows(columns: SlotColumns, is_json: arrays.Mask) -> arrays.Indices:
    """Return rows with offsets, including the kinds of text in which the offset units differ."""
    if not is_json.any():
        return np.flatnonzero(is_json)
    has_offsets = is_json & arrays.match_pattern(columns.cells, r"\d")
    groups = [
        np.flatnonzero(has_offsets & arrays.match_pattern(columns.texts, pattern))
        for pattern in ("", r"\pP", r"[^\x00-\x7f]", r"[\x{10000}-\x{10ffff}]")
    ]
    samples = [group[:: len(group) // _MAX_SAMPLED_ROWS + 1] for group in groups]
    return np.unique(np.concatenate(samples))


def _parse_format_1_entities(cell: str) -> list[entities.Entity]:
    """Read each entity's `type` and `value`, ignoring any offsets."""
    try:
        items = json.loads(cell, parse_int=str, parse_float=str)
        # Encoding raises for non-strings and lone surrogates.
        return [
            entities.Entity(item["type"].encode().decode(), item["value"].encode().decode())
            for item in items
        ]
    except (LookupError, TypeError, AttributeError) as error:
        raise ValueError(cell) from error


def _format_cell(cells: pa.Array, row_index: int) -> str:
    return f"{cells[row_index].as_py()!r:.200}"
