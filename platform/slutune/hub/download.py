"""Finds a model in a directory or the local cache, and only otherwise downloads it."""

import glob
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from slutune.hub.model_directory import (
    METADATA_SUFFIXES,
    find_weight_files,
    is_model_complete,
    resolve_directory_revision,
    validate_weight_files,
)
from slutune.hub.request import enter_hub_request, request_file_names


def resolve_revision(model: str, revision: str | None = None) -> str:
    """Return the commit hash of a Hub model, or the content hash of a model directory.

    It downloads at most `config.json`.
    """
    return get_cached_revision(model, revision) or (
        download_file(model, "config.json", revision).parent.name
    )


def get_cached_revision(model: str, revision: str | None = None) -> str | None:
    """Resolve the revision without network access. Return None if `model` is not cached."""
    if Path(model).is_dir():
        return resolve_directory_revision(Path(model), revision)
    config_path = _find_cached_file(model, "config.json", revision)
    return config_path.parent.name if config_path else None


def download_file(model: str, file_name: str, revision: str | None = None) -> Path:
    """Return the path of a Hub model's file in the cache. A cached file needs no request."""
    from huggingface_hub import hf_hub_download

    if cached_path := _find_cached_file(model, file_name, revision):
        return cached_path
    request_file_names(model, revision)
    with enter_hub_request(model):
        return Path(hf_hub_download(model, file_name, revision=revision))


def download_model(model: str, revision: str | None = None, *, allow_pickle: bool = False) -> Path:
    """Return the local directory of `model`. A cached model needs no request."""
    directory = _find_local_model(model, revision, allow_pickle)
    if directory is None:
        commit = resolve_revision(model, revision)
        # The weights are last, so an interrupted download is not mistaken for a complete one.
        directory, weight_files = _download_metadata(model, commit, allow_pickle)
        _download_files(model, commit, weight_files)
    validate_weight_files(model, directory, allow_pickle)
    return directory


@contextmanager
def open_model_metadata(
    model: str, revision: str | None, *, allow_pickle: bool, timeout_seconds: float
) -> Iterator[Path]:
    """Check that `model` has usable weights, and yield a directory with its config and tokenizer.

    It downloads no weights, and adds nothing to the cache.
    """
    if directory := _find_local_model(model, revision, allow_pickle):
        validate_weight_files(model, directory, allow_pickle)
        yield directory
        return
    with TemporaryDirectory() as cache_directory:
        yield _download_metadata(model, revision, allow_pickle, cache_directory, timeout_seconds)[0]


def _find_local_model(model: str, revision: str | None, allow_pickle: bool) -> Path | None:
    if (directory := Path(model)).is_dir():
        if revision is not None:
            resolve_directory_revision(directory, revision)
        return directory
    config_path = _find_cached_file(model, "config.json", revision)
    if config_path and is_model_complete(config_path.parent, allow_pickle):
        return config_path.parent
    return None


def _find_cached_file(model: str, file_name: str, revision: str | None) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    with enter_hub_request(model):
        path = try_to_load_from_cache(model, file_name, revision=revision)
    return Path(path) if isinstance(path, str) else None


def _download_metadata(
    model: str,
    revision: str | None,
    allow_pickle: bool,
    cache_directory: str | None = None,
    timeout_seconds: float | None = None,
) -> tuple[Path, list[str]]:
    """Download the config and the tokenizer. Return their directory and the weights' file names."""
    file_names = request_file_names(model, revision, timeout_seconds)
    metadata_files = (name for name in file_names if name.endswith(METADATA_SUFFIXES))
    directory = _download_files(model, revision, metadata_files, cache_directory)
    return directory, find_weight_files(model, directory, file_names, allow_pickle)


def _download_files(
    model: str, revision: str | None, file_names: Iterable[str], cache_directory: str | None = None
) -> Path:
    from huggingface_hub import snapshot_download

    patterns = [glob.escape(name) for name in file_names]
    with enter_hub_request(model):
        return Path(
            snapshot_download(
                model, revision=revision, allow_patterns=patterns, cache_dir=cache_directory
            )
        )
