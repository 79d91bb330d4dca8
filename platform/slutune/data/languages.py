"""Builds the splits of a parallel corpus for zero-shot cross-lingual transfer.

The train and dev splits never depend on the rows of a target language.
"""

from collections.abc import Iterator

import pyarrow as pa
import pyarrow.compute as pc

from slutune.core.errors import UserError, suggest_name
from slutune.core.formatting import format_count
from slutune.data import arrays
from slutune.data.config import LanguagesConfig
from slutune.data.raw_table import raise_errors
from slutune.data.splits import complete_splits
from slutune.data.table import (
    NBEST_COLUMN,
    NBEST_TYPE,
    get_asr_columns,
    get_languages,
    get_metadata,
    get_references,
    replace_column,
    select_splits,
    update_metadata,
)


def select_languages(table: pa.Table, config: LanguagesConfig, path: str) -> pa.Table:
    """Return the rows of the languages in `config`. Raise UserError if one has no rows."""
    if not (available_languages := get_languages(table)):
        raise UserError(
            f"data.languages is set, but no row of {path} has a language. Select the column with "
            "data.columns.language, or remove data.languages."
        )
    raise_errors(
        f"data.languages names {language}, but {path} has no such rows. "
        + suggest_name(language, available_languages)
        for language in config.all_languages
        if language not in available_languages
    )
    if null_count := table["language"].null_count:
        warning = f"Skipped {format_count(null_count, 'row')} with no language."
        table = update_metadata(table, warning)
    return _filter_by_language(table, config.all_languages)


def build_cross_lingual_splits(table: pa.Table, config: LanguagesConfig) -> pa.Table:
    """Pair the training translations by id, and add the target languages to the test split."""
    table = _qualify_split_local_ids(table, config.anchor)
    source_rows = _filter_by_language(table, config.training)
    if config.positive and (null_count := select_splits(source_rows, "train")["id"].null_count):
        raise UserError(
            f"{' and '.join(config.training)} are paired by id, but {null_count:,} training rows "
            "have none. Select the column with data.columns.id."
        )
    raise_errors(_find_id_conflicts(source_rows))
    source_rows = complete_splits(source_rows)
    target_rows, warnings = _select_target_test_rows(
        _filter_by_language(table, config.targets), source_rows, config
    )
    table = pa.concat_tables(
        [
            _pair_translations(select_splits(source_rows, "train"), config),
            _sort_rows(select_splits(source_rows, "dev")),
            _sort_rows(select_splits(source_rows, "test")),
            _sort_rows(target_rows),
        ]
    )
    table = table.replace_schema_metadata(source_rows.schema.metadata)
    return update_metadata(table, *warnings, has_translations=config.positive is not None)


def _filter_by_language(table: pa.Table, languages: list[str]) -> pa.Table:
    return table.filter(arrays.is_in(table["language"], languages))


def _sort_rows(table: pa.Table) -> pa.Table:
    return table.sort_by([(name, "ascending") for name in ("language", "id", "text", "asr")])


def _qualify_split_local_ids(table: pa.Table, anchor: str) -> pa.Table:
    """Prefix each id with its split if the id numbering restarts in each split."""
    anchor_rows = _filter_by_language(table, [anchor])
    anchor_rows = replace_column(anchor_rows, "text", get_references(anchor_rows))
    train = select_splits(anchor_rows, "train")
    held_out = select_splits(anchor_rows, "dev", "test")
    train_texts = dict(zip(train["id"].to_pylist(), train["text"].to_pylist(), strict=True))
    held_out_pairs = zip(held_out["id"].to_pylist(), held_out["text"].to_pylist(), strict=True)
    collision_count = sum(
        sentence_id is not None and train_texts.get(sentence_id, text) != text
        for sentence_id, text in held_out_pairs
    )
    if 2 * collision_count <= min(len(train), len(held_out)):
        return table
    qualified_ids = pc.binary_join_element_wise(table["split"], table["id"], "/")
    return replace_column(table, "id", qualified_ids)


