"""Finds the files of a data set, and infers their splits and languages from their names."""

import re
import zipfile
from collections.abc import Iterator

from slutune.core.errors import UserError
from slutune.core.formatting import format_names
from slutune.data import names
from slutune.data.config import DataConfig
from slutune.data.names import Partition
from slutune.data.raw_table import RawTable
from slutune.data.readers import intent_files, line_files, slurp
from slutune.data.readers.exports.entry import YAML_SUFFIXES, Entry
from slutune.data.readers.exports.registry import read_export
from slutune.data.readers.registry import SUPPORTED_FORMATS, read_file
from slutune.data.sources import (
    Source,
    list_entries,
    open_zip,
    translate_read_errors,
    validate_depth,
)

_UNSUPPORTED_FORMAT_PATTERN = re.compile(
    r"\.(xls|xlsm|ods|arrow|feather|(csv|tsv|jsonl?)\.(gz|bz2|xz|zst|zip))$", re.IGNORECASE
)
_VOCABULARY_PATTERN = re.compile(r"vocab|label|intents|slots|classes|notes", re.IGNORECASE)

type _Selection = list[tuple[Source, Partition]]
"""The entries of one directory to read, each with its partition."""


def discover_raw_tables(root: Source, config: DataConfig) -> Iterator[RawTable]:
    """Yield the tables of `root`, which is a file, a directory or a zip archive."""
    with translate_read_errors(root):
        if root.suffix.lower() == ".zip" and not root.is_dir():
            root = zipfile.Path(open_zip(root))
        yield from _read_entry(root, Partition(), config, depth=0)


def _read_entry(
    entry: Source, partition: Partition, config: DataConfig, depth: int
) -> Iterator[RawTable]:
    if not entry.is_dir():
        yield from (_assign_partition(table, partition) for table in read_file(entry, config))
        return
    validate_depth(entry, depth)
    children = list_entries(entry)
    if table := _read_directory_format(entry, children, config):
        yield _assign_partition(table, partition)
        return
    selection, skipped_names = _select_entries(entry, children, partition, config)
    if skipped_names:
        yield RawTable(str(entry), warnings=[f"{entry}: not read: {format_names(skipped_names)}."])
    for child, (split, language) in _filter_by_language(selection, config):
        child_partition = Partition(split or partition.split, language or partition.language)
        yield from _read_entry(child, child_partition, config, depth + 1)


def _read_directory_format(
    directory: Source, entries: list[Source], config: DataConfig
) -> RawTable | None:
    """Read a format whose files form one table. Return None if `directory` is in no such format."""
    if column_files := line_files.detect_layout([entry.name for entry in entries]):
        return line_files.read_table(directory, column_files, config)
    is_wrapper = len(entries) == 1 and entries[0].is_dir()  # Such as an archive's top directory.
    if is_wrapper or config.is_format_1 or any(map(_is_train_table, entries)):
        return None
    export = read_export(Entry(directory, config.encoding, suffix=""))
    return export or intent_files.read_table(directory, entries, config)


def _is_train_table(entry: Source) -> bool:
    """Such a table takes precedence over an export beside it.

    An export's JSON file may be named after an intent such as `book_train`, so it is no such table.
    """
    suffix = entry.suffix.lower()
    return (
        suffix in names.TABLE_SUFFIXES
        and names.detect_split(entry.stem) == "train"
        and (suffix != ".json" or names.is_split_name(entry.name))
    )


def _assign_partition(table: RawTable, partition: Partition) -> RawTable:
    table.split, table.language = table.split or partition.split, partition.language
    return table


def _select_entries(
    directory: Source, entries: list[Source], parent: Partition, config: DataConfig
) -> tuple[_Selection, list[str]]:
    """Return the entries to read, and the names of the skipped data files and subdirectories."""
    subdirectories = [entry for entry in entries if entry.is_dir()]
    files = _select_data_files(
        [entry for entry in entries if not entry.is_dir()], subdirectories, parent
    )
    if spokencse_files := [file for file in files if file.name == slurp.SPOKENCSE_FILE]:
        selection = [(spokencse_files[0], Partition())]
    elif selection := _select_by_name(files, subdirectories, parent, config):
        selection = _resolve_conflicts(selection)
        _validate_unselected_entries(directory, [*files, *subdirectories], selection)
    elif files and (parent.split or all(names.is_shard(file.name) for file in files)):
        selection = [(file, Partition()) for file in files]
    elif (
        len(candidates := files or subdirectories) == 1
    ):  # One file, or an archive's top directory.
        selection = [(candidates[0], Partition())]
    else:
        raise UserError(
            f"{directory} has no train, dev or test split. Its entries: "
            f"{format_names([entry.name for entry in entries])}. Specify {SUPPORTED_FORMATS}."
        )
    _validate_file_formats(entries, selection, parent)
    selected_names = {entry.name for entry, _ in selection}
    data_names = [entry.name for entry in (*files, *subdirectories)]
    return selection, [name for name in data_names if name not in selected_names]


def _select_data_files(
    files: list[Source], subdirectories: list[Source], parent: Partition
) -> list[Source]:
    """Return the tables, and the text files that provide rows which no other entry does.

    Beside a table, a .txt file is usually a note or a transcript.
    """
    tables = [file for file in files if file.suffix.lower() in names.TABLE_SUFFIXES]
    text_files = [
        file
        for file in files
        if (names.has_text_suffix(file.name) and not names.is_documentation(file.name))
        or (file.suffix.lower() in YAML_SUFFIXES and names.is_split_name(file.name))
    ]
    provided_splits = {names.detect_split(entry.name) for entry in (*tables, *subdirectories)}
    split_files = [
        file for file in text_files if names.detect_split(file.name) not in (None, *provided_splits)
    ]
    if provided_splits - {None}:
        return tables if parent.split else tables + split_files
    if tables or (subdirectories and not split_files):
        return tables
    return [
        file
        for file in text_files
        if names.detect_split(file.name) or not _VOCABULARY_PATTERN.search(file.name)
    ]


