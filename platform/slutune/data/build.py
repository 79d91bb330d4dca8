"""Validates raw tables column by column and converts them to one table with `SCHEMA`."""

from collections.abc import Iterable
from functools import partial

import numpy as np
import pyarrow as pa

from slutune.core.errors import UserError
from slutune.data import arrays, diagnostics, slots
from slutune.data.cells import read_string_column, read_untrimmed_column
from slutune.data.column_detection import detect_columns, suggest_intent_columns
from slutune.data.columns import (
    COLUMN_NAMES_BY_ROLE,
    NO_COLUMN,
    ColumnMapping,
    drop_absent_columns,
    get_selected_asr_column,
    validate_configured_columns,
)
from slutune.data.config import DataConfig
from slutune.data.empty_asr import validate_empty_cell_count
from slutune.data.hypotheses import read_asr_outputs
from slutune.data.intents import mark_out_of_scope_rows, parse_intents, qualify_ambiguous_intents
from slutune.data.leakage import detect_id_texts
from slutune.data.names import normalize_language_tag
from slutune.data.normalization import normalize_array
from slutune.data.partitions import NBEST_PREFIX, Partition, concatenate_partitions
from slutune.data.pos_tags import parse_pos_tags
from slutune.data.raw_table import RawTable, raise_errors
from slutune.data.split_columns import parse_splits, read_split_flags
from slutune.data.table import ASR_PREFIX, SCHEMA, transform_nbest_texts, update_metadata
from slutune.text.normalization import LATEST_NORMALIZATION, Normalization


def build_table(
    raw_tables: Iterable[RawTable],
    config: DataConfig,
    normalization: Normalization = LATEST_NORMALIZATION,
    *,
    has_several_sources: bool = False,
) -> pa.Table:
    """Convert and concatenate `raw_tables`. Raise one UserError for the row errors of all.

    With `has_several_sources`, a name in `data.columns` applies only to the files that have it.
    """
    partitions: list[Partition] = []
    errors, warnings, omitted_error_count, intent_candidates = [], [], 0, []
    for raw_table in raw_tables:
        if len(raw_table):
            column_names, columns = list(raw_table.columns), config.columns
            if has_several_sources or raw_table.has_canonical_columns:
                columns = drop_absent_columns(columns, column_names)
            mapping = detect_columns(raw_table, columns, pairs_translations=bool(config.languages))
            rows = _convert_rows(raw_table, mapping, config, normalization)
            partitions.append(Partition(raw_table.file, rows, mapping, column_names))
            if rows["intent"].null_count == len(rows):
                intent_candidates = suggest_intent_columns(raw_table, mapping)
        errors += raw_table.format_errors()
        warnings += raw_table.warnings
        omitted_error_count += raw_table.omitted_error_count
        raw_table.columns.clear()  # release the raw cells to reduce peak memory
    raise_errors(errors, omitted_error_count)
    if not partitions:
        raise UserError(f"{config.location} contains no utterances.")
    known_names = dict.fromkeys(
        name for item in partitions for name in (*item.column_names, *item.mapping.asr_columns)
    )
    validate_configured_columns(
        config.columns, [*COLUMN_NAMES_BY_ROLE, "asr"], list(known_names), config.location
    )
    table = concatenate_partitions(partitions, config)
    file_row_counts = [(partition.file, len(partition.table)) for partition in partitions]
    warnings += diagnostics.detect_missing_columns(table, file_row_counts)
    warnings += diagnostics.detect_missing_labels(table, intent_candidates)
    warnings += diagnostics.detect_hypotheses_as_references(table)
    table = update_metadata(table, *warnings, normalization=normalization)
    if config.out_of_scope_label or not config.is_format_1:
        table = mark_out_of_scope_rows(table, config.out_of_scope_label)
    return table if config.is_format_1 else qualify_ambiguous_intents(table)


