"""A file or directory whose content is parsed at most once while the readers inspect it."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePosixPath
from typing import Any

from slutune.data import names
from slutune.data.readers import json_reader, yaml_documents
from slutune.data.records import read_text
from slutune.data.sources import Source, list_entries, validate_depth

YAML_SUFFIXES = (".yml", ".yaml")
_DOCUMENT_SUFFIXES = (".json", ".md", *YAML_SUFFIXES)
_MAX_PROBE_DEPTH = 2


@dataclass
class Entry:
    source: Source
    encoding: str
    suffix: str
    """The lowercase extension, or the one that was detected for a file without an extension."""
    relative_path: PurePosixPath = PurePosixPath()  # noqa: RUF009 (it is immutable)
    """The path from the entry that discovery passed to the readers."""

    def __str__(self) -> str:
        return str(self.source)

    @property
    def name(self) -> str:
        return self.source.name

    @cached_property
    def is_directory(self) -> bool:
        return self.source.is_dir()

    @cached_property
    def children(self) -> dict[str, Entry]:
        """The entries of a directory by name. An intent's name may start with an underscore."""
        sources = list_entries(self.source, (".", "__", "~$")) if self.is_directory else []
        return {
            source.name: Entry(
                source, self.encoding, source.suffix.lower(), self.relative_path / source.name
            )
            for source in sources
        }

    @cached_property
    def text(self) -> str:
        return read_text(self.source, self.encoding)

    @cached_property
    def json_object(self) -> dict[str, Any]:
        """The top-level object of a JSON file. It is empty for any other file, or JSON Lines."""
        if self.suffix != ".json" or self.is_directory or re.match(r"\s*\[", self.text):
            return {}
        document = json_reader.decode_document(self.text, self.source, json.JSONDecoder())
        return document if isinstance(document, dict) else {}

    @cached_property
    def yaml_documents(self) -> list[Any]:
        return yaml_documents.load_documents(self.text, str(self))

    def find_child(self, *path: str) -> Entry | None:
        child = self.children.get(path[0])
        return child.find_child(*path[1:]) if child and path[1:] else child

    def list_children(self, directory_name: str) -> list[Entry]:
        """Return the entries of a subdirectory, which need not exist."""
        directory = self.find_child(directory_name)
        return list(directory.children.values()) if directory else []

    def iterate_files(self) -> Iterator[Entry]:
        """Yield this file, or all files below this directory."""
        if not self.is_directory:
            yield self
            return
        validate_depth(self.source, len(self.relative_path.parts))
        for child in self.children.values():
            yield from child.iterate_files()

    def probe_documents(self, depth: int = 0) -> Iterator[Entry]:
        """Yield the files that can identify a directory as an export with arbitrary file names.

        This skips split directories, which discovery passes to the readers separately, and the
        subdirectories beside a table, which may contain any number of recordings.
        """
        if not self.is_directory:
            yield self
            return
        children = self.children.values()
        has_table = any(child.suffix in names.TABLE_SUFFIXES for child in children)
        for child in children:
            if child.suffix in _DOCUMENT_SUFFIXES and not child.is_directory:
                yield child
            elif (
                depth < _MAX_PROBE_DEPTH
                and not (child.suffix or names.is_split_name(child.name))
                and (child.name == "nlu" or not has_table)
                and child.is_directory
            ):
                yield from child.probe_documents(depth + 1)
