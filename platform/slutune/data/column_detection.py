"""Assigns roles to columns by their cells, and reports ignored columns that fit a role."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from slutune.data.columns import (
    CONVERSATION_ID_NAMES,
    FALLBACK_NAMES_BY_ROLE,
    NBEST_NAME_PATTERN,
    SCORE_WORDS,
    AsrColumns,
    ColumnMapping,
    resolve_columns,
)
from slutune.data.config import ColumnsConfig
from slutune.data.names import SPLIT_ALIASES
from slutune.data.rasa_markup import RASA_ENTITY_START_PATTERN
from slutune.data.raw_table import RawTable
from slutune.data.slots import SLOT_PATTERN
from slutune.data.split_columns import BOOLEANS, get_flag_split

type _Samples = dict[str, list[str]]
"""Maps each column name to a sample of its nonempty cells, as truncated strings."""

_SAMPLED_ROW_COUNT = 200
_SAMPLED_CHARACTER_COUNT = 1000
_MAX_SUGGESTED_COLUMNS = 4
_RESPONSE_PATTERN = re.compile(
    r"""(?is)(?=[\[{]).*["'](alternatives|n_?best|transcript(ion)?s|recognition_?status|avg_logprob)["']"""
)
_TAG_PATTERN = re.compile(r"^\W*(?:[BI]-\w\S*\W+[BIO]\b|O\W+(?:O\b|[BI]-\w))")
_SLOT_CELL_PATTERN = re.compile(
    "|".join([SLOT_PATTERN, RASA_ENTITY_START_PATTERN, r"""["']entity["']\s*:"""])
    + r"""|^\[[\[(]\d+, *\d+, *["']|^\[\{(?=.*["'](type|label|slot)["'])(?=.*["'](start|offset))"""
)
_SLOTS_NAME_PATTERN = re.compile(r"entit(y|ies)|slot|(^|_)(spans?|ner|bio|iob2?|annotations)(_|$)")
_SPLIT_NAME_PATTERN = re.compile(
    r"split|partition|hold_?out|held_?out|(^|_)(fold|subset)$|^set$|^is_(train|test|valid|eval)"
)
_GROUP_NAME_PATTERN = re.compile(r"(conversation|dialog(ue)?|session|speaker)_?id|speaker")


def detect_columns(
    raw_table: RawTable, config: ColumnsConfig, *, pairs_translations: bool = False
) -> ColumnMapping:
    """Return the roles of the columns, and add warnings about the others to `raw_table`."""
    names = list(raw_table.columns)
    if config.is_format_1:
        return resolve_columns(names, config, raw_table.file)
    samples = {name: _sample_cells(raw_table, name) for name in names}
    response_names = [name for name in names if _matches_most(_RESPONSE_PATTERN, samples[name])]
    mapping = resolve_columns(names, config, raw_table.file, response_names)
    if not (config.id or pairs_translations):
        mapping = _prefer_conversation_id(mapping, samples)
    mapping = _reassign_tag_column(mapping, samples, config)
    mapping = _assign_score_lists(mapping, samples)
    mapping = _assign_split_columns(mapping, samples, config, has_file_split=bool(raw_table.split))
    ignored_samples = {name: samples[name] for name in names if name not in mapping.used_names}
    raw_table.warnings += _detect_ignored_roles(raw_table, mapping, ignored_samples, config)
    return mapping


def suggest_intent_columns(raw_table: RawTable, mapping: ColumnMapping) -> list[str]:
    """Return the columns that could be the intent or a part of it: those with few values."""
    unavailable_names = {
        name for role, name in mapping.role_name_pairs if role not in ("scenario", "action")
    }
    return [
        name
        for name in raw_table.columns
        if name not in unavailable_names
        and not _GROUP_NAME_PATTERN.fullmatch(name)
        and 1 < len(set(cells := _sample_cells(raw_table, name))) <= len(cells) / 2
        and not all(cell.isdigit() for cell in cells)
    ][:_MAX_SUGGESTED_COLUMNS]


def _sample_cells(raw_table: RawTable, column_name: str) -> list[str]:
    column = raw_table.columns[column_name]
    if not isinstance(column, list) and pa.types.is_temporal(column.type):
        return []
    # An evenly spaced sample could miss the rows of a periodic split.
    row_count = min(len(raw_table), _SAMPLED_ROW_COUNT)
    indices = np.sort(np.random.default_rng(0).choice(len(raw_table), row_count, replace=False))
    cells: list[Any] = (
        [column[index] for index in indices]
        if isinstance(column, list)
        else column.take(indices).to_pylist()
    )
    strings = (str(cell).strip() for cell in cells if cell is not None and cell == cell)
    return [string[:_SAMPLED_CHARACTER_COUNT] for string in strings if string]


def _matches_most(pattern: re.Pattern[str], cells: list[str]) -> bool:
    return 2 * sum(pattern.match(cell) is not None for cell in cells) > len(cells)


def _prefer_conversation_id(mapping: ColumnMapping, samples: _Samples) -> ColumnMapping:
    """Replace a row's id by its conversation's, so that the turns stay in one split."""
    for name in CONVERSATION_ID_NAMES:
        if samples.get(name) and name not in mapping.used_names:
            return replace(mapping, names_by_role=mapping.names_by_role | {"id": name})
        if name == mapping.names_by_role.get("id"):
            break
    return mapping


def _reassign_tag_column(
    mapping: ColumnMapping, samples: _Samples, config: ColumnsConfig
) -> ColumnMapping:
    """Read a column such as `labels` as slots, not as intents, if it has a tag for each word."""
    names_by_role = dict(mapping.names_by_role)
    name = names_by_role.get("intent", "")
    if config.intent or name not in FALLBACK_NAMES_BY_ROLE["intent"]:
        return mapping
    if 2 * sum(_TAG_PATTERN.search(cell) is not None for cell in samples[name]) > len(
        samples[name]
    ):
        del names_by_role["intent"]
        if config.slots is None:
            names_by_role.setdefault("slots", name)
    return replace(mapping, names_by_role=names_by_role)


def _assign_score_lists(mapping: ColumnMapping, samples: _Samples) -> ColumnMapping:
    """Pair each column of N-best lists with a column of score lists, such as `nbest_scores`."""
    asr_columns = dict(mapping.asr_columns)
    for name, columns in mapping.asr_columns.items():
        if columns.text_names != [name]:
            continue
        prefixes = [f"{name}_"]
        if NBEST_NAME_PATTERN.fullmatch(name) or len(asr_columns) == 1:
            prefixes += ["asr_", ""]
        candidates = (prefix + word for prefix in prefixes for word in sorted(SCORE_WORDS))
        for score_name in candidates:
            cells = [*samples[name][:1], *samples.get(score_name, ())[:1]]
            if len(cells) == 2 and re.match(r"""\[\s*["']""", cells[0]) and cells[1][0] == "[":
                asr_columns[name] = AsrColumns([name], [score_name])
                break
    return replace(mapping, asr_columns=asr_columns)


def _assign_split_columns(
    mapping: ColumnMapping, samples: _Samples, config: ColumnsConfig, *, has_file_split: bool
) -> ColumnMapping:
    """Find boolean split columns such as `is_test`, or a column of split names such as `set`."""
    values_by_name = {name: {cell.lower() for cell in cells} for name, cells in samples.items()}
    names_by_role = dict(mapping.names_by_role)
    if name := names_by_role.get("split"):
        values = values_by_name[name]
        if (
            values
            and values <= BOOLEANS.keys()
            and (split := get_flag_split(name, is_selected=True))
        ):
            del names_by_role["split"]
            return replace(mapping, names_by_role=names_by_role, splits_by_flag={name: split})
    if name or config.split or has_file_split:
        return mapping
    splits_by_flag = {}
    for name, values in values_by_name.items():
        if name in mapping.used_names:
            continue
        if values <= SPLIT_ALIASES.keys() and (
            "train" in map(SPLIT_ALIASES.get, values)
            or (values and _SPLIT_NAME_PATTERN.search(name))
        ):
            return replace(mapping, names_by_role=names_by_role | {"split": name})
        if values <= BOOLEANS.keys() and (split := get_flag_split(name, is_selected=False)):
            splits_by_flag[name] = split
    return replace(mapping, splits_by_flag=splits_by_flag)


def _detect_ignored_roles(
    raw_table: RawTable, mapping: ColumnMapping, ignored_samples: _Samples, config: ColumnsConfig
) -> Iterator[str]:
    """Yield a warning for each role that has no column, although an ignored one fits it."""
    assigned_roles = {role for role, _ in mapping.role_name_pairs}
    has_split = "split" in assigned_roles or raw_table.split is not None
    for name, cells in ignored_samples.items():
        split_name_count = sum(cell.lower() in SPLIT_ALIASES for cell in cells)
        if not cells:
            continue
        if "slots" not in assigned_roles and (
            _SLOTS_NAME_PATTERN.search(name)
            or any(_SLOT_CELL_PATTERN.search(cell) or _TAG_PATTERN.search(cell) for cell in cells)
        ):
            role, description = "slots", "slots"
        elif not has_split and (
            _SPLIT_NAME_PATTERN.search(name)
            or name in SPLIT_ALIASES
            or 2 * split_name_count > len(cells)
        ):
            role, description = "split", "splits"
        elif not has_split and _GROUP_NAME_PATTERN.fullmatch(name) and len(set(cells)) > 2:
            role, description = "id", "the ids of rows that belong in one split"
            if mapping.names_by_role.get("id") in FALLBACK_NAMES_BY_ROLE["id"]:
                continue
        elif name in FALLBACK_NAMES_BY_ROLE["text"]:
            role, description = "text", "the reference transcripts"
        else:
            continue
        if not config.get_names(role):
            yield (
                f"{raw_table.file}: '{name:.60}' is not read, but it seems to contain "
                f"{description}. To read it, add --set data.columns.{role}={name:.60}."
            )