def _convert_rows(
    raw_table: RawTable, mapping: ColumnMapping, config: DataConfig, normalization: Normalization
) -> pa.Table:
    """Return the table of a `Partition`, and add the errors and warnings to `raw_table`."""
    names_by_role = mapping.names_by_role
    nulls = pa.nulls(len(raw_table), pa.string())
    columns_by_role = {
        role: read_string_column(raw_table, name, role) for role, name in names_by_role.items()
    }
    asr_outputs = read_asr_outputs(raw_table, mapping.asr_columns, config)
    hypotheses = {name: output.best_hypotheses for name, output in asr_outputs.items()}
    columns_by_name = {names_by_role[role]: column for role, column in columns_by_role.items()}
    columns_by_name |= hypotheses
    _report_repeated_headers(raw_table, columns_by_name, names_by_role.get("intent"))
    references, inline_slots = _extract_references(
        raw_table, mapping, columns_by_role, config, normalization
    )
    raw_table.warnings += diagnostics.detect_na_cells(raw_table, references, columns_by_name)
    if selected_asr := get_selected_asr_column(config.columns):
        _report_empty_rows(raw_table, references, [hypotheses.get(selected_asr, nulls)])
    else:
        _report_empty_rows(raw_table, references, hypotheses.values())

    references = arrays.nullify_unless(references, arrays.is_nonempty(references))
    texts = normalize_array(references, normalization)
    if mapping.splits_by_flag:
        columns_by_role["split"] = read_split_flags(raw_table, mapping.splits_by_flag)
    splits = parse_splits(raw_table, columns_by_role.get("split", nulls))
    validate_empty_cell_count(raw_table, hypotheses, texts, splits, config)
    ids = columns_by_role.get("id", nulls)
    parsed_columns = {
        "id": arrays.nullify_unless(ids, arrays.is_nonempty(ids)),
        "split": splits,
        "language": _parse_languages(raw_table, columns_by_role.get("language", nulls)),
        "text": texts,
        **parse_intents(raw_table, columns_by_role, mapping.intent_parts),
    }
    training_hypotheses = {
        name: column for name, column in hypotheses.items() if name == (selected_asr or name)
    }
    raw_table.warnings += detect_id_texts(
        raw_table, mapping, references, training_hypotheses, parsed_columns["intent"]
    )
    if inline_slots is not None:
        parsed_columns["slots"] = inline_slots
    elif "slots" in columns_by_role:
        tokens = columns_by_role.get("tokens")
        utterances = next(iter(hypotheses.values()), nulls) if tokens is None else tokens
        if "text" in names_by_role:
            utterances = read_untrimmed_column(
                raw_table, names_by_role["text"], columns_by_role["text"]
            )
        slot_columns = slots.SlotColumns(
            names_by_role["slots"], columns_by_role["slots"], utterances, tokens
        )
        parsed_columns["slots"] = slots.parse_slots(
            raw_table, slot_columns, normalization, is_format_1=config.is_format_1
        )
    if "pos" in columns_by_role:
        parsed_columns["tags"] = parse_pos_tags(
            raw_table, names_by_role["pos"], columns_by_role["pos"], references, texts
        )
    columns = {
        field.name: parsed_columns.get(field.name, pa.nulls(len(raw_table), field.type))
        for field in SCHEMA
    }
    normalize_texts = partial(normalize_array, version=normalization)
    for name, (best_hypotheses, lists) in asr_outputs.items():
        columns[ASR_PREFIX + name] = normalize_texts(best_hypotheses)
        if lists is not None:
            columns[NBEST_PREFIX + name] = transform_nbest_texts(lists, normalize_texts)
    return pa.table(columns)


def _extract_references(
    raw_table: RawTable,
    mapping: ColumnMapping,
    columns_by_role: dict[str, pa.Array],
    config: DataConfig,
    normalization: Normalization,
) -> tuple[pa.Array, pa.ListArray | None]:
    """Return the unnormalized references without slot markup, and the slots of Rasa's markup."""
    if "text" not in columns_by_role:
        return columns_by_role.get("tokens", pa.nulls(len(raw_table), pa.string())), None
    column_name, references = mapping.names_by_role["text"], columns_by_role["text"]
    slots_name = mapping.names_by_role.get("slots")
    if not config.is_format_1 and slots.has_rasa_markup(references):
        texts, inline_slots = slots.parse_rasa_column(
            raw_table, column_name, references, normalization
        )
        is_read = slots_name == column_name or (
            slots_name is None and config.columns.slots != NO_COLUMN
        )
        return texts, inline_slots if is_read else None
    if column_name == slots_name:
        return slots.strip_slot_markup(references), None
    if slots_name is None and config.columns.slots is None:
        raw_table.warnings += diagnostics.detect_inline_slots(raw_table, column_name, references)
        raw_table.warnings += diagnostics.detect_unfilled_templates(
            raw_table, column_name, references
        )
    return references, None


def _report_repeated_headers(
    raw_table: RawTable, columns_by_name: dict[str, pa.Array], intent_column: str | None
) -> None:
    """Add an error for each row that repeats the column names.

    Such rows come from concatenated files, each of which may start with a byte-order mark, and
    from headers that are merged over two rows.
    """
    matches_name = {
        name: arrays.match_pattern(column, _build_header_pattern(name))
        for name, column in columns_by_name.items()
    }
    is_header = np.sum(list(matches_name.values()), 0) > 1
    if intent_column and matches_name[intent_column].sum() == 1:
        is_header[0] |= matches_name[intent_column][0]
    raw_table.add_row_errors(is_header, lambda _: "this repeats the header. Keep one header row.")


def _build_header_pattern(column_name: str) -> str:
    name_pattern = "".join(character if character.isalnum() else "." for character in column_name)
    return f"(?i)^\ufeff?{name_pattern}$"


def _report_empty_rows(
    raw_table: RawTable, references: pa.Array, hypothesis_columns: Iterable[pa.Array]
) -> None:
    """Add an error for each row without an utterance.

    An empty hypothesis counts as an utterance if the reference is null, but not if it is empty.
    """
    is_reference_null = arrays.to_mask(references.is_null())
    has_utterance = arrays.is_nonempty(references)
    for column in hypothesis_columns:
        has_utterance |= arrays.is_nonempty(column)
        has_utterance |= is_reference_null & arrays.to_mask(column.is_valid())
    raw_table.add_row_errors(
        ~has_utterance,
        lambda _: (
            "the row has neither text nor an ASR hypothesis. Add one, or check data.columns.text."
        ),
    )


def _parse_languages(raw_table: RawTable, cells: pa.Array) -> pa.Array:
    languages = arrays.map_distinct(cells, lambda name: normalize_language_tag(name) or None)
    return languages.fill_null(raw_table.language) if raw_table.language else languages
