"""Reads a directory with one text file per intent and one utterance per line."""

import re

from slutune.core.formatting import format_names
from slutune.data import names
from slutune.data.config import DataConfig
from slutune.data.raw_table import RawTable
from slutune.data.readers import conll
from slutune.data.records import read_lines
from slutune.data.sources import Source

_IGNORED_SUFFIXES = (".md", ".py", ".yaml", ".yml")
_LABELED_LINE_PATTERN = re.compile(r"\S\t+\S|[,;|][^\s,;|]+$|^[^\s,;|]+[,;|]\S|^\{")
# Such files are the columns of one table, as in sentences.txt and labels.txt.
_COLUMN_STEM_PATTERN = re.compile(r"(intent|label|sentence|utterance|slot|tag)s?", re.IGNORECASE)


def read_table(directory: Source, entries: list[Source], config: DataConfig) -> RawTable | None:
    """Return the rows of `directory`, whose entries are `entries`, or None for another layout."""
    entries = [entry for entry in entries if entry.suffix.lower() not in _IGNORED_SUFFIXES]
    files = [entry for entry in entries if not names.is_documentation(entry.name)]
    if len(files) < 2 or not all(map(_is_intent_file, files)):
        return None
    if len({names.detect_split(file.stem) for file in files} - {None}) > 1:
        return None
    table = RawTable(str(directory), unit="utterance", has_canonical_columns=True)
    texts: list[str] = []
    intents: list[str] = []
    for file in files:
        lines = [line for line in map(str.strip, read_lines(file, config.encoding)) if line]
        if conll.has_token_lines("\n".join(lines[:100])):
            return None
        if not lines:
            table.warnings.append(f"{file} is empty.")
        texts += lines
        intents += [file.stem] * len(lines)
    sample = [text[:1000] for text in texts[:: max(1, len(texts) // 1000)]]
    labeled_count = sum(bool(_LABELED_LINE_PATTERN.search(text)) for text in sample)
    # Files of one line each are the transcripts of recordings.
    if len(texts) <= len(files) or 2 * labeled_count > len(sample):
        return None
    table.columns = {"text": texts, "intent": intents}
    table.line_numbers = range(1, len(texts) + 1)
    table.warnings.append(f"{directory}: each file's name is read as the intent of its lines.")
    if skipped_names := [entry.name for entry in entries if names.is_documentation(entry.name)]:
        table.warnings.append(f"{directory}: not read: {format_names(skipped_names)}.")
    return table


def _is_intent_file(entry: Source) -> bool:
    return (
        entry.suffix.lower() in (".txt", "")
        and not (names.is_shard(entry.name) or _COLUMN_STEM_PATTERN.fullmatch(entry.stem))
        and entry.stem.lower() not in ("train", "training")
        and not entry.is_dir()
    )