def _select_by_name(
    files: list[Source], subdirectories: list[Source], parent: Partition, config: DataConfig
) -> _Selection:
    """Return the entries whose names specify a split or a language, by language and then split."""
    stems = [
        (file, file.name if file.suffix[1:] in names.SPLIT_ALIASES else file.stem) for file in files
    ]
    stems += [(subdirectory, subdirectory.name) for subdirectory in subdirectories]
    selection = []
    for entry, stem in stems:
        split = None if parent.split else names.detect_split(stem, is_format_1=config.is_format_1)
        selection.append((entry, Partition(split, names.detect_language(stem))))
    if any(partition.split for _, partition in selection):
        selection = [(entry, partition) for entry, partition in selection if partition.split]
    # Two letters are a language code only if they differ between files: "my" in my_train.csv isn't.
    if len({partition.language for _, partition in selection} - {None}) < 2:
        selection = [(entry, Partition(partition.split)) for entry, partition in selection]
    split_order = [*names.SPLITS, None]
    return sorted(
        ((entry, partition) for entry, partition in selection if any(partition)),
        key=lambda item: (item[1].language or "", split_order.index(item[1].split)),
    )


def _resolve_conflicts(selection: _Selection) -> _Selection:
    """Keep one entry, or one set of shards, per partition, and raise if the choice is ambiguous.

    A file takes precedence over a directory, because `train/` may contain the audio of `train.csv`.
    `train.jsonl` takes precedence over `train_synthetic.jsonl`.
    """
    partitions_with_file = {partition for entry, partition in selection if not entry.is_dir()}
    selection = [
        (entry, partition)
        for entry, partition in selection
        if partition not in partitions_with_file or not entry.is_dir()
    ]
    partitions_with_exact_name = {
        partition for entry, partition in selection if names.is_split_name(entry.name)
    }
    selection = [
        (entry, partition)
        for entry, partition in selection
        if partition not in partitions_with_exact_name or names.is_split_name(entry.name)
    ]
    first_entries: dict[Partition, Source] = {}
    for entry, partition in selection:
        first_entry = first_entries.setdefault(partition, entry)
        if names.strip_shard_suffix(first_entry.name) != names.strip_shard_suffix(entry.name):
            label = " ".join(filter(None, (partition.language, partition.split)))
            raise UserError(f"Both {first_entry} and {entry} contain the {label} rows. Keep one.")
    return selection


def _validate_unselected_entries(
    directory: Source, entries: list[Source], selection: _Selection
) -> None:
    """Reject an unselected entry, such as eval.csv, that may be a missing split.

    Otherwise that split would be sampled from the train split, and the entry would be ignored.
    """
    selected_splits = {partition.split for _, partition in selection}
    missing_splits = [split for split in names.SPLITS if split not in selected_splits]
    if not missing_splits or None in selected_splits:
        return
    selected_suffixes = {_get_suffix(entry) for entry, _ in selection}
    selected_names = {entry.name for entry, _ in selection}
    for entry in entries:
        suffix = _get_suffix(entry)
        is_data = suffix not in (".json", "/") or suffix in selected_suffixes
        if is_data and entry.name not in selected_names:
            expected_names = " or ".join(split + suffix for split in missing_splits)
            raise UserError(
                f"{directory} has {entry.name}, but no {expected_names}. "
                "Rename it, or move it out of the directory."
            )


def _validate_file_formats(entries: list[Source], selection: _Selection, parent: Partition) -> None:
    """Reject a file in an unsupported format if skipping it would lose rows.

    Such a file is named after a split that no selected entry contains, or is a shard in a split's
    directory.
    """
    selected_splits = {None, *(partition.split for _, partition in selection)}
    selected_stems = {entry.name.partition(".")[0] for entry, _ in selection}
    for file in (entry for entry in entries if _UNSUPPORTED_FORMAT_PATTERN.search(entry.name)):
        if parent.split:
            stem = file.name.partition(".")[0]
            has_unread_rows = stem not in selected_stems
        else:
            split = names.detect_split(file.stem)
            has_unread_rows = len(selected_splits) > 1 and split not in selected_splits
        if has_unread_rows:
            raise UserError(
                f"Can't read {file}: its format is not supported. Save it as one of "
                f"{', '.join(names.TABLE_SUFFIXES)}, or move it out of the directory."
            )


def _get_suffix(entry: Source) -> str:
    """Return the lowercase extension of a file, or "/" for a directory."""
    return "/" if entry.is_dir() else entry.suffix.lower()


def _filter_by_language(selection: _Selection, config: DataConfig) -> _Selection:
    """Drop the entries of languages outside `data.languages`, such as most of MASSIVE's 52 files.

    If a requested language has no entry, keep all, so that the error can list the languages.
    """
    requested_languages = set(config.languages.all_languages if config.languages else ())
    available_languages = {partition.language for _, partition in selection}
    if not requested_languages or not requested_languages <= available_languages:
        return selection
    return [
        (entry, partition)
        for entry, partition in selection
        if partition.language is None or partition.language in requested_languages
    ]
