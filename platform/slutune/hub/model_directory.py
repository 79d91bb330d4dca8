"""The files of a Hugging Face model's directory that loading reads, and their content hash."""

import json
import zipfile
from collections.abc import Collection, Iterator
from functools import cache
from itertools import chain, combinations, islice
from pathlib import Path

from safetensors import SafetensorError, safe_open

from slutune.core.errors import UserError
from slutune.core.hashing import hash_file, hash_json

METADATA_SUFFIXES = (".json", ".txt", ".model", ".codes", ".tokenizer")
"""The suffixes of configuration and vocabulary files. Code is never downloaded."""

# The names that transformers' tokenizers read.
_TOKENIZER_FILES = frozenset(
    {
        *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"),
        *("added_tokens.json", "vocab.json", "vocab.txt", "merges.txt", "dict.txt", "bpe.codes"),
        *("tokenizer.model", "spiece.model", "spm.model", "spm_char.model", "tiktoken.model"),
        *("sentencepiece.model", "sentencepiece.bpe.model", "prophetnet.tokenizer"),
        *("entity_vocab.json", "target_vocab.json", "vocab-src.json", "vocab-tgt.json"),
        *("byte_maps.json", "emoji.json", "normalizer.json", "tekken.json"),
        *("word_pronunciation.json", "word_shape.json"),
    }
)
_SAFETENSORS_FILE = "model.safetensors"
_PICKLE_FILE = "pytorch_model.bin"
_FORMAT_1_SUFFIXES = (".json", ".txt", ".model", ".safetensors")
_MAX_FORMAT_1_SUBSETS = 1024


def list_file_names(directory: Path) -> set[str]:
    return {path.name for path in directory.iterdir() if path.is_file()}


def list_loaded_files(directory: Path) -> list[Path]:
    """Return the files that `load_pretrained` reads: configuration, tokenizer and weights."""
    file_names = list_file_names(directory)
    weight_files = _select_weight_files(directory, file_names, allow_pickle=True)
    loaded_names = file_names & {"config.json", *_TOKENIZER_FILES, *weight_files}
    return [directory / name for name in sorted(loaded_names)]


def is_model_complete(directory: Path, allow_pickle: bool) -> bool:
    """Return whether `directory` has a tokenizer and every shard of the weights."""
    file_names = list_file_names(directory)
    weight_files = _select_weight_files(directory, file_names, allow_pickle)
    return bool(weight_files and file_names & _TOKENIZER_FILES)


def find_weight_files(
    model: str, directory: Path, file_names: Collection[str], allow_pickle: bool
) -> list[str]:
    """Return the members of `file_names` that hold the weights, including any shard index.

    Only the shard index must be in `directory`, so the weights need not be downloaded yet.
    """
    if weight_files := _select_weight_files(directory, file_names, allow_pickle):
        return weight_files
    if _select_weight_files(directory, file_names, allow_pickle=True):
        raise UserError(
            f"{model} has no safetensors weights, and pickled weights are not loaded by default "
            "because they can run code. If it is an encoder whose publisher you trust, set "
            "encoders.allow_pickle to true, which reads them with torch's weights_only=True."
        )
    raise UserError(
        f"{model} has no usable weights: it needs {_SAFETENSORS_FILE}, or "
        f"{_SAFETENSORS_FILE}.index.json and every shard that this index lists."
    )


def validate_weight_files(model: str, directory: Path, allow_pickle: bool) -> None:
    """Raise `UserError` if the weights are missing or unreadable. It reads only their headers."""
    for name in find_weight_files(model, directory, list_file_names(directory), allow_pickle):
        path = directory / name
        if path.suffix == ".safetensors":
            try:
                safe_open(path, framework="numpy")
            except SafetensorError as error:
                raise UserError(
                    f"{model}: {path} is truncated or is not a safetensors file ({error}). "
                    "Delete it, and download or copy it again."
                ) from error
        elif path.suffix == ".bin" and not zipfile.is_zipfile(path):
            raise UserError(
                f"{model}: {path} is truncated or is in torch's format from before version 1.6, "
                "which torch can't read with weights_only=True. Use a copy of the model that has "
                "safetensors weights."
            )


def resolve_directory_revision(directory: Path, revision: str | None) -> str:
    """Return the hash of the files that loading reads, or `revision` if it identifies them."""
    file_hashes = {path.name: _hash_model_file(path) for path in list_loaded_files(directory)}
    if revision in (None, current_revision := hash_json(file_hashes)):
        return current_revision
    for format_1_revision in _iterate_format_1_revisions(directory, file_hashes):
        if format_1_revision == revision:
            return format_1_revision
    raise UserError(f"The files in {directory} have changed since revision {revision}.")


def _select_weight_files(
    directory: Path, file_names: Collection[str], allow_pickle: bool
) -> list[str]:
    """Select the weights in transformers' order of preference. Return [] if any are missing."""
    for name in (_SAFETENSORS_FILE, _PICKLE_FILE) if allow_pickle else (_SAFETENSORS_FILE,):
        if name in file_names:
            return [name]
        if (index_name := f"{name}.index.json") in file_names:
            try:
                shards = set(
                    json.loads((directory / index_name).read_bytes())["weight_map"].values()
                )
            except ValueError, LookupError, TypeError, AttributeError:
                return []
            # transformers selects a shard's reader by its suffix, whichever index lists it.
            valid_shards = {shard for shard in file_names if shard.endswith(Path(name).suffix)}
            return [index_name, *sorted(shards)] if shards and shards <= valid_shards else []
    return []


def _iterate_format_1_revisions(directory: Path, file_hashes: dict[str, str]) -> Iterator[str]:
    """Yield the revisions that format 1 may have stored for the loaded files in `file_hashes`.

    It hashed every file with certain suffixes. Any unloaded one may have been added since then.
    """
    loaded_hashes = {
        name: file_hash
        for name, file_hash in file_hashes.items()
        if name.endswith((*_FORMAT_1_SUFFIXES, ".bin"))
    }
    other_hashes = [
        (name, _hash_model_file(directory / name))
        for name in sorted(list_file_names(directory) - file_hashes.keys())
        if name.endswith(_FORMAT_1_SUFFIXES)
    ]
    subsets = chain.from_iterable(
        combinations(other_hashes, size) for size in range(len(other_hashes), -1, -1)
    )
    for subset in islice(subsets, _MAX_FORMAT_1_SUBSETS):
        yield hash_json(loaded_hashes | dict(subset))


def _hash_model_file(path: Path) -> str:
    status = path.stat()
    return _hash_file_version(path.absolute(), status.st_size, status.st_ctime_ns)


@cache
def _hash_file_version(path: Path, size: int, change_time_ns: int) -> str:
    """`size` and `change_time_ns` invalidate the cached result when the file is modified."""
    return hash_file(path)