def _find_id_conflicts(source_rows: pa.Table) -> Iterator[str]:
    """Yield an error message for each id whose rows differ in split, intent or text."""
    rows_with_id = source_rows.filter(source_rows["id"].is_valid())
    train = select_splits(rows_with_id, "train")
    constraints = [
        (rows_with_id, ["id"], "split", "Translations must be in one split."),
        (rows_with_id, ["id"], "intent", "Translations must have one intent."),
        (train, ["id", "language"], "text", "An id must identify one sentence of each language."),
    ]
    for rows, group_keys, column_name, requirement in constraints:
        counts = rows.group_by(group_keys).aggregate([(column_name, "count_distinct")])
        invalid_ids = counts.filter(pc.greater(counts[f"{column_name}_count_distinct"], 1))["id"]
        invalid_rows = rows.filter(pc.is_in(rows["id"], invalid_ids.combine_chunks()))
        descriptions_by_id: dict[str, dict[str, None]] = {}  # each value is an ordered set
        for row in _sort_rows(invalid_rows).select(["id", "language", column_name]).to_pylist():
            description = f"{row[column_name]!r:.60} in {row['language']}"
            descriptions_by_id.setdefault(row["id"], {})[description] = None
        for sentence_id, descriptions in descriptions_by_id.items():
            values = " and ".join(list(descriptions)[:4])
            yield f"The {column_name} of id {sentence_id} is {values}. {requirement}"


def _pair_translations(train: pa.Table, config: LanguagesConfig) -> pa.Table:
    """Return one row per id, with the anchor's text in `asr` and the positive's in `text`.

    Without a positive language, `text` holds the anchor's text and `asr` is null.
    """
    train = _sort_rows(replace_column(train, "text", get_references(train)))
    # Both map a pair key to a row index: (id, -1), or ("", row index) for a row without an id.
    label_indices: dict[tuple[str, int], int] = {}
    indices_by_language: dict[str, dict[tuple[str, int], int]] = {
        language: {} for language in config.training
    }
    columns = (train[name].to_pylist() for name in ("id", "language", "intent"))
    for row_index, (sentence_id, language, intent) in enumerate(zip(*columns, strict=True)):
        pair_key = (sentence_id, -1) if sentence_id else ("", row_index)
        indices_by_language[language][pair_key] = row_index
        if intent or pair_key not in label_indices:
            label_indices[pair_key] = row_index
    pair_keys = sorted(label_indices)

    def take_rows(row_indices: dict[tuple[str, int], int]) -> pa.Table:
        return train.take(pa.array([row_indices.get(key) for key in pair_keys], pa.int64()))

    pairs = take_rows(label_indices)
    reference_rows = take_rows(indices_by_language[config.training[-1]])
    nulls = pa.nulls(len(pairs), pa.string())
    new_columns = {
        **{name: reference_rows[name] for name in ("text", "slots", "tags")},
        **dict.fromkeys(get_asr_columns(train).values(), nulls),
        "asr": take_rows(indices_by_language[config.anchor])["text"] if config.positive else nulls,
        "language": nulls.fill_null(config.anchor),
    }
    if NBEST_COLUMN in pairs.column_names:
        new_columns[NBEST_COLUMN] = pa.nulls(len(pairs), NBEST_TYPE)
    for name, column in new_columns.items():
        pairs = replace_column(pairs, name, column)
    return pairs


def _select_target_test_rows(
    target_rows: pa.Table, source_rows: pa.Table, config: LanguagesConfig
) -> tuple[pa.Table, list[str]]:
    """Return the target test rows that do not translate a train or dev row, and warnings."""
    train_dev_ids = arrays.get_distinct_values(select_splits(source_rows, "train", "dev")["id"])
    is_leaked = arrays.is_in(target_rows["id"], train_dev_ids)
    is_test = arrays.is_in(target_rows["split"], ["test"])
    warnings = []
    if leak_count := (is_test & is_leaked).sum():
        warnings.append(
            f"{leak_count:,} test rows of the target languages translate a train or dev row, "
            "and are not scored."
        )
    if "test" in get_metadata(source_rows).drawn_splits:
        languages_with_test_split = get_languages(target_rows.filter(is_test))
        has_test_split = arrays.is_in(target_rows["language"], languages_with_test_split)
        is_test |= ~has_test_split & arrays.is_nonempty(target_rows["id"])
    test_rows = target_rows.filter(is_test & ~is_leaked)
    splits = pa.nulls(len(test_rows), pa.string()).fill_null("test")
    test_rows = replace_column(test_rows, "split", splits)
    test_languages = get_languages(test_rows)
    warnings += [
        f"{language} has no test rows."
        for language in config.targets
        if language not in test_languages
    ]
    return test_rows, warnings
