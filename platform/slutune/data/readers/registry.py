"""Selects the reader of a file by its extension, or by its content if that is not specific."""

import re
from collections.abc import Callable

from slutune.core.errors import UserError
from slutune.data import names
from slutune.data.config import DataConfig
from slutune.data.raw_table import RawTable
from slutune.data.readers import conll, delimited, excel, json_reader, parquet
from slutune.data.readers.exports import registry as exports
from slutune.data.readers.exports.entry import YAML_SUFFIXES, Entry
from slutune.data.records import read_text
from slutune.data.sources import Source

_READERS: dict[str, Callable[[Source, DataConfig], list[RawTable]]] = {
    ".csv": delimited.read_tables,
    ".tsv": delimited.read_tables,
    ".jsonl": json_reader.read_jsonl_tables,
    ".ndjson": json_reader.read_jsonl_tables,
    ".json": json_reader.read_json_tables,
    ".parquet": parquet.read_tables,
    ".xlsx": excel.read_tables,
    ".conll": conll.read_tables,
}
SUPPORTED_FORMATS = (
    f"a {', '.join(_READERS)} or .txt file; an export of "
    f"{', '.join(sorted(reader.FORMAT_NAME for reader in exports.EXPORT_READERS))}; or a directory "
    "or zip archive with one file or directory per split, such as train.csv and test.csv"
)

_DETECTION_CHARACTERS = 20_000
_JSON_START_PATTERN = re.compile(r'\s*(\{\s*"|\[\s*[\[{])')


def read_file(file: Source, config: DataConfig) -> list[RawTable]:
    suffix = file.suffix.lower()
    if names.has_text_suffix(file.name):
        suffix = _detect_suffix(read_text(file, config.encoding)[:_DETECTION_CHARACTERS])
    if table := exports.read_export(Entry(file, config.encoding, suffix)):
        return [table]
    if suffix in YAML_SUFFIXES:
        raise UserError(
            f"{file} has no examples. YAML data must have Rasa's top-level key 'nlu', or Snips's "
            "documents of 'type: intent'."
        )
    if suffix not in _READERS:
        raise UserError(
            f"Can't read {file}: its format is not supported. Specify {SUPPORTED_FORMATS}."
        )
    return _READERS[suffix](file, config)


def _detect_suffix(prefix: str) -> str:
    """Return the extension of the format of a text file that starts with `prefix`."""
    if _JSON_START_PATTERN.match(prefix):
        return ".json"
    if exports.has_yaml_marker(prefix):
        return ".yml"
    return ".conll" if conll.has_token_lines(prefix) else ".tsv"
