"""Parses split names, language tags and shard suffixes in cells and file names."""

import re
from collections.abc import Sequence
from pathlib import PurePath
from typing import NamedTuple

SPLITS = ("train", "dev", "test")
SPLIT_ALIASES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(
        ["dev", "devel", "development", "val", "valid", "validate", "validation"], "dev"
    ),
    **dict.fromkeys(["test", "testing"], "test"),
}

TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".parquet", ".xlsx", ".conll")
"""The extensions that mark a file in a directory as data."""

_SPLIT_PATTERN = re.compile(rf"(?<![a-z])({'|'.join(SPLIT_ALIASES)})(?:set|data)?(?![a-z])")
_SPLIT_STEM_PATTERN = re.compile(
    rf"(?:nlu[-_.])?{_SPLIT_PATTERN.pattern}(?:[-_.](?:nlu|set|data|examples))*"
)
_DOCUMENTATION_PATTERN = re.compile(
    r"(readme|licen[cs]e|copying|notice|citation|changelog|requirements|makefile)(\.\w+)?",
    re.IGNORECASE,
)
_LANGUAGE_PATTERN = re.compile(r"(?<![a-z\d])[a-z]{2}(?:[-_][a-z]{2})?(?![a-z\d])")
# Hugging Face's suffix for the shards of a split, as in train-00000-of-00002.parquet.
_SHARD_SUFFIX_PATTERN = re.compile(r"-\d+-of-\d+(-[\da-f]+)?")


class Partition(NamedTuple):
    """The split and the language that a file or directory name specifies."""

    split: str | None = None
    language: str | None = None


def normalize_language_tag(name: str) -> str:
    """Convert `HI_in` to `hi-IN`. A `name` that is not a language tag is only trimmed."""
    if match := re.fullmatch(r"([a-z]{2,3})(?:[-_]([a-z]{2}))?", name.strip().lower()):
        return f"{match[1]}-{match[2].upper()}" if match[2] else match[1]
    return name.strip()


def detect_split(name: str, *, is_format_1: bool = False) -> str | None:
    """Return the split that occurs in `name`, or None unless exactly one does.

    A format 1 sweep recognized neither `validate` nor a suffix, as in `testset`.
    """
    splits = {
        SPLIT_ALIASES[match[1]]
        for match in _SPLIT_PATTERN.finditer(name.lower())
        if not is_format_1 or match[0] == match[1] != "validate"
    }
    return splits.pop() if len(splits) == 1 else None


def detect_language(stem: str) -> str | None:
    """Return the language tag in a file stem such as `hi-IN`, `train_DE` or `de.valid`."""
    remainder = _SPLIT_PATTERN.sub(" ", strip_shard_suffix(stem.lower()))
    tags = _LANGUAGE_PATTERN.findall(remainder)
    if len(tags) == 1:
        return normalize_language_tag(tags[0])
    # The English files of MultiATIS++, such as atis_train.tsv, have no language tag.
    return "en" if remainder == "atis_ " else None


def is_shard(file_name: str) -> bool:
    """Match the shard names of Hugging Face, Spark (`part-0`) and Dask (`part.0`)."""
    return bool(_SHARD_SUFFIX_PATTERN.search(file_name) or re.match(r"part[-._]\d", file_name))


def strip_shard_suffix(file_name: str) -> str:
    return _SHARD_SUFFIX_PATTERN.sub("", file_name)


def is_split_name(file_name: str) -> bool:
    """Return whether the stem of `file_name`, without a shard suffix, is exactly a split alias."""
    return PurePath(strip_shard_suffix(file_name)).stem.lower() in SPLIT_ALIASES


def has_text_suffix(file_name: str) -> bool:
    """Return whether the extension leaves the format open, as in train.txt, train or atis.train."""
    return PurePath(file_name).suffix.lower()[1:] in ("", "txt", "iob", "bio", *SPLIT_ALIASES)


def is_documentation(file_name: str) -> bool:
    return bool(_DOCUMENTATION_PATTERN.fullmatch(file_name))


def detect_partitions(paths: Sequence[PurePath]) -> list[Partition]:
    """Return the partition of each file of an export, whose files may be named after intents.

    test_data.yml is a split, but test_drive.yml is one only if every path names a split. hi.yml
    is a language only if every path names a language.
    """
    stem_lists = [[*path.parent.parts, path.stem] for path in paths]
    splits = [detect_split(" ".join(stems)) for stems in stem_lists]
    if None in splits or len(set(splits)) < 2:
        splits = [
            detect_split(" ".join(filter(_SPLIT_STEM_PATTERN.fullmatch, map(str.lower, stems))))
            for stems in stem_lists
        ]
    languages = [next(filter(None, map(detect_language, stems)), None) for stems in stem_lists]
    if None in languages or len(set(languages)) < 2:
        languages = [None] * len(paths)
    return list(map(Partition, splits, languages, strict=True))
