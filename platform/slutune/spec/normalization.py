"""Normalizes the values of a spec: ASCII parameter names, absolute paths, encoders as mappings."""

import os
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from slutune.core.errors import UserError
from slutune.core.formatting import GREEK_TO_PARAM_NAME
from slutune.data.datasets import NAMED_DATASETS
from slutune.storage.uris import is_uri

type KeyPath = tuple[str, ...]

_DATA_PATH_KEYS = (("data", "path"), ("data", "slots_from"))
_TAGGER_FILE_KEYS = (("tagger", "model"), ("tagger", "function_words"))


@dataclass(frozen=True)
class SpecNormalizer:
    base_directory: Path
    """The directory that relative paths start from."""
    is_remote: bool
    """Whether another machine opens the paths. If so, they need not exist locally, and symbolic
    links are not resolved."""

    def normalize_value(self, value: Any, key_path: KeyPath = ()) -> Any:
        """Return the normalized form of `value`, which is at `key_path`, without mutating it."""
        if isinstance(value, dict):
            return self._normalize_mapping(value, key_path)
        if key_path == ("data", "path") and isinstance(value, list):
            return [self.normalize_value(item, key_path) for item in value]
        if key_path in _DATA_PATH_KEYS and isinstance(value, str) and value:
            return self._resolve_data_path(value)
        if key_path in _TAGGER_FILE_KEYS and isinstance(value, str) and value != "english":
            path = self._to_absolute_path(value)
            if not self.is_remote and not path.is_file():
                raise UserError(f"{'.'.join(key_path)}: there is no file {path}.")
            return str(path)
        if key_path == ("search", "warm_start") and isinstance(value, str) and value:
            return value if is_uri(value) or "\0" in value else str(self._to_absolute_path(value))
        if key_path == ("candidates",) and isinstance(value, list):
            items = enumerate(value)
            return [self.normalize_value(item, (*key_path, str(index))) for index, item in items]
        is_candidate_key = len(key_path) == 3 and key_path[0] == "candidates"
        if key_path[2 if is_candidate_key else 0 :] == ("encoders",) and value is not None:
            entries = value if isinstance(value, list) else [value]
            return [self._normalize_encoder(entry) for entry in entries]
        return value

    def _normalize_mapping(self, mapping: dict[Any, Any], key_path: KeyPath) -> dict[str, Any]:
        names = [GREEK_TO_PARAM_NAME.get(name, str(name)) for name in mapping]
        if duplicate := next((name for name, count in Counter(names).items() if count > 1), None):
            raise UserError(f"{'.'.join((*key_path, duplicate))} is set twice, in two spellings.")
        items = zip(names, mapping.values(), strict=True)
        return {name: self.normalize_value(item, (*key_path, name)) for name, item in items}

    def _resolve_data_path(self, value: str) -> str:
        if is_uri(value) or "\0" in value:
            return value
        path = self._to_absolute_path(value)
        # An existing file or directory takes precedence over a data set of the same name.
        return value if value in NAMED_DATASETS and not path.exists() else str(path)

    def _normalize_encoder(self, entry: Any) -> Any:
        encoder = {"model": entry} if isinstance(entry, str) else entry
        if not isinstance(encoder, dict) or not isinstance(model := encoder.get("model"), str):
            return encoder
        directory, is_path = self._to_absolute_path(model), model.startswith((".", "/", "~"))
        if (model and directory.is_dir()) or (is_path and self.is_remote):
            return {**encoder, "model": str(directory)}
        if is_path:
            raise UserError(f"encoders: there is no directory {directory}.")
        return encoder

    def _to_absolute_path(self, path: str) -> Path:
        # Path.expanduser raises for an unknown user, and os.path.expanduser does not.
        joined_path = self.base_directory / os.path.expanduser(path)  # noqa: PTH111
        return Path((os.path.abspath if self.is_remote else os.path.realpath)(joined_path))
