"""Entry points that read a data set and prepare it for a sweep."""

from collections.abc import Iterator
from pathlib import Path, PurePath

import pyarrow as pa

from slutune.core.errors import UserError
from slutune.data import arrays, limits
from slutune.data.build import build_table
from slutune.data.config import DataConfig
from slutune.data.datasets import NAMED_DATASETS, download_dataset, get_dataset_directory
from slutune.data.diagnostics import detect_similar_labels
from slutune.data.discovery import discover_raw_tables
from slutune.data.languages import build_cross_lingual_splits, select_languages
from slutune.data.names import detect_language, detect_partitions, detect_split, is_split_name
from slutune.data.path_patterns import expand_pattern, get_parent
from slutune.data.raw_table import RawTable
from slutune.data.readers.exports.entry import YAML_SUFFIXES
from slutune.data.readers.registry import SUPPORTED_FORMATS
from slutune.data.slot_join import join_slots
from slutune.data.sources import Source, resolve_source, translate_read_errors
from slutune.data.splits import complete_splits
from slutune.data.table import (
    get_asr_columns,
    get_intents,
    get_metadata,
    get_slot_types,
    update_metadata,
)
from slutune.text.normalization import FORMAT_1_NORMALIZATION, LATEST_NORMALIZATION, Normalization


def read_dataset(
    source: str | DataConfig, normalization: Normalization = LATEST_NORMALIZATION
) -> pa.Table:
    """Read the rows with the splits that the files define. A row without a split is in train.

    With `data.languages`, only the rows of those languages are returned. If there are several ASR
    columns and `data.columns.asr` selects none of them, the `asr` column is null.
    """
    config = DataConfig(path=source) if isinstance(source, str) else source
    sources = resolve_sources(config)
    raw_tables = read_raw_tables(config, sources)
    table = build_table(raw_tables, config, normalization, has_several_sources=len(sources) > 1)
    default_slots_path = next(filter(None, map(_get_default_slots_path, config.paths)), None)
    if slots_path := config.slots_from or default_slots_path:
        slots_config = DataConfig(path=slots_path, encoding=config.encoding).resolve_empty_asr()
        slots_config = slots_config.to_format_1() if config.is_format_1 else slots_config
        slots_table = read_dataset(slots_config, normalization)
        table = join_slots(table, slots_table, slots_path)
    if config.languages:
        table = select_languages(table, config.languages, config.location)
    _validate_class_counts(table, config)
    return update_metadata(
        table, *detect_similar_labels(table), is_empty_asr_set=bool(config.empty_asr)
    )


def prepare_dataset(
    config: DataConfig, normalization: Normalization = LATEST_NORMALIZATION
) -> pa.Table:
    """Read a data set for a sweep: sample its missing splits and pair its translations."""
    is_format_1 = normalization == FORMAT_1_NORMALIZATION  # It has no limit on empty ASR cells.
    table = read_dataset(
        config.to_format_1().resolve_empty_asr() if is_format_1 else config, normalization
    )
    validate_asr_selection(table, config)
    return build_splits(update_metadata(table, is_empty_asr_set=bool(config.empty_asr)), config)


def build_splits(table: pa.Table, config: DataConfig) -> pa.Table:
    """Return the result of `read_dataset` with the splits that a sweep uses."""
    if config.languages:
        return build_cross_lingual_splits(table, config.languages)
    return complete_splits(table)


def validate_asr_selection(table: pa.Table, config: DataConfig) -> None:
    """Raise UserError if `table` has several ASR columns and `config` selects none."""
    if (names := list(get_asr_columns(table))) and not config.columns.asr:
        raise UserError(
            f"{config.location} has several ASR columns: {', '.join(names)}. Choose one with "
            f"data.columns.asr, such as --set data.columns.asr={names[0]}. All are scored."
        )


def resolve_sources(config: DataConfig) -> list[Source]:
    """Return the distinct sources that `config.path` matches, and download named data sets.

    A data set name is never interpreted as a path: use `./atis` for a directory named `atis`.
    """
    sources: dict[str, Source] = {}
    for path in config.paths:
        source = download_dataset(path) if path in NAMED_DATASETS else resolve_source(path)
        with translate_read_errors(source):
            if "\0" in path or not (matches := expand_pattern(source)):
                raise UserError(
                    f"No data at {source}. Specify {SUPPORTED_FORMATS}; "
                    f"or a data set's name: {', '.join(NAMED_DATASETS)}."
                )
        sources |= {str(match): match for match in matches}
    return list(sources.values())


def read_raw_tables(config: DataConfig, sources: list[Source] | None = None) -> Iterator[RawTable]:
    """Yield the raw tables of `sources`, by default those of `config.path`.

    The sources' names specify splits and languages if they differ in them.
    """
    sources = sources or resolve_sources(config)
    split_names = [
        get_parent(source).name if _is_in_split_directory(source) else source.stem
        for source in sources
    ]
    splits = list(map(detect_split, split_names))
    # The YAML files of an export may be named after intents, such as test_drive.yml.
    partitions = detect_partitions([PurePath(f"{name}.yml") for name in split_names])
    for index, source in enumerate(sources):
        if source.suffix.lower() in YAML_SUFFIXES:
            splits[index] = partitions[index].split
    languages = [detect_language(source.stem) if config.languages else None for source in sources]
    has_splits, has_languages = len(set(splits)) > 1, len(set(languages)) > 1
    for source, split, language in zip(sources, splits, languages, strict=True):
        for raw_table in discover_raw_tables(source, config):
            if has_splits:
                raw_table.split = raw_table.split or split
            if has_languages:
                raw_table.language = raw_table.language or language
            yield raw_table


def _is_in_split_directory(source: Source) -> bool:
    return is_split_name(get_parent(source).name) and not detect_split(source.stem)


def _get_default_slots_path(path: str) -> str | None:
    """Return the path of the slot annotations that are downloaded with a named data set."""
    relative_path = NAMED_DATASETS[path].slots_from if path in NAMED_DATASETS else None
    return relative_path and str(Path(get_dataset_directory(path), relative_path))


def _validate_class_counts(table: pa.Table, config: DataConfig) -> None:
    target_languages = config.languages.targets if config.languages else []
    is_target = arrays.is_in(table["language"], target_languages)
    labels = table.select(["intent", "slots"]).filter(~is_target)
    for role, plural_noun, classes in [
        ("intent", "intents", get_intents(labels)),
        ("slots", "slot types", get_slot_types(labels)),
    ]:
        if len(classes) > limits.MAX_CLASSES:
            column_name = ", ".join(get_metadata(table).columns.get(role, [role]))
            raise UserError(
                f"{config.location} has {len(classes):,} {plural_noun}, but the limit is "
                f"{limits.MAX_CLASSES:,} classes. If '{column_name}' is the wrong column, set "
                f"data.columns.{role}."
            )
