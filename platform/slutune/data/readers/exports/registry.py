"""The interface of the export readers, and the list of them."""

from pathlib import PurePath
from typing import Protocol

from slutune.data.raw_table import RawTable
from slutune.data.readers.exports import alexa, clu, dialogflow, lex, luis, rasa, snips, watson
from slutune.data.readers.exports.builder import ExportBuilder
from slutune.data.readers.exports.entry import YAML_SUFFIXES, Entry
from slutune.data.sources import read_bytes, resolve_source, translate_read_errors


class ExportReader(Protocol):
    """A module that reads one platform's export, which its file extension does not identify."""

    FORMAT_NAME: str

    def matches_source(self, entry: Entry) -> bool:
        """Return whether the file or directory `entry` is in this format."""

    def read_examples(self, entry: Entry, builder: ExportBuilder) -> None:
        """Add the examples of a matching `entry` to `builder`, and count what is not used."""


# The readers that identify a directory by its file names precede those that must read the files.
EXPORT_READERS: tuple[ExportReader, ...] = (dialogflow, lex, alexa, luis, clu, watson, rasa, snips)


def read_export(entry: Entry) -> RawTable | None:
    """Return the examples of `entry`, or None if it is not an export."""
    for reader in EXPORT_READERS:
        if reader.matches_source(entry):
            builder = ExportBuilder(str(entry), reader.FORMAT_NAME)
            reader.read_examples(entry, builder)
            return builder.build_table()
    return None


def is_yaml_export(path: str) -> bool:
    """Distinguish a YAML data file from a spec, which has neither an `nlu` nor a `type` key."""
    if PurePath(path).suffix.lower() not in YAML_SUFFIXES or "\0" in path:
        return False
    source = resolve_source(path)
    with translate_read_errors(source):
        content = read_bytes(source) if source.exists() else b""
    # `data.encoding` is not known yet, but the markers are ASCII.
    return has_yaml_marker(content.decode("utf-8-sig", "replace").replace("\r", "\n"))


def has_yaml_marker(text: str) -> bool:
    return any(reader.YAML_MARKER_PATTERN.search(text) for reader in (rasa, snips))
