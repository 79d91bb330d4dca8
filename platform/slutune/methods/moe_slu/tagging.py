"""Identifies the nouns in the training references, which the delete view never removes.

Part-of-speech tags in the data take precedence. The other texts use the spec's tagger: Stanza,
whose output is cached as a stage, or a list of function words, where any other word is a noun.
"""

import json
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from slutune.core.errors import UserError
from slutune.core.hashing import hash_json
from slutune.data.records import read_lines
from slutune.data.table import get_references, select_splits
from slutune.methods.base import Tagger, Task
from slutune.storage.checksums import CorruptFileError, read_verified_file
from slutune.storage.paths import StoragePath
from slutune.text.normalization import normalize_text

if TYPE_CHECKING:
    from slutune.compute.device import Device

_STAGE_FORMAT = 1
_ENGLISH_FUNCTION_WORDS_PATH = Path(__file__).with_name("english.txt")


class TaggingStage:
    """The `Stage` that runs Stanza on the distinct training references that have no tags."""

    def __init__(self, task: Task) -> None:
        train_table = select_splits(task.table, "train")
        self._store, self._tagger = task.stages, task.tagger
        self._references = get_references(train_table).to_pylist()
        self._dataset_tags = train_table["tags"].to_pylist()
        self._stanza_texts: list[str] = []
        if not self._tagger.function_words:
            rows = zip(self._references, self._dataset_tags, strict=True)
            self._stanza_texts = sorted({text for text, tags in rows if text and not tags})

    @property
    def title(self) -> str:
        return f"Tagging with Stanza ({self._tagger.model or self._tagger.language})"

    @property
    def size(self) -> int:
        return len(self._stanza_texts)

    def missing(self) -> int:
        return self.size if self._read_tags() is None else 0

    def run(self, device: Device) -> None:
        self._load_or_compute_tags(device)

    def compute_noun_masks(self, device: Device) -> list[list[bool]]:
        """Return, for each training row, whether each word of its reference is a noun."""
        stanza_tags = self._load_or_compute_tags(device) if self._stanza_texts else {}
        function_words = _read_function_words(self._tagger)
        return [
            [_is_noun(tag) for tag in tags]
            if (tags := dataset_tags or stanza_tags.get(text))
            else [word not in function_words for word in text.split()]
            for text, dataset_tags in zip(self._references, self._dataset_tags, strict=True)
        ]

    @cached_property
    def _entry(self) -> StoragePath:
        tagger_key = [version("stanza"), self._tagger.identity()]
        stage_key = [_STAGE_FORMAT, tagger_key, hash_json(self._stanza_texts)]
        return self._store.get_entry("tags", stage_key)

    def _read_tags(self) -> list[list[str]] | None:
        """Return the stored tags, or None if they are missing or corrupt."""
        if (tags_directory := self._entry / "tags").is_committed():
            with suppress(CorruptFileError):
                return read_verified_file(tags_directory, "tags.json", json.loads)
        return None

    def _load_or_compute_tags(self, device: Device) -> dict[str, list[str]]:
        with self._store.lock_entry(self._entry):
            if (tags := self._read_tags()) is None:
                use_gpu = device.torch_device.type == "cuda"
                tags = _tag_texts(self._stanza_texts, self._tagger, use_gpu=use_gpu)
                (self._entry / "tags").commit_files({"tags.json": json.dumps(tags).encode()})
        return dict(zip(self._stanza_texts, tags, strict=True))


def load_stanza(tagger: Tagger, *, use_gpu: bool) -> Any:
    """Return a Stanza pipeline. Download the official model if `tagger.model` is None."""
    import stanza

    from slutune.methods.moe_slu.stanza_checkpoints import patch_torch_load

    try:
        with TemporaryDirectory() as directory, patch_torch_load():
            source: dict[str, Any] = {"download_method": stanza.DownloadMethod.REUSE_RESOURCES}
            if tagger.model is not None:
                Path(directory, "resources.json").write_text("{}")  # Stanza requires this file.
                source = {
                    "dir": directory,
                    "pos_model_path": tagger.model,
                    "download_method": None,
                    "allow_unknown_language": True,
                }
            return stanza.Pipeline(
                tagger.language,
                processors="tokenize,pos",
                tokenize_pretokenized=True,
                use_gpu=use_gpu,
                logging_level="ERROR",
                **source,
            )
    except Exception as error:  # Stanza, its downloader and torch share no narrower base class.
        reason = str(error).strip().split("\n")[0][:200]
        raise UserError(
            f"Stanza can't load the tagger for '{tagger.model or tagger.language}' ({reason}). "
            "Check tagger.language and the network connection, set tagger.model to a local file, "
            "or use a word list: tagger: {function_words: english}."
        ) from error


def _read_function_words(tagger: Tagger) -> set[str]:
    if tagger.function_words is None:
        return set()
    is_built_in = tagger.function_words == "english"
    path = _ENGLISH_FUNCTION_WORDS_PATH if is_built_in else Path(tagger.function_words)
    return {word for line in read_lines(path) for word in normalize_text(line).split()}


def _is_noun(tag: str) -> bool:
    """Return whether `tag` is a noun tag of the Penn Treebank or Universal Dependencies."""
    return tag.startswith("NN") or tag in ("NOUN", "PROPN")


def _tag_texts(texts: Sequence[str], tagger: Tagger, *, use_gpu: bool) -> list[list[str]]:
    document = load_stanza(tagger, use_gpu=use_gpu)([text.split() for text in texts])
    return [
        [word.upos or word.xpos or "" for word in sentence.words] for sentence in document.sentences
    ]
